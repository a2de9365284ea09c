"""Runs statements that are written in the `dialect`, and writes many rows in each database's fastest way."""

import time
from collections import namedtuple
from collections.abc import Collection, Iterable
from contextlib import closing
from datetime import datetime
from typing import Any

from django.db import IntegrityError, OperationalError, connections
from django.utils.translation import gettext as _

from django_sched.db import dialect
from django_sched.db.dialect import Model, Update, Values, instant
from django_sched.models.database import alias, batched

LOCK_POLL = 0.005

_row_classes: dict[str, Any] = {}
"""The named tuple for each statement's rows."""


class Sql:
    def __init__(self) -> None:
        self.connection: Any = connections[alias()]
        self.vendor: str = self.connection.vendor
        self.lock_wait: float | None = None
        """How many seconds a write waits for locked rows, where the database cannot wait so briefly."""

    @property
    def can_skip_locked(self) -> bool:
        return bool(self.connection.features.has_select_for_update_skip_locked)

    def execute(self, statement: str, params: Values = (), ids: Iterable[int] | None = None) -> int:
        """Returns the number of rows matched."""
        return sum(self.run(text, params).rowcount for text in self._texts(statement, ids))

    def select(self, statement: str, params: Values = (), ids: Iterable[int] | None = None) -> list[Any]:
        """Returns named tuples."""
        rows: list[Any] = []
        for text in self._texts(statement, ids):
            # Closed, because on SQLite a cursor that fails half way would keep its lock.
            with self.connection.wrap_database_errors, closing(self.run(text, params)) as cursor:
                if found := cursor.fetchall():
                    if statement not in _row_classes:
                        names = [column[0] for column in cursor.description]
                        _row_classes[statement] = namedtuple("Row", names, rename=True)
                    rows += map(_row_classes[statement]._make, found)
        return rows

    def column(self, statement: str, params: Values = (), ids: Iterable[int] | None = None) -> list[Any]:
        return [value for (value,) in self.select(statement, params, ids)]

    def update(self, update: Update, rows: list[Values], *params: Any) -> int:
        """Returns the number of rows matched. `params` are those of `update.also` and `update.where`."""
        if not rows:
            return 0
        self._wait_for_locks(update.model, [row[0] for row in rows])
        text = dialect.update_statement(update, self.vendor)
        executions = dialect.update_params(update, rows, params, self.vendor)
        with self.connection.wrap_database_errors:
            cursor = self._cursor()
            if len(executions) == 1:
                cursor.execute(text, executions[0])
            else:
                cursor.executemany(text, executions)
            return int(cursor.rowcount)

    def insert(self, model: Model, names: tuple[str, ...], rows: list[Values], key: int) -> list[int | None]:
        """Add rows whose first `key` columns are unique. Returns each one's id, or None if it existed.

        Any other refusal raises, so that it is never taken for a duplicate.
        """
        if not rows:
            return []
        quoted = list(map(dialect.quoted, names))
        insert = f"INSERT INTO {model._meta.db_table} ({', '.join(quoted)})"
        unless_stored = f"ON CONFLICT ({', '.join(quoted[:key])}) DO NOTHING"
        encoded = dialect.encode_rows(model, names, rows, self.vendor)
        if self.vendor == "postgresql":
            values = dialect.array_columns(model, names)
            returned = [
                f"UTC({name}) AS {name}" if isinstance(value, datetime) else f'"{name}"'
                for name, value in zip(names[:key], rows[0], strict=False)
            ]
            added = self.select(
                f"{insert} SELECT {', '.join(values)} FROM jsonb_array_elements(%s::jsonb) v {unless_stored}"
                f" RETURNING {model._meta.pk.column} AS pk, {', '.join(returned)}",
                [dialect.to_json(encoded)],
            )
            ids = {
                tuple([instant(v) if isinstance(v, datetime) else v for v in row[1:]]): row.pk
                for row in added
            }
            return [ids.pop(tuple(row[:key]), None) for row in rows]
        insert += f" VALUES ({', '.join(['%s'] * len(names))}) {unless_stored * (self.vendor == 'sqlite')}"
        text, cursor = dialect.translate(insert, self.vendor), self._cursor()
        same = " AND ".join(f"{name} = %s" for name in quoted[:key])
        find = f"SELECT 1 AS found FROM {model._meta.db_table} WHERE {same}"
        new_ids: list[int | None] = []
        for row in encoded:
            if self.lock_wait == 0:  # it takes a query for each row, and a lock here is rare
                self.select(f"{find} FOR UPDATE NOWAIT", row[:key])
            try:
                with self.connection.wrap_database_errors:
                    cursor.execute(text, row)
                new_ids.append(cursor.lastrowid if cursor.rowcount else None)
            except IntegrityError:  # MySQL cannot be told to ignore one key alone
                if not self.select(find, row[:key]):
                    raise
                new_ids.append(None)
        return new_ids

    def delete(self, model: Model, ids: Collection[int]) -> None:
        """Delete rows by primary key, without waiting for any other row."""
        delete = f"DELETE FROM {model._meta.db_table} WHERE {model._meta.pk.column}"
        if self.vendor != "mysql":
            self.execute(f"{delete} IN ({{ids}})", ids=ids)
            return
        self._wait_for_locks(model, ids)
        for pk in ids:  # given a list, it may scan the table, and wait at a row that is not committed
            self.execute(f"{delete} = %s", [pk])

    def locked(self, model: Model, ids: Collection[int]) -> set[int]:
        """Lock these rows without waiting. Returns those that another transaction has locked."""
        if not ids or not self.can_skip_locked:
            return set()
        key = model._meta.pk.column
        select = f"SELECT {key} FROM {model._meta.db_table} WHERE {key} IN ({{ids}})"
        others = set(ids) - set(self.column(f"{select} FOR UPDATE SKIP LOCKED", ids=ids))
        return set(self.column(select, ids=others))

    def run(self, text: str, params: Values = ()) -> Any:
        """Execute SQL as it stands. Returns the driver's cursor."""
        with self.connection.wrap_database_errors:
            cursor = self._cursor()
            cursor.execute(text, dialect.encode(params, self.vendor) or None)
            return cursor

    def _wait_for_locks(self, model: Model, ids: Collection[int]) -> None:
        if self.lock_wait is not None:
            deadline = time.monotonic() + self.lock_wait
            while ids := self.locked(model, ids):
                if time.monotonic() >= deadline:
                    raise OperationalError(_("Another transaction has locked one of its rows."))
                time.sleep(LOCK_POLL)

    def _texts(self, statement: str, ids: Iterable[int] | None) -> list[str]:
        text = dialect.translate(statement, self.vendor)
        if ids is None:
            return [text]
        return [text.replace("{ids}", ",".join(map("{:d}".format, batch))) for batch in batched(ids)]

    def _cursor(self) -> Any:
        """The driver's own cursor. With DEBUG on, Django's would keep the text of every batch."""
        self.connection.ensure_connection()
        return self.connection.create_cursor()
