"""Runs hand-written statements on any of the databases.

In a statement, `{run}` is a table, `{now}` the database's clock, `{ids}` a list of ids, `{for_update}` locks
the rows that are read, `"name"` is a quoted column, and `UTC(column)` a time to be read with `instant()`.
"""

import time
from collections import namedtuple
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeVar, cast

from django.db import DataError, OperationalError, connections, models
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.models import Run
from django_sched.models.database import alias, batched
from django_sched.vendors import MICROSECOND, Insert, Model, PostgreSQL, Update, Values, vendor_of

K = TypeVar("K", int, str)
LOCK_POLL = 0.005

_row_classes: dict[str, Any] = {}
"""The named tuple for each statement's rows."""


class Stale(Exception):
    """A write matched fewer rows than expected: they are not what the engine remembered."""


class Locked(OperationalError):
    """A write was not tried, because another transaction has locked rows of these tasks."""

    def __init__(self, task_ids: set[int], run_ids: Collection[int] = ()) -> None:
        super().__init__(_("Another transaction has locked one of its rows."))
        self.task_ids, self.run_ids = task_ids, run_ids


class Sql:
    def __init__(self) -> None:
        self.connection: Any = connections[alias()]
        self.vendor = vendor_of(self.connection)
        self.lock_wait: float | None = None
        """Seconds after which a write to locked rows raises `Locked`. With None, the database waits."""

    @property
    def can_skip_locked(self) -> bool:
        return bool(self.connection.features.has_select_for_update_skip_locked)

    def execute(self, statement: str, params: Values = (), ids: Iterable[int] | None = None) -> int:
        """Returns the number of rows matched."""
        return sum(self.vendor.run(text, params).rowcount for text in self._texts(statement, ids))

    def select(self, statement: str, params: Values = (), ids: Iterable[int] | None = None) -> list[Any]:
        """Returns named tuples."""
        rows: list[Any] = []
        for text in self._texts(statement, ids):
            # Closed, because on SQLite a cursor that fails half way would keep its lock.
            with self.connection.wrap_database_errors, closing(self.vendor.run(text, params)) as cursor:
                if found := cursor.fetchall():
                    if statement not in _row_classes:
                        names = [column[0] for column in cursor.description]
                        _row_classes[statement] = namedtuple("Row", names, rename=True)
                    rows += map(_row_classes[statement]._make, found)
        return rows

    def column(self, statement: str, params: Values = (), ids: Iterable[int] | None = None) -> list[Any]:
        return [value for (value,) in self.select(statement, params, ids)]

    def update(self, update: Update, rows: list[Values], *params: Any, skip_locked: bool = False) -> int:
        """Returns the number of rows matched. `params` are those of `update.also` and `update.where`."""
        if skipped := self._check_locks(update.model, [row[0] for row in rows], skip_locked):
            rows = [row for row in rows if row[0] not in skipped]
        return self.vendor.update(update, rows, params) if rows else 0

    def insert(self, model: Model, names: tuple[str, ...], rows: list[Values], key: int) -> list[int | None]:
        """Add rows whose first `key` columns are unique. Returns each one's id, or None if it existed."""
        return self.vendor.insert(Insert(model, names, key), rows, nowait=self.lock_wait == 0) if rows else []

    def delete(self, model: Model, ids: Collection[int], *, skip_locked: bool = False) -> set[int]:
        """Returns the ids that are now free."""
        free = set(ids) - self._check_locks(model, ids, skip_locked)
        for batch in batched(sorted(free)):
            self.vendor.delete(model, batch)
        return free

    def locked(self, model: Model, keys: Collection[K]) -> set[K]:
        """Lock these rows without waiting. Returns those that another transaction has locked."""

        def existing(some: Iterable[K], clause: str) -> set[K]:
            column = model._meta.pk.column
            found = set[K]()
            for batch in batched(some):
                where = f"{column} IN ({','.join(['%s'] * len(batch))})"
                cursor = self.vendor.run(
                    f"SELECT {column} FROM {model._meta.db_table} WHERE {where} {clause}", batch
                )
                found.update(key for (key,) in cursor.fetchall())
            return found

        if not self.can_skip_locked:
            return set()
        return existing(set(keys) - existing(keys, "FOR UPDATE SKIP LOCKED"), "")

    def _check_locks(self, model: Model, ids: Collection[int], skip_locked: bool) -> set[int]:
        """Before a write, find all its locked rows at once. Returns them if they are to be skipped."""
        if skip_locked:
            return self.locked(model, ids)
        if self.lock_wait is not None:
            deadline = time.monotonic() + self.lock_wait
            while ids := self.locked(model, ids):
                if time.monotonic() >= deadline:
                    tasks = f"SELECT task_id FROM {model._meta.db_table} WHERE {model._meta.pk.column}"
                    raise Locked(
                        set(self.column(f"{tasks} IN ({{ids}})", ids=ids)), ids if model is Run else ()
                    )
                time.sleep(LOCK_POLL)
        return set()

    def _texts(self, statement: str, ids: Iterable[int] | None) -> list[str]:
        text = self.vendor.translate(statement)
        if ids is None:
            return [text]
        return [text.replace("{ids}", ",".join(map("{:d}".format, batch))) for batch in batched(ids)]


