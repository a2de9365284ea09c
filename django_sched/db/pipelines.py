"""Reads as much of the dependency graph as is needed to say which runs belong together."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from django_sched import limits
from django_sched.db import Store
from django_sched.db.runs import ANY_RUN, PLAIN_RUN, SCHEDULED_RUN
from django_sched.db.tasks import Move
from django_sched.rules import timelines, timing
from django_sched.rules.graph import Edge
from django_sched.rules.history import History, RunSummary
from django_sched.rules.rows import RunRow, TaskRow
from django_sched.rules.states import Needs, OnFailure, Reason, Trigger
from django_sched.rules.timelines import Timeline
from django_sched.rules.timing import CLOCK_TOLERANCE, INSTANT

NEVER_RAN = (Reason.OVERLAP, Reason.MISSED, Reason.DISABLED)

Span = tuple[datetime, datetime]


class Input(NamedTuple):
    """One edge of a run, with the prerequisite's run that counts for it."""

    edge: Edge
    task: TaskRow | None
    """None if the prerequisite was deleted with raw SQL, or cannot be read."""
    at: datetime | None = None
    """The time of the prerequisite's occurrence that belongs with the run."""
    run: RunSummary | None = None
    may_come: bool = False
    """Whether it is still worth waiting for a run that does not exist."""
    is_late: bool = False
    """Whether that is because the scheduler has not got to it yet."""
    too_many: bool = False
    """Whether the edge needs more runs than the limit."""
    is_empty: bool = False
    """Whether the edge needs all the runs of a period in which the prerequisite has no occurrence."""


class Stored:
    """A task's runs in some period, with the nearest on each side, and its occurrences if it has any."""

    def __init__(self, runs: list[RunSummary], history: History | None) -> None:
        self.history = history
        self.runs = {run.scheduled_for: run for run in runs}
        """The last attempt at each time, oldest first."""
        self._times = list(self.runs)
        self._stretches = [run for run in runs if run.covers_until]

    def at(self, at: datetime) -> RunSummary | None:
        """The run for this time, or the skipped stretch that holds it."""
        holding = (run for run in self._stretches if run.scheduled_for <= at <= (run.covers_until or at))
        return self.runs.get(at) or next(holding, None)

    def between(self, after: datetime | None, until: datetime | None) -> list[RunSummary]:
        first = bisect_right(self._times, after) if after else 0
        last = bisect_right(self._times, until) if until else None
        return [self.runs[at] for at in self._times[first:last]]


