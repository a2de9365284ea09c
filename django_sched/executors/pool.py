"""Runs jobs in worker processes, and stops those that must stop.

One thread watches every worker and never touches the database, so nothing delays a timeout.
"""

import itertools
import logging
import math
import selectors
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.executors import project
from django_sched.executors.endings import crash_sentence, stop_sentence
from django_sched.executors.handles import LauncherHandle, WorkerHandle
from django_sched.executors.headcount import IDLE_SECONDS, Headcount
from django_sched.executors.messages import Job, Outcome, Snapshot
from django_sched.executors.text import error_text
from django_sched.states import Reason

logger = logging.getLogger("django_sched")

BOOT_SECONDS = 300.0
_LINGER_SECONDS = 0.002
_EXIT_SECONDS = 0.5
_POLL_SECONDS = 0.005
_LONGEST_SLEEP_SECONDS = 86_400.0


class BootError(RuntimeError):
    """No worker process could be started."""


class Pool:
    def __init__(self, size: int, notify: Callable[[], object]) -> None:
        self._count = Headcount(size)
        self._notify = notify
        self._lock = threading.Lock()
        self._workers: dict[int, WorkerHandle] = {}
        self._serials = itertools.count()
        self._waiting: deque[Job] = deque()
        self._outcomes: list[Outcome] = []
        self._launcher: LauncherHandle | None = None
        self._thread: threading.Thread | None = None
        self._open = False
        self._wakes_at = 0.0
        self._booted = threading.Event()
        self._boot_error = ""

    def start(self) -> None:
        """Return once a worker is ready, or raise `BootError`."""
        if sys.platform == "win32":
            raise ImproperlyConfigured(
                _("The scheduler needs Linux or macOS. On Windows, use WSL or Docker.")
            )
        self._grace = conf.get().kill_grace.total_seconds()
        self._launch = partial(LauncherHandle, project.describe(), conf.get().start_method == "forkserver")
        self._selector = selectors.DefaultSelector()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ, partial(self._woken.recv, 4096))
        self._booted.clear()
        self._open, self._count.failed_boots = True, 0
        self._thread = threading.Thread(target=self._watch, name="django_sched.pool", daemon=True)
        self._thread.start()
        try:
            self._booted.wait()
            if self._count.has_given_up:
                raise BootError(self._boot_error)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End every process. Jobs still in flight are killed, and `collect` has them as interrupted."""
        with self._lock:
            if self._open:
                self._open = False
                self._fail_waiting(Reason.INTERRUPTED.value)
                for worker in self._workers.values():
                    if worker.is_idle:
                        worker.dismiss(self._grace)
                    elif worker.job or not worker.leaving:
                        worker.stop_reason = worker.stop_reason or Reason.INTERRUPTED.value
                        worker.kill()
                self._wake()
        if self._thread:
            self._thread.join()

    def submit(self, job: Job) -> None:
        with self._lock:
            self._waiting.append(job)
            if not self._open:
                self._fail_waiting(Reason.INTERRUPTED.value)
            elif self._hand_out() < self._wakes_at or self._waiting:  # or else the thread can sleep on
                self._wake()

    def collect(self) -> list[Outcome]:
        with self._lock:
            outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def stop(self, run_id: int, reason: str) -> None:
        """Interrupt a job, and kill it after `KILL_GRACE`. The first reason given is the outcome's."""
        with self._lock:
            if not self._open:
                return
            for job in [job for job in self._waiting if job.run_id == run_id]:
                self._waiting.remove(job)
                self._fail_unstarted(job, str(reason))
                self._wake()
            for worker in self._workers.values():
                if worker.job and worker.job.run_id == run_id:
                    self._interrupt(worker, str(reason))
                    self._wake()

    def snapshots(self) -> list[Snapshot]:
        """The running jobs whose output or progress has changed since the last call."""
        with self._lock:
            return [snapshot for worker in self._workers.values() if (snapshot := worker.snapshot())]

    def warm(self, count: int) -> None:
        """Have this many workers alive for now."""
        with self._lock:
            self._count.warm(count, now := time.monotonic())
            if count > 1 and self._shortage(now):
                self._wake()

    def _wake(self) -> None:
        if self._wakes_at:
            self._wakes_at = 0.0
            with suppress(BlockingIOError):
                self._waker.send(b"!")

    def _hand_out(self) -> float:
        """Give jobs to the oldest idle workers, so that the rest retire. Returns when to check on them."""
        soonest = math.inf
        for worker in self._workers.values():
            if not self._waiting:
                break
            if worker.is_idle:
                worker.give(self._waiting.popleft())
                soonest = min(soonest, 0 if worker.unsent else worker.deadline)
        return soonest

    # The pool's thread.

    def _watch(self) -> None:
        events: list[tuple[selectors.SelectorKey, int]] = []
        while self._open or self._workers:
            with self._lock:
                try:
                    for key, _mask in events:
                        key.data()
                    sleep = self._tend()
                except Exception:  # without this thread, no job would ever end
                    logger.exception("The worker pool met an unexpected error.")
                    sleep = 1.0
                ended = bool(self._outcomes)
                if ended and (linger := self._linger()) > 0:
                    ended, sleep = False, min(sleep, linger)
                last = not (self._open or self._workers)
            if ended:
                try:
                    self._notify()
                except Exception:
                    logger.exception("The worker pool could not announce an outcome.")
            events = [] if last else self._selector.select(sleep)
        with self._lock:
            self._close_launcher()
            self._selector.close()
            self._woken.close()
            self._waker.close()

    def _linger(self) -> float:
        """Quick jobs that began together are announced together, to be recorded in one transaction."""
        began = [worker.given_at for worker in self._workers.values() if worker.job]
        return max(began) + _LINGER_SECONDS - time.monotonic() if began else 0

    def _tend(self) -> float:
        """Meet deadlines, hand out jobs and start workers. Returns how long that can now wait."""
        now = time.monotonic()
        for serial, worker in list(self._workers.items()):
            if worker.deadline <= now:
                self._meet_deadline(serial, worker, now)
        self._hand_out()
        while self._count.next_boot <= now and self._shortage(now):
            self._boot(now)
        wakes_at = self._count.next_boot if self._count.next_boot > now else now + _LONGEST_SLEEP_SECONDS
        for worker in self._workers.values():
            if worker.unsent:  # large arguments, which the worker is still reading
                worker.send_more()
                wakes_at = min(wakes_at, now + _POLL_SECONDS)
            if worker.deadline < wakes_at:
                wakes_at = worker.deadline
        self._wakes_at = wakes_at
        return wakes_at - now

    def _meet_deadline(self, serial: int, worker: WorkerHandle, now: float) -> None:
        if worker.killed_at is not None:
            if worker.is_gone(now):
                self._bury(self._workers.pop(serial))
            else:
                worker.deadline = now + min(max(now - worker.killed_at, _POLL_SECONDS), 1.0)
        elif worker.leaving:
            worker.kill()
        elif not worker.pid:  # its boot hangs
            self._close_launcher()
        elif worker.job:
            self._interrupt(worker, Reason.TIMEOUT.value)
        elif self._count.has_spare(self._workers.values(), now):
            worker.dismiss(self._grace)
        else:
            worker.deadline = now + IDLE_SECONDS if self._count.least(now) > 1 else math.inf

    # Starting workers.

    def _shortage(self, now: float) -> bool:
        return self._open and self._count.is_short(self._workers.values(), len(self._waiting), now)

    def _boot(self, now: float) -> None:
        try:
            if not self._launcher:
                self._launcher = self._launch()
                self._listen(self._launcher.channel.socket, self._hear_launcher, self._launcher)
            serial = next(self._serials)
            worker = self._workers[serial] = WorkerHandle(self._launcher, serial)
        except OSError as error:
            if (launcher := self._launcher) and isinstance(error, ConnectionError):
                self._hear_launcher(launcher)  # it has died, and may have said why
            self._boot_failed((launcher and launcher.boot_error) or str(error))
            return
        worker.deadline = now + BOOT_SECONDS
        self._listen(worker.channel.socket, self._hear_worker, worker)
        self._listen(worker.pipe, self._hear_output, worker)

    def _boot_failed(self, cause: str) -> None:
        if self._count.count_failure(time.monotonic()) and self._count.has_given_up:
            self._boot_error = error_text(_("A worker process could not be started."), cause)
            if self._booted.is_set():
                logger.error("%s", self._boot_error)
            self._booted.set()
            self._fail_waiting(Reason.CRASHED.value, self._boot_error)

    # What the processes say.

    def _listen(self, source: socket.socket | int, hear: Callable[[Any], None], process: object) -> None:
        self._selector.register(source, selectors.EVENT_READ, partial(hear, process))

    def _ignore(self, source: socket.socket | int) -> None:
        with suppress(KeyError):
            self._selector.unregister(source)

    def _hear_launcher(self, launcher: LauncherHandle) -> None:
        try:
            messages = launcher.channel.receive()
        except EOFError:
            self._close_launcher()
            return
        for message in messages:
            if isinstance(message, str):
                launcher.boot_error = message
            elif worker := self._workers.get(message[0]):
                worker.exit_code = message[1]
                worker.kill()

    def _hear_output(self, worker: WorkerHandle) -> None:
        if not worker.read_output():
            self._ignore(worker.pipe)

    def _hear_worker(self, worker: WorkerHandle) -> None:
        try:
            while not (messages := worker.channel.receive(socket.MSG_DONTWAIT)):
                pass
        except BlockingIOError:
            return
        except EOFError:
            self._ignore(worker.channel.socket)
            worker.leave(_EXIT_SECONDS)  # its exit code is on its way, and a kill now could replace it
            return
        [message] = messages
        if not worker.pid:
            if worker.leaving:
                return
            worker.pid, self._count.failed_boots, reusable = message, 0, True
            self._booted.set()
        else:
            fields, reusable = message
            if worker.job and (outcome := worker.answer(worker.job, fields)):
                self._outcomes.append(outcome)
        if worker.is_idle and reusable and not worker.parent.closed:
            worker.deadline = time.monotonic() + IDLE_SECONDS
        elif worker.is_idle:
            worker.dismiss(self._grace)

    # Endings.

    def _interrupt(self, worker: WorkerHandle, reason: str) -> None:
        self._hear_worker(worker)  # the job may have ended, above all if this process was frozen
        if worker.job and not worker.leaving:
            worker.interrupt(reason, self._grace)

    def _bury(self, worker: WorkerHandle) -> None:
        if worker.job:  # it may have answered just before it died
            self._hear_worker(worker)
        worker.read_output()
        if worker.job and (worker.stop_reason or worker.board.has_begun()):
            self._outcomes.append(worker.failure(worker.job))
        elif worker.job:
            self._waiting.appendleft(worker.job)
        elif not worker.pid and self._open:
            self._boot_failed(
                worker.parent.boot_error or worker.output.text() or crash_sentence(worker.exit_code)
            )
        self._ignore(worker.channel.socket)
        self._ignore(worker.pipe)
        worker.close()

    def _close_launcher(self) -> None:
        """Its busy workers finish their jobs; the next worker gets a new launcher."""
        if launcher := self._launcher:
            self._launcher = None
            self._ignore(launcher.channel.socket)
            launcher.close()
            for worker in self._workers.values():
                if worker.is_idle:
                    worker.dismiss(self._grace)
                elif not worker.pid:
                    worker.kill()

    def _fail_waiting(self, reason: str, error: str = "") -> None:
        while self._waiting:
            self._fail_unstarted(self._waiting.popleft(), reason, error)

    def _fail_unstarted(self, job: Job, reason: str, error: str = "") -> None:
        error = error or stop_sentence(job, reason)
        self._outcomes.append(Outcome(job, reason, datetime.now(UTC), timedelta(), error))
