"""Checks a task together with its prerequisites, for the API, declarations, imports and the admin."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from typing import Any

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import actions, schedules
from django_sched.editing.scheduled import Wait
from django_sched.editing.writer import Edit, find_tasks, is_function, options_of, task_key
from django_sched.models import Calendar, Dependency, Task
from django_sched.models.dependency import check_size
from django_sched.models.task import FIELDS, default_overlap
from django_sched.rules.states import Needs, OnFailure
from django_sched.text.durations import format_duration
from django_sched.text.user_input import as_text

Edges = Collection[Dependency | Wait]


def check(task: Task, edges: Edges, exclude: Collection[str] = ()) -> None:
    """Clean a task that is to have these prerequisites. Errors are keyed by field, or by "after"."""
    errors: dict[str, Any] = {}
    try:
        task.clean_fields(exclude, fans_out=any(edge.for_each for edge in edges))
    except ValidationError as error:
        errors |= error.error_dict
    schedule = "" if "schedule" in exclude else str(task.schedule)
    try:
        _check_edges(schedule, edges)
    except ValidationError as error:
        errors["after"] = error
    if errors:
        raise ValidationError(errors)
    task.overlap = task.overlap or default_overlap(task.schedule)


def _check_edges(schedule: str, edges: Edges) -> None:
    """Check a task's prerequisites as a whole. It makes no query, so cycles are left to the writer."""
    check_size(len(edges))
    names = Counter(edge.task for edge in edges if isinstance(edge, Wait) and isinstance(edge.task, str))
    if twice := [name for name, uses in names.items() if uses > 1]:
        raise ValidationError(_("%s is listed twice.") % twice[0])
    if not edges and schedules.is_after(schedule):
        raise ValidationError(_("An @after task needs a prerequisite. Add one, or change its schedule."))
    sources = [edge for edge in edges if edge.for_each]
    if len(sources) > 1:
        raise ValidationError(_("A task can run for each item of only one prerequisite."))
    if sources and (sources[0].on_failure, sources[0].needs) != (OnFailure.STOP, Needs.LATEST):
        message = _(
            "To run for each item of a result, a task needs one completed run of that prerequisite. "
            'Keep on_failure="stop" and needs="latest" there.'
        )
        raise ValidationError(message)


def faults(task: Task, edges: Edges) -> dict[str, str]:
    """Why a stored or imported task cannot run: the cause for each field at fault."""
    trial, found = copy(task), {}
    trial.enabled = False  # an @at that has passed is over, not broken
    try:
        check(trial, edges)
    except ValidationError as error:
        found = {field: " ".join(texts) for field, texts in error.message_dict.items()}
    return found | dict(task.unreadable)


def checked_edit(
    arguments: Mapping[str, Any],
    calendar_for: Callable[[Any], Calendar],
    stored: Task | None = None,
    stored_waits: Sequence[Wait] = (),
) -> Edit:
    """The edit that the arguments of `api.add` or `@api.scheduled` ask for, of a new task or a stored one."""
    task = copy(stored) if stored else Task()
    values = {name: value for name, value in arguments.items() if name not in ("after", "for_each")}
    _fill(task, values, calendar_for)
    if stored and not stored.enabled and "enabled" not in values and _has_new_time(task, stored):
        task.enabled = values["enabled"] = True
    try:
        waits = _waits(arguments, stored_waits)
    except ValidationError as error:
        raise ValidationError({"after": error.messages}) from None
    check(task, stored_waits if waits is None else waits)
    return Edit(stored or task, {name: getattr(task, name) for name in values if stored}, waits)


def given_name(fields: Mapping[str, Any]) -> str:
    """The name in the arguments of `api.add` or `@api.scheduled`, or "" if they have none."""
    try:
        return "" if fields.get("name") is None else as_text(fields["name"]).strip()
    except ValidationError as error:
        raise ValidationError({"name": error}) from None


def _fill(task: Task, values: Mapping[str, Any], calendar_for: Callable[[Any], Calendar]) -> None:
    """Set a task's fields from the arguments of `api.add` or `@api.scheduled`."""
    for name, value in values.items():
        if name not in FIELDS:
            likely = (
                ", ".join(get_close_matches(str(name), [*FIELDS, "after", "for_each"], 1))
                or f"kwargs={{{name!r}: ...}}"
            )
            raise ValidationError({name: _("A task has no such field. Did you mean %s?") % likely})
        if name == "schedule" and isinstance(value, timedelta):
            value = f"@every {format_duration(value)}"
        if name == "calendar":
            if not isinstance(value, Calendar | str | None):
                raise ValidationError({name: _("Give a calendar or its name.")})
            value = calendar_for(value) if value else None
        if name in ("action", "on_timeout") and value:
            try:
                value = actions.path_of(value)
            except ValidationError as error:
                raise ValidationError({name: error}) from None
        setattr(task, name, value)


def checked_waits(after: Any) -> list[Wait]:
    """Check an `after`, which is one prerequisite or several."""
    waits = []
    for item in after if isinstance(after, Iterable) and not isinstance(after, str) else [after]:
        wait = item if isinstance(item, Wait) else Wait(item)
        edge = Dependency(**options_of(wait) | {"delay": wait.delay or None})
        edge.clean_fields(exclude=["task", "prerequisite"])
        waits.append(Wait(wait.task, **options_of(edge)))
    return waits


def _waits(arguments: Mapping[str, Any], stored: Sequence[Wait]) -> list[Wait] | None:
    """The prerequisites that `after` and `for_each` ask for, or None if neither is passed."""
    after, source = arguments.get("after"), arguments.get("for_each")
    if after is None and "for_each" not in arguments:
        return None
    waits = [replace(wait, for_each=False) for wait in stored] if after is None else checked_waits(after)
    if source is not None:
        if isinstance(source, bool) or not (isinstance(source, Task | int | str) or is_function(source)):
            raise ValidationError(_("for_each takes the one task whose result is the list, or its name."))
        return _fanned_out(waits, source) or [*waits, Wait(source, for_each=True)]
    if "for_each" not in arguments and not any(wait.for_each for wait in waits):
        for kept in (wait.task for wait in stored if wait.for_each):  # for as long as it is a prerequisite
            return _fanned_out(waits, kept) or waits
    return waits


def _fanned_out(waits: list[Wait], source: Any) -> list[Wait] | None:
    """The waits, with `for_each` set on the one for `source`. None if none is for it."""
    key = task_key(source)
    aliases = {key}
    if any(type(task_key(wait.task)) is not type(key) for wait in waits):  # ids and names are mixed
        for found in find_tasks([key], Task.objects.only("name")).values():
            aliases = {found.pk, found.name}
    if not any(task_key(wait.task) in aliases for wait in waits):
        return None
    return [replace(wait, for_each=True) if task_key(wait.task) in aliases else wait for wait in waits]


def _has_new_time(task: Task, stored: Task) -> bool:
    """Whether a task is given an `@at` time that it did not have."""

    def instant(each: Task) -> datetime | None:
        with suppress(ValidationError):
            if schedules.kind_of(each.schedule) == "at":
                schedule = schedules.parse(each.schedule, str(each.timezone or ""))
                return schedule.next_after(datetime(1900, 1, 1, tzinfo=UTC))
        return None

    return instant(task) not in (None, instant(stored))
