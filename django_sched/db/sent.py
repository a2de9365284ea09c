"""Runs that were sent to a remote executor, as its publisher and its workers see them."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django_sched.db.runs import MAY_START, PENDING
from django_sched.db.sql import Sql

UNCLAIMED = f"t.sent_at IS NOT NULL AND {PENDING}"
CLAIMABLE = f"t.sent_at IS NOT NULL AND {MAY_START}"
TABLES = "{run} t JOIN {task} k ON k.id = t.task_id"
OF_EXECUTOR = f"FROM {TABLES} WHERE k.executor = %s"
# The bound on the time keeps the query off the one-off runs that are stored far ahead.
WAITING = f"{OF_EXECUTOR} AND t.state = 'pending' AND t.scheduled_for <= %s AND {CLAIMABLE}"
COLUMNS = "t.id, t.task_id, k.priority"


class SentRuns:
    """No run that is scheduled after `until` has been sent."""

    def __init__(self, sql: Sql) -> None:
        self.sql = sql

    def count(self, executor: str, until: datetime) -> tuple[int, int]:
        """How many of the executor's runs wait for a worker, and how many are running."""
        [row] = self.sql.select(
            f"""SELECT (SELECT COUNT(*) {WAITING}) AS waiting,
            (SELECT COUNT(*) {OF_EXECUTOR} AND t.state = 'running') AS running""",
            [executor, until, executor],
        )
        return row.waiting, row.running

    def waiting(self, executor: str, until: datetime, most: int) -> list[Any]:
        """`id`, `task_id` and `priority` of the runs that a worker may claim, best first."""
        return self.sql.select(
            f"SELECT {COLUMNS} {WAITING} ORDER BY k.priority DESC, t.sent_at, t.id LIMIT %s",
            [executor, until, most],
        )

    def lock_first(self, run_ids: Iterable[int]) -> Any:
        """Lock the lowest unclaimed, unlocked one of these runs. Returns what identifies it, or None."""
        features = self.sql.connection.features
        lock = "FOR UPDATE" * features.has_select_for_update
        skip = "SKIP LOCKED" * features.has_select_for_update_skip_locked
        select = f"""SELECT id, task_id, UTC(scheduled_for) AS scheduled_for, "key", attempt, snoozes
            FROM {{run}} t WHERE id IN ({{ids}}) AND {UNCLAIMED} ORDER BY id LIMIT 1"""
        return next(iter(self.sql.select(f"{select} {lock} {skip}", ids=run_ids)), None)
