"""What connects the pool to its processes. The launcher uses it before, or without, importing Django."""

import mmap
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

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


def write_tagged(pipe: int, slot: int, data: bytes) -> None:
    """Write one job's output to a pipe that many jobs share. Each write is small enough to stay whole."""
    tag, data = b"\0%d:" % slot, data.replace(b"\0", "\ufffd".encode())
    step = select.PIPE_BUF - len(tag)
    for start in range(0, len(data), step):
        os.write(pipe, tag + data[start : start + step])


def read_tagged(data: bytes) -> Iterator[tuple[int | None, bytes]]:
    """The pieces that `write_tagged` wrote, each with its slot. Anything else has None."""
    untagged, *pieces = data.split(b"\0")
    yield None, untagged
    for piece in pieces:
        slot, _colon, text = piece.partition(b":")
        yield (int(slot), text) if slot.isdigit() else (None, piece)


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
