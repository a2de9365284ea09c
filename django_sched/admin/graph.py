"""The tasks that are connected to one task, the runs that belong with one run, and what a pause does."""

from collections import Counter
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q, QuerySet

from django_sched import schedules
from django_sched.admin import history
from django_sched.db import Store
from django_sched.db.dependencies import DependencyResolver
from django_sched.models import Dependency, Run, Task, dependency
from django_sched.models.database import UNREADABLE, in_halves, utcnow
from django_sched.rules import graph, pairing, prerequisites
from django_sched.rules.graph import Edge
from django_sched.rules.rows import TaskRow
from django_sched.rules.states import State

MOST_NODES = 80
DEEPEST = 20
"""How many levels of `Run.used` are followed. Each takes a query."""


def all_edges() -> list[Edge]:
    """One narrow query, where a walk would take one for each level of a pipeline."""
    columns = [name for name in Edge._fields if name != "delay"]  # a bad delay must not break a page
    return [Edge(**row) for row in Dependency.objects.values(*columns)]


def followers(tasks: QuerySet[Task]) -> set[int]:
    """The ids of the `@after` ones."""
    maybe = tasks.filter(schedule__icontains="after")
    spellings = filter(schedules.is_after, maybe.values_list("schedule", flat=True).distinct())
    return set(maybe.filter(schedule__in=list(spellings)).values_list("pk", flat=True))


def resolver(task_ids: Iterable[int], edges: Iterable[Edge]) -> DependencyResolver:
    """The engine's view of these tasks and those upstream, read at once instead of level by level."""
    store = Store()

    def read(ids: list[int]) -> list[TaskRow]:
        results = in_halves(ids, store.tasks.read, UNREADABLE)
        return [
            task for _ids, tasks in results if not isinstance(tasks, Exception) for task in tasks.values()
        ]

    found, following = DependencyResolver(store, utcnow(), read), followers(Task.objects.all())
    found.load_prerequisites(graph.reach(graph.of(e[:2] for e in edges if e.task_id in following), task_ids))
    return found


def dependents(task_ids: Collection[int]) -> set[int]:
    """The ids of the other tasks that depend on these, however far downstream."""
    return {dependent for dependent, _prerequisite in dependency.downstream(task_ids)} - set(task_ids)


def paused_prerequisites(task_ids: Collection[int]) -> list[Task]:
    """The paused tasks upstream of these, however far."""
    found = {prerequisite for _dependent, prerequisite in dependency.upstream(task_ids)} - set(task_ids)
    paused = Task.objects.filter(enabled=False).only("name").order_by("name")
    return [task for task in paused if task.pk in found]


class Impact(NamedTuple):
    needed: list[Task]
    """Those of the tasks to be paused that others depend on."""
    failing: list[Task]
    idle: list[Task]
    """The tasks that get no more runs, or only skipped ones."""

    def __bool__(self) -> bool:
        return bool(self.failing or self.idle)


def impact_of_pausing(task_ids: Collection[int]) -> Impact:
    tasks = resolver(others := dependents(task_ids), all_edges()).graph
    paused = {pk for pk, task in tasks.tasks.items() if pk in task_ids and not tasks.has_finished(task)}
    states = prerequisites.while_paused(tasks, paused)
    affected = {pk for pk in others if states.get(pk, State.COMPLETED) != State.COMPLETED}
    needed = {edge.prerequisite_id for pk in affected for edge in tasks.edges[pk]} & paused
    failing = {pk for pk in affected if states[pk] == State.FAILED}
    named = Task.objects.only("name").in_bulk(needed | affected)
    groups = needed, failing, affected - failing
    return Impact(*(sorted((named[pk] for pk in group if pk in named), key=str) for group in groups))


class Pipeline:
    """Everything connected to a task. Of a large one, only the nearest tasks are `shown`."""

    def __init__(self, focus: int, edges: Collection[Edge]) -> None:
        self.all_edges = sorted(edges, key=lambda edge: (edge.prerequisite_id, edge.task_id))
        up = [(edge.task_id, edge.prerequisite_id) for edge in self.all_edges]
        steps = up + [(there, here) for here, there in up]
        everyone = graph.reach(graph.of(steps), [focus])
        self.focus, self.size, self.shown = focus, len(everyone), set(everyone[:MOST_NODES])
        self.edges = [edge for edge in self.all_edges if self.shown.issuperset(edge[:2])]
        self.cut = Counter(here for here, there in steps if here in self.shown and there not in self.shown)
        """How many of a shown task's neighbours are left out."""

    @classmethod
    def of(cls, task_id: int) -> "Pipeline | None":
        if Dependency.objects.filter(Q(task=task_id) | Q(prerequisite=task_id)).exists():
            return cls(task_id, all_edges())
        return None


def occurrence(run: Run, pipeline: Pipeline) -> dict[int, Run]:
    """By task, the runs that belong with this one. For a part, they are those of its step."""
    runs = history.light("used").without_parts().filter(task__in=pipeline.shown).order_by("attempt")
    same = Run.objects.filter(task=run.task_id, scheduled_for=run.scheduled_for, key=run.key)
    if later := same.filter(attempt__gt=run.attempt).order_by("attempt").only("due_at").first():
        # Show things as they stood before that attempt.
        runs = runs.filter(Q(finished_at__lt=later.due_at) if later.due_at else Q(pk__lt=later.pk))
    chosen = {each.task_id: each for each in runs.filter(scheduled_for=run.scheduled_for, key=run.step_key)}
    if run.part is None:
        chosen[run.task_id] = run
    _add_used(chosen, pipeline.shown, replace=run.used or ())
    if chosen.keys() >= pipeline.shown:
        return chosen
    times = _paired_times({pk: each.scheduled_for for pk, each in chosen.items()}, pipeline, run)
    wanted = Q(pk=None)
    for pk in times.keys() - chosen.keys():
        wanted |= Q(task=pk, scheduled_for=times[pk], key="")
    chosen |= {each.task_id: each for each in runs.filter(wanted)}
    _add_used(chosen, pipeline.shown)
    return chosen


def _add_used(chosen: dict[int, Run], shown: Collection[int], replace: Collection[int] = ()) -> None:
    """Adds the runs that the chosen ones really used. Those in `replace` win over a chosen one."""
    asked = {each.pk for each in chosen.values()}
    for _level in range(DEEPEST):
        if not (ids := {pk for each in chosen.values() for pk in each.used or ()} - asked):
            return
        asked |= ids
        for each in history.light("used").filter(pk__in=ids, task__in=shown).order_by("-scheduled_for"):
            known = chosen.get(each.task_id)
            if not known or (each.pk in replace and known.pk not in replace):
                chosen[each.task_id] = each


def _paired_times(known: dict[int, datetime], pipeline: Pipeline, run: Run) -> dict[int, datetime]:
    """Spreads the times of some tasks' occurrences along the edges, as the engine pairs them."""
    engine, times = resolver(pipeline.shown, pipeline.all_edges), dict(known)
    queue = sorted(times, key=lambda pk: pk != run.task_id)
    for pk in queue:
        edges = [edge for edge in pipeline.edges if pk in edge[:2] and not times.keys() >= {*edge[:2]}]
        at, neighbours = times[pk], {other for edge in edges for other in edge[:2]}
        histories = engine.histories(neighbours, at, at)
        for edge in edges:
            other = edge.prerequisite_id if edge.task_id == pk else edge.task_id
            if other in histories and (paired := pairing.time_across(edge, pk, at, histories)):
                times[other] = paired
                queue.append(other)
    return times
