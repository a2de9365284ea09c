"""Claims, starts, watches and records the runs that one process owns."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto
from itertools import product
from typing import Any

from django.db import Error as DatabaseError
from django.utils.translation import gettext as _

from django_sched import conf, limits
from django_sched.actions import COMMAND_PREFIX
from django_sched.engine import recorder
from django_sched.engine.ready import FreeWorkers
from django_sched.engine.recorder import Finished
from django_sched.engine.tick import Event, Suspect, Tick
from django_sched.executors.messages import Job, Outcome
from django_sched.executors.pool import Pool, commands_pool
from django_sched.rules.rows import RunRow
from django_sched.rules.states import SNOOZED, Reason, State
from django_sched.text.durations import describe_duration
from django_sched.text.results import marker_text

RUNNING = State.RUNNING.value
LOST_CONNECTIONS = 3
"""How often writing outcomes may cost the connection before the largest is taken to be the cause."""

Slot = tuple[str, str]
"""The name of a pool, and which of its slots a job takes."""


class Stage(Enum):
    # A pool has its job:
    RUNNING = auto()
    CALLBACK = auto()
    """Its timeout is stored, and its `on_timeout` is running."""

    # It waits for a tick to commit:
    CLAIMED = auto()
    ENDED = auto()
    SNOOZED = auto()
    WITHDRAWN = auto()
    """No worker could be started for it, so it is to be pending again."""
    AMENDED = auto()
    """Its row has ended, but there is more to say: its callback has run, or it was given up as lost."""


@dataclass(slots=True)
class OwnedRun:
    """A run, from its claim until all that this process knows of it is stored."""

    run: RunRow
    slot: Slot
    stage: Stage = Stage.CLAIMED
    outcome: Outcome | None = None

    @property
    def callback(self) -> Job | None:
        """The job to start once its outcome is stored."""
        outcome = self.outcome
        if (
            outcome
            and outcome.reason == Reason.TIMEOUT
            and outcome.job.on_timeout
            and self.stage is Stage.ENDED
        ):
            return outcome.job._replace(is_callback=True)
        return None


class Runner:
    """In each tick: `collect`, `record` and `claim`; then, only if the tick commits, `dispatch`.

    A rollback undoes nothing here, because a commit that got no answer may have gone through. The runner
    keeps its claims and outcomes, and the next tick compares them with the rows.
    """

    def __init__(self, pools: Mapping[str, Pool]) -> None:
        self._pools = pools
        self._owned: dict[int, OwnedRun] = {}
        self._unstored: dict[int, OwnedRun] = {}
        """Those that wait for a tick. The others have a job in a pool."""
        self._busy = Counter[Slot]()
        self._in_doubt = self._interrupted = False
        self._lost_connections = 0

    @property
    def jobs(self) -> int:
        """How many jobs its pools have."""
        return len(self._owned) - len(self._unstored)

    @property
    def is_idle(self) -> bool:
        return not self._owned

    @property
    def is_routine(self) -> bool:
        """Whether `record` has only plain successes to write, and nothing to read."""
        return not self._in_doubt and all(
            each.stage is Stage.ENDED
            and each.outcome
            and not (each.outcome.reason or each.outcome.job.once)
            and not each.run.may_have_followers_in_rows
            for each in self._unstored.values()
        )

    @property
    def problem(self) -> str:
        """Why jobs cannot be started, if so."""
        return next((pool.problem for pool in self._pools.values() if pool.problem), "")

    def status(self) -> dict[str, Any]:
        """Fields of this process's `Node`."""
        limited = conf.get().limited_groups
        runs = [each.run for each in self._owned.values()]
        return {
            "workers": self._pools[conf.LOCAL_EXECUTOR].capacity,
            "busy": len(self._owned),
            "problem": _escaped(self.problem),
            "groups": {
                run.id: (run.task.group, run.lock) for run in runs if run.lock or run.task.group in limited
            },
        }

    def free_workers(self) -> FreeWorkers:
        busy = self._busy
        if about_to_start := [
            e.slot for e in self._unstored.values() if e.stage is Stage.CLAIMED or e.callback
        ]:
            busy = busy + Counter(about_to_start)
        total = {name: pool.capacity for name, pool in self._pools.items()}
        for (name, _kind), count in busy.items():
            total[name] -= count

        def slots(executor: str, action: str) -> tuple[Slot, int]:
            name = self._pool_name(executor, action)
            kind, count = self._pools[name].slots(action)
            return (name, kind), count - busy[name, kind]

        return FreeWorkers(total, slots)

    def seconds_running(self, run_id: int, snoozes: int) -> float:
        """How long ago this call of a run's job began. It is infinite for one that this process lacks."""
        owned = self._owned.get(run_id)
        if not owned or owned.run.snoozes != snoozes or owned.outcome:
            return math.inf
        return self._pools[owned.slot[0]].seconds_running(run_id)

    def warm(self, actions: Mapping[str, Mapping[str, int]]) -> None:
        """For each executor, how many jobs of each action are about to come."""
        by_pool = defaultdict[str, dict[str, int]](dict)
        for executor in actions.keys() & self._pools.keys():
            for action, count in actions[executor].items():
                by_pool[self._pool_name(executor, action)][action] = count
        for name, counts in by_pool.items():
            self._pools[name].warm(counts)

    def doubt(self) -> None:
        """Have `record` compare our runs with their rows, until a tick commits."""
        self._in_doubt = True

    def interrupt(self) -> None:
        """Stop every job, now and from now on."""
        self._interrupted = True
        for run_id in self._owned.keys() - self._unstored.keys():
            self._stop(run_id, Reason.INTERRUPTED)

    # The steps of a tick.

    def collect(self) -> None:
        """Take the outcomes from the pools. They are kept until a tick has stored them."""
        for pool in self._pools.values():
            for outcome in pool.collect():
                owned = self._take_back(outcome.job)
                if owned.outcome:
                    owned.stage, owned.outcome = Stage.AMENDED, _with_callback(owned.outcome, outcome)
                else:
                    owned.stage = Stage.SNOOZED if outcome.reason == SNOOZED else Stage.ENDED
                    owned.outcome = outcome
                    self._in_doubt |= outcome.reason in (Reason.LOST, Reason.CANCELLED)
            for job in pool.withdraw():
                self._take_back(job).stage = Stage.WITHDRAWN

    def record(self, tick: Tick) -> None:
        if self._in_doubt:
            self._compare_with_rows(tick)
        if not tick.is_routine:
            self._refuse_snoozes(tick)
            self._store_outcomes(tick, Stage.SNOOZED, recorder.snooze)
            self._store_outcomes(tick, Stage.AMENDED, recorder.amend)
            self._unclaim(tick)
        try:
            self._store_outcomes(tick, Stage.ENDED, recorder.record)
        except DatabaseError:
            if tick.quarantine.in_savepoints:
                self._suspect_the_largest_outcome()
            raise
        if tick.quarantine.in_savepoints:
            self._lost_connections = 0

    def claim(self, tick: Tick, runs: list[RunRow]) -> None:
        """Mark runs as running here, or as sent to their remote executors."""

        def write(some: list[RunRow]) -> None:
            local = [run for run in some if not run.sent]
            remote = [run for run in some if run.sent]
            tick.store.runs.claim(tick.batch, local, tick.now)
            tick.store.runs.mark_sent(tick.batch, remote, tick.now)
            tick.sent += remote
            for run in local:
                self._owned[run.id] = self._unstored[run.id] = OwnedRun(
                    run, self._slot(run.executor or run.task.executor, run.task.action)
                )

        for run in runs:
            if run.id in self._owned:
                self._put_off(tick, run)
        runs = [run for run in runs if run.id not in self._owned]
        tick.quarantine.write(runs, write, Suspect.of)

    def stop_unwanted(self, tick: Tick) -> None:
        """Stop the jobs whose runs were cancelled, deleted, forgotten, or given up as lost."""
        run_ids = [run_id for run_id, each in self._owned.items() if each.stage is Stage.RUNNING]
        rows = _own_rows(tick, run_ids)
        for run_id in run_ids:
            row = rows.get(run_id)
            if not row or row.reason or row.cancel_requested:
                self._stop(run_id, Reason.LOST if row and row.reason else Reason.CANCELLED)

    def show_progress(self, tick: Tick) -> None:
        """Store the output and progress of the running jobs. What cannot be stored now is left out."""
        snapshots = [snapshot for pool in self._pools.values() for snapshot in pool.snapshots()]
        show, succeeds = tick.store.runs.show, tick.quarantine.succeeds
        if snapshots and not succeeds(show, snapshots):
            for one in snapshots:
                if not succeeds(show, [one]):
                    succeeds(show, [one._replace(output=_escaped(one.output))])

    def dispatch(self, tick: Tick) -> None:
        """After the commit: let go of the runs that are stored, and start the jobs that were claimed."""
        self._in_doubt = False
        by_pool = defaultdict[str, list[Job]](list)
        for run_id, owned in list(self._unstored.items()):
            if owned.stage is Stage.CLAIMED:
                owned.stage, job = Stage.RUNNING, _job(owned.run)
                tick.events.append(Event(run_id, job.task_id, job.task_name, RUNNING))
            elif run_id not in tick.settled:  # it is held back, or its task is set aside
                continue
            elif callback := owned.callback:
                owned.stage, job = Stage.CALLBACK, callback
                owned.slot = self._slot(owned.run.executor or owned.run.task.executor, callback.path)
            else:
                self._release(run_id)
                continue
            del self._unstored[run_id]
            self._busy[owned.slot] += 1
            by_pool[owned.slot[0]].append(job)
        for name, jobs in by_pool.items():
            self._pools[name].submit_many(jobs)
        if self._interrupted:
            self.interrupt()

    # Their parts.

    def _compare_with_rows(self, tick: Tick) -> None:
        """Find out what became of writes that got no answer, and of runs that others have ended."""
        running_here = set(tick.store.runs.running_here())
        others = [each for run_id, each in self._unstored.items() if run_id not in running_here]
        rows = tick.store.runs.status(self._unstored)
        for run_id in running_here & rows.keys():
            owned = self._owned[run_id]
            if owned.stage is Stage.CLAIMED and rows[run_id].cancel_requested:
                reason, error = Reason.CANCELLED.value, _("Cancelled before it started.")
                owned.stage = Stage.ENDED
                owned.outcome = Outcome(_job(owned.run), reason, tick.now, timedelta(0), error)
        for owned in others:
            run_id, outcome, row = owned.run.id, owned.outcome, rows.get(owned.run.id)
            if owned.stage is Stage.CLAIMED:  # the claim was rolled back
                self._release(run_id)
            elif outcome and owned.stage is not Stage.AMENDED:
                tick.changed_runs.append(run_id)
                if row and row.reason == Reason.LOST and row.owner == tick.store.runs.owner:
                    owned.stage, owned.outcome = Stage.AMENDED, _after_being_lost(outcome)
                    continue
                if not row:
                    outcome = outcome._replace(
                        reason=Reason.CANCELLED.value, error=_("Its task was deleted.")
                    )
                    owned.outcome = outcome
                tick.events.append(recorder.event_for(outcome))
                tick.settled.add(run_id)
        # No leader will end these while our heartbeat lasts. A late commit or a restore leaves them.
        error = _("The database had it as running, but its scheduler did not. The job may have run.")
        recorder.fail_stored(tick, running_here - self._owned.keys(), Reason.LOST, error)

    def _refuse_snoozes(self, tick: Tick) -> None:
        """Turn a snooze into a failure if the run was cancelled meanwhile, or has reached the limit."""
        snoozed = self._finished(tick, Stage.SNOOZED)
        rows = _own_rows(tick, [run.id for run, _outcome in snoozed])
        for run, outcome in snoozed:
            if run.id in rows and rows[run.id].cancel_requested:
                reason, error = Reason.CANCELLED, _("The run was cancelled.")
            elif run.id in rows and rows[run.id].superseded:
                reason, error = (
                    Reason.CANCELLED,
                    _("It was not snoozed: its key has been used again or cancelled."),
                )
            elif run.snoozes >= limits.SNOOZES:
                reason = Reason.SNOOZE_LIMIT
                error = _("It was snoozed %d times, which is the limit.") % limits.SNOOZES
            else:
                continue
            owned = self._owned[run.id]
            owned.stage, owned.outcome = Stage.ENDED, outcome._replace(reason=reason.value, error=error)

    def _store_outcomes(
        self, tick: Tick, stage: Stage, write: Callable[[Tick, list[Finished]], None]
    ) -> None:
        def settle(some: list[Finished]) -> None:
            write(tick, some)
            tick.settled.update([run.id for run, _outcome in some])

        def alternatives(finished: Finished) -> Iterator[Finished]:
            return ((finished[0], other) for other in _reduced(finished[1]))

        tick.quarantine.write(
            self._finished(tick, stage), settle, lambda each: Suspect.of(each[0]), alternatives
        )

    def _finished(self, tick: Tick, stage: Stage) -> list[Finished]:
        unsettled = (each for run_id, each in self._unstored.items() if run_id not in tick.settled)
        return [(each.run, each.outcome) for each in unsettled if each.stage is stage and each.outcome]

    def _unclaim(self, tick: Tick) -> None:
        def write(runs: list[RunRow]) -> None:
            tick.store.runs.unclaim(run_ids := [run.id for run in runs])
            tick.settled.update(run_ids)
            tick.changed_runs += run_ids

        withdrawn = [each.run for each in self._unstored.values() if each.stage is Stage.WITHDRAWN]
        tick.quarantine.write(withdrawn, write, Suspect.of)

    def _suspect_the_largest_outcome(self) -> None:
        """A database may refuse a write by closing the connection, as MySQL does when a packet is too big."""
        self._lost_connections += 1
        outcomes = [each.outcome for each in self._unstored.values() if each.outcome]
        if self._lost_connections >= LOST_CONNECTIONS and outcomes:
            largest = max(outcomes, key=_size)
            smaller = (other for other in _reduced(largest) if _size(other) <= _size(largest) / 2)
            self._owned[largest.job.run_id].outcome = next(smaller, largest)

    def _put_off(self, tick: Tick, run: RunRow) -> None:
        """Never own two runs with one id, so that the id and the owner always name one run.

        A database that has forgotten a run, in a fail-over or a restore, may give its id to another. That one
        waits until the first one's job has been stopped.
        """
        if run.id in self._unstored:
            tick.quarantine.mark_stale(run.task.id)
        else:
            cause = _("The database has forgotten a job with the id of its run. That is being stopped.")
            tick.quarantine.blame(run.task.id, cause)

    def _take_back(self, job: Job) -> OwnedRun:
        """A job has left its pool."""
        owned = self._unstored[job.run_id] = self._owned[job.run_id]
        self._busy[owned.slot] -= 1
        return owned

    def _release(self, run_id: int) -> None:
        del self._owned[run_id], self._unstored[run_id]

    def _stop(self, run_id: int, reason: str) -> None:
        self._pools[self._owned[run_id].slot[0]].stop(run_id, reason)

    def _slot(self, executor: str, action: str) -> Slot:
        name = self._pool_name(executor, action)
        return name, self._pools[name].slots(action)[0]

    def _pool_name(self, executor: str, action: str) -> str:
        if action.startswith(COMMAND_PREFIX) and commands_pool(executor) in self._pools:
            return commands_pool(executor)
        # A remote worker has one pool, whatever the executor is called.
        return executor if executor in self._pools else conf.LOCAL_EXECUTOR