class Pipelines:
    """Keeps what it has read, so it is for a short time only.

    `read_tasks` leaves out the tasks that are `unreadable`.
    """

    def __init__(
        self,
        store: Store,
        now: datetime,
        read_tasks: Callable[[list[int]], Iterable[TaskRow]] | None = None,
        unreadable: Container[int] = (),
    ) -> None:
        self.store, self.now, self.unreadable = store, now, unreadable
        self.tasks: dict[int, TaskRow] = {}
        self.edges: dict[int, list[Edge]] = {}
        """By dependent."""
        self.followers: dict[int, list[int]] = {}
        """The `@after` tasks directly behind each task."""
        self._read_tasks = read_tasks or (lambda ids: store.tasks.read(ids).values())
        self._unlimited: dict[int, Timeline] = {}
        self._timelines: dict[int, Timeline | None] = {}
        self._leaders: dict[int, int] = {}
        """For a follower with one pacemaker, the task at the head of its chain."""

    # The graph.

    def move(self, moves: Iterable[Move]) -> None:
        """Keep up with cursors that have been moved since they were read."""
        for task, position in moves if self.tasks else ():
            if task.id in self.tasks:
                known = self.tasks[task.id].position
                if task.is_after and known:  # one step can move it twice: for an edit, and for its pacemaker
                    last_at = max(filter(None, [known.last_at, position.last_at]), default=None)
                    position = position._replace(last_at=last_at)
                self.tasks[task.id] = self.tasks[task.id].at(position)

    def load_tasks(self, task_ids: Iterable[int]) -> None:
        if unread := list(set(task_ids) - self.tasks.keys()):
            self.tasks |= {task.id: task for task in self._read_tasks(unread)}

    def load_prerequisites(self, task_ids: Iterable[int]) -> list[Edge]:
        """Read these tasks, their prerequisites, and so on through `@after` tasks. Returns the new edges."""
        level, found = set(task_ids), []
        self.load_tasks(level)
        while level := level - self.edges.keys():
            edges = self.store.tasks.edges_into(level)
            self.edges |= {task_id: [] for task_id in level}
            found += edges
            for edge in edges:
                self.edges[edge.task_id].append(edge)
            self.load_tasks(others := {edge.prerequisite_id for edge in edges})
            level = {pk for pk in others if pk in self.tasks and self.tasks[pk].is_after}
        return found

    def load_followers(self, task_ids: Iterable[int]) -> set[int]:
        """Read and return the `@after` tasks behind these tasks, however far."""
        level, found = set(task_ids), set[int]()
        while level:
            unread = level - self.followers.keys()
            pairs = self.store.tasks.dependents(unread, "after")
            self.followers |= {task_id: [] for task_id in unread}
            for task_id, prerequisite_id in pairs:
                self.followers[prerequisite_id].append(task_id)
            level = {follower for task_id in level for follower in self.followers[task_id]} - found
            found |= level
        return found

    def pacemakers(self, task_id: int) -> list[int]:
        """The prerequisites that decide when an `@after` task runs. One-time tasks count only if all are."""
        others = [edge.prerequisite_id for edge in self.edges[task_id]]
        return [pk for pk in others if pk not in self.tasks or not self.tasks[pk].runs_once] or others

    def timeline(self, task_id: int) -> Timeline | None:
        """None if the task, or one that it follows, has no fire times. Needs `load_prerequisites`."""
        path = [task_id]  # not recursion, because a pipeline may be thousands deep
        visiting = set[int]()
        while task_id not in self._timelines:
            task = self.tasks.get(current := path[-1])
            others = self.pacemakers(current) if task and task.is_after else []
            visiting.add(current)
            if unknown := [pk for pk in others if pk not in self._timelines and pk not in visiting]:
                path.append(unknown[0])
            else:
                inputs = [self._timelines.get(pk) for pk in others]
                self._timelines[path.pop()] = task and self._timeline(task, inputs)
        return self._timelines[task_id]

    def _timeline(self, task: TaskRow, inputs: list[Timeline | None]) -> Timeline | None:
        position = timing.reposition(task.position, task.timing, self.now)[0]
        if position.problem or (schedule := task.timing.parse()).kind == "manual":
            return None
        if not task.is_after:
            timeline = unlimited = timelines.of_schedule(schedule, position.anchor)
        elif inputs and all(inputs):
            timeline = timelines.of_follower(filter(None, inputs))
            unlimited = timelines.of_follower(self._unlimited[pk] for pk in self.pacemakers(task.id))
            if len(inputs) == 1:
                [pacemaker] = self.pacemakers(task.id)
                self._leaders[task.id] = self._leaders.get(pacemaker, pacemaker)
        else:
            return None
        self._unlimited[task.id] = unlimited
        return timelines.limited(timeline, task.timing.starts_at, task.timing.ends_at)

    def previous_fire_time(self, task_id: int, at: datetime) -> datetime | None:
        """By the schedules as they are now, and whatever the task's start and end dates."""
        return self._unlimited[task_id].previous(at) if self.timeline(task_id) else None

    # Runs.

    def history(self, task_id: int, start: datetime, end: datetime) -> History | None:
        """The task's occurrences in this period. None if it has no fire times."""
        return self.histories({task_id: (start, end)})[task_id]

    def histories(self, spans: Mapping[int, Span]) -> dict[int, History | None]:
        self.load_prerequisites(spans)
        timed = {pk: (start - INSTANT, end) for pk, (start, end) in spans.items() if self.timeline(pk)}
        return dict.fromkeys(spans) | {pk: stored.history for pk, stored in self._read(timed).items()}

    def interval_starts(self, times: Iterable[tuple[int, datetime]]) -> dict[tuple[int, datetime], datetime]:
        """For each task and time, the task's previous occurrence, if it has one."""
        times, starts = list(times), {}
        histories = self.histories(_spans((task_id, at, at) for task_id, at in times))
        for task_id, at in times:
            history = histories[task_id]
            if history and (start := history.previous(at) or self.previous_fire_time(task_id, at)):
                starts[task_id, at] = start
        return starts

    def interval(self, task_id: int, at: datetime) -> tuple[datetime | None, datetime]:
        """The period that a run at this time stands for, unless it has one stored."""
        return self.interval_starts([(task_id, at)]).get((task_id, at)), at

    def inputs(self, runs: Sequence[RunRow], *, every: bool = False) -> list[list[Input]]:
        """For each run, which runs of its prerequisites count. The runs need not be stored.

        An edge's inputs end with the first that has no run, unless `every` one is asked for.
        """
        self.load_prerequisites(run.task.id for run in runs)
        found: dict[RunRow, list[Input]] = {run: [] for run in runs}
        wanted = []
        successes = self.store.runs.latest_success(
            {edge.prerequisite_id for run in runs for edge in self.edges[run.task.id] if self._is_done(edge)}
        )
        for run in runs:
            known = successes | self._same_key(run) if run.key else successes
            for edge in self.edges[run.task.id]:
                if other := known.get(edge.prerequisite_id):
                    found[run].append(Input(edge, self.tasks.get(other.task_id), other.scheduled_for, other))
                else:
                    wanted.append((run, edge))
        starts = self._starts({run for run, edge in wanted if _looks_back(edge)})
        for is_extra in (False, True):
            alike = [
                (run, edge, starts[run] if _looks_back(edge) else None)
                for run, edge in wanted
                if _is_extra(run) == is_extra
            ]
            spans = _spans(
                (edge.prerequisite_id, since or run.scheduled_for, run.scheduled_for)
                for run, edge, since in alike
            )
            stored = self._read(spans, with_manual=is_extra)
            for run, edge, since in alike:
                for each in self._inputs(run, edge, since, stored[edge.prerequisite_id]):
                    found[run].append(each)
                    if not (each.run or every or edge.on_failure == OnFailure.ONLY):
                        break
        return list(found.values())

    def _starts(self, runs: set[RunRow]) -> dict[RunRow, datetime | None]:
        """Where the period of each run begins. Without fire times, that is at its task's previous run."""
        found = self.interval_starts((r.task.id, r.scheduled_for) for r in runs if not r.interval_start)
        starts = {run: run.interval_start or found.get((run.task.id, run.scheduled_for)) for run in runs}
        for run in runs:
            if not (starts[run] or self.timeline(run.task.id)):
                last = self.store.runs.latest_unskipped([run.task.id], run.scheduled_for - INSTANT)
                starts[run] = last[run.task.id].scheduled_for if last else None
        return starts

    def _is_done(self, edge: Edge) -> bool:
        return edge.prerequisite_id in self.tasks and self.tasks[edge.prerequisite_id].is_done

    def _same_key(self, run: RunRow) -> dict[int, RunSummary]:
        """The prerequisites' runs from which a one-off run has followed."""
        others = [edge.prerequisite_id for edge in self.edges[run.task.id] if run.task.is_after]
        return self.store.runs.with_key(others, run.scheduled_for, run.key)

    def _read(self, spans: Mapping[int, Span], *, with_manual: bool = False) -> dict[int, Stored]:
        """Tasks with the same span share their queries, so a burst takes few."""
        by_span, stored = defaultdict(set), {}
        for task_id, span in spans.items():
            by_span[span].add(task_id)
        for span, task_ids in by_span.items():
            leaders = {self._leaders[pk] for pk in task_ids if self.timeline(pk) and pk in self._leaders}
            runs = self._read_span(task_ids | leaders, *span, with_manual=with_manual)
            histories = {pk: self._history(pk, runs[pk], self.timeline(pk)) for pk in leaders}
            for pk in task_ids:
                timeline = self.timeline(pk)
                if pk in self._leaders and (leader := histories[self._leaders[pk]]):
                    own = self.tasks[pk].timing
                    timeline = timelines.Limited(leader, own.starts_at, own.ends_at)
                stored[pk] = Stored(runs[pk], self._history(pk, runs[pk], timeline))
        return stored

    def _history(self, task_id: int, runs: list[RunSummary], timeline: Timeline | None) -> History | None:
        if not timeline:
            return None
        task = self.tasks[task_id]
        return History(timeline, runs, timing.reposition(task.position, task.timing, self.now)[0])

    def _read_span(
        self, task_ids: set[int], start: datetime, end: datetime, *, with_manual: bool
    ) -> defaultdict[int, list[RunSummary]]:
        """Each task's runs in this period, with the nearest on each side, oldest first."""
        store = self.store.runs
        runs = set(store.between(task_ids, start, end + INSTANT))
        runs = {run for run in runs if not (run.by_hand and run.reason == Reason.OVERLAP)}
        if start == end:  # a run at that very instant answers every question
            task_ids = task_ids - {run.task_id for run in runs if with_manual or not run.is_manual}
        timed = {pk for pk in task_ids if self.timeline(pk)}
        searches = {SCHEDULED_RUN: timed, PLAIN_RUN: timed if with_manual else (), ANY_RUN: task_ids - timed}
        for which, ids in searches.items():
            runs.update(store.latest(ids, start, which).values())
            runs.update(store.first(ids, end, max(end, self.now) + CLOCK_TOLERANCE, which).values())
        by_task = defaultdict(list)
        for run in sorted(runs, key=lambda run: (run.scheduled_for, run.attempt)):
            by_task[run.task_id].append(run)
        return by_task

    def _inputs(self, run: RunRow, edge: Edge, since: datetime | None, stored: Stored) -> list[Input]:
        task = self.tasks.get(edge.prerequisite_id)
        latest = self._latest(run, edge, stored)
        if not (since and task and latest.at) or task.runs_once:
            return [latest]
        if edge.needs == Needs.LATEST:
            return [self._latest_failure(run, latest, since, stored)]
        if stored.history:
            times = list(islice(stored.history.between(since, run.scheduled_for), limits.INPUTS + 1))
            if (
                latest.run
                and latest.run.is_manual
                and latest.at == run.scheduled_for
                and latest.at not in times
            ):
                times.append(latest.at)
        else:
            others = stored.between(since, run.scheduled_for)
            times = [other.scheduled_for for other in others if other.reason not in NEVER_RAN]
        if not times or len(times) > limits.INPUTS:
            return [Input(edge, task, too_many=bool(times), is_empty=not times)]
        return [self._input_at(run, edge, at, stored) for at in times]

    def _latest(self, run: RunRow, edge: Edge, stored: Stored) -> Input:
        at = stored.history.latest(run.scheduled_for) if stored.history else None
        if _is_extra(run) or not stored.history:
            others = [o for o in stored.between(at, run.scheduled_for) if _may_use(run, o, stored)]
            at = others[-1].scheduled_for if others else at
        return self._input_at(run, edge, at, stored)

    def _latest_failure(self, run: RunRow, latest: Input, since: datetime, stored: Stored) -> Input:
        """For a handler that is slower than its prerequisite, the latest failure since its previous run."""
        if _is_extra(run) or not stored.history:
            return latest
        failed = [o for o in stored.between(since, run.scheduled_for) if o.may_fail and not o.is_manual]
        return Input(latest.edge, latest.task, failed[-1].scheduled_for, failed[-1]) if failed else latest

    def _input_at(self, run: RunRow, edge: Edge, at: datetime | None, stored: Stored) -> Input:
        pk, task = edge.prerequisite_id, self.tasks.get(edge.prerequisite_id)
        if at and (other := stored.at(at)):
            return Input(edge, task, at, other)
        if self._is_behind(pk, at or run.scheduled_for):
            return Input(edge, task, at, may_come=True, is_late=True)
        is_live = run.trigger not in (Trigger.BACKFILL, Trigger.CATCH_UP) and run.attempt == 1
        has_limit = edge.delay or not run.task.is_after or _is_extra(run)
        if not (is_live and has_limit) or (at and edge.needs == Needs.ALL):
            return Input(edge, task, at)
        # If it has never run, a live dependent takes its first run.
        if first := next((o for o in stored.runs.values() if _may_use(run, o, stored)), None):
            is_new = first.scheduled_for > run.scheduled_for and first.id > run.id > 0
            return Input(edge, task, at, first if is_new else None)
        return Input(edge, task, at, may_come=True)

    def _is_behind(self, task_id: int, at: datetime) -> bool:
        """Whether the scheduler has yet to make this task's occurrences up to this time."""
        level, seen = {task_id}, set[int]()
        while level := level - seen:
            seen |= level
            tasks = [self.tasks[pk] for pk in level if pk in self.tasks]
            if any(pk in self.unreadable for pk in level):
                return True
            for task in tasks:
                fires_at = timing.reposition(task.position, task.timing, self.now)[0].fires_at
                if fires_at and fires_at <= at:
                    return True
            level = {edge.prerequisite_id for task in tasks if task.is_after for edge in self.edges[task.id]}
        return False


def _is_extra(run: RunRow) -> bool:
    return run.is_manual or bool(run.key)


def _looks_back(edge: Edge) -> bool:
    return edge.needs == Needs.ALL or edge.on_failure == OnFailure.ONLY


def _may_use(run: RunRow, other: RunSummary, stored: Stored) -> bool:
    """A scheduled run uses only scheduled runs, unless the prerequisite has no schedule."""
    if not (other.is_manual and stored.history):
        return True
    return _is_extra(run) and (other.scheduled_for == run.scheduled_for or not other.has_own_kwargs)


def _spans(periods: Iterable[tuple[int, datetime, datetime]]) -> dict[int, Span]:
    """For each task, the shortest span that holds all its periods."""
    spans: dict[int, Span] = {}
    for task_id, start, end in periods:
        first, last = spans.get(task_id, (start, end))
        spans[task_id] = min(first, start), max(last, end)
    return spans
