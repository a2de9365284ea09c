"""A worker process: it takes one job at a time from its pool, and answers with the outcome.

All its jobs are of one action. A management command has the process to itself, for one run.
"""

import contextvars
import os
import signal
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from types import FrameType

from django.db import close_old_connections
from django.utils.translation import gettext as _

from django_sched import conf, limits
from django_sched.actions import COMMAND_PREFIX
from django_sched.executors import capture, isolation, wire
from django_sched.executors.execute import execute, log_failure, traceback_text
from django_sched.executors.messages import AfterJob, Job, Outcome, error_text
from django_sched.rules.states import Reason
from django_sched.runtime.context import Interrupted

if sys.platform != "win32":
    import resource

_MUCH_MEMORY = 16 * 1024 * 1024


class ProcessWorker:
    def __init__(self, directory: str, ends: wire.Ends, channel: wire.Channel) -> None:
        self._directory, self._channel = directory, channel
        self._pid = os.getpid()
        self._status = wire.SharedStatus(ends.status)
        self._report_progress = partial(self._status.report, 0)
        self._capture = capture.Capture(ends.output)
        self._in_job = self._interrupted = self._connected = False
        self._jobs = 0
        self._threads = isolation.JobThreads()

        self._handler = self._interrupt
        signal.signal(signal.SIGUSR1, self._handler)
        wire.set_up_signals(ends.status)

        self._first_memory = wire.peak_memory()
        self._first_children = _children_usage()

    def serve(self) -> None:
        with suppress(EOFError, ConnectionError):
            self._channel.send(self._pid)
            while True:
                fields = self._channel.receive()
                if fields is None:  # the pool wants back what this worker holds
                    if self._growth() > _MUCH_MEMORY:
                        break
                    isolation.close_connections()
                    continue
                job = Job.unpack(fields)
                self._prepare()
                self._status.begin(0)  # if the worker dies before this, the job goes to another
                # The active time zone and language are context variables, so they end with the job.
                outcome = contextvars.copy_context().run(self._run, job)
                if self._interrupted:  # the pool kills this process as soon as it has answered
                    capture.flush(conf.get().kill_grace.total_seconds() / 2)
                if job.path.startswith(COMMAND_PREFIX):
                    self._channel.send((outcome.pack(), AfterJob.EXITING.value, True))
                    return
                self._channel.send((outcome.pack(), self._clean_up().value, self._capture.has_unread()))
        wire.finalize()

    def _prepare(self) -> None:
        os.chdir(self._directory)
        if self._connected:  # they may have grown too old while this worker was idle
            close_old_connections()

    def _run(self, job: Job) -> Outcome:
        self._jobs += 1
        self._threads = isolation.JobThreads()
        isolation.current_threads.set(self._threads)
        try:
            self._in_job = True
            if self._interrupted:
                raise Interrupted
            outcome = execute(job, self._report_progress, self._log_failure, own_process=True)
            signal.alarm(0)
            if os.getpid() != self._pid:  # the job forked, and its child came back here
                os._exit(bool(outcome.reason))
            self._connected = isolation.reset_connections()
            if job.path.startswith(COMMAND_PREFIX):
                wire.finalize()  # as part of the run, within its time limit
            self._in_job = False
        except Interrupted as interruption:
            if job.path.startswith(COMMAND_PREFIX):
                wire.finalize()
            # The pool knows the real reason and times.
            where = error_text(traceback_text(interruption))
            return Outcome(job, Reason.INTERRUPTED.value, datetime.now(UTC), timedelta(), where)
        return self._threads.checked(outcome)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True
        if self._in_job:
            self._in_job = False
            self._threads.interrupt()
            raise Interrupted

    def _log_failure(self, job: Job, error: BaseException) -> None:
        if not self._interrupted:
            with self._capture.suspended(), suppress(Exception):
                log_failure(job, error)

    def _clean_up(self) -> AfterJob:
        """A worker that the job has changed in a way that cannot be reset is replaced."""
        if not self._interrupted and self._has_new_threads():
            print(
                _("The job left a thread running. It is killed unless it ends within KILL_GRACE."),
                file=sys.stderr,
            )
            return AfterJob.EXITING
        growth = self._growth()
        if (
            self._interrupted
            or self._jobs >= limits.WORKER_JOBS
            or growth >= limits.WORKER_GROWTH_BYTES
            or not self._capture.is_intact()
            or signal.getsignal(signal.SIGUSR1) is not self._handler
            or _has_children()
            or _children_usage() != self._first_children  # an ended child may have left its own children
        ):
            return AfterJob.EXITING
        return AfterJob.HOLDING if self._connected or growth > _MUCH_MEMORY else AfterJob.IDLE

    def _growth(self) -> int:
        return wire.peak_memory() - self._first_memory

    def _has_new_threads(self) -> bool:
        """Whether the job left a thread running, other than the daemon threads that libraries keep."""
        threads = [each for each in self._threads.started.copy() if not each.daemon]
        if threads:
            threads[-1].join(0.02)  # an async job's own thread ends just after the job
        return any(thread.is_alive() for thread in threads)


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def _children_usage() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
