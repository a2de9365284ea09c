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
from enum import Enum, auto
from functools import partial
from itertools import dropwhile
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Any

from asgiref.sync import SyncToAsync
from django.utils.translation import gettext as _

from django_sched import conf, limits
from django_sched.actions.kinds import report_cancelled, task_names
from django_sched.executors import capture, isolation, wire
from django_sched.executors.execute import execute, execute_async, log_failure, runs_on_loop, traceback_text
from django_sched.executors.messages import Job, News, Order, Outcome, SharedLimits, error_text
from django_sched.executors.shared_threads import AsyncDatabase, OrmCalls, Threads
from django_sched.rules.states import Reason
from django_sched.runtime.context import Interrupted

_WATCH_SECONDS = 0.2
_POLL_SECONDS = 0.01
_POOL_THREADS = ("ThreadPoolExecutor", "asyncio", "django_sched", "sentry")
_OWN_MODULES = ("django_sched.", "threading", "asyncio.", "concurrent.", "asgiref.")

_running: contextvars.ContextVar["RunningJob | None"] = contextvars.ContextVar("running", default=None)


class Creator(Enum):
    """Whose code created a task. That says whether other runs may depend on it, as on a shared client's."""

    JOB = auto()
    """The action's own function. They do not."""
    PROJECT = auto()
    """Other code of the project. They may."""
    LIBRARY = auto()
    """An installed library, which ends its own tasks."""


