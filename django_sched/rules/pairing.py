"""Which runs of different tasks belong together. Pure: `db/dependencies.py` loads the rows.

A run belongs with each prerequisite's latest occurrence at or before its own time. With `needs="all"`, it
belongs with all those in its interval. A scheduled run uses only scheduled runs.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Mapping
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from django_sched import limits
from django_sched.rules import graph, timelines, timing
from django_sched.rules.graph import Edge
from django_sched.rules.rows import RunRow, RunSummary, TaskRow
from django_sched.rules.states import NEVER_RAN, Needs, OnFailure, Trigger
from django_sched.rules.timelines import History, Timeline
from django_sched.rules.timing import ScheduleSpec, ScheduleState


class TaskGraph:
    """Some tasks, with their prerequisites and so on through `@after` tasks, and their timelines."""

    def __init__(self, now: datetime, unreadable: Container[int] = ()) -> None:
        self.now, self.unreadable = now, unreadable
        self.tasks: dict[int, TaskRow] = {}
        self.edges: dict[int, list[Edge]] = {}
        """By dependent."""
        self.followers: dict[int, list[int]] = {}
        """The `@after` tasks directly behind each task."""
        self._timelines: dict[int, Timeline | None] = {}
        self._heads: dict[int, int] = {}

    def pacemakers(self, task_id: int) -> list[int]:
        """The prerequisites that decide when this task runs. Only an `@after` task has any."""
        is_after = task_id in self.tasks and self.tasks[task_id].is_after
        return self.pacemakers_among([e.prerequisite_id for e in self.edges[task_id]]) if is_after else []

    def pacemakers_among(self, task_ids: list[int]) -> list[int]:
        """One-time tasks count only if all are."""
        return [pk for pk in task_ids if pk not in self.tasks or not self.tasks[pk].runs_once] or task_ids

    def last_pacemakers(self, task_id: int) -> set[int]:
        """Those that will fire at the task's next occurrence, and so make it."""
        at = (timeline := self.timeline(task_id)) and timeline.next_after(self.now)
        firing = [
            pk for pk in self.pacemakers(task_id) if at and (own := self.timeline(pk)) and own.includes(at)
        ]
        return {pk for pk in firing if self.tasks[pk].timing.enabled}

    def followers_of(self, task_id: int) -> list[TaskRow]:
        """The `@after` tasks for which this one is a pacemaker, but for those that cannot be read."""
        readable = [
            pk for pk in self.followers.get(task_id, ()) if pk in self.edges and pk not in self.unreadable
        ]
        return [self.tasks[pk] for pk in readable if task_id in self.pacemakers(pk)]

    def head(self, task_id: int) -> int:
        """The task with which a chain of `@after` tasks begins. A join begins a chain of its own."""
        return self._heads.get(task_id, task_id) if self.timeline(task_id) else task_id

    def timeline(self, task_id: int) -> Timeline | None:
        """The task's times by today's schedules. None if it, or one that it follows, has no fire times."""
        path = [task_id]  # not recursion, because a pipeline may be thousands deep
        visiting = set[int]()
        while task_id not in self._timelines:
            visiting.add(current := path[-1])
            others = self.pacemakers(current)
            if unknown := [pk for pk in others if pk not in self._timelines and pk not in visiting]:
                path.append(unknown[0])
                continue
            task = self.tasks.get(path.pop())
            self._timelines[current] = task and self._timeline(
                task, [self._timelines.get(pk) for pk in others]
            )
            if len(others) == 1:
                self._heads[current] = self._heads.get(others[0], others[0])
        return self._timelines[task_id]

    def _timeline(self, task: TaskRow, inputs: list[Timeline | None]) -> Timeline | None:
        position = self._position(task)
        if position.problem or (schedule := task.timing.parse()).kind == "manual":
            return None
        if task.is_after:
            return _following(inputs, task.timing)
        timeline = timelines.of_schedule(schedule, position.anchor)
        return timelines.limited(timeline, task.timing.starts_at, task.timing.ends_at)

    def history(self, task_id: int, runs: Mapping[int, list[RunSummary]]) -> History | None:
        """The task's occurrences, given its runs and those of its `head`."""
        if not (timeline := self.timeline(task_id)):
            return None
        task, head = self.tasks[task_id], self.head(task_id)
        if head != task_id and (of_head := self.history(head, runs)):
            timeline = timelines.Limited(of_head, task.timing.starts_at, task.timing.ends_at)
        return History(timeline, runs[task_id], self._position(task))

    def previous_fire_time(self, task_id: int, at: datetime) -> datetime | None:
        """By today's schedules, whatever their start and end dates. A first run's interval starts there."""
        timeline = self.timeline(task_id)
        return timeline.unlimited().previous(at) if timeline else None

    def passed_over(self, task_id: int, first: datetime, last: datetime) -> dict[int, datetime]:
        """For each task behind this one, the last occurrence that it loses if these give it no runs."""
        lost, causes = dict[int, datetime](), deque([(task_id, last)])
        while causes:
            cause, last = causes.popleft()
            for task in self.followers_of(cause):
                at: datetime | None = last
                if len(self.pacemakers(task.id)) > 1:
                    timeline = self.timeline(task.id)
                    at = timeline.latest(last) if timeline else None
                if at and at >= first and (task.id not in lost or at > lost[task.id]):
                    lost[task.id] = at
                    causes.append((task.id, at))
        return lost

    def is_behind(self, task_id: int, at: datetime) -> bool:
        """Whether the scheduler has yet to make this task's occurrences up to this time."""
        level, seen = {task_id}, set[int]()
        while level := level - seen:
            seen |= level
            next_times = [self._position(self.tasks[pk]).fires_at for pk in level if pk in self.tasks]
            if any(pk in self.unreadable for pk in level) or any(time and time <= at for time in next_times):
                return True
            level = {other for pk in level for other in self.pacemakers(pk)}
        return False

    def has_finished(self, task: TaskRow) -> bool:
        """Whether it is a one-time task whose time has come and gone."""
        return task.is_done or (task.runs_once and not task.timing.once and not self._position(task).next_at)

    def runs_left(self, most: int) -> defaultdict[int, int]:
        """How many more runs each task can have, up to `most`. A follower stops with its pacemakers."""
        left = defaultdict[int, int](int)
        follows = {pk: self.pacemakers(pk) for pk in self.tasks}
        for pk in graph.in_order(follows):
            if (task := self.tasks.get(pk)) and task.timing.enabled and not task.is_done:
                left[pk] = min([1 if task.runs_once else most, *(left[other] for other in follows[pk])])
        return left

    def coming_after(self, task_ids: list[int], own: ScheduleSpec, most: int) -> list[datetime]:
        """The next occurrences that an `@after` task with this timing would get behind these tasks."""
        pacemakers, left = self.pacemakers_among(task_ids), self.runs_left(most)
        if not (timeline := _following([self.timeline(pk) for pk in pacemakers], own)):
            return []
        times = timeline.between(self.now, self.now + limits.DURATION)
        return list(islice(times, min(left[pk] for pk in pacemakers)))

    def _position(self, task: TaskRow) -> ScheduleState:
        """With any edit that the scheduler has yet to apply."""
        return timing.reposition(task.position, task.timing, self.now)[0]


