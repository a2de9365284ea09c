"""What a worker resets, so that a run inherits nothing from the launcher or from the run before it."""

import gc
import sys
from contextlib import suppress
from typing import Any

from django.core.cache import caches
from django.db import connections
from django.db.backends.signals import connection_created
from django.utils.translation import gettext as _

from django_sched.executors.messages import Outcome
from django_sched.rules.states import Reason
from django_sched.runtime import transactions

_UNSEEDED_BITS = 96  # numpy takes 128 random bits when it is given no seed

_unseeded_generators: list[Any] = []


def before_forks() -> None:
    """Close every connection, and note the numpy generators that forks must not share."""
    close_connections()
    caches.close_all()
    if numpy_random := sys.modules.get("numpy.random"):
        for item in gc.get_objects():
            if numpy_random.BitGenerator in type(item).__bases__:
                entropy = getattr(getattr(item, "seed_seq", None), "entropy", None)
                if isinstance(entropy, int) and entropy.bit_length() > _UNSEEDED_BITS:
                    _unseeded_generators.append(item)


def after_fork() -> None:
    # Python seeds its own `random` again in a fork, and numpy does not.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    for generator in _unseeded_generators:
        generator.state = type(generator)().state
    # The server may close a connection while its worker is idle.
    for database in connections.settings.values():
        database["CONN_HEALTH_CHECKS"] = True
    connection_created.connect(transactions.watch_writes)
    open_caches()


def open_caches() -> None:
    """Make the cache clients in this context, so that the runs in copies of it share them."""
    with suppress(Exception):
        caches.all()


def has_uncommitted_work() -> bool:
    """Whether any of this thread's connections has."""
    return any(map(transactions.has_uncommitted_work, connections.all(initialized_only=True)))


def as_uncommitted(outcome: Outcome) -> Outcome:
    """The outcome of a job whose work is about to be rolled back. It has not completed."""
    error = str(transactions.UncommittedWork())
    return (
        outcome if outcome.reason else outcome._replace(reason=Reason.ERROR.value, error=error, result=None)
    )


def reset_connections() -> bool:
    """Do what Django does between requests, and end any transaction. Returns whether a connection is kept."""
    kept = False
    connection: Any
    for connection in connections.all(initialized_only=True):
        connection.queries_log.clear()
        if hasattr(connection, "set_schema_to_public"):  # django-tenants does this before each request
            connection.set_schema_to_public()
        if transactions.in_transaction(connection):
            connection.close()
            del connections[connection.alias]  # it may still count the job's atomic blocks
            print(_("The job left a transaction open. It was rolled back."), file=sys.stderr)
        elif connection.connection is not None:
            connection.close_if_unusable_or_obsolete()
        kept |= connection.connection is not None or bool(connection.settings_dict["OPTIONS"].get("pool"))
    return kept


def end_job_on_thread() -> bool:
    """Reset the thread's connections, or drop those that cannot be. Returns whether work was uncommitted."""
    uncommitted = False
    try:
        uncommitted = has_uncommitted_work()
        reset_connections()
    except Exception:
        for connection in connections.all(initialized_only=True):
            del connections[connection.alias]
    return uncommitted


def is_in_use(connection: Any) -> bool:
    """Whether a job has left a transaction or a tenant on the connection, which other jobs must not get."""
    tenants = sys.modules.get("django_tenants.utils")
    if tenants and getattr(connection, "schema_name", None) not in (None, tenants.get_public_schema_name()):
        return True
    return connection.connection is not None and (
        transactions.in_transaction(connection)
        or connection.autocommit != connection.settings_dict["AUTOCOMMIT"]
    )


def close_connections() -> None:
    """Close the database connections, and Django's pools of them."""
    for connection in connections.all(initialized_only=True):
        connection.close()
        if hasattr(connection, "close_pool"):
            connection.close_pool()
