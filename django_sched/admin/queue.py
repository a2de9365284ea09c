"""Whether the queue is keeping up. However many runs there are, it reads a bounded number of them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from django.db.models import Case, Count, When
from django.db.models.functions import Coalesce
from django.utils.translation import gettext as _

from django_sched.db import Store
from django_sched.db.runs import WaitingRows
from django_sched.models import Hold, Node, Run, Task
from django_sched.models.database import utcnow
from django_sched.rules.rows import LOCK_LANE, read_lane
from django_sched.rules.states import Reason, State, WaitingFor
from django_sched.templatetags.display import Links, brief

ROWS = 50
COUNTED = 20_000
"""The most runs that one count covers."""
PAGE, PAGES = 200, 30
"""Lanes are read in at most this many pages of this many runs."""
LOCK_PAGES = 5
"""The list of tasks reads this many pages of the runs that wait for a lock."""
COUNTED_IN_LANES = 100_000
"""After this many, a lane is counted no further than a page."""
COUNTED_FOR_LOCK = 1_000
"""The most runs that are read from the lane of one lock."""
BUCKETS, BUCKET = 12, timedelta(minutes=5)
HELD_BY = (WaitingFor.GROUP, WaitingFor.LOCK, WaitingFor.RATE)
MOMENT = timedelta(seconds=2)
"""A run that has been due for less than this is just starting."""


@dataclass
class Load:
    """The runs of one task, or of all."""

    due: int = 0
    waiting: int = 0
    running: int = 0
    capped: set[str] = field(default_factory=set)
    """Which of "due" and "waiting" were not counted to their end."""
    due_since: datetime | None = None
    held_by: set[str] = field(default_factory=set)
    completed: Counter[int] = field(default_factory=Counter)
    """By bucket of the last hour. So is `failed`."""
    failed: Counter[int] = field(default_factory=Counter)

    def add_due(self, count: int, since: datetime | None) -> None:
        self.due += count
        self.due_since = min(filter(None, [self.due_since, since]), default=None)


def first_waiting(after: datetime | None = None) -> dict[int, datetime]:
    """For each task, the earliest time of its pending runs. It reads only the start of each lane.

    Those in a scheduler's memory count only if they are due `after`.
    """
    lanes = WaitingRows(Store().sql).lanes()
    times = [(read_lane(lane)[0], at) for lane, at in lanes if not lane.startswith(LOCK_LANE)]
    if for_locks := [(at, lane) for lane, at in lanes if lane.startswith(LOCK_LANE)]:
        # A lock's lane does not name a task. So read a few pages of them, and the oldest run of all.
        pages = islice(_lane_pages(LOCK_LANE), LOCK_PAGES)
        times += [(row.task, row.ready_at) for rows, _cut in pages for row in rows]
        times += _in_lane(min(for_locks)[1]).values_list("task", "ready_at")[:1]
    times += [(pk, at) for pk, _waiting_for, at in _taken_up() if not after or at > after]
    return dict(sorted(times, reverse=True))


def _in_lane(lane: str) -> Any:
    return Run.objects.filter(state=State.PENDING, lane=lane).order_by("ready_at")


def _taken_up() -> list[tuple[int, str, datetime]]:
    rows = Run.objects.taken_up().values_list("task", "waiting_for", Coalesce("due_at", "scheduled_for"))
    return list(rows[:COUNTED])


def overview(links: Links) -> dict[str, Any]:
    now, loads = utcnow(), defaultdict[int, Load](Load)
    is_whole = _count_lanes(loads, now) & _count_others(loads, now)
    counted_since = _count_ended(loads, now)
    ends = [brief((now - age * BUCKET).replace(second=0)) for age in range(BUCKETS)]
    total = Load(capped=set() if is_whole else {"due", "waiting"})
    for load in loads.values():
        total.add_due(load.due, load.due_since)
        total.waiting += load.waiting
        total.running += load.running
        total.capped |= load.capped
        total.completed.update(load.completed)
        total.failed.update(load.failed)

    def urgency(pk: int) -> tuple[datetime, int]:
        load = loads[pk]
        return load.due_since or now, -(load.running + load.waiting + load.failed.total())

    shown = sorted(loads, key=urgency)[:ROWS]
    tasks = Task.objects.only("name", "group", "enabled").in_bulk(shown)
    stopped = _("The hold") if Hold.objects.exists() else "" if Node.objects.leader() else _("No scheduler")
    rows = [
        _figures(loads[pk], now, ends)
        | {
            "task": tasks[pk],
            "held_by": _held_by(tasks[pk], loads[pk], now, stopped),
            "runs_url": links.list_url(Run, task=pk),
        }
        for pk in shown
        if pk in tasks
    ]
    return {
        "total": _figures(total, now, ends),
        "rows": rows,
        "others": len(loads) - len(shown),
        "since": counted_since,
        "is_whole": is_whole,
    }


def _lane_pages(after: str = "") -> Iterator[tuple[list[Any], str]]:
    """Walk the lanes' index, and leap to the end of each page's last lane.

    With each page comes the lane that it cuts short. That is blank only if no run follows.
    """
    for _page in range(PAGES):
        in_order = Run.objects.filter(state=State.PENDING, lane__gt=after).order_by("lane", "ready_at")
        rows = list(in_order.values_list("lane", "task", "ready_at", "waiting_for", named=True)[:PAGE])
        after = rows[-1].lane if len(rows) == PAGE else ""
        yield rows, after
        if not after:
            return


def _count_lanes(loads: defaultdict[int, Load], now: datetime) -> bool:
    """Count the runs that are in lanes. Returns whether that was all."""
    allowance = COUNTED_IN_LANES
    for rows, cut in _lane_pages():
        for row in rows:
            load = loads[row.task]
            if row.waiting_for in HELD_BY:
                load.held_by.add(row.waiting_for)
            if row.lane == cut:  # which is counted below
                continue
            if row.ready_at <= now:
                load.add_due(1, row.ready_at)
            else:
                load.waiting += 1
        if not cut:
            return True
        if cut.startswith(LOCK_LANE):  # its runs are all due, but can be of several tasks
            waiting = list(_in_lane(cut).values_list("task", "ready_at")[:COUNTED_FOR_LOCK])
            for task_id, at in waiting:
                loads[task_id].add_due(1, at)
                loads[task_id].held_by.add(WaitingFor.LOCK)
                if len(waiting) == COUNTED_FOR_LOCK:
                    loads[task_id].capped.add("due")
            continue
        load, first = loads[rows[-1].task], next(row.ready_at for row in rows if row.lane == cut)
        most, times = max(min(allowance, COUNTED), PAGE), _in_lane(cut).values("ready_at")
        due, later = (
            times.filter(ready_at__lte=now)[:most].count(),
            times.filter(ready_at__gt=now)[:most].count(),
        )
        allowance -= due + later
        load.add_due(due, first if due else None)
        load.waiting += later
        load.capped |= {name for name, count in [("due", due), ("waiting", later)] if count == most}
    return False


def _count_others(loads: defaultdict[int, Load], now: datetime) -> bool:
    """Count the runs that are in a scheduler's memory. Returns whether that was all."""
    for task_id, count in Run.objects.filter(state=State.RUNNING).values_list("task").annotate(Count("pk")):
        loads[task_id].running += count
    rows = _taken_up()
    for task_id, waiting_for, due_at in rows:
        load = loads[task_id]
        if waiting_for in HELD_BY:
            load.held_by.add(waiting_for)
        if due_at <= now and waiting_for in ("", WaitingFor.TIME, *HELD_BY):
            load.add_due(1, due_at)
        else:
            load.waiting += 1
    return len(rows) < COUNTED


