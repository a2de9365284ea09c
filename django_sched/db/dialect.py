"""One way to write a statement, and its values, for all the databases.

In a statement, `{run}` is a table, `{now}` the database's clock, `{ids}` a list of ids, `"name"` a quoted
column, and `UTC(column)` a time to be read with `instant()`.
"""

import json
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache
from typing import Any, NamedTuple

from django.db import connections, models

from django_sched import limits
from django_sched.models import Command, Cursor, Dependency, Hold, Lease, Node, Run, Task
from django_sched.models.database import DatabaseTime, alias

Values = Sequence[Any]
Model = type[models.Model]
MICROSECOND = timedelta(microseconds=1)
TABLES = {
    m.__name__.lower(): m._meta.db_table for m in (Command, Cursor, Dependency, Hold, Lease, Node, Run, Task)
}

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


@lru_cache(maxsize=64)  # the rows of a burst share their times
def instant(value: datetime | None) -> Any:
    """Make a time that was read with `UTC(column)` aware."""
    return value and datetime.combine(value, value.time(), UTC)  # several times faster than replace()


def duration(value: timedelta | int | None) -> timedelta | None:
    """Read a duration column. Blank, zero and negative values all mean none."""
    if not value:
        return None
    value = value if isinstance(value, timedelta) else value * MICROSECOND
    return min(value, limits.DURATION) if value > timedelta(0) else None


@cache
def translate(statement: str, vendor: str) -> str:
    # Without the conversion, PostgreSQL would answer in the connection's zone.
    utc = r"(\1 AT TIME ZONE 'UTC')" if vendor == "postgresql" else r"\1"
    text = re.sub(r"\bUTC\(([\w.]+)\)", utc, statement)
    text = text.format(**TABLES, now=DatabaseTime.SQL[vendor], ids="{ids}")
    return text.replace('"', "`") if vendor == "mysql" else text


@cache
def update_statement(update: Update, vendor: str) -> str:
    """On PostgreSQL the statement takes all the rows at once; elsewhere it takes one."""
    table, (key, *columns) = update.model._meta.db_table, update.columns
    changes = [update.also] if update.also else []
    if vendor != "postgresql":
        changes += [f"{quoted(name)} = %s" for name in columns]
        text = f"UPDATE {table} AS t SET {', '.join(changes)} WHERE {key} = %s AND {update.where}"
        return translate(text, vendor)
    # Each row looks its values up by its key. A join would be planned from guesses, and is often quadratic.
    if columns:
        values = ", ".join(array_columns(update.model, update.columns)[1:])
        own = f"(SELECT %s::jsonb -> t.{key}::text AS v OFFSET 0) AS own"
        changes.append(f"({', '.join(map(quoted, columns))}) = (SELECT {values} FROM {own})")
    text = f"UPDATE {table} t SET {', '.join(changes)} WHERE t.{key} = ANY(%s::bigint[]) AND {update.where}"
    return translate(text, vendor)


def update_params(update: Update, rows: list[Values], params: Values, vendor: str) -> list[Values]:
    """The parameters for each execution of `update_statement`. `params` are those of `also` and `where`."""
    rows, params = encode_rows(update.model, update.columns, rows, vendor), encode(params, vendor)
    also, where = params[: update.also.count("%s")], params[update.also.count("%s") :]
    if vendor != "postgresql":
        return [(*also, *row[1:], row[0], *where) for row in rows]
    keys = "{" + ",".join([str(row[0]) for row in rows]) + "}"
    values = [to_json({row[0]: row for row in rows})] if len(update.columns) > 1 else []
    return [(*also, *values, keys, *where)]


def encode(params: Values, vendor: str) -> Values:
    write = _time_writer(vendor)
    return [write(value) if isinstance(value, datetime) else value for value in params]


def encode_rows(model: Model, names: tuple[str, ...], rows: list[Values], vendor: str) -> list[Values]:
    """Turn the times and durations in these rows into what Django would store."""
    if not (writers := _writers(model, names, vendor)):
        return rows
    encoded = list[Values]()
    for row in rows:
        values = list(row)
        for index, write in writers:
            if values[index] is not None:
                values[index] = write(values[index])
        encoded.append(values)
    return encoded


@cache
def _time_writer(vendor: str) -> Callable[[datetime], str]:
    if vendor == "postgresql":
        return lru_cache(maxsize=8)(datetime.isoformat)
    return lru_cache(maxsize=8)(lambda value: str(value).removesuffix("+00:00"))


@cache
def _writers(model: Model, names: tuple[str, ...], vendor: str) -> list[tuple[int, Callable[[Any], Any]]]:
    """(index, function) for each column whose values need converting."""
    by_type: dict[str, Callable[[Any], Any]] = {
        "DateTimeField": _time_writer(vendor),
        "DurationField": (lambda d: f"{d // MICROSECOND} us")
        if vendor == "postgresql"
        else (lambda d: d // MICROSECOND),
    }
    types = [_field(model, name).get_internal_type() for name in names]
    return [(index, by_type[kind]) for index, kind in enumerate(types) if kind in by_type]


@cache
def array_columns(model: Model, names: tuple[str, ...]) -> list[str]:
    """For PostgreSQL, the expressions that read these columns from a JSON array `v`.

    Drivers send many rows as one JSON text far faster than as separate parameters.
    """
    kinds = [_field(model, name).db_type(connections[alias()]) for name in names]
    # A cast to varchar would cut a long value short, where an assignment refuses it.
    return [f"(v ->> {n})::{'text' if kind.startswith('varchar') else kind}" for n, kind in enumerate(kinds)]


def quoted(name: str) -> str:
    return f'"{name}"'


def _field(model: Model, name: str) -> Any:
    return model._meta.get_field(name)
