"""A shared worker: it runs many jobs of one action at once, async ones as tasks and plain ones on threads.

The main thread runs the event loop. Two others read the pool's orders and send it news, so that both go on
while a job blocks the loop.
"""

import asyncio
import contextvars
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import dropwhile
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any

from asgiref.sync import SyncToAsync
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import actions, conf, limits
from django_sched.executors import cleanup, process, wire
from django_sched.executors.capture import SharedCapture
from django_sched.executors.execute import (
    Interrupted,
    execute,
    execute_async,
    log_failure,
    runs_on_loop,
    traceback_text,
)
from django_sched.executors.messages import Job, News, Order, Outcome, SharedLimits
from django_sched.executors.text import error_text
from django_sched.executors.threads import OrmCalls, Threads, raise_in_thread
from django_sched.rules.states import Reason
from django_sched.runtime.transactions import UncommittedWork

_WATCH_SECONDS = 0.2
_OWN_MODULES = ("django_sched.", "threading", "asyncio.", "concurrent.", "asgiref.")

_running: contextvars.ContextVar["RunningJob | None"] = contextvars.ContextVar("running", default=None)


class RunningJob:
    stopped = ended = False
    thread: int | None = None
    task: "asyncio.Task[None] | None" = None
    orm: OrmCalls | None = None

    def __init__(self, slot: int, job: Job, status: wire.SharedStatus) -> None:
        self.slot, self.job, self._status = slot, job, status
        self.children: set[asyncio.Task[Any] | Future[Any]] = set()
        """The tasks, and the calls in the loop's own threads, that it has started and that have not ended."""

    def add_child(self, child: "asyncio.Task[Any] | Future[Any]") -> None:
        self.children.add(child)
        child.add_done_callback(self.children.discard)

    def report_progress(self, done: int, total: int | None) -> None:
        if not self.ended:
            self._status.report(self.slot, done, total)

    def log_failure(self, job: Job, error: BaseException) -> None:
        if not self.stopped:
            token = _running.set(None)  # so that console handlers write to the scheduler's console
            with suppress(Exception):
                log_failure(job, error)
            _running.reset(token)


