"""Follows the work that a job hands to other threads, so that stopping the job stops that too.

`sync_to_async`, `asyncio.to_thread` and a job's own pools all go through `ThreadPoolExecutor.submit`.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from django_sched.executors import sessions
from django_sched.runtime.exceptions import Interrupted
from django_sched.runtime.transactions import job_connections

T = TypeVar("T")

current: ContextVar["JobThreads | None"] = ContextVar("job_threads", default=None)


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


def watch_threads() -> None:
    """From now on, the pool calls and the threads that a job starts belong to its `JobThreads`."""
    pool_submit, thread_start = ThreadPoolExecutor.submit, threading.Thread.start

    def submit(pool: ThreadPoolExecutor, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if job := current.get():
            return pool_submit(pool, job.interruptible(partial(call, *args, **kwargs)))
        return pool_submit(pool, call, *args, **kwargs)

    def start(thread: threading.Thread) -> None:
        if job := current.get():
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
            if sessions.reset(close=True, skip=closed_by_job or ()):
                job.left_uncommitted = True
            vars(thread).pop("run", None)  # a cycle

    vars(thread)["run"] = MethodType(run_and_close, thread)  # a method, because Sentry wraps it as one
