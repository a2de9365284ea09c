"""The order of tasks that depend on each other.

A graph maps each task, by id or by name, to its prerequisites. Saving refuses a cycle, but raw SQL can still
write one, so nothing here fails on it.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple, TypeVar

from django_sched.rules.states import Needs, OnFailure

T = TypeVar("T", bound=Hashable)


class Edge(NamedTuple):
    """A `Dependency` as a plain value. The fields have its columns' names."""

    task_id: int
    prerequisite_id: int
    delay: timedelta | None = None
    on_failure: str = OnFailure.STOP
    needs: str = Needs.LATEST
    for_each: bool = False


def of(pairs: Iterable[tuple[T, T]]) -> dict[T, list[T]]:
    """The graph that has these (task, prerequisite) pairs."""
    graph = defaultdict(list)
    for task, prerequisite in pairs:
        graph[task].append(prerequisite)
    return dict(graph)


def reach(graph: Mapping[T, Iterable[T]], starts: Iterable[T]) -> list[T]:
    """These tasks and all that they need, however indirectly, nearest first."""
    found = dict.fromkeys(starts)
    queue = deque(found)
    while queue:
        for other in graph.get(queue.popleft(), ()):
            if other not in found:
                found[other] = None
                queue.append(other)
    return list(found)


def levels(graph: Mapping[T, Iterable[T]]) -> list[list[T]]:
    """The tasks that need nothing, then those that need only these, and so on.

    `{"c": ["a", "b"], "b": ["a"]}` gives `[["a"], ["b"], ["c"]]`.
    A task in a cycle, or behind one, is left out.
    """
    sorter, found = TopologicalSorter(graph), []
    with suppress(CycleError):
        sorter.prepare()
    while level := sorter.get_ready():
        found.append(list(level))
        sorter.done(*level)
    return found


def in_order(graph: Mapping[T, Iterable[T]]) -> list[T]:
    """The tasks of `levels` in one list, so each comes after its prerequisites."""
    return [task for level in levels(graph) for task in level]


def find_cycle(graph: Mapping[T, Iterable[T]]) -> list[T]:
    """One cycle, with its first task again at its end, or an empty list."""
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
