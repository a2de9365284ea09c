"""The loop's database connection: its time limits, its transactions, and waiting on it for edits."""

import logging
import math
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.db import Error as DatabaseError
from django.db import connections

from django_sched import conf
from django_sched.db import Store
from django_sched.db.sql import SingleTripBatch, WriteBatch
from django_sched.models.database import alias, writing
from django_sched.vendors import LOCK_WAIT, vendor_of

if TYPE_CHECKING:
    from django_sched.executors.wire import Waker

logger = logging.getLogger("django_sched")

PATIENCE_IN_LEASES = 1.5
"""Longer than any wait for a lock, and short enough to be heard again before our runs are given up."""
LONGEST_PATIENCE = 600.0
POLL = 0.1
"""Seconds between looks for edits, where the database cannot announce them."""


class Session:
    """Without `connect`, it only makes transactions, and leaves the connection's settings alone."""

    def __init__(self, store: Store) -> None:
        self.store, self.sql, self._vendor = store, store.sql, store.sql.vendor
        self._driver: Any = None
        self._prepared: set[str] = set()
        self._socket: int | None = None
        self._notifications = deque[Any](maxlen=10_000)
        self._announced: list[tuple[str, datetime]] = []
        self._next_poll = 0.0

    def connect(self, *, listen: bool) -> None:
        """It listens on the loop's own connection, so that a cut listener cannot go unnoticed."""
        self._socket, self._prepared = None, set()
        self.sql.connection.ensure_connection()
        # Frozen in a transaction, this process would otherwise keep the lease's row locked.
        self._vendor.start_session(idle_seconds=conf.get().lease.total_seconds() * 0.8)
        if listen:
            self._socket = self._vendor.listen(self._notifications)
        self._driver = self.sql.connection.connection

    def close(self) -> None:
        self._driver = None
        self._vendor.end_session()
        with suppress(DatabaseError):
            self.sql.connection.close()

    @property
    def is_connected(self) -> bool:
        """False also if Django has replaced the connection, as it does when a rollback fails."""
        return self._driver is not None and self._driver is self.sql.connection.connection

    @property
    def is_usable(self) -> bool:
        return self.is_connected and bool(self.sql.connection.is_usable())

    @contextmanager
    def transaction(
        self, *, single_trip: bool = False, reads: bool = True, nowait: bool = False
    ) -> Iterator[WriteBatch]:
        """Commit what is written inside.

        `single_trip`: nothing needs the batch's writes before the end, so they may be sent together. If there
        are no `reads` or other queries either, that one trip is the whole transaction.
        `nowait`: a write to a locked row raises `Locked` at once.
        """
        usual_wait = LOCK_WAIT if self._vendor.waits_long_for_locks else None
        self.sql.lock_wait = 0 if nowait else usual_wait
        transaction = self._vendor.session_transaction(writing(self.sql.connection.alias))
        if single_trip and self._vendor.has_single_trip:
            with transaction if reads else nullcontext():
                yield (batch := SingleTripBatch(self.sql, self._prepared))
                batch.send()
        else:
            with transaction:
                yield WriteBatch(self.sql)

    def check_tables(self) -> None:
        """Raise if a whole table cannot be used, which is no task's fault. Later writes then fail sooner."""
        self.sql.execute("UPDATE {run} SET state = state WHERE id = 0")
        self.sql.execute("UPDATE {cursor} SET done = done WHERE task_id = 0")
        self.store.tasks.read([0])
        self.store.runs.read([0], {})
        if self.is_connected:
            self._vendor.fail_sooner()

    @property
    def listens(self) -> bool:
        return self._socket is not None

    def wait(self, waker: "Waker", seconds: float, *, poll: bool) -> tuple[bool, bool]:
        """Sleep until woken, or until news. Returns whether woken, and whether there may be commands.

        Without `poll`, only PostgreSQL tells of edits.
        """
        deadline = time.monotonic() + max(seconds, 0)
        if self._socket is not None:
            # The driver may have read a notification already, in passing, during a query.
            ready = waker.wait(0 if self._notifications else max(seconds, 0), self._socket)
            if self._socket in ready:
                self._vendor.run(";")
            return waker.fileno() in ready, self._read_notifications()
        if not poll:
            return bool(waker.wait(max(seconds, 0))), False
        while True:
            woken = bool(waker.wait(min(deadline, self._next_poll) - time.monotonic()))
            if time.monotonic() >= self._next_poll:
                self._next_poll = time.monotonic() + POLL
                if self.store.tasks.has_commands():
                    return woken, True
            if woken or time.monotonic() >= deadline:
                return woken, False

    def take_announced(self) -> list[tuple[str, datetime]]:
        """The lane and time of each run that a site has announced."""
        announced, self._announced = self._announced, []
        return announced

    def _read_notifications(self) -> bool:
        """Returns whether any was of a command."""
        has_commands = False
        while self._notifications:
            at, _space, lane = self._vendor.payload(self._notifications.popleft()).partition(" ")
            if lane:
                self._announced.append((lane, datetime.fromisoformat(at)))
            else:
                has_commands = True
        return has_commands


class Watchdog:
    """Ends its thread's wait for a database that has stopped answering without closing the connection.

    TCP keepalive would not do: the kernel of a hung server, pooler or proxy goes on acknowledging.
    """

    def __init__(self) -> None:
        self._connection: Any = connections[alias()]
        self._lease = conf.get().lease.total_seconds()
        self._patience = PATIENCE_IN_LEASES * self._lease
        self._waited = -math.inf
        self._closed = threading.Event()
        vendor, settings = vendor_of(self._connection), self._connection.settings_dict
        if timeouts := dict.fromkeys(vendor.TIMEOUT_OPTIONS, math.ceil(self._patience)):
            # Other threads share these settings, so they are copied.
            self._connection.settings_dict = {**settings, "OPTIONS": timeouts | settings["OPTIONS"]}
        if vendor.waits_for_ever:
            threading.Thread(target=self._serve, name="django_sched watchdog", daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """If the block takes too long, its query fails as it would on a lost connection."""
        self._waited = 0.0
        try:
            yield
        finally:
            self._waited = -math.inf
        self._patience = PATIENCE_IN_LEASES * self._lease

    def close(self) -> None:
        self._closed.set()

    def _serve(self) -> None:
        while not self._closed.wait(tick := self._lease / 4):
            self._waited += tick  # not read from a clock: time in which this process was frozen is no wait
            if self._waited > self._patience and self._hang_up():
                logger.warning("The database has not answered for %g s; reconnecting.", self._patience)
                # It may only be slow.
                self._patience = min(2 * self._patience, max(LONGEST_PATIENCE, self._patience))

    def _hang_up(self) -> bool:
        with suppress(AttributeError, OSError, self._connection.Database.Error):  # not connected just now
            driver = self._connection.connection
            with socket.socket(fileno=os.dup(driver.fileno())) as duplicate:
                driver.fileno()  # raises if it was closed meanwhile, and the number is now another file's
                duplicate.shutdown(socket.SHUT_RDWR)
                return True
        return False
