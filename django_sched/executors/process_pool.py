"""Runs jobs in worker processes: one job at a time in each, and one action to a process."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from django_sched.executors.base_pool import BasePool
from django_sched.executors.endings import crash_sentence, time_limit
from django_sched.executors.handles import JobHandle, WorkerHandle
from django_sched.executors.messages import AfterJob, Job, Snapshot
from django_sched.rules.states import Reason

IDLE_WORKERS = 64  # kept beyond the pool's size, because each action needs workers of its own
_BATCH_SECONDS = 0.002


class ProcessHandle(WorkerHandle):
    """A worker that runs one job at a time."""

    current: JobHandle | None = None

    def give(self, job: Job) -> float:
        """Send it a job. Returns when the job's time is up."""
        self.action, self.given_at = job.path, time.monotonic()
        self.current = JobHandle(job, self.status, 0)
        self.send(job.pack())
        limit = time_limit(job)
        return self.given_at + limit.total_seconds() if limit else math.inf

    def release_resources(self) -> None:
        """Have an idle worker close its database connections, or exit if it holds much memory."""
        self.send(None)

    def add_output(self, data: bytes) -> None:
        (self.current or self).output.add(data)

    def note_stop(self, reason: str) -> None:
        if self.current and not self.current.stop_reason:
            self.current.stop_reason = reason


class ProcessPool(BasePool[ProcessHandle]):
    def __init__(self, size: int, notify: Callable[[], object], *, on_demand: bool = False) -> None:
        super().__init__(size, notify, on_demand=on_demand)
        self._idle: dict[ProcessHandle, None] = {}
        self._idle_by_action: dict[str, dict[ProcessHandle, None]] = {}
        self._holding: dict[ProcessHandle, None] = {}
        """The idle workers that hold a database connection or much memory."""

    def slots(self, action: str) -> tuple[str, int]:
        return "", self.capacity

    def snapshots(self) -> list[Snapshot]:
        with self._lock:
            return [shot for worker in self._busy if worker.current and (shot := worker.current.snapshot())]

    def warm(self, actions: Mapping[str, int]) -> None:
        with self._lock:
            lacking = 0
            for action, count in actions.items():
                idle = list(self._idle_by_action.get(action, ()))[::-1][:count]
                for worker in idle:
                    self._keep_idle(worker)
                lacking += min(count, self._size) - len(idle)
            self._want_spares(min(lacking, self._size))

    def _new_worker(self) -> ProcessHandle:
        return ProcessHandle(self._launcher, is_first=not self._workers)

    def _workers_needed(self) -> int:
        return min(len(self._waiting), self._size - len(self._busy))

    def _capacity_with(self, workers: int) -> int:
        return min(workers, self._size)

    def _idle_workers(self) -> list[ProcessHandle]:
        return list(self._idle)

    def _report_at(self) -> float:
        """Quick jobs that began together are reported together, and so share one transaction."""
        return max([worker.given_at for worker in self._busy], default=-math.inf) + _BATCH_SECONDS

    def _dispatch(self) -> None:
        """Give each waiting job to the last worker that ran its action, or else to a spare."""
        for job in list(self._waiting):
            if len(self._busy) >= self._size:
                break
            if ready := self._idle_by_action.get(job.path) or self._spare:
                self._waiting.remove(job)
                self._make_unavailable(worker := next(reversed(ready)))
                self._busy.add(worker)
                self._set_deadline(worker, worker.give(job))
                if worker.unsent:
                    self._wake()
        while self._holding and len(self._holding) + len(self._busy) > self._size:
            del self._holding[worker := next(iter(self._holding))]
            worker.release_resources()

    def _make_idle(self, worker: ProcessHandle, after: AfterJob) -> None:
        self._idle[worker] = self._idle_by_action.setdefault(worker.action, {})[worker] = None
        if after == AfterJob.HOLDING:
            self._holding[worker] = None
        self._keep_idle(worker)
        if len(self._idle) + len(self._busy) > self._size + IDLE_WORKERS:
            self._dismiss(next(iter(self._idle)))

    def _make_unavailable(self, worker: ProcessHandle) -> None:
        if worker in self._idle:
            del self._idle[worker], self._idle_by_action[worker.action][worker]
            if not self._idle_by_action[worker.action]:
                del self._idle_by_action[worker.action]
            self._holding.pop(worker, None)
        else:
            super()._make_unavailable(worker)

    def _receive(self, worker: ProcessHandle, message: Any) -> None:
        if not (current := worker.current):
            return
        fields, after, has_output = message
        if current.stop_reason:  # its outcome waits until its children have stopped too
            current.where = current.outcome(fields).error
            self._kill(worker)
            return
        if has_output:
            worker.read_output()
        self._outcomes.append(current.outcome(fields))
        worker.current = None
        self._busy.remove(worker)
        if worker.leaving or after == AfterJob.EXITING:
            self._dismiss(worker)
        else:
            self._make_idle(worker, after)

    def _stop_job(self, run_id: int, reason: str) -> None:
        for worker in [each for each in self._busy if each.current and each.current.job.run_id == run_id]:
            self._interrupt(worker, reason)

    def _check_time_limits(self, worker: ProcessHandle, now: float) -> None:
        self._interrupt(worker, Reason.TIMEOUT.value)

    def _interrupt(self, worker: ProcessHandle, reason: str) -> None:
        self._read_message(worker)  # the job may have ended, above all if this process was frozen
        if worker.current and not worker.leaving:
            worker.note_stop(reason)
            worker.interrupt()
            self._leave(worker, self._grace)

    def _settle_jobs(self, worker: ProcessHandle) -> None:
        if current := worker.current:
            if current.stop_reason or current.begun_at():
                self._outcomes.append(
                    current.failure(crash_sentence(worker.exit_code), worker.status.stack())
                )
            else:
                self._waiting.appendleft(current.job)