def _count_ended(loads: defaultdict[int, Load], now: datetime) -> datetime | None:
    """If too many ended in the last hour, returns the time from which they were counted."""
    start = now - BUCKETS * BUCKET
    ended = Run.objects.filter(finished_at__gt=start)
    cut = next(iter(ended.order_by("-finished_at").values_list("finished_at", flat=True)[COUNTED:][:1]), None)
    bucket = Case(*(When(finished_at__gt=now - (age + 1) * BUCKET, then=age) for age in range(BUCKETS)))
    counted: Any = Run.objects.filter(finished_at__gt=cut or start, parts=None).exclude(
        reason=Reason.CANCELLED
    )
    counts = counted.annotate(age=bucket).values_list("task", "state", "age").annotate(Count("pk"))
    for task_id, state, age, count in counts:
        if state == State.COMPLETED:
            loads[task_id].completed[age] += count
        elif state == State.FAILED:
            loads[task_id].failed[age] += count
    return cut


def _held_by(task: Task, load: Load, now: datetime, stopped: str) -> list[str]:
    """What keeps its due runs from starting. The scheduler notes all but a lack of workers on the runs."""
    if not load.due_since or now - load.due_since < MOMENT:
        return []
    if stopped:
        return [stopped]
    words = {
        WaitingFor.GROUP: _("The limit of the group %s") % task.group,
        WaitingFor.LOCK: _("Locks"),
        WaitingFor.RATE: _("The rate of the group %s") % task.group,
    }
    noted = [text for cause, text in words.items() if cause in load.held_by]
    return noted or [_("No free worker") if task.enabled else _("The task is paused")]


def _figures(load: Load, now: datetime, ends: list[str]) -> dict[str, Any]:
    return {
        "load": load,
        "wait": load.due_since and timedelta(seconds=round((now - load.due_since).total_seconds())),
        "completed": load.completed.total(),
        "failed": load.failed.total(),
        "bars": list(_bars(load, ends)),
    }


def _bars(load: Load, ends: list[str]) -> Iterator[dict[str, Any]]:
    """In a box of 100 by 100, with the failures on top of the completions."""
    most = max((load.completed + load.failed).values(), default=0)
    for age in range(BUCKETS)[::-1]:
        top = 100.0
        for state, count in [(State.COMPLETED, load.completed[age]), (State.FAILED, load.failed[age])]:
            if count:
                top -= (height := max(94 * count / most, 6))
                values = {"count": count, "state": state.label.lower(), "end": ends[age]}
                yield {
                    "state": state.value,
                    "title": _("%(count)d %(state)s in the five minutes to %(end)s") % values,
                    "x": round(100 * (BUCKETS - 1 - age) / BUCKETS, 1),
                    "y": round(top, 1),
                    "height": round(height, 1),
                }
