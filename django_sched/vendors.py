"""All that differs between the databases, in one class for each."""

import json
import math
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from django.apps import apps
from django.db import DatabaseError, Error, IntegrityError, connections, models, router, transaction

from django_sched import conf, limits

Values = Sequence[Any]
Model = type[models.Model]
MICROSECOND = timedelta(microseconds=1)
LOCK_WAIT = 0.2
"""Seconds for which the loop waits for a row that the site has locked."""

to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Update(NamedTuple):
    """An update that gives each of many rows its own values. In `also` and `where`, the table is `t`."""

    name: str
    model: Model
    columns: tuple[str, ...]
    """The key, and then the columns to set."""
    also: str = ""
    """Assignments that are the same for all the rows."""
    where: str = "TRUE"


class Insert(NamedTuple):
    """An insert that leaves out a row if one with its key exists. Any other refusal raises."""

    model: Model
    columns: tuple[str, ...]
    key_length: int
    """How many of the first columns are the unique key."""

    @property
    def key(self) -> tuple[str, ...]:
        return self.columns[: self.key_length]

    @property
    def into(self) -> str:
        return f"INSERT INTO {self.model._meta.db_table} ({quoted(*self.columns)})"

    @property
    def one_row(self) -> str:
        return f"{self.into} VALUES ({', '.join(['%s'] * len(self.columns))})"


