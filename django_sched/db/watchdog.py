"""Ends a wait for a database that has stopped answering without closing the connection.

TCP keepalive would not do: the kernel of a hung server, pooler or proxy goes on acknowledging.
"""

import logging
import math
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import connections

from django_sched import conf
from django_sched.models.database import alias

logger = logging.getLogger("django_sched")

LEASES = 1.5
"""Longer than any wait for a lock, and short enough to be heard again before our runs are given up."""
LONGEST = 600.0


class Watchdog:
    """Guards the connection of the thread that makes it."""

    def __init__(self) -> None:
        self._connection: Any = connections[alias()]
        self._lease = conf.get().lease.total_seconds()
        self._patience = LEASES * self._lease
        self._waited = -math.inf
        self._closed = threading.Event()
        if self._connection.vendor == "mysql":
            self._default_options(["connect_timeout", "read_timeout", "write_timeout"])
        elif self._connection.vendor == "postgresql":  # whose drivers have no limit on a wait for an answer
            self._default_options(["connect_timeout"])
            threading.Thread(target=self._serve, name="django_sched watchdog", daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """If the block takes too long, its query fails as it would on a lost connection."""
        self._waited = 0.0
        try:
            yield
        finally:
            self._waited = -math.inf
        self._patience = LEASES * self._lease

    def close(self) -> None:
        self._closed.set()

    def _default_options(self, names: list[str]) -> None:
        settings = self._connection.settings_dict  # other threads share this dict, so it is copied
        options = dict.fromkeys(names, math.ceil(self._patience)) | settings["OPTIONS"]
        self._connection.settings_dict = {**settings, "OPTIONS": options}

    def _serve(self) -> None:
        while not self._closed.wait(tick := self._lease / 4):
            self._waited += tick  # not read from a clock: time in which this process was frozen is no wait
            if self._waited > self._patience and self._hang_up():
                logger.warning("The database has not answered for %g s; reconnecting.", self._patience)
                self._patience = min(2 * self._patience, max(LONGEST, self._patience))  # it may only be slow

    def _hang_up(self) -> bool:
        with suppress(AttributeError, OSError, self._connection.Database.Error):  # not connected just now
            driver = self._connection.connection
            with socket.socket(fileno=os.dup(driver.fileno())) as duplicate:
                driver.fileno()  # raises if it was closed meanwhile, and the number is now another file's
                duplicate.shutdown(socket.SHUT_RDWR)
                return True
        return False
