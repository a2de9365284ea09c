"""Walking the dependency graph, and keeping it free of cycles."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.db.models.signals import pre_save
from django.dispatch import receiver
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.models import locks
from django_sched.models.database import batched, task_model, writing
from django_sched.models.dependency import Dependency
from django_sched.models.node import Lease
from django_sched.rules import graph

Pairs = list[tuple[int, int]]
"""(task id, prerequisite id)"""

LEVELS_BY_QUERY = 24
"""Beyond this depth, one query for all edges is cheaper than one for each level."""


def downstream(task_ids: Iterable[int], among: QuerySet[Dependency] | None = None) -> Pairs:
    """Every edge on a path that leads from these tasks to their dependents, however far."""
    return _walk(task_ids, among, "prerequisite_id", "task_id")


def upstream(task_ids: Iterable[int], among: QuerySet[Dependency] | None = None) -> Pairs:
    return [(near, far) for far, near in _walk(task_ids, among, "task_id", "prerequisite_id")]


def _walk(start: Iterable[int], among: QuerySet[Dependency] | None, near: str, far: str) -> Pairs:
    pairs = (Dependency.objects.all() if among is None else among).values_list(far, near)
    frontier = set(start)
    seen, depth = set(frontier), 0
    found: Pairs = []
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


def lock(using: str | None = None) -> None:
    """Keep others from adding edges until this transaction ends, so that two cannot each add half a cycle."""
    locks.hold(Lease.GRAPH, using)


def check_proposal(prerequisites: Mapping[int, Collection[int]]) -> None:
    """Check prerequisites that are to replace those of some tasks. It locks only if one of them is new."""
    stored = Dependency.objects.filter(task__in=prerequisites).values_list("task", "prerequisite")
    if not set(_edges(prerequisites)) <= set(stored):
        with writing():
            lock_and_check(prerequisites)


def lock_and_check(prerequisites: Mapping[int, Collection[int]], using: str | None = None) -> None:
    """Take the lock, and refuse these tasks' new prerequisites if they are too many or make a cycle."""
    check_size(max(map(len, prerequisites.values()), default=0))
    lock(using)
    stored = downstream(prerequisites, locks.committed(Dependency.objects.using(using)))
    refuse_cycle([edge for edge in stored if edge[0] not in prerequisites] + _edges(prerequisites), using)


def _edges(prerequisites: Mapping[int, Collection[int]]) -> Pairs:
    return [(task_id, other) for task_id, others in prerequisites.items() for other in others]


@receiver(pre_save, sender=Dependency)
def _check_edge(instance: Dependency, raw: bool, using: str, **kwargs: Any) -> None:
    own = Dependency.objects.using(using).filter(task=instance.task_id)
    unmoved = locks.for_update(own.filter(pk=instance.pk, prerequisite=instance.prerequisite_id))
    if not (raw or (instance.pk and unmoved.exists())):
        lock(using)
        others = own.exclude(pk=instance.pk).values_list("prerequisite", flat=True)
        lock_and_check({instance.task_id: [*others, instance.prerequisite_id]}, using)


def check_size(size: int) -> None:
    if size > limits.PREREQUISITES:
        raise ValidationError(_("A task can have at most %d prerequisites.") % limits.PREREQUISITES)


def refuse_cycle(edges: Iterable[tuple[int, int]], using: str | None = None) -> None:
    if cycle := graph.find_cycle(graph.of(edges)):
        tasks = task_model().objects.using(using).only("name").in_bulk(cycle)
        path = " → ".join(str(tasks.get(task_id, task_id)) for task_id in cycle)
        raise ValidationError(_("That would make a cycle: %s.") % path, code="cycle")
