"""What the templates need to draw a pipeline, and a task's durations."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple
from unicodedata import east_asian_width

from django.db.models import Q
from django.utils.translation import gettext as _

from django_sched.admin import history, layout, pairs
from django_sched.admin.pipeline import Pipeline
from django_sched.admin.status import statuses
from django_sched.models import Run, Task, unreadable
from django_sched.rules.states import Reason
from django_sched.templatetags.display import GLYPHS, Links, exact, kind_of, outcome, state_label, summary
from django_sched.text.durations import describe_duration

BARS = 40
PLOT_TOP, PLOT_HEIGHT = 24, 120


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
    runs = pairs.occurrence(run, pipeline)

    def style(pk: int) -> NodeStyle:
        if not (own := runs.get(pk)):
            return NodeStyle(links.task_url(pk), "idle", _("No run"), _("No run for this occurrence"))
        label = outcome(own) if own.reason in (Reason.TIMEOUT, Reason.CANCELLED) else state_label(own)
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
    edges = {edge[:2]: edge for edge in pipeline.edges if names.keys() >= {*edge[:2]}}
    if not edges:
        return None
    plan = layout.arrange(sorted(names, key=names.__getitem__), edges)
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
            "fans_out": any(edge.for_each for edge in edges.values() if edge.task == pk),
        }
        for pk, (x, y) in sorted(plan.corners.items(), key=lambda item: item[1])
    ]
    lines = [
        {"path": plan.paths[pair], "edge": edge, "start": names[pair[0]], "end": names[pair[1]]}
        for pair, edge in edges.items()
    ]
    box = {"width": layout.WIDTH, "height": layout.HEIGHT}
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
    runs = history.recent([task.pk], BARS, Q(duration__isnull=False))[task.pk]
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
            "state": run.state,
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
