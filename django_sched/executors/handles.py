"""The launcher and the workers, as a pool sees them: their descriptors, and the calls that control them."""

import errno
import gc
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.executors import launcher, project, wire
from django_sched.executors.messages import Job, Outcome, Output, SharedLimits, Snapshot, error_text
from django_sched.rules.states import Reason

# A killed process that is still listed after this long is a zombie that nobody reaps.
_REAP_SECONDS = 2.0
_PIPE_BYTES = 1024 * 1024  # the most that a pipe can hold
_RESERVED_DESCRIPTORS = 16  # for the scheduler's own connections and files


class LauncherHandle:
    """Starts the launcher when a worker is needed, and again if it dies. Pools share it between threads."""

    _of_command: ClassVar["LauncherHandle | None"] = None
    _by_description: ClassVar[dict[bytes, "LauncherHandle"]] = {}
    _lock: ClassVar = threading.RLock()

    def __init__(self, description: bytes) -> None:
        self._description = description
        self._preload = conf.get().start_method == "forkserver"
        self._users = 0
        self._running: ExitStack | None = None

    @classmethod
    def prepare(cls, script: str | None) -> None:
        """Make the launcher of `runscheduler`, by a fork of this process if that is safe.

        A fork has all the set-up that `manage.py` did, and shares its memory with the scheduler. Otherwise
        the set-up is repeated by running `script`.
        """
        handle = cls(project.describe(script))
        if handle._preload:
            knows_seeds = not project.has_random_generators()  # a fresh launcher sees them being made
            project.preload()
            if knows_seeds and threading.active_count() == 1:
                with suppress(OSError):  # the pool tries again, and reports it
                    handle._start(fork=True)
        cls._of_command = handle

    @classmethod
    def acquire(cls) -> "LauncherHandle":
        """The launcher for the present settings. It ends when all its users have released it."""
        with cls._lock:
            if not (handle := cls._of_command):
                description = project.describe()
                handle = cls._by_description.setdefault(description, cls(description))
            handle._users += 1
        return handle

    @classmethod
    def forget_all(cls) -> None:
        cls._of_command, cls._by_description, cls._lock = None, {}, threading.RLock()

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._by_description.pop(self._description, None)
                self.stop()

    def start_worker(self, ends: wire.Ends) -> None:
        with self._lock:
            if self._running:
                with suppress(ConnectionError):
                    socket.send_fds(self._control, [b"!"], ends)
                    return
                self.stop()
            self._start(fork=False)
            socket.send_fds(self._control, [b"!"], ends)

    def stop(self) -> None:
        """Kill the launcher. Its workers carry on."""
        with self._lock:
            running, self._running = self._running, None
            if running:
                running.close()

    def _start(self, *, fork: bool) -> None:
        with ExitStack() as given_away, ExitStack() as running:
            self._control, control = _socket_pair(running, given_away)
            _ours, lifeline = _socket_pair(running, given_away)
            if fork:
                sys.stdout.flush()
                sys.stderr.flush()
                gc.freeze()  # or each process's collector would copy every shared page
                if not (pid := os.fork()):
                    launcher.forked(control, lifeline)
                running.callback(_end_child, pid)
            else:
                given_away.callback(os.close, stored := project.store(self._description))
                arguments, environment = launcher.command("launch", control, lifeline, stored, self._preload)
                # In its own session, it gets no signal that is meant for the scheduler's group.
                process = subprocess.Popen(
                    arguments,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=(control, lifeline, stored),
                    start_new_session=True,
                )
                running.callback(process.wait)
                running.callback(wire.kill_group, process.pid)
            self._running = running.pop_all()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=LauncherHandle.forget_all)


