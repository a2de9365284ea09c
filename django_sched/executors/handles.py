"""The pool's hold on its processes: the launcher, and each worker with the job that it has."""

import math
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.durations import format_duration
from django_sched.executors import launcher, project, wire
from django_sched.executors.messages import Job, Outcome, Snapshot
from django_sched.executors.text import Output, error_text
from django_sched.states import Reason

_PIPE_BYTES = 1024 * 1024  # the most that a pipe can hold


def time_limit(job: Job) -> timedelta | None:
    return limits.CALLBACK_TIME if job.is_callback else job.timeout


def stop_sentence(job: Job, reason: str) -> str:
    if reason == Reason.TIMEOUT:
        limit = format_duration(time_limit(job) or timedelta())
        return _("The job was stopped at its time limit of %(limit)s.") % {"limit": limit}
    if reason == Reason.CANCELLED:
        return _("The run was cancelled.")
    if reason == Reason.LOST:
        return _("The job was stopped, because its scheduler had been given up for lost.")
    return _("The job was stopped, because its scheduler was shutting down.")


def crash_sentence(exit_code: int | None) -> str:
    if exit_code is None:
        return _("The worker process died.")
    if exit_code >= 0:
        return _("The worker process exited with code %(code)d.") % {"code": exit_code}
    name = next((known.name for known in signal.Signals if known == -exit_code), -exit_code)
    if -exit_code == signal.SIGKILL:
        return _("The worker process was killed by SIGKILL, perhaps for lack of memory.")
    return _("The worker process was killed by signal %(name)s.") % {"name": name}


class LauncherHandle:
    def __init__(self, description: bytes, preload: bool) -> None:
        self.boot_error = ""
        with ExitStack() as given_away:
            control, their_control = wire.socket_pair()
            given_away.callback(os.close, their_control)
            self._lifeline, their_lifeline = wire.socket_pair()
            given_away.callback(os.close, their_lifeline)
            given_away.callback(os.close, stored := project.store(description))
            descriptors = (their_control, their_lifeline, stored)
            arguments, environment = launcher.command("launch", *descriptors, preload)
            # In its own session, it and its workers get no signal that is meant for the scheduler's group.
            self.process = subprocess.Popen(
                arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.channel = wire.Channel(control)

    def close(self) -> None:
        wire.kill_group(self.process.pid)
        self.process.wait()
        self.channel.socket.close()
        self._lifeline.close()


class WorkerHandle:
    def __init__(self, parent: LauncherHandle, serial: int) -> None:
        self.parent = parent
        self.pid = 0
        """Known once the worker is ready."""
        self.deadline = math.inf
        """When the pool must next look at this worker."""
        self.leaving = False
        self.killed_at: float | None = None
        self.exit_code: int | None = None
        self.job: Job | None = None
        self.stop_reason = self.where = ""
        self.unsent = b""
        self.output = Output()
        with ExitStack() as given_away, ExitStack() as on_failure:
            ours, theirs = [], []
            for _end in range(2):
                end, other = wire.socket_pair()
                ours.append(on_failure.enter_context(end))
                theirs.append(other)
                given_away.callback(os.close, other)
            self.channel, self._lifeline = wire.Channel(ours[0]), ours[1]
            # A pipe, because a socket cannot be opened as /dev/stdout.
            self.pipe, their_pipe = os.pipe()
            on_failure.callback(os.close, self.pipe)
            given_away.callback(os.close, their_pipe)
            os.set_blocking(self.pipe, False)
            self.board = wire.Board.create()
            on_failure.callback(self.board.close)
            ends = wire.Ends(theirs[0], their_pipe, self.board.descriptor, theirs[1])
            socket.send_fds(parent.channel.socket, [serial.to_bytes(launcher.SERIAL_BYTES)], ends)
            on_failure.pop_all()

    def give(self, job: Job) -> None:
        self.job, self._given_at = job, time.monotonic()
        limit = time_limit(job)
        self.deadline = self._given_at + limit.total_seconds() if limit else math.inf
        self.output = Output()
        self._last_snapshot: tuple[int, int | None, int | None] = (0, None, None)
        self.board.clear()
        self.unsent = wire.frame(tuple(job))
        self.send_more()

    def send_more(self) -> None:
        try:
            self.unsent = self.unsent[self.channel.socket.send(self.unsent, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            pass
        except OSError:  # the worker is dead, as the pool is about to learn
            self.unsent = b""

    def read_output(self) -> bool:
        """Read what is waiting, and say whether more can come."""
        try:
            data = os.read(self.pipe, _PIPE_BYTES)
        except BlockingIOError:
            return True
        self.output.add(data)
        return bool(data)

    def snapshot(self) -> Snapshot | None:
        if not self.job or self.job.is_callback:
            return None
        done, total = self.board.progress()
        if (seen := (self.output.size, done, total)) == self._last_snapshot:
            return None
        self._last_snapshot = seen
        return Snapshot(self.job.run_id, self.output.text(), done, total)

    def interrupt(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGUSR1)

    def dismiss(self) -> None:
        """Let an idle worker exit by itself, so that its threads end and its exit hooks run."""
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def failure(self, job: Job) -> Outcome:
        """The outcome of a job that was stopped, or that took its worker down."""
        duration = timedelta(seconds=time.monotonic() - self._given_at)
        sentence = (
            stop_sentence(job, self.stop_reason) if self.stop_reason else crash_sentence(self.exit_code)
        )
        error = error_text(sentence, self.where or self.board.stack())
        reason = self.stop_reason or Reason.CRASHED.value
        return Outcome(job, reason, datetime.now(UTC) - duration, duration, error, None, self.output.text())

    def close(self) -> None:
        self.channel.socket.close()
        self._lifeline.close()
        self.board.close()
        os.close(self.pipe)
