"""Tasks, their cursors and edges, and the commands that say they changed."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import Q

from django_sched import conf, schedules
from django_sched.db.sql import Columns, Sql, duration, instant
from django_sched.models import Calendar, Command, Cursor, Run, SetAside, Task
from django_sched.models.calendar import DAY_FIELDS, closed_days_text, with_old_calendar
from django_sched.models.database import batched, pks, read
from django_sched.models.task import default_overlap
from django_sched.rules.graph import Edge
from django_sched.rules.rows import TaskRow
from django_sched.rules.timing import ScheduleSpec, ScheduleState
from django_sched.vendors import Update, Values

CURSOR = ("task_id", *ScheduleSpec._fields, "next_at", "last_at", "problem")
# Neither writes `done`, because any process that ran the task may be setting it now.
MOVE_CURSOR = Update("move", Cursor, ("task_id", "next_at", "last_at"))
RESET_CURSOR = Update("reset", Cursor, CURSOR)
MARK_DONE = Update("mark_done", Cursor, ("task_id",), "done = TRUE", "once")
REOPEN = Update("reopen", Cursor, ("task_id",), "done = FALSE")

TASK = Columns(Task, "t", TaskRow._fields)
SPEC = Columns(Task, "t", ScheduleSpec._fields)
APPLIED_SPEC = Columns(Cursor, "c", ScheduleSpec._fields)
POSITION = Columns(Cursor, "c", ScheduleState._fields)
DAYS = Columns(Calendar, "k", DAY_FIELDS)

ZONE = "COALESCE(NULLIF(t.timezone, ''), %s)"
EDITED = f"""(t.schedule <> c.schedule OR {ZONE} <> c.timezone
    OR t.enabled <> c.enabled OR t.once <> c.once OR t.restarted_at <> c.restarted_at
    OR t.starts_at <> c.starts_at OR (t.starts_at IS NULL) <> (c.starts_at IS NULL)
    OR t.ends_at <> c.ends_at OR (t.ends_at IS NULL) <> (c.ends_at IS NULL))"""


class Move(NamedTuple):
    """A task as it is stored, and the position that its cursor is to have."""

    task: TaskRow
    position: ScheduleState


class TaskStore:
    def __init__(self, sql: Sql) -> None:
        self.sql = sql

    def read(self, task_ids: Iterable[int]) -> dict[int, TaskRow]:
        rows = self.sql.select(
            f"""SELECT {TASK.sql}, {SPEC.sql}, {POSITION.sql}, {DAYS.sql}, t.on_closed_day, c.closed_days,
                {EDITED} AS edited,
                (SELECT MAX(CASE WHEN for_each THEN prerequisite_id ELSE 0 END) FROM {{dependency}}
                    WHERE task_id = t.id) AS source,
                (SELECT MAX(CASE WHEN for_each THEN 1 ELSE 0 END) FROM {{dependency}}
                    WHERE prerequisite_id = t.id) AS is_source
            FROM {{task}} t LEFT JOIN {{cursor}} c ON c.task_id = t.id AND c.task_id IN ({{ids}})
            LEFT JOIN {{calendar}} k ON k.id = t.calendar_id
            WHERE t.id IN ({{ids}})""",
            [settings.TIME_ZONE],
            task_ids,
        )
        applied = self.sql.select(
            f"SELECT task_id, {APPLIED_SPEC.sql} FROM {{cursor}} c WHERE task_id IN ({{ids}})",
            ids=[row.id for row in rows if row.edited],
        )
        earlier = {row.task_id: ScheduleSpec(**APPLIED_SPEC.read(row)) for row in applied}
        return {row.id: _task_row(row, earlier.get(row.id)) for row in rows}

    def names(self, task_ids: Iterable[int]) -> dict[int, str]:
        tasks = Task.objects.values_list("pk", "name")
        return {pk: name for batch in batched(task_ids) for pk, name in tasks.filter(pk__in=batch)}

    def overdue(self, now: datetime) -> list[int]:
        """The tasks that should have fired by now. Their times are not read, since one may be unreadable."""
        return pks(Cursor.objects.filter(enabled=True, done=False, next_at__lte=now))

    def due(self, after: datetime, until: datetime) -> list[tuple[int, datetime]]:
        """(task id, time) for the tasks that fire in this period."""
        rows = self.sql.select(
            """SELECT task_id, UTC(next_at) AS next_at FROM {cursor}
            WHERE enabled AND NOT done AND next_at > %s AND next_at <= %s""",
            [after, until],
        )
        return [(row.task_id, instant(row.next_at)) for row in rows]

    def id_range(self) -> tuple[int, int]:
        ids = Task.objects.order_by("pk").values_list("pk", flat=True)
        return ids.first() or 0, ids.last() or 0

    def edited(self, low: int, high: int) -> list[int]:
        """The tasks in this range of ids whose timing is not what their cursor was computed from."""
        return with_old_calendar(Task.objects.filter(pk__range=(low, high))) + self.sql.column(
            f"""SELECT t.id FROM {{task}} t LEFT JOIN {{cursor}} c
                ON c.task_id = t.id AND c.task_id BETWEEN %s AND %s
            WHERE t.id BETWEEN %s AND %s AND (c.task_id IS NULL OR {EDITED})""",
            [low, high, low, high, settings.TIME_ZONE],
        )

    def doubtful(self, ahead_of: datetime) -> list[int]:
        """The tasks whose cursors have a problem, or were written by a clock that had passed this time."""
        ahead = Q(last_at__gt=ahead_of) | Q(restarted_at__gt=ahead_of)
        return pks(Cursor.objects.filter(~Q(problem="") | ahead))

    def move(self, moves: list[Move]) -> None:
        new: list[Values] = []
        reset: list[Values] = []
        moved: list[Values] = []
        reopened: list[Values] = []
        for task, (timing, next_at, last_at, done, problem) in moves:
            old = task.position
            if old and old.timing == timing and old.problem == problem:
                moved.append((task.id, next_at, last_at))
            elif old:
                reset.append((task.id, *timing, next_at, last_at, problem))
            else:
                new.append((task.id, *timing, next_at, last_at, problem, done))
            if old and old.done and not done:
                reopened.append((task.id,))
        self.sql.insert(Cursor, (*CURSOR, "done"), new, key=1)
        self.sql.update(RESET_CURSOR, reset)
        self.sql.update(MOVE_CURSOR, moved)
        self.sql.update(REOPEN, reopened)

    def mark_done(self, task_ids: list[int]) -> None:
        self.sql.update(MARK_DONE, [(task_id,) for task_id in task_ids])

    def clear_up(self, task_ids: list[int]) -> None:
        """Remove what is left of tasks that were deleted with raw SQL, or while a turn was adding to them."""
        for batch in batched(task_ids):
            self.sql.delete(Cursor, pks(Cursor.objects.filter(pk__in=batch)))
            self.sql.delete(Run, pks(Run.objects.filter(task__in=batch, finished_at=None)))

    def edges_into(self, task_ids: Iterable[int]) -> list[Edge]:
        rows = self.sql.select(
            """SELECT task_id, prerequisite_id, delay, on_failure, needs FROM {dependency}
            WHERE task_id IN ({ids}) ORDER BY id""",
            ids=task_ids,
        )
        return [Edge(r.task_id, r.prerequisite_id, duration(r.delay), r.on_failure, r.needs) for r in rows]

    def dependents(self, task_ids: Iterable[int], kind: str) -> list[tuple[int, int]]:
        """(task id, prerequisite id) for the direct dependents that have this kind of schedule."""
        rows = self.sql.select(
            """SELECT d.task_id, d.prerequisite_id, t.schedule FROM {dependency} d
            JOIN {task} t ON t.id = d.task_id WHERE d.prerequisite_id IN ({ids}) ORDER BY d.task_id""",
            ids=task_ids,
        )
        return [(r.task_id, r.prerequisite_id) for r in rows if schedules.kind_of(r.schedule) == kind]

    def is_held(self) -> bool:
        return bool(self.sql.column("SELECT id FROM {hold}"))

    def has_commands(self) -> bool:
        return bool(self.sql.column("SELECT id FROM {command} LIMIT 1"))

    def take_commands(self, most: int) -> list[Any]:
        """Remove and return the oldest commands. They are deleted by id, because they commit out of order."""
        rows = self.sql.select("SELECT id, task_id, run_id FROM {command} ORDER BY id LIMIT %s", [most])
        self.sql.delete(Command, [row.id for row in rows])
        return rows

    def set_aside(self) -> dict[int, SetAside]:
        return {row.pk: row for row in read(SetAside.objects.all())}

    def replace_set_aside(self, task_ids: Collection[int], rows: Mapping[int, SetAside]) -> set[int]:
        """Make the stored rows of these tasks agree with `rows`. Returns those that were not locked."""
        free = self.sql.delete(SetAside, task_ids, skip_locked=True)
        SetAside.objects.bulk_create([rows[pk] for pk in free if pk in rows], batch_size=500)
        return free


def _task_row(row: Any, earlier: ScheduleSpec | None) -> TaskRow:
    """`earlier` is the timing that the cursor was computed from, if the task has been edited since."""
    days = "" if row.weekdays is None else closed_days_text(tuple(DAYS.read(row).values()), row.on_closed_day)
    zone = row.timezone or settings.TIME_ZONE
    timing, position = ScheduleSpec(**SPEC.read(row) | {"timezone": zone}, closed_days=days), None
    if row.done is not None:
        if not earlier:  # its calendar may still have been
            earlier = timing if days == row.closed_days else timing._replace(closed_days=row.closed_days)
        position = ScheduleState(earlier, **POSITION.read(row))
    if type(row.priority) is not int:  # SQLite stores anything
        raise ValueError(f"The priority {row.priority!r} is not a whole number.")
    values = TASK.read(row)
    values["overlap"] = row.overlap or default_overlap(timing.schedule)
    values["retry_delay"] = values["retry_delay"] or timedelta(0)
    values["executor"] = row.executor or conf.LOCAL_EXECUTOR
    return TaskRow(
        **values,
        is_after=schedules.is_after(timing.schedule),
        has_prerequisites=row.source is not None,
        has_dependents=row.is_source is not None,
        source=row.source or None,
        is_source=bool(row.is_source),
        timing=timing,
        position=position,
    )