class WorkerHandle:
    def __init__(
        self, launcher: LauncherHandle, *, is_first: bool, shared: SharedLimits | None = None
    ) -> None:
        self.pid = 0
        """Known once the worker is ready."""
        self.deadline = math.inf
        """When the pool must next look at this worker."""
        self.retired = self.leaving = False
        """A retired worker gets no further job. One that is leaving is also killed at its deadline."""
        self.is_holding = False
        """Whether it keeps a database connection or much memory while it is idle."""
        self.killed_at: float | None = None
        self.exit_code: int | None = None
        self.killed_because = self.blocked_at = ""
        """What its jobs are told, if the pool has killed it for the sake of one of them."""
        self.action = ""
        self.jobs: dict[int, JobHandle] = {}
        """By the id of their run."""
        self.given_at = 0.0
        self.unsent = bytearray()
        self.output = Output()
        """What it has printed outside any job."""
        slots = shared.slots if shared else 1
        with ExitStack() as given_away, ExitStack() as kept:
            channel, their_channel = _socket_pair(kept, given_away)
            self.lifeline, their_lifeline = _socket_pair(kept, given_away)
            # A pipe, because a socket cannot be opened as /dev/stdout.
            self.pipe, their_pipe = os.pipe()
            kept.callback(os.close, self.pipe)
            given_away.callback(os.close, their_pipe)
            given_away.callback(os.close, their_status := wire.SharedStatus.create_file(slots))
            self.status = wire.SharedStatus(their_status)
            kept.callback(self.status.close)
            if not is_first and 0 < os.sysconf("SC_OPEN_MAX") < their_status + _RESERVED_DESCRIPTORS:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            os.set_blocking(self.pipe, False)
            channel.setblocking(False)
            self.channel = wire.Channel(channel)
            self.send(shared and tuple(shared))
            launcher.start_worker(wire.Ends(their_channel, their_pipe, their_status, their_lifeline))
            self.close = kept.pop_all().close

    def give(self, job: Job, slot: int) -> "JobHandle":
        self.given_at = time.monotonic()
        given = self.jobs[job.run_id] = JobHandle(job, self.status, slot, self.given_at + job.seconds_allowed)
        return given

    def add_output(self, data: bytes) -> None:
        next(iter(self.jobs.values()), self).output.add(data)

    def send(self, message: object) -> None:
        self.unsent += wire.frame(message)
        self.send_more()

    def send_more(self) -> None:
        try:
            del self.unsent[: self.channel.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # the worker is dead, as the pool is about to learn
            self.unsent.clear()

    def read_output(self) -> bool:
        """Read what is waiting, and say whether more can come."""
        try:
            data = os.read(self.pipe, _PIPE_BYTES)
        except BlockingIOError:
            return True
        self.add_output(data)
        return bool(data)

    def read_exit_code(self) -> None:
        """The launcher sends it on the lifeline. It stays unknown if the launcher has died."""
        with suppress(OSError, ValueError):
            self.exit_code = int(self.lifeline.recv(16))

    def crash_sentence(self) -> str:
        if (code := self.exit_code) is None:
            return _("The worker process died.")
        if code >= 0:
            return _("The worker process exited with code %(code)d.") % {"code": code}
        if -code == signal.SIGKILL:
            return _("The worker process was killed by SIGKILL, perhaps for lack of memory.")
        name = next((known.name for known in signal.Signals if known == -code), -code)
        return _("The worker process was killed by signal %(name)s.") % {"name": name}

    def ask_to_exit(self) -> None:
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def interrupt(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGUSR1)

    def kill(self) -> None:
        if self.killed_at is None:
            self.killed_at = time.monotonic()
            if self.pid:  # one that is still booting ends with its lifeline
                wire.kill_group(self.pid)

    def is_gone(self, now: float) -> bool:
        """Whether it and its children have stopped, now that they have been killed."""
        if not self.pid or (self.killed_at is not None and now - self.killed_at > _REAP_SECONDS):
            return True
        return not wire.kill_group(self.pid, 0)


class JobHandle:
    """A job that a worker has been given. It reports on itself in one slot of the worker's status file."""

    stop_reason = where = ""
    _last_snapshot: tuple[int, int | None, int | None] = (0, None, None)

    def __init__(self, job: Job, status: wire.SharedStatus, slot: int, deadline: float) -> None:
        self.job, self._status, self.slot = job, status, slot
        self.deadline = deadline
        """The earliest that it can reach its limit or, once it is being stopped, the end of its grace."""
        self.output = Output()
        status.clear(slot)

    def begun_at(self) -> float:
        """By `time.monotonic`, or 0 if it has not begun."""
        return self._status.begun_at(self.slot)

    def snapshot(self) -> Snapshot | None:
        done, total = self._status.progress(self.slot)
        if self.job.is_callback or (seen := (self.output.size, done, total)) == self._last_snapshot:
            return None
        self._last_snapshot = seen
        return Snapshot(self.job.run_id, self.output.text(), done, total)

    def outcome(self, fields: tuple[Any, ...]) -> Outcome:
        """The outcome of a job that ended by itself."""
        return Outcome.unpack(self.job, fields, self.output.text())

    def failure(self, crash: str = "", stack: str = "") -> Outcome:
        """The outcome of a job that was stopped or, if it was not, that ended in this crash."""
        job, now = self.job, time.monotonic()
        duration = timedelta(seconds=now - (self.begun_at() or now))
        sentence = job.stop_sentence(self.stop_reason) if self.stop_reason else crash
        error = error_text(sentence, self.where or stack)
        reason = self.stop_reason or Reason.CRASHED.value
        return Outcome(job, reason, datetime.now(UTC) - duration, duration, error, None, self.output.text())


def _socket_pair(kept: ExitStack, given_away: ExitStack) -> tuple[socket.socket, int]:
    """This process's end, and the other's descriptor. Each closes with its stack."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever socket.setdefaulttimeout() says
    given_away.callback(os.close, descriptor := theirs.detach())
    return kept.enter_context(wire.private(ours)), descriptor


def _end_child(pid: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
