"""The statements behind `api.run_at`. A site calls it in its requests, so they are written by hand."""

import json
from datetime import datetime

from django_sched.db.sql import Sql, Values, instant, to_json
from django_sched.models import Run, RunKey, Task
from django_sched.vendors.base import quoted

KEYS = RunKey._meta.db_table
ADD_KEY = f'INSERT INTO {KEYS} (task_id, "key", scheduled_for) VALUES (%s, %s, %s)'
RUN_COLUMNS = (
    "task_id",
    "scheduled_for",
    "key",
    "attempt",
    "trigger",
    "state",
    "requested_by",
    "kwargs",
    "own_kwargs",
)
INTO_RUN = f"INSERT INTO {{run}} ({quoted(*RUN_COLUMNS)})"
RUN_VALUES = ", ".join(["%s"] * len(RUN_COLUMNS))
ADD_NEW = f"""WITH keyed AS (
        INSERT INTO {KEYS} (task_id, "key", scheduled_for) SELECT id, %s, %s FROM {{task}} WHERE id = %s
        ON CONFLICT DO NOTHING RETURNING 1
    ) {INTO_RUN} SELECT {RUN_VALUES} FROM keyed ON CONFLICT DO NOTHING RETURNING id"""
# It deletes the key's run only if the new one can take its place, and adds none while the old one stays.
ADD_AT_ONCE = f"""WITH replaced AS (
        DELETE FROM {{run}} r WHERE task_id = %s AND "key" = %s AND due_at IS NULL
        AND scheduled_for = (SELECT scheduled_for FROM {KEYS} WHERE task_id = %s AND "key" = %s FOR UPDATE)
        AND NOT EXISTS (
            SELECT FROM {{run}} WHERE task_id = %s AND "key" = %s AND scheduled_for = %s AND id <> r.id)
        RETURNING 1
    ), keyed AS (
        INSERT INTO {KEYS} (task_id, "key", scheduled_for) SELECT id, %s, %s FROM {{task}} WHERE id = %s
        ON CONFLICT (task_id, "key") DO UPDATE SET scheduled_for = excluded.scheduled_for
        WHERE EXISTS (SELECT FROM replaced) RETURNING 1
    ) {INTO_RUN} SELECT {RUN_VALUES} FROM keyed ON CONFLICT DO NOTHING RETURNING id"""


class OneOffStore:
    def __init__(self) -> None:
        self.sql = Sql()

    def read_task(self, id_or_name: int | str) -> tuple[Task, bool] | None:
        """The task, with only the fields that are needed to check a one-off run, and whether it fans out."""
        rows = self.sql.select(
            f"""SELECT id, action, args, kwargs, timezone,
                EXISTS (SELECT 1 FROM {{dependency}} WHERE task_id = t.id AND for_each) AS fans_out
            FROM {{task}} t WHERE {"id" if isinstance(id_or_name, int) else "name"} = %s""",
            [id_or_name],
        )
        for pk, action, args, kwargs, zone, fans_out in rows:
            task = Task(pk=pk, action=action, args=json.loads(args), kwargs=json.loads(kwargs), timezone=zone)
            return task, bool(fans_out)
        return None

    def move_key(self, run: Run) -> datetime | None:
        """Lock the run's key until the commit, and give it the run's time. Returns the time that it had."""
        if_stored = self.sql.vendor.ON_CONFLICT_UPDATE.format(key='task_id, "key"')
        self.sql.execute(
            f"{ADD_KEY} {if_stored} previous = {KEYS}.scheduled_for, scheduled_for = %s",
            [run.task_id, run.key, run.scheduled_for, run.scheduled_for],
        )
        [previous] = self.sql.column(
            'SELECT UTC(previous) AS previous FROM {runkey} WHERE task_id = %s AND "key" = %s {for_update}',
            [run.task_id, run.key],
        )
        return instant(previous) if previous else None

    def delete_unseen(self, run: Run, at: datetime) -> bool:
        """Delete the run with this one's key at that time, unless it has come due. Returns whether it did."""
        statement = (
            'DELETE FROM {run} WHERE task_id = %s AND scheduled_for = %s AND "key" = %s AND due_at IS NULL'
        )
        return bool(self.sql.execute(statement, [run.task_id, at, run.key]))

    def add(self, run: Run) -> bool:
        """Store the run and give it its id, unless one with its time and key exists. Needs the key's lock."""
        [run_id] = self.sql.insert(Run, RUN_COLUMNS, [_values(run)], key=4)
        return self._saved(run, [run_id] if run_id else [])

    def add_at_once(self, run: Run, *, may_replace: bool) -> bool:
        """On PostgreSQL, do the usual case of all the above in one statement. Returns whether it did."""
        if not self.sql.vendor.writes_in_with:
            return False
        task_id, key, at = run.task_id, run.key, run.scheduled_for
        params = [key, at, task_id, *_values(run)]
        if not may_replace:  # this statement is quicker to plan
            return self._saved(run, self.sql.column(ADD_NEW, params))
        return self._saved(run, self.sql.column(ADD_AT_ONCE, [*[task_id, key] * 3, at, *params]))

    def _saved(self, run: Run, ids: list[int]) -> bool:
        if ids:
            run.pk, run._state.adding, run._state.db = ids[0], False, self.sql.connection.alias
        return bool(ids)


def _values(run: Run) -> Values:
    arguments = [None if value is None else to_json(value) for value in (run.kwargs, run.own_kwargs)]
    return [run.task_id, run.scheduled_for, run.key, 1, "one_off", "pending", run.requested_by, *arguments]