class WriteBatch:
    """Makes each write at once, in the caller's transaction, and raises `Stale` if it misses a row."""

    def __init__(self, sql: Sql) -> None:
        self.sql = sql

    def update_one(self, name: str, statement: str, params: Values) -> None:
        if self.sql.execute(statement, params) != 1:
            raise Stale

    def update(self, update: Update, rows: list[Values], *params: Any) -> None:
        if self.sql.update(update, rows, *params) != len(rows):
            raise Stale


class SingleTripBatch(WriteBatch):
    """Keeps the writes until `send`, which commits them all in one round trip to PostgreSQL, or none.

    Its statements are prepared, so it needs a session that no pooler shares.
    """

    def __init__(self, sql: Sql, prepared: set[str]) -> None:
        super().__init__(sql)
        self._vendor = cast(PostgreSQL, sql.vendor)
        self._prepared = prepared
        # A prepared plan is kept. One that was made while a table was small must not read all of it later.
        self._calls = ["SET LOCAL enable_seqscan = off"]
        self._params: list[Any] = []

    def update_one(self, name: str, statement: str, params: Values) -> None:
        self._add(name, self._vendor.translate(statement), params, 1)

    def update(self, update: Update, rows: list[Values], *params: Any) -> None:
        if rows:
            values = self._vendor.update_params(update, rows, params)
            self._add(update.name, self._vendor.update_statement(update), values, len(rows))

    def send(self) -> None:
        try:
            self._vendor.run(";".join(self._calls), self._params)
        except DataError as error:
            raise Stale from error

    def _add(self, name: str, update: str, params: Values, rows: int) -> None:
        if name not in self._prepared:
            # A wrong count divides by zero, which is how plain SQL aborts its transaction.
            check = "SELECT 1 / (COUNT(*) = %s)::int AS rows_as_expected FROM matched"
            self._vendor.prepare(name, f"WITH matched AS ({update} RETURNING 1) {check}")
            self._prepared.add(name)
        self._calls.append(f"EXECUTE sched_{name}({'%s, ' * len(params)}%s)")
        self._params += (*params, rows)


class Columns:
    """Those of these names that are columns of the model: how to select them, and how to read them.

    Given the fields of a row class, it spares a new column any further mention. JSON is left as text.
    """

    def __init__(self, model: Model, table: str, names: Iterable[str]) -> None:
        columns = {field.attname: field for field in model._meta.concrete_fields}
        self._names = [name for name in names if name in columns]
        self._values = attrgetter(*self._names)
        self._readers = {name: read for name in self._names if (read := _reader(columns[name]))}
        self.sql: str = ", ".join(
            f"UTC({table}.{name}) AS {name}" if self._readers.get(name) is instant else f'{table}."{name}"'
            for name in self._names
        )

    def read(self, row: Any) -> dict[str, Any]:
        values = dict(zip(self._names, self._values(row)))  # noqa: B905
        for name, read in self._readers.items():
            if (value := values[name]) is not None:
                values[name] = read(value)
        return values


def _reader(field: Any) -> Callable[[Any], Any] | None:
    if isinstance(field, models.IntegerField) and not field.null:
        return int  # SQLite stores text there too, and this raises for it
    readers: dict[str, Any] = {"DateTimeField": instant, "DurationField": duration, "BooleanField": bool}
    return readers.get(field.get_internal_type())


@lru_cache(maxsize=64)  # the rows of a burst share their times
def instant(value: datetime | None) -> Any:
    """Make a time that was read with `UTC(column)` aware."""
    return value and datetime.combine(value, value.time(), UTC)  # several times faster than replace()


def duration(value: timedelta | int | None) -> timedelta | None:
    """Read a duration column. Blank, zero and negative values all mean none."""
    if not value:
        return None
    value = value if isinstance(value, timedelta) else value * MICROSECOND
    return min(value, limits.DURATION) if value > timedelta(0) else None
