"""One transaction of a scheduler or a remote worker, and how a task's fault is kept from failing it."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple, ParamSpec, TypeVar

from django.db import Error as DatabaseError
from django.db import transaction

from django_sched.db import Stale, Store, WriteBatch
from django_sched.db.sql import Locked
from django_sched.executors.messages import Outcome
from django_sched.models import SetAside
from django_sched.models.database import in_halves
from django_sched.rules.rows import RunRow, TaskRow
from django_sched.rules.states import Reason, State

logger = logging.getLogger("django_sched")

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

FIRST_DELAY, LONGEST_DELAY = timedelta(seconds=0.5), timedelta(seconds=4)
RETRIED_PER_TICK = 500
SAVEPOINT_SECONDS = 10.0
"""How long ticks use savepoints after a write was at fault, since the same write may come up again."""
CAUSE_LENGTH = 1_000


class Event(NamedTuple):
    """A run started or ended. Logs, signals and alerts are made from these."""

    run_id: int
    task_id: int
    task_name: str
    state: str
    reason: str = ""
    error: str = ""
    outcome: Outcome | None = None

    @property
    def is_trouble(self) -> bool:
        """Whether it may call for an alert."""
        return self.reason == Reason.OVERLAP or (
            self.state == State.FAILED and self.reason != Reason.CANCELLED
        )


class Agenda(NamedTuple):
    """What a tick has to do, besides recording outcomes and claiming runs."""

    edits: bool = True
    """Read the commands, and stop the jobs that are no longer wanted."""
    beat: bool = False
    """Show that this process is alive, how far its jobs have got, and what runs wait for."""
    sweep: bool = False
    """Look for changes that no command has announced."""


@dataclass(slots=True)
class Tick:
    """All that one transaction has done so far. A rollback drops it, with nothing to undo."""

    store: Store
    batch: WriteBatch
    quarantine: "Quarantine"
    agenda: Agenda
    now: datetime
    is_routine: bool = False
    """Whether it only records successes and claims runs. A leader then makes no query outside `batch`."""

    # What the planner has to hear of, by id.
    completed_runs: list[int] = field(default_factory=list)
    changed_runs: list[int] = field(default_factory=list)
    changed_tasks: list[int] = field(default_factory=list)

    # What is acted on after the commit.
    settled: set[int] = field(default_factory=set)
    """This process's runs of which nothing more has to be stored."""
    sent: list[RunRow] = field(default_factory=list)
    """The runs to offer to remote executors."""
    events: list[Event] = field(default_factory=list)
    edited_tasks: set[int] = field(default_factory=set)
    saw_peer: bool = False
    """Whether another scheduler was found alive."""

    def read_tasks(self, task_ids: Iterable[int]) -> list[TaskRow]:
        """Those that exist and can be read. The others are set aside."""
        return self.quarantine.read(task_ids, lambda ids: self.store.tasks.read(ids).values())


class Fault(NamedTuple):
    cause: str
    since: datetime
    retry_at: datetime
    delay: timedelta = FIRST_DELAY