def _own_rows(tick: Tick, run_ids: Iterable[int]) -> dict[int, Any]:
    rows = tick.store.runs.status(run_ids)
    return {run_id: row for run_id, row in rows.items() if row.owner == tick.store.runs.owner}


def _job(run: RunRow) -> Job:
    task, (args, kwargs) = run.task, run.arguments()
    return Job(
        run_id=run.id,
        task_id=task.id,
        task_name=task.name,
        scheduled_for=run.scheduled_for,
        attempt=run.attempt,
        action=task.action,
        args=args,
        kwargs=kwargs,
        timeout=task.timeout,
        on_timeout=task.on_timeout,
        once=run.is_last_if_completed,
        key=run.key,
        snoozes=run.snoozes,
        has_inputs=bool(run.used),
        is_source=task.is_source,
        enqueued=run.enqueued or "",
    )


# What is stored of an outcome when there is more to say, or when the database refuses a part of it.


def _after_being_lost(outcome: Outcome) -> Outcome:
    text = _("It was given up as lost. Its process came back, and reported: %s")
    return outcome._replace(error=text % (outcome.error or _("the job completed.")))


def _with_callback(timed_out: Outcome, callback: Outcome) -> Outcome:
    """The timed-out run, with what its `on_timeout` printed and how that ended."""
    details = {"path": callback.job.on_timeout, "time": describe_duration(callback.duration)}
    error, last_line = timed_out.error, _("--- The callback completed in %(time)s. ---")
    if callback.reason:
        last_line = _("--- The callback failed after %(time)s. ---")
        error += "\n\n" + _("The timeout callback %(path)s failed too:") % details + f" {callback.error}"
    parts = [
        timed_out.output,
        _("--- Timeout callback %(path)s ---") % details,
        callback.output,
        last_line % details,
    ]
    return timed_out._replace(error=error, output="".join(f"{part.rstrip()}\n" for part in parts if part))


def _reduced(outcome: Outcome) -> Iterator[Outcome]:
    """Versions of an outcome that leave out more and more, for a database that refuses it."""
    error, output = _escaped(outcome.error), _escaped(outcome.output)
    refused = _("[not stored: the database refused it]")
    texts = [
        (outcome.error, outcome.output),
        (error, output),
        (error, output and refused),
        (error and refused, output),
        (error and refused, output and refused),
        ("", ""),
    ]
    results = [outcome.result]
    if outcome.result:
        note = json.dumps(marker_text(_("the database refused it")))
        results += [json.dumps(json.loads(outcome.result)), note]
    for (error, output), result in product(dict.fromkeys(texts), dict.fromkeys(results)):
        if (other := outcome._replace(error=error, output=output, result=result)) != outcome:
            yield other


def _escaped(text: str) -> str:
    """The text in ASCII, which a database of any encoding accepts."""
    return text.encode("ascii", "backslashreplace").decode()


def _size(outcome: Outcome) -> int:
    return len(outcome.error) + len(outcome.output) + len(outcome.result or "")
