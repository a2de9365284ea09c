"""The loop's database connection: its time limits, its transactions, and waiting on it for edits."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from django.db import Error as DatabaseError

from django_sched import conf
from django_sched.db import Store
from django_sched.db.batch import PipelinedBatch, WriteBatch
from django_sched.db.sqlite import SQLiteWriteThrottle
from django_sched.models.command import CHANNEL
from django_sched.models.database import writing
from django_sched.waker import Waker

LOCK_WAIT_MS = 200
"""How long a write waits for a row that the site has locked."""
POLL = 0.1
"""Seconds between looks for edits, where the database cannot announce them."""


class Session:
    """Without `connect`, it only makes transactions, and leaves the connection's settings alone."""

    def __init__(self, store: Store) -> None:
        self.store, self.sql = store, store.sql
        self._driver: Any = None
        self.can_pipeline = False
        self._shared = False
        """Whether a pooler lends this PostgreSQL session to others between our transactions."""
        self._prepared: set[str] = set()
        self._throttle: SQLiteWriteThrottle | None = None
        self._socket: int | None = None
        self._notifications = deque[Any](maxlen=1)
        self._next_poll = 0.0

    def connect(self, *, listen: bool) -> None:
        sql, connection = self.sql, self.sql.connection
        self._socket, self._prepared = None, set()
        if sql.vendor == "postgresql":
            [pid] = sql.column("SELECT pg_backend_pid()")  # a pooler gives the driver a made-up one
            self._shared = pid != connection.connection.info.backend_pid
            self.can_pipeline = not (self._shared or connection.features.uses_server_side_binding)
            if not self._shared:
                self._set_postgresql_limits(local=False)
                if listen:
                    self._listen()
        elif sql.vendor == "mysql":
            idle = "idle_transaction_timeout" if connection.mysql_is_mariadb else "wait_timeout"
            sql.run(f"SET SESSION innodb_lock_wait_timeout = 1, {idle} = {max(1, int(_idle_seconds()))}")
            sql.run("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        else:
            self._throttle = SQLiteWriteThrottle(sql)
        connection.ensure_connection()
        self._driver = connection.connection

    def close(self) -> None:
        self._driver = None
        connection = self.sql.connection
        if connection.vendor == "postgresql" and connection.connection:
            connection.connection.close()  # or Django's pool would lend it out with our settings
        with suppress(DatabaseError):
            connection.close()

    @property
    def is_connected(self) -> bool:
        """False also if Django has replaced the connection, as it does when a rollback fails."""
        return self._driver is not None and self._driver is self.sql.connection.connection

    @property
    def is_usable(self) -> bool:
        return self.is_connected and bool(self.sql.connection.is_usable())

    @contextmanager
    def transaction(self, *, pipelined: bool = False) -> Iterator[WriteBatch]:
        """Commit what is written inside. If `pipelined`, the batch's writes must be the only queries."""
        self._limit_mysql_waits(LOCK_WAIT_MS / 1000)
        if pipelined:
            batch = PipelinedBatch(self.sql, self._prepared)
            yield batch
            batch.send()
            return
        with (
            self._throttle.holding() if self._throttle else nullcontext(),
            writing(self.sql.connection.alias),
        ):
            if self._shared:
                self._set_postgresql_limits(local=True)
            yield WriteBatch(self.sql)

    def check_tables(self) -> None:
        """Raise if a whole table cannot be used, which is no task's fault. Later writes then fail sooner."""
        self.sql.execute("UPDATE {run} SET state = state WHERE id = 0")
        self.sql.execute("UPDATE {cursor} SET done = done WHERE task_id = 0")
        self.store.tasks.read([0])
        self.store.runs.read([0], {})
        self._limit_mysql_waits(0)
        if self.sql.vendor == "postgresql" and self.is_connected:
            self.sql.run("SET LOCAL lock_timeout = 5")
            self.sql.run("SET CONSTRAINTS ALL IMMEDIATE")

    def wait(self, waker: Waker, seconds: float, *, poll: bool) -> bool:
        """Sleep until woken, or until an edit. Returns whether there may be commands to read.

        Without `poll`, only PostgreSQL tells of edits.
        """
        if self._socket is not None:
            # The driver may have read a notification already, in passing, during a query.
            edited = self._socket in waker.wait(0 if self._notifications else seconds, self._socket)
            edited |= bool(self._notifications)
            self._notifications.clear()
            return edited
        if not poll:
            waker.wait(seconds)
            return False
        deadline = time.monotonic() + seconds
        while True:
            woken = waker.wait(min(deadline, self._next_poll) - time.monotonic())
            if time.monotonic() >= self._next_poll:
                self._next_poll = time.monotonic() + POLL
                if self.store.tasks.has_commands():
                    return True
            if woken or time.monotonic() >= deadline:
                return False

    def _listen(self) -> None:
        """Listen on the loop's own connection, so that a cut listener cannot go unnoticed."""
        self.sql.run(f"LISTEN {CHANNEL}")
        driver = self.sql.connection.connection
        if hasattr(driver, "pgconn"):
            # Not a handler of the connection's: beside calling those, 3.2.4 to 3.2.9 keep every notification.
            driver.pgconn.notify_handler = self._notifications.append
        else:  # psycopg2
            driver.notifies = self._notifications
        self._socket = driver.fileno()

    def _limit_mysql_waits(self, seconds: float) -> None:
        """MySQL's own limit is at least a second, so the store looks for locks itself."""
        if self.sql.vendor == "mysql":
            self.sql.lock_wait = seconds

    def _set_postgresql_limits(self, *, local: bool) -> None:
        idle_ms = int(_idle_seconds() * 1000)
        limits = {
            "lock_timeout": LOCK_WAIT_MS,
            "idle_in_transaction_session_timeout": idle_ms,
            "tcp_user_timeout": idle_ms,  # covers a dead client, which the idle timeout does not
            "jit": "off",
            "plan_cache_mode": "force_generic_plan" if self.can_pipeline else "auto",
            "default_transaction_isolation": "read committed",
        }
        self.sql.run("SELECT " + ", ".join(f"set_config('{k}', '{v}', {local})" for k, v in limits.items()))


def _idle_seconds() -> float:
    """How long the database lets our transaction idle. Frozen, we would otherwise hold the lease's row."""
    return conf.get().lease.total_seconds() * 0.8
