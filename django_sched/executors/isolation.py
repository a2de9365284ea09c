"""Keeps a job's database session to itself, and follows the work that it hands to other threads.

Raw SQL can change the session, as `SET search_path` or an advisory lock does. So a connection on which a job
has run raw SQL is that job's alone, and is closed when the job ends. So is one with a transaction open.
Whoever closes a connection that has uncommitted writes, the job's run fails.

`sync_to_async`, `asyncio.to_thread` and a job's own pools all go through `ThreadPoolExecutor.submit`.
Stopping the job interrupts those calls too, so that none commits after the run has ended.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from types import MethodType
from typing import Any, TypeVar

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Func
from django.db.models.expressions import RawSQL
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.where import ExtraWhere
from django.utils.connection import ConnectionProxy
from django.utils.translation import gettext as _

from django_sched.executors.messages import Outcome
from django_sched.rules.states import Reason
from django_sched.runtime.context import Interrupted
from django_sched.vendors import vendor_of

_LEAVE_SESSION_ALONE = ("django.", "django_sched.", "sentry_sdk.", "opentelemetry.")
_PASS_ON_RAW_SQL = (
    "django.db.models.sql.query",
    "django.db.backends.base.schema",
)  # for `raw()`, `execute()`

T = TypeVar("T")

current_threads: ContextVar["JobThreads | None"] = ContextVar("job_threads", default=None)


def install() -> None:
    """Call this once in a worker."""
    _watch_raw_sql()
    _watch_connections()
    _watch_threads()


# Connections.


def _watch_raw_sql() -> None:
    """Set `ran_raw_sql` on a connection that may get SQL which Django has not written."""

    def cursor(connection: Any) -> Any:
        connection.ran_raw_sql |= _is_foreign(sys._getframe(1).f_globals.get("__name__", ""))
        return django_cursor(connection)

    def compile(compiler: Any, node: Any) -> Any:
        if type(node) in (RawSQL, Func, ExtraWhere) or not type(node).__module__.startswith(
            _LEAVE_SESSION_ALONE
        ):
            compiler.connection.ran_raw_sql = True
        return django_compile(compiler, node)

    def get_driver(connection: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller == ConnectionProxy.__module__:  # `django.db.connection` only passes it on
            caller = sys._getframe(2).f_globals.get("__name__", "")
        if _is_foreign(caller) and caller not in [kind.__module__ for kind in type(connection).__mro__]:
            connection.ran_raw_sql = True
        return vars(connection)["connection"]

    def set_driver(connection: Any, driver: Any) -> None:
        vars(connection)["connection"] = driver

    wrapper: Any = BaseDatabaseWrapper
    django_cursor, django_compile = wrapper.cursor, SQLCompiler.compile
    wrapper.cursor, wrapper.connection, wrapper.ran_raw_sql = cursor, property(get_driver, set_driver), False
    SQLCompiler.compile = compile  # type: ignore[method-assign,assignment]


@cache
def _is_foreign(module: str) -> bool:
    return not module.startswith(_LEAVE_SESSION_ALONE) or module in _PASS_ON_RAW_SQL


def _watch_connections() -> None:
    def connect(connection: Any) -> None:
        ran_raw_sql = connection.ran_raw_sql
        django_connect(connection)
        connection.ran_raw_sql = ran_raw_sql  # what `connection_created` receivers set up is for every job
        vendor_of(connection).watch_writes()

    def close(connection: Any) -> None:
        if _has_uncommitted_writes(connection):
            print(_("The job left a transaction open. It was rolled back."), file=sys.stderr)
            if job := current_threads.get():
                job.was_rolled_back = True
        if connection.ran_raw_sql and connection.connection is not None and is_pooled(connection):
            connection.connection.close()  # or Django's pool would keep its session
        django_close(connection)

    wrapper: Any = BaseDatabaseWrapper
    django_connect, django_close = wrapper.connect, wrapper.close
    wrapper.connect, wrapper.close = connect, close


def has_job_state(connection: Any) -> bool:
    """Whether a job may have left something on the connection that other jobs must not get."""
    tenants = sys.modules.get("django_tenants.utils")
    if tenants and getattr(connection, "schema_name", None) not in (None, tenants.get_public_schema_name()):
        return True
    return connection.ran_raw_sql or _may_be_in_transaction(connection)


def _may_be_in_transaction(connection: Any) -> bool:
    return connection.connection is not None and (connection.ran_raw_sql or not connection.autocommit)


def _has_uncommitted_writes(connection: Any) -> bool:
    """Asks the driver, because Django knows nothing of a raw BEGIN."""
    if not _may_be_in_transaction(connection) or connection.closed_in_transaction:
        return False
    vendor = vendor_of(connection)
    return vendor.in_transaction() and vendor.may_have_written()


def reset_connections(*, close: bool = False) -> bool:
    """Do what Django does between requests, in this thread. Returns whether any may still be open."""
    is_connected = False
    connection: Any
    for connection in connections.all(initialized_only=True):
        connection.queries_log.clear()
        if hasattr(connection, "set_schema_to_public"):  # django-tenants does this before each request
            connection.set_schema_to_public()
        with suppress(Exception):  # Django has let go of the driver's connection all the same
            if close or _may_be_in_transaction(connection):
                connection.close()
            else:
                connection.close_if_unusable_or_obsolete()
        connection.ran_raw_sql = False
        if connection.in_atomic_block:  # it would refuse to connect again
            del connections[connection.alias]
        is_connected |= connection.connection is not None or is_pooled(connection)
    return is_connected


def is_pooled(connection: Any) -> bool:
    return bool(connection.settings_dict["OPTIONS"].get("pool"))


def close_connections() -> None:
    """Close this thread's connections, and Django's pools of them."""
    for connection in connections.all(initialized_only=True):
        connection.close()
        if hasattr(connection, "close_pool"):
            connection.close_pool()


# Threads.


class JobThreads:
    """The threads that work for one job."""

    was_rolled_back = False
    _interruptions = 0
    _lock = threading.Lock()
    """Held to interrupt a call and to end one, so that an interruption never reaches the next call."""

    def __init__(self) -> None:
        self.working: dict[int, int] = {}
        """For each thread that is making a call: how often the job had been interrupted before it."""
        self.started: set[threading.Thread] = set()
        """The threads that it has started, and that have not ended."""
        self.in_transaction: set[int] = set()
        """The pool threads on which its last call left writes that are not committed."""

    def checked(self, outcome: Outcome) -> Outcome:
        """A job whose writes were not committed has not completed."""
        if outcome.reason or not (self.was_rolled_back or self.in_transaction):
            return outcome
        error = _("The job returned with a transaction open, so its changes were rolled back.")
        return outcome._replace(reason=Reason.ERROR.value, error=error, result=None)

    def interruptible(self, call: Callable[[], T]) -> Callable[[], T]:
        return partial(self._call, call, self._interruptions)

    def interrupt(self) -> bool:
        """Interrupt the calls that were asked for until now. Later ones may be the job's cleaning up.

        A thread raises the exception when it next runs Python code. Returns whether any thread was at work.
        """
        with self._lock:
            latest, self._interruptions = self._interruptions, self._interruptions + 1
            threads = [thread for thread, since in self.working.copy().items() if since == latest]
            for thread in threads:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(Interrupted)
                )
        return bool(threads)

    def _call(self, call: Callable[[], T], since: int) -> T:
        thread = threading.get_ident()
        try:
            try:
                self.working[thread] = since
                if since != self._interruptions:
                    raise Interrupted
                return call()
            finally:
                with self._lock:
                    self.working.pop(thread, None)
                if since != self._interruptions:
                    time.sleep(0)  # an interruption that is on its way arrives by now
        finally:
            self.working.pop(thread, None)  # it may have arrived before the thread was taken off


def _watch_threads() -> None:
    """From now on, the pool calls and the threads that a job starts belong to its `JobThreads`."""
    pool_submit, thread_start = ThreadPoolExecutor.submit, threading.Thread.start

    def submit(pool: ThreadPoolExecutor, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if job := current_threads.get():
            return pool_submit(pool, _call_in_pool, job.interruptible(partial(call, *args, **kwargs)), job)
        return pool_submit(pool, call, *args, **kwargs)

    def start(thread: threading.Thread) -> None:
        if job := current_threads.get():
            _close_connections_at_end(thread, job)
        thread_start(thread)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]
    threading.Thread.start = start  # type: ignore[method-assign,assignment]


def _call_in_pool(call: Callable[[], T], job: JobThreads) -> T:
    """The pool may outlast the run, so its thread's connections are reset when it next works for another."""
    if current_threads.get() is not job and any(map(has_job_state, connections.all(initialized_only=True))):
        reset_connections()
    current_threads.set(job)
    try:
        return call()
    finally:
        job.in_transaction.discard(threading.get_ident())
        if any(map(_has_uncommitted_writes, connections.all(initialized_only=True))):
            job.in_transaction.add(threading.get_ident())


def _close_connections_at_end(thread: threading.Thread, job: JobThreads) -> None:
    run = thread.run

    def run_and_close(thread: threading.Thread) -> None:
        current_threads.set(job)
        try:
            run()
        finally:
            reset_connections(close=True)
            job.started.discard(thread)
            vars(thread).pop("run", None)  # a cycle

    job.started.add(thread)
    vars(thread)["run"] = MethodType(run_and_close, thread)  # a method, because Sentry wraps it as one
