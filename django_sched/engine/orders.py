"""How other threads reach a loop."""

import math
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Bell:
    """Wakes a sleeping thread. Safe to ring from any thread, and from a signal handler."""

    def __init__(self) -> None:
        self._ear, self._rope = socket.socketpair()
        self._ear.setblocking(False)
        self._rope.setblocking(False)

    def ring(self) -> None:
        with suppress(OSError):  # full, so already ringing; or closed
            self._rope.send(b"!")

    @contextmanager
    def ringing_on_signals(self) -> Iterator[None]:
        """The kernel may give a signal to any thread, and its handler waits until the main one wakes."""
        before = signal.set_wakeup_fd(self._rope.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)

    def wait(self, seconds: float, also: int | None = None) -> set[int]:
        """Returns the file descriptors that ended the wait."""
        poll = select.poll()
        poll.register(self._ear, select.POLLIN)
        if also is not None:
            poll.register(also, select.POLLIN)
        ready = {fd for fd, _ in poll.poll(max(seconds, 0) * 1000)}
        if self._ear.fileno() in ready:
            self._ear.recv(4096)
        return ready

    def close(self) -> None:
        self._ear.close()
        self._rope.close()


class Orders:
    def __init__(self) -> None:
        self.bell = Bell()
        self.stopping = False
        self.interrupt_at = math.inf
        self.may_lead: bool | None = True
        """None until the declared tasks are stored; False while newer code is running."""
        self.company = threading.Event()
        """Set by the loop when it sees another scheduler, or wins a lease that one may have held."""

    def permit(self, may_lead: bool) -> None:
        self.may_lead = may_lead
        self.bell.ring()

    def stop(self, grace: float) -> None:
        self.interrupt_at = min(self.interrupt_at, time.monotonic() + grace)
        self.stopping = True
        self.bell.ring()
