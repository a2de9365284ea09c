"""The statements that store one-off runs. A site makes them in its requests, so they are written by hand."""

import json
from datetime import datetime
from typing import NamedTuple

from django_sched.db.sql import Sql
from django_sched.models import Run, RunKey, Task
from django_sched.models.database import batched
from django_sched.vendors import Insert, Values, to_json

PLAIN = (
    "task_id",
    "scheduled_for",
    "key",
    "attempt",
    "trigger",
    "state",
    "requested_by",
    "priority",
    "executor",
    "lock",
    "lane",
    "ready_at",
)
JSON = ("args", "kwargs", "own_args", "own_kwargs", "enqueued")
NEW_RUN = Insert(Run, (*PLAIN, *JSON), key_length=4)
FROM_TASK = f"{NEW_RUN.into} SELECT {', '.join(['%s'] * len(NEW_RUN.columns))} FROM {{task}} t"
BATCH_ROWS, BATCH_CHARACTERS = 10_000, 4_000_000


class Target(NamedTuple):
    """A task, with only the fields that it takes to check a run of it."""

    task: Task
    fans_out: bool
    version: str | None
    """Changes with any write to the task's row. None if the database has no such thing."""


class OneOffStore:
    def __init__(self) -> None:
        self.sql = Sql()
        self.sql.connection.close_if_health_check_failed()  # as Django does before a request's first query

    def read_task(self, id_or_name: int | str) -> Target | None:
        rows = self.sql.select(
            f"""SELECT id, action, args, kwargs, timezone, "lock", {self.sql.vendor.ROW_VERSION} AS version,
                EXISTS (SELECT 1 FROM {{dependency}} WHERE task_id = t.id AND for_each) AS fans_out
            FROM {{task}} t WHERE {"id" if isinstance(id_or_name, int) else "name"} = %s""",
            [id_or_name],
        )
        for row in rows:
            arguments = {"args": json.loads(row.args), "kwargs": json.loads(row.kwargs)}
            task = Task(pk=row.id, action=row.action, timezone=row.timezone, lock=row.lock, **arguments)
            return Target(task, bool(row.fans_out), row.version)
        return None

    def lock_key(self, task_id: int, key: str, now: datetime) -> None:
        """Keep others from using this key until the commit."""
        if_stored = self.sql.vendor.ON_CONFLICT_UPDATE.format(key="name")
        insert = f"INSERT INTO {RunKey._meta.db_table} (name, used_at) VALUES (%s, %s)"
        self.sql.execute(f"{insert} {if_stored} used_at = %s", [f"{task_id} {key}", now, now])

    def add(self, run: Run) -> bool:
        """Store the run and give it its id, unless one with its time and key exists."""
        return self._saved(run, *self.sql.insert(Run, NEW_RUN.columns, [_values(run)], NEW_RUN.key_length))

    def add_if_unchanged(self, run: Run, target: Target) -> bool:
        """Store the run, unless its task has been written since it was read. It is one statement."""
        vendor = self.sql.vendor
        text = vendor.translate(f"{FROM_TASK} WHERE id = %s AND {vendor.ROW_VERSION} = %s RETURNING id")
        row = vendor.run_often("enqueue", text, [*_values(run), run.task_id, target.version]).fetchone()
        return self._saved(run, *row or ())

    def add_many(self, runs: list[Run]) -> None:
        """Store runs of one task and time, with keys that are new, and give them their ids."""
        rows = [_values(run) for run in runs]
        longest = max(sum(len(text or "") for text in row[len(PLAIN) :]) for row in rows)
        for batch in batched(rows, min(BATCH_ROWS, BATCH_CHARACTERS // longest)):
            self.sql.vendor.insert_new(NEW_RUN, batch)
        same_time = Run.objects.filter(task=runs[0].task_id, scheduled_for=runs[0].scheduled_for)
        ids = dict(same_time.filter(key__gte=min(run.key for run in runs)).values_list("key", "pk"))
        for run in runs:
            self._saved(run, ids[run.key])

    def _saved(self, run: Run, pk: int | None = None) -> bool:
        if pk:
            run.pk, run._state.adding, run._state.db = pk, False, self.sql.connection.alias
        return bool(pk)


def _values(run: Run) -> Values:
    values = vars(run)
    return [
        *map(values.get, PLAIN),
        *(None if values[name] is None else to_json(values[name]) for name in JSON),
    ]