class Vendor:
    """What is asked of a database, with the answers that most of them share."""

    NOW: ClassVar[str]
    """Seconds since 1970 on the database's clock."""
    IN_UTC = "{}"
    """Reads a time in UTC, whatever the connection's zone."""
    QUOTE = '"'
    FOR_UPDATE = "FOR UPDATE"
    FOR_SHARE = ""
    ON_CONFLICT_UPDATE = "ON CONFLICT ({key}) DO UPDATE SET"
    ROW_VERSION = "NULL"
    """A value that changes with every write to a row of the table `t`."""
    EXACT_COLLATION: str | None = None
    JSON_DEPTH = limits.JSON_DEPTH
    TIMEOUT_OPTIONS: tuple[str, ...] = ()
    """The driver's options that limit a wait for the server."""

    waits_for_ever = False
    """Whether the driver, in spite of those options, waits for ever for an answer."""
    waits_long_for_locks = False
    """Whether the server cannot be told to wait as briefly as `LOCK_WAIT`."""
    has_quick_distinct = False
    """Whether DISTINCT jumps from one value to the next in an index, without reading each row."""
    has_server_side_cursors = False
    can_notify = False
    seeks_by_rows = True
    """Whether `(a, b) > (x, y)` starts at that place in an index."""
    has_single_trip = False
    """Whether this session can send a `SingleTripBatch`."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    # Statements, as `db/sql.py` describes them.

    @classmethod
    @cache
    def translate(cls, statement: str) -> str:
        def fill(name: str) -> str:
            words = {"now": cls.NOW, "for_update": cls.FOR_UPDATE, "ids": "{ids}"}
            return words[name] if name in words else apps.get_model("django_sched", name)._meta.db_table

        text = re.sub(r"\bUTC\(([\w.]+)\)", cls.IN_UTC.format(r"\1"), statement)
        return re.sub(r"\{(\w+)\}", lambda found: fill(found[1]), text).replace('"', cls.QUOTE)

    def run(self, text: str, params: Values = ()) -> Any:
        """Execute SQL as it stands. Returns the driver's cursor."""
        with self.connection.wrap_database_errors:
            cursor = self._cursor()
            cursor.execute(text, self._encode(params) or None)
            return cursor

    def run_often(self, name: str, text: str, params: Values) -> Any:
        """`run`, for a statement that a site may repeat many times on one connection."""
        return self.run(text, params)

    def update(self, update: Update, rows: list[Values], params: Values) -> int:
        """Returns the number of rows matched. `params` are those of `update.also` and `update.where`."""
        also, where = self._split(update, params)
        encoded = self._encode_rows(update.model, update.columns, rows)
        with self.connection.wrap_database_errors:
            cursor = self._cursor()
            cursor.executemany(
                self.update_statement(update), [(*also, *values, key, *where) for key, *values in encoded]
            )
            return int(cursor.rowcount)

    @classmethod
    @cache
    def update_statement(cls, update: Update) -> str:
        key, *columns = update.columns
        changes = ", ".join(filter(None, [update.also, *(f'"{name}" = %s' for name in columns)]))
        table = update.model._meta.db_table
        return cls.translate(f"UPDATE {table} AS t SET {changes} WHERE {key} = %s AND {update.where}")

    def insert(self, insert: Insert, rows: list[Values], *, nowait: bool) -> list[int | None]:
        """Returns each row's id, or None if it existed. `nowait`: do not wait for one that is locked."""
        text = self.translate(f"{insert.one_row} ON CONFLICT ({quoted(*insert.key)}) DO NOTHING")
        ids: list[int | None] = []
        with self.connection.wrap_database_errors:
            cursor = self._cursor()
            for row in self._encode_rows(insert.model, insert.columns, rows):
                cursor.execute(text, row)
                ids.append(cursor.lastrowid if cursor.rowcount else None)
        return ids

    def insert_new(self, insert: Insert, rows: list[Values]) -> None:
        """Add rows whose keys are known to be free, in as few statements as the driver can."""
        encoded = self._encode_rows(insert.model, insert.columns, rows)
        with self.connection.wrap_database_errors:
            self._cursor().executemany(self.translate(insert.one_row), encoded)

    def delete(self, model: Model, ids: Collection[int]) -> None:
        """Delete rows by primary key, without waiting for any other row."""
        listed = ",".join(map("{:d}".format, ids))
        self.run(f"DELETE FROM {model._meta.db_table} WHERE {model._meta.pk.column} IN ({listed})")

    # Transactions.

    @property
    def reads_snapshot(self) -> bool:
        """Whether a plain read misses what others commit meanwhile, where a locking read would see it."""
        return False

    def begin_writing(self, *, outermost: bool) -> None:
        """Called at the start of `writing`."""

    def brief_lock_waits(self) -> AbstractContextManager[None]:
        """Inside a transaction, raise `OperationalError` rather than wait over a second for a lock."""
        return nullcontext()

    def without_jit(self) -> AbstractContextManager[None]:
        """For a query of many quick look-ups, which PostgreSQL would take for a slow one, and compile."""
        return nullcontext()

    def check_constraints(self) -> None:
        """Check now what the commit would check, and might have to wait for."""

    def notify(self, payload: str = "") -> None:
        """Wake the loop when this transaction commits, if the database `can_notify`."""

    # Values.

    def changed_numbers(self, numbers: list[float]) -> list[float]:
        """Those that a JSON column would store as something else."""
        return []

    def can_encode(self, text: str, *, in_json: bool) -> bool:
        return True

    # The database as a whole.

    def identity(self) -> list[Any]:
        """What tells this database from a copy. Reading it needs no privilege.

        The address alone would not do, because two sites may both call their server "db". Nor would the
        server's own id, which a clone of its disk shares.
        """
        return [self.connection.settings_dict["HOST"], str(self.connection.settings_dict["PORT"])]

    def missing_options(self) -> list[str]:
        """The lines that `OPTIONS` needs, so that the scheduler's writes do not fail the site's."""
        return []

    # A job's connection.

    def in_transaction(self) -> bool:
        """Whether the open connection has one, even if Django does not know of it."""
        return bool(self.connection.in_atomic_block)

    def may_have_written(self) -> bool:
        """Whether that transaction may have. Without autocommit, a read opens one too."""
        return True

    def watch_writes(self) -> None:
        """Prepare a new connection for `may_have_written`."""

    # The loop's connection.

    def start_session(self, idle_seconds: float) -> None:
        """Limit waits for locks, and how long a transaction may idle."""

    def listen(self, notifications: deque[Any]) -> int | None:
        """Have `notify` add to these. Returns the socket to wait on, or None if the loop must poll."""
        return None

    def payload(self, notification: Any) -> str:
        return ""

    @contextmanager
    def session_transaction(self, begin: AbstractContextManager[None]) -> Iterator[None]:
        with begin:
            yield

    def fail_sooner(self) -> None:
        """For the rest of this transaction, report a locked row or a broken constraint at once."""

    def end_session(self) -> None:
        """Called before Django closes the connection."""

    # For the subclasses.

    def _query(self, text: str, *params: Any) -> list[Any]:
        """The values of the first row, if there is one. Unlike `run`, this uses Django's cursor."""
        with self.connection.cursor() as cursor:
            cursor.execute(text, params or None)
            return list(cursor.fetchone() or ()) if cursor.description else []

    def _try(self, selection: str, param: str) -> Any:
        """The selected value, or None if the parameter is refused."""
        try:
            with transaction.atomic(self.connection.alias):
                return self._query(f"SELECT {selection}", param)[0]
        except (DatabaseError, UnicodeError):
            if not self.connection.is_usable():
                raise
            return None

    def _cursor(self) -> Any:
        """The driver's own cursor. With DEBUG on, Django's would keep the text of every batch."""
        self.connection.ensure_connection()
        return self.connection.create_cursor()

    @staticmethod
    @lru_cache(maxsize=8)  # the rows of a burst share their times
    def _write_time(value: datetime) -> str:
        return str(value).removesuffix("+00:00")

    @staticmethod
    def _write_duration(value: timedelta) -> int | str:
        return value // MICROSECOND

    def _encode(self, params: Values) -> Values:
        return [self._write_time(value) if isinstance(value, datetime) else value for value in params]

    def _split(self, update: Update, params: Values) -> tuple[Values, Values]:
        """The parameters of `update.also`, and those of `update.where`."""
        encoded, count = self._encode(params), update.also.count("%s")
        return encoded[:count], encoded[count:]

    def _encode_rows(self, model: Model, names: tuple[str, ...], rows: list[Values]) -> list[Values]:
        """Turn the times and durations in these rows into what Django would store."""
        if not (writers := self._writers(model, names)):
            return rows
        encoded = list[Values]()
        for row in rows:
            values = list(row)
            for index, write in writers:
                if values[index] is not None:
                    values[index] = write(values[index])
            encoded.append(values)
        return encoded

    @classmethod
    @cache
    def _writers(cls, model: Any, names: tuple[str, ...]) -> list[tuple[int, Callable[[Any], Any]]]:
        """(index, function) for each column whose values need converting."""
        by_type: dict[str, Any] = {"DateTimeField": cls._write_time, "DurationField": cls._write_duration}
        types = [model._meta.get_field(name).get_internal_type() for name in names]
        return [(index, by_type[kind]) for index, kind in enumerate(types) if kind in by_type]


