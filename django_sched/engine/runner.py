"""Claims, starts, watches and records runs, in a scheduler and in a remote executor's worker alike."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django.db import Error as DatabaseError
from django.utils.translation import gettext as _

from django_sched import conf, limits
from django_sched.db import WriteBatch
from django_sched.db.rows import RunRow
from django_sched.engine import outcomes
from django_sched.engine.events import Event
from django_sched.engine.planner.ready import FreeWorkers
from django_sched.engine.recorder import Finished, Recorder, event_for
from django_sched.executors.messages import Job, Outcome
from django_sched.executors.pool import Pool
from django_sched.models import Run
from django_sched.rules.states import SNOOZED, Reason, State

RUNNING = State.RUNNING.value
LOST_CONNECTIONS = 3
"""How often writing outcomes may cost the connection before the largest is taken to be the cause."""

Slot = tuple[str, str]
"""The name of a pool, and which of its slots a job takes."""


class Changes(NamedTuple):
    """What the leader has to learn of a turn's outcomes."""

    completed: list[int]
    runs: list[int]
    """Other runs, to be read again."""
    tasks: list[int]
    """`once` tasks that are now done."""


class Runner:
    """In each turn: `collect`, `record` and `claim`; then, only if the turn commits, `dispatch`."""

    def __init__(self, recorder: Recorder, pools: Mapping[str, Pool]) -> None:
        self.recorder, self.pools = recorder, pools
        self.store, self.isolation = recorder.store, recorder.isolation
        self.in_doubt = False
        """Whether to compare our runs with their rows: after a failed turn, or on a new connection."""
        self.runs: dict[int, RunRow] = {}
        """The runs that this process owns, from their claim until their outcome is stored."""
        self.executing: dict[int, Slot] = {}
        """The runs whose jobs are in a pool."""
        self._busy = Counter[Slot]()
        self._claimed: list[RunRow] = []
        self._outcomes: dict[int, Outcome] = {}
        self._amendments: dict[int, Outcome] = {}
        """For runs that have ended already: a timeout's callback, or a job that was given up as lost."""
        self._withdrawn: list[int] = []
        self._timed_out: dict[int, Outcome] = {}
        self._stored: list[int] = []
        self._interrupted = False
        self._lost_connections = 0

    @property
    def is_idle(self) -> bool:
        return not (self.runs or self._claimed)

    @property
    def is_routine(self) -> bool:
        """Whether `record` has only plain successes to write, and nothing to read."""
        if self.in_doubt or self._amendments or self._withdrawn:
            return False
        return not any(outcome.reason or outcome.job.once for outcome in self._outcomes.values())

    @property
    def problem(self) -> str:
        """Why jobs cannot be started, if so."""
        return next((pool.problem for pool in self.pools.values() if pool.problem), "")

    def free_workers(self) -> FreeWorkers:
        busy = self._busy
        if self._claimed or not self.is_routine:
            callbacks = [self.runs[pk] for pk, outcome in self._outcomes.items() if _needs_callback(outcome)]
            busy = busy + Counter(map(self._slot, self._claimed + callbacks))
        total = {name: pool.capacity for name, pool in self.pools.items()}
        for (name, _kind), count in busy.items():
            total[name] -= count

        def slots(executor: str, action: str) -> tuple[Slot, int]:
            kind, count = self.pools[executor].slots(action)
            return (executor, kind), count - busy[executor, kind]

        return FreeWorkers(total, slots)

    def collect(self) -> None:
        """Take the outcomes from the pools. They are kept until a turn has stored them."""
        for pool in self.pools.values():
            for outcome in pool.collect():
                run_id = outcome.job.run_id
                if outcome.job.is_callback:
                    self._amendments[run_id] = outcomes.with_callback(self._timed_out.pop(run_id), outcome)
                else:
                    self._outcomes[run_id] = outcome
                    self.in_doubt |= outcome.reason in (Reason.LOST, Reason.CANCELLED)
                self._busy[self.executing.pop(run_id)] -= 1
            for job in pool.withdraw():
                self._busy[self.executing.pop(job.run_id)] -= 1
                if job.is_callback:
                    del self._timed_out[job.run_id], self.runs[job.run_id]
                else:
                    self._withdrawn.append(job.run_id)

    def record(self, batch: WriteBatch, now: datetime) -> Changes:
        self._stored = []
        changes = Changes([], [], [])
        if self.in_doubt:
            changes.runs.extend(self._compare_with_rows(batch))
        self._refuse_snoozes()
        if self.isolation.careful:
            waiting = [*self._outcomes, *self._amendments, *self._withdrawn]
            self.isolation.avoid_locked(Run, {pk: self.runs[pk].task.id for pk in waiting})
        stored = set(self._stored)
        finished = [(self.runs[pk], outcome) for pk, outcome in self._outcomes.items() if pk not in stored]

        def end(some: list[Finished]) -> None:
            changes.runs.extend(self.recorder.end(batch, now, some))
            for run, outcome in some:
                (changes.runs if outcome.reason else changes.completed).append(run.id)
                self._stored.append(run.id)
                if outcome.job.once and not outcome.reason:
                    changes.tasks.append(run.task.id)

        def snooze(some: list[Finished]) -> None:
            self.recorder.snooze(batch, now, some)
            changes.runs.extend(run.id for run, _outcome in some)
            self._stored += [run.id for run, _outcome in some]

        if snoozed := [each for each in finished if each[1].reason == SNOOZED]:
            finished = [each for each in finished if each[1].reason != SNOOZED]
            self.isolation.write(snoozed, snooze, _task_of, _reduced)
        try:
            self.isolation.write(finished, end, _task_of, _reduced)
        except DatabaseError:
            self._suspect_the_largest_outcome()
            raise
        if self.isolation.careful:
            self._lost_connections = 0
        if self._amendments or self._withdrawn:
            amendments = [(self.runs[pk], outcome) for pk, outcome in self._amendments.items()]
            self.isolation.write(amendments, self._amend, _task_of, _reduced)
            withdrawn = [self.runs[pk] for pk in self._withdrawn]
            self.isolation.write(withdrawn, self._unclaim, lambda run: run.task.id)
            changes.runs.extend(self._withdrawn)
        return changes

    def claim(self, batch: WriteBatch, runs: list[RunRow], now: datetime) -> list[RunRow]:
        """Mark runs as running here, or as sent to their remote executors. Returns the latter."""

        def write(some: list[RunRow]) -> list[RunRow]:
            local = [run for run in some if not run.sent]
            remote = [run for run in some if run.sent]
            self.store.runs.claim(batch, local, now)
            self.store.runs.mark_sent(batch, remote, now)
            self._claimed += local
            return remote

        if not self.runs.keys().isdisjoint(run.id for run in runs):
            runs = self._without_ids_in_use(runs)
        if self.isolation.careful:
            self.isolation.avoid_locked(Run, {run.id: run.task.id for run in runs})
        return [run for sent in self.isolation.write(runs, write, lambda run: run.task.id) for run in sent]

    def dispatch(self) -> list[Event]:
        """Start the jobs that the committed turn claimed. Returns their events."""
        claimed, self._claimed, self.in_doubt = self._claimed, [], False
        jobs = [(run, _job(run)) for run in claimed]
        for run_id in self._stored:
            outcome = self._outcomes.pop(run_id, None)
            if outcome and _needs_callback(outcome):
                self._timed_out[run_id] = outcome
                jobs.append((self.runs[run_id], outcome.job._replace(is_callback=True)))
            else:
                del self.runs[run_id]
                self._amendments.pop(run_id, None)
        if self._withdrawn:
            self._withdrawn = [run_id for run_id in self._withdrawn if run_id in self.runs]
        self.runs |= {run.id: run for run in claimed}
        self._submit(jobs)
        return [Event(run.id, run.task.id, run.task.name, RUNNING) for run in claimed]

    def stop_unwanted(self) -> None:
        """Stop the jobs whose runs were cancelled, deleted, forgotten, or given up as lost."""
        run_ids = self.executing.keys() - self._timed_out.keys()
        rows = self._own_rows(run_ids)
        for run_id in run_ids:
            row = rows.get(run_id)
            if not row or row.reason or row.cancel_requested:
                reason = Reason.LOST if row and row.reason else Reason.CANCELLED
                self.pools[self.executing[run_id][0]].stop(run_id, reason)

    def show_progress(self) -> None:
        """Store the output and progress of the running jobs. What cannot be stored now is left out."""
        snapshots = [snapshot for pool in self.pools.values() for snapshot in pool.snapshots()]
        locked = self.store.sql.locked(Run, [snapshot.run_id for snapshot in snapshots])
        snapshots = [snapshot for snapshot in snapshots if snapshot.run_id not in locked]
        show, succeeds = self.store.runs.show, self.isolation.succeeds
        if snapshots and not succeeds(show, snapshots):
            for one in snapshots:
                if not succeeds(show, [one]):
                    succeeds(show, [one._replace(output=outcomes.escaped(one.output))])

    def interrupt(self) -> None:
        """Stop every job, now and from now on."""
        self._interrupted = True
        for run_id, (name, _kind) in self.executing.items():
            self.pools[name].stop(run_id, Reason.INTERRUPTED)

    def groups_of_jobs(self) -> dict[int, str]:
        """By run id, the group of each job that counts for a limit."""
        limits = conf.get().group_limits
        return {run.id: run.task.group for run in self.runs.values() if run.task.group in limits}

    def _own_rows(self, run_ids: Iterable[int]) -> dict[int, Any]:
        rows = self.store.runs.status(run_ids)
        return {run_id: row for run_id, row in rows.items() if row.owner == self.store.runs.owner}

    def _without_ids_in_use(self, runs: list[RunRow]) -> list[RunRow]:
        """Never own two runs with one id, so that the id and the owner always name one run.

        A database that has forgotten a run, in a fail-over or a restore, may give its id to another. That one
        waits until the first one's job has been stopped.
        """
        for run in runs:
            if run.id in self.executing:
                cause = _("The database has forgotten a job with the id of its run. That is being stopped.")
                self.isolation.blame(run.task.id, cause)
            elif run.id in self.runs:
                self.isolation.dropped.add(run.task.id)
        return [run for run in runs if run.id not in self.runs]

    def _compare_with_rows(self, batch: WriteBatch) -> list[int]:
        """Find out what became of writes that got no answer, and of runs that others have ended.

        Returns the runs that the leader must read again.
        """
        rows = self.store.runs.status(self._outcomes)
        running_here = set(self.store.runs.running_here())
        self._claimed = [run for run in self._claimed if run.id in running_here]
        changed = [run_id for run_id in self._outcomes if run_id not in running_here]
        for run_id in changed:
            row, outcome = rows.get(run_id), self._outcomes[run_id]
            if row and row.reason == Reason.LOST and row.owner == self.store.runs.owner:
                self._amendments[run_id] = outcomes.after_being_lost(self._outcomes.pop(run_id))
                continue
            if not row:
                outcome = outcome._replace(reason=Reason.CANCELLED.value, error=_("Its task was deleted."))
                self._outcomes[run_id] = outcome
            self.recorder.events.append(event_for(outcome))
            self._stored.append(run_id)
        # No leader will end these while our heartbeat lasts. A late commit or a restore leaves them.
        forgotten = running_here - self.runs.keys() - {run.id for run in self._claimed}
        error = _("The database had it as running, but its scheduler did not. The job may have run.")
        return changed + self.recorder.end_stored(batch, forgotten, Reason.LOST, error)

    def _refuse_snoozes(self) -> None:
        """Turn a snooze into a failure if the run was cancelled meanwhile, or has reached the limit."""
        snoozed = [run_id for run_id, outcome in self._outcomes.items() if outcome.reason == SNOOZED]
        for run_id, row in self._own_rows(snoozed).items():
            if row.cancel_requested:
                reason, error = Reason.CANCELLED, _("The run was cancelled.")
            elif self.runs[run_id].snoozes >= limits.SNOOZES:
                reason, error = (
                    Reason.SNOOZE_LIMIT,
                    _("It was snoozed %d times, which is the limit.") % limits.SNOOZES,
                )
            else:
                continue
            self._outcomes[run_id] = self._outcomes[run_id]._replace(reason=reason.value, error=error)

    def _suspect_the_largest_outcome(self) -> None:
        """A database may refuse a write by closing the connection, as MySQL does when a packet is too big."""
        self._lost_connections += self.isolation.careful
        if self._lost_connections >= LOST_CONNECTIONS and self._outcomes:
            largest = max(self._outcomes.values(), key=_size)
            smaller = (other for other in outcomes.reduced(largest) if _size(other) <= _size(largest) / 2)
            self._outcomes[largest.job.run_id] = next(smaller, largest)

    def _amend(self, amendments: list[Finished]) -> None:
        self.store.runs.amend([(run.id, o.duration, o.error, o.result, o.output) for run, o in amendments])
        self._stored += [run.id for run, _outcome in amendments]

    def _unclaim(self, runs: list[RunRow]) -> None:
        self.store.runs.unclaim(run.id for run in runs)
        self._stored += [run.id for run in runs]

    def _submit(self, jobs: list[tuple[RunRow, Job]]) -> None:
        by_pool = defaultdict(list)
        for run, job in jobs:
            slot = self.executing[run.id] = self._slot(run)
            self._busy[slot] += 1
            by_pool[slot[0]].append(job)
        for name, own in by_pool.items():
            self.pools[name].submit_many(own)
        if self._interrupted:
            self.interrupt()

    def _slot(self, run: RunRow) -> Slot:
        # A remote worker has one pool, whatever the executor is called.
        name = run.task.executor if run.task.executor in self.pools else conf.LOCAL_EXECUTOR
        return name, self.pools[name].slots(run.task.action)[0]


def _job(run: RunRow) -> Job:
    task = run.task
    return Job(
        *(run.id, task.id, task.name, run.scheduled_for, run.attempt),
        *(task.action, *run.arguments(), task.timeout, task.on_timeout),
        once=run.is_last_if_completed,
        key=run.key,
        snoozes=run.snoozes,
        has_inputs=bool(run.used),
        is_source=task.is_source,
    )


def _needs_callback(outcome: Outcome) -> bool:
    return outcome.reason == Reason.TIMEOUT and bool(outcome.job.on_timeout)


def _task_of(finished: Finished) -> int:
    return finished[0].task.id


def _reduced(finished: Finished) -> Iterator[Finished]:
    return ((finished[0], other) for other in outcomes.reduced(finished[1]))


def _size(outcome: Outcome) -> int:
    return len(outcome.error) + len(outcome.output) + len(outcome.result or "")
