"""When a task, perhaps as it is being typed, will fire, and which runs of its prerequisites will count."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from datetime import datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple

from django import forms
from django.core.exceptions import ValidationError
from django.http import QueryDict
from django.utils.translation import gettext as _

from django_sched import limits, schedules
from django_sched.admin import graph, history
from django_sched.admin.status import action_problem, coming
from django_sched.models import Calendar, Dependency, Task
from django_sched.models import database as unreadable
from django_sched.models.cursor import forecast
from django_sched.models.database import utcnow
from django_sched.models.fields import InstantField
from django_sched.rules import timelines, timing
from django_sched.rules.prerequisites import wait_limit
from django_sched.rules.states import Needs
from django_sched.templatetags.display import exact, local, relative
from django_sched.text.durations import describe_duration, parse_duration

TIMES = 5
Edges = Mapping[int, Dependency]
"""By the id of the prerequisite. They need not be stored."""


class Pairing(NamedTuple):
    prerequisite: Task
    sentence: str
    warnings: list[str]


def task_from_form(stored: Task | None, typed: QueryDict) -> tuple[Task, Edges]:
    """The task as it would be if the form were saved now. What cannot be read yet is left blank."""
    task = copy(stored) if stored else Task()
    task.schedule, task.timezone = (typed.get(name, "").strip() for name in ("schedule", "timezone"))
    if "typed" in typed:  # a box that is not ticked is not sent
        task.enabled, task.once = "enabled" in typed, "once" in typed
    task.jitter = None
    with suppress(ValidationError):
        task.jitter = parse_duration(typed.get("jitter", ""))
    for name in ("starts_at", "ends_at"):
        setattr(task, name, None)
        with suppress(ValidationError, OverflowError):
            at = forms.SplitDateTimeField().clean([typed.get(f"{name}_{n}") for n in (0, 1)])
            setattr(task, name, InstantField().to_python(at))
    task.calendar, task.on_closed_day = None, typed.get("on_closed_day") or "skip"
    with suppress(ValueError):
        task.calendar = Calendar.objects.filter(pk=typed.get("calendar") or 0).first()
    if stored and task.timing.restarts(stored.timing):
        task.restarted_at = utcnow()
    edges = {}
    for entry in typed.getlist("after")[: limits.PREREQUISITES]:
        key, needs, delay = [*entry.split(":", 2), "", ""][:3]
        if key.isascii() and key.isdecimal() and len(key) < 19:
            edges[int(key)] = Dependency(needs=needs)
            with suppress(ValidationError):
                edges[int(key)].delay = parse_duration(delay)
    return task, edges


def stored_preview(task: Task) -> dict[str, Any]:
    return preview(task, {edge.prerequisite_id: edge for edge in unreadable.read(task.dependencies.all())})


def preview(task: Task, edges: Edges) -> dict[str, Any]:
    if not task.schedule:
        return {}
    try:
        schedule = task.timing.parse()
    except ValidationError as error:
        return {"error": " ".join(error.messages)}
    now, draft = utcnow(), copy(task)
    draft.pk = task.pk or 0
    if not task.enabled:  # the pairings are those that resuming would bring
        draft.enabled, draft.restarted_at = True, now
    others = unreadable.read(Task.objects.filter(pk__in=edges).exclude(pk=draft.pk).order_by("name"))
    positions = forecast([*others, draft])
    moved = timing.align(positions, [(draft.pk, other.pk) for other in others], now)
    position = moved[draft.pk][0] if draft.pk in moved else positions[draft.pk]
    times, pairings = list(islice(coming(position, now), TIMES)), []
    if others:
        engine = graph.resolver(ids := [other.pk for other in others], graph.all_edges())
        if schedule.kind == "after":
            times = engine.graph.coming_after(ids, draft.timing, TIMES)
        theirs = engine.histories(ids, now, now)
        usual = history.usual_durations(ids)
        pairings = [
            _pairing(other, edges[other.pk], theirs.get(other.pk), times, usual.get(other.pk), schedule)
            for other in others
        ]
    note = ""
    if not task.enabled:
        times, note = [], _("It is paused, so it has no coming run.")
    elif position.done:
        times, note = [], _("It runs once, and has completed.")
    elif task.once and times:
        times, note = times[:1], _("It runs once. If that run fails, it tries again at the next fire time.")
    elif task.jitter and times:
        note = _("Jitter delays each start by up to %s.") % describe_duration(task.jitter)
    rows = [
        {"day": local(at, schedule.zone).date(), "exact": exact(at, schedule.zone), "relative": relative(at)}
        for at in times
    ]
    return {"schedule": schedule, "times": rows, "note": note, "pairings": pairings}


def _pairing(
    other: Task,
    edge: Dependency,
    theirs: timelines.Timeline | None,
    times: list[datetime],
    usual: timedelta | None,
    schedule: schedules.Schedule,
) -> Pairing:
    is_after = schedule.kind == "after"
    sentence, warnings, head_start = _("A run pairs with its latest run."), list[str](), timedelta(0)
    if times and theirs:
        at, paired = times[0], theirs.latest(times[0])
        names = {"own": exact(at, schedule.zone), "theirs": paired and exact(paired, schedule.zone)}
        if not paired:
            sentence = _("It has no occurrence before the next run, at %(own)s.") % names
        elif edge.needs == Needs.ALL:
            sentence = (
                _("The next run, at %(own)s, needs all its runs of that period, up to %(theirs)s.") % names
            )
        elif paired == at:
            sentence = _("The next run pairs with its run at the same instant, %(own)s.") % names
        else:
            sentence = _("The next run, at %(own)s, pairs with its run of %(theirs)s.") % names
        head_start = at - (paired or at)
        if paired and edge.needs != Needs.ALL:
            warnings += _pairing_warnings(theirs, paired, times)
    elif is_after:
        sentence = _("Each occurrence pairs with the run that brought it about.")
    limit = wait_limit(edge.delay, is_after=is_after)
    if limit and usual and limit + head_start < usual:
        text = _("It usually takes %(usual)s, but this task gives up waiting after %(limit)s.")
        warnings.append(text % {"usual": describe_duration(usual), "limit": describe_duration(limit)})
    if not other.enabled:
        warnings.append(_("It is paused, so this task gets no new input from it."))
    elif action_problem(other.action):
        warnings.append(_("It is broken, so this task gets no new input from it."))
    wait = (
        _("Gives up waiting after %s.") % describe_duration(limit) if limit else _("Waits without a limit.")
    )
    return Pairing(other, f"{sentence} {wait}", warnings)


def _pairing_warnings(theirs: timelines.Timeline, paired: datetime, times: list[datetime]) -> Iterator[str]:
    at, following = times[0], theirs.next_after(paired)
    if times[1:] and len(list(islice(theirs.between(at, times[1]), 2))) > 1:
        yield _("It runs more often than this task, but only its latest run counts. See “Needs”.")
    elif following and (following - at) * 5 <= following - paired:
        text = _(
            "It is due %(gap)s after this task, so its previous run counts, from %(age)s earlier. "
            "To wait for the fresh one, schedule this task at or after it, or use @after."
        )
        yield text % {"gap": describe_duration(following - at), "age": describe_duration(at - paired)}
