"""What the runner needs from a pool of workers, what all pools have in common, and the default pool."""

import logging
import math
import sys
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

from django.core.exceptions import ImproperlyConfigured
from django.utils.translation import gettext as _

from django_sched.executors.handles import JobHandle, LauncherHandle, WorkerHandle
from django_sched.executors.messages import AfterJob, Job, Outcome, Snapshot, error_text
from django_sched.executors.supervisor import Listener, Supervisor, W
from django_sched.rules.states import Reason

logger = logging.getLogger("django_sched")

_BATCH_SECONDS = 0.002


def commands_pool(executor: str) -> str:
    """The name of the pool that runs a shared executor's management commands."""
    return f"{executor} (commands)"


class BootError(RuntimeError):
    """No worker could be started."""


class Pool(Protocol):
    """Runs jobs, and stops those that must stop. It never uses the database.

    A pool is made with a `notify` function. It calls that, from its own thread, when there are outcomes to
    collect or jobs to withdraw, and when `capacity` or `problem` changes.
    """

    @property
    def capacity(self) -> int:
        """How many jobs it can run at once just now: its size, or fewer while it cannot start workers."""

    @property
    def problem(self) -> str:
        """Why it has no worker and cannot start one. Empty if it can run jobs."""

    def slots(self, action: str) -> tuple[str, int]:
        """The name of the slots that this action's jobs take, and how many of them the pool has just now."""

    def start(self) -> None:
        """Return once a worker is ready, or raise `BootError`."""

    def close(self) -> None:
        """End every worker. Jobs in flight are killed, and `collect` has them as interrupted."""

    def submit_many(self, jobs: Iterable[Job]) -> None:
        """Run each job when a worker is free. It comes back once, from `collect` or from `withdraw`."""

    def collect(self) -> list[Outcome]:
        """The outcomes since the last call."""

    def withdraw(self) -> list[Job]:
        """Give back the submitted jobs that have not begun, and for which no worker can be started."""

    def stop(self, run_id: int, reason: str) -> None:
        """Interrupt a job, and kill it after `KILL_GRACE`. The first reason given is the outcome's."""

    def seconds_running(self, run_id: int) -> float:
        """How long ago the job began. Zero if it has not, or has ended."""

    def snapshots(self) -> list[Snapshot]:
        """The running jobs whose output or progress has changed since the last call."""

    def warm(self, actions: Mapping[str, int]) -> None:
        """Get workers ready: these many jobs of these actions are due within seconds."""


