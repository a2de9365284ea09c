"""Which database holds the app's tables, and how to read and write them safely."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from django.apps import apps
from django.db import DataError, connections, models, router, transaction
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_sched.vendors import vendor_of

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


@cache
def task_model() -> "type[Task]":
    """`Task`, for the modules that `models/task.py` itself imports."""
    return apps.get_model("django_sched", "Task")


class PrimaryQuerySet(models.QuerySet[M]):
    """Reads where it writes, unless told otherwise: a decision made on a replica's rows would be stale."""

    @property
    def db(self) -> str:
        internals: Any = self
        return str(internals._db or router.db_for_write(self.model, **internals._hints))


class Internal(models.Model):
    """A table that only django_sched itself uses."""

    objects: ClassVar[PrimaryQuerySet[Self]] = PrimaryQuerySet.as_manager()  # type: ignore[assignment]

    class Meta:
        abstract = True
        base_manager_name = "objects"
        default_permissions = ()


@contextmanager
def writing(using: str | None = None) -> Iterator[None]:
    """A transaction that may read before it writes, and is not refused for that.

    Unless it is part of the caller's transaction, it reads what others commit meanwhile.
    """
    connection = connections[using or alias()]
    outermost = connection.get_autocommit()
    with transaction.atomic(connection.alias):
        vendor_of(connection).begin_writing(outermost=outermost)
        yield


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


def pks(rows: QuerySet[Any]) -> list[Any]:
    return list(rows.values_list("pk", flat=True))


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

    def as_sql(self, compiler: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
        return vendor_of(connection).NOW, ()


# Reading rows in which SQL has left a value that Python cannot hold, such as the time 'infinity'.

# Drivers and Django's converters raise these after the query has succeeded, so the transaction is intact.
UNREADABLE = (DataError, ValueError, TypeError, OverflowError, AttributeError)


class Readable(models.Model):
    """A model that `read` can load."""

    unreadable: Mapping[str, str] = {}
    """The cause for each field that could not be read."""

    class Meta:
        abstract = True


Row = TypeVar("Row", bound=Readable)


def read(rows: QuerySet[Row]) -> list[Row]:
    """List the rows. A field that cannot be read gets its default, and its cause in `row.unreadable`."""
    return [without_text_in_numbers(row) for row in _read(rows)]


def _read(rows: QuerySet[Row]) -> list[Row]:
    try:
        return list(rows)
    except UNREADABLE:
        ids = pks(rows)
    if rows.query.is_sliced:
        rows = QuerySet(rows.model, using=rows.db).filter(pk__in=ids)
    fields = [field for field in rows.model._meta.concrete_fields if _fails(rows, field.attname)]
    found = {row.pk: row for row in rows.defer(*(field.name for field in fields))}
    for field in fields:
        for pk, values in read_columns(rows, list(found), field.attname):
            if failed := isinstance(values, Exception):
                cause = _("The stored value cannot be read: %s") % values
                found[pk].unreadable = {**found[pk].unreadable, field.name: cause}
            setattr(found[pk], field.attname, field.get_default() if failed else values[0])
    return [found[pk] for pk in ids if pk in found]


def read_columns(rows: QuerySet[Any], ids: list[int], *columns: str) -> Iterator[tuple[int, Any]]:
    """Each id, with a tuple of its values or else the exception that reading them raises."""

    def select(some: list[int]) -> list[tuple[int, Any]]:
        return [(pk, tuple(values)) for pk, *values in rows.filter(pk__in=some).values_list("pk", *columns)]

    for batch in batched(ids):
        for some, found in in_halves(batch, select, UNREADABLE):
            yield from [(some[0], found)] if isinstance(found, Exception) else found


def without_text_in_numbers(row: Row) -> Row:
    """SQLite stores text in a column of integers, and Django passes it on."""
    for field in row._meta.concrete_fields:
        if isinstance(field, models.IntegerField) and isinstance(text := vars(row).get(field.attname), str):
            row.unreadable = {**row.unreadable, field.name: _("The stored value cannot be read: %s") % text}
            setattr(row, field.attname, field.get_default())
    return row


def _fails(rows: QuerySet[Any], column: str) -> bool:
    try:
        list(rows.values_list(column))
    except UNREADABLE:
        return True
    return False
