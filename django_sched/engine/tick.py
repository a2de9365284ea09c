"""One transaction of a scheduler or a remote worker, and how a task's fault is kept from failing it."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple, ParamSpec, TypeVar

from django.db import Error as DatabaseError
from django.db import transaction

from django_sched.db import Stale, Store, WriteBatch
from django_sched.db.sql import Locked
from django_sched.executors.messages import Outcome
from django_sched.models import Run, SetAside
from django_sched.models.database import in_halves
from django_sched.rules.rows import RunRow, TaskRow
from django_sched.rules.states import Reason, State

logger = logging.getLogger("django_sched")

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

FIRST_DELAY, LONGEST_DELAY = timedelta(seconds=0.5), timedelta(seconds=4)
RETRIED_PER_TICK = 500
RUN_DELAY = timedelta(seconds=1)
REFUSED_RUNS_OF_TASK = 50
"""If more are refused in one tick, the fault is taken to be their task's."""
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


class Suspect(NamedTuple):
    """Who is at fault if some work fails."""

    task_id: int
    run_id: int = 0
    """Given for a run with a key."""

    @classmethod
    def of(cls, run: RunRow) -> "Suspect":
        return cls(run.task.id, run.id if run.key else 0)


class Fault(NamedTuple):
    cause: str
    since: datetime
    retry_at: datetime
    delay: timedelta = FIRST_DELAY


class Quarantine:
    """Keeps a fault with the task that has it, whether it is a bad value, a refused write or a locked row.

    A tick first does its work in bulk. If it fails, the next one does each batch in a savepoint, and a batch
    that fails in halves, down to the task at fault. That task is set aside, and tried again later. A run
    with a key is one of many, so it alone is held back, unless many of its task's are refused.

    Each tick works on a copy, made by `for_tick`, which takes the place of the original at the commit.
    """

    def __init__(self, store: Store, now: datetime) -> None:
        self._store, self._now = store, now
        self.in_savepoints = self.after_failure = False
        self.set_aside: dict[int, Fault] = {}
        self.retried: dict[int, Fault] = {}
        """The tasks that get another try in this tick."""
        self.held_runs: dict[int, datetime] = {}
        """The runs that are held back, and until when."""
        self._refusals = Counter[int]()
        self._stale: set[int] = set()
        self._stale_runs: list[int] = []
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
        copy.held_runs = {pk: at for pk, at in self.held_runs.items() if now < at <= now + RUN_DELAY}
        copy.after_failure = after_failure
        copy._savepoints_until, copy._unsaved = self._savepoints_until, set(self._unsaved)
        copy.in_savepoints = after_failure or bool(copy.retried) or time.monotonic() < self._savepoints_until
        return copy

    def load(self) -> None:
        """Try at once the tasks that another leader has set aside, or a tick whose commit got no answer."""
        for task_id, row in self._store.tasks.set_aside().items():
            if task_id not in self.retried:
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
        return min(
            [*(fault.retry_at for fault in self.set_aside.values()), *self.held_runs.values()], default=None
        )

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
        self._each([task_id], lambda _ids: work(*args, **kwargs), Suspect)

    def read(self, task_ids: Iterable[int], query: Callable[[list[int]], Iterable[R]]) -> list[R]:
        """What `query` returns for those of these tasks that can be read."""
        return [row for rows in self._each(list(task_ids), query, Suspect) for row in rows]

    def read_runs(self, runs: list[Suspect], query: Callable[[list[int]], Iterable[R]]) -> list[R]:
        """The same for runs in lanes. In savepoints it leaves out locked ones, before a write meets them."""
        if self.in_savepoints:
            for run_id in self._store.sql.locked(Run, [run.run_id for run in runs]):
                self._hold(run_id)
        results = self._each(runs, lambda some: query([run.run_id for run in some]), lambda run: run)
        return [row for rows in results for row in rows]

    def write(
        self,
        items: list[T],
        write: Callable[[list[T]], R],
        suspect: Callable[[T], Suspect],
        alternatives: Callable[[T], Iterable[T]] | None = None,
    ) -> list[R]:
        """Write what can be written. An item that is refused is tried in its `alternatives` first."""
        before = len(self.set_aside)
        results = self._each(items, write, suspect, alternatives)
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
        cause, earlier = _cause(error), self.retried.get(task_id)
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

    def take_stale_runs(self) -> list[int]:
        stale, self._stale_runs = self._stale_runs, []
        return stale

    def _hold(self, run_id: int) -> None:
        self.held_runs[run_id] = self._now + RUN_DELAY
        self._stale_runs.append(run_id)
        self._savepoints_until = time.monotonic() + SAVEPOINT_SECONDS

    def _refused(self, suspect: Suspect, error: Exception) -> None:
        task_id, run_id = suspect
        self._refusals[task_id] += 1
        if isinstance(error, Stale):
            self.mark_stale(task_id)
        elif run_id and self._refusals[task_id] <= REFUSED_RUNS_OF_TASK:
            _log_held(run_id, _cause(error))
            self._hold(run_id)
        else:
            self.blame(task_id, error)

    def _avoid(self, locked: Locked, suspects: list[Suspect]) -> bool:
        """`Locked` names its rows and tasks, so a thousand need no halving. Returns whether any were ours."""
        if run_ids := {each.run_id for each in suspects}.intersection(locked.run_ids):
            for run_id in run_ids:
                self._hold(run_id)
            return True
        for task_id in (task_ids := locked.task_ids.intersection(each.task_id for each in suspects)):
            self.blame(task_id, str(locked))
        return bool(task_ids)

    def _each(
        self,
        items: list[T],
        work: Callable[[list[T]], R],
        suspect: Callable[[T], Suspect],
        alternatives: Callable[[T], Iterable[T]] | None = None,
    ) -> list[R]:
        def is_healthy(item: T) -> bool:
            task_id, run_id = suspect(item)
            return task_id not in self.set_aside and run_id not in self.held_runs

        def attempt(some: list[T]) -> list[R] | Exception:
            if not (some := list(filter(is_healthy, some))):  # an earlier half may have set their task aside
                return []
            result = self._in_savepoint(lambda: [work(some)])
            if isinstance(result, Locked) and self._avoid(result, list(map(suspect, some))):
                return attempt(some)
            return result

        if not self.in_savepoints:
            items = list(filter(is_healthy, items)) if self.set_aside or self.held_runs else items
            return [work(items)] if items else []
        results: list[R] = []
        for some, result in in_halves(items, attempt):
            if isinstance(result, Exception) and not isinstance(result, Stale) and alternatives:
                tries = (attempt([other]) for other in alternatives(some[0]))
                result = next((each for each in tries if not isinstance(each, Exception)), result)
            if isinstance(result, Exception):
                self._refused(suspect(some[0]), result)
            else:
                results += result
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


def _cause(error: Exception | str) -> str:
    cause = error if isinstance(error, str) else f"{type(error).__name__}: {error}".partition("\n")[0]
    return cause.encode("unicode_escape").decode()[:CAUSE_LENGTH]  # so that any database takes it


@lru_cache(maxsize=1_000)  # once, however often it is tried again
def _log_held(run_id: int, cause: str) -> None:
    logger.warning("Run %d is held back, and will be tried again: %s", run_id, cause)