class BasePool(Listener[W]):
    """Queues jobs for the workers of its supervisor, and keeps their outcomes.

    One thread watches the workers and never uses the database, so nothing delays a timeout.
    A pool that is `on_demand` has no thread before its first job, and no worker while it is not used.
    """

    def __init__(self, size: int, notify: Callable[[], object], *, on_demand: bool = False) -> None:
        self._size, self._notify = size, notify
        self._supervisor = Supervisor[W](self, on_demand=on_demand)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._wakes_at = math.inf
        self._waiting: list[Job] = []
        self._outcomes: list[Outcome] = []
        self._has_news = False

    @property
    def capacity(self) -> int:
        ceiling = self._supervisor.failures.ceiling
        return self._size if ceiling is None else self._capacity_with(ceiling)

    @property
    def problem(self) -> str:
        return self._supervisor.failures.problem

    def start(self) -> None:
        if sys.platform == "win32":
            raise ImproperlyConfigured(
                _("The scheduler needs Linux or macOS. On Windows, use WSL or Docker.")
            )
        try:
            self._supervisor.open()
        except OSError as error:
            raise BootError(error_text(_("A worker process could not be started."), str(error))) from error
        self._thread, self._wakes_at = None, math.inf
        try:
            if not self._supervisor.booted.is_set():
                self._wake()
            self._supervisor.booted.wait()
            if problem := self.problem:
                raise BootError(problem)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            if self._supervisor.is_open:
                for given in self._given():
                    given.stop_reason = given.stop_reason or Reason.INTERRUPTED.value
                self._supervisor.end_all()
                self._hand_out()
                self._wake()
        if self._thread:
            self._thread.join()

    def submit_many(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._waiting.extend(jobs)
            self._hand_out()
            self._wake_if_needed()

    def collect(self) -> list[Outcome]:
        with self._lock:
            outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def withdraw(self) -> list[Job]:
        if self._supervisor.failures.ceiling is None:
            return []
        with self._lock:
            room = max(self.capacity - len(self._supervisor.busy), 0)
            # A callback stays, because its run has ended and cannot be made pending.
            jobs = [job for job in self._waiting[room:] if not job.is_callback]
            self._waiting[room:] = [job for job in self._waiting[room:] if job.is_callback]
        return jobs

    def stop(self, run_id: int, reason: str) -> None:
        with self._lock:
            for job in [job for job in self._waiting if job.run_id == run_id]:
                self._fail_waiting(job, str(reason))
            for worker in [worker for worker in self._supervisor.busy if run_id in worker.jobs]:
                self._interrupt(worker, worker.jobs[run_id], str(reason))
            if self._thread:
                self._wake()

    def seconds_running(self, run_id: int) -> float:
        with self._lock:
            begun = [each.jobs[run_id].begun_at() for each in self._supervisor.busy if run_id in each.jobs]
        return time.monotonic() - begun[0] if any(begun) else 0

    def snapshots(self) -> list[Snapshot]:
        with self._lock:
            return [shot for given in self._given() if (shot := given.snapshot())]

    def on_death(self, worker: W) -> None:
        """Fail the jobs that had begun, and put the others back."""
        begun = [given for given in worker.jobs.values() if given.stop_reason or given.begun_at()]
        crash = worker.killed_because or worker.crash_sentence()
        if len(begun) > 1 and not worker.killed_because:
            shared = _("This run was one of %(count)d in that process, and may not be the cause.")
            crash += " " + shared % {"count": len(begun)}
        stack = worker.blocked_at or worker.status.stack()
        self._outcomes += [given.failure(crash, stack) for given in begun]
        self._waiting[:0] = [
            given.job for given in worker.jobs.values() if not (given.stop_reason or given.begun_at())
        ]

    # What each kind of pool decides for itself, besides the methods of `Listener`.

    @abstractmethod
    def _dispatch(self) -> None:
        """Give the waiting jobs to workers, as far as there is room."""

    @abstractmethod
    def _interrupt(self, worker: W, given: JobHandle, reason: str) -> None: ...

    @abstractmethod
    def _workers_needed(self) -> int:
        """How many new workers the waiting jobs could use at once."""

    @abstractmethod
    def _capacity_with(self, workers: int) -> int:
        """How many jobs it can run at once if it can have only so many workers."""

    def _report_at(self) -> float:
        """When to report the outcomes that there are."""
        return 0.0

    # The pool's thread.

    def _run(self) -> None:
        reads: list[Callable[[], object]] = []
        reported = self.capacity, self.problem
        while True:
            with self._lock:
                try:
                    self._step(reads)
                    self._wakes_at = self._supervisor.next_deadline
                except Exception:  # without this thread, no job would ever end
                    logger.exception("The worker pool met an unexpected error.")
                    self._wakes_at = time.monotonic() + 1
                now, state = time.monotonic(), (self.capacity, self.problem)
                notify = self._has_news or bool(self._outcomes) or state != reported
                sleep = self._wakes_at - now
                if notify and (delay := self._report_at() - now) > 0:
                    notify, sleep = False, min(sleep, delay)
                if notify:
                    self._has_news, reported = False, state
                finished = not (self._supervisor.is_open or self._supervisor.workers)
            if notify:
                try:
                    self._notify()
                except Exception:
                    logger.exception("The worker pool could not report an outcome.")
            if finished:
                break
            reads = self._supervisor.wait(sleep)
        self._supervisor.close()

    def _step(self, reads: list[Callable[[], object]]) -> None:
        supervisor = self._supervisor
        for read in reads:
            read()
        now = time.monotonic()
        if not self._waiting and supervisor.next_deadline > now:  # as after most jobs
            return
        supervisor.meet_deadlines(now)
        self._hand_out()
        if supervisor.is_open:
            lacking = supervisor.start_workers(self._workers_needed(), now)
            if self._waiting and supervisor.failures.ceiling is not None:
                for worker in list(supervisor.idle)[:lacking]:
                    supervisor.dismiss(worker)  # to make room for a worker of another action
                self._has_news |= len(self._waiting) + len(supervisor.busy) > self.capacity  # for `withdraw`

    def _wake(self) -> None:
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="django_sched.pool", daemon=True)
            self._thread.start()
        elif self._wakes_at:
            self._wakes_at = 0.0
            self._supervisor.waker.wake()

    def _wake_if_needed(self) -> None:
        if self._waiting or self._supervisor.next_deadline < self._wakes_at:
            self._wake()

    # Jobs.

    def _given(self) -> list[JobHandle]:
        return [given for worker in self._supervisor.busy for given in worker.jobs.values()]

    def _hand_out(self) -> None:
        if not self._waiting:
            return
        if not self._supervisor.is_open:
            for job in list(self._waiting):
                self._fail_waiting(job, Reason.INTERRUPTED.value)
        elif problem := self._supervisor.failures.problem:
            for job in [job for job in self._waiting if job.is_callback]:
                self._fail_waiting(job, Reason.CRASHED.value, problem)
        self._dispatch()

    def _fail_waiting(self, job: Job, reason: str, error: str = "") -> None:
        self._waiting.remove(job)
        error = error or job.stop_sentence(reason)
        self._outcomes.append(Outcome(job, reason, datetime.now(UTC), timedelta(), error))


