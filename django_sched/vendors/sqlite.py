"""SQLite. Its one write lock has no queue: others only try again, up to 100 ms apart."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from math import inf
from pathlib import Path
from typing import Any

from django_sched import conf
from django_sched.vendors.base import Vendor

GAP = 0.11
"""Seconds for which the loop now and then leaves the lock to others."""
MOST_GAPS = 3
LONGEST_HOLD = 2.0
"""Seconds of transactions between gaps, so that two gaps fall within the 5 s that Django waits by default."""

_SETS_WAL = re.compile(r"journal_mode\s*[=(]\s*['\"]?wal\b", re.IGNORECASE)


class SQLite(Vendor):
    NOW = "((julianday('now') - 2440587.5) * 86400)"
    FOR_UPDATE = ""

    _longest_hold = inf
    _held = _released_at = 0.0

    def begin_writing(self, *, outermost: bool) -> None:
        """Take the write lock. After a read, SQLite would refuse it at once if another process has it."""
        self._query("UPDATE django_sched_lease SET holder = holder WHERE 0")

    def identity(self) -> list[Any]:
        """Not the host's name, which changes with each new container."""
        [file] = self._query("SELECT file FROM pragma_database_list WHERE name = 'main'")
        return [str(Path(file).resolve()), Path(file).stat().st_ino] if file else []

    def missing_options(self) -> list[str]:
        if self.connection.is_in_memory_db():
            return []
        return missing_sqlite_options(self.connection.settings_dict["OPTIONS"])

    def in_transaction(self) -> bool:
        return bool(self.connection.connection.in_transaction)

    def start_session(self, idle_seconds: float) -> None:
        # The heartbeats of other schedulers wait for the lock too.
        self._longest_hold = min(LONGEST_HOLD, conf.get().lease.total_seconds() / 2)

    @contextmanager
    def session_transaction(self, begin: AbstractContextManager[None]) -> Iterator[None]:
        """First leaves a gap if the lock has been held for too long."""
        if time.monotonic() - self._released_at >= GAP:
            self._held = 0.0
        elif self._held >= self._longest_hold:
            self._held = 0.0
            self._leave_gap()
        taken_at = time.monotonic()
        with begin:
            yield
        self._released_at = time.monotonic()
        self._held += self._released_at - taken_at

    def _leave_gap(self) -> None:
        """Sleep, and again if someone wrote meanwhile, because a third process may have tried just then."""
        for _ in range(MOST_GAPS):
            version = self._query("PRAGMA data_version")
            time.sleep(GAP)
            if self._query("PRAGMA data_version") == version:
                return


def missing_sqlite_options(options: dict[str, Any]) -> list[str]:
    lines = []
    if str(options.get("transaction_mode")).upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        lines.append('"transaction_mode": "IMMEDIATE",')
    if not _SETS_WAL.search(commands := options.get("init_command") or ""):
        lines.append('"init_command": ' + json.dumps(f"PRAGMA journal_mode=WAL;{commands}") + ",")
    return lines
