"""PostgreSQL, through psycopg or psycopg2, and with or without a pooler.

Drivers send many rows as one JSON text far faster than as separate parameters, so bulk writes do that.
"""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from typing import Any

from django.db import Error, connections, router

from django_sched.vendors.base import LOCK_WAIT, MICROSECOND, Insert, Update, Values, Vendor, quoted, to_json

CHANNEL = "django_sched"
IN_TRANSACTION = (1, 2, 3)  # libpq's ACTIVE, INTRANS and INERROR


class PostgreSQL(Vendor):
    NOW = "date_part('epoch', clock_timestamp())"
    IN_UTC = "({} AT TIME ZONE 'UTC')"
    FOR_SHARE = "FOR KEY SHARE"
    ROW_VERSION = "t.xmin::text || t.ctid::text"
    TIMEOUT_OPTIONS = ("connect_timeout",)

    can_notify = waits_for_ever = has_server_side_cursors = True
    _is_pooled = False
    """Whether a pooler lends this session to others between our transactions."""
    _limits: dict[str, Any]

    # Statements.

    def update(self, update: Update, rows: list[Values], params: Values) -> int:
        return int(self.run(self.update_statement(update), self.update_params(update, rows, params)).rowcount)

    @classmethod
    @cache
    def update_statement(cls, update: Update) -> str:
        """Each row looks its values up by its key. A join is planned from guesses, and is often quadratic."""
        key, *columns = update.columns
        changes = [update.also] if update.also else []
        if columns:
            _key, *values = _from_array(update.model, update.columns)
            own = f"(SELECT %s::jsonb -> t.{key}::text AS v OFFSET 0) AS own"
            changes.append(f"({quoted(*columns)}) = (SELECT {', '.join(values)} FROM {own})")
        where = f"t.{key} = ANY(%s::bigint[]) AND {update.where}"
        return cls.translate(f"UPDATE {update.model._meta.db_table} t SET {', '.join(changes)} WHERE {where}")

    def update_params(self, update: Update, rows: list[Values], params: Values) -> Values:
        also, where = self._split(update, params)
        by_key = {row[0]: row for row in self._encode_rows(update.model, update.columns, rows)}
        values = [to_json(by_key)] if len(update.columns) > 1 else []
        return [*also, *values, "{" + ",".join(map(str, by_key)) + "}", *where]

    def insert(self, insert: Insert, rows: list[Values], *, nowait: bool) -> list[int | None]:
        keys = [tuple(row[: insert.key_length]) for row in rows]
        returned = [
            f"UTC({name})" if isinstance(value, datetime) else quoted(name)
            for name, value in zip(insert.key, keys[0], strict=True)
        ]
        statement = f"""{insert.into} SELECT {", ".join(_from_array(insert.model, insert.columns))}
            FROM jsonb_array_elements(%s::jsonb) v ON CONFLICT ({quoted(*insert.key)}) DO NOTHING
            RETURNING {insert.model._meta.pk.column}, {", ".join(returned)}"""
        encoded = to_json(self._encode_rows(insert.model, insert.columns, rows))
        ids = {
            tuple([value.replace(tzinfo=UTC) if isinstance(value, datetime) else value for value in key]): pk
            for pk, *key in self.run(self.translate(statement), [encoded]).fetchall()
        }
        return [ids.pop(key, None) for key in keys]

    def insert_new(self, insert: Insert, rows: list[Values]) -> None:
        values = ", ".join(_from_array(insert.model, insert.columns))
        statement = f"{insert.into} SELECT {values} FROM jsonb_array_elements(%s::jsonb) v"
        self.run(statement, [to_json(self._encode_rows(insert.model, insert.columns, rows))])

    @staticmethod
    @lru_cache(maxsize=8)
    def _write_time(value: datetime) -> str:
        return value.isoformat()

    @staticmethod
    def _write_duration(value: timedelta) -> str:
        return f"{value // MICROSECOND} us"

    # Transactions.

    def begin_writing(self, *, outermost: bool) -> None:
        """Under REPEATABLE READ, it would refuse to lock a row that has changed since the first read."""
        if outermost and self.connection.isolation_level.name != "READ_COMMITTED":
            self._query("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")

    @contextmanager
    def brief_lock_waits(self) -> Iterator[None]:
        [before] = self._query("SHOW lock_timeout")
        self._query("SET LOCAL lock_timeout = '50ms'")
        yield  # after an error, the rollback restores the setting
        self._query("SELECT set_config('lock_timeout', %s, true)", before)

    def check_constraints(self) -> None:
        self.connection.check_constraints()

    def notify(self, payload: str = "") -> None:
        self._query("SELECT pg_notify(%s, %s)", CHANNEL, payload)

    # Values.

    def changed_numbers(self, numbers: list[float]) -> list[float]:
        """It drops the exponent, which makes an integer."""
        return [number for number in numbers if isinstance(number, float) and abs(number) >= 1e16]

    def can_encode(self, text: str, *, in_json: bool) -> bool:
        self.connection.ensure_connection()
        if self.connection.connection.info.parameter_status("server_encoding") == "UTF8":
            return True
        return bool(self._try("%s::jsonb", json.dumps(text)) if in_json else self._try("%s::text", text))

    # The database as a whole.

    def identity(self) -> list[Any]:
        name, may_ask = self._query(
            "SELECT current_database(), has_function_privilege('pg_control_system()', 'EXECUTE')"
        )
        server = self._query("SELECT system_identifier FROM pg_control_system()") if may_ask else []
        return [*super().identity(), name, *server]

    # A job's connection.

    def in_transaction(self) -> bool:
        return self.connection.connection.info.transaction_status in IN_TRANSACTION

    def may_have_written(self) -> bool:
        with suppress(Error):  # a transaction gets an id only when it writes
            return bool(self.run("SELECT pg_current_xact_id_if_assigned() IS NOT NULL").fetchone()[0])
        return True

    # The loop's connection.

    def start_session(self, idle_seconds: float) -> None:
        [pid] = self.run("SELECT pg_backend_pid()").fetchone()  # a pooler gives the driver a made-up one
        self._is_pooled = pid != self.connection.connection.info.backend_pid
        self.has_single_trip = not (self._is_pooled or self.connection.features.uses_server_side_binding)
        idle_ms = int(idle_seconds * 1000)
        self._limits = {
            "lock_timeout": int(LOCK_WAIT * 1000),
            "idle_in_transaction_session_timeout": idle_ms,
            "tcp_user_timeout": idle_ms,  # covers a dead client, which the idle timeout does not
            "jit": "off",
            "plan_cache_mode": "force_generic_plan" if self.has_single_trip else "auto",
            "default_transaction_isolation": "read committed",
        }
        if not self._is_pooled:
            self._set_limits(local=False)

    def listen(self, notifications: deque[Any]) -> int | None:
        if self._is_pooled:
            return None
        self.run(f"LISTEN {CHANNEL}")
        driver = self.connection.connection
        if hasattr(driver, "pgconn"):
            # Not a handler of the connection's: beside calling those, 3.2.4 to 3.2.9 keep every notification.
            driver.pgconn.notify_handler = notifications.append
        else:  # psycopg2
            driver.notifies = notifications
        return int(driver.fileno())

    def payload(self, notification: Any) -> str:
        return str(notification.extra.decode() if hasattr(notification, "extra") else notification.payload)

    @contextmanager
    def session_transaction(self, begin: AbstractContextManager[None]) -> Iterator[None]:
        with begin:
            if self._is_pooled:
                self._set_limits(local=True)
            yield

    def fail_sooner(self) -> None:
        self.run("SET LOCAL lock_timeout = 5")
        self.run("SET CONSTRAINTS ALL IMMEDIATE")

    def end_session(self) -> None:
        if self.connection.connection:
            self.connection.connection.close()  # or Django's pool would lend it out with our settings

    def _set_limits(self, *, local: bool) -> None:
        self.run("SELECT " + ", ".join(f"set_config('{k}', '{v}', {local})" for k, v in self._limits.items()))


@cache
def _from_array(model: Any, names: tuple[str, ...]) -> list[str]:
    """The expressions that read these columns from a JSON array `v`."""
    connection = connections[router.db_for_write(model)]
    kinds = [model._meta.get_field(name).db_type(connection) for name in names]
    # A cast to varchar would cut a long value short, where an assignment refuses it.
    return [f"(v ->> {n})::{'text' if kind.startswith('varchar') else kind}" for n, kind in enumerate(kinds)]