class Quarantine:
    """Keeps a fault with the task that has it, whether it is a bad value, a refused write or a locked row.

    A tick first does its work in bulk. If it fails, the next one does each batch in a savepoint, and a batch
    that fails in halves, down to the task at fault. That task is set aside, and tried again later.

    Each tick works on a copy, made by `for_tick`, which takes the place of the original at the commit.
    """

    def __init__(self, store: Store, now: datetime) -> None:
        self._store, self._now = store, now
        self.in_savepoints = False
        self.set_aside: dict[int, Fault] = {}
        self.retried: dict[int, Fault] = {}
        """The tasks that get another try in this tick."""
        self._stale: set[int] = set()
        self._savepoints_until = 0.0
        self._unsaved: set[int] = set()
        self._news: dict[str, str] = {}
        """By task name, the cause that this tick has stored. It is empty for a task that is back."""

    # A tick.

    def for_tick(self, now: datetime, *, after_failure: bool) -> "Quarantine":
        copy = Quarantine(self._store, now)
        for task_id, fault in self.set_aside.items():
            is_waiting = now < fault.retry_at <= now + fault.delay  # not if the clock was set back
            if is_waiting or len(copy.retried) >= RETRIED_PER_TICK:
                copy.set_aside[task_id] = fault
            else:
                copy.retried[task_id] = fault
        copy._savepoints_until, copy._unsaved = self._savepoints_until, set(self._unsaved)
        copy.in_savepoints = after_failure or bool(copy.retried) or time.monotonic() < self._savepoints_until
        return copy

    def load(self) -> None:
        """On taking the lead, try at once the tasks that the last leader had set aside."""
        for task_id, row in self._store.tasks.set_aside().items():
            self.set_aside.setdefault(task_id, Fault(row.cause, row.since or self._now, self._now))

    def save(self) -> None:
        """At the end of a leader's tick, store which tasks are set aside. What cannot be stored now waits."""
        self._unsaved |= self.retried.keys() - self.set_aside.keys()
        if not self._unsaved:
            return
        names = self._store.tasks.names(self._unsaved)
        rows = {
            task_id: SetAside(task_id=task_id, cause=fault.cause, since=fault.since)
            for task_id in names
            if (fault := self.set_aside.get(task_id))
        }
        saved = self._in_savepoint(self._store.tasks.replace_set_aside, self._unsaved, rows)
        if not isinstance(saved, Exception):
            self._unsaved -= saved
            self._news = {names[pk]: rows[pk].cause if pk in rows else "" for pk in names.keys() & saved}

    def log(self) -> None:
        """After the commit, say what `save` has stored."""
        for name, cause in self._news.items():
            if cause:
                logger.warning("Task %r is set aside, and will be tried again: %s", name, cause)
            else:
                logger.info("Task %r is no longer set aside.", name)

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

    def attempt(self, task_id: int, work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Like `compute`, for a function that makes queries."""
        self._each([task_id], lambda _ids: work(*args, **kwargs), int, None)

    def read(self, task_ids: Iterable[int], query: Callable[[list[int]], Iterable[R]]) -> list[R]:
        """What `query` returns for those of these tasks that can be read."""
        return [row for rows in self._each(list(task_ids), query, int, None) for row in rows]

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
            self._savepoints_until = time.monotonic() + SAVEPOINT_SECONDS
        return results

    def succeeds(self, work: Callable[..., object], *args: Any) -> bool:
        """Try a write that nothing depends on."""
        return not isinstance(self._in_savepoint(work, *args), Exception)

    # Tasks at fault.

    def blame(self, task_id: int, error: Exception | str) -> None:
        if task_id in self.set_aside:
            return
        cause = error if isinstance(error, str) else f"{type(error).__name__}: {error}".partition("\n")[0]
        cause = cause.encode("unicode_escape").decode()[:CAUSE_LENGTH]  # so that any database takes it
        earlier = self.retried.get(task_id)
        since = earlier.since if earlier else self._now
        delay = min(2 * earlier.delay, LONGEST_DELAY) if earlier else FIRST_DELAY
        self.set_aside[task_id] = Fault(cause, since, self._now + delay, delay)
        self.mark_stale(task_id)
        if not earlier or earlier.cause != cause:
            self._unsaved.add(task_id)

    def mark_stale(self, task_id: int) -> None:
        """Say that the task's rows are not as the planner remembers them."""
        self._stale.add(task_id)

    def take_stale(self) -> set[int]:
        stale, self._stale = self._stale, set()
        return stale

    def _each(
        self,
        items: list[T],
        work: Callable[[list[T]], R],
        task_of: Callable[[T], int],
        alternatives: Callable[[T], Iterable[T]] | None,
    ) -> list[R]:
        def healthy(some: list[T]) -> list[T]:
            return [item for item in some if task_of(item) not in self.set_aside] if self.set_aside else some

        def attempt(some: list[T]) -> list[R] | Exception:
            if not (some := healthy(some)):  # an earlier half may have set their task aside
                return []
            result = self._in_savepoint(lambda: [work(some)])
            # `Locked` names its tasks, so a thousand locked rows need no halving.
            if isinstance(result, Locked) and (locked := result.task_ids.intersection(map(task_of, some))):
                for task_id in locked:
                    self.blame(task_id, str(result))
                return attempt(some)
            return result

        if not self.in_savepoints:
            items = healthy(items)
            return [work(items)] if items else []
        results: list[R] = []
        for some, result in in_halves(items, attempt):
            if not isinstance(result, Exception):
                results += result
            elif isinstance(result, Stale):
                self.mark_stale(task_of(some[0]))
            else:
                tries = (attempt([other]) for other in alternatives(some[0])) if alternatives else ()
                if stored := next((each for each in tries if not isinstance(each, Exception)), None):
                    results += stored
                else:
                    self.blame(task_of(some[0]), result)
        return results

    def _in_savepoint(self, work: Callable[..., R], *args: Any) -> R | Exception:
        """Returns the exception, unless the whole transaction was lost with it."""
        alias = self._store.sql.connection.alias
        try:
            with transaction.atomic(alias):
                return work(*args)
        except Exception as error:
            if transaction.get_rollback(alias):
                raise
            return error
