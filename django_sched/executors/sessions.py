"""A job's database connections: whether it has left something on them, and how they are reset.

Raw SQL can change the session, as `SET search_path` or an advisory lock does. So a connection on which a job
has run raw SQL is that job's alone, and is closed when the job ends.
"""

import sys
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.utils.translation import gettext as _

from django_sched.executors.messages import Outcome
from django_sched.rules.states import Reason
from django_sched.runtime import transactions

_LEAVE_SESSION_ALONE = ("django.", "django_sched.")
_RAW_QUERY_MODULE = "django.db.models.sql.query"  # for `Model.objects.raw()`


def watch_connections() -> None:
    """Set `ran_raw_sql` on a connection when code outside Django asks for a cursor, or for the driver."""

    def noting_caller(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @wraps(method)
        def call(connection: Any) -> Any:
            result = method(connection)
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith(_LEAVE_SESSION_ALONE) or caller == _RAW_QUERY_MODULE:
                connection.ran_raw_sql = True
            return result

        return call

    def connect(connection: Any) -> None:
        django_connect(connection)
        connection.ran_raw_sql = False  # what `connection_created` receivers set up is meant for every job

    connection_created.connect(transactions.watch_writes)
    wrapper: Any = BaseDatabaseWrapper
    django_connect = wrapper.connect
    wrapper.ran_raw_sql = False
    wrapper.connect = connect
    wrapper.cursor = noting_caller(wrapper.cursor)
    wrapper.ensure_connection = noting_caller(wrapper.ensure_connection)


def has_job_state(connection: Any) -> bool:
    """Whether a job may have left something on the connection that other jobs must not get."""
    tenants = sys.modules.get("django_tenants.utils")
    if tenants and getattr(connection, "schema_name", None) not in (None, tenants.get_public_schema_name()):
        return True
    return _may_be_in_transaction(connection)


def _may_be_in_transaction(connection: Any) -> bool:
    return connection.connection is not None and (connection.ran_raw_sql or not connection.autocommit)


def reset(*, close: bool = False, skip: Collection[Any] = ()) -> bool:
    """Do what Django does between requests, in this thread. Returns whether writes were rolled back."""
    uncommitted = False
    connection: Any
    for connection in connections.all(initialized_only=True):
        if connection in skip:
            continue
        connection.queries_log.clear()
        if hasattr(connection, "set_schema_to_public"):  # django-tenants does this before each request
            connection.set_schema_to_public()
        try:
            if _may_be_in_transaction(connection) and transactions.in_transaction(connection):
                uncommitted |= transactions.may_have_written(connection)
                print(_("The job left a transaction open. It was rolled back."), file=sys.stderr)
                _discard(connection)
            elif close or connection.ran_raw_sql:
                transactions.close(connection)
            else:
                connection.close_if_unusable_or_obsolete()
        except Exception:
            _discard(connection)
    return uncommitted


def _discard(connection: Any) -> None:
    transactions.close(connection)
    del connections[connection.alias]  # it may still count the job's atomic blocks


def as_uncommitted(outcome: Outcome) -> Outcome:
    """The outcome of a job whose work was rolled back. It has not completed."""
    error = str(transactions.UncommittedWork())
    return (
        outcome if outcome.reason else outcome._replace(reason=Reason.ERROR.value, error=error, result=None)
    )


def is_connected() -> bool:
    """Whether this thread has a connection open, or Django's pool may have one."""
    return any(
        connection.connection is not None or connection.settings_dict["OPTIONS"].get("pool")
        for connection in connections.all(initialized_only=True)
    )


def close_all() -> None:
    """Close this thread's connections, and Django's pools of them."""
    for connection in connections.all(initialized_only=True):
        connection.close()
        if hasattr(connection, "close_pool"):
            connection.close_pool()
