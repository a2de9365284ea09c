"""Keeps a fault with the task that has it, whether it is a bad value, a refused write or a locked row.

A turn first does its work in bulk. If it fails, it is done again carefully: each batch in a savepoint, and a
batch that fails in halves, down to the task at fault. That task is set aside, and tried again later.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, ParamSpec, TypeVar

from django.db import Error as DatabaseError
from django.db import transaction
from django.utils.translation import gettext as _

from django_sched.db import Stale, Store
from django_sched.db.sql import Model
from django_sched.models import SetAside

logger = logging.getLogger("django_sched")

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

FIRST_DELAY, LONGEST_DELAY = timedelta(seconds=0.5), timedelta(seconds=4)
RETRIED_PER_TURN = 500
CAREFUL_SECONDS = 10.0
"""How long turns stay careful after a write was at fault, since the same write may come up again."""
CAUSE_LENGTH = 1_000


@dataclass
class Fault:
    cause: str
    since: datetime
    retry_at: datetime
    delay: timedelta = FIRST_DELAY


class Isolation:
    def __init__(self, store: Store, now: datetime) -> None:
        self.store, self.now = store, now
        self.careful = False
        self.set_aside: dict[int, Fault] = {}
        self.retried: dict[int, Fault] = {}
        """The tasks that get another try in this turn."""
        self.dropped: set[int] = set()
        """Tasks whose rows are not as the planner remembers. It empties this."""
        self._turn_failed = False
        self._careful_until = 0.0
        self._unsaved: set[int] = set()
        self._saved: set[int] = set()
        self._log: list[tuple[str, str]] = []

    # A turn.

    def begin(self, now: datetime) -> None:
        self.now = now
        due = [
            task_id
            for task_id, fault in self.set_aside.items()
            if not now < fault.retry_at <= now + fault.delay
        ]
        self.retried = {task_id: self.set_aside.pop(task_id) for task_id in due[:RETRIED_PER_TURN]}
        self.careful = self._turn_failed or bool(self.retried) or time.monotonic() < self._careful_until

    def load(self) -> None:
        """On taking the lead, try at once the tasks that the last leader had set aside."""
        for task_id, row in self.store.tasks.set_aside().items():
            self.set_aside.setdefault(task_id, Fault(row.cause, row.since or self.now, self.now))

    def save(self) -> None:
        """At the end of a leader's turn, store which tasks are set aside. What cannot be stored now waits."""
        self._unsaved |= self.retried.keys() - self.set_aside.keys()
        if not (task_ids := self._unsaved - self.store.sql.locked(SetAside, self._unsaved)):
            return
        names = self.store.tasks.names(task_ids)
        faults = {task_id: self.set_aside[task_id] for task_id in names if task_id in self.set_aside}
        rows = {
            pk: SetAside(task_id=pk, cause=fault.cause, since=fault.since) for pk, fault in faults.items()
        }
        if self.succeeds(self.store.tasks.replace_set_aside, task_ids, rows):
            self._saved = task_ids
            self._log = [(name, faults[pk].cause if pk in faults else "") for pk, name in names.items()]

    def committed(self) -> None:
        for name, cause in self._log:
            if cause:
                logger.warning("Task %r is set aside, and will be tried again: %s", name, cause)
            else:
                logger.info("Task %r is no longer set aside.", name)
        self._unsaved -= self._saved
        self._turn_failed, self.retried, self._saved, self._log = False, {}, set(), []

    def failed(self) -> None:
        self.set_aside.update(self.retried | self.set_aside)
        self._turn_failed, self.retried, self._saved, self._log = True, {}, set(), []

    def next_retry(self) -> datetime | None:
        return min((fault.retry_at for fault in self.set_aside.values()), default=None)

    # Work for some tasks.

    def compute(self, task_id: int, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R | None:
        """Call a function that makes no query of its own. If it raises, the task is set aside."""
        try:
            return function(*args, **kwargs)
        except (DatabaseError, Stale):
            raise
        except Exception as error:
            self.blame(task_id, error)
            return None

    def read(self, task_ids: Iterable[int], query: Callable[[list[int]], Iterable[R]]) -> list[R]:
        """What `query` returns for those of these tasks that can be read."""
        return [row for rows in self._each(list(task_ids), query, int, None) for row in rows]

    def attempt(self, task_id: int, work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Like `compute`, for a function that makes queries."""
        self._each([task_id], lambda _ids: work(*args, **kwargs), int, None)

    def write(
        self,
        items: list[T],
        write: Callable[[list[T]], R],
        task_of: Callable[[T], int],
        alternatives: Callable[[T], Iterable[T]] | None = None,
    ) -> list[R]:
        """Write what can be written. An item that is refused is tried in its `alternatives` first."""
        before = len(self.set_aside)
        results = self._each(items, write, task_of, alternatives)
        if len(self.set_aside) > before:
            self._careful_until = time.monotonic() + CAREFUL_SECONDS
        return results

    def avoid_locked(self, model: Model, task_by_row: Mapping[int, int]) -> None:
        """Set aside the tasks whose rows are locked. This finds them all at once, and without waiting."""
        for row_id in self.store.sql.locked(model, task_by_row):
            self.blame(task_by_row[row_id], _("Another transaction has locked one of its rows."))
            self._careful_until = time.monotonic() + CAREFUL_SECONDS

    def succeeds(self, work: Callable[..., object], *args: Any) -> bool:
        """Try a write that nothing depends on."""
        return not isinstance(self._in_savepoint(work, *args), Exception)

    def _each(
        self,
        items: list[T],
        work: Callable[[list[T]], R],
        task_of: Callable[[T], int],
        alternatives: Callable[[T], Iterable[T]] | None,
    ) -> list[R]:
        if self.set_aside:
            items = [item for item in items if task_of(item) not in self.set_aside]
        if not items:
            return []
        if not self.careful:
            return [work(items)]
        result = self._in_savepoint(work, items)
        if not isinstance(result, Exception):
            return [result]
        if half := len(items) // 2:
            halves = items[:half], items[half:]
            return [each for part in halves for each in self._each(part, work, task_of, alternatives)]
        if isinstance(result, Stale):
            self.dropped.add(task_of(items[0]))
            return []
        for alternative in alternatives(items[0]) if alternatives else ():
            if not isinstance(other := self._in_savepoint(work, [alternative]), Exception):
                return [other]
        self.blame(task_of(items[0]), result)
        return []

    def _in_savepoint(self, work: Callable[..., R], *args: Any) -> R | Exception:
        """Returns the exception, unless the whole transaction was lost with it."""
        alias = self.store.sql.connection.alias
        try:
            with transaction.atomic(alias):
                return work(*args)
        except Exception as error:
            if transaction.get_rollback(alias):
                raise
            return error

    def blame(self, task_id: int, error: Exception | str) -> None:
        if task_id in self.set_aside:
            return
        cause = error if isinstance(error, str) else f"{type(error).__name__}: {error}".partition("\n")[0]
        cause = cause.encode("unicode_escape").decode()[:CAUSE_LENGTH]  # so that any database takes it
        earlier = self.retried.get(task_id)
        delay = min(2 * earlier.delay, LONGEST_DELAY) if earlier else FIRST_DELAY
        self.set_aside[task_id] = Fault(
            cause, earlier.since if earlier else self.now, self.now + delay, delay
        )
        self.dropped.add(task_id)
        if not earlier or earlier.cause != cause:
            self._unsaved.add(task_id)