def _following(inputs: list[Timeline | None], own: ScheduleSpec) -> Timeline | None:
    """The timeline of an `@after` task, if all its pacemakers have one."""
    if not (inputs and all(inputs)):
        return None
    return timelines.limited(timelines.of_follower(filter(None, inputs)), own.starts_at, own.ends_at)


class Past:
    """A task's runs in some period, with the nearest on each side, and its occurrences if it has any."""

    def __init__(self, runs: list[RunSummary], history: History | None) -> None:
        """`runs` come oldest first."""
        self.history = history
        self.pruned_until: datetime | None = None
        self._runs = {run.scheduled_for: run for run in runs}
        self._times = list(self._runs)
        self._stretches = [run for run in runs if run.covers_until]

    def at(self, at: datetime) -> RunSummary | None:
        """The last attempt for this time, or the skipped stretch that holds it."""
        holding = (run for run in self._stretches if run.scheduled_for <= at <= (run.covers_until or at))
        return self._runs.get(at) or next(holding, None)

    def may_lack_a_run(self, since: datetime, latest: datetime, until: datetime) -> bool:
        """Whether pruning may have taken a run from this period unnoticed. `latest` seems to be its last.

        Pruning spares some old runs. Under a schedule that has become rarer, one of them can seem the latest.
        """
        if not self.pruned_until:
            return False
        if not self.history:
            return since < self.pruned_until
        return (
            latest < min(self.pruned_until, until)
            and bool(self.at(latest))
            and not self.history.is_certain(until)
        )

    def usable_by(self, run: RunRow, after: datetime | None, until: datetime | None) -> list[RunSummary]:
        """The last attempts in this period that this run may use, oldest first."""
        first = bisect_right(self._times, after) if after else 0
        last = bisect_right(self._times, until) if until else None
        others = [self._runs[at] for at in self._times[first:last]]
        if not self.history:  # manual runs are all that it has
            return others
        return [other for other in others if not other.is_manual or _may_use_manual(run, other)]


def _may_use_manual(run: RunRow, other: RunSummary) -> bool:
    """A run with arguments of its own is an input only to the runs of its own instant."""
    return run.is_extra and (other.scheduled_for == run.scheduled_for or not other.has_own_kwargs)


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


def looks_back(edge: Edge) -> bool:
    """Whether the edge's inputs can come from anywhere in the dependent's interval."""
    return edge.needs == Needs.ALL or edge.on_failure == OnFailure.ONLY