class ProcessPool(BasePool[WorkerHandle]):
    """Runs one job at a time in each process, and one action to a process."""

    def slots(self, action: str) -> tuple[str, int]:
        return "", self.capacity

    def warm(self, actions: Mapping[str, int]) -> None:
        with self._lock:
            self._supervisor.warm({action: min(n, self._size) for action, n in actions.items()}, self._size)
            self._wake_if_needed()

    def new_worker(self, launcher: LauncherHandle, *, is_first: bool) -> WorkerHandle:
        return WorkerHandle(launcher, is_first=is_first)

    def on_message(self, worker: WorkerHandle, message: Any) -> None:
        [given] = worker.jobs.values()
        fields, after, has_output = message
        if given.stop_reason:  # its outcome waits until its children have stopped too
            given.where = given.outcome(fields).error
            self._supervisor.kill(worker)
            return
        if has_output:
            worker.read_output()
        self._outcomes.append(given.outcome(fields))
        worker.jobs.clear()
        worker.is_holding = after == AfterJob.HOLDING
        worker.retired |= after == AfterJob.EXITING
        self._supervisor.put_back(worker, self._size)

    def on_deadline(self, worker: WorkerHandle, now: float) -> None:
        [given] = worker.jobs.values()
        self._interrupt(worker, given, Reason.TIMEOUT.value)

    def _dispatch(self) -> None:
        supervisor = self._supervisor
        for job in list(self._waiting):
            if len(supervisor.busy) >= self._size:
                break
            if worker := supervisor.take(job.path):
                self._waiting.remove(job)
                given = worker.give(job, slot=0)
                worker.send(job.pack())
                supervisor.set_deadline(worker, given.deadline)
        holding = [worker for worker in reversed(supervisor.idle) if worker.is_holding]
        for worker in holding[self._size - len(supervisor.busy) :]:
            worker.is_holding = False
            worker.send(None)  # it closes its connections, or exits if it holds much memory

    def _interrupt(self, worker: WorkerHandle, given: JobHandle, reason: str) -> None:
        self._supervisor.read_messages(worker)  # the job may have ended, above all if this process was frozen
        if worker.jobs and not worker.leaving:
            given.stop_reason = reason
            worker.interrupt()
            self._supervisor.leave(worker, self._supervisor.grace)

    def _workers_needed(self) -> int:
        return min(len(self._waiting), self._size - len(self._supervisor.busy))

    def _capacity_with(self, workers: int) -> int:
        return min(workers, self._size)

    def _report_at(self) -> float:
        """Quick jobs that began together are reported together, and so share one transaction."""
        return max([worker.given_at for worker in self._supervisor.busy], default=-math.inf) + _BATCH_SECONDS
