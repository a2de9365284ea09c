"""What the templates need to draw a pipeline, and a task's durations."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from datetime import timedelta
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple
from unicodedata import east_asian_width

from django.utils.translation import gettext as _

from django_sched.admin import history
from django_sched.admin.graph import Pipeline, occurrence
from django_sched.admin.status import statuses
from django_sched.models import Run, Task
from django_sched.models import database as unreadable
from django_sched.rules import graph
from django_sched.rules.states import Reason
from django_sched.templatetags.display import GLYPHS, Links, exact, kind_of, outcome, state_label, summary
from django_sched.text.durations import describe_duration

BARS = 40
PLOT_TOP, PLOT_HEIGHT = 24, 120

WIDTH, HEIGHT = 176, 46
"""Of a task's box in a graph."""
MARGIN = 8
LANE = 6
"""The room that an edge takes in a layer which it passes through."""
MOST_LANES = 600
ROOM = 1000
"""The width that most screens have for a graph."""

Pair = tuple[int, int]
"""(prerequisite, dependent)"""
Neighbours = Mapping[Hashable, list[Hashable]]


class NodeStyle(NamedTuple):
    url: str
    kind: str
    label: str
    title: str


def task_graph(task: Task, links: Links) -> dict[str, Any] | None:
    if not (pipeline := Pipeline.of(task.pk)):
        return None
    tasks = unreadable.read(Task.objects.filter(pk__in=pipeline.shown).defer("args", "kwargs", "description"))
    found = statuses(tasks)

    def style(pk: int) -> NodeStyle:
        kind, label = found[pk].badge
        if (latest := found[pk].latest) and latest.parts and kind == kind_of(latest):
            label = history.progress(latest).brief
        return NodeStyle(links.task_url(pk), kind, label, f"{label} · {found[pk].schedule}")

    return _graph(pipeline, {each.pk: each.name for each in tasks}, style)


def occurrence_graph(run: Run, links: Links) -> dict[str, Any] | None:
    if not (pipeline := Pipeline.of(run.task_id)):
        return None
    runs = occurrence(run, pipeline)

    def style(pk: int) -> NodeStyle:
        if not (own := runs.get(pk)):
            return NodeStyle(links.task_url(pk), "idle", _("No run"), _("No run for this occurrence"))
        label = outcome(own) if own.reason == Reason.TIMEOUT else state_label(own)
        if kind_of(own) == "blocked":
            label = _("Lacked its input")
        if own.duration is not None and not own.reason and not pipeline.cut[pk]:
            label += f" · {describe_duration(own.duration)}"
        if own.parts:
            label = history.progress(own).brief
        return NodeStyle(links.run_url(own.pk), kind_of(own), label, summary(own))

    return _graph(pipeline, dict(Task.objects.filter(pk__in=pipeline.shown).values_list("pk", "name")), style)


def _graph(
    pipeline: Pipeline, names: dict[int, str], style: Callable[[int], NodeStyle]
) -> dict[str, Any] | None:
    edges = {
        (edge.prerequisite_id, edge.task_id): edge for edge in pipeline.edges if names.keys() >= {*edge[:2]}
    }
    if not edges:
        return None
    plan = arrange(sorted(names, key=names.__getitem__), edges)
    nodes = [
        {
            **(own := style(pk))._asdict(),
            "glyph": GLYPHS.get(own.kind, ""),
            "name": names[pk],
            "short_name": shorten(names[pk], 21),
            "x": x,
            "y": y,
            "is_focus": pk == pipeline.focus,
            "cut": pipeline.cut[pk],
            "fans_out": any(edge.for_each for edge in edges.values() if edge.task_id == pk),
        }
        for pk, (x, y) in sorted(plan.corners.items(), key=lambda item: item[1])
    ]
    lines = [
        {"path": plan.paths[pair], "edge": edge, "start": names[pair[0]], "end": names[pair[1]]}
        for pair, edge in edges.items()
    ]
    box = {"width": WIDTH, "height": HEIGHT}
    return {
        "plan": plan,
        "box": box,
        "nodes": nodes,
        "edges": lines,
        "size": pipeline.size,
        "options": {option for edge in edges.values() for option in (edge.on_failure, edge.needs)},
    }


