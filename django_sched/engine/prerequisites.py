"""Whether a dependent may start, and when an `@after` task gets an occurrence. Pure."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_sched.durations import describe_duration
from django_sched.engine.records import Link, RunRow
from django_sched.states import OnFailure, Reason, State

DEFAULT_WAIT = timedelta(minutes=1)


class Failure(NamedTuple):
    reason: str
    error: str


class Waiting(NamedTuple):
    links: list[Link]
    """Those not settled. With none, the run may start."""
    until: datetime | None


def wait_limit(delay: timedelta | None, *, is_after: bool) -> timedelta | None:
    return delay or (None if is_after else DEFAULT_WAIT)


def judge(
    links: Iterable[Link], scheduled_for: datetime, since: datetime, now: datetime, *, is_after: bool
) -> Failure | Waiting:
    unsettled = []
    for link in links:
        if absence := _absence(link, scheduled_for):
            return Failure(Reason.PREREQUISITE_MISSING, absence % {"name": link.name, "why": link.problem})
        if link.state in (State.FAILED, State.SKIPPED):
            if link.on_failure != OnFailure.SKIP:
                failed = link.state == State.FAILED
                text = _("%(name)s failed (%(why)s).") if failed else _("%(name)s was skipped (%(why)s).")
                return Failure(Reason.PREREQUISITE_FAILED, text % {"name": link.name, "why": link.reason})
        elif link.state != State.COMPLETED:
            unsettled.append(link)
    limited = [(limit, link) for link in unsettled if (limit := wait_limit(link.delay, is_after=is_after))]
    if not limited:
        return Waiting(unsettled, None)
    limit, link = min(limited, key=lambda pair: pair[0])
    if now < since + limit:
        return Waiting(unsettled, since + limit)
    text = {
        State.RUNNING.value: _("Waited %(time)s for %(name)s, which was still running."),
        State.PENDING.value: _("Waited %(time)s for %(name)s, which had not started."),
    }.get(link.state) or _("Waited %(time)s for %(name)s, which has never run.")
    return Failure(Reason.WAIT_TIMEOUT, text % {"time": describe_duration(limit), "name": link.name})


def _absence(link: Link, scheduled_for: datetime) -> str:
    """Why this prerequisite cannot be relied on, if so."""
    if link.name is None:
        return _("A prerequisite has been deleted.")
    if link.reason == Reason.BAD_ACTION:
        return _("%(name)s is broken: its action cannot be run.")
    same_occurrence = link.scheduled_for == scheduled_for
    if link.state == State.COMPLETED and (link.one_off or same_occurrence):
        return ""
    if link.by_hand and same_occurrence:
        return ""
    if not link.enabled:
        return _("%(name)s is paused.")
    if link.problem:
        return _("%(name)s is broken: %(why)s")
    if link.ends_at and scheduled_for > link.ends_at:
        return _("%(name)s is past its end date.")
    return ""


class Marks(NamedTuple):
    """A task's latest occurrence, and its latest that was not skipped."""

    last: datetime | None
    newest: datetime | None


def follow(
    new: Iterable[RunRow],
    prerequisites: Mapping[int, list[int]],
    marks: Mapping[int, Marks],
    make: Callable[[int, datetime, RunRow], RunRow | None],
) -> list[RunRow]:
    """The occurrences that `new` ones give the `@after` tasks in `prerequisites`, however far downstream.

    `make(task_id, scheduled_for, cause)` builds each one, perhaps as skipped, or declines.
    """
    last = {task_id: mark.last for task_id, mark in marks.items() if mark.last}
    newest = {task_id: mark.newest for task_id, mark in marks.items() if mark.newest}
    dependents = defaultdict(list)
    for task_id, others in prerequisites.items():
        for other in others:
            dependents[other].append(task_id)
    made = []
    by_time = attrgetter("scheduled_for")
    for _at, together in groupby(sorted(new, key=by_time), by_time):
        causes = deque(together)
        while causes:
            cause = causes.popleft()
            if cause.state == State.SKIPPED:
                continue
            newest[cause.task_id] = max(cause.scheduled_for, newest.get(cause.task_id, cause.scheduled_for))
            for task_id in dependents[cause.task_id]:
                times = [newest[other] for other in prerequisites[task_id] if other in newest]
                if len(times) < len(prerequisites[task_id]) or (
                    task_id in last and min(times) <= last[task_id]
                ):
                    continue
                if run := make(task_id, max(times), cause):
                    last[task_id] = run.scheduled_for
                    made.append(run)
                    causes.append(run)
    return made