class RunningJob(isolation.JobThreads):
    stopped = ended = False
    returned = False
    """Whether an async job's own code has ended. The tasks and calls that it started may not have."""
    waits_for_neighbours = False
    task: "asyncio.Task[None] | None" = None
    orm: OrmCalls | None = None

    def __init__(self, slot: int, job: Job, status: wire.SharedStatus) -> None:
        super().__init__()
        self.slot, self.job, self._status = slot, job, status
        self.children: dict[asyncio.Task[Any], Creator] = {}
        """The tasks that it has started, and that have not ended."""
        self.loop_calls: set[Future[Any]] = set()
        """Its unfinished calls of `asyncio.to_thread` and the like."""

    def enter(self) -> None:
        """Make it the job of the present context."""
        _running.set(self)
        isolation.current_threads.set(self)

    def children_of(self, *creators: Creator) -> "list[asyncio.Task[Any]]":
        return [task for task, creator in self.children.items() if creator in creators and not task.done()]

    def cancel(self) -> None:
        """On the event loop. It may have handed a thread another call since it was told to stop."""
        if self.task and not self.returned:
            self.interrupt()
            self.task.cancel()

    def waits_for_others(self) -> bool:
        """Whether it waits for one of asyncio's locks, events or queues."""
        for task in filter(None, [self.task, *self.children.copy()]):
            modules = [_module(frame) for frame in _awaits(task.get_coro())]
            waits_for_socket = any(module.startswith("anyio._backends") for module in modules)
            if modules and modules[-1] in ("asyncio.locks", "asyncio.queues") and not waits_for_socket:
                return True
        return False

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
        self._capture = capture.SharedCapture(ends.output, _current_run_id)
        self._threads = Threads(shared.threads)
        self._database = AsyncDatabase()
        self._database.install()
        self._lock = threading.Lock()
        """Held to stop a job and to end one, so that the pool hears of the two in order."""
        self._jobs: dict[int, RunningJob] = {}
        self._news: SimpleQueue[tuple[int, int, Any]] = SimpleQueue()
        self._is_async: bool | None = None
        self._closing = self._retired = False
        self._flusher: threading.Thread | None = None
        self._connections_reported = (0, 0)
        self._first_memory = wire.peak_memory()
        self._context = contextvars.copy_context()

        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(_make_task)
        self._loop.set_default_executor(others := _LoopExecutor(shared.threads, self._database))
        SyncToAsync.single_thread_executor = _OrmExecutor(self._database, others)
        self._loop_answered = True
        self._blocker: RunningJob | None = None
        self._blocked_since = 0.0
        self._blocker_interrupted_at: float | None = None

        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.signal(signal.SIGUSR2, _interrupt_if_stopped)
        wire.set_up_signals(ends.status)

    def serve(self) -> None:
        for work in (self._read_orders, self._send_news):
            threading.Thread(target=_or_exit, args=[work], name="django_sched.worker", daemon=True).start()
        self._threads.run([lambda: None])  # a process that can have no thread must fail before it is ready
        self._channel.send(self._pid)
        while not self._closing:
            # These come from a task that a job started. The job sees them too.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
        wire.finalize()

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
                elif order == Order.RETIRED:
                    self._retired = True
                else:
                    self._database.set_limit(value)
                    self._report_connections()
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

    def _report_connections(self) -> None:
        with self._lock:
            if (now := (self._database.limit, self._database.in_use)) != self._connections_reported:
                self._connections_reported = now
                self._news.put((News.CONNECTIONS, 0, now))

    # Running jobs.

    def _accept(self, jobs: list[RunningJob]) -> None:
        self._jobs.update({running.job.run_id: running for running in jobs})
        if self._is_async:
            self._loop.call_soon_threadsafe(self._start_tasks, jobs, context=self._context)
        else:
            self._threads.run([partial(self._run_on_thread, running) for running in jobs])

    def _run_on_thread(self, running: RunningJob) -> None:
        outcome, context = None, contextvars.copy_context()
        with suppress(Interrupted):
            outcome = context.run(running.interruptible(partial(self._call, running)))
        if os.getpid() != self._pid:  # the job forked, and its child came back here
            os._exit(bool(outcome and outcome.reason))
        if self._is_async and not (outcome or running.stopped):
            self._accept([running])
            return
        context.run(isolation.reset_connections, close=running.stopped)
        if running.started and not running.stopped:
            context.run(_report_threads, running)
        while running.stopped and running.working:
            time.sleep(_POLL_SECONDS)
        self._end(running, outcome)

    def _call(self, running: RunningJob) -> Outcome | None:
        """Call a plain job. The first jobs come here in any case, as an import must not block the loop."""
        if running.stopped:
            return None
        running.enter()
        if not self._is_async:
            self._status.begin(running.slot)
        if self._is_async is None:
            self._is_async = runs_on_loop(running.job)
            self._news.put((News.IS_ASYNC, 0, self._is_async))
        if self._is_async:
            self._status.clear(running.slot)
            return None
        return execute(running.job, running.report_progress, running.log_failure, shared=True)

    def _start_tasks(self, jobs: list[RunningJob]) -> None:
        for running in jobs:
            asyncio.Task(self._run_as_task(running), loop=self._loop)

    async def _run_as_task(self, running: RunningJob) -> None:
        outcome = None
        running.enter()
        try:
            running.task = asyncio.current_task()
            if not running.stopped:
                self._status.begin(running.slot)
                outcome = await execute_async(running.job, running.report_progress, running.log_failure)
        except (asyncio.CancelledError, Interrupted) as error:
            if not running.stopped:  # by its own code, or by another job's
                outcome = _cancelled(running.job, error)
        running.returned = True
        if running.children:
            await self._end_tasks(running)
        while running.loop_calls or (running.stopped and running.working):
            await _pause()
        while running.orm and (ending := running.orm.end()):
            with suppress(asyncio.CancelledError):
                await asyncio.wrap_future(ending)
        self._end(running, outcome)

    async def _end_tasks(self, running: RunningJob) -> None:
        """Cancel the tasks that the job did not await, as `asyncio.run` does, but break no shared client."""
        if running.children_of(Creator.JOB, Creator.PROJECT):
            self._news.put((News.RETIRING, 0, None))  # later runs get a new process, with new clients
            await _cancel_tasks(running, Creator.JOB)
            running.waits_for_neighbours = not running.stopped
            while running.waits_for_neighbours and running.children_of(Creator.PROJECT):
                if self._retired and all(each.returned for each in list(self._jobs.values())):
                    break
                await _pause()
            running.waits_for_neighbours = False
            await _cancel_tasks(running, Creator.JOB, Creator.PROJECT)
        if tasks := running.children_of(Creator.LIBRARY):
            sentence = _("A library's background tasks go on, since other runs may need them: %s.")
            print(sentence % task_names(tasks), file=sys.stderr)

    def _end(self, running: RunningJob, outcome: Outcome | None) -> None:
        if running.in_transaction:  # only the end of this process is sure to release its locks
            self._news.put((News.RETIRING, 0, None))
        fields = outcome and running.checked(outcome).pack()
        with self._lock:
            running.ended, running.task = True, None
            del self._jobs[running.job.run_id]
            self._news.put((News.ENDED, running.job.run_id, None if running.stopped else fields))

    # Stopping jobs.

    def _stop(self, run_id: int) -> None:
        with self._lock:
            if not (running := self._jobs.get(run_id)):
                return
            if running.waits_for_neighbours:  # it ended in time, so it keeps its outcome
                running.waits_for_neighbours = False
                return
            running.stopped = True
            self._news.put((News.STOPPING, run_id, self._where(running)))
            if running.interrupt():
                self._news.put((News.RETIRING, 0, None))  # this may leave a library's state half changed
            if running.task:
                self._loop.call_soon_threadsafe(running.cancel)

    def _where(self, running: RunningJob) -> str:
        threads = sys._current_frames()
        frames: list[FrameType] = []
        if running is self._job_on_loop():
            frames += _calls(threads.get(threading.main_thread().ident or 0))
        elif running.task:
            frames += _awaits(running.task.get_coro())
        for thread in list(running.working)[:1]:
            frames += _calls(threads.get(thread))
        lines = traceback.StackSummary.extract((frame, frame.f_lineno or 0) for frame in frames).format()
        return "Traceback (most recent call last):\n" + "".join(lines) if lines else ""

    def _job_on_loop(self) -> RunningJob | None:
        """The job whose code the event loop is running at this moment."""
        task = asyncio.current_task(self._loop)
        jobs = list(self._jobs.values()) if task else []
        return next((job for job in jobs if task is job.task or task in job.children), None)

    def _watch(self, now: float) -> None:
        growth = wire.peak_memory() - self._first_memory
        if growth >= limits.WORKER_GROWTH_BYTES or not self._capture.is_intact():
            self._news.put((News.RETIRING, 0, None))
        if self._is_async and self._jobs:
            self._watch_loop(now)
            self._database.break_deadlock()
        self._database.cursors.close_if_unused()
        self._report_connections()
        may_be_killed = any(running.stopped for running in list(self._jobs.values()))
        if may_be_killed and not (self._flusher and self._flusher.is_alive()):
            seconds = conf.get().kill_grace.total_seconds() / 2
            self._flusher = threading.Thread(target=capture.flush, args=[seconds], daemon=True)
            self._flusher.start()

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

    def __init__(self, database: AsyncDatabase, others: ThreadPoolExecutor) -> None:
        super().__init__(1)
        self._database, self._others = database, others

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        running = _running.get()
        if not (running and running.task):  # from a background task
            return self._others.submit(call, *args, **kwargs)
        running.orm = running.orm or OrmCalls(self._database, running.waits_for_others)
        return running.orm.submit(running.interruptible(partial(call, *args, **kwargs)))


