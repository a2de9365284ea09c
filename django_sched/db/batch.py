"""Writes that must each match a known number of rows."""

import re
from itertools import count
from typing import Any

from django.db import DataError

from django_sched.db import dialect
from django_sched.db.dialect import Update, Values
from django_sched.db.sql import Sql


class Stale(Exception):
    """A write matched fewer rows than expected: they are not what the engine remembered."""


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


class PipelinedBatch(WriteBatch):
    """Keeps the writes until `send`, which commits them all in one round trip to PostgreSQL, or none.

    Its statements are prepared, so it needs a session that no pooler shares.
    """

    # A prepared plan is kept. One that was made while a table was small must not read all of it later.
    INDEXED_PLANS = "SET LOCAL enable_seqscan = off"

    def __init__(self, sql: Sql, prepared: set[str]) -> None:
        super().__init__(sql)
        self._prepared = prepared
        self._calls = [self.INDEXED_PLANS]
        self._params: list[Any] = []

    def update_one(self, name: str, statement: str, params: Values) -> None:
        self._add(name, dialect.translate(statement, "postgresql"), params, 1)

    def update(self, update: Update, rows: list[Values], *params: Any) -> None:
        if rows:
            [values] = dialect.update_params(update, rows, params, "postgresql")
            self._add(update.name, dialect.update_statement(update, "postgresql"), values, len(rows))

    def send(self) -> None:
        try:
            self.sql.run(";".join(self._calls), self._params)
        except DataError as error:
            raise Stale from error

    def _add(self, name: str, update: str, params: Values, rows: int) -> None:
        if name not in self._prepared:
            numbers = count(1)
            update = re.sub("%s", lambda _: f"${next(numbers)}", update)
            # A wrong count divides by zero, which is how plain SQL aborts its transaction.
            check = f"SELECT 1 / (COUNT(*) = ${len(params) + 1})::int AS rows_as_expected FROM matched"
            self.sql.run(f"PREPARE sched_{name} AS WITH matched AS ({update} RETURNING 1) {check}")
            self._prepared.add(name)
        self._calls.append(f"EXECUTE sched_{name}({'%s, ' * len(params)}%s)")
        self._params += (*params, rows)
