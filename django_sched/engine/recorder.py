"""Stores the planner's decisions, and how runs end. Every ending in a tick passes through `_end`."""

import logging
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta

from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.db.tasks import Move
from django_sched.engine.tick import Event, Suspect, Tick
from django_sched.executors.messages import Outcome
from django_sched.models import AlertCandidate, Run, Task
from django_sched.models.command import notify
from django_sched.rules import policies
from django_sched.rules.rows import NO_WAIT_REASON, Ending, RunRow
from django_sched.rules.states import SNOOZED, Reason, State
from django_sched.rules.timing import is_ahead
from django_sched.vendors import Values

logger = logging.getLogger("django_sched")

COMPLETED, FAILED = State.COMPLETED.value, State.FAILED.value
STATES = {"": COMPLETED, Reason.SKIPPED_BY_JOB.value: State.SKIPPED.value, SNOOZED: State.PENDING.value}
"""The state that follows an outcome with each reason. Any other means that the run failed."""
SHORTEST_SNOOZE = timedelta(milliseconds=1)
"""So that one tick never both snoozes a run and claims it again."""

Finished = tuple[RunRow, Outcome]


@dataclass
class Decisions:
    """What one step of the planner wants stored. Each task's share can be stored without the others'."""

    moves: list[Move] = field(default_factory=list)
    """Cursors to create or move."""
    new: list[RunRow] = field(default_factory=list)
    """Runs to add."""
    admitted: list[RunRow] = field(default_factory=list)
    """Stored runs that get a `due_at`: their first, or a corrected one."""
    endings: list[Ending] = field(default_factory=list)
    """Runs to end without a job. They may be among the new ones."""
    replaced: list[Ending] = field(default_factory=list)
    """Runs to cancel, if the newer run that is their cause could be added."""
    fanned_out: list[RunRow] = field(default_factory=list)
    """Steps whose parts are among the new runs."""
    unsent: list[RunRow] = field(default_factory=list)
    """Runs to take back from a remote executor."""
    noted: list[RunRow] = field(default_factory=list)
    """Runs that wait for something other than their rows say."""
    shelved: list[RunRow] = field(default_factory=list)
    """Runs that are to wait as only rows."""
    deleted: list[int] = field(default_factory=list)
    """Tasks that have gone, and may have left rows behind."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def task_ids(self) -> list[int]:
        return list(dict.fromkeys(_task_id(item) for items in vars(self).values() for item in items))

    def only(self, task_ids: Container[int]) -> "Decisions":
        lists = (getattr(self, each.name) for each in fields(self))
        return Decisions(*([item for item in items if _task_id(item) in task_ids] for items in lists))

    def stored_endings(self) -> list[Ending]:
        """Once the new runs have their ids: the endings that take effect. A run that existed has no id.

        If two rules end one run, the first counts.
        """
        replaced = [e for e in self.replaced if isinstance(e.cause, RunRow) and e.cause.id]
        by_run: dict[int, Ending] = {}
        for ending in self.endings + [e for e in replaced if e.run.state == State.PENDING]:
            by_run.setdefault(ending.run.id, ending)
        return [ending for run_id, ending in by_run.items() if run_id]


def apply(tick: Tick, decisions: Decisions) -> Decisions:
    """Store the planner's decisions. Returns those that were stored."""
    if not decisions:
        return decisions
    if not tick.quarantine.in_savepoints:
        return _apply(tick, decisions)
    stored = tick.quarantine.write(
        decisions.task_ids(), lambda ids: _apply(tick, decisions.only({*ids})).task_ids(), Suspect
    )
    return decisions.only({task_id for task_ids in stored for task_id in task_ids})


def record(tick: Tick, finished: list[Finished]) -> None:
    """End runs of this process with their jobs' outcomes."""
    _end(tick, finished=finished)
    for run, outcome in finished:
        (tick.changed_runs if outcome.reason else tick.completed_runs).append(run.id)
        if outcome.job.once and not outcome.reason:
            tick.changed_tasks.append(run.task.id)


