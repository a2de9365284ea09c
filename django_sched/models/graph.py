"""Walking the dependency graph, and keeping it free of cycles."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter

from django.core.exceptions import ValidationError
from django.db.models import Count, QuerySet
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.models.database import batched, writing
from django_sched.models.dependency import Dependency
from django_sched.models.node import Lease
from django_sched.models.task import Task

Edge = tuple[int, int]
"""(task id, prerequisite id)"""

LEVELS_BY_QUERY = 24
"""Beyond this depth, one query for all edges is cheaper than one for each level."""


def downstream(task_ids: Iterable[int], among: QuerySet[Dependency] | None = None) -> list[Edge]:
    """Every edge on a path that leads from these tasks to their dependents, however far."""
    return _walk(task_ids, among, "prerequisite_id", "task_id")


def upstream(task_ids: Iterable[int], among: QuerySet[Dependency] | None = None) -> list[Edge]:
    return [(near, far) for far, near in _walk(task_ids, among, "task_id", "prerequisite_id")]


def _walk(start: Iterable[int], among: QuerySet[Dependency] | None, near: str, far: str) -> list[Edge]:
    pairs = (Dependency.objects.all() if among is None else among).values_list(far, near)
    frontier = set(start)
    seen, depth = set(frontier), 0
    found: list[Edge] = []
    everything = defaultdict(list)
    while frontier:
        if depth == LEVELS_BY_QUERY:
            for pair in pairs:
                everything[pair[1]].append(pair)
        if depth < LEVELS_BY_QUERY:
            level = [pair for ids in batched(frontier) for pair in pairs.filter(**{f"{near}__in": ids})]
        else:
            level = [pair for task_id in frontier for pair in everything[task_id]]
        found += level
        frontier = {pair[0] for pair in level} - seen
        seen |= frontier
        depth += 1
    return found


@contextmanager
def editing(using: str | None = None) -> Iterator[None]:
    """A transaction that waits for others like it, so that two edits cannot each add half of a cycle."""
    with writing(using):
        lock = Lease.objects.using(using).filter(name=Lease.GRAPH)
        if not lock.update(holder=""):
            Lease.objects.using(using).bulk_create([Lease(name=Lease.GRAPH)], ignore_conflicts=True)
            lock.update(holder="")
        yield


def check(task_ids: Collection[int], using: str | None = None) -> None:
    """Refuse the stored prerequisites of these tasks if they are too many or make a cycle."""
    edges = Dependency.objects.using(using)
    for ids in batched(task_ids):
        sizes = edges.filter(task__in=ids).values("task").annotate(size=Count("*"))
        check_size(max(sizes.values_list("size", flat=True), default=0))
    _refuse_cycle(downstream(task_ids, edges), using)


def check_proposal(prerequisites: Mapping[int, Collection[int]]) -> None:
    """Like `check`, for prerequisites that are to replace the stored ones of some tasks."""
    check_size(max(map(len, prerequisites.values()), default=0))
    kept = [edge for edge in downstream(prerequisites) if edge[0] not in prerequisites]
    _refuse_cycle(kept + [(task_id, other) for task_id, others in prerequisites.items() for other in others])


def check_size(size: int) -> None:
    if size > limits.PREREQUISITES:
        raise ValidationError(_("A task can have at most %d prerequisites.") % limits.PREREQUISITES)


def _refuse_cycle(edges: Iterable[Edge], using: str | None = None) -> None:
    sorter = TopologicalSorter[int]()
    for task_id, prerequisite_id in edges:
        sorter.add(task_id, prerequisite_id)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1]
        tasks = Task.objects.using(using).only("name").in_bulk(cycle)
        path = " → ".join(tasks[task_id].name for task_id in cycle)
        raise ValidationError(_("That would make a cycle: %s.") % path, code="cycle") from None
