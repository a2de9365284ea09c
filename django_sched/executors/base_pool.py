"""What all pools of processes do: start workers, watch them, and end them.

One thread watches a pool's workers and never uses the database, so nothing delays a timeout.
"""

import logging
import math
import selectors
import socket
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Generic, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.executors.endings import crash_sentence, stop_sentence
from django_sched.executors.handles import LauncherHandle, WorkerHandle
from django_sched.executors.messages import Job, Outcome
from django_sched.executors.pool import BootError
from django_sched.executors.text import error_text
from django_sched.rules.states import Reason
from django_sched.runtime.waker import Waker

logger = logging.getLogger("django_sched")

IDLE_SECONDS = 30.0
BOOT_ATTEMPTS = 3  # before the pool says that it has a problem
_BOOT_SECONDS = 300.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 5.0
_EXIT_SECONDS = 0.5
_POLL_SECONDS = 0.005

W = TypeVar("W", bound=WorkerHandle)


class BasePool(ABC, Generic[W]):
    """A worker is booting, then spare, then busy and idle in turn with one action, and at last leaving.

    A pool that is `on_demand` has no thread before its first job, and no worker while it is not used.
    """

    def __init__(self, size: int, notify: Callable[[], object], *, on_demand: bool) -> None:
        self.capacity = self._size = size
        self._problem = ""
        self._notify, self._on_demand = notify, on_demand
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._booted = threading.Event()
        self._open = self._changed = False
        self._waiting: deque[Job] = deque()
        self._outcomes: list[Outcome] = []
        # The dicts without values are ordered sets, with the oldest first.
        self._workers: set[W] = set()
        self._booting: set[W] = set()
        self._spare: dict[W, None] = {}
        self._busy: set[W] = set()
        self._spares_wanted, self._warm_until = 0, 0.0
        self._ceiling: int | None = None
        """How many workers there were when one failed to start. More are tried only at `_retry_at`."""
        self._failed_boots, self._boot_error, self._retry_at = 0, "", 0.0
        self._next_deadline = math.inf
        self._wakes_at = 0.0

    @property
    def problem(self) -> str:
        return self._problem

    def start(self) -> None:
        if sys.platform == "win32":
            raise ImproperlyConfigured(
                _("The scheduler needs Linux or macOS. On Windows, use WSL or Docker.")
            )
        self._grace = conf.get().kill_grace.total_seconds()
        try:
            self._waker = Waker()
            self._selector = selectors.DefaultSelector()
            self._launcher = LauncherHandle.acquire()
        except OSError as error:
            raise BootError(error_text(_("A worker process could not be started."), str(error))) from error
        self._watch(self._waker.fileno(), partial(self._waker.wait, 0))
        self._set_ceiling(None)
        self._booted.clear()
        self._open, self._thread = True, None
        if self._on_demand:
            self._booted.set()
            return
        self._wake()
        try:
            self._booted.wait()
            if problem := self.problem:
                raise BootError(problem)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            if self._open:
                self._open = False
                self._hand_out()
                for worker in self._workers:
                    if worker in self._busy or worker in self._booting:
                        worker.note_stop(Reason.INTERRUPTED.value)
                        self._kill(worker)
                    elif not worker.leaving:
                        self._dismiss(worker)
                self._wake()
        if self._thread:
            self._thread.join()

    def submit_many(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._waiting.extend(jobs)
            spares = len(self._spare)
            self._hand_out()
            if self._waiting or len(self._spare) < spares or self._next_deadline < self._wakes_at:
                self._wake()

    def collect(self) -> list[Outcome]:
        with self._lock:
            outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def withdraw(self) -> list[Job]:
        if self._ceiling is None:
            return []
        with self._lock:
            room = max(self.capacity - len(self._busy), 0)
            # A callback stays, because its run has ended and cannot be made pending.
            jobs = [job for job in list(self._waiting)[room:] if not job.is_callback]
            for job in jobs:
                self._waiting.remove(job)
        return jobs

    def stop(self, run_id: int, reason: str) -> None:
        with self._lock:
            for job in [job for job in self._waiting if job.run_id == run_id]:
                self._fail_waiting(job, str(reason))
            self._stop_job(run_id, str(reason))
            if self._thread:
                self._wake()

    # What each kind of pool decides for itself.

    @abstractmethod
    def _new_worker(self) -> W: ...

    @abstractmethod
    def _dispatch(self) -> None:
        """Give the waiting jobs to workers, as far as there is room."""

    @abstractmethod
    def _workers_needed(self) -> int:
        """How many new workers the waiting jobs could use at once."""

    @abstractmethod
    def _capacity_with(self, workers: int) -> int:
        """How many jobs it can run at once if it can have only so many workers."""

    @abstractmethod
    def _idle_workers(self) -> list[W]:
        """The workers that have run a job and wait for another, with the least recently used first."""

    @abstractmethod
    def _receive(self, worker: W, message: Any) -> None: ...

    @abstractmethod
    def _stop_job(self, run_id: int, reason: str) -> None: ...

    @abstractmethod
    def _check_time_limits(self, worker: W, now: float) -> None:
        """A busy worker's deadline has come."""

    @abstractmethod
    def _settle_jobs(self, worker: W) -> None:
        """A busy worker is dead. Fail the jobs that had begun, and put the others back."""

    def _report_at(self) -> float:
        """When to report the outcomes that there are."""
        return 0.0

    # The pool's thread.

    def _run(self) -> None:
        events: list[tuple[selectors.SelectorKey, int]] = []
        while True:
            with self._lock:
                try:
                    for key, _mask in events:
                        key.data()
                    self._wakes_at = self._poll()
                except Exception:  # without this thread, no job would ever end
                    logger.exception("The worker pool met an unexpected error.")
                    self._wakes_at = time.monotonic() + 1
                now = time.monotonic()
                sleep, notify = self._wakes_at - now, self._changed or bool(self._outcomes)
                if notify and (delay := self._report_at() - now) > 0:
                    notify, sleep = False, min(sleep, delay)
                self._changed = self._changed and not notify
                finished = not (self._open or self._workers)
            if notify:
                try:
                    self._notify()
                except Exception:
                    logger.exception("The worker pool could not report an outcome.")
            if finished:
                break
            events = self._selector.select(min(sleep, 86_400))
        self._launcher.release()
        self._selector.close()
        self._waker.close()

    def _poll(self) -> float:
        """Meet deadlines, hand out jobs and start workers. Returns when to do so again."""
        now = time.monotonic()
        if self._next_deadline <= now:
            for worker in [worker for worker in self._workers if worker.deadline <= now]:
                self._meet_deadline(worker, now)
            self._next_deadline = min((worker.deadline for worker in self._workers), default=math.inf)
        self._hand_out()
        if self._open:
            self._start_workers(now)
        wakes_at = min(self._next_deadline, self._retry_at if self._retry_at > now else math.inf)
        for worker in self._busy:
            if worker.unsent:  # large arguments, which the worker is still reading
                worker.send_more()
                wakes_at = min(wakes_at, now + _POLL_SECONDS)
        return wakes_at

    def _meet_deadline(self, worker: W, now: float) -> None:
        if worker.killed_at is not None:
            if worker.is_gone(now):
                self._reap(worker)
            else:
                worker.deadline = now + min(max(now - worker.killed_at, _POLL_SECONDS), 1.0)
        elif worker.leaving:
            self._kill(worker)
        elif worker in self._booting:
            self._launcher.stop()  # it may be the launcher that hangs
            self._kill(worker)
        elif worker in self._busy:
            self._check_time_limits(worker, now)
        elif worker in self._spare and len(self._spare) <= self._spare_target(now):
            worker.deadline = now + IDLE_SECONDS
        else:
            self._dismiss(worker)

    def _set_deadline(self, worker: W, deadline: float) -> None:
        worker.deadline = deadline
        self._next_deadline = min(self._next_deadline, deadline)

    def _keep_idle(self, worker: W) -> None:
        self._set_deadline(worker, time.monotonic() + IDLE_SECONDS)

    def _wake(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="django_sched.pool", daemon=True)
            self._thread.start()
        elif self._wakes_at:
            self._wakes_at = 0.0
            self._waker.wake()

    def _watch(self, source: socket.socket | int, read: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, read)

    def _unwatch(self, source: socket.socket | int) -> None:
        with suppress(KeyError):
            self._selector.unregister(source)

    # Waiting jobs.

    def _hand_out(self) -> None:
        if not self._open:
            for job in list(self._waiting):
                self._fail_waiting(job, Reason.INTERRUPTED.value)
        elif self._problem:
            for job in [job for job in self._waiting if job.is_callback]:
                self._fail_waiting(job, Reason.CRASHED.value, self._problem)
        self._dispatch()

    def _fail_waiting(self, job: Job, reason: str, error: str = "") -> None:
        self._waiting.remove(job)
        error = error or stop_sentence(job, reason)
        self._outcomes.append(Outcome(job, reason, datetime.now(UTC), timedelta(), error))

    # Starting workers.

    def _spare_target(self, now: float) -> int:
        least = 0 if self._on_demand and self._ceiling is None else 1
        return max(self._spares_wanted, least) if now < self._warm_until else least

    def _want_spares(self, count: int) -> None:
        self._spares_wanted, self._warm_until = count, time.monotonic() + IDLE_SECONDS
        if count > len(self._spare) + len(self._booting):
            self._wake()

    def _start_workers(self, now: float) -> None:
        """Start one for each job that could begin now, and the spares."""
        needed = self._workers_needed() - len(self._booting)
        for _count in range(needed + self._spare_target(now) - len(self._spare)):
            at_ceiling = self._ceiling is not None and len(self._workers) >= self._ceiling
            if at_ceiling and (now < self._retry_at or self._booting):
                break
            self._start_worker(now)
            needed -= 1
        if self._ceiling is not None and self._waiting:
            leaving = sum(worker.leaving for worker in self._workers)
            for worker in self._idle_workers()[: max(needed - leaving, 0)]:
                self._dismiss(worker)  # to make room for a worker of another action
            self._changed |= len(self._waiting) + len(self._busy) > self.capacity

    def _start_worker(self, now: float) -> None:
        try:
            worker = self._new_worker()
        except OSError as error:
            self._boot_failed(str(error))
            return
        self._workers.add(worker)
        self._booting.add(worker)
        self._set_deadline(worker, now + _BOOT_SECONDS)
        self._watch(worker.channel.socket, partial(self._read_messages, worker))
        self._watch(worker.pipe, partial(self._read_output, worker))
        self._watch(worker.lifeline, partial(self._read_exit_code, worker))

    def _boot_failed(self, cause: str) -> None:
        if (now := time.monotonic()) >= self._retry_at:  # workers that fail together count once
            pause = _FIRST_RETRY_SECONDS * 2 ** min(self._failed_boots, 10)
            self._retry_at = now + min(pause, _LONGEST_RETRY_SECONDS)
            self._failed_boots += 1
            self._boot_error = error_text(_("A worker process could not be started."), cause)
            if self._failed_boots == BOOT_ATTEMPTS and self._booted.is_set():
                logger.error("%s", self._boot_error)
        self._set_ceiling(len(self._workers))
        if self._problem:
            self._booted.set()

    def _set_ceiling(self, ceiling: int | None) -> None:
        before = self.capacity, self._problem
        if ceiling is None:
            self._failed_boots, self._retry_at = 0, 0.0
        self._ceiling = ceiling
        self.capacity = self._size if ceiling is None else self._capacity_with(ceiling)
        self._problem = self._boot_error if ceiling == 0 and self._failed_boots >= BOOT_ATTEMPTS else ""
        self._changed |= before != (self.capacity, self._problem)

    # Reading from workers.

    def _read_output(self, worker: W) -> None:
        if not worker.read_output():
            self._unwatch(worker.pipe)

    def _read_exit_code(self, worker: W) -> None:
        self._unwatch(worker.lifeline)
        worker.read_exit_code()
        self._kill(worker)

    def _read_messages(self, worker: W) -> None:
        while self._read_message(worker) and worker.channel.has_more:
            pass

    def _read_message(self, worker: W) -> bool:
        """Act on its next message, and say whether there was one."""
        try:
            message = worker.channel.receive()
        except BlockingIOError:
            return False
        except EOFError:
            self._unwatch(worker.channel.socket)
            self._leave(worker, _EXIT_SECONDS)  # its exit code is on its way, and a kill could replace it
            return False
        if worker.pid:
            self._receive(worker, message)
        elif not worker.leaving:
            worker.pid = message
            self._booting.remove(worker)
            self._spare[worker] = None
            self._keep_idle(worker)
            if self._ceiling is not None and len(self._workers) - len(self._booting) > self._ceiling:
                self._set_ceiling(None)
            self._booted.set()
        return True

    # Ending workers.

    def _make_unavailable(self, worker: W) -> None:
        self._spare.pop(worker, None)

    def _leave(self, worker: W, seconds: float) -> None:
        """Give it no further job, and this long before the pool looks at it again."""
        self._make_unavailable(worker)
        deadline = time.monotonic() + seconds
        self._set_deadline(worker, min(worker.deadline, deadline) if worker.leaving else deadline)
        worker.leaving = True

    def _dismiss(self, worker: W) -> None:
        """Let it exit by itself, so that its threads end and its exit handlers run."""
        worker.ask_to_exit()
        self._leave(worker, self._grace)

    def _kill(self, worker: W) -> None:
        worker.kill()
        self._leave(worker, 0)

    def _reap(self, worker: W) -> None:
        while worker in self._busy and self._read_message(worker):  # it may have answered as it died
            pass
        worker.read_output()
        if worker in self._busy:
            self._settle_jobs(worker)
        for workers in (self._workers, self._booting, self._busy):
            workers.discard(worker)
        if not worker.pid and self._open:
            self._boot_failed(worker.output.text() or crash_sentence(worker.exit_code))
        for source in (worker.channel.socket, worker.pipe, worker.lifeline):
            self._unwatch(source)
        worker.close()
