"""Which database holds the app's tables, and how to write to it safely."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from django.apps import apps
from django.db import connections, models, router, transaction

if TYPE_CHECKING:
    from django_sched.models.task import Task

T = TypeVar("T")
R = TypeVar("R")
M = TypeVar("M", bound=models.Model)


simulated_clocks: list[Callable[[], datetime]] = []
"""Empty, except inside `django_sched.testing`."""


def utcnow() -> datetime:
    return simulated_clocks[-1]() if simulated_clocks else datetime.now(UTC)


def alias() -> str:
    return router.db_for_write(task_model())


def task_model() -> "type[Task]":
    """`Task`, for the modules that `models/task.py` itself imports."""
    return apps.get_model("django_sched", "Task")


class PrimaryQuerySet(models.QuerySet[M]):
    """Reads where it writes, unless told otherwise: a decision made on a replica's rows would be stale."""

    @property
    def db(self) -> str:
        internals: Any = self
        return str(internals._db or router.db_for_write(self.model, **internals._hints))


@contextmanager
def writing(using: str | None = None) -> Iterator[None]:
    """A transaction that may read before it writes.

    SQLite refuses such a transaction at once if another process writes, so take its write lock first.
    Under REPEATABLE READ, PostgreSQL and MariaDB 11.8 refuse to lock a row that has changed since the first
    read. So unless it is part of the caller's transaction, it runs under READ COMMITTED.
    """
    connection: Any = connections[using or alias()]
    is_own = connection.get_autocommit()
    with transaction.atomic(connection.alias):
        if connection.vendor == "sqlite":
            with connection.cursor() as cursor:
                cursor.execute("UPDATE django_sched_lease SET holder = holder WHERE 0")
        elif is_own and not _reads_committed(connection):
            with connection.cursor() as cursor:
                cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        yield


def _reads_committed(connection: Any) -> bool:
    if connection.vendor == "mysql":
        return bool(connection.isolation_level == "read committed")
    return bool(connection.isolation_level.name == "READ_COMMITTED")


def upsert(rows: models.QuerySet[M], objects: list[M], key: str, fields: Iterable[str]) -> None:
    """Insert the objects. Where the unique `key` exists, update these fields instead."""
    names_key = connections[rows.db].features.supports_update_conflicts_with_target  # MySQL does not
    rows.bulk_create(
        objects, update_conflicts=True, update_fields=list(fields), unique_fields=[key] if names_key else None
    )


def return_to_pool() -> None:
    """Give this thread's connection back to Django's PostgreSQL pool, which has only four by default."""
    connection = connections[alias()]
    if connection.settings_dict["OPTIONS"].get("pool") and not connection.in_atomic_block:
        connection.close()


def batched(items: Iterable[T], size: int = 5_000) -> Iterator[list[T]]:
    """Lists short enough for one `IN (...)` on every database."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def in_halves(
    items: list[T], work: Callable[[list[T]], R | Exception], catch: tuple[type[Exception], ...] = ()
) -> Iterator[tuple[list[T], R | Exception]]:
    """Call `work` with all the items. If it fails, call it with each half, down to the items at fault.

    `work` fails by returning an exception, or by raising one of `catch`. If it refuses 3, the items
    [1, 2, 3, 4] yield ([1, 2], result), ([3], exception) and ([4], result).
    """
    if not items:
        return
    try:
        result = work(items)
    except catch as error:
        result = error
    if isinstance(result, Exception) and (half := len(items) // 2):
        yield from in_halves(items[:half], work, catch)
        yield from in_halves(items[half:], work, catch)
    else:
        yield items, result


class DatabaseTime(models.Func):
    """Seconds since 1970 on the database's clock, the only one that all machines share."""

    output_field: Any = models.FloatField()
    SQL = {
        "postgresql": "date_part('epoch', clock_timestamp())",
        "sqlite": "((julianday('now') - 2440587.5) * 86400)",
        "mysql": "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)",
    }

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        return self.SQL[connection.vendor], ()
