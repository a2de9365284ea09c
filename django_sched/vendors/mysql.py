"""MySQL and MariaDB."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from weakref import WeakSet

from django.db import IntegrityError

from django_sched import limits
from django_sched.vendors.base import Insert, Model, Values, Vendor

CANT_CHANGE_TRANSACTION = 1568
_READ = re.compile(
    r"[\s(]*(SELECT|WITH(?!.*\b(UPDATE|DELETE)\b)|SHOW|SET|EXPLAIN|SAVEPOINT|RELEASE)\b", re.I | re.S
)

_written = WeakSet[Any]()
"""The connections without `AUTOCOMMIT` whose latest transaction has written."""


class MySQL(Vendor):
    NOW = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)"
    QUOTE = "`"
    FOR_SHARE = "LOCK IN SHARE MODE"
    ON_CONFLICT_UPDATE = "ON DUPLICATE KEY UPDATE"
    EXACT_COLLATION = "utf8mb4_bin"  # the default ignores case, accents and trailing spaces
    JSON_DEPTH = limits.MYSQL_JSON_DEPTH
    TIMEOUT_OPTIONS = ("connect_timeout", "read_timeout", "write_timeout")

    waits_long_for_locks = has_quick_distinct = True
    seeks_by_rows = False

    # Statements.

    def insert(self, insert: Insert, rows: list[Values], *, nowait: bool) -> list[int | None]:
        """It cannot be told to ignore one key alone, so look for the row after a refusal."""
        same_key = " AND ".join(f"`{name}` = %s" for name in insert.key)
        find = f"SELECT 1 FROM {insert.model._meta.db_table} WHERE {same_key}"
        text = self.translate(insert.one_row)
        ids: list[int | None] = []
        for row in self._encode_rows(insert.model, insert.columns, rows):
            key = row[: insert.key_length]
            if nowait:  # it takes a query for each row, and a lock here is rare
                self.run(f"{find} FOR UPDATE NOWAIT", key)
            try:
                ids.append(self.run(text, row).lastrowid)
            except IntegrityError:
                if not self.run(f"{find} {self.FOR_SHARE}", key).fetchone():
                    raise
                ids.append(None)
        return ids

    def delete(self, model: Model, ids: Collection[int]) -> None:
        for pk in ids:  # given a list, it may scan the table, and wait at a row that is not committed
            super().delete(model, [pk])

    # Transactions.

    @property
    def reads_snapshot(self) -> bool:
        return bool(self.connection.isolation_level != "read committed")

    def begin_writing(self, *, outermost: bool) -> None:
        """Under REPEATABLE READ, MariaDB 11.8 refuses to lock a row that has changed since the first read."""
        if outermost and self.reads_snapshot:
            self._query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    @contextmanager
    def brief_lock_waits(self) -> Iterator[None]:
        before, setting = (
            self._query("SELECT @@innodb_lock_wait_timeout"),
            "SET innodb_lock_wait_timeout = %s",
        )
        self._query(setting, 0 if self.connection.mysql_is_mariadb else 1)  # the least that each allows
        try:
            yield
        finally:  # on the driver's cursor, because Django's refuses queries in a failed transaction
            with (
                suppress(self.connection.Database.Error),
                closing(self.connection.connection.cursor()) as raw,
            ):
                raw.execute(setting, before)

    # Values.

    def changed_numbers(self, numbers: list[float]) -> list[float]:
        doubtful = [number for number in numbers if isinstance(number, float) or abs(number) >= 2**63]
        if not doubtful or self.connection.mysql_is_mariadb:  # which stores JSON as text
            return []
        stored = json.loads(self._try("CAST(%s AS JSON)", json.dumps(doubtful)) or "[]")
        return [number for at, number in enumerate(doubtful) if repr(stored[at : at + 1]) != repr([number])]

    def can_encode(self, text: str, *, in_json: bool) -> bool:
        if in_json:
            return True
        [charset] = self._query("SELECT CHARSET(MIN(description)) FROM django_sched_task WHERE FALSE")
        return bool(self._try(f"CONVERT(%s USING {charset})", text) == text)

    # The database as a whole.

    def identity(self) -> list[Any]:
        server = "@@hostname" if self.connection.mysql_is_mariadb else "@@server_uuid"
        return super().identity() + self._query(f"SELECT DATABASE(), {server}")

    # A job's connection.

    def in_transaction(self) -> bool:
        """Asks the server, because the drivers do not say. MySQL only shows it by refusing this statement."""
        try:
            with self.connection.connection.cursor() as cursor:
                if self.connection.mysql_is_mariadb:
                    cursor.execute("SELECT @@in_transaction")
                    return bool(cursor.fetchone()[0])
                cursor.execute("SET @@transaction_read_only = @@transaction_read_only")
                return False
        except self.connection.Database.Error as error:
            return CANT_CHANGE_TRANSACTION in error.args

    def may_have_written(self) -> bool:
        """It does not say. With `AUTOCOMMIT`, the job has asked for the transaction, so that counts."""
        asked = self.connection.in_atomic_block or self.connection.settings_dict["AUTOCOMMIT"]
        return bool(asked) or self.connection in _written

    def watch_writes(self) -> None:
        _written.discard(self.connection)
        wrappers = self.connection.execute_wrappers
        if not self.connection.settings_dict["AUTOCOMMIT"] and _note_writes not in wrappers:
            wrappers.insert(0, _note_writes)  # `execute_wrapper()` removes the last one

    # The loop's connection.

    def start_session(self, idle_seconds: float) -> None:
        idle = "idle_transaction_timeout" if self.connection.mysql_is_mariadb else "wait_timeout"
        self.run(f"SET SESSION innodb_lock_wait_timeout = 1, {idle} = {max(1, int(idle_seconds))}")
        self.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")


def _note_writes(execute: Any, sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    connection = context["connection"]
    if not _READ.match(sql):
        _written.add(connection)
    elif connection in _written and not MySQL(connection).in_transaction():  # the write has been committed
        _written.discard(connection)
    return execute(sql, params, many, context)
