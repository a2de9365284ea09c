"""The threads of a shared worker: those that run plain jobs, and those that serve async jobs' ORM calls."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_sched.executors import isolation, project
from django_sched.runtime.context import Interrupted
from django_sched.vendors import vendor_of

_IDLE_SECONDS = 1.0


class Threads:
    """Calls functions on up to `limit` threads. An idle thread soon ends, and closes its connections.

    Unlike `ThreadPoolExecutor`, it wakes one thread at a time. That one can go on only when the others
    wait for something, so a batch of quick calls is made in a row, with no switch between threads.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._calls: deque[Callable[[], object]] = deque()
        self._idle: list[threading.Lock] = []
        self.count = 0
        self._waking = False

    def run(self, calls: Iterable[Callable[[], object]]) -> None:
        with self._lock:
            self._calls.extend(calls)
            self._wake_one()

    def set_limit(self, limit: int) -> None:
        with self._lock:
            self._limit = limit
            self._wake_one()

    def is_short(self) -> bool:
        """Whether calls are waiting for a thread."""
        return bool(self._calls)

    def _wake_one(self) -> None:
        if self._waking or not self._calls:
            return
        if self._idle:
            self._idle.pop().release()
        elif self.count < self._limit:
            thread = threading.Thread(target=self._serve, name="django_sched.job", daemon=True)
            try:
                Context().run(thread.start)  # so that it belongs to no job
            except RuntimeError:  # the system allows no more, so the calls wait for those that there are
                if self.count:
                    return
                raise
            self.count += 1
        else:
            return
        self._waking = True

    def _serve(self) -> None:
        project.open_caches()
        wakeup = threading.Lock()
        wakeup.acquire()
        while self._work(wakeup) and self._sleep(wakeup):
            pass
        with suppress(Exception):
            connections.close_all()

    def _work(self, wakeup: threading.Lock) -> bool:
        """Make calls until there are none. Returns False if there are too many threads."""
        with self._lock:
            self._waking = False
        while True:
            with self._lock:
                if self.count > self._limit:
                    self.count -= 1
                    self._wake_one()
                    return False
                if not self._calls:
                    self._idle.append(wakeup)
                    return True
                call = self._calls.popleft()
                self._wake_one()
            call()

    def _sleep(self, wakeup: threading.Lock) -> bool:
        """Returns whether the thread was woken."""
        if wakeup.acquire(timeout=_IDLE_SECONDS):
            return True
        with self._lock:
            if wakeup.acquire(blocking=False):
                return True
            self._idle.remove(wakeup)
            self.count -= 1
            return False


class AsyncDatabase:
    """The connections of a process's async jobs, and the threads that they belong to.

    `limit` is this process's share of the executor's connections. The threads for `sync_to_async` have one
    each. A call of `asyncio.to_thread` borrows one if it connects. Either kind can always have one, or a job
    that holds the one kind could wait for ever for the other.
    """

    def __init__(self) -> None:
        self.limit = 0
        self.threads = Threads(1)
        self.waiting_jobs: set[OrmCalls] = set()
        """The jobs that keep a thread, and are making no call on it."""
        self.cursors = IteratorCursors()
        self._changed = threading.Condition()
        self._borrowed = self._needed = 0
        self._call = threading.local()

    @property
    def in_use(self) -> int:
        return self.threads.count + self._borrowed

    def install(self) -> None:
        """Make a call of `as_request` wait for its turn before it connects."""

        def connect(connection: Any) -> None:
            if getattr(self._call, "must_borrow", False):
                self._borrow()
            django_connect(connection)

        wrapper: Any = BaseDatabaseWrapper
        django_connect, wrapper.connect = wrapper.connect, connect

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self._apply_limit()

    def as_request(self, call: Callable[[], Any]) -> Any:
        """Make a call, and close its connections. The thread's next call may be another job's."""
        self._call.must_borrow = True
        try:
            return call()
        finally:
            isolation.reset_connections(close=True)
            if not self._call.must_borrow:
                with self._changed:
                    self._borrowed -= 1
                    self._apply_limit()

    def break_deadlock(self) -> None:
        """Allow one more thread while jobs keep them all, and wait for jobs that cannot get one."""
        jobs = list(self.waiting_jobs)
        if not self.threads.is_short():
            self._needed = 0
        elif len(jobs) == self.threads.count and all(job.waits_for_others() for job in jobs):
            self._needed = len(jobs) + 1
        self._apply_limit()

    def _borrow(self) -> None:
        with self._changed:
            while self._borrowed and self.in_use >= self.limit:
                self._changed.wait(0.1)  # a thread that ends does not notify
            self._call.must_borrow = False
            self._borrowed += 1
            self._apply_limit()

    def _apply_limit(self) -> None:
        with self._changed:
            self.threads.set_limit(max(self.limit - self._borrowed, self._needed, 1))
            self._changed.notify()