def quoted(*names: str) -> str:
    return ", ".join(f'"{name}"' for name in names)


CHANNEL = "django_sched"
IN_TRANSACTION = (1, 2, 3)  # libpq's ACTIVE, INTRANS and INERROR
PREPARE_AFTER = 5
NO_SUCH_STATEMENT, DUPLICATE_STATEMENT = "26000", "42P05"

_uses = WeakKeyDictionary[Any, Counter[str]]()
"""How often each of the driver's connections has run each statement."""
_cannot_prepare = WeakSet[Any]()


class PostgreSQL(Vendor):
    """Through psycopg or psycopg2, and with or without a pooler.

    Drivers send many rows as one JSON text far faster than as separate parameters, so bulk writes do that.
    """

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

    def run_often(self, name: str, text: str, params: Values) -> Any:
        """Planning takes longer than running, so a session that repeats it has it prepared.

        Not inside a transaction, which would be lost if the site had discarded the statement.
        """
        self.connection.ensure_connection()
        driver = self.connection.connection
        if not self.connection.autocommit:
            return self.run(text, params)
        uses = _uses.setdefault(driver, Counter())
        uses[name] += 1
        if uses[name] == PREPARE_AFTER and not self._can_prepare(self._ask_if_pooled()):
            _cannot_prepare.add(driver)
        if uses[name] < PREPARE_AFTER or driver in _cannot_prepare:
            return self.run(text, params)
        try:
            if uses[name] == PREPARE_AFTER:
                self.prepare(name, text)
            return self.run(f"EXECUTE sched_{name}({', '.join(['%s'] * len(params))})", params)
        except DatabaseError as error:
            if _sqlstate(error) not in (NO_SUCH_STATEMENT, DUPLICATE_STATEMENT):
                raise
        _cannot_prepare.add(driver)
        return self.run(text, params)

    def prepare(self, name: str, text: str) -> None:
        numbers = count(1)
        self.run(f"PREPARE sched_{name} AS " + re.sub("%s", lambda _: f"${next(numbers)}", text))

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

    @contextmanager
    def without_jit(self) -> Iterator[None]:
        with transaction.atomic(self.connection.alias):
            self._query("SET LOCAL jit = off")
            yield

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
        self._is_pooled = self._ask_if_pooled()
        self.has_single_trip = self._can_prepare(self._is_pooled)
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

    def _can_prepare(self, is_pooled: bool) -> bool:
        return not (is_pooled or self.connection.features.uses_server_side_binding)

    def _ask_if_pooled(self) -> bool:
        [pid] = self.run("SELECT pg_backend_pid()").fetchone()  # a pooler gives the driver a made-up one
        return bool(pid != self.connection.connection.info.backend_pid)

    def _set_limits(self, *, local: bool) -> None:
        self.run("SELECT " + ", ".join(f"set_config('{k}', '{v}', {local})" for k, v in self._limits.items()))


