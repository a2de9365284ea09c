"""Starts a pool's worker processes, listens to them, and ends them. It knows nothing of jobs."""

import logging
import math
import selectors
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.executors.handles import LauncherHandle, WorkerHandle
from django_sched.executors.messages import error_text
from django_sched.executors.wire import Waker

logger = logging.getLogger("django_sched")

IDLE_SECONDS = 30.0
IDLE_WORKERS = 64  # kept beyond the pool's size, because each action needs workers of its own
BOOT_ATTEMPTS = 3  # before the pool says that it has a problem
_BOOT_SECONDS = 300.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.25, 5.0
_EXIT_SECONDS = 0.5
_POLL_SECONDS = 0.005

W = TypeVar("W", bound=WorkerHandle)


class Listener(ABC, Generic[W]):
    """What a supervisor leaves to its pool."""

    @abstractmethod
    def new_worker(self, launcher: LauncherHandle, *, is_first: bool) -> W: ...

    @abstractmethod
    def on_message(self, worker: W, message: Any) -> None: ...

    @abstractmethod
    def on_deadline(self, worker: W, now: float) -> None:
        """A busy worker's deadline has come."""

    @abstractmethod
    def on_death(self, worker: W) -> None:
        """A busy worker is dead, and so are its children."""


class BootFailures:
    """Once a worker has failed to start, further ones are tried one by one, with growing pauses."""

    def __init__(self) -> None:
        self.ceiling: int | None = None
        """How many workers there were at the last failure."""
        self.retry_at = 0.0
        self._count, self._error = 0, ""

    @property
    def problem(self) -> str:
        return self._error if self.ceiling == 0 and self._count >= BOOT_ATTEMPTS else ""

    def add(self, cause: str, workers: int, *, log: bool) -> None:
        if (now := time.monotonic()) >= self.retry_at:  # workers that fail together count once
            self.retry_at = now + min(
                _FIRST_RETRY_SECONDS * 2 ** min(self._count, 10), _LONGEST_RETRY_SECONDS
            )
            self._error = error_text(_("A worker process could not be started."), cause)
            self._count += 1
            if log and self._count == BOOT_ATTEMPTS:
                logger.error("%s", self._error)
        self.ceiling = workers


