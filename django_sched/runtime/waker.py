"""Sleeping until a timeout, a readable socket, or a call from another thread."""

import select
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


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
