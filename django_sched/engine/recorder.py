"""Stores the planner's decisions, and how runs end. Every ending passes through `Recorder.end`."""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from django.utils.translation import gettext as _

from django_sched.db import Store, WriteBatch
from django_sched.db.rows import Ending, RunRow
from django_sched.db.sql import Values
from django_sched.engine import alert_candidates
from django_sched.engine.decisions import Decisions
from django_sched.engine.events import Event
from django_sched.engine.isolation import Isolation
from django_sched.engine.planner import policies
from django_sched.executors.messages import Outcome
from django_sched.models import Cursor, Run
from django_sched.models.command import notify
from django_sched.rules.states import SNOOZED, Reason, State
from django_sched.rules.timing import is_ahead

logger = logging.getLogger("django_sched")

COMPLETED, FAILED = State.COMPLETED.value, State.FAILED.value
SHORTEST_SNOOZE = timedelta(milliseconds=1)
"""So that one turn never both snoozes a run and claims it again."""

Finished = tuple[RunRow, Outcome]


STATES = {"": COMPLETED, Reason.SKIPPED_BY_JOB.value: State.SKIPPED.value, SNOOZED: State.PENDING.value}
"""The state that follows an outcome with each reason. Any other means that the run failed."""


def event_for(outcome: Outcome) -> Event:
    job, state = outcome.job, STATES.get(outcome.reason, FAILED)
    return Event(job.run_id, job.task_id, job.task_name, state, outcome.reason, outcome.error, outcome)


class Recorder:
    def __init__(self, store: Store, isolation: Isolation) -> None:
        self.store, self.isolation = store, isolation
        self.events: list[Event] = []
        """What to log and signal once the turn has been committed."""

    def end(
        self,
        batch: WriteBatch,
        now: datetime,
        finished: Sequence[Finished] = (),
        endings: Sequence[Ending] = (),
    ) -> list[int]:
        """End runs, with their retries, alerts and events. Returns the ids of the retries."""
        self.store.runs.record(
            batch,
            [
                (
                    *(run.id, STATES.get(o.reason, FAILED), o.reason),
                    *(
                        o.started_at,
                        o.started_at + o.duration,
                        o.duration,
                        o.error,
                        o.result,
                        o.output,
                        o.trace,
                    ),
                )
                for run, o in finished
            ],
        )
        self.store.runs.end(batch, list(endings), now)
        events = [event_for(outcome) for _run, outcome in finished]
        events += [
            Event(e.run.id, e.run.task.id, e.run.task.name, e.state, e.reason, e.error) for e in endings
        ]
        failed = [run for run, outcome in finished if outcome.reason]
        retries = self._add_retries(failed + [e.run for e in endings if e.reason == Reason.LOST], now)
        completed = [run for run, o in finished if not o.reason] + [e.run for e in endings if not e.reason]
        self.store.tasks.mark_done([run.task.id for run in completed if run.is_last_if_completed])
        parts = {run.id for run in failed + [ending.run for ending in endings] if run.part is not None}
        alert_candidates.enqueue(
            [event for event in events if event.run_id not in parts]
        )  # their step speaks for them
        self.events += events
        return retries

    def snooze(self, batch: WriteBatch, now: datetime, snoozed: Sequence[Finished]) -> None:
        """Make runs pending again, for a later time."""
        rows: list[Values] = []
        for run, o in snoozed:
            delay = max(timedelta(seconds=o.snooze), SHORTEST_SNOOZE)
            rows.append((run.id, now + delay, delay, run.snoozes + 1, o.output))
        self.store.runs.snooze(batch, rows)
        self.events += [event_for(outcome) for _run, outcome in snoozed]

    def end_stored(self, batch: WriteBatch, run_ids: Collection[int], reason: str, error: str) -> list[int]:
        """Fail runs that are not in memory. Returns the ids of those runs and of their retries."""

        def end(rows: list[tuple[int, int]]) -> list[int]:
            tasks = self.store.tasks.read({task_id for _run_id, task_id in rows})
            runs = self.store.runs.read([run_id for run_id, _task_id in rows], tasks)
            endings = [Ending(run, FAILED, reason, error) for run in runs]
            return [run.id for run in runs] + self.end(batch, self.isolation.now, endings=endings)

        task_by_run = {run_id: row.task_id for run_id, row in self.store.runs.status(run_ids).items()}
        if self.isolation.careful:
            self.isolation.avoid_locked(Run, task_by_run)
        ended = self.isolation.write(list(task_by_run.items()), end, lambda row: row[1])
        return [run_id for some in ended for run_id in some]

    def apply(self, batch: WriteBatch, decisions: Decisions, now: datetime) -> Decisions:
        """Store the planner's decisions. Returns those that were stored."""
        if not (decisions and self.isolation.careful):
            return self._write(batch, decisions, now) if decisions else decisions
        runs = [*decisions.admitted, *decisions.fanned_out, *decisions.unsent, *decisions.noted]
        runs += [ending.run for ending in decisions.endings + decisions.replaced]
        cursors = [move.task.id for move in decisions.moves] + decisions.deleted
        self.isolation.avoid_locked(Cursor, {task_id: task_id for task_id in cursors})
        self.isolation.avoid_locked(Run, {run.id: run.task.id for run in runs if run.id})
        stored = self.isolation.write(
            decisions.task_ids(), lambda ids: self._write(batch, decisions.only({*ids}), now).task_ids(), int
        )
        return decisions.only({task_id for task_ids in stored for task_id in task_ids})

    def _write(self, batch: WriteBatch, decisions: Decisions, now: datetime) -> Decisions:
        tasks, runs = self.store.tasks, self.store.runs
        tasks.clear_up(decisions.deleted)
        tasks.move(decisions.moves)
        for task, position in decisions.moves:
            if position.problem:
                logger.warning("Task %r cannot be scheduled: %s", task.name, position.problem)
            elif task.position and is_ahead(task.position.last_at, now):
                runs.take_back_future(task.at(position), now)
        runs.add(decisions.new)
        runs.admit(batch, decisions.admitted)
        runs.fan_out(batch, decisions.fanned_out)
        runs.unsend(batch, decisions.unsent)
        runs.note(decisions.noted)
        endings = [ending for ending in decisions.endings if ending.run.id]
        for ending in decisions.replaced:
            if isinstance(newer := ending.cause, RunRow) and newer.id and ending.run.id:
                if ending.run.state == State.PENDING:
                    endings.append(ending)
                else:
                    runs.request_cancel(ending.run.id, _("a newer run"), newer)
                    notify(runs=[ending.run.id])
        if endings:
            self.end(batch, now, endings=endings)
        return decisions

    def _add_retries(self, failed: list[RunRow], now: datetime) -> list[int]:
        if not failed:
            return []
        delays = self.store.runs.retry_delays(run.id for run in failed)
        retries = [
            RunRow(
                run.task,
                run.scheduled_for,
                run.trigger,
                due_at=now
                + policies.backoff(delays[run.id], run.task.id, run.scheduled_for, run.retries_used + 1),
                attempt=run.attempt + 1,
                is_manual=run.is_manual,
                interval_start=run.interval_start,
                by_hand=run.by_hand,
                ignore_prerequisites=run.ignore_prerequisites,
                used=run.used,
                key=run.key,
                own_kwargs=run.own_kwargs,
                part=run.part,
                item=run.item,
                retries_used=run.retries_used + 1,
            )
            for run in failed
            if run.id in delays
        ]
        self.store.runs.add(retries)
        return [run.id for run in retries if run.id]
