"""Recent runs and coming fire times on one axis, under a count of all that is due at each time."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from itertools import islice, takewhile
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db.models import Count, F, Q, QuerySet
from django.db.models.functions import Coalesce
from django.http import QueryDict
from django.utils import timezone
from django.utils.formats import date_format
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from django_sched.admin import history, status
from django_sched.admin.charts import percent
from django_sched.admin.graph import all_edges, followers, resolver
from django_sched.models import Node, Run, Task
from django_sched.models.database import utcnow
from django_sched.rules import graph, policies
from django_sched.rules.states import State
from django_sched.rules.timelines import Timeline
from django_sched.rules.timing import INSTANT, ScheduleSpec, ScheduleState
from django_sched.templatetags.display import GLYPHS, Links, brief, exact, href, kind_of, local, summary

HOURS = (1, 6, 24)
ROWS = 20
MARKS = 60
"""On either side of now, in one row."""
SLOTS = 120
COUNTED_RUNS, COUNTED_TIMES = 20_000, 5_000
"""On either side of now. A chart that would need more shows where it stops."""
LISTED = 50
HEIGHT = 64
MOST_TIMES = 20_000
"""How many times are worked out for one page. Past that, a task gets only its next one."""
MOST_JOINED = 1_500
COLUMNS = ("schedule", "timezone", "once", "starts_at", "ends_at", "closed_days", "next_at")

Times = Sequence[datetime]
Counts = list[tuple[datetime, int]]
"""How many runs are due at each time."""


class Window(NamedTuple):
    start: datetime
    now: datetime
    end: datetime

    @classmethod
    def around(cls, now: datetime, hours: int) -> "Window":
        half = timedelta(hours=hours)
        middle = now - timedelta(seconds=now.timestamp() % (2 * half / SLOTS).total_seconds())
        return cls(middle - half, now, middle + half)

    @property
    def step(self) -> timedelta:
        return (self.end - self.start) / SLOTS

    def fraction(self, at: datetime) -> float:
        return min(max((at - self.start) / (self.end - self.start), 0), 1)

    def x(self, at: datetime) -> str:
        return percent(self.fraction(at))

    def width(self, start: datetime, end: datetime) -> str:
        return percent(max(self.fraction(end) - self.fraction(start), 0.004))

    def band(self, start: datetime, end: datetime) -> dict[str, str]:
        return {"x": self.x(start), "width": self.width(start, end)}

    def ticks(self) -> list[dict[str, str]]:
        """At round times on the viewer's clock."""
        every = (self.end - self.start) / 8
        wall = local(self.start)
        first = self.start + (wall.replace(hour=0, minute=0, second=0, microsecond=0) - wall) % every
        times = (first + every * n for n in range(8))
        ticks, day = [], None
        for at in (local(at) for at in times if 0.05 < self.fraction(at) < 0.95):
            label = "" if at.date() == day else date_format(at.date(), "D j M")
            ticks.append({"x": self.x(at), "text": f"{at:%H:%M}", "day": label})
            day = at.date()
        return ticks


def context(tasks: QuerySet[Task], query: QueryDict, links: Links) -> dict[str, Any]:
    """What the template draws. `query` has the range in `hours`, and a chosen bar in `at`.

    Its `p` is a page of the tasks, and `runs` is a page of the chosen bar's runs.
    """
    hours = next((each for each in HOURS if str(each) == query.get("hours")), HOURS[0])
    window = Window.around(utcnow(), hours)
    tasks = tasks.order_by()
    names = dict(tasks.values_list("pk", "name"))
    future = upcoming(window.now, window.end)
    coming = {pk: times for pk, times in future.times.items() if times and pk in names}
    runs: Any = Run.objects.alias(due=Coalesce("due_at", "scheduled_for"))
    if len(names) != Task.objects.count():
        runs = runs.filter(task__in=tasks.values("pk"))
    past, past_from = _count(runs.filter(scheduled_for__range=(window.start, window.now)), "-scheduled_for")
    waiting = runs.filter(state=State.PENDING, scheduled_for__range=(window.now + INSTANT, window.end))
    one_offs, one_offs_until = _count(waiting, "scheduled_for")
    # Against a longer step than a minute, the number of workers says little.
    leader = Node.objects.leader() if hours == 1 else None
    load = _load(past + one_offs, coming, window, leader.workers if leader else 0)
    load["uncounted"] = past_from and window.band(window.start, past_from)
    bars = load["bars"]
    counted = runs.filter(scheduled_for__range=(past_from or window.start, one_offs_until or window.end))
    if chosen := next((bar for bar in bars if bar["key"] == query.get("at")), None):
        order = _choose(chosen, counted, coming, window, query.get("runs"))
        order.sort(key=lambda pk: (-chosen["sizes"][pk], names.get(pk, "")))
        order = [pk for pk in order if pk in names]
    else:
        ran = set(counted.order_by().values_list("task", flat=True).distinct()) & names.keys()
        order = sorted(ran | coming.keys(), key=lambda pk: (coming.get(pk, [window.end])[0], names[pk]))
    page = Paginator(order, ROWS).get_page(query.get("p"))
    middle = chosen["start"] if chosen else window.now
    recent = history.recent(list(page), MARKS + 1, since=window.start)
    return {
        "hours": hours,
        "choices": HOURS,
        "page": page,
        "idle": 0 if chosen or past_from or one_offs_until else len(names) - len(order),
        "zone": timezone.get_current_timezone_name(),
        "ticks": window.ticks(),
        "now_x": window.x(window.now),
        "rows": [
            {
                "name": names[pk],
                "url": links.task_url(pk),
                **_row(
                    recent[pk],
                    sorted([*coming.get(pk, ()), *_times_of(waiting, pk, one_offs)]),
                    window,
                    links,
                ),
            }
            for pk in page
        ],
        "load": load,
        "complete": future.complete and not one_offs_until,
        "previous_bar": next((bar for bar in reversed(bars) if bar["start"] < middle), None),
        "next_bar": next((bar for bar in bars if bar["start"] > middle), None),
        "chosen": chosen,
    }


