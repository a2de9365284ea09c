"""The loop's one place to sleep: until a deadline, an outcome, a stop, or an edit in another process."""

import select
import signal
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django_sched.engine.store import Store
from django_sched.models.command import CHANNEL

POLL = 0.1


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


class Wakeup:
    def __init__(self, store: Store, bell: Bell) -> None:
        self.store, self.bell = store, bell
        self._socket: int | None = None
        self._notified = deque[Any](maxlen=1)
        self._next_poll = 0.0

    def listen(self) -> None:
        """Call on each new connection. It is the loop's own, so a cut listener cannot go unnoticed."""
        self._socket = None
        if self.store.sql.owns_session:
            self.store.sql.execute(f"LISTEN {CHANNEL}")
            driver = self.store.sql.connection.connection
            if hasattr(driver, "add_notify_handler"):
                driver.add_notify_handler(self._notified.append)
            else:  # psycopg2
                driver.notifies = self._notified
            self._socket = driver.fileno()

    def wait(self, seconds: float, *, poll: bool) -> bool:
        """Returns whether there may be commands. Without `poll`, only PostgreSQL can tell."""
        if self._socket is not None:
            # The driver reads a notification in passing during a query; otherwise it waits on the socket.
            edited = self._socket in self.bell.wait(0 if self._notified else seconds, self._socket)
            edited |= bool(self._notified)
            self._notified.clear()
            return edited
        if not poll:
            self.bell.wait(seconds)
            return False
        deadline = time.monotonic() + seconds
        while True:
            rung = self.bell.wait(min(deadline, self._next_poll) - time.monotonic())
            if time.monotonic() >= self._next_poll:
                self._next_poll = time.monotonic() + POLL
                if self.store.tasks.has_commands():
                    return True
            if rung or time.monotonic() >= deadline:
                return False