def shorten(text: str, room: int) -> str:
    """Cut in the middle, since similar names differ at either end. A wide character counts twice."""
    width = sum(2 if east_asian_width(character) in "WF" else 1 for character in text)
    if width <= room:
        return text
    keep = (room - 1) * len(text) // width // 2
    return f"{text[:keep]}…{text[-keep:]}"


def percent(fraction: float) -> str:
    return f"{fraction * 100:.2f}%"


def duration_chart(task: Task, links: Links) -> dict[str, Any] | None:
    runs = history.timed([task.pk], BARS)[task.pk]
    if not runs:
        return None
    durations = [run.duration or timedelta(0) for run in runs]
    longest = max(*durations, timedelta(milliseconds=1))
    # A generous timeout would flatten every bar.
    timeout = task.timeout if task.timeout and task.timeout <= 10 * longest else None
    top, floor = max(longest, timeout or longest), PLOT_TOP + PLOT_HEIGHT

    def height(duration: timedelta) -> int:
        return max(2, round(duration / top * PLOT_HEIGHT))

    slots = max(len(runs), BARS // 2)
    bars = [
        {
            "url": links.run_url(run.pk),
            "state": kind_of(run),
            "title": summary(run),
            "x": percent((slot + 0.12) / slots),
            "middle": percent((slot + 0.5) / slots),
            "y": floor - height(duration),
            "height": height(duration),
        }
        for slot, (run, duration) in enumerate(zip(runs, durations, strict=True), slots - len(runs))
    ]
    return {
        "bars": bars,
        "width": percent(0.76 / slots),
        "ticks": [
            {"y": floor - round(PLOT_HEIGHT * part), "text": describe_duration(top * part)}
            for part in (0, 0.5, 1)
        ],
        "timeout_y": timeout and floor - height(timeout),
        "timeout": task.timeout,
        "longest": longest,
        "first": exact(runs[0].scheduled_for),
        "last": exact(runs[-1].scheduled_for),
    }


# Where the boxes and lines of a graph go.


class Layout(NamedTuple):
    width: int
    height: int
    corners: dict[int, tuple[int, int]]
    paths: dict[Pair, str]


class _Axes(NamedTuple):
    """Edges run `along`; the boxes of a layer lie side by side `across`."""

    sideways: bool
    length: int
    gap_along: int
    breadth: int
    gap_across: int

    def point(self, along: float, across: float) -> tuple[int, int]:
        return (round(along), round(across)) if self.sideways else (round(across), round(along))

    def start(self, layer: int) -> int:
        return MARGIN + layer * (self.length + self.gap_along)

    def size(self, item: Hashable) -> int:
        return self.breadth if isinstance(item, int) else LANE


RIGHTWARD = _Axes(True, WIDTH, 56, HEIGHT, 14)
DOWNWARD = _Axes(False, HEIGHT, 36, WIDTH, 14)


def arrange(nodes: Sequence[int], edges: Collection[Pair]) -> Layout:
    """In layers, from left to right unless from top to bottom fits a screen better."""
    depth = _depths(nodes, edges)
    layers: list[list[Hashable]] = [[] for _ in range(max(depth.values()) + 1)]
    for node in nodes:
        layers[depth[node]].append(node)
    routes = _routes(edges, depth, layers)
    before, after = defaultdict[Hashable, list[Hashable]](list), defaultdict[Hashable, list[Hashable]](list)
    for route in routes.values():
        for here, there in pairwise(route):
            before[there].append(here)
            after[here].append(there)
    _untangle(layers, before, after)
    wide = _draw(layers, routes, depth, RIGHTWARD)
    if wide.width <= ROOM:
        return wide
    return min(wide, _draw(layers, routes, depth, DOWNWARD), key=lambda layout: layout.width)


def _depths(nodes: Sequence[int], edges: Collection[Pair]) -> dict[int, int]:
    needs: dict[int, list[int]] = {node: [] for node in nodes}
    feeds = defaultdict(list)
    for prerequisite, node in edges:
        needs[node].append(prerequisite)
        feeds[prerequisite].append(node)
    order = graph.in_order(needs)
    if len(order) < len(nodes):  # a cycle, written with raw SQL
        order = list(nodes)
    depth: dict[int, int] = {}
    for node in order:
        depth[node] = max((depth.get(other, -1) for other in needs[node]), default=-1) + 1
    for node in order:  # a task that needs nothing goes just before the first that needs it
        if not needs[node] and feeds[node]:
            depth[node] = max(0, min(depth[other] for other in feeds[node]) - 1)
    return depth


def _routes(
    edges: Collection[Pair], depth: Mapping[int, int], layers: list[list[Hashable]]
) -> dict[Pair, list[Hashable]]:
    """Gives each long edge a lane in the layers that it crosses, so that it passes behind no box."""
    routes: dict[Pair, list[Hashable]] = {}
    spare = MOST_LANES
    for edge in edges:
        crossed = range(depth[edge[0]] + 1, depth[edge[1]])
        lanes = [(edge, layer) for layer in crossed] if len(crossed) <= spare else []
        spare -= len(lanes)
        for lane in lanes:
            layers[lane[1]].append(lane)
        routes[edge] = [edge[0], *lanes, edge[1]]
    return routes


def _untangle(layers: list[list[Hashable]], before: Neighbours, after: Neighbours) -> None:
    """Moves each item towards the middle of its neighbours, sweeping to and fro."""
    place = {item: (n + 0.5) / len(layer) for layer in layers for n, item in enumerate(layer)}
    for sweep, neighbours in [(layers, before), (layers[::-1], after)] * 3 + [(layers, before)]:
        for layer in sweep:
            pull = {item: fmean(place[other] for other in neighbours[item] or [item]) for item in layer}
            layer.sort(key=pull.__getitem__)
            place |= {item: (n + 0.5) / len(layer) for n, item in enumerate(layer)}


def _draw(
    layers: list[list[Hashable]], routes: Mapping[Pair, list[Hashable]], depth: Mapping[int, int], axes: _Axes
) -> Layout:
    extents = [sum(axes.size(item) + axes.gap_across for item in layer) - axes.gap_across for layer in layers]
    middle: dict[Hashable, tuple[int, float]] = {}
    for number, (layer, extent) in enumerate(zip(layers, extents, strict=True)):
        across = MARGIN + (max(extents) - extent) / 2
        for item in layer:
            middle[item] = axes.start(number), across + axes.size(item) / 2
            across += axes.size(item) + axes.gap_across
    corners = {node: axes.point(middle[node][0], middle[node][1] - axes.breadth / 2) for node in depth}
    paths = {edge: _path([middle[item] for item in route], axes) for edge, route in routes.items()}
    along = axes.start(len(layers)) - axes.gap_along + MARGIN
    return Layout(*axes.point(along, max(extents) + 2 * MARGIN), corners, paths)


def _path(stops: list[tuple[int, float]], axes: _Axes) -> str:
    def at(along: float, across: float) -> str:
        return "{},{}".format(*axes.point(along, across))

    steps = []
    for (start, here), (end, there) in pairwise(stops):
        half = (start + axes.length + end) / 2
        # The last stretch is straight, so that the arrowhead sits squarely on it.
        curve = f"C{at(half, here)} {at(half - 4, there)} {at(end - 8, there)}"
        steps.append(f"{at(start + axes.length, here)} {curve} L{at(end, there)}")
    return "M" + " L".join(steps)
