"""Finds the transactions that a job has left open, whose writes would otherwise be lost in silence."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from django.db import Error
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.utils.translation import gettext as _

_POSTGRESQL_IN_TRANSACTION = (1, 2, 3)  # libpq's ACTIVE, INTRANS and INERROR
_MYSQL_IN_TRANSACTION = 1568  # ER_CANT_CHANGE_TX_CHARACTERISTICS
_MYSQL_READ = re.compile(
    r"[\s(]*(SELECT|WITH(?!.*\b(UPDATE|DELETE)\b)|SHOW|SET|EXPLAIN|SAVEPOINT|RELEASE)\b", re.I | re.S
)

_written = WeakSet[Any]()
"""The MySQL connections without `AUTOCOMMIT` whose latest transaction has written."""

job_connections: ContextVar[set[Any] | None] = ContextVar("job_connections", default=None)
"""The connections that the present async job has opened."""


class UncommittedWork(Exception):
    def __init__(self) -> None:
        super().__init__(_("The job returned with a transaction open, so its changes were rolled back."))


def has_uncommitted_work(connection: Any) -> bool:
    """Whether it has a transaction open, other than one that is known to have only read."""
    return in_transaction(connection) and may_have_written(connection)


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


def watch_writes(connection: Any, **kwargs: Any) -> None:
    """In a worker, a receiver of `connection_created`."""
    if connection.vendor == "mysql" and not connection.settings_dict["AUTOCOMMIT"]:
        _written.discard(connection)
        if _note_writes not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, _note_writes)  # `execute_wrapper()` removes the last one


def _note_writes(execute: Any, sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    """MySQL does not say whether a transaction has written, so watch its statements."""
    connection = context["connection"]
    if not _MYSQL_READ.match(sql):
        _written.add(connection)
    elif connection in _written and not _in_mysql_transaction(connection):  # the write has been committed
        _written.discard(connection)
    return execute(sql, params, many, context)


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
    if connection.in_atomic_block:
        return True
    if connection.vendor == "postgresql":
        return connection.connection.info.transaction_status in _POSTGRESQL_IN_TRANSACTION
    if connection.vendor == "mysql":
        return _in_mysql_transaction(connection)
    return connection.vendor == "sqlite" and bool(connection.connection.in_transaction)


def _in_mysql_transaction(connection: Any) -> bool:
    """Asks the server, because its drivers do not say. MySQL only shows it by refusing this statement."""
    try:
        with connection.connection.cursor() as cursor:
            if connection.mysql_is_mariadb:
                cursor.execute("SELECT @@in_transaction")
                return bool(cursor.fetchone()[0])
            cursor.execute("SET @@transaction_read_only = @@transaction_read_only")
            return False
    except connection.Database.Error as error:
        return bool(error.args[:1] == (_MYSQL_IN_TRANSACTION,))


def may_have_written(connection: Any) -> bool:
    """Without autocommit, a read opens a transaction too. PostgreSQL gives it an id only if it writes."""
    if connection.vendor == "mysql":  # with AUTOCOMMIT, the job has asked for the transaction
        asked = connection.in_atomic_block or connection.settings_dict["AUTOCOMMIT"]
        return bool(asked) or connection in _written
    if connection.vendor != "postgresql":
        return True
    with suppress(Error), connection.cursor() as cursor:
        cursor.execute("SELECT pg_current_xact_id_if_assigned() IS NOT NULL")
        return bool(cursor.fetchone()[0])
    return True