def _sqlstate(error: Exception) -> str | None:
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


@cache
def _from_array(model: Any, names: tuple[str, ...]) -> list[str]:
    """The expressions that read these columns from a JSON array `v`."""
    connection = connections[router.db_for_write(model)]
    kinds = [model._meta.get_field(name).db_type(connection) for name in names]
    # A cast to varchar would cut a long value short, where an assignment refuses it.
    return [f"(v ->> {n})::{'text' if kind.startswith('varchar') else kind}" for n, kind in enumerate(kinds)]


ROWS_PER_UPDATE, CHARACTERS_PER_UPDATE = 50, 50_000
CANT_CHANGE_TRANSACTION = 1568
_NOT_WRITES = ("SELECT", "(SELECT", "SET", "SAVEPOINT", "RELEASE")

_written = WeakSet[Any]()
"""The connections whose latest transaction has written. It matters only without `AUTOCOMMIT`."""


class MySQL(Vendor):
    """MySQL and MariaDB."""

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

    def update(self, update: Update, rows: list[Values], params: Values) -> int:
        """The driver would send a statement for each row, so small rows share one."""
        also, where = self._split(update, params)
        key, *columns = update.columns
        # Without the hint it may scan the table, and wait at a row that is not committed.
        table, matched = f"{update.model._meta.db_table} t FORCE INDEX (PRIMARY)", 0
        encoded = self._encode_rows(update.model, update.columns, rows)
        longest = max(sum(len(value) for value in row if isinstance(value, str)) for row in encoded)
        size = max(min(ROWS_PER_UPDATE, CHARACTERS_PER_UPDATE // (longest + 1)), 1)
        for batch in (encoded[at : at + size] for at in range(0, len(encoded), size)):
            ids = ",".join(f"{row[0]:d}" for row in batch)
            choice = f"ELT(FIELD(t.{key}, {ids}){', %s' * len(batch)})"
            changes = [self.translate(update.also), *(f"`{name}` = {choice}" for name in columns)]
            _ids, *by_column = zip(*batch, strict=True)
            text = f"UPDATE {table} SET {', '.join(filter(None, changes))} WHERE t.{key} IN ({ids})"
            values = [*also, *chain.from_iterable(by_column), *where]
            matched += self.run(f"{text} AND {self.translate(update.where)}", values).rowcount
        return matched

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
        _written.add(self.connection)  # `_note_writes` does not see the driver's cursor
        return ids

    def insert_new(self, insert: Insert, rows: list[Values]) -> None:
        super().insert_new(insert, rows)
        _written.add(self.connection)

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
        """It does not say. A transaction counts if the job asked for it, or ran raw SQL or an ORM write."""
        connection = self.connection
        asked = connection.in_atomic_block or connection.settings_dict["AUTOCOMMIT"]
        return bool(asked or connection.ran_raw_sql) or connection in _written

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
    if not sql.startswith(_NOT_WRITES):
        _written.add(connection)
    elif connection in _written and not MySQL(connection).in_transaction():  # the write has been committed
        _written.discard(connection)
    return execute(sql, params, many, context)


GAP = 0.11
"""Seconds for which the loop now and then leaves the lock to others."""
MOST_GAPS = 3
LONGEST_HOLD = 2.0
"""Seconds of transactions between gaps, so that two gaps fall within the 5 s that Django waits by default."""

_SETS_WAL = re.compile(r"journal_mode\s*[=(]\s*['\"]?wal\b", re.IGNORECASE)


class SQLite(Vendor):
    """Its one write lock has no queue: others only try again, up to 100 ms apart."""

    NOW = "((julianday('now') - 2440587.5) * 86400)"
    FOR_UPDATE = ""

    _longest_hold = math.inf
    _held = _released_at = 0.0

    def begin_writing(self, *, outermost: bool) -> None:
        """Take the write lock. After a read, SQLite would refuse it at once if another process has it."""
        self._query("UPDATE django_sched_lease SET holder = holder WHERE 0")

    def identity(self) -> list[Any]:
        """Not the host's name, which changes with each new container."""
        [file] = self._query("SELECT file FROM pragma_database_list WHERE name = 'main'")
        return [str(Path(file).resolve()), Path(file).stat().st_ino] if file else []

    def missing_options(self) -> list[str]:
        if self.connection.is_in_memory_db():
            return []
        return missing_sqlite_options(self.connection.settings_dict["OPTIONS"])

    def in_transaction(self) -> bool:
        return bool(self.connection.connection.in_transaction)

    def start_session(self, idle_seconds: float) -> None:
        # The heartbeats of other schedulers wait for the lock too.
        self._longest_hold = min(LONGEST_HOLD, conf.get().lease.total_seconds() / 2)

    @contextmanager
    def session_transaction(self, begin: AbstractContextManager[None]) -> Iterator[None]:
        """First leaves a gap if the lock has been held for too long."""
        if time.monotonic() - self._released_at >= GAP:
            self._held = 0.0
        elif self._held >= self._longest_hold:
            self._held = 0.0
            self._leave_gap()
        taken_at = time.monotonic()
        with begin:
            yield
        self._released_at = time.monotonic()
        self._held += self._released_at - taken_at

    def _leave_gap(self) -> None:
        """Sleep, and again if someone wrote meanwhile, because a third process may have tried just then."""
        for _ in range(MOST_GAPS):
            version = self._query("PRAGMA data_version")
            time.sleep(GAP)
            if self._query("PRAGMA data_version") == version:
                return


def missing_sqlite_options(options: dict[str, Any]) -> list[str]:
    lines = []
    if str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        lines.append('"transaction_mode": "IMMEDIATE",')
    if not _SETS_WAL.search(commands := options.get("init_command") or ""):
        lines.append('"init_command": ' + json.dumps(f"PRAGMA journal_mode=WAL;{commands}") + ",")
    return lines


_CLASSES: dict[str, type[Vendor]] = {"mysql": MySQL, "postgresql": PostgreSQL, "sqlite": SQLite}


def vendor_of(connection: Any) -> Vendor:
    """Jobs may also use databases that cannot hold the app's tables. Those get the base class."""
    return _CLASSES.get(connection.vendor, Vendor)(connection)
