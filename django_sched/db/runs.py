"""Runs. Every write is conditional, so a run only moves forward, whoever else is writing."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from django.db.models import Exists, F, OuterRef, Q, Value

from django_sched import conf
from django_sched.db.sql import Columns, Sql, WriteBatch, duration, instant
from django_sched.models import Node, Run, Start
from django_sched.models.database import DatabaseTime, batched, pks
from django_sched.models.fields import InstantField
from django_sched.rules.fan_out import Result, Source
from django_sched.rules.rows import NO_WAIT_REASON, Ending, RunRow, RunSummary, TaskRow, WaitReason
from django_sched.rules.states import RETRYABLE, Reason, State, Trigger
from django_sched.rules.timing import CLOCK_TOLERANCE
from django_sched.vendors import Update, Values

# These avoid `state`: with statistics from before a burst, PostgreSQL would walk that index for each batch.
PENDING = "t.started_at IS NULL AND t.finished_at IS NULL"
RUNNING_HERE = "t.owner = %s AND t.finished_at IS NULL"
MAY_START = f"""{PENDING} AND (SELECT enabled OR t.by_hand FROM {{task}} WHERE id = t.task_id)
    AND NOT EXISTS (SELECT 1 FROM {{hold}})"""
IN_MEMORY = "state = 'pending' AND lane = '' AND scheduled_for <= %s"
# An ended run whose state someone has set back would match no write, so it is not read.
UNFINISHED = "finished_at IS NULL AND (state = 'running' OR state = 'pending' AND started_at IS NULL)"

CLEAR_NOTE = "waiting_for = '', waiting_until = NULL, cause_task_id = NULL, cause_run_id = NULL"
TAKEN_UP = "due_at = COALESCE(due_at, scheduled_for)"
START = f"state = 'running', owner = %s, started_at = %s, error = '', {TAKEN_UP}, {CLEAR_NOTE}"
CALL = ("id", "used", "args", "kwargs", "lock")
CLAIM = Update("claim", Run, CALL, START, MAY_START)
SEND = Update(
    "send", Run, ("id", "used", "lock"), f"sent_at = %s, lane = '', {TAKEN_UP}, {CLEAR_NOTE}", MAY_START
)
UNSEND = Update("unsend", Run, ("id",), "sent_at = NULL", PENDING)
UNCLAIM = Update("unclaim", Run, ("id",), "state = 'pending', owner = '', started_at = NULL", RUNNING_HERE)
SNOOZE = Update(
    "snooze",
    Run,
    ("id", "due_at", "snoozed_for", "snoozes", "output", "error", "lane", "ready_at"),
    "state = 'pending', owner = '', started_at = NULL, sent_at = NULL, waiting_for = 'time'",
    f"{RUNNING_HERE} AND NOT t.cancel_requested AND NOT t.superseded",
)
FAN_OUT = Update(
    "fan_out", Run, ("id", "used", "parts"), f"waiting_for = 'parts', lane = '', {TAKEN_UP}", PENDING
)
ADMIT = Update("admit", Run, ("id", "due_at"), where=PENDING)
NOTE = Update("note", Run, ("id", "used", *WaitReason._fields), where=PENDING)
SHELVE = Update("shelve", Run, ("id", "lane", "ready_at", "lock", "used", *WaitReason._fields), where=PENDING)
RECALL = Update("recall", Run, ("id",), "ready_at = %s", PENDING)
ADD_START = 'INSERT INTO {start} ("group", "at") VALUES (%s, %s)'
OUTCOME = (
    "id",
    "state",
    "reason",
    "started_at",
    "finished_at",
    "duration",
    "error",
    "result",
    "output",
    "trace",
)
RECORD = Update("record", Run, OUTCOME, where=RUNNING_HERE)
NAME_ERROR = Update("name_error", Run, ("id", "error_class"))  # apart, so that a success need not write it
ENDING = ("id", "state", "reason", "error", "used", *WaitReason._fields)
END_PENDING = Update("end_pending", Run, ENDING, "finished_at = %s", PENDING)
END_RUNNING = Update("end_running", Run, ENDING, "finished_at = %s", "t.finished_at IS NULL")
AMEND = Update("amend", Run, ("id", "duration", "error", "result", "output"), where="t.owner = %s")
SHOW = Update("show", Run, ("id", "output", "progress_done", "progress_total"), where=RUNNING_HERE)
KEYS_AT_ONCE = 500

RUN = Columns(Run, "r", [field.name for field in fields(RunRow)])
WAIT_REASON = Columns(Run, "r", WaitReason._fields)
SUMMARY = Columns(Run, "r", RunSummary._fields)
SELECT_RUN = f"SELECT {RUN.sql}, {WAIT_REASON.sql}, task_id, sent_at IS NOT NULL AS sent FROM {{run}} r"
SELECT_SUMMARY = f"SELECT {SUMMARY.sql}, r.own_kwargs IS NOT NULL AS has_own_kwargs FROM {{run}} r"
# Which runs a search of history counts. A manual run that was turned away is never one of them.
ANY_RUN = "NOT (x.by_hand AND x.reason = 'overlap')"
PLAIN_RUN = f"{ANY_RUN} AND x.own_kwargs IS NULL"
SCHEDULED_RUN = "NOT x.is_manual"
NEWEST_FIRST = "x.scheduled_for DESC, x.attempt DESC"


class RunStore:
    def __init__(self, sql: Sql, owner: str) -> None:
        self.sql, self.owner = sql, owner

    # Reading unfinished runs.

    def read(self, run_ids: Iterable[int], tasks: Mapping[int, TaskRow]) -> list[RunRow]:
        """Those of these runs that are unfinished, and belong to these tasks."""
        rows = self.sql.select(f"{SELECT_RUN} WHERE id IN ({{ids}}) AND {UNFINISHED}", ids=run_ids)
        return [_run_row(row, tasks[row.task_id]) for row in rows if row.task_id in tasks]

    def unfinished(self, tasks: Mapping[int, TaskRow], until: datetime) -> list[RunRow]:
        """These tasks' running runs, and their pending ones in no lane that are scheduled by `until`."""
        select = f"{SELECT_RUN} WHERE task_id IN ({{ids}}) AND {UNFINISHED} AND"
        # In one statement, or a run that a remote worker claims meanwhile would be in neither part.
        rows = self.sql.select(f"{select} state = 'running' UNION ALL {select} {IN_MEMORY}", [until], tasks)
        return [_run_row(row, tasks[row.task_id]) for row in rows]

    def count_unfinished(self, until: datetime) -> list[Any]:
        """`task_id`, `runs` and `started` for each task of which `unfinished` would return runs."""
        return self.sql.select(
            f"""SELECT task_id, COUNT(*) AS runs, COUNT(COALESCE(started_at, sent_at)) AS started FROM {{run}}
            WHERE (state = 'running' OR {IN_MEMORY}) AND {UNFINISHED}
            GROUP BY task_id""",
            [until],
        )

    def status(self, run_ids: Iterable[int]) -> dict[int, Any]:
        """A few columns of those of these runs that exist."""
        statement = """SELECT id, task_id, state, reason, owner, cancel_requested, superseded, part, lane,
            UTC(ready_at) AS ready_at FROM {run} WHERE id IN ({ids})"""
        return {row.id: row for row in self.sql.select(statement, ids=run_ids)}

    def running_here(self) -> list[int]:
        return pks(Run.objects.filter(state=State.RUNNING, finished_at=None, owner=self.owner))

    def abandoned(self, silence: float) -> list[int]:
        """The running runs whose owner has had no heartbeat for this many seconds."""
        alive = Node.objects.filter(seen__gt=DatabaseTime() - silence).values("pk")
        running = Run.objects.filter(state=State.RUNNING, finished_at=None)
        return pks(running.exclude(owner=self.owner).exclude(owner__in=alive))

    def retry_delays(self, run_ids: Iterable[int]) -> dict[int, timedelta]:
        """Their task's `retry_delay`, for those of these ended runs that are owed a retry."""
        reasons = ", ".join(f"'{reason}'" for reason in RETRYABLE)
        rows = self.sql.select(
            f"""SELECT r.id, t.retry_delay FROM {{run}} r JOIN {{task}} t ON t.id = r.task_id
            WHERE r.id IN ({{ids}}) AND r.reason IN ({reasons})
                AND NOT r.cancel_requested AND NOT r.superseded AND r.retries_used < t.retries""",
            ids=run_ids,
        )
        return {row.id: duration(row.retry_delay) or timedelta(0) for row in rows}

    # Reading history, for dependents.

    def between(self, task_ids: Iterable[int], start: datetime, end: datetime | None) -> list[RunSummary]:
        """These tasks' occurrences that are scheduled from `start` until just before `end`, oldest first."""
        rows = self.sql.select(
            f"""{SELECT_SUMMARY} WHERE task_id IN ({{ids}}) AND "key" = '' AND r.scheduled_for >= %s
            {"AND r.scheduled_for < %s" if end else ""} ORDER BY r.scheduled_for, attempt""",
            [start, end] if end else [start],
            task_ids,
        )
        return [_summary(row) for row in rows]

    def with_keys(self, task_id: int, runs: list[RunRow]) -> dict[tuple[datetime, str], RunSummary]:
        """The task's last attempt at each of these runs' times and keys."""
        rows = self._by_keys(SELECT_SUMMARY, task_id, runs, {run.key for run in runs})
        return {(run.scheduled_for, run.key): run for run in map(_summary, rows)}

    def of_steps(self, steps: list[RunRow]) -> dict[RunRow, list[Any]]:
        """Every attempt at each of these steps of one task, and at its parts, the earlier attempts first."""
        select = """SELECT id, UTC(scheduled_for) AS scheduled_for, "key", part, attempt, state, reason, used,
            parts FROM {run} r"""
        task_id, begun = steps[0].task.id, [step for step in steps if step.parts or step.attempt > 1]
        rows = self._by_keys(select, task_id, begun, {step.key for step in begun})
        part_keys = {f"{row.key}[{number}]" for row in rows for number in range(row.parts or 0)}
        by_step = defaultdict(list)
        for row in rows + self._by_keys(select, task_id, begun, part_keys):
            step_key = row.key if row.part is None else row.key.rpartition("[")[0]
            by_step[instant(row.scheduled_for), step_key].append(row)
        return {step: by_step[step.scheduled_for, step.key] for step in steps}

    def count_open_parts(self, step: RunRow) -> int:
        same_time = Run.objects.filter(task=step.task.id, scheduled_for=step.scheduled_for)
        return same_time.parts_of(step.key).filter(finished_at=None).count()

    def _by_keys(self, select: str, task_id: int, runs: list[RunRow], keys: set[str]) -> list[Any]:
        """The task's rows with these keys, at the times of these runs, and perhaps some in between."""
        rows, times = [], sorted({run.scheduled_for for run in runs})
        # Only with one time can the index go straight to each key.
        when, bounds = ("= %s", times) if len(times) < 2 else ("BETWEEN %s AND %s", [times[0], times[-1]])
        for batch in batched(sorted(keys), KEYS_AT_ONCE):
            rows += self.sql.select(
                f"""{select} WHERE task_id = %s AND r.scheduled_for {when}
                AND "key" IN ({", ".join(["%s"] * len(batch))}) ORDER BY attempt""",
                [task_id, *bounds, *batch],
            )
        return rows

    def sources_of(self, steps: list[RunRow]) -> dict[RunRow, Source]:
        """The run that each of these steps of one task fans out over, if it exists."""
        if not steps:
            return {}
        runs = Run.objects.filter(task=steps[0].task.source or 0).defer("output", "args", "kwargs", "used")
        used = {step: json.loads(step.used) for step in steps if step.used}
        stored = runs.in_bulk([pk for run_ids in used.values() for pk in run_ids])
        found = {
            step: stored[pk] for step, run_ids in used.items() for pk in sorted(run_ids)[::-1] if pk in stored
        }
        if without := [step for step in steps if not step.used]:  # started without their prerequisites
            completed = runs.occurrences().completed().newest_first()
            if latest := completed.without_own_arguments().first() or completed.first():
                found |= dict.fromkeys(without, latest)
        return {step: _source(run) for step, run in found.items()}

    def latest(self, task_ids: Iterable[int], until: datetime, which: str = ANY_RUN) -> dict[int, RunSummary]:
        """Each task's latest run by this time."""
        return self._one_each(task_ids, f"x.scheduled_for <= %s AND {which}", NEWEST_FIRST, until)

    def latest_unskipped(self, task_ids: Iterable[int], until: datetime) -> dict[int, RunSummary]:
        """Each task's latest occurrence that was passed on to its followers."""
        where = "x.scheduled_for <= %s AND x.reason <> 'overlap' AND x.covers_until IS NULL"
        return self._one_each(task_ids, where, NEWEST_FIRST, until)

    def latest_success(self, task_ids: Iterable[int]) -> dict[int, RunSummary]:
        where = f"x.reason = '' AND x.finished_at IS NOT NULL AND {PLAIN_RUN}"
        return self._one_each(task_ids, where, NEWEST_FIRST)

    def first(
        self, task_ids: Iterable[int], after: datetime, until: datetime, which: str
    ) -> dict[int, RunSummary]:
        """Each task's first run in this period."""
        where = f"x.scheduled_for > %s AND x.scheduled_for <= %s AND {which}"
        return self._one_each(task_ids, where, "x.scheduled_for, x.attempt DESC", after, until)

    def _one_each(
        self, task_ids: Iterable[int], where: str, order: str, *params: Any
    ) -> dict[int, RunSummary]:
        rows = self.sql.select(
            f"""{SELECT_SUMMARY} JOIN {{task}} t ON r.id = (
                SELECT id FROM {{run}} x WHERE x.task_id = t.id AND x."key" = '' AND {where}
                ORDER BY {order} LIMIT 1)
            WHERE t.id IN ({{ids}})""",
            params,
            task_ids,
        )
        return {row.task_id: _summary(row) for row in rows}

    # Writing.

    def add(self, runs: list[RunRow]) -> None:
        """Store new runs as pending, and give them ids. One that exists already keeps the id zero."""
        by_columns = defaultdict[tuple[str, ...], dict[RunRow, Values]](dict)
        for run in runs:
            if run.key:
                run.lane, run.ready_at = run.own_lane, run.due_at
            values = _new_values(run)
            by_columns[tuple(values)][run] = tuple(values.values())
        for columns, rows in by_columns.items():
            for run, run_id in zip(rows, self.sql.insert(Run, columns, [*rows.values()], key=4), strict=True):
                run.id = run_id or 0

    def admit(self, batch: WriteBatch, runs: list[RunRow]) -> None:
        batch.update(ADMIT, [(run.id, run.due_at) for run in runs])

    def note(self, runs: list[RunRow]) -> None:
        self.sql.update(NOTE, [(run.id, run.used, *run.wait_reason) for run in runs], skip_locked=True)

    def shelve(self, runs: list[RunRow]) -> None:
        """A row that is locked stays as it is, and is found again."""
        rows: list[Values] = [(r.id, r.lane, r.ready_at, r.lock, r.used, *r.wait_reason) for r in runs]
        self.sql.update(SHELVE, rows, skip_locked=True)

    def claim(self, batch: WriteBatch, runs: list[RunRow], now: datetime) -> None:
        batch.update(CLAIM, [(run.id, run.used, *run.arguments(), run.lock) for run in runs], self.owner, now)
        for run in runs if (rates := conf.get().rate_limits) else ():
            if run.task.group in rates:
                batch.update_one("add_start", ADD_START, [run.task.group, now])

    def mark_sent(self, batch: WriteBatch, runs: list[RunRow], now: datetime) -> None:
        batch.update(SEND, [(run.id, run.used, run.lock) for run in runs], now)

    def snooze(self, batch: WriteBatch, rows: list[Values]) -> None:
        """Make runs of this process pending again. Each row has the columns of `SNOOZE`."""
        batch.update(SNOOZE, rows, self.owner)

    def end_woken_snoozes(self, run_ids: list[int], now: datetime) -> None:
        """After `snooze`, which has locked the rows: a wake may have come while the job was running."""
        for ids in batched(run_ids):
            Run.objects.filter(pk__in=ids, woken_call=F("snoozes")).update(due_at=now, ready_at=now)

    def pass_on_wakes(self, retry_ids: dict[int, int]) -> None:
        """By the failed run's id: its retry gets the wake of the call that failed, and the one after it."""
        for ids in batched(retry_ids):
            woken = Run.objects.filter(pk__in=ids, woken_call__gte=F("snoozes"))
            for pk, snoozes, stored in list(woken.values_list("pk", "snoozes", "wakes")):
                owed = [wake for wake in stored or () if wake["call"] >= snoozes]
                wakes = [wake | {"call": call} for call, wake in enumerate(owed)]
                Run.objects.filter(pk=retry_ids[pk]).update(wakes=wakes, woken_call=len(wakes) - 1)

    def fan_out(self, batch: WriteBatch, steps: list[RunRow]) -> None:
        batch.update(FAN_OUT, [(run.id, run.used, run.parts) for run in steps])

    def unsend(self, batch: WriteBatch, runs: list[RunRow]) -> None:
        batch.update(UNSEND, [(run.id,) for run in runs])

    def unclaim(self, run_ids: Iterable[int]) -> None:
        self.sql.update(UNCLAIM, [(run_id,) for run_id in run_ids], self.owner)

    def request_cancel(self, run_id: int, by: str, cause: RunRow) -> None:
        Run.objects.filter(pk=run_id, finished_at=None, cancel_requested=False).update(
            cancel_requested=True, cancelled_by=by, cause_task_id=cause.task.id, cause_run_id=cause.id
        )

    def record(self, batch: WriteBatch, rows: list[Values]) -> None:
        """End runs of this process. Each row has the values of `OUTCOME`."""
        batch.update(RECORD, rows, self.owner)

    def name_errors(self, batch: WriteBatch, rows: list[Values]) -> None:
        batch.update(NAME_ERROR, rows)

    def end(self, batch: WriteBatch, endings: list[Ending], now: datetime) -> None:
        pending: list[Values] = []
        running: list[Values] = []
        for run, state, reason, error, cause in endings:
            note = (
                cause
                if isinstance(cause, WaitReason)
                else WaitReason("", None, cause.task.id, cause.id or None)
            )
            (running if reason == Reason.LOST else pending).append(
                (run.id, state, reason, error, run.used, *note)
            )
        batch.update(END_PENDING, pending, now)
        batch.update(END_RUNNING, running, now)

    def amend(self, rows: list[Values]) -> None:
        """Add what is known to ended runs, without changing how they ended."""
        self.sql.update(AMEND, rows, self.owner)

    def show(self, snapshots: Collection[Values]) -> None:
        self.sql.update(SHOW, list(snapshots), self.owner, skip_locked=True)

    def take_back_future(self, task: TaskRow, now: datetime) -> None:
        """Remove the occurrences after `now` that were skipped or have not started, to be made again."""
        made = Run.objects.filter(task=task.id, trigger__in=[Trigger.SCHEDULE, Trigger.CATCH_UP], attempt=1)
        made.filter(scheduled_for__gt=now, started_at=None, key="", parts=None, snoozes=0).delete()
        for pk, first in made.filter(covers_until__gt=now).values_list("pk", "scheduled_for"):
            size, [last] = task.timing.parse().span(first, now)
            made.filter(pk=pk).update(covers=size, covers_until=last)