class _LoopExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread` and the like. A run has not ended while such a call goes on."""

    def __init__(self, threads: int, database: AsyncDatabase) -> None:
        super().__init__(threads)
        self._database = database

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call, running = partial(call, *args, **kwargs), _running.get()
        request = partial(self._database.as_request, running.interruptible(call) if running else call)
        # Submitted in no job's context, so that an interruption cannot cut the closing of connections short.
        submit = partial(super().submit, contextvars.copy_context().run, request)
        future: Future[Any] = contextvars.Context().run(submit)
        if running and not running.returned:
            running.loop_calls.add(future)
            future.add_done_callback(running.loop_calls.discard)
        return future


def _make_task(loop: Any, coroutine: Any, /, **options: Any) -> "asyncio.Task[Any]":
    task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
    context = options.get("context")
    if running := (_running.get() if context is None else context.get(_running)):
        running.children[task] = _creator(sys._getframe(1), running.job.path)
        task.add_done_callback(running.children.pop)
    return task


def _creator(frame: FrameType, action: str) -> Creator:
    while frame.f_back and _module(frame).startswith("asyncio."):
        frame = frame.f_back
    module = _module(frame)
    if f"{module}.{frame.f_code.co_qualname.partition('.')[0]}" == action:
        return Creator.JOB
    is_installed = "-packages" in frame.f_code.co_filename and module.split(".")[0] != action.split(".")[0]
    return Creator.LIBRARY if is_installed or _is_ours(frame) else Creator.PROJECT


async def _cancel_tasks(running: RunningJob, *creators: Creator) -> None:
    while tasks := running.children_of(*creators):
        if not running.stopped:
            report_cancelled(tasks)
        for task in tasks:
            task.cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.gather(*tasks, return_exceptions=True)


async def _pause() -> None:
    with suppress(asyncio.CancelledError):  # by a job that cancels every task
        await asyncio.sleep(_POLL_SECONDS)


def _report_threads(running: RunningJob) -> None:
    if any(not thread.name.startswith(_POOL_THREADS) for thread in running.started.copy()):
        print(_("The job left a thread running. It is killed when this process ends."), file=sys.stderr)


def _cancelled(job: Job, error: BaseException) -> Outcome:
    """The outcome of a job whose task was cancelled by the project's own code."""
    text = error_text(_("The job's task was cancelled."), traceback_text(error))
    return Outcome(job, Reason.ERROR.value, datetime.now(UTC), timedelta(), text)


def _current_run_id() -> int | None:
    running = _running.get()
    return running.job.run_id if running and not running.ended else None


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
    # Further out than these two modules, a fork has its parent's frames.
    while frame and _module(frame) not in (__name__, isolation.__name__):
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
    return _module(frame).startswith(_OWN_MODULES)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