def snooze(tick: Tick, snoozed: list[Finished]) -> None:
    """Make runs of this process pending again, for a later time."""
    rows: list[Values] = []
    for run, outcome in snoozed:
        delay = max(timedelta(seconds=outcome.snooze), SHORTEST_SNOOZE)
        at = tick.now + delay
        rows.append((run.id, at, delay, run.snoozes + 1, outcome.output, outcome.error, run.own_lane, at))
    tick.store.runs.snooze(tick.batch, rows)
    tick.store.runs.end_woken_snoozes([run.id for run, _outcome in snoozed], tick.now + SHORTEST_SNOOZE)
    tick.changed_runs += [run.id for run, _outcome in snoozed]
    tick.events += [event_for(outcome) for _run, outcome in snoozed]


def amend(tick: Tick, amended: list[Finished]) -> None:
    """Add what their jobs reported to runs of this process that have ended already."""
    tick.store.runs.amend([(run.id, o.duration, o.error, o.result, o.output) for run, o in amended])


def fail_stored(tick: Tick, run_ids: Collection[int], reason: str, error: str) -> None:
    """Fail runs that are not in memory."""

    def fail(rows: list[tuple[int, int]]) -> None:
        tasks = tick.store.tasks.read({task_id for _run_id, task_id in rows})
        runs = tick.store.runs.read([run_id for run_id, _task_id in rows], tasks)
        _end(tick, endings=[Ending(run, FAILED, reason, error) for run in runs])
        tick.changed_runs += [run.id for run in runs]

    rows = [(run_id, row.task_id) for run_id, row in tick.store.runs.status(run_ids).items()]
    tick.quarantine.write(rows, fail, lambda row: Suspect(row[1]))


def cancel_pending(runs: list[Run], error: str, now: datetime) -> list[Event]:
    """End runs in the caller's own transaction, which has locked them. It needs no scheduler, and no tick.

    A cancel has no retry and no alert, so it needs nothing else of `_end`.
    """
    state, reason = FAILED, Reason.CANCELLED.value
    rows = Run.objects.filter(pk__in=[run.pk for run in runs])
    rows.update(state=state, reason=reason, error=error, finished_at=now, **NO_WAIT_REASON._asdict())
    names = dict(Task.objects.filter(pk__in={run.task_id for run in runs}).values_list("pk", "name"))
    return [Event(run.pk, run.task_id, names.get(run.task_id, ""), state, reason, error) for run in runs]


def add_alert_candidates(events: Iterable[Event]) -> None:
    """Call inside the transaction that ends the runs, so that a kill loses no alert. It is safe to repeat."""
    rows = [AlertCandidate(each.run_id, each.task_id) for each in events if each.reason and each.is_trouble]
    if rows and conf.get().alerts:
        AlertCandidate.objects.bulk_create(rows, 5_000, ignore_conflicts=True)


def event_for(outcome: Outcome) -> Event:
    job, state = outcome.job, STATES.get(outcome.reason, FAILED)
    return Event(job.run_id, job.task_id, job.task_name, state, outcome.reason, outcome.error, outcome)


def _apply(tick: Tick, decisions: Decisions) -> Decisions:
    tasks, runs = tick.store.tasks, tick.store.runs
    tasks.clear_up(decisions.deleted)
    tasks.move(decisions.moves)
    for task, position in decisions.moves:
        if position.problem:
            logger.warning("Task %r cannot be scheduled: %s", task.name, position.problem)
        elif task.position and is_ahead(task.position.last_at, tick.now):
            runs.take_back_future(task.at(position), tick.now)
    runs.add(decisions.new)
    for run in decisions.new:
        while not run.id and _leave_out_first(run):  # a backfill has made that occurrence
            runs.add([run])
    runs.admit(tick.batch, decisions.admitted)
    runs.fan_out(tick.batch, decisions.fanned_out)
    runs.unsend(tick.batch, decisions.unsent)
    runs.note(decisions.noted)
    runs.shelve(decisions.shelved)
    for ending in decisions.replaced:
        if isinstance(newer := ending.cause, RunRow) and newer.id and ending.run.state != State.PENDING:
            runs.request_cancel(ending.run.id, _("a newer run"), newer)
            notify(runs=[ending.run.id])
    if endings := decisions.stored_endings():
        _end(tick, endings=endings)
    return decisions