def _new_values(run: RunRow) -> dict[str, Any]:
    """By column. The first four are the unique key. A plain occurrence needs few, and so is quicker."""
    values = {
        "task_id": run.task.id,
        "scheduled_for": run.scheduled_for,
        "key": run.key,
        "attempt": run.attempt,
        "trigger": run.trigger,
        "state": "pending",
        "due_at": run.due_at,
        "interval_start": run.interval_start,
    }
    was_asked_for = run.is_extra or run.by_hand or run.ignore_prerequisites or run.own_kwargs
    if not (was_asked_for or run.skipped or run.retries_used):
        return values
    return values | {
        "is_manual": run.is_manual,
        "by_hand": run.by_hand,
        "ignore_prerequisites": run.ignore_prerequisites,
        "covers": run.skipped.size if run.skipped else 1,
        "covers_until": run.skipped.last if run.skipped else None,
        "retries_used": run.retries_used,
        "own_kwargs": run.own_kwargs,
        "part": run.part,
        "item": run.item,
        "own_args": run.own_args,
        "priority": run.priority,
        "executor": run.executor,
        "enqueued": run.enqueued,
        "lock": run.lock,
        "lane": run.lane,
        "ready_at": run.ready_at,
        "snoozed_for": run.snoozed_for,
        "used": run.used,
    }


