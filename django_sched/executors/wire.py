"""What connects the pool to its processes: sockets, signals and a status file. It needs no Django."""

import atexit
import faulthandler
import gc
import io
import mmap
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

if sys.platform != "win32":
    import resource

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_HANDLED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if sys.platform != "win32" else ()
_HEADER = 4
_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Ends(NamedTuple):
    """The descriptors that a worker is given."""

    channel: int
    output: int
    status: int
    lifeline: int


def private(end: socket.socket) -> socket.socket:
    """Keep a socket from forked children, which would otherwise hide that this process has died."""
    end.set_inheritable(False)
    _private.add(end)
    return end


def _close_private() -> None:
    for end in list(_private):
        end.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_private)


def inherit(descriptor: int) -> socket.socket:
    """The blocking socket for a descriptor that this process was given."""
    end = private(socket.socket(fileno=descriptor))
    end.setblocking(True)
    return end


def kill_group(pid: int, number: int | None = None) -> bool:
    """Signal a process group, with SIGKILL by default, and say whether it had any member."""
    try:
        os.killpg(pid, signal.SIGKILL if number is None else number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def scratch_file() -> int:
    """A file without a name. On Linux it needs no writable directory."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("django_sched")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER) + data


def write_tagged(pipe: int, run_id: int, data: bytes) -> None:
    """Write one job's output to a pipe that many jobs share. Each write is small enough to stay whole."""
    tag, data = b"\0%d:" % run_id, data.replace(b"\0", "\ufffd".encode())
    step = select.PIPE_BUF - len(tag)
    for start in range(0, len(data), step):
        os.write(pipe, tag + data[start : start + step])


def read_tagged(data: bytes) -> Iterator[tuple[int | None, bytes]]:
    """The pieces that `write_tagged` wrote, each with its run's id. Anything else has None."""
    untagged, *pieces = data.split(b"\0")
    yield None, untagged
    for piece in pieces:
        run_id, _colon, text = piece.partition(b":")
        yield (int(run_id), text) if run_id.isdigit() else (None, piece)


class Channel:
    """Sends and receives pickled messages over a socket."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._received = bytearray()

    @property
    def has_more(self) -> bool:
        """Whether bytes of the next message have been taken from the socket already."""
        return bool(self._received)

    def send(self, message: object) -> None:
        self.socket.sendall(frame(message))

    def receive(self) -> Any:
        """The next message. Raises EOFError at the end, and BlockingIOError if the socket may not wait."""
        received = self._received
        while len(received) < (end := _HEADER + int.from_bytes(received[:_HEADER])):
            try:
                data = self.socket.recv(65536)
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            received += data
        message = pickle.loads(received[_HEADER:end])
        del received[:end]
        return message


class SharedStatus:
    """A file that a worker writes without system calls, and that the pool can read after its death.

    It holds a slot of three numbers for each job and, after them, any stack that `faulthandler` dumps.
    """

    _SLOT_BYTES = 3 * 8
    _STACK_BYTES = 64 * 1024
    _UNKNOWN = -1

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._map = mmap.mmap(descriptor, 0)
        self._stack_at = len(self._map) - self._STACK_BYTES
        numbers = memoryview(self._map)[: self._stack_at].cast("q")
        self._begun, self._done, self._total = numbers[0::3], numbers[1::3], numbers[2::3]

    @classmethod
    def create_file(cls, slots: int) -> int:
        descriptor = scratch_file()
        try:
            os.ftruncate(descriptor, slots * cls._SLOT_BYTES + cls._STACK_BYTES)
            os.lseek(descriptor, slots * cls._SLOT_BYTES, os.SEEK_SET)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def clear(self, slot: int) -> None:
        self._begun[slot] = 0
        self._done[slot] = self._total[slot] = self._UNKNOWN

    def begin(self, slot: int) -> None:
        self._begun[slot] = time.monotonic_ns()

    def begun_at(self, slot: int) -> float:
        return self._begun[slot] / 1e9

    def report(self, slot: int, done: int, total: int | None) -> None:
        self._total[slot] = self._UNKNOWN if total is None else total
        self._done[slot] = done

    def progress(self, slot: int) -> tuple[int | None, int | None]:
        done, total = self._done[slot], self._total[slot]
        return None if done == self._UNKNOWN else done, None if total == self._UNKNOWN else total

    def stack(self) -> str:
        return self._map[self._stack_at :].rstrip(b"\0").decode(errors="replace")

    def close(self) -> None:
        for numbers in (self._begun, self._done, self._total):
            numbers.release()
        self._map.close()


class Waker:
    """Wakes a sleeping thread. `wake` is safe in any thread, and in a signal handler."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        """The descriptor that becomes readable on `wake`."""
        return self._reader.fileno()

    def wake(self) -> None:
        with suppress(OSError):  # a full socket will wake the thread anyway, and a closed one has no thread
            self._writer.send(b"!")

    @contextmanager
    def waking_on_signals(self) -> Iterator[None]:
        """Wake on any signal too. Another thread may receive it, but only the main one runs its handler."""
        before = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)

    def wait(self, seconds: float, also: int | None = None) -> set[int]:
        """Sleep until woken, or until `also` can be read. Returns the descriptors that ended the wait."""
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        if also is not None:
            poll.register(also, select.POLLIN)
        deadline = time.monotonic() + seconds
        ready = {fd for fd, _ in poll.poll(int(max(seconds, 0) * 1000))}
        if not ready and (rest := deadline - time.monotonic()) > 0:
            time.sleep(rest)  # poll counts whole milliseconds, and rounding up would make a job late
        if self._reader.fileno() in ready:
            self._reader.recv(4096)
        return ready

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


# The life of the launcher or a worker.


def tie_to_pool(lifeline: int) -> None:
    """Tie this process's group to its pool: Linux kills the group when the lifeline's other end closes.

    No code of ours needs to run for that, so it works whoever else is killed and whoever holds the GIL.
    Elsewhere, the launcher does the killing.
    """
    ignore_shutdown_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def ignore_shutdown_signals() -> None:
    """Leave it to the scheduler when jobs stop. A handler, unlike SIG_IGN, is not passed on to programs."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)


def set_up_signals(status: int) -> None:
    """Call this once a worker has its handler for SIGUSR1."""
    _restore_signals_in_forks()
    # These show where a job was even if it never gets back to Python.
    faulthandler.enable(status)
    faulthandler.register(signal.SIGUSR1, status, chain=True)
    signal.siginterrupt(signal.SIGUSR1, True)


def _restore_signals_in_forks() -> None:
    """Give a job's forked children the usual signals, and lose none that is sent just after the fork."""
    ours = {number: signal.getsignal(number) for number in _HANDLED}
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number, handler in ours.items():
            if signal.getsignal(number) is handler:
                signal.signal(
                    number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
                )
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def finalize() -> None:
    """Do what Python does at exit: wait for threads, call the `atexit` handlers and flush open files.

    A fork cannot exit in the usual way, which would unwind through its parent's code. Python has no public
    name for the first two steps; `multiprocessing` uses these.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for item in gc.get_objects():  # only those made since `gc.freeze`
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                item.flush()