def _leave_out_first(run: RunRow) -> bool:
    """Have a run that stands for several skipped occurrences begin at the second, if there is one."""
    if not run.skipped or run.skipped.size == 1:
        return False
    second = (run.task.position or run.task).timing.parse().next_after(run.scheduled_for) or run.skipped.last
    run.skipped = run.skipped._replace(first=second, size=run.skipped.size - 1)
    run.interval_start, run.scheduled_for = run.scheduled_for, second
    return True


def _end(tick: Tick, finished: Sequence[Finished] = (), endings: Sequence[Ending] = ()) -> None:
    """End runs, with their retries, alerts and events. `endings` are those with no outcome of a job."""
    tick.store.runs.record(tick.batch, [_outcome_row(run, outcome) for run, outcome in finished])
    tick.store.runs.name_errors(
        tick.batch, [(run.id, end.error_class) for run, end in finished if end.error_class]
    )
    tick.store.runs.end(tick.batch, list(endings), tick.now)
    events = [event_for(outcome) for _run, outcome in finished]
    events += [Event(e.run.id, e.run.task.id, e.run.task.name, e.state, e.reason, e.error) for e in endings]
    failed = [run for run, outcome in finished if outcome.reason]
    retries = _add_retries(tick, failed + [e.run for e in endings if e.reason == Reason.LOST])
    completed = [run for run, o in finished if not o.reason] + [e.run for e in endings if not e.reason]
    tick.store.tasks.mark_done([run.task.id for run in completed if run.is_last_if_completed])
    # A fan-out's step speaks for its parts.
    parts = {run.id for run in failed + [ending.run for ending in endings] if run.part is not None}
    add_alert_candidates(event for event in events if event.run_id not in parts)
    tick.changed_runs += retries
    tick.events += events


def _outcome_row(run: RunRow, outcome: Outcome) -> Values:
    return (
        run.id,
        STATES.get(outcome.reason, FAILED),
        outcome.reason,
        outcome.started_at,
        outcome.started_at + outcome.duration,
        outcome.duration,
        outcome.error,
        outcome.result,
        outcome.output,
        outcome.trace,
    )


def _add_retries(tick: Tick, failed: list[RunRow]) -> list[int]:
    """Store the next attempt at those of these runs that are owed one. Returns the new ids."""
    delays = tick.store.runs.retry_delays(run.id for run in failed) if failed else {}
    retries = {run.id: _retry(run, tick, delays[run.id]) for run in failed if run.id in delays}
    tick.store.runs.add(list(retries.values()))
    new_ids = {failed_id: retry.id for failed_id, retry in retries.items() if retry.id}
    tick.store.runs.pass_on_wakes(new_ids)
    return list(new_ids.values())


def _retry(run: RunRow, tick: Tick, delay: timedelta) -> RunRow:
    delay = policies.backoff(delay, run.task.id, run.scheduled_for, run.retries_used + 1)
    return RunRow(
        run.task,
        run.scheduled_for,
        run.trigger,
        due_at=tick.now + delay,
        snoozed_for=delay,
        attempt=run.attempt + 1,
        is_manual=run.is_manual,
        interval_start=run.interval_start,
        by_hand=run.by_hand,
        ignore_prerequisites=run.ignore_prerequisites,
        used=run.used,
        key=run.key,
        own_kwargs=run.own_kwargs,
        own_args=run.own_args,
        priority=run.priority,
        executor=run.executor,
        enqueued=run.enqueued,
        lock=run.lock,
        part=run.part,
        item=run.item,
        retries_used=run.retries_used + 1,
    )


def _task_id(item: Move | RunRow | Ending | int) -> int:
    if isinstance(item, int):
        return item
    return item.run.task.id if isinstance(item, Ending) else item.task.id