def _times_of(waiting: QuerySet[Run], task_id: int, counted: Counts) -> list[datetime]:
    """As many times of the task's coming one-off runs as a row draws, and the last of them."""
    times = (
        waiting.filter(history.of_task(task_id))
        .order_by("task_id", "scheduled_for")
        .values_list("scheduled_for", flat=True)
    )
    first = list(times[: MARKS + 1]) if counted else []
    return [*first, *times.reverse()[:1]] if len(first) > MARKS else first


def _choose(bar: dict[str, Any], runs: Any, coming: dict[int, Times], window: Window, page: Any) -> list[int]:
    """Gives the bar a page of the runs that it counted, and its size by task. Returns those tasks."""
    start, end = bar["start"], bar["start"] + window.step
    runs = runs.filter(due__gte=start, due__lt=end, scheduled_for__lt=end)
    runs = runs.filter(Q(scheduled_for__lte=window.now) | Q(state=State.PENDING))
    sizes = Counter(dict(runs.order_by().values_list("task").annotate(size=Count("*"))))
    ids = Paginator(runs.order_by("scheduled_for", "pk").values_list("pk", flat=True), LISTED).get_page(page)
    bar["runs"] = list(history.named().filter(pk__in=list(ids)).order_by("scheduled_for", "pk"))
    bar["next_runs"] = ids.has_next() and ids.next_page_number()
    expected = {pk: bisect_left(times, end) - bisect_left(times, start) for pk, times in coming.items()}
    bar["sizes"] = sizes + Counter(expected)
    return list(bar["sizes"])


def _row(runs: list[Run], times: Times, window: Window, links: Links) -> dict[str, Any]:
    bands = []
    if len(runs) > MARKS:
        bands.append(window.band(window.start, runs[0].scheduled_for))
    if len(times) > MARKS:
        bands.append(window.band(times[MARKS], times[-1]))
    due = format_html_join(
        "",
        '<circle class="sched-due" cx="{}" cy="14" r="3"><title>{}</title></circle>',
        ((window.x(at), exact(at)) for at in times[:MARKS]),
    )
    return {"marks": [_mark(run, window, links) for run in runs], "due": due, "bands": bands}


def _mark(run: Run, window: Window, links: Links) -> SafeString:
    """A bar while it ran, after a line while it waited."""
    end = run.finished_at or window.now
    start = run.started_at or (end if run.state == State.FAILED else run.scheduled_for)
    waited = (window.x(run.scheduled_for), window.x(end if run.state == State.PENDING else start))
    line = format_html('<line x1="{}" x2="{}" y1="14" y2="14"/>', *waited) if waited[0] != waited[1] else ""
    glyph = ""
    if run.state != State.COMPLETED:
        glyph = format_html('<text x="{}" y="8">{}</text>', window.x(start), GLYPHS.get(kind_of(run), ""))
    return format_html(
        '<a{} class="sched-{}"><title>{}</title>{}<rect x="{}" width="{}" y="9" height="12" rx="1"/>{}</a>',
        href(links.run_url(run.pk)),
        kind_of(run),
        summary(run),
        line,
        window.x(start),
        window.width(start, end if run.started_at else start),
        glyph,
    )


def _count(runs: QuerySet[Run], nearest_first: str) -> tuple[Counts, datetime | None]:
    """Counts the runs that are nearest to now. If that is not all of them, also says where it stopped."""
    is_past = nearest_first.startswith("-")
    # With a second column, or MySQL would read all the times from another index, and sort them.
    in_order = runs.order_by(nearest_first).values_list("scheduled_for", "due_at")
    bound = "scheduled_for__gte" if is_past else "scheduled_for__lte"
    for most in (COUNTED_TIMES, COUNTED_RUNS):  # the first is enough unless runs share their times
        stops = [at for at, _due_at in in_order[most:][:1]]
        near = runs.filter(**{bound: stops[0]}) if stops else runs
        by_time = near.annotate(at=F("due")).values_list("at").annotate(size=Count("*"))
        counts = list(by_time.order_by("-at" if is_past else "at")[:COUNTED_TIMES])
        if not stops or len(counts) == COUNTED_TIMES:
            break
    stops += [at for at, _size in counts[COUNTED_TIMES - 1 :]]
    return counts, (max if is_past else min)(stops, default=None)