class SharedWorker:
    def __init__(self, ends: wire.Ends, channel: wire.Channel, shared: SharedLimits) -> None:
        self._channel, self._pid = channel, os.getpid()
        self._status = wire.SharedStatus(ends.status)
        self._capture = SharedCapture(ends.output, _current_slot)
        self._threads = Threads(shared.threads)
        self._lock = threading.Lock()
        """Held to stop a job and to end one, so that a stop never reaches the next job."""
        self._jobs: dict[int, RunningJob] = {}
        self._news: SimpleQueue[tuple[int, int, Any]] = SimpleQueue()
        self._is_async: bool | None = None
        self._closing = False
        self._first_memory = process.peak_memory()
        self._context = contextvars.copy_context()

        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(_make_task)
        self._loop.set_default_executor(_LoopExecutor(shared.threads))
        SyncToAsync.single_thread_executor = _OrmExecutor(self._threads)
        self._loop_answered = True
        self._blocker: RunningJob | None = None
        self._blocked_since = 0.0
        self._blocker_interrupted_at: float | None = None

        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGUSR2, _interrupt_if_stopped)
        process.set_up_signals(ends.status)

    def serve(self) -> None:
        for work in (self._read_orders, self._send_news):
            threading.Thread(target=_or_exit, args=[work], name="django_sched.worker", daemon=True).start()
        self._threads.run([lambda: None])  # a process that can have no thread must fail before it is ready
        self._channel.send(self._pid)
        while not self._closing:
            with suppress(
                SystemExit, KeyboardInterrupt
            ):  # from a task that a job started; the job sees it too
                self._loop.run_forever()
        process.finalize()

    def _read_orders(self) -> None:
        with suppress(EOFError):
            while True:
                order, value = self._channel.receive()
                if order == Order.RUN:
                    self._accept(
                        [RunningJob(slot, Job.unpack(fields), self._status) for slot, fields in value]
                    )
                elif order == Order.STOP:
                    self._stop(value)
                else:
                    self._threads.limit = value
        self._closing = True
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _send_news(self) -> None:
        watch_at = 0.0
        while True:
            news = []
            with suppress(Empty):
                news.append(self._news.get(timeout=_WATCH_SECONDS))
            news += [self._news.get() for _count in range(self._news.qsize())]
            if (now := time.monotonic()) >= watch_at:
                watch_at = now + _WATCH_SECONDS
                self._watch(now)
            if news or self._jobs:  # an empty list shows that this process is not stuck
                self._channel.send(news)

    # Running jobs.

    def _accept(self, jobs: list[RunningJob]) -> None:
        self._jobs.update({running.slot: running for running in jobs})
        if self._is_async:
            self._loop.call_soon_threadsafe(self._start_tasks, jobs, context=self._context)
        else:
            self._threads.run([partial(self._run_on_thread, running) for running in jobs])

    def _run_on_thread(self, running: RunningJob) -> None:
        outcome, context = None, contextvars.copy_context()
        with suppress(Interrupted):
            try:
                running.thread = threading.get_ident()
                if not running.stopped:
                    outcome = context.run(self._call, running)
            finally:
                self._leave_thread(running)
        if os.getpid() != self._pid:  # the job forked, and its child came back here
            os._exit(bool(outcome and outcome.reason))
        if self._is_async and not (outcome or running.stopped):
            self._accept([running])
            return
        if context.run(cleanup.end_job_on_thread) and outcome:
            outcome = cleanup.as_uncommitted(outcome)
        self._end(running, outcome)

    def _call(self, running: RunningJob) -> Outcome | None:
        """Call a plain job. The first jobs come here in any case, as an import must not block the loop."""
        _running.set(running)
        if not self._is_async:
            self._status.begin(running.slot)
        if self._is_async is None:
            self._is_async = _is_async(running.job)
            self._news.put((News.IS_ASYNC, 0, self._is_async))
        if self._is_async:
            self._status.clear(running.slot)
            return None
        return execute(running.job, running.report_progress, running.log_failure, shared=True)

    def _leave_thread(self, running: RunningJob) -> None:
        with self._lock:
            running.thread = None
        if running.stopped:
            time.sleep(0)  # an interruption that is on its way arrives by now

    def _start_tasks(self, jobs: list[RunningJob]) -> None:
        for running in jobs:
            asyncio.Task(self._run_as_task(running), loop=self._loop)

    async def _run_as_task(self, running: RunningJob) -> None:
        outcome = None
        _running.set(running)
        try:
            running.task = asyncio.current_task()
            if not running.stopped:
                self._status.begin(running.slot)
                outcome = await execute_async(running.job, running.report_progress, running.log_failure)
        except (asyncio.CancelledError, Interrupted) as error:
            if not running.stopped:  # by its own code, or by another job's
                outcome = _cancelled(running.job, error)
        # After a success they stay, since a client that the runs share may have started them.
        must_stop = running.stopped or (outcome and outcome.reason == Reason.ERROR)
        if must_stop and any(isinstance(child, asyncio.Task) for child in list(running.children)):
            self._news.put((News.RETIRING, 0, None))  # such a client would be broken now
        while must_stop and running.children:
            with suppress(asyncio.CancelledError):
                await _cancel_and_wait(running.children)
        while running.orm and (ending := running.orm.end()):
            with suppress(asyncio.CancelledError):
                if await asyncio.wrap_future(ending) and outcome:
                    outcome = cleanup.as_uncommitted(outcome)
        self._end(running, outcome)

    def _end(self, running: RunningJob, outcome: Outcome | None) -> None:
        fields = outcome and outcome.pack()
        with self._lock:
            running.ended, running.task = True, None
            del self._jobs[running.slot]
            self._news.put((News.ENDED, running.slot, None if running.stopped else fields))

    # Stopping jobs.

    def _stop(self, slot: int) -> None:
        with self._lock:
            if not (running := self._jobs.get(slot)):
                return
            running.stopped = True
            self._news.put((News.STOPPING, slot, self._where(running)))
            if running.thread:
                self._news.put((News.RETIRING, 0, None))  # this may leave a library's state half changed
                raise_in_thread(running.thread, Interrupted)
            elif running.task:
                self._loop.call_soon_threadsafe(running.task.cancel)

    def _where(self, running: RunningJob) -> str:
        threads = sys._current_frames()
        frames: list[FrameType] = []
        if running is self._job_on_loop():
            frames += _calls(threads.get(threading.main_thread().ident or 0))
        elif running.task:
            frames += _awaits(running.task.get_coro())
        frames += _calls(threads.get(running.thread or (running.orm and running.orm.thread) or 0))
        lines = traceback.StackSummary.extract((frame, frame.f_lineno or 0) for frame in frames).format()
        return "Traceback (most recent call last):\n" + "".join(lines) if lines else ""

    def _job_on_loop(self) -> RunningJob | None:
        """The job whose code the event loop is running at this moment."""
        task = asyncio.current_task(self._loop)
        jobs = list(self._jobs.values()) if task else []
        return next((job for job in jobs if task is job.task or task in job.children), None)

    def _watch(self, now: float) -> None:
        growth = process.peak_memory() - self._first_memory
        if growth >= limits.WORKER_GROWTH_BYTES or not self._capture.is_intact():
            self._news.put((News.RETIRING, 0, None))
        if self._is_async and self._jobs:
            self._watch_loop(now)

    def _watch_loop(self, now: float) -> None:
        """Interrupt a stopped job that blocks the loop, and give up a loop that stays blocked."""
        blocker = None if self._loop_answered else self._job_on_loop()
        if self._loop_answered or blocker is not self._blocker:
            self._blocker, self._blocked_since, self._blocker_interrupted_at = blocker, now, None
        if self._loop_answered:
            self._loop_answered = False
            self._loop.call_soon_threadsafe(setattr, self, "_loop_answered", True)
            return
        give_up_at = self._blocked_since + limits.BLOCKED_LOOP.total_seconds()
        if blocker and blocker.stopped:
            if self._blocker_interrupted_at is None:
                self._blocker_interrupted_at = now
                self._news.put((News.RETIRING, 0, None))
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                return
            give_up_at = self._blocker_interrupted_at + conf.get().kill_grace.total_seconds()
        if now >= give_up_at and len(self._jobs) > 1:
            self._news.put((News.BLOCKED, 0, self._where(blocker) if blocker else ""))


