"""Finds the transactions that a job has left open, whose writes would otherwise be lost in silence."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from django.db import Error
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.utils.translation import gettext as _

from django_sched.vendors import vendor_of

job_connections: ContextVar[set[Any] | None] = ContextVar("job_connections", default=None)
"""The connections that the present async job has opened."""


class UncommittedWork(Exception):
    def __init__(self) -> None:
        super().__init__(_("The job returned with a transaction open, so its changes were rolled back."))


def has_uncommitted_work(connection: Any) -> bool:
    """Whether it has a transaction open, other than one that is known to have only read."""
    return in_transaction(connection) and vendor_of(connection).may_have_written()


@contextmanager
def closing_new_connections() -> Iterator[None]:
    """Close the connections that an async job opens in its threads, which must be idle by the end.

    Raises `UncommittedWork` if the job succeeded, and that rolls back its changes.
    """
    token, uncommitted = job_connections.set(opened := set[Any]()), False
    try:
        yield
    finally:
        job_connections.reset(token)
        for connection in opened:
            connection.inc_thread_sharing()
            uncommitted |= has_uncommitted_work(connection)
            close(connection)
            connection.dec_thread_sharing()
    if uncommitted:
        raise UncommittedWork


@receiver(connection_created)
def _note_connection(connection: Any, **kwargs: Any) -> None:
    if (opened := job_connections.get()) is not None:
        opened.add(connection)


def close(connection: Any) -> None:
    """Close it. After raw SQL it must not go back to Django's pool, which would keep its session."""
    is_pooled = connection.connection is not None and connection.settings_dict["OPTIONS"].get("pool")
    with suppress(Error, connection.Database.Error):
        if is_pooled and getattr(connection, "ran_raw_sql", False):
            connection.connection.close()
        connection.close()


def in_transaction(connection: Any) -> bool:
    """Asks the driver too, because Django knows nothing of a raw BEGIN."""
    if connection.connection is None:
        return False
    return bool(connection.in_atomic_block) or vendor_of(connection).in_transaction()