def _load(stored: Counts, coming: dict[int, Times], window: Window, workers: int) -> dict[str, Any]:
    """The bars that count all that is due in each step of the window."""
    sharers, lists = Counter(map(id, coming.values())), {id(times): times for times in coming.values()}
    counts, step = Counter[int](), window.step
    for at, size in stored + [(at, sharers[key]) for key, times in lists.items() for at in times]:
        if window.start <= at < window.end:
            counts[(at - window.start) // step] += size
    peak = max(counts.values(), default=0)
    top = max(peak, 4)
    bars = [
        {
            "x": percent(slot / SLOTS),
            "height": (height := max(1, round(size / top * HEIGHT))),
            "y": HEIGHT + 8 - height,
            "size": size,
            "start": (start := window.start + window.step * slot),
            "key": str(round(start.timestamp())),
            "at": brief(start),
            "is_future": start > window.now,
        }
        for slot, size in sorted(counts.items())
    ]
    return {
        "bars": bars,
        "width": percent(0.8 / SLOTS),
        "slot_width": percent(1 / SLOTS),
        "step": window.step,
        "busiest": max(bars, key=lambda bar: (bar["size"], bar["is_future"]), default=None),
        "workers": workers,
        "workers_y": HEIGHT + 8 - round(workers / top * HEIGHT) if 0 < workers <= top else None,
    }


# When many tasks will be due, as the engine will decide it.


class Upcoming(NamedTuple):
    times: dict[int, Times]
    """By task. Tasks that are due together share one list."""
    complete: bool


def upcoming(now: datetime, end: datetime) -> Upcoming:
    """The times between `now` and `end` at which the enabled tasks are due, jitter included."""
    enabled = Task.objects.filter(enabled=True)
    times, spare = dict[int, Times](), MOST_TIMES
    for position, ids in _positions(enabled, end).items():
        most = 1 if position.timing.once else max(spare, 1)
        with suppress(ValidationError):  # broken since a scheduler last saw it
            own = list(islice(takewhile(lambda at: at < end, status.coming(position, now)), most))
            times |= dict.fromkeys(ids, own)
            spare -= len(own) + 1
    complete = _add_followers(times, enabled, now, end)
    for pk, jitter in enabled.exclude(jitter=None).values_list("pk", "jitter"):
        if pk in times:
            own = list(times[pk][: max(spare, 1)])
            spare -= len(own)
            times[pk] = sorted(due for at in own if (due := policies.due_at(pk, jitter, at)) < end)
    return Upcoming(times, complete and spare > 0)


def _positions(tasks: QuerySet[Task], end: datetime) -> dict[ScheduleState, list[int]]:
    """The tasks that fire before `end`, grouped by position."""
    due = tasks.filter(cursor__done=False, cursor__next_at__lt=end)
    edited, groups = status.edited_positions(tasks), defaultdict(list)
    for row in due.values_list("pk", *(f"cursor__{name}" for name in COLUMNS)):
        if row[0] not in edited:
            groups[row[1:]].append(row[0])
    found = defaultdict[ScheduleState, list[int]](list)
    for (*values, next_at), ids in groups.items():
        timing = ScheduleSpec(**dict(zip(COLUMNS, values, strict=False)), enabled=True, restarted_at=end)
        found[ScheduleState(timing, next_at)] += ids
    for pk, position in edited.items():
        found[position._replace(timing=position.timing._replace(restarted_at=end))].append(pk)
    return found


def _add_followers(times: dict[int, Times], enabled: QuerySet[Task], now: datetime, end: datetime) -> bool:
    """An `@after` task with one prerequisite has that one's times. The engine is asked about the others.

    Returns whether each got all its times.
    """
    following, edges = followers(enabled), all_edges()
    needs = graph.of(edge[:2] for edge in edges if edge.task_id in following)
    limited = enabled.filter(Q(once=True) | Q(starts_at__isnull=False) | Q(ends_at__isnull=False))
    special = needs.keys() & set(limited.values_list("pk", flat=True)) | {pk for pk in needs if needs[pk][1:]}
    engine = resolver(special, edges).graph

    @cache
    def between(timeline: Timeline | None, most: int) -> Times:
        return list(islice(timeline.between(now, end - INSTANT), most)) if timeline else []

    left = engine.runs_left(MOST_JOINED)
    for pk in graph.in_order(needs):
        if pk in special:
            times[pk] = between(engine.timeline(pk), left[pk])
        elif pk in needs:
            times[pk] = times.get(needs[pk][0], ())
    return all(len(times.get(pk, ())) < MOST_JOINED for pk in special)
