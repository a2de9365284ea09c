"""Finds the next run for a remote worker. A query for each would take longer than a quick job does."""

from collections.abc import Iterator
from datetime import datetime
from itertools import groupby, islice
from typing import Any

from django_sched.db.rows import RunRow
from django_sched.db.sent import SentRuns
from django_sched.db.sql import instant
from django_sched.engine.isolation import Isolation
from django_sched.models.database import batched
from django_sched.rules.timing import READ_AHEAD

LISTED = 500
"""Runs whose ids are read at once."""
BATCH = 100
"""Those of them that are read in full at once, from the second run onwards."""
TRIED_FIRST = 4
"""The next run is usually among the first few of its batch, and a query for few is quicker."""


class WaitingRuns:
    """The runs that one message offers: those of an executor or, if it names a run, only that."""

    def __init__(self, isolation: Isolation, run_id: int | None, executor: str) -> None:
        self._isolation, self._store = isolation, isolation.store
        self._sent = SentRuns(self._store.sql)
        self._run_id, self._executor = run_id, executor
        self._batches: list[dict[int, int]] = []
        """The task of each listed run. The runs of a batch have one priority, and the best batch is first."""
        self._rows: dict[int, RunRow] = {}
        self._read_at_once = 1

    def lock_each(self, now: datetime) -> Iterator[RunRow]:
        """Lock the waiting runs, one at a time and best first. Use it inside a transaction."""
        yield from self._lock_listed()
        if self._run_id is None:
            listed = self._sent.waiting(self._executor, now + READ_AHEAD, LISTED)
        else:
            listed = self._sent.named(self._run_id)
        self._batches = [
            {run.id: run.task_id for run in sorted(batch)}
            for _priority, runs in groupby(listed, lambda run: run.priority)
            for batch in batched(runs, BATCH)
        ]
        yield from self._lock_listed()

    def forget_rows(self) -> None:
        """Read the runs again before they are claimed, since their tasks may have been edited."""
        self._rows = {}

    def forget_list(self) -> None:
        """Call when a claim has failed, as it does if the task was paused after the run was listed."""
        self._batches, self._rows = [], {}

    def _lock_listed(self) -> Iterator[RunRow]:
        while self._batches:
            batch = self._batches[0]
            row = self._sent.lock_first(islice(batch, TRIED_FIRST)) or self._sent.lock_first(batch)
            if not row:
                del self._batches[0]
                continue
            if not _is_as_read(row, self._rows.get(row.id)):
                self._read({pk: task_id for pk, task_id in batch.items() if pk >= row.id})
            for run_id in [pk for pk in batch if pk <= row.id]:  # other workers have the earlier ones
                del batch[run_id]
            run = self._rows.pop(row.id, None)
            if run and self._executor in ("", run.task.executor):
                yield run

    def _read(self, task_by_run: dict[int, int]) -> None:
        run_ids = list(task_by_run)[: self._read_at_once]
        self._read_at_once = BATCH

        def read(task_ids: list[int]) -> list[RunRow]:
            own = [pk for pk in run_ids if task_by_run[pk] in task_ids]
            return self._store.runs.read(own, self._store.tasks.read(task_ids))

        self._rows = {run.id: run for run in self._isolation.read({task_by_run[pk] for pk in run_ids}, read)}


def _is_as_read(row: Any, run: RunRow | None) -> bool:
    """It is not if another worker has snoozed it since, or if a fail-over has given its id to another run."""
    stored = row.task_id, instant(row.scheduled_for), row.key, row.attempt, row.snoozes
    return run is not None and stored == (run.task.id, run.scheduled_for, run.key, run.attempt, run.snoozes)