def _run_row(row: Any, task: TaskRow) -> RunRow:
    reason = WaitReason(**WAIT_REASON.read(row)) if row.waiting_for else NO_WAIT_REASON
    return RunRow(task, sent=bool(row.sent), wait_reason=reason, **RUN.read(row))


def _source(run: Run) -> Source:
    parts = run.part_runs().values_list("pk", "state", "result") if run.parts else ()
    return Source(Result(run.pk, run.state, run.stored_result), run.parts, [Result(*row) for row in parts])


def _summary(row: Any) -> RunSummary:
    return RunSummary(has_own_kwargs=bool(row.has_own_kwargs), **SUMMARY.read(row))


# A time that the driver could not read would stop every search.
IN_LANE = "state = 'pending' AND lane = %s AND r.ready_at < '9999-01-01'"


class WaitingRows:
    """The pending runs in lanes, and what else the leader keeps in rows to choose among them."""

    def __init__(self, sql: Sql) -> None:
        self.sql = sql

    def lanes(self) -> list[tuple[str, datetime]]:
        """Each lane, and the time of its first run. It takes one step in the index for each."""
        readable = "ready_at BETWEEN '1970-01-01' AND '9999-01-01'"
        if self.sql.vendor.has_quick_distinct:
            # Told of one state, MariaDB would read every run that has it.
            statement = f"""SELECT lane, MIN(ready_at) AS ready_at FROM {{run}}
                WHERE state BETWEEN 'pending' AND 'pendingz' AND lane > '' AND {readable}
                GROUP BY state, lane"""
        else:
            following = "(SELECT lane FROM {run} WHERE state = 'pending' AND lane > %s ORDER BY lane LIMIT 1)"
            statement = f"""WITH RECURSIVE lanes (name) AS (
                    SELECT {following % "''"}
                    UNION ALL SELECT {following % "name"} FROM lanes WHERE name IS NOT NULL)
                SELECT r.lane, UTC(r.ready_at) AS ready_at FROM {{run}} r WHERE r.id IN (
                    SELECT (SELECT id FROM {{run}} WHERE state = 'pending' AND lane = name AND {readable}
                        ORDER BY ready_at, id LIMIT 1) FROM lanes)"""
        return [(row.lane, instant(row.ready_at)) for row in self.sql.select(statement)]

    def after(self, lane: str, at: datetime, run_id: int, most: int) -> list[tuple[datetime, int]]:
        """The time and id of the lane's runs that come after these."""
        later, params = "(r.ready_at, id) > (%s, %s)", [at, run_id]
        if not self.sql.vendor.seeks_by_rows:
            later, params = "(r.ready_at > %s OR r.ready_at = %s AND id > %s)", [at, at, run_id]
        rows = self.sql.select(
            f"""SELECT UTC(ready_at) AS ready_at, id FROM {{run}} r WHERE {IN_LANE} AND {later}
            ORDER BY r.ready_at, id LIMIT %s""",
            [lane, *params, most],
        )
        return [(instant(at), run_id) for at, run_id in rows]

    def newest(self, lane: str, now: datetime, most: int) -> list[int]:
        return self.sql.column(
            f"""SELECT id FROM {{run}} r WHERE {IN_LANE} AND ready_at <= %s
            ORDER BY ready_at DESC, id DESC LIMIT %s""",
            [lane, now, most],
        )

    def first_for_locks(self, locks: list[str], now: datetime, leaving_out: Iterable[int]) -> dict[str, Any]:
        """For each lock, the `id` and `task_id` of the oldest run in a lane that could take it."""
        found, leaving_out = dict[str, Any](), [0, *islice(leaving_out, 1_000)]
        for batch in batched(locks, KEYS_AT_ONCE // 2):
            names = " UNION ALL ".join(["SELECT %s AS name"] * len(batch))
            rows = self.sql.select(
                f"""SELECT r.id, r.task_id, r."lock" FROM ({names}) l JOIN {{run}} r ON r.id = (
                    SELECT id FROM {{run}} t WHERE t."lock" = l.name AND t."lock" > '' AND state = 'pending'
                        AND ready_at <= %s AND lane <> '' AND waiting_for <> 'prerequisite'
                        AND id NOT IN ({{ids}})
                        AND (SELECT enabled OR t.by_hand FROM {{task}} WHERE id = t.task_id)
                    ORDER BY ready_at, id LIMIT 1)""",
                [*batch, now],
                leaving_out,
            )
            found |= {row.lock: row for row in rows}
        return found

    def recall_followers(self, run_ids: list[int], now: datetime) -> set[str]:
        """Make the runs due that wait as rows for one of these. Returns their lanes."""
        rows = self.sql.select(
            """SELECT f.id, f.lane FROM {run} r JOIN {dependency} d ON d.prerequisite_id = r.task_id
            JOIN {run} f ON f.task_id = d.task_id AND f.scheduled_for = r.scheduled_for AND f."key" = r."key"
            WHERE r.id IN ({ids}) AND f.ready_at > %s AND f.waiting_for = 'prerequisite' AND f.lane <> ''
                AND f.finished_at IS NULL""",
            [now],
            run_ids,
        )
        self.sql.update(RECALL, [(row.id,) for row in rows], now, skip_locked=True)
        return {row.lane for row in rows}

    def correct_delays(self, now: datetime) -> None:
        """Make the runs due that a clock which was ahead has put off. Reading them corrects their `due_at`.

        A snooze or retry ends further off than its length. Or a run has nothing left to wait for.
        """
        ahead = now + CLOCK_TOLERANCE
        has_input_to_wait_for = Exists(Run.objects.filter(pk=OuterRef("cause_run_id"), finished_at=None))
        waiting = Run.objects.filter(state=State.PENDING, lane__gt="", ready_at__gt=ahead)
        wrong = waiting.filter(
            Q(ready_at__gt=Value(ahead, InstantField()) + F("snoozed_for"))
            | Q(~has_input_to_wait_for, snoozed_for=None, scheduled_for__lte=now)
        )
        self.sql.update(RECALL, [(run_id,) for run_id in pks(wrong)], now, skip_locked=True)

    def recent_starts(self, now: datetime) -> list[Start]:
        return list(Start.objects.filter(at__gt=now - _longest_window())) if conf.get().rate_limits else []

    def delete_old_starts(self, now: datetime) -> None:
        if conf.get().rate_limits:
            current = Start.objects.filter(at__range=(now - _longest_window(), now + CLOCK_TOLERANCE))
            self.sql.delete(Start, pks(Start.objects.exclude(pk__in=current)), skip_locked=True)


def _longest_window() -> timedelta:
    return timedelta(seconds=1 + max(rate.seconds for rate in conf.get().rate_limits.values()))


UNCLAIMED = f"t.sent_at IS NOT NULL AND {PENDING}"
OF_EXECUTOR = (
    "FROM {run} t JOIN {task} k ON k.id = t.task_id WHERE COALESCE(NULLIF(t.executor, ''), k.executor) = %s"
)
WAITING = f"""{OF_EXECUTOR} AND t.state = 'pending' AND t.lane = '' AND t.scheduled_for <= %s
    AND t.sent_at IS NOT NULL AND {MAY_START}"""


class SentRuns:
    """Runs that were sent to a remote executor. None that is scheduled after `until` has been."""

    def __init__(self, sql: Sql) -> None:
        self.sql = sql

    def count(self, executor: str, until: datetime) -> tuple[int, int]:
        """How many of the executor's runs wait for a worker, and how many are running."""
        [row] = self.sql.select(
            f"""SELECT (SELECT COUNT(*) {WAITING}) AS waiting,
            (SELECT COUNT(*) {OF_EXECUTOR} AND t.state = 'running') AS running""",
            [executor, until, executor],
        )
        return row.waiting, row.running

    def waiting(self, executor: str, until: datetime, most: int) -> list[Any]:
        """`id`, `task_id` and `priority` of the runs that a worker may claim, best first."""
        return self.sql.select(
            f"""SELECT t.id, t.task_id, COALESCE(t.priority, k.priority) AS priority {WAITING}
            ORDER BY 3 DESC, t.sent_at, t.id LIMIT %s""",
            [executor, until, most],
        )

    def lock_first(self, run_ids: Iterable[int]) -> Any:
        """Lock the lowest unclaimed, unlocked one of these runs. Returns what identifies it, or None."""
        skip = "SKIP LOCKED" if self.sql.can_skip_locked else ""
        select = f"""SELECT id, task_id, UTC(scheduled_for) AS scheduled_for, "key", attempt, snoozes
            FROM {{run}} t WHERE id IN ({{ids}}) AND {UNCLAIMED} ORDER BY id LIMIT 1"""
        return next(iter(self.sql.select(f"{select} {{for_update}} {skip}", ids=run_ids)), None)
