"""Loads the rows that `rules/pairing.py` needs, for the engine, the API and the admin alike."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from datetime import datetime

from django_sched.db import Store
from django_sched.db.runs import ANY_RUN, PLAIN_RUN, SCHEDULED_RUN
from django_sched.models import PrunedPeriod
from django_sched.rules import pairing
from django_sched.rules.graph import Edge
from django_sched.rules.pairing import Input, Past, TaskGraph
from django_sched.rules.rows import RunRow, RunSummary, TaskRow
from django_sched.rules.states import Reason
from django_sched.rules.timelines import History
from django_sched.rules.timing import CLOCK_TOLERANCE, INSTANT

Span = tuple[datetime, datetime]


class DependencyResolver:
    """Keeps the tasks and edges that it has read, so it is for a short time only.

    `read_tasks` leaves out the tasks that are `unreadable`.
    """

    def __init__(
        self,
        store: Store,
        now: datetime,
        read_tasks: Callable[[list[int]], Iterable[TaskRow]] | None = None,
        unreadable: Container[int] = (),
    ) -> None:
        self.store, self.graph = store, TaskGraph(now, unreadable)
        self._read_tasks = read_tasks or (lambda ids: store.tasks.read(ids).values())

    # Tasks and edges.

    def load_prerequisites(self, task_ids: Iterable[int]) -> set[int]:
        """Read these tasks, their prerequisites, and so on through `@after` tasks. Returns the ids given."""
        tasks, edges = self.graph.tasks, self.graph.edges
        level = given = set(task_ids)
        self._load_tasks(level)
        while level := level - edges.keys():
            found = self.store.tasks.edges_into(level)
            edges |= {task_id: [] for task_id in level}
            for edge in found:
                edges[edge.task_id].append(edge)
            self._load_tasks(others := {edge.prerequisite_id for edge in found})
            level = {pk for pk in others if pk in tasks and tasks[pk].is_after}
        return given

    def load_followers(self, task_ids: Iterable[int]) -> set[int]:
        """Read and return the ids of the `@after` tasks behind these tasks, however far."""
        followers, level, found = self.graph.followers, set(task_ids), set[int]()
        while level:
            unread = level - followers.keys()
            pairs = self.store.tasks.dependents(unread, "after")
            followers |= {task_id: [] for task_id in unread}
            for task_id, prerequisite_id in pairs:
                followers[prerequisite_id].append(task_id)
            level = {follower for task_id in level for follower in followers[task_id]} - found
            found |= level
        return found

    def _load_tasks(self, task_ids: set[int]) -> None:
        if unread := list(task_ids - self.graph.tasks.keys()):
            self.graph.tasks |= {task.id: task for task in self._read_tasks(unread)}

    # Occurrences and intervals.

    def histories(self, task_ids: Iterable[int], start: datetime, end: datetime) -> dict[int, History]:
        """The occurrences in this period, of those of these tasks that have fire times."""
        return self._histories(dict.fromkeys(task_ids, (start, end)))

    def interval_starts(self, times: Iterable[tuple[int, datetime]]) -> dict[tuple[int, datetime], datetime]:
        """For each task and time, where the interval of a run starts that has none stored."""
        times, starts = list(times), {}
        histories = self._histories(_spans((task_id, at, at) for task_id, at in times))
        for task_id, at in times:
            previous = histories[task_id].previous(at) if task_id in histories else None
            if start := previous or self.graph.previous_fire_time(task_id, at):
                starts[task_id, at] = start
        return starts

    def interval(self, task_id: int, at: datetime) -> tuple[datetime | None, datetime]:
        return self.interval_starts([(task_id, at)]).get((task_id, at)), at

    def _histories(self, spans: Mapping[int, Span]) -> dict[int, History]:
        self.load_prerequisites(spans)
        timed = {pk: (start - INSTANT, end) for pk, (start, end) in spans.items() if self.graph.timeline(pk)}
        return {pk: past.history for pk, past in self._read(timed).items() if past.history}

    # Inputs.

    def inputs(self, runs: Sequence[RunRow]) -> list[list[Input]]:
        """For each run, which runs of its prerequisites count. The runs need not be stored."""
        self.load_prerequisites(run.task.id for run in runs)
        found = self._given_inputs(runs)
        wanted = [
            (run, edge) for run in runs for edge in self.graph.edges[run.task.id] if (run, edge) not in found
        ]
        starts = self._period_starts({run for run, edge in wanted if pairing.looks_back(edge)})
        for is_extra in (False, True):
            alike = [
                (run, edge, starts[run] if pairing.looks_back(edge) else None)
                for run, edge in wanted
                if run.is_extra == is_extra
            ]
            periods = (
                (e.prerequisite_id, since or r.scheduled_for, r.scheduled_for) for r, e, since in alike
            )
            pasts = self._read(_spans(periods), with_manual=is_extra)
            for run, edge, since in alike:
                found[run, edge] = pairing.inputs(self.graph, run, edge, pasts[edge.prerequisite_id], since)
        return [[each for edge in self.graph.edges[run.task.id] for each in found[run, edge]] for run in runs]

    def _given_inputs(self, runs: Sequence[RunRow]) -> dict[tuple[RunRow, Edge], list[Input]]:
        """These need no pairing: a `once` task's success, and the runs that a one-off run followed."""
        tasks, edges, found = self.graph.tasks, self.graph.edges, {}
        others = {edge.prerequisite_id for run in runs for edge in edges[run.task.id]}
        successes = self.store.runs.latest_success(pk for pk in others if pk in tasks and tasks[pk].is_done)
        followers = defaultdict(list)
        for run in runs:
            for edge in edges[run.task.id] if run.key and run.task.is_after else ():
                followers[edge.prerequisite_id].append(run)
        followed = {pk: self.store.runs.with_keys(pk, own) for pk, own in followers.items()}
        for run in runs:
            for edge in edges[run.task.id]:
                same_key = followed.get(edge.prerequisite_id, {}).get((run.scheduled_for, run.key))
                if other := (run.task.is_after and same_key) or successes.get(edge.prerequisite_id):
                    found[run, edge] = [Input(edge, tasks.get(other.task_id), other.scheduled_for, other)]
        return found

    def _period_starts(self, runs: set[RunRow]) -> dict[RunRow, datetime | None]:
        """Where each run's interval starts. Without fire times, its task's previous run is taken for that."""
        found = self.interval_starts((r.task.id, r.scheduled_for) for r in runs if not r.interval_start)
        starts = {run: run.interval_start or found.get((run.task.id, run.scheduled_for)) for run in runs}
        for run in runs:
            if not (starts[run] or self.graph.timeline(run.task.id)):
                last = self.store.runs.latest_unskipped([run.task.id], run.scheduled_for - INSTANT)
                starts[run] = last[run.task.id].scheduled_for if last else None
        return starts

    # Runs.

    def _read(self, spans: Mapping[int, Span], *, with_manual: bool = False) -> dict[int, Past]:
        """Tasks with the same span share their queries, so a burst takes few."""
        by_span, pasts = defaultdict(set), dict[int, Past]()
        for task_id, span in spans.items():
            by_span[span].add(task_id)
        for (start, end), task_ids in by_span.items():
            runs = self._read_span({*task_ids, *map(self.graph.head, task_ids)}, start, end, with_manual)
            pasts |= {pk: Past(runs[pk], self.graph.history(pk, runs)) for pk in task_ids}
        found = {pk for pk, (start, end) in spans.items() if start == end and pasts[pk].at(end)}
        for period in PrunedPeriod.objects.in_bulk(pasts.keys() - found).values():
            pasts[period.pk].pruned_until = period.end
        return pasts

    def _read_span(
        self, task_ids: set[int], start: datetime, end: datetime, with_manual: bool
    ) -> defaultdict[int, list[RunSummary]]:
        """Each task's runs in this period, with the nearest on each side, oldest first."""
        store = self.store.runs
        within = store.between(task_ids, start, end + INSTANT)
        runs = {run for run in within if not (run.by_hand and run.reason == Reason.OVERLAP)}
        if start == end:  # a run at that very instant answers every question
            task_ids = task_ids - {run.task_id for run in runs if with_manual or not run.is_manual}
        timed = set(filter(self.graph.timeline, task_ids))
        searches = {SCHEDULED_RUN: timed, PLAIN_RUN: timed if with_manual else (), ANY_RUN: task_ids - timed}
        for which, ids in searches.items():
            runs.update(store.latest(ids, start, which).values())
            runs.update(store.first(ids, end, max(end, self.graph.now) + CLOCK_TOLERANCE, which).values())
        by_task = defaultdict(list)
        for run in sorted(runs, key=lambda run: (run.scheduled_for, run.attempt)):
            by_task[run.task_id].append(run)
        return by_task


def _spans(periods: Iterable[tuple[int, datetime, datetime]]) -> dict[int, Span]:
    """For each task, the shortest span that holds all its periods."""
    spans: dict[int, Span] = {}
    for task_id, start, end in periods:
        first, last = spans.get(task_id, (start, end))
        spans[task_id] = min(first, start), max(last, end)
    return spans