class Supervisor(Generic[W]):
    """A worker is booting, then spare, then busy and idle in turn with one action, and at last leaving.

    Each has a deadline, whose meaning depends on that state. The pool's lock guards all but `wait`.
    """

    def __init__(self, pool: Listener[W], *, on_demand: bool) -> None:
        self._pool, self._on_demand = pool, on_demand
        self.workers: set[W] = set()
        self.busy: set[W] = set()
        self.idle: dict[W, None] = {}
        """An ordered set, with the least recently used first."""
        self._booting: set[W] = set()
        self._spare: list[W] = []
        self._spares_wanted, self._warm_until = 0, 0.0
        self.failures = BootFailures()
        self.booted = threading.Event()
        """Set once a worker is ready, or it is clear that none can start."""
        self.is_open = False
        self.next_deadline = math.inf
        """When `meet_deadlines` and `start_workers` must next be called."""

    def open(self) -> None:
        self.grace = conf.get().kill_grace.total_seconds()
        self.waker = Waker()
        self._selector = selectors.DefaultSelector()
        self._launcher = LauncherHandle.acquire()
        self._watch(self.waker.fileno(), partial(self.waker.wait, 0))
        self.failures, self.is_open = BootFailures(), True
        if self._on_demand:
            self.booted.set()
        else:
            self.booted.clear()
            self.next_deadline = 0

    def end_all(self) -> None:
        self.is_open = False
        for worker in self.workers:
            if worker in self.busy or worker in self._booting:
                self.kill(worker)
            elif not worker.leaving:
                self.dismiss(worker)

    def close(self) -> None:
        """Call this once the last worker has gone."""
        self._launcher.release()
        self._selector.close()
        self.waker.close()

    # Deadlines.

    def set_deadline(self, worker: W, deadline: float) -> None:
        worker.deadline = deadline
        # Large arguments take several sends.
        self.next_deadline = 0 if worker.unsent else min(self.next_deadline, deadline)

    def _keep_idle(self, worker: W) -> None:
        self.set_deadline(worker, time.monotonic() + IDLE_SECONDS)

    def meet_deadlines(self, now: float) -> None:
        if self.next_deadline > now:
            return
        for worker in [worker for worker in self.workers if worker.deadline <= now]:
            self._meet_deadline(worker, now)
        self.next_deadline = min((worker.deadline for worker in self.workers), default=math.inf)
        for worker in self.busy:
            if worker.unsent:
                worker.send_more()
                self.next_deadline = min(self.next_deadline, now + _POLL_SECONDS)

    def _meet_deadline(self, worker: W, now: float) -> None:
        if worker.killed_at is not None:
            if worker.is_gone(now):
                self._reap(worker)
            else:
                worker.deadline = now + min(max(now - worker.killed_at, _POLL_SECONDS), 1.0)
        elif worker.leaving:
            self.kill(worker)
        elif worker in self._booting:
            self._launcher.stop()  # it may be the launcher that hangs
            self.kill(worker)
        elif worker in self.busy:
            self._pool.on_deadline(worker, now)
        elif worker in self._spare and len(self._spare) <= self._spare_target(now):
            worker.deadline = now + IDLE_SECONDS
        else:
            self.dismiss(worker)

    # Lending workers to the pool.

    def take(self, action: str) -> W | None:
        """The last worker that ran this action, or else a spare. It is busy until it is put back."""
        if worker := next((each for each in reversed(self.idle) if each.action == action), None):
            del self.idle[worker]
        elif self._spare:
            worker = self._spare.pop()
            worker.action, self.next_deadline = action, 0  # another may have to take its place
        else:
            return None
        self.busy.add(worker)
        worker.deadline = math.inf
        return worker

    def put_back(self, worker: W, size: int) -> None:
        """It has no job left. `size` is how many workers the pool keeps besides `IDLE_WORKERS`."""
        self.busy.discard(worker)
        if worker.retired:
            self.dismiss(worker)
            return
        self.idle[worker] = None
        self._keep_idle(worker)
        if len(self.idle) > IDLE_WORKERS + max(size - len(self.busy), 0):
            self.dismiss(next(iter(self.idle)))

    def warm(self, wanted: Mapping[str, int], most: int) -> None:
        """Have these many workers ready for each action: idle ones, and up to `most` spares."""
        lacking = dict(wanted)
        for worker in reversed(self.idle):
            if lacking.get(worker.action):
                lacking[worker.action] -= 1
                self._keep_idle(worker)
        self._spares_wanted = min(sum(lacking.values()), most)
        self._warm_until = time.monotonic() + IDLE_SECONDS
        if self._spares_wanted > len(self._spare) + len(self._booting):
            self.next_deadline = 0

    def want_one_spare_less(self) -> None:
        self._spares_wanted = max(self._spares_wanted - 1, 0)

    # Starting workers.

    def start_workers(self, needed: int, now: float) -> int:
        """Start the workers that jobs wait for, and the spares. Returns how many there is no room for."""
        needed -= len(self._booting)
        for _count in range(needed + self._spare_target(now) - len(self._spare)):
            at_ceiling = self.failures.ceiling is not None and len(self.workers) >= self.failures.ceiling
            if at_ceiling and (now < self.failures.retry_at or self._booting):
                break
            self._start_worker(now)
            needed -= 1
        if self.failures.retry_at > now:
            self.next_deadline = min(self.next_deadline, self.failures.retry_at)
        return max(needed - sum(worker.leaving for worker in self.workers), 0) if needed > 0 else 0

    def _spare_target(self, now: float) -> int:
        least = 0 if self._on_demand and self.failures.ceiling is None else 1
        return max(self._spares_wanted, least) if now < self._warm_until else least

    def _start_worker(self, now: float) -> None:
        try:
            worker = self._pool.new_worker(self._launcher, is_first=not self.workers)
        except OSError as error:
            self._boot_failed(str(error))
            return
        self.workers.add(worker)
        self._booting.add(worker)
        self.set_deadline(worker, now + _BOOT_SECONDS)
        self._watch(worker.channel.socket, partial(self.read_messages, worker))
        self._watch(worker.pipe, partial(self._read_output, worker))
        self._watch(worker.lifeline, partial(self._read_exit_code, worker))

    def _boot_succeeded(self, worker: W, pid: int) -> None:
        worker.pid = pid
        self._booting.remove(worker)
        self._spare.append(worker)
        self._keep_idle(worker)
        if (
            self.failures.ceiling is not None
            and len(self.workers) - len(self._booting) > self.failures.ceiling
        ):
            self.failures = BootFailures()
        self.next_deadline = 0  # if boots have failed, the next is tried only now
        self.booted.set()

    def _boot_failed(self, cause: str) -> None:
        self.failures.add(cause, len(self.workers), log=self.booted.is_set())
        if self.failures.problem:
            self.booted.set()

    # Reading from workers.

    def wait(self, seconds: float) -> list[Callable[[], object]]:
        """Sleep until there is something to read. Returns the calls that read it."""
        return [key.data for key, _mask in self._selector.select(min(seconds, 86_400))]

    def read_messages(self, worker: W) -> None:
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
            self.leave(worker, _EXIT_SECONDS)  # its exit code is on its way, and a kill could replace it
            return False
        if worker.pid:
            self._pool.on_message(worker, message)
        elif not worker.leaving:
            self._boot_succeeded(worker, pid=message)
        return True

    def _read_output(self, worker: W) -> None:
        if not worker.read_output():
            self._unwatch(worker.pipe)

    def _read_exit_code(self, worker: W) -> None:
        self._unwatch(worker.lifeline)
        worker.read_exit_code()
        self.kill(worker)

    def _watch(self, source: socket.socket | int, read: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, read)

    def _unwatch(self, source: socket.socket | int) -> None:
        with suppress(KeyError):
            self._selector.unregister(source)

    # Ending workers.

    def leave(self, worker: W, seconds: float) -> None:
        """Give it no further job, and kill it if it is still there after this long."""
        if worker in self._spare:
            self._spare.remove(worker)
        self.idle.pop(worker, None)
        deadline = time.monotonic() + seconds
        self.set_deadline(worker, min(worker.deadline, deadline) if worker.leaving else deadline)
        worker.leaving = worker.retired = True

    def dismiss(self, worker: W) -> None:
        """Let it exit by itself, so that its threads end and its exit handlers run."""
        worker.ask_to_exit()
        self.leave(worker, self.grace)

    def kill(self, worker: W) -> None:
        worker.kill()
        self.leave(worker, 0)

    def _reap(self, worker: W) -> None:
        while worker in self.busy and self._read_message(worker):  # it may have answered as it died
            pass
        worker.read_output()
        if worker in self.busy:
            self._pool.on_death(worker)
        for workers in (self.workers, self._booting, self.busy):
            workers.discard(worker)
        if not worker.pid and self.is_open:
            self._boot_failed(worker.output.text() or worker.crash_sentence())
        for source in (worker.channel.socket, worker.pipe, worker.lifeline):
            self._unwatch(source)
        worker.close()
