"""Runs many jobs at once, in one process for each action."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.actions import COMMAND_PREFIX
from django_sched.executors import wire
from django_sched.executors.base_pool import BasePool
from django_sched.executors.endings import crash_sentence, time_limit
from django_sched.executors.handles import JobHandle, LauncherHandle, WorkerHandle
from django_sched.executors.messages import Job, News, Order, Outcome, SharedLimits, Snapshot
from django_sched.executors.process_pool import IDLE_WORKERS, ProcessPool
from django_sched.rules.states import Reason

_START_SECONDS = 1.0  # in which a worker that is not stuck begins a job
_CHECK_SECONDS = 0.1


class SharedHandle(WorkerHandle):
    """A worker that runs many jobs at once. Each is known by its slot."""

    def __init__(self, parent: LauncherHandle, shared: SharedLimits, *, is_first: bool) -> None:
        super().__init__(parent, is_first=is_first, shared=shared)
        self._slots = shared.slots
        self._free: list[int] = []
        self.jobs: dict[int, JobHandle] = {}
        self.slot_of_run: dict[int, int] = {}
        self.time_up_at: dict[int, float] = {}
        """For the jobs with a time limit: the earliest time at which it can be reached."""
        self.kill_at: dict[int, float] = {}
        """For the jobs that were told to stop: when their grace ends."""
        self.jobs_given = self.connections = self.connection_limit = 0
        self.reserved = 0
        """The connections that it has, or may open. A lower limit counts only once it has answered."""
        self.given_at = self.heard_at = 0.0
        self.is_async = self.stack_requested = False
        self.crash = self.crash_stack = ""
        """Why the pool killed it, as its other jobs are told."""

    @property
    def room(self) -> int:
        return self._slots - len(self.jobs)

    def give(self, jobs: list[Job]) -> float:
        """Send it jobs. Returns the earliest time at which one of them can reach its limit."""
        self.given_at, first, batch = time.monotonic(), math.inf, []
        for job in jobs:
            slot = self.slot_of_run[job.run_id] = self._free.pop() if self._free else len(self.jobs)
            self.jobs[slot] = JobHandle(job, self.status, slot)
            batch.append((slot, job.pack()))
            if limit := time_limit(job):
                self.time_up_at[slot] = self.given_at + limit.total_seconds()
                first = min(first, self.time_up_at[slot])
        self.jobs_given += len(jobs)
        self.send((Order.RUN, batch))
        return first

    def take(self, slot: int) -> JobHandle:
        """Forget a job that has ended."""
        ended = self.jobs.pop(slot)
        del self.slot_of_run[ended.job.run_id]
        self.time_up_at.pop(slot, None)
        self.kill_at.pop(slot, None)
        self._free.append(slot)
        return ended

    def add_output(self, data: bytes) -> None:
        for slot, text in wire.read_tagged(data):
            (self if slot is None else self.jobs.get(slot, self)).output.add(text)

    def note_stop(self, reason: str) -> None:
        for each in self.jobs.values():
            each.stop_reason = each.stop_reason or reason


class SharedPool(BasePool[SharedHandle]):
    """A worker that must be replaced is retired: it gets no new job, and ends when its others have.

    A management command needs a process to itself, so those go to an ordinary pool of `workers`.
    """

    def __init__(self, shared: SharedLimits, workers: int, notify: Callable[[], object]) -> None:
        super().__init__(shared.concurrency + shared.threads, notify, on_demand=True)
        self._limits = shared
        self._commands = ProcessPool(min(workers, shared.threads), notify, on_demand=True)
        self._by_action: dict[str, SharedHandle] = {}
        """The workers that are not retired."""
        self._async_actions: set[str] = set()

    @property
    def problem(self) -> str:
        return super().problem or self._commands.problem

    def slots(self, action: str) -> tuple[str, int]:
        if action in self._async_actions:
            return "async", self.capacity and self._limits.concurrency
        if action.startswith(COMMAND_PREFIX):
            return "commands", self._commands.capacity
        return "threads", self.capacity and self._limits.threads

    def start(self) -> None:
        super().start()
        self._commands.start()

    def close(self) -> None:
        self._commands.close()
        super().close()

    def submit_many(self, jobs: Iterable[Job]) -> None:
        functions: list[Job] = []
        commands: list[Job] = []
        for job in jobs:
            (commands if job.path.startswith(COMMAND_PREFIX) else functions).append(job)
        if functions:
            super().submit_many(functions)
        if commands:
            self._commands.submit_many(commands)

    def collect(self) -> list[Outcome]:
        return super().collect() + self._commands.collect()

    def withdraw(self) -> list[Job]:
        return super().withdraw() + self._commands.withdraw()

    def stop(self, run_id: int, reason: str) -> None:
        super().stop(run_id, reason)
        self._commands.stop(run_id, reason)

    def snapshots(self) -> list[Snapshot]:
        with self._lock:
            shots = [
                shot for worker in self._busy for job in worker.jobs.values() if (shot := job.snapshot())
            ]
        return shots + self._commands.snapshots()

    def warm(self, actions: Mapping[str, int]) -> None:
        commands = {action: count for action, count in actions.items() if action.startswith(COMMAND_PREFIX)}
        self._commands.warm(commands)
        with self._lock:
            for worker in self._idle_workers():
                if worker.action in actions:
                    self._keep_idle(worker)
            self._want_spares(min(len(actions.keys() - commands - self._by_action.keys()), IDLE_WORKERS))

    def _new_worker(self) -> SharedHandle:
        return SharedHandle(self._launcher, self._limits, is_first=not self._workers)

    def _workers_needed(self) -> int:
        return len({job.path for job in self._waiting} - self._by_action.keys())

    def _capacity_with(self, workers: int) -> int:
        return self._size if workers else 0

    def _idle_workers(self) -> list[SharedHandle]:
        idle = [worker for worker in self._by_action.values() if not worker.jobs]
        return sorted(idle, key=lambda worker: worker.heard_at)

    # Handing out jobs.

    def _dispatch(self) -> None:
        if not self._waiting:
            return
        batches: dict[str, list[Job]] = {}
        for job in self._waiting:
            batches.setdefault(job.path, []).append(job)
        self._waiting = deque()
        for action, jobs in batches.items():
            worker = self._by_action.get(action) or self._assign_spare(action)
            room = worker.room if worker else 0
            if worker and room:
                self._give(worker, jobs[:room])
            self._waiting.extend(jobs[room:])

    def _assign_spare(self, action: str) -> SharedHandle | None:
        if not self._spare:
            return None
        for idle in self._idle_workers()[:-IDLE_WORKERS]:
            self._dismiss(idle)
        worker = self._by_action[action] = self._spare.popitem()[0]
        worker.action = action
        self._spares_wanted = max(self._spares_wanted - 1, 0)
        return worker

    def _give(self, worker: SharedHandle, jobs: list[Job]) -> None:
        if worker not in self._busy:
            self._busy.add(worker)
            worker.deadline = math.inf
            self._share_connections()
        self._set_deadline(worker, min(worker.deadline, worker.give(jobs)))
        if worker.unsent:
            self._wake()
        if worker.jobs_given >= limits.WORKER_JOBS:
            self._make_unavailable(worker)

    def _share_connections(self) -> None:
        """Divide `THREADS` connections among the event loops. One gets more only as others give them up."""
        if not any(worker.is_async for worker in self._busy):
            return
        loops = [worker for worker in self._workers if worker.is_async]
        active = [worker for worker in loops if worker in self._busy or worker.connections]
        free = max(self._limits.threads - sum(worker.reserved for worker in loops), 0)
        for worker in loops:
            share = self._limits.threads // len(active) if worker in active else 0
            limit = min(share, worker.reserved + free)
            if limit > worker.reserved:
                free, worker.reserved = free - (limit - worker.reserved), limit
            if limit != worker.connection_limit:
                worker.connection_limit = limit
                worker.send((Order.LIMIT_CONNECTIONS, limit))

    def _make_unavailable(self, worker: SharedHandle) -> None:
        super()._make_unavailable(worker)
        if self._by_action.get(worker.action) is worker:
            del self._by_action[worker.action]

    # Hearing from workers.

    def _receive(self, worker: SharedHandle, message: Any) -> None:
        worker.heard_at = time.monotonic()
        worker.read_output()
        for kind, slot, value in message:
            if kind == News.ENDED:
                ended = worker.take(slot)
                self._outcomes.append(ended.outcome(value) if value else ended.failure())
            elif kind == News.STOPPING:
                worker.jobs[slot].where = value
            elif kind == News.IS_ASYNC:
                self._learn_kind(worker, is_async=value)
            elif kind == News.RETIRING:
                self._make_unavailable(worker)
                worker.send((Order.RETIRED, None))
            elif kind == News.CONNECTIONS:
                limit, worker.connections = value
                if limit == worker.connection_limit:
                    worker.reserved = max(limit, worker.connections)
            elif kind == News.BLOCKED:
                worker.crash = _("The worker process was killed, because a job blocked its event loop.")
                worker.crash_stack = value
                self._kill(worker)
        if not worker.jobs:
            self._busy.discard(worker)
            if self._by_action.get(worker.action) is worker:
                self._keep_idle(worker)
            elif not worker.leaving:
                self._dismiss(worker)
        self._share_connections()

    def _learn_kind(self, worker: SharedHandle, *, is_async: bool) -> None:
        worker.is_async = is_async
        (self._async_actions.add if is_async else self._async_actions.discard)(worker.action)
        self._changed |= is_async

    # Stopping jobs.

    def _stop_job(self, run_id: int, reason: str) -> None:
        for worker in self._busy:
            if run_id in worker.slot_of_run:
                self._interrupt(worker, worker.slot_of_run[run_id], reason)

    def _interrupt(self, worker: SharedHandle, slot: int, reason: str) -> None:
        if not worker.jobs[slot].stop_reason:
            worker.jobs[slot].stop_reason = reason
            worker.time_up_at.pop(slot, None)
            worker.kill_at[slot] = time.monotonic() + self._grace
            worker.send((Order.STOP, slot))
            self._set_deadline(worker, min(worker.deadline, worker.kill_at[slot]))

    def _check_time_limits(self, worker: SharedHandle, now: float) -> None:
        self._read_messages(worker)  # jobs may have ended, above all if this process was frozen
        if worker.leaving or not worker.jobs:
            return
        for slot in [slot for slot, at in worker.time_up_at.items() if at <= now]:
            limit, begun_at = time_limit(worker.jobs[slot].job), worker.jobs[slot].begun_at()
            worker.time_up_at[slot] = (begun_at or now) + (limit.total_seconds() if limit else math.inf)
            if worker.time_up_at[slot] <= now:
                self._interrupt(worker, slot, Reason.TIMEOUT.value)
        worker.deadline = min([*worker.time_up_at.values(), *worker.kill_at.values()], default=math.inf)
        if worker.deadline <= now:  # a job has not stopped
            self._make_unavailable(worker)
            worker.deadline = now + _CHECK_SECONDS
            self._kill_unless_needed(worker, now)

    def _kill_unless_needed(self, worker: SharedHandle, now: float) -> None:
        """Kill a worker with a job that will not stop, unless its other jobs can still finish."""
        others = [job for slot, job in worker.jobs.items() if worker.kill_at.get(slot, math.inf) > now]
        if now > worker.given_at + _START_SECONDS:
            others = [job for job in others if job.begun_at()]
        silence = now - max(worker.heard_at, min(worker.kill_at.values()))
        if others and silence < limits.BLOCKED_LOOP.total_seconds():
            return
        if not worker.stack_requested and not all(worker.jobs[slot].where for slot in worker.kill_at):
            worker.stack_requested = True  # code in C holds the GIL, so only `faulthandler` can answer
            worker.interrupt()
            return
        worker.crash = _("The worker process was killed, because another job in it did not stop.")
        self._kill(worker)

    def _settle_jobs(self, worker: SharedHandle) -> None:
        begun = [job for job in worker.jobs.values() if job.stop_reason or job.begun_at()]
        crash = worker.crash or crash_sentence(worker.exit_code)
        if len(begun) > 1 and not worker.crash:
            shared = _("This run was one of %(count)d in that process, and may not be the cause.")
            crash += " " + shared % {"count": len(begun)}
        stack = worker.crash_stack or worker.status.stack()
        self._outcomes += [job.failure(crash, stack) for job in begun]
        others = [job.job for job in worker.jobs.values() if not (job.stop_reason or job.begun_at())]
        self._waiting.extendleft(reversed(others))
