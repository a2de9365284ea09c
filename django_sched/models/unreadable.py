"""Reading rows in which SQL has left a value that Python cannot hold, such as the time 'infinity'."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from django.db import DataError, models
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_sched.models.database import batched, in_halves

# Drivers and Django's converters raise these after the query has succeeded, so the transaction is intact.
UNREADABLE = (DataError, ValueError, TypeError, OverflowError, AttributeError)


class Readable(models.Model):
    """A model that `read` can load."""

    unreadable: Mapping[str, str] = {}
    """The cause for each field that could not be read."""

    class Meta:
        abstract = True


M = TypeVar("M", bound=Readable)


def read(rows: QuerySet[M]) -> list[M]:
    """List the rows. A field that cannot be read gets its default, and its cause in `row.unreadable`."""
    return [without_text_in_numbers(row) for row in _read(rows)]


def _read(rows: QuerySet[M]) -> list[M]:
    try:
        return list(rows)
    except UNREADABLE:
        ids = list(rows.values_list("pk", flat=True))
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

    def select(pks: list[int]) -> list[tuple[int, Any]]:
        return [(pk, tuple(values)) for pk, *values in rows.filter(pk__in=pks).values_list("pk", *columns)]

    for batch in batched(ids):
        for pks, found in in_halves(batch, select, UNREADABLE):
            yield from [(pks[0], found)] if isinstance(found, Exception) else found


def without_text_in_numbers(row: M) -> M:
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
