"""Keeps a job's database session to itself, and follows the work that it hands to other threads.

Raw SQL can change the session, as `SET search_path` or an advisory lock does. So a connection on which a job
has run raw SQL is that job's alone, and is closed when the job ends.

`sync_to_async`, `asyncio.to_thread` and a job's own pools all go through `ThreadPoolExecutor.submit`.
Stopping the job interrupts those calls too, so that none commits after the run has ended.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.utils.translation import gettext as _

from django_sched.executors.messages import Outcome
from django_sched.rules.states import Reason
from django_sched.runtime import transactions
from django_sched.runtime.context import Interrupted
from django_sched.runtime.transactions import job_connections

_LEAVE_SESSION_ALONE = ("django.", "django_sched.")
_RAW_QUERY_MODULE = "django.db.models.sql.query"  # for `Model.objects.raw()`


T = TypeVar("T")

current_threads: ContextVar["JobThreads | None"] = ContextVar("job_threads", default=None)


def install() -> None:
    """Call this once in a worker."""
    _watch_connections()
    _watch_threads()


# Connections.


def _watch_connections() -> None:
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


def reset_connections(*, close: bool = False, skip: Collection[Any] = ()) -> bool:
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


def close_connections() -> None:
    """Close this thread's connections, and Django's pools of them."""
    for connection in connections.all(initialized_only=True):
        connection.close()
        if hasattr(connection, "close_pool"):
            connection.close_pool()


# Threads.


class JobThreads:
    """The threads that work for one job."""

    left_uncommitted = False
    """Whether a thread that the job started has ended with writes that it had not committed."""
    _interruptions = 0

    def __init__(self) -> None:
        self._lock = threading.Lock()
        """Held to interrupt a call and to end one, so that an interruption never reaches the next call."""
        self.working: dict[int, int] = {}
        """For each thread that is making a call: how often the job had been interrupted before it."""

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
            return pool_submit(pool, job.interruptible(partial(call, *args, **kwargs)))
        return pool_submit(pool, call, *args, **kwargs)

    def start(thread: threading.Thread) -> None:
        if job := current_threads.get():
            _close_connections_at_end(thread, job)
        thread_start(thread)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]
    threading.Thread.start = start  # type: ignore[method-assign,assignment]


def _close_connections_at_end(thread: threading.Thread, job: JobThreads) -> None:
    run, closed_by_job = thread.run, job_connections.get()

    def run_and_close(thread: threading.Thread) -> None:
        try:
            run()
        finally:
            if reset_connections(close=True, skip=closed_by_job or ()):
                job.left_uncommitted = True
            vars(thread).pop("run", None)  # a cycle

    vars(thread)["run"] = MethodType(run_and_close, thread)  # a method, because Sentry wraps it as one
