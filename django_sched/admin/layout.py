"""Where the boxes and lines of a dependency graph go. Pure."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

WIDTH, HEIGHT = 176, 46
MARGIN = 8
LANE = 6
"""The room that an edge takes in a layer which it passes through."""
MOST_LANES = 600
ROOM = 1000
"""The width that most screens have for a graph."""

Pair = tuple[int, int]
"""(prerequisite, dependent)"""
Neighbours = Mapping[Hashable, list[Hashable]]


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
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError:  # written with raw SQL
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