def inputs(tasks: TaskGraph, run: RunRow, edge: Edge, past: Past, since: datetime | None) -> list[Input]:
    """Which of the prerequisite's runs count for this edge. `since` is given if the edge `looks_back`.

    Say that `load` is hourly, that its 03:00 run failed, and that someone ran it by hand at 03:10.

    - A scheduled run at 03:30 gets the failed run of 03:00.
    - A run that is started by hand at 03:30 gets the one of 03:10.
    - With `needs="all"`, a run for 02:00 to 05:00 gets those of 03:00, 04:00 and 05:00.
    - A failure handler for 02:00 to 05:00 gets the run of 03:00.
    """
    task, latest = tasks.tasks.get(edge.prerequisite_id), _latest_time(run, past)
    times = [latest]
    if since and latest and task and not task.runs_once:
        if edge.needs == Needs.ALL:
            # Without a run before it, the period may only look empty: its runs may have been pruned.
            times = [*_all_times(run, past, since)] or ([] if past.at(latest) else [latest])
        elif past.history and not run.is_extra:
            failed = [other for other in past.usable_by(run, since, run.scheduled_for) if other.may_fail]
            times = [failed[-1].scheduled_for if failed else latest]
    reaches_back_to = since if since and edge.needs == Needs.ALL else latest
    if reaches_back_to and past.may_lack_a_run(reaches_back_to, latest or reaches_back_to, run.scheduled_for):
        return [Input(edge, task, past.pruned_until)]
    if not times or len(times) > limits.INPUTS:
        return [Input(edge, task, too_many=bool(times), is_empty=not times)]
    return [_input(tasks, run, Input(edge, task, at), past) for at in times]


def _latest_time(run: RunRow, past: Past) -> datetime | None:
    """The prerequisite's latest occurrence, or a manual run since then that this run may use."""
    at = past.history.latest(run.scheduled_for) if past.history else None
    newer = past.usable_by(run, at, run.scheduled_for)
    return newer[-1].scheduled_for if newer else at


def _all_times(run: RunRow, past: Past, since: datetime) -> list[datetime]:
    until = run.scheduled_for
    if not past.history:
        return [
            other.scheduled_for
            for other in past.usable_by(run, since, until)
            if other.reason not in NEVER_RAN
        ]
    times = list(islice(past.history.between(since, until), limits.INPUTS + 1))
    is_started_together = until not in times and _latest_time(run, past) == until
    return [*times, until] if is_started_together else times


def _input(tasks: TaskGraph, run: RunRow, wanted: Input, past: Past) -> Input:
    """The wanted input with its run, or with whether to wait for one."""
    edge, at = wanted.edge, wanted.at
    if at and (other := past.at(at)):
        return wanted._replace(run=other)
    if tasks.is_behind(edge.prerequisite_id, at or run.scheduled_for):
        return wanted._replace(may_come=True, is_late=True)
    # If the prerequisite has never run, a live run takes its first, unless it would wait without limit.
    is_live = run.trigger not in (Trigger.BACKFILL, Trigger.CATCH_UP) and run.attempt == 1
    may_wait = edge.delay or not run.task.is_after or run.is_extra
    if not (is_live and may_wait) or (at and edge.needs == Needs.ALL):
        return wanted
    if not (others := past.usable_by(run, None, None)):
        return wanted._replace(may_come=True)
    is_first = others[0].scheduled_for > run.scheduled_for and others[0].id > run.id > 0
    return wanted._replace(run=others[0]) if is_first else wanted


def time_across(edge: Edge, task_id: int, at: datetime, histories: Mapping[int, History]) -> datetime | None:
    """The occurrence at the edge's other end that belongs with this task's occurrence, if any does."""
    prerequisite = histories.get(edge.prerequisite_id)
    if task_id == edge.task_id:
        return prerequisite.latest(at) if prerequisite else None
    paired = histories[edge.task_id].next_after(at - timing.INSTANT)
    following = prerequisite.next_after(at) if prerequisite and edge.needs == Needs.LATEST else None
    return None if paired and following and following <= paired else paired


def first_start(tasks: TaskGraph, run: RunRow, cause: RunRow | None) -> datetime | None:
    """Where the interval of a task's first occurrence starts. Later ones start at the occurrence before."""
    task, at = run.task, run.scheduled_for
    if not cause:  # a stretch that an edit leaves behind belongs to the schedule that the cursor still has
        return timelines.previous_fire_time((task.position or task).timing.parse(), at)
    if len(tasks.pacemakers(task.id)) == 1:
        return cause.interval_start
    return tasks.previous_fire_time(task.id, at)


def extra_join_time(tasks: TaskGraph, join: int, runs: Iterable[RunSummary]) -> datetime | None:
    """When a join gets a run outside the schedules, given the latest runs of itself and its pacemakers.

    Each pacemaker needs a run that the join has not seen. If the join has fire times, all must be manual.
    Say that it joins two nightly tasks, which are run by hand at 10:00 and 11:00. It gets a run for 11:00.
    """
    newest = {run.task_id: run for run in sorted(runs, key=lambda run: run.scheduled_for)}
    own = newest.pop(join, None)
    unseen = [run for run in newest.values() if not own or run.scheduled_for > own.scheduled_for]
    if len(unseen) < len(tasks.pacemakers(join)):
        return None
    at = max(run.scheduled_for for run in unseen)
    are_manual = all(run.is_manual and (run.scheduled_for == at or not run.has_own_kwargs) for run in unseen)
    return at if are_manual or not tasks.timeline(join) else None
