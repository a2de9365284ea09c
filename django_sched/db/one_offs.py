"""The statements behind `api.run_at`. A site calls it in its requests, so they are written by hand."""

import json
from datetime import datetime

from django_sched.db.dialect import Values, instant, to_json, translate
from django_sched.db.sql import Sql
from django_sched.models import Run, RunKey, Task

KEYS = RunKey._meta.db_table
ADD_KEY = f'INSERT INTO {KEYS} (task_id, "key", scheduled_for) VALUES (%s, %s, %s)'
INTO_RUN = """INSERT INTO {run}
    (task_id, scheduled_for, "key", attempt, "trigger", state, requested_by, kwargs, own_kwargs)"""
RUN_VALUES = "%s, %s, %s, 1, 'one_off', 'pending', %s, %s, %s"
ADD_RUN = f"{INTO_RUN} VALUES ({RUN_VALUES})"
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

    def read_task(self, id_or_name: int | str) -> Task | None:
        """The task, with only the fields that are needed to check a one-off run."""
        rows = self.sql.select(
            f"""SELECT id, action, args, kwargs, timezone,
                EXISTS (SELECT 1 FROM {{dependency}} WHERE task_id = t.id AND for_each) AS fans_out
            FROM {{task}} t WHERE {"id" if isinstance(id_or_name, int) else "name"} = %s""",
            [id_or_name],
        )
        for pk, action, args, kwargs, zone, fans_out in rows:
            task = Task(pk=pk, action=action, args=json.loads(args), kwargs=json.loads(kwargs), timezone=zone)
            task.fans_out = bool(fans_out)
            return task
        return None

    def move_key(self, run: Run) -> datetime | None:
        """Lock the run's key until the commit, and give it the run's time. Returns the time that it had."""
        values = [run.task_id, run.key, run.scheduled_for]
        if self.sql.vendor == "mysql":
            change = "ON DUPLICATE KEY UPDATE previous = scheduled_for, scheduled_for = %s"
            self.sql.execute(f"{ADD_KEY} {change}", [*values, run.scheduled_for])
            select = f'SELECT previous FROM {KEYS} WHERE task_id = %s AND "key" = %s FOR UPDATE'
            [previous] = self.sql.column(select, values[:2])
        else:
            [previous] = self.sql.column(
                f"""{ADD_KEY} ON CONFLICT (task_id, "key") DO UPDATE
                SET previous = {KEYS}.scheduled_for, scheduled_for = excluded.scheduled_for
                RETURNING UTC(previous) AS previous""",
                values,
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
        if self.sql.vendor != "mysql":
            return self._saved(
                run, self.sql.column(f"{ADD_RUN} ON CONFLICT DO NOTHING RETURNING id", _values(run))
            )
        text = translate(f"{ADD_RUN} ON DUPLICATE KEY UPDATE id = id", "mysql")
        run_id = self.sql.run(text, _values(run)).lastrowid  # zero for a duplicate
        return self._saved(run, [run_id] if run_id else [])

    def add_at_once(self, run: Run, *, may_replace: bool) -> bool:
        """On PostgreSQL, do the usual case of all the above in one statement. Returns whether it did."""
        if self.sql.vendor != "postgresql":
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
    return [run.task_id, run.scheduled_for, run.key, run.requested_by, *arguments]