class _OrmExecutor(ThreadPoolExecutor):
    """Takes the place of asgiref's one thread for all `sync_to_async` calls, where jobs would queue."""

    def __init__(self, threads: Threads) -> None:
        super().__init__(1)
        self._orm_threads = threads

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        running = _running.get()
        if not (running and running.task):
            return super().submit(call, *args, **kwargs)
        running.orm = running.orm or OrmCalls(self._orm_threads)
        return running.orm.submit(partial(call, *args, **kwargs))


class _LoopExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread` and the like. A job has not stopped while such a call goes on."""

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(contextvars.copy_context().run, _as_request, partial(call, *args, **kwargs))
        if running := _running.get():
            running.add_child(future)
        return future


def _as_request(call: Callable[[], Any]) -> Any:
    """Make a call, and leave nothing on the thread's connections for the next, which may be another job's."""
    try:
        result = call()
    finally:
        uncommitted = cleanup.end_job_on_thread()
    if uncommitted:
        raise UncommittedWork
    return result


def _make_task(loop: Any, coroutine: Any, /, **options: Any) -> "asyncio.Task[Any]":
    task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
    if running := _running.get():
        running.add_child(task)
    return task


async def _cancel_and_wait(children: "set[asyncio.Task[Any] | Future[Any]]") -> None:
    for child in (waiting := list(children)):
        child.cancel()
    await asyncio.gather(*map(asyncio.wrap_future, waiting), return_exceptions=True)
    children.difference_update(waiting)


def _cancelled(job: Job, error: BaseException) -> Outcome:
    """The outcome of a job whose task was cancelled by the project's own code."""
    text = error_text(_("The job's task was cancelled."), traceback_text(error))
    return Outcome(job, Reason.ERROR.value, datetime.now(UTC), timedelta(), text)


def _is_async(job: Job) -> bool:
    try:
        return runs_on_loop(actions.resolve(job.path))
    except ValidationError:  # `execute` reports it
        return False


def _current_slot() -> int | None:
    running = _running.get()
    return running.slot if running and not running.ended else None


def _interrupt_if_stopped(number: int, frame: FrameType | None) -> None:
    """A signal handler runs in the context of the task that it interrupts."""
    if (running := _running.get()) and running.stopped and not running.ended:
        raise Interrupted


def _or_exit(work: Callable[[], None]) -> None:
    """Without this thread no job would be reported, so its failure ends the process."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _calls(frame: FrameType | None) -> list[FrameType]:
    """A thread's frames from the job's code inward."""
    frames = []
    while frame and frame.f_globals is not globals():  # further out, a fork has its parent's frames
        frames.append(frame)
        frame = frame.f_back
    return list(dropwhile(_is_ours, reversed(frames)))


def _awaits(coroutine: Any) -> list[FrameType]:
    """A waiting coroutine's frames from the job's code inward."""
    frames = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        frames.append(frame)
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return list(dropwhile(_is_ours, frames))


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_OWN_MODULES)
