"""The tasks that are connected to one task, and what a pause does to them."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from typing import NamedTuple

from django.db.models import Q, QuerySet

from django_sched import schedules
from django_sched.models import Dependency, Task
from django_sched.models.database import batched
from django_sched.rules.states import Needs, OnFailure

MOST_NODES = 80


class Edge(NamedTuple):
    prerequisite: int
    task: int
    on_failure: str
    needs: str = Needs.LATEST
    for_each: bool = False


def all_edges() -> list[Edge]:
    """One narrow query, where a walk would take one for each level of a pipeline."""
    return list(map(Edge._make, Dependency.objects.values_list(*Edge._fields)))


def reach(starts: Iterable[int], steps: Iterable[tuple[int, int]]) -> list[int]:
    """The starts and whatever the steps lead to from them, nearest first."""
    following = defaultdict(list)
    for here, there in steps:
        following[here].append(there)
    found = dict.fromkeys(starts)
    queue = deque(found)
    while queue:
        for there in following[queue.popleft()]:
            if there not in found:
                found[there] = None
                queue.append(there)
    return list(found)


def followers(tasks: QuerySet[Task]) -> set[int]:
    """The ids of the `@after` ones."""
    maybe = tasks.filter(schedule__icontains="after")
    spellings = filter(schedules.is_after, maybe.values_list("schedule", flat=True).distinct())
    return set(maybe.filter(schedule__in=list(spellings)).values_list("pk", flat=True))


class Pipeline:
    """Everything connected to a task. Of a large one, only the nearest tasks are `shown`."""

    def __init__(self, focus: int, edges: Collection[Edge]) -> None:
        down = sorted(edge[:2] for edge in edges)
        up = [(task, prerequisite) for prerequisite, task in down]
        everyone = reach([focus], up + down)
        self.focus, self.size, self.shown = focus, len(everyone), set(islice(everyone, MOST_NODES))
        self.all_edges = edges
        self.edges = sorted(
            edge for edge in edges if edge.task in self.shown and edge.prerequisite in self.shown
        )
        self.cut = defaultdict[int, int](int)
        """How many of a shown task's neighbours are left out."""
        for here, there in up + down:
            if here in self.shown and there not in self.shown:
                self.cut[here] += 1

    @classmethod
    def of(cls, task_id: int) -> "Pipeline | None":
        if Dependency.objects.filter(Q(task=task_id) | Q(prerequisite=task_id)).exists():
            return cls(task_id, all_edges())
        return None


class Impact(NamedTuple):
    needed: list[Task]
    """Those of the tasks to be paused that others depend on."""
    failing: list[Task]
    idle: list[Task]
    """`@after` tasks that get no more occurrences."""

    def __bool__(self) -> bool:
        return bool(self.failing or self.idle)


def consequences(
    paused: Collection[int], edges: Iterable[Edge], is_after: Mapping[int, bool]
) -> tuple[set[int], set[int]]:
    """Which of the other tasks in `is_after` will fail, and which will not run, while these are paused."""
    edges = [edge for edge in edges if edge.task in is_after and edge.task not in paused]
    following = [edge for edge in edges if is_after[edge.task]]
    # Behind a paused clock there are no occurrences. Behind a paused `@after` step they are skipped.
    absent = set(reach((pk for pk in paused if not is_after[pk]), (edge[:2] for edge in following)))
    stops = [edge[:2] for edge in edges if edge.on_failure == OnFailure.STOP and edge.task not in absent]
    steps = {pk for pk in paused if is_after[pk]}
    skipped = set(reach((task for first, task in stops if first in steps and is_after[task]), stops))
    silent = absent | steps
    clocked = [edge for edge in edges if not is_after[edge.task] and edge.on_failure != OnFailure.ONLY]
    first_to_fail = {edge.task for edge in clocked if edge.prerequisite in silent}
    failing = set(reach(first_to_fail, stops))
    return failing, (absent | skipped) - failing - set(paused)


def impact_of_pausing(task_ids: Collection[int]) -> Impact:
    edges = all_edges()
    finished = Q(cursor__done=True) | Q(
        schedule__istartswith="@at", cursor__isnull=False, cursor__next_at=None
    )
    paused = set(task_ids) - set(Task.objects.filter(finished).values_list("pk", flat=True))
    tasks = {
        task.pk: task
        for ids in batched(set(reach(paused, (edge[:2] for edge in edges))))
        for task in Task.objects.filter(pk__in=ids).only("name", "schedule", "enabled")
        if task.enabled or task.pk in paused
    }
    paused &= tasks.keys()
    groups = consequences(
        paused, edges, {pk: schedules.is_after(task.schedule) for pk, task in tasks.items()}
    )
    affected = groups[0] | groups[1]
    needed = {edge.prerequisite for edge in edges if edge.task in affected} & paused
    return Impact(*(sorted((tasks[pk] for pk in group), key=str) for group in (needed, *groups)))


def dependents(task_ids: Collection[int]) -> set[int]:
    """The ids of the other tasks that depend on these, however far downstream."""
    return set(reach(task_ids, (edge[:2] for edge in all_edges()))) - set(task_ids)


def paused_prerequisites(task_ids: Collection[int]) -> list[Task]:
    """The paused tasks upstream of these, however far."""
    found = set(reach(task_ids, ((edge.task, edge.prerequisite) for edge in all_edges()))) - set(task_ids)
    return [
        task for task in Task.objects.filter(enabled=False).only("name").order_by("name") if task.pk in found
    ]
