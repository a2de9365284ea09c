"""Adding, pausing, deleting and listing tasks, and adding their calendars."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, tzinfo
from functools import cache
from itertools import chain, count, islice
from secrets import randbelow
from types import EllipsisType
from typing import Any, Literal, Unpack

from django.core.exceptions import ValidationError
from django.db import OperationalError, transaction
from django.db.models import QuerySet, prefetch_related_objects
from django.utils.translation import gettext as _

from django_sched import actions, schedules
from django_sched.editing import checking, writer
from django_sched.editing.scheduled import Action, Duration, Options
from django_sched.editing.scheduled import TaskRef as TaskRef
from django_sched.editing.writer import Conflict, Edit, find_tasks, get_calendar
from django_sched.models import Calendar, Task, locks
from django_sched.models.cursor import forecast
from django_sched.models.database import alias, batched, read, upsert, utcnow, writing
from django_sched.models.tags import clean_tags
from django_sched.models.task import FIELDS
from django_sched.models.validation import group_warning, parsed_schedule
from django_sched.text.user_input import as_text, moment

Tasks = Iterable[TaskRef] | TaskRef | EllipsisType
Tags = str | Iterable[str] | EllipsisType
Group = str | EllipsisType
"""A selector that is left out is `...`, not None: a None from a null column must not select every task."""

logger = logging.getLogger("django_sched")


def add(schedule: Duration, action: Action, **fields: Unpack[Options]) -> Task:
    """Validate and store a task with its prerequisites. A `name` that exists changes only what is passed."""
    return _add([{"schedule": schedule, "action": action, **fields}], bulk=False)[0]


def add_many(entries: Iterable[Mapping[str, Any]]) -> list[Task]:
    """`add` for many tasks in one transaction. An entry's `after` may name other entries."""
    listed = list(entries) if isinstance(entries, Iterable) else [entries]
    if not all(isinstance(entry, Mapping) for entry in listed):
        raise ValidationError(_("add_many takes a list of dicts, each with the arguments of add."))
    return _add([dict(entry) for entry in listed], bulk=True)


def _add(entries: list[dict[str, Any]], *, bulk: bool) -> list[Task]:
    """Store the entries. If a concurrent transaction takes one of their names first, start again.

    A given name then exists, and is updated. A default name is not worth waiting for, so another is chosen.
    """
    for entry in entries:
        entry["name"] = checking.given_name(entry)
        for name in entry.keys() & {"after", "tags"}:
            if isinstance(entry[name], Iterator):  # it may be read twice
                entry[name] = list(entry[name])
    all_named = all(entry["name"] for entry in entries)
    try:
        with writing() if all_named else locks.brief_waits():
            return _store(entries, bulk=bulk, contended=False)
    except (Conflict, OperationalError) as error:
        connection = transaction.get_connection(alias())
        if connection.needs_rollback or (all_named and not isinstance(error, Conflict)):
            raise
    with suppress(Conflict), writing():  # in a batch, yet another name may be taken meanwhile
        return _store(entries, bulk=bulk, contended=True)
    with writing():
        return _store(entries, bulk=bulk, contended=True)


def _store(entries: list[dict[str, Any]], *, bulk: bool, contended: bool) -> list[Task]:
    names = {entry["name"] for entry in entries}
    existing = find_tasks(names, locks.committed(Task.objects.all()) if contended else None)
    default_names = _DefaultNames(reserved=names, random=contended)
    prefetch_related_objects([task for task in existing.values() if task.calendar_id], "calendar")
    waits, calendar_for = writer.stored_waits([task.pk for task in existing.values()]), cache(get_calendar)
    edits: dict[str, Edit] = {}
    for number, entry in enumerate(entries, 1):
        try:
            stored = existing.get(entry["name"])
            name = entry["name"] or default_names.take(entry.get("action"))
            own_waits = waits[stored.pk] if stored else []
            edit = checking.checked_edit(entry | {"name": name}, calendar_for, stored, own_waits)
            if edits.setdefault(edit.task.name, edit) is not edit:
                raise ValidationError({"name": _("Two entries have this name.")})
        except ValidationError as error:
            if len(entries) == 1:
                raise
            label = entry["name"] if entry["name"] and entry["name"].isprintable() else _("entry %d") % number
            raise ValidationError(
                {field: [f"{label}: {text}" for text in texts] for field, texts in error.message_dict.items()}
            ) from None
    writer.write(edits.values(), bulk=bulk)
    for warning in filter(None, map(group_warning, {edit.task.group for edit in edits.values()})):
        logger.warning("%s", warning)
    return [edit.task for edit in edits.values()]


class _DefaultNames:
    """Free names for an action: `path`, then `path 2`, `path 3` and so on, or else random ones."""

    def __init__(self, reserved: set[str], *, random: bool) -> None:
        self.reserved, self.random = reserved, random
        self.supplies: dict[str, Iterator[str]] = {}

    def take(self, action: Any) -> str:
        try:
            path = actions.path_of(action)[:180]
        except ValidationError:
            return "task"  # it is never stored: the check refuses the action
        if self.random:  # these sort after the numbered names, clear of the gaps that InnoDB has just locked
            return f"{path} no. {randbelow(10**12)}"
        return next(self.supplies.setdefault(path, self._supply(path)))

    def _supply(self, path: str) -> Iterator[str]:
        tasks = Task.objects.only("name")
        numbers = count(
            tasks.filter(name__startswith=f"{path} ").count() + 2 if find_tasks([path], tasks) else 2
        )
        for names in batched(chain([path], (f"{path} {number}" for number in numbers)), 100):
            taken = find_tasks(names, tasks)
            yield from (name for name in names if name not in taken and name not in self.reserved)


