"""The threads of a shared worker: those that run plain jobs, and those that serve async jobs' ORM calls."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from django.db import connections

from django_sched.executors import cleanup

_IDLE_SECONDS = 1.0

_chunked_cursors = threading.local()
_last_served = threading.local()


class Threads:
    """Calls functions on up to `limit` threads. An idle thread soon ends, and closes its connections.

    Unlike `ThreadPoolExecutor`, it wakes one thread at a time. That one can go on only when the others
    wait for something, so a batch of quick calls is made in a row, with no switch between threads.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._calls: deque[Callable[[], object]] = deque()
        self._idle: list[threading.Lock] = []
        self._count = 0
        self._waking = False

    def run(self, calls: Iterable[Callable[[], object]]) -> None:
        with self._lock:
            self._calls.extend(calls)
            self._wake_one()

    def _wake_one(self) -> None:
        if self._waking or not self._calls:
            return
        if self._idle:
            self._idle.pop().release()
        elif self._count < self.limit:
            try:
                threading.Thread(target=self._serve, name="django_sched.job", daemon=True).start()
            except RuntimeError:  # the system allows no more, so the calls wait for those that there are
                if self._count:
                    return
                raise
            self._count += 1
        else:
            return
        self._waking = True

    def _serve(self) -> None:
        cleanup.open_caches()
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
                if self._count > self.limit:
                    self._count -= 1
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
            self._count -= 1
            return False


def raise_in_thread(thread: int, exception: type[BaseException]) -> None:
    """The thread raises it when it next runs Python code. A call that waits in C is not cut short."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(exception))


class OrmCalls:
    """Makes one async job's `sync_to_async` calls, one at a time, on threads that it shares with other jobs.

    The job keeps a thread to itself only while it has left something on the thread's connections.
    """

    def __init__(self, threads: Threads) -> None:
        self.thread: int | None = None
        """The thread that is making one of its calls."""
        self._threads = threads
        self._lock = threading.Lock()
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._has_thread = False

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._calls.put((future, call))
            if not self._has_thread:
                self._has_thread = True
                self._threads.run([self._serve])
        return future

    def end(self) -> Future[Any] | None:
        """Give back any thread that the job still has. The future says whether its work was uncommitted."""
        return self.submit(_reset) if self._has_thread else None

    def _serve(self) -> None:
        _track_chunked_cursors()
        if getattr(_last_served, "job", None) is not self:
            _last_served.job = self
            for connection in connections.all(initialized_only=True):
                connection.health_check_done = False  # so Django checks it before its next use
        while True:
            future, call = self._calls.get()
            result = error = None
            if wanted := future.set_running_or_notify_cancel():
                self.thread = threading.get_ident()
                try:
                    result = call()
                except BaseException as raised:
                    error = raised
                self.thread = None
            keep = _connections_are_in_use()
            with self._lock:
                keep = self._has_thread = keep or not self._calls.empty()
            if wanted:
                future.set_result(result) if error is None else future.set_exception(error)
            if not keep:
                return _tidy_connections()


def _track_chunked_cursors() -> None:
    """Note the cursors of `aiterator()`, which stay open from one call to the next."""

    def tracking(make: Callable[[], Any]) -> Callable[[], Any]:
        def chunked_cursor() -> Any:
            _chunked_cursors.open.add(cursor := make())
            return cursor

        return chunked_cursor

    _chunked_cursors.open = weakref.WeakSet()
    for connection in connections.all():
        if "chunked_cursor" not in vars(connection):
            vars(connection)["chunked_cursor"] = tracking(connection.chunked_cursor)


def _connections_are_in_use() -> bool:
    return bool(_chunked_cursors.open) or any(map(cleanup.is_in_use, connections.all(initialized_only=True)))


def _reset() -> bool:
    _chunked_cursors.open.clear()
    return cleanup.end_job_on_thread()


def _tidy_connections() -> None:
    """Keep the connections for the next job's call, unless they are suspect or belong to Django's pool."""
    for connection in connections.all(initialized_only=True):
        connection.queries_log.clear()
        if connection.errors_occurred or connection.settings_dict["OPTIONS"].get("pool"):
            with suppress(Exception):
                connection.close()
