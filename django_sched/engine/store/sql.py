"""One way to write a statement for all three databases, and each one's fastest way to write many rows.

In a statement, `{run}` is a table, `{now}` the database's clock, `{ids}` a list of ids, `"name"` a quoted
column, and `UTC(column)` an instant to be read with `instant()`.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from typing import Any

from django.db import connections, models
from django.db.models.constants import OnConflict

from django_sched import limits
from django_sched.engine.store.express import Express
from django_sched.models import Command, Cursor, Dependency, Lease, Node, Run, Task
from django_sched.models.database import DatabaseTime, alias, batched, writing

Row = Sequence[Any]
Model = type[models.Model]
MICROSECOND = timedelta(microseconds=1)
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode
TABLES = {m.__name__.lower(): m._meta.db_table for m in (Command, Cursor, Dependency, Lease, Node, Run, Task)}


@lru_cache(maxsize=64)  # the rows of a burst share their instants
def instant(value: datetime | None) -> Any:
    return value and datetime.combine(value, value.time(), UTC)  # several times faster than replace()


def duration(value: timedelta | int | None) -> timedelta | None:
    """None for blank or zero. Raw SQL can store anything, and the loop adds these to dates."""
    if not value or not isinstance(value, timedelta | int):
        return None
    value = value if isinstance(value, timedelta) else value * MICROSECOND
    return min(value, limits.DURATION) if value > timedelta(0) else None


class Sql:
    def __init__(self) -> None:
        self.connection: Any = connections[alias()]
        self.vendor: str = self.connection.vendor
        self.owns_session = False
        """On PostgreSQL: no pooler lends this connection's session to others, so it may be changed."""
        self._express: Express | None = None
        self._hopeful: Express | None = None
        self._unbegun: ExitStack | None = None

    def take_session(self) -> None:
        """For the loop, on each new connection."""
        self.owns_session, self._express = False, None
        if self.vendor == "postgresql":
            [pid] = self.column("SELECT pg_backend_pid()")  # a pooler makes up the one that the driver has
            self.owns_session = pid == self.connection.connection.info.backend_pid
            if self.owns_session and not self.connection.features.uses_server_side_binding:
                with self.connection.wrap_database_errors:
                    self._express = Express(self._cursor())

    @contextmanager
    def transaction(self, *, hopeful: bool) -> Iterator[None]:
        """If `hopeful`, a named write may wait, say that it matched all its rows, and raise `Stale` later."""
        self._hopeful = self._express if hopeful else None
        try:
            with ExitStack() as self._unbegun:
                if not self._hopeful:
                    self.catch_up()
                yield
                self._send()
        finally:
            if self._hopeful:
                self._hopeful.take()
            self._hopeful = self._unbegun = None

    def catch_up(self) -> None:
        """Before any other query, also one through the ORM: begin the transaction, and send what waits."""
        if self._unbegun:
            stack, self._unbegun = self._unbegun, None
            stack.enter_context(writing(self.connection.alias))
        self._send()

    def _send(self) -> None:
        if self._hopeful:
            with self.connection.wrap_database_errors:
                self._hopeful.send()

    def execute(
        self, statement: str, params: Row = (), ids: Collection[int] | None = None, *, name: str = ""
    ) -> int:
        """Returns the number of rows matched. With a `name`, that should be one, or one for each id."""
        if name and self._hopeful and (ids is None or ids):
            text = _dialect(statement, self.vendor).replace("IN ({ids})", f"= ANY(${len(params) + 1})")
            values = [*params, _array(ids)] if ids else params
            return self._hopeful.add(name, text, values, len(ids) if ids else 1)
        return sum(self._run(text, params, lambda c: c.rowcount) for text in self._texts(statement, ids))

    def select(self, statement: str, params: Row = (), ids: Iterable[int] | None = None) -> list[Row]:
        texts = self._texts(statement, ids)
        return [row for text in texts for row in self._run(text, params, lambda c: c.fetchall())]

    def column(self, statement: str, params: Row = (), ids: Iterable[int] | None = None) -> list[Any]:
        return [row[0] for row in self.select(statement, params, ids)]

    def _texts(self, statement: str, ids: Iterable[int] | None) -> list[str]:
        text = _dialect(statement, self.vendor)
        if ids is None:
            return [text]
        return [text.replace("{ids}", ",".join(map("{:d}".format, batch))) for batch in batched(ids)]

    def _run(self, text: str, params: Row, read: Callable[[Any], Any]) -> Any:
        self.catch_up()
        write = _instant_writer(self.vendor)
        params = [write(value) if isinstance(value, datetime) else value for value in params]
        # The driver's own cursor: with DEBUG on, Django's would keep the text of every batch.
        with self.connection.wrap_database_errors:
            cursor = self._cursor()
            cursor.execute(text, params or None)
            return read(cursor)

    def _cursor(self) -> Any:
        self.connection.ensure_connection()
        return self.connection.create_cursor()

    def update(
        self,
        model: Model,
        names: tuple[str, ...],
        rows: list[Row],
        where: str = "",
        *params: Any,
        name: str = "",
    ) -> int:
        """Set columns row by row. The first of `names` is the key; in `where`, the table is `t`."""
        if not rows:
            return 0
        text, rows = _update(model, names, where, self.vendor), self._encoded(model, names, rows)
        if self.vendor == "postgresql":
            values = [_as_json(names, rows), _array([row[0] for row in rows]), *params]
            if name and self._hopeful:
                return self._hopeful.add(name, text, values, len(rows))
            return int(self._run(text, values, lambda c: c.rowcount))
        with self.connection.wrap_database_errors:
            cursor = self._cursor()
            cursor.executemany(text, [(*row[1:], row[0], *params) for row in rows])
            return int(cursor.rowcount)

    def insert(
        self, model: Model, names: tuple[str, ...], rows: list[Row], unique: int = 0
    ) -> list[int | None]:
        """Add the rows that do not exist. If the first `unique` columns name a row, returns the new ids."""
        if not rows:
            return []
        table, columns = model._meta.db_table, ", ".join(f'"{name}"' for name in names)
        encoded = self._encoded(model, names, rows)
        if self.vendor == "postgresql":
            source, values = _recordset(model, names)
            rows_from = f"SELECT {', '.join(values)} FROM {source}"
            text = f"INSERT INTO {table} ({columns}) {rows_from} ON CONFLICT DO NOTHING"
            if not unique:
                self.execute(text, [_as_json(names, encoded)])
                return []
            key = (
                f"UTC({n})" if isinstance(v, datetime) else n
                for n, v in zip(names[:unique], rows[0], strict=False)
            )
            ids = {
                tuple([instant(value) if isinstance(value, datetime) else value for value in row[1:]]): row[0]
                for row in self.select(f"{text} RETURNING id, {', '.join(key)}", [_as_json(names, encoded)])
            }
            return [ids.pop(tuple(row[:unique]), None) for row in rows]
        verb = self.connection.ops.insert_statement(on_conflict=OnConflict.IGNORE)
        text = _dialect(f"{verb} {table} ({columns}) VALUES ({', '.join(['%s'] * len(names))})", self.vendor)
        made: list[int | None] = []
        with self.connection.wrap_database_errors:
            cursor = self._cursor()
            if not unique:
                cursor.executemany(text, encoded)
                return []
            for row in encoded:
                cursor.execute(text, row)
                made.append(cursor.lastrowid if cursor.rowcount else None)
        return made

    def _encoded(self, model: Model, names: tuple[str, ...], rows: list[Row]) -> list[Row]:
        writers = _writers(model, names, self.vendor)
        encoded: list[Row] = []
        for row in rows:
            values = list(row)
            for index, write in writers:
                if values[index] is not None:
                    values[index] = write(values[index])
            encoded.append(values)
        return encoded


