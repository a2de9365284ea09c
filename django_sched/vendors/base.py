"""What is asked of a database, with the answers that most of them share."""

import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime, timedelta
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple

from django.apps import apps
from django.db import DatabaseError, models, transaction

from django_sched import limits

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
