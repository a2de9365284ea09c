"""Reads as much of the dependency graph as is needed to say which runs belong together."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from itertools import islice
from typing import NamedTuple

from django_sched import limits
from django_sched.db import Store
from django_sched.db.rows import Edge, RunRow, RunSummary, TaskRow
from django_sched.db.tasks import Move
from django_sched.rules import pairing, timing
from django_sched.rules.pairing import Timeline
from django_sched.rules.states import UNFINISHED, Needs, OnFailure, Reason, State, Trigger
from django_sched.rules.timing import INSTANT

NEVER_RAN = (Reason.OVERLAP, Reason.MISSED, Reason.DISABLED)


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


class Periods(NamedTuple):
    """The times of the prerequisite's occurrences that belong with a run, and that of the one after them."""

    starts: list[datetime]
    end: datetime | None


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
        self._is_manual_time = cache(store.runs.is_manual_time)

    # The graph.

    def move(self, moves: Iterable[Move]) -> None:
        """Keep up with cursors that have been moved since they were read."""
        for task, position in moves if self.tasks else ():
            if task.id in self.tasks:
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
            timeline = unlimited = pairing.of_schedule(schedule, position.anchor)
        elif inputs and all(inputs):
            timeline = pairing.of_follower(filter(None, inputs))
            unlimited = pairing.of_follower(self._unlimited[pk] for pk in self.pacemakers(task.id))
        else:
            return None
        self._unlimited[task.id] = unlimited
        return pairing.limited(timeline, task.timing.starts_at, task.timing.ends_at)

    def interval(self, task_id: int, at: datetime) -> tuple[datetime | None, datetime]:
        """The period that a run at this time stands for, from the task's previous fire time if it has one."""
        self.load_prerequisites([task_id])
        return self._unlimited[task_id].previous(at) if self.timeline(task_id) else None, at

    # Runs.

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
        periods = self._periods(wanted)
        stored = self._read_periods(wanted, periods)
        for (run, edge), (starts, end) in zip(wanted, periods, strict=True):
            if not starts:
                found[run].append(self._absent(run, edge, None))
            elif len(starts) > limits.INPUTS:
                found[run].append(Input(edge, self.tasks.get(edge.prerequisite_id), too_many=True))
            else:
                for each in self._inputs(run, edge, starts, stored[edge.prerequisite_id, starts[0], end]):
                    found[run].append(self._earlier_failure(run, each) or each)
                    if not (each.run or every or edge.on_failure == OnFailure.ONLY):
                        break
        return list(found.values())

    def _earlier_failure(self, run: RunRow, each: Input) -> Input | None:
        """For a handler that is slower than its prerequisite, the latest failure since its previous run."""
        if each.edge.on_failure != OnFailure.ONLY or each.edge.needs != Needs.LATEST:
            return None
        pk, timeline = each.edge.prerequisite_id, self.timeline(each.edge.prerequisite_id)
        if not (timeline and each.at) or self._is_extra(run) or (each.run and each.run.may_fail):
            return None
        since, previous = self.interval(run.task.id, run.scheduled_for)[0], timeline.previous(each.at)
        if not (since and previous and previous > since):
            return None
        last_attempts = {
            other.scheduled_for: other for other in self.store.runs.between([pk], since + INSTANT, each.at)
        }
        failed = [other for other in last_attempts.values() if other.may_fail]
        return Input(each.edge, each.task, failed[-1].scheduled_for, failed[-1]) if failed else None

    def _is_done(self, edge: Edge) -> bool:
        return edge.prerequisite_id in self.tasks and self.tasks[edge.prerequisite_id].is_done

    def _same_key(self, run: RunRow) -> dict[int, RunSummary]:
        """The prerequisites' runs from which a one-off run has followed."""
        others = [edge.prerequisite_id for edge in self.edges[run.task.id] if run.task.is_after]
        return self.store.runs.with_key(others, run.scheduled_for, run.key)

    def _periods(self, wanted: list[tuple[RunRow, Edge]]) -> list[Periods]:
        unscheduled = defaultdict(set)
        for run, edge in wanted:
            if not self.timeline(edge.prerequisite_id):
                unscheduled[run.scheduled_for].add(edge.prerequisite_id)
        latest = {at: self.store.runs.latest(ids, at) for at, ids in unscheduled.items()}
        periods = []
        for run, edge in wanted:
            at, timeline = run.scheduled_for, self.timeline(edge.prerequisite_id)
            starts = self._all_since_previous(run, edge) if edge.needs == Needs.ALL else []
            if not starts and timeline:
                starts = list(filter(None, [timeline.latest(at)]))
            elif not starts and (last := latest[at].get(edge.prerequisite_id)):
                starts = [last.scheduled_for]
            periods.append(Periods(starts, timeline.next_after(starts[-1]) if timeline and starts else None))
        return periods

    def _all_since_previous(self, run: RunRow, edge: Edge) -> list[datetime]:
        """The prerequisite's occurrences since the dependent's previous one."""
        pk, runs = edge.prerequisite_id, self.store.runs
        since, at = self.interval(run.task.id, run.scheduled_for)
        if not self.timeline(run.task.id) and (last := runs.latest_unskipped([run.task.id], at - INSTANT)):
            since = last[run.task.id].scheduled_for
        if not since:
            return []
        if timeline := self.timeline(pk):
            return list(islice(timeline.between(since, at), limits.INPUTS + 1))
        stored = runs.between([pk], since + INSTANT, at + INSTANT)
        return sorted({other.scheduled_for for other in stored if other.reason not in NEVER_RAN})

    def _read_periods(
        self, wanted: list[tuple[RunRow, Edge]], periods: list[Periods]
    ) -> defaultdict[tuple[int, datetime, datetime | None], dict[datetime, RunSummary]]:
        """The last attempt at each occurrence in these periods. Those of a burst take one query."""
        by_range = defaultdict(set)
        for (_run, edge), (starts, end) in zip(wanted, periods, strict=True):
            if 0 < len(starts) <= limits.INPUTS:
                by_range[starts[0], end].add(edge.prerequisite_id)
        stored = defaultdict[tuple[int, datetime, datetime | None], dict[datetime, RunSummary]](dict)
        for (start, end), task_ids in by_range.items():
            for row in self.store.runs.between(task_ids, start, end):
                stored[row.task_id, start, end][row.scheduled_for] = row
        return stored

    def _inputs(
        self, run: RunRow, edge: Edge, starts: list[datetime], stored: dict[datetime, RunSummary]
    ) -> Iterator[Input]:
        in_period: list[list[RunSummary]] = [[] for _start in starts]
        for at, other in stored.items():
            in_period[bisect_right(starts, at) - 1].append(other)
        last = None
        for at, others in zip(starts, in_period, strict=True):
            chosen = self._choose(run, edge, at, others)
            if not chosen and last and last.covers_until and last.covers_until >= at:
                chosen = last
            each = (
                Input(edge, self.tasks.get(edge.prerequisite_id), at, chosen)
                if chosen
                else self._absent(run, edge, at)
            )
            yield each
            last = each.run

    def _choose(
        self, run: RunRow, edge: Edge, at: datetime, in_period: list[RunSummary]
    ) -> RunSummary | None:
        """The prerequisite's run at `at`, or another of the same period that takes its place."""
        chosen = in_period[0] if in_period and in_period[0].scheduled_for == at else None
        others = [other for other in in_period if other.scheduled_for > at and other.reason not in NEVER_RAN]
        if not others:
            return chosen
        newest_first = [other for other in reversed(others) if other.scheduled_for <= run.scheduled_for]
        if self._is_extra(run):  # a run that a person started takes the newest data
            chosen = newest_first[0] if newest_first else chosen
            if chosen and chosen.scheduled_for == run.scheduled_for:  # they are one occurrence
                return chosen
        elif not chosen:
            chosen = next((other for other in newest_first if self._had_other_times(edge, other, at)), None)
        if chosen and (chosen.state == State.COMPLETED or chosen.state in UNFINISHED):
            return chosen
        for other in reversed(others):
            is_later = not chosen or other.scheduled_for > chosen.scheduled_for
            # A wrong clock may have left a run far in the future, and nothing must wait for that.
            is_ahead = timing.is_ahead(other.scheduled_for, self.now)
            if is_later and not is_ahead and self._is_manual_time(other.scheduled_for):
                return other
        return chosen

    def _had_other_times(self, edge: Edge, other: RunSummary, at: datetime) -> bool:
        """Whether this run is the one for `at`, made before the prerequisite's schedule was changed.

        All the runs of a period cannot be matched in this way: some would count twice, or not at all.
        """
        timeline = self.timeline(edge.prerequisite_id)
        if not timeline or edge.needs == Needs.ALL:
            return False
        previous = timeline.previous(at)
        is_near = previous is not None and previous < other.scheduled_for
        return is_near and not self._is_manual_time(other.scheduled_for)

    def _absent(self, run: RunRow, edge: Edge, at: datetime | None) -> Input:
        """The input for an edge whose prerequisite has no run at the right time."""
        pk, task = edge.prerequisite_id, self.tasks.get(edge.prerequisite_id)
        if self._is_behind(pk, at or run.scheduled_for):
            return Input(edge, task, at, may_come=True, is_late=True)
        if before := self.store.runs.latest([pk], at or run.scheduled_for).get(pk):
            is_covered = at and before.covers_until and before.covers_until >= at
            counts = at and (is_covered or self._had_other_times(edge, before, at))
            return Input(edge, task, at, before if counts else None)
        if at and edge.needs == Needs.ALL:
            return Input(edge, task, at)
        # It has never run. A live dependent takes its first run, unless it would wait for that without limit.
        is_live = run.trigger not in (Trigger.BACKFILL, Trigger.CATCH_UP) and run.attempt == 1
        if not is_live or (run.task.is_after and not edge.delay and not self._is_extra(run)):
            return Input(edge, task, at)
        if first := self.store.runs.first([pk]).get(pk):
            return Input(edge, task, at, first if first.id > run.id > 0 else None)
        return Input(edge, task, at, may_come=True)

    def _is_extra(self, run: RunRow) -> bool:
        """Whether the run lies outside its task's timeline, as one does that a person started."""
        if run.trigger in (Trigger.MANUAL, Trigger.ONE_OFF):
            return True
        if not run.task.is_after:
            return False
        timeline = self.timeline(run.task.id)
        return not (timeline and timeline.includes(run.scheduled_for))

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