def remove(task: TaskRef) -> None:
    """Disable a task. Its row and history stay, and a running job finishes."""
    remove_all([task])
    if isinstance(task, Task):
        task.refresh_from_db(fields=["enabled"])


def resume(task: TaskRef) -> None:
    """Enable a task. Its schedule restarts from now."""
    resume_all([task], retired=True)
    if isinstance(task, Task):
        task.refresh_from_db(fields=["enabled", "restarted_at"])


def remove_all(tasks: Tasks = ..., *, tag: Tags = ..., group: Group = ...) -> int:
    """Disable every task, or these, or those with a tag or group. Returns how many changed."""
    return writer.pause(*_chosen(tasks, tag, group))


def resume_all(tasks: Tasks = ..., *, tag: Tags = ..., group: Group = ..., retired: bool = False) -> int:
    """Undo `remove_all`. Retired tasks are enabled only if asked. Returns how many changed."""
    chosen, scope = _chosen(tasks, tag, group)
    return writer.resume(chosen if retired else chosen.exclude(declaration__retired=True), scope)


def delete(task: Tasks = ..., *, tag: Tags = ...) -> int:
    """Delete a task, several, or those with a tag, with their runs. Returns how many."""
    if task is ... and tag is ...:
        raise ValidationError(_("Name the task to delete, or a tag."))
    return writer.delete(_chosen(task, tag)[0])


def _chosen(tasks: Tasks, tag: Tags, group: Group = ...) -> tuple[QuerySet[Task], str]:
    """The tasks that meet all the conditions, and the request's scope for `writer.pause`."""
    for name, selector in {"task": tasks, "tag": tag, "group": group}.items():
        if selector is None:
            raise ValidationError(_("The %s is None. To select without it, leave it out.") % name)
    tags = None if tag is ... else clean_tags(tag)
    chosen = Task.objects.all() if tags is None else Task.objects.tagged(tags)
    group_name = None if group is ... else as_text(group).strip()
    if group_name == "":
        raise ValidationError(_("The group is blank."))
    if group_name:
        chosen = chosen.filter(group=group_name)
    if tasks is ...:
        return chosen, json.dumps([group_name, tags]) if group_name or tags else writer.ALL_TASKS
    if isinstance(tasks, QuerySet) and tasks.model is Task and not tasks.query.is_sliced:
        return chosen.filter(pk__in=tasks.values("pk")), writer.BY_NAME
    return chosen.filter(pk__in=[task.pk for task in writer.get_tasks(tasks)]), writer.BY_NAME


def list_tasks(*, tag: Tags = ...) -> list[Task]:
    """The enabled tasks, or those with a tag, soonest first. Those with no next time come last."""
    tasks = read(_chosen(..., tag)[0].filter(enabled=True).order_by("pk"))
    times = {pk: position.fires_at for pk, position in forecast(tasks).items()}
    return sorted(tasks, key=lambda task: (times[task.pk] is None, times[task.pk] or 0))


def upcoming(
    schedule: str,
    timezone: str | tzinfo | None = None,
    after: date | str | None = None,
    count: int = 5,
    *,
    calendar: Calendar | str | None = None,
    on_closed_day: Literal["skip", "previous", "next"] = "skip",
) -> list[datetime]:
    """The next fire times, in UTC. A naive `after` is in the schedule's zone.

    It needs the database only to find a calendar by name.
    """
    if not isinstance(count, int) or count < 0:
        raise ValidationError({"count": _("Use a whole number, such as 5.")})
    parsed = preview(schedule, str(timezone or ""), calendar, on_closed_day)
    return list(islice(parsed.times_after(moment(after or utcnow(), parsed.zone)), count))


def preview(
    schedule: str, timezone: str, calendar: Calendar | str | None, on_closed_day: str
) -> schedules.Schedule:
    """The schedule that a task with these fields would have."""
    task = Task(schedule=schedule, timezone=timezone)
    task.on_closed_day = FIELDS["on_closed_day"].clean(on_closed_day, task)
    if calendar:
        task.calendar = calendar if isinstance(calendar, Calendar) else get_calendar(calendar)
    return parsed_schedule(task)


def add_calendar(
    name: str,
    *,
    country: str | None = None,
    subdivision: str | None = None,
    categories: str | Collection[str] = (),
    weekdays: str | Iterable[str] | None = None,
    closed: str | Iterable[date | str] = (),
    open: str | Iterable[date | str] = (),
) -> Calendar:
    """Validate and store a calendar. One with this name is replaced, and its tasks move at once."""
    values: dict[str, Any] = {"categories": categories, "weekdays": weekdays, "closed": closed, "open": open}
    calendar = Calendar(name=name, country=country or "", subdivision=subdivision or "", **values)
    calendar.clean_fields()
    with writing():
        # The upsert makes callers with one name take turns, whether or not the calendar exists yet.
        upsert(Calendar.objects.all(), [Calendar(name=calendar.name)], "name", ["name"])
        calendar.pk = locks.for_update(Calendar.objects.all()).get(name=calendar.name).pk
        calendar.save()
    return calendar