class OrmCalls:
    """Makes one async job's `sync_to_async` calls, one at a time, on threads that it shares with other jobs.

    Once the job has left something on a thread's connections, it keeps that thread to itself.
    """

    _last_served = threading.local()

    def __init__(self, database: AsyncDatabase, waits_for_others: Callable[[], bool]) -> None:
        self._database, self.waits_for_others = database, waits_for_others
        self._lock = threading.Lock()
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._has_thread = False

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._calls.put((future, call))
            if not self._has_thread:
                self._has_thread = True
                self._database.threads.run([self._serve])
        return future

    def end(self) -> Future[Any] | None:
        """Give back any thread that the job still has. Call this in the job's context."""
        return (
            self.submit(partial(copy_context().run, isolation.reset_connections))
            if self._has_thread
            else None
        )

    def _serve(self) -> None:
        if getattr(self._last_served, "job", None) is not self:
            self._last_served.job = self
            for connection in connections.all():
                connection.health_check_done = False  # so Django checks it before its next use
                self._database.cursors.attach(connection)
        while True:
            self._database.waiting_jobs.add(self)
            future, call = self._calls.get()
            self._database.waiting_jobs.discard(self)
            result = error = None
            if wanted := future.set_running_or_notify_cancel():
                try:
                    result = call()
                except BaseException as raised:
                    error = raised
            if isinstance(error, Interrupted):  # it may have cut an exchange with the server short
                with suppress(Exception):
                    connections.close_all()
            keep = any(map(isolation.has_job_state, connections.all(initialized_only=True)))
            with self._lock:
                keep = self._has_thread = keep or not self._calls.empty()
            if wanted:
                future.set_result(result) if error is None else future.set_exception(error)
            if not keep:
                return _tidy_connections()


class IteratorCursors:
    """Lets an `aiterator()` go on from any thread, so that its job need not keep one.

    On PostgreSQL its cursor is opened on one connection that serves nothing else, and that threads may share.
    Elsewhere the rows are read at once, as MySQL's drivers do in any case.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connections: dict[str, Any] = {}
        self._open: weakref.WeakSet[Any] = weakref.WeakSet()

    def attach(self, connection: Any) -> None:
        if not vendor_of(connection).has_server_side_cursors:
            connection.features.can_use_chunked_reads = False
        elif "chunked_cursor" not in vars(connection):
            connection.chunked_cursor = partial(self._cursor, connection, connection.chunked_cursor)

    def close_if_unused(self) -> None:
        if self._connections and self._lock.acquire(blocking=False):
            while self._connections and not self._open:
                with suppress(Exception):
                    self._connections.popitem()[1].close()
            self._lock.release()

    def _cursor(self, asking: Any, own_cursor: Callable[[], Any]) -> Any:
        if isolation.has_job_state(asking) or not asking.settings_dict["AUTOCOMMIT"]:
            return own_cursor()  # it must see that state, and the job keeps this connection anyway
        with self._lock:
            if not (connection := self._connections.get(asking.alias)):
                connection = self._connections[asking.alias] = connections.create_connection(asking.alias)
                connection.inc_thread_sharing()
            connection.health_check_done = False
            self._open.add(cursor := connection.chunked_cursor())
        return cursor


def _tidy_connections() -> None:
    """Keep the connections for the next job's call, unless they are suspect or belong to Django's pool."""
    for connection in connections.all(initialized_only=True):
        connection.queries_log.clear()
        if connection.errors_occurred or isolation.is_pooled(connection):
            with suppress(Exception):
                connection.close()
