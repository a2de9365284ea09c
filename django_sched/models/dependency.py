"""The edges between tasks: walking them, and keeping them free of cycles."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.db.models import QuerySet
from django.db.models.signals import pre_save
from django.dispatch import receiver
from django.utils.translation import gettext_lazy as _

from django_sched import limits
from django_sched.models import locks
from django_sched.models.database import PrimaryQuerySet, Readable, batched, task_model, writing
from django_sched.models.fields import TextDurationField, one_of
from django_sched.models.locks import Lease
from django_sched.rules import graph
from django_sched.rules.states import Needs, OnFailure


class Dependency(Readable):
    task = models.ForeignKey(
        "django_sched.Task",
        models.CASCADE,
        related_name="dependencies",
        verbose_name=_("task"),
        db_index=False,
    )
    prerequisite = models.ForeignKey(
        "django_sched.Task", models.RESTRICT, related_name="dependents", verbose_name=_("prerequisite")
    )
    delay = TextDurationField(
        _("give up waiting after"),
        null=True,
        blank=True,
        help_text=_("Blank means 1 minute, or no limit for an @after task."),
    )
    on_failure = models.CharField(
        _("if it fails"), max_length=10, **one_of(OnFailure), default=OnFailure.STOP.value
    )
    needs = models.CharField(
        _("needs"), max_length=10, **one_of(Needs), default=Needs.LATEST.value, db_default=Needs.LATEST.value
    )
    for_each = models.BooleanField(_("run once for each item of its result"), default=False, db_default=False)

    objects = PrimaryQuerySet["Dependency"].as_manager()

    class Meta:
        verbose_name = _("prerequisite")
        verbose_name_plural = _("prerequisites")
        base_manager_name = "objects"
        constraints = [models.UniqueConstraint(fields=["task", "prerequisite"], name="sched_edge_unique")]

    def __str__(self) -> str:
        return _("%(task)s after %(prerequisite)s") % {"task": self.task, "prerequisite": self.prerequisite}

    def save(self, **kwargs: Any) -> None:
        """Raises `ValidationError` for a cycle: `_check_edge` looks for one, and locks until the commit."""
        with writing(kwargs.get("using")):
            super().save(**kwargs)


EDGE_FIELDS = {field.name: field for field in Dependency._meta.fields[1:] if not field.is_relation}
"""An edge's options. `Wait` has an attribute for each."""


Pairs = list[tuple[int, int]]
"""(task id, prerequisite id)"""

LEVELS_BY_QUERY = 24
"""Beyond this depth, one query for all edges is cheaper than one for each level."""


def downstream(task_ids: Iterable[int], among: QuerySet[Dependency] | None = None) -> Pairs:
    """Every edge on a path that leads from these tasks to their dependents, however far."""
    return [(far, near) for near, far in _walk(task_ids, among, "prerequisite_id", "task_id")]


def upstream(task_ids: Iterable[int], among: QuerySet[Dependency] | None = None) -> Pairs:
    return _walk(task_ids, among, "task_id", "prerequisite_id")


def _walk(starts: Iterable[int], among: QuerySet[Dependency] | None, near: str, far: str) -> Pairs:
    """The (near, far) values of the edges that are reached by going from the one column to the other."""
    edges = (Dependency.objects.all() if among is None else among).values_list(near, far)
    frontier = set(starts)
    seen, found = set(frontier), Pairs()
    for _level in range(LEVELS_BY_QUERY):
        level = [edge for ids in batched(frontier) for edge in edges.filter(**{f"{near}__in": ids})]
        found += level
        if not (frontier := {other for _task, other in level} - seen):
            return found
        seen |= frontier
    walked = seen - frontier
    rest = graph.of(edge for edge in edges if edge[0] not in walked)
    return found + [(task, other) for task in graph.reach(rest, frontier) for other in rest.get(task, ())]


def lock_graph(using: str | None = None) -> None:
    """Keep others from adding edges until this transaction ends, so that two cannot each add half a cycle."""
    locks.acquire(Lease.GRAPH, using)


def lock_and_check(prerequisites: Mapping[int, Collection[int]], using: str | None = None) -> None:
    """Take the lock, and refuse these tasks' new prerequisites if they are too many or make a cycle."""
    check_size(max(map(len, prerequisites.values()), default=0))
    lock_graph(using)
    stored = graph.of(downstream(prerequisites, locks.committed(Dependency.objects.using(using))))
    refuse_cycle({**stored, **prerequisites}, using)


@receiver(pre_save, sender=Dependency)
def _check_edge(instance: Dependency, raw: bool, using: str, **kwargs: Any) -> None:
    own = Dependency.objects.using(using).filter(task=instance.task_id)
    unmoved = locks.for_update(own.filter(pk=instance.pk, prerequisite=instance.prerequisite_id))
    if not (raw or (instance.pk and unmoved.exists())):
        lock_graph(using)
        others = own.exclude(pk=instance.pk).values_list("prerequisite", flat=True)
        lock_and_check({instance.task_id: [*others, instance.prerequisite_id]}, using)


def check_size(size: int) -> None:
    if size > limits.PREREQUISITES:
        raise ValidationError(_("A task can have at most %d prerequisites.") % limits.PREREQUISITES)


def refuse_cycle(prerequisites: Mapping[int, Collection[int]], using: str | None = None) -> None:
    if cycle := graph.find_cycle(prerequisites):
        tasks = task_model().objects.using(using).only("name").in_bulk(cycle)
        path = " → ".join(str(tasks.get(task_id, task_id)) for task_id in cycle)
        raise ValidationError(_("That would make a cycle: %s.") % path, code="cycle")