@cache
def _dialect(statement: str, vendor: str) -> str:
    # PostgreSQL would otherwise answer in the connection's zone.
    utc = r"(\1 AT TIME ZONE 'UTC')" if vendor == "postgresql" else r"\1"
    text = re.sub(r"\bUTC\(([\w.]+)\)", utc, statement).format(
        **TABLES, now=DatabaseTime.SQL[vendor], ids="{ids}"
    )
    return text.replace('"', "`") if vendor == "mysql" else text


@cache
def _update(model: Model, names: tuple[str, ...], where: str, vendor: str) -> str:
    table, key, where = model._meta.db_table, names[0], where and f" AND {where}"
    if vendor != "postgresql":
        changes = ", ".join(f'"{name}" = %s' for name in names[1:])
        return _dialect(f"UPDATE {table} AS t SET {changes} WHERE {key} = %s{where}", vendor)
    source, values = _recordset(model, names)
    changes = ", ".join(f'"{name}" = {value}' for name, value in zip(names[1:], values[1:], strict=True))
    # The array of keys spares the planner from guessing how many rows the JSON holds.
    match = f"t.{key} = v.{key} AND t.{key} = ANY(%s::bigint[])"
    return f"UPDATE {table} t SET {changes} FROM {source} WHERE {match}{where}"


def _array(ids: Iterable[int]) -> str:
    return f"{{{','.join(map(str, ids))}}}"


@cache
def _instant_writer(vendor: str) -> Callable[[datetime], str]:
    return lru_cache(maxsize=8)(datetime.isoformat if vendor == "postgresql" else _without_zone)


def _without_zone(value: datetime) -> str:
    return str(value).removesuffix("+00:00")


@cache
def _writers(model: Model, names: tuple[str, ...], vendor: str) -> list[tuple[int, Callable[[Any], Any]]]:
    """For the columns that need one: (index, how to write its value as Django would)."""
    by_type: dict[str, Callable[[Any], Any]] = {
        "DateTimeField": _instant_writer(vendor),
        "DurationField": (lambda d: f"{d // MICROSECOND} us")
        if vendor == "postgresql"
        else (lambda d: d // MICROSECOND),
    }
    types = [_field(model, name).get_internal_type() for name in names]
    return [(index, by_type[kind]) for index, kind in enumerate(types) if kind in by_type]


@cache
def _recordset(model: Model, names: tuple[str, ...]) -> tuple[str, list[str]]:
    """A PostgreSQL table made from one JSON parameter, which drivers send far faster than arrays."""
    columns, values = [], []
    for name in names:
        kind = _field(model, name).db_type(connections[alias()])
        columns.append(f'"{name}" {"text" if kind == "jsonb" else kind}')
        values.append(f'v."{name}"::jsonb' if kind == "jsonb" else f'v."{name}"')
    return f"json_to_recordset(%s::json) v({', '.join(columns)})", values


def _field(model: Model, name: str) -> Any:
    return model._meta.get_field(name)


def _as_json(names: tuple[str, ...], rows: list[Row]) -> str:
    return _encode([dict(zip(names, row, strict=False)) for row in rows])
