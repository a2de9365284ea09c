"""Taking locks, and limiting how long to wait for them. SQLite has only the one that `writing` takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from django.core.exceptions import EmptyResultSet
from django.db import connections, models
from django.db.models import QuerySet

from django_sched.models.database import Internal, alias, upsert, writing
from django_sched.vendors import vendor_of

Rows = TypeVar("Rows", bound=QuerySet[Any, Any])


class Lease(Internal):
    """The row that the leading scheduler holds, and a row for each lock that `acquire` takes."""

    SCHEDULER = "scheduler"
    GRAPH = "graph"

    name = models.CharField(max_length=20, primary_key=True)
    holder = models.CharField(max_length=100, blank=True)
    expires = models.FloatField(default=0)  # in DatabaseTime
    # How many transactions its holder has committed. A database that has fewer has forgotten some.
    commits = models.BigIntegerField(default=0, db_default=0)


def acquire(name: str, using: str | None = None) -> None:
    """Take the lock of this name until the transaction ends.

    It updates a row. Under REPEATABLE READ, PostgreSQL thus fails a transaction that cannot see what the
    previous holder wrote.
    """
    leases = Lease.objects.using(using)
    if not leases.filter(name=name).update(holder=""):
        # Not an insert that ignores conflicts: on MySQL that takes a shared lock, and two waiters deadlock.
        upsert(leases, [Lease(name=name)], "name", ["holder"])


def for_update(rows: Rows) -> Rows:
    """Lock rows as they are read. On PostgreSQL, others can still add rows that refer to them."""
    return rows.select_for_update(no_key=connections[rows.db].features.has_select_for_no_key_update)


def shared(rows: QuerySet[Any]) -> list[Any]:
    """Read rows, and keep others from deleting them. MySQL holds up their edits too, but no other reader."""
    clause = vendor_of(connections[rows.db]).FOR_SHARE
    try:
        sql, params = rows.query.get_compiler(rows.db).as_sql()
    except EmptyResultSet:
        return []
    return list(rows.raw(f"{sql} {clause}", params, using=rows.db))


def committed(rows: Rows) -> Rows:
    """Read what is committed now. Under MySQL's REPEATABLE READ, only a locking read does."""
    return for_update(rows) if vendor_of(connections[rows.db]).reads_snapshot else rows


@contextmanager
def brief_waits() -> Iterator[None]:
    """A transaction that raises `OperationalError` rather than wait over a second for a lock."""
    with writing(), vendor_of(connections[alias()]).brief_lock_waits():
        yield
