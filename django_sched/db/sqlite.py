"""Lets other processes have SQLite's write lock. It has no queue: they only try again, up to 100 ms apart."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from django_sched import conf
from django_sched.db.sql import Sql

GAP = 0.11
MOST_GAPS = 3
LONGEST_HOLD = 2.0
"""Seconds of transactions between gaps, so that two gaps fall within the 5 s that Django waits by default."""


class SQLiteWriteThrottle:
    def __init__(self, sql: Sql) -> None:
        self.sql = sql
        # The heartbeats of other schedulers wait for the lock too.
        self._limit = min(LONGEST_HOLD, conf.get().lease.total_seconds() / 2)
        self._held = self._released_at = 0.0

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Wrap a transaction. First leaves a gap if the lock has been held for too long."""
        if time.monotonic() - self._released_at >= GAP:
            self._held = 0.0
        elif self._held >= self._limit:
            self._held = 0.0
            self._leave_gap()
        taken_at = time.monotonic()
        yield
        self._released_at = time.monotonic()
        self._held += self._released_at - taken_at

    def _leave_gap(self) -> None:
        """Sleep, and again if someone wrote meanwhile, because a third process may have tried just then."""
        for _ in range(MOST_GAPS):
            version = self.sql.column("PRAGMA data_version")
            time.sleep(GAP)
            if self.sql.column("PRAGMA data_version") == version:
                return
