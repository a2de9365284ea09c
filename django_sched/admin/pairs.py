"""Asks the engine which runs belong together."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime
from graphlib import CycleError, TopologicalSorter

from django.db.models import Q

from django_sched.admin import history, pipeline
from django_sched.db import Store
from django_sched.db.pipelines import Pipelines
from django_sched.models import Run, Task
from django_sched.models.database import UNREADABLE, utcnow
from django_sched.rules.rows import TaskRow
from django_sched.rules.states import Needs
from django_sched.rules.timing import INSTANT

DEEPEST = 20
"""How many levels of `Run.used` are followed. Each takes a query."""


def load(task_ids: Collection[int], edges: Iterable[pipeline.Edge]) -> Pipelines:
    """The engine's view of these tasks and those upstream, read at once instead of level by level."""
    store = Store()

    def read(ids: list[int]) -> list[TaskRow]:
        try:
            return list(store.tasks.read(ids).values())
        except UNREADABLE:
            half = len(ids) // 2
            return read(ids[:half]) + read(ids[half:]) if half else []

    found = Pipelines(store, utcnow(), read)
    followers = pipeline.followers(Task.objects.all())
    found.load_prerequisites(
        pipeline.reach(task_ids, ((e.task, e.prerequisite) for e in edges if e.task in followers))
    )
    return found


def runs_left(engine: Pipelines, most: int) -> defaultdict[int, int]:
    """How many more runs each loaded task can have, up to `most`. A follower stops with its inputs."""
    left = defaultdict[int, int](int)
    follows = {pk: engine.pacemakers(pk) if task.is_after else [] for pk, task in engine.tasks.items()}
    with suppress(CycleError):  # written with raw SQL
        for pk in TopologicalSorter(follows).static_order():
            if (task := engine.tasks.get(pk)) and task.timing.enabled and not task.is_done:
                left[pk] = min([1 if task.runs_once else most, *(left[other] for other in follows[pk])])
    return left


def occurrence(run: Run, graph: pipeline.Pipeline) -> dict[int, Run]:
    """By task, the runs that belong with this one. For a part, they are those of its step."""
    runs = history.light("used").filter(task__in=graph.shown, part=None).order_by("attempt")
    chosen = {each.task_id: each for each in runs.filter(scheduled_for=run.scheduled_for, key=run.step_key)}
    if run.part is None:
        chosen[run.task_id] = run
    _add_used(chosen, graph.shown, replace=run.used or ())
    if chosen.keys() >= graph.shown:
        return chosen
    times = _paired_times({pk: each.scheduled_for for pk, each in chosen.items()}, graph, run)
    wanted = Q(pk=None)
    for pk in times.keys() - chosen.keys():
        wanted |= Q(task=pk, scheduled_for=times[pk], key="")
    chosen |= {each.task_id: each for each in runs.filter(wanted)}
    _add_used(chosen, graph.shown)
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


def _paired_times(known: dict[int, datetime], graph: pipeline.Pipeline, run: Run) -> dict[int, datetime]:
    """Spreads the times of some tasks' occurrences along the edges, as the schedules pair them."""
    engine, times = load(graph.shown, graph.all_edges), dict(known)
    queue = sorted(times, key=lambda pk: pk != run.task_id)
    for pk in queue:
        at, own = times[pk], engine.timeline(pk)
        for edge in graph.edges:
            other = edge.task if edge.prerequisite == pk else edge.prerequisite if edge.task == pk else None
            if other is None or other in times or not (theirs := engine.timeline(other)):
                continue
            if other == edge.prerequisite:
                paired = theirs.latest(at)
            else:
                paired = theirs.next_after(at - INSTANT)
                if paired and own and edge.needs != Needs.ALL and own.latest(paired) != own.latest(at):
                    paired = None  # the dependent takes a later run
            if paired:
                times[other] = paired
                queue.append(other)
    return times
