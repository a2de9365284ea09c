"""Keeps a job's database session to itself, and follows the work that it hands to other threads.

Raw SQL can change the session, as `SET search_path` or an advisory lock does. So a connection on which a job
has run raw SQL is that job's alone, and is closed when the job ends.

`sync_to_async`, `asyncio.to_thread` and a job's own pools all go through `ThreadPoolExecutor.submit`.
Stopping the job interrupts those calls too, so that none commits after the run has ended.
"""

import ctypes
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.connection import ConnectionProxy
from django.utils.translation import gettext as _

from django_sched.executors.messages import Outcome
from django_sched.rules.states import Reason
from django_sched.runtime import transactions
from django_sched.runtime.context import Interrupted
from django_sched.runtime.transactions import job_connections
from django_sched.vendors import vendor_of

_LEAVE_SESSION_ALONE = ("django.", "django_sched.", "sentry_sdk.", "opentelemetry.")
_RAW_QUERY_MODULE = "django.db.models.sql.query"  # for `Model.objects.raw()`
_CHANGES_SESSION = re.compile(r"set_config|advisory_lock|get_lock|:=")  # in a `Func` or a `RawSQL`

T = TypeVar("T")

current_threads: ContextVar["JobThreads | None"] = ContextVar("job_threads", default=None)
_pool_thread = threading.local()


def install() -> None:
    """Call this once in a worker."""
    _watch_connections()
    _watch_threads()


# Connections.


def _watch_connections() -> None:
    """Set `ran_raw_sql` on a connection when code outside Django asks for a cursor or the driver."""

    def cursor(connection: Any) -> Any:
        made = django_cursor(connection)
        if _is_foreign(sys._getframe(1).f_globals.get("__name__", "")):
            connection.ran_raw_sql = True
        return made

    def get_driver(connection: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller == ConnectionProxy.__module__:  # `django.db.connection` only passes it on
            caller = sys._getframe(2).f_globals.get("__name__", "")
        if _is_foreign(caller) and caller not in [kind.__module__ for kind in type(connection).__mro__]:
            connection.ran_raw_sql = True
        return vars(connection)["connection"]

    def set_driver(connection: Any, driver: Any) -> None:
        vars(connection)["connection"] = driver

    def connect(connection: Any) -> None:
        django_connect(connection)
        connection.ran_raw_sql = False  # what `connection_created` receivers set up is meant for every job
        vendor_of(connection).watch_writes()
        if _watch_sql not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, _watch_sql)  # `execute_wrapper()` removes the last one

    wrapper: Any = BaseDatabaseWrapper
    django_cursor, django_connect = wrapper.cursor, wrapper.connect
    wrapper.cursor, wrapper.connect, wrapper.ran_raw_sql = cursor, connect, False
    wrapper.connection = property(get_driver, set_driver)


def _is_foreign(module: str) -> bool:
    return not module.startswith(_LEAVE_SESSION_ALONE) or module == _RAW_QUERY_MODULE


def _watch_sql(execute: Any, sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
    if isinstance(sql, str) and _CHANGES_SESSION.search(sql.lower()):
        context["connection"].ran_raw_sql = True
    return execute(sql, params, many, context)


def has_job_state(connection: Any) -> bool:
    """Whether a job may have left something on the connection that other jobs must not get."""
    tenants = sys.modules.get("django_tenants.utils")
    if tenants and getattr(connection, "schema_name", None) not in (None, tenants.get_public_schema_name()):
        return True
    return _may_be_in_transaction(connection)


def _may_be_in_transaction(connection: Any) -> bool:
    return connection.connection is not None and (connection.ran_raw_sql or not connection.autocommit)


def reset_connections(only: Iterable[Any] | None = None, *, close: bool = False) -> bool:
    """Do what Django does between requests, in this thread. Returns whether writes were rolled back."""
    uncommitted = False
    connection: Any
    for connection in connections.all(initialized_only=True) if only is None else only:
        connection.queries_log.clear()
        if hasattr(connection, "set_schema_to_public"):  # django-tenants does this before each request
            connection.set_schema_to_public()
        try:
            if _may_be_in_transaction(connection) and transactions.in_transaction(connection):
                uncommitted |= vendor_of(connection).may_have_written()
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


def is_connected(connection: Any) -> bool:
    """Whether it is open, or Django's pool may keep it open."""
    return connection.connection is not None or bool(connection.settings_dict["OPTIONS"].get("pool"))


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

    @property
    def left_uncommitted(self) -> bool:
        return self.was_rolled_back or bool(self.in_transaction)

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
            interruptible = job.interruptible(partial(call, *args, **kwargs))
            return pool_submit(pool, _call_in_pool, interruptible, job, job_connections.get())
        return pool_submit(pool, call, *args, **kwargs)

    def start(thread: threading.Thread) -> None:
        if job := current_threads.get():
            _close_connections_at_end(thread, job)
        thread_start(thread)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]
    threading.Thread.start = start  # type: ignore[method-assign,assignment]


def _call_in_pool(call: Callable[[], T], job: JobThreads, closed_by_job: set[Any] | None) -> T:
    """The pool may outlast the run, so its thread's connections are reset when it next works for another."""
    last_job, _pool_thread.job = getattr(_pool_thread, "job", job), job
    if last_job is not job and any(map(has_job_state, connections.all(initialized_only=True))):
        last_job.was_rolled_back |= reset_connections()
    try:
        return call()
    finally:
        job.in_transaction.discard(thread := threading.get_ident())
        for connection in _others_than(closed_by_job):
            if _may_be_in_transaction(connection) and transactions.has_uncommitted_work(connection):
                job.in_transaction.add(thread)


def _others_than(closed_by_job: set[Any] | None) -> list[Any]:
    """This thread's connections, but for those that an async job checks and closes from its own thread."""
    return [each for each in connections.all(initialized_only=True) if each not in (closed_by_job or ())]


def _close_connections_at_end(thread: threading.Thread, job: JobThreads) -> None:
    run, closed_by_job = thread.run, job_connections.get()

    def run_and_close(thread: threading.Thread) -> None:
        try:
            run()
        finally:
            if reset_connections(_others_than(closed_by_job), close=True):
                job.was_rolled_back = True
            job.started.discard(thread)
            vars(thread).pop("run", None)  # a cycle

    job.started.add(thread)
    vars(thread)["run"] = MethodType(run_and_close, thread)  # a method, because Sentry wraps it as one
