"""Writing entries in one transaction. Unlike `api.add_many`, it stores broken tasks and skips equal ones."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import F, TextChoices
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_sched import api, declarations
from django_sched.editing.scheduled import Wait
from django_sched.editing.writer import Edit, find_tasks, write
from django_sched.models import Calendar, Dependency, Task
from django_sched.models.calendar import FIELDS as CALENDAR_FIELDS
from django_sched.models.database import alias, batched, read, writing
from django_sched.models.dependency import EDGE_FIELDS

Progress = Callable[[Collection[Any]], Iterable[Any]]

Waits = dict[str, Wait]
"""By the prerequisite's name."""


@dataclass
class Entry:
    task: Task
    """Checked, and not saved."""
    fields: Collection[str]
    """The fields to compare and overwrite, if the task exists."""
    waits: Waits | None = None
    """None if the source has no prerequisites to give, so that stored ones are kept."""
    notes: list[str] = field(default_factory=list)
    foreign: bool = False
    declared: dict[str, Any] | None = None


class Outcome(TextChoices):
    CREATED = "created", gettext_lazy("created")
    UPDATED = "updated", gettext_lazy("updated")
    UNCHANGED = "unchanged", gettext_lazy("unchanged")
    KEPT = "kept", gettext_lazy("kept")
    LEFT_OUT = "left_out", gettext_lazy("left out")


class Item(NamedTuple):
    outcome: Outcome
    name: str
    schedule: str
    notes: list[str]


def stored_waits() -> defaultdict[int, Waits]:
    waits = defaultdict[int, Waits](dict)
    edges: list[Any] = read(Dependency.objects.annotate(name=F("prerequisite__name")).order_by("pk"))
    for edge in edges:
        options = {name: getattr(edge, name) for name in EDGE_FIELDS}
        waits[edge.task_id][edge.name] = Wait(edge.name, **options)
    return waits


def store(
    entries: list[Entry],
    calendars: Collection[Calendar],
    *,
    overwrite: bool,
    dry_run: bool,
    progress: Progress,
) -> list[Item]:
    """Store the calendars, and then the entries, whose tasks may refer to them."""
    with writing():
        items = [_store_calendar(calendar) for calendar in calendars]
        for entry in entries:
            entry.task.calendar = entry.task.calendar  # this copies the id that it has just been given
        existing, waits = _existing(entries), stored_waits()
        plans = [_plan(entry, existing.get(entry.task.name), waits, overwrite) for entry in entries]
        edits = [edit for edit, outcome, _notes in plans if outcome in (Outcome.CREATED, Outcome.UPDATED)]
        write(edits, bulk=True, progress=progress)
        declarations.import_records(
            {
                entry.task.name: entry.declared
                for entry in entries
                if entry.declared and entry.task.name not in existing
            }
        )
        transaction.set_rollback(dry_run, using=alias())
    return items + [
        Item(outcome, edit.task.name, edit.task.schedule, notes) for edit, outcome, notes in plans
    ]


def _store_calendar(calendar: Calendar) -> Item:
    values = {name: getattr(calendar, name) for name in CALENDAR_FIELDS}
    stored = Calendar.objects.filter(name=calendar.name).first()
    changed = [name for name in values if not stored or getattr(stored, name) != values[name]]
    calendar.pk = (stored if stored and not changed else api.add_calendar(**values)).pk
    if stored and changed:
        return Item(Outcome.UPDATED, calendar.name, _("calendar"), [_("Changed: %s.") % ", ".join(changed)])
    return Item(Outcome.UNCHANGED if stored else Outcome.CREATED, calendar.name, _("calendar"), [])


def _plan(
    entry: Entry, task: Task | None, waits: defaultdict[int, Waits], overwrite: bool
) -> tuple[Edit, Outcome, list[str]]:
    """The edit that an entry asks for, what becomes of it, and the notes for the report."""
    after = None if entry.waits is None else entry.waits.values()
    if task is None:
        return Edit(entry.task, after=after), Outcome.CREATED, entry.notes
    values, paused = {name: getattr(entry.task, name) for name in entry.fields}, []
    if values.get("enabled") and not task.enabled:
        del values["enabled"]
        paused = [_("It stays paused: an import never resumes a task.")]
    edit = Edit(task, values, after)
    differing = ", ".join(edit.changed_fields + ([] if entry.waits in (None, waits[task.pk]) else ["after"]))
    if not differing:
        return edit, Outcome.UNCHANGED, paused + entry.notes
    if overwrite:
        return edit, Outcome.UPDATED, [_("Changed: %s.") % differing, *paused, *entry.notes]
    return edit, Outcome.KEPT, [_("It exists, and differs in: %s. --update overwrites it.") % differing]


def _existing(entries: list[Entry]) -> dict[str, Task]:
    """The stored task for each entry's name. A foreign task is also recognised after it is renamed."""
    names = {entry.task.name for entry in entries}
    tasks = find_tasks(names)
    unmatched = [entry.task for entry in entries if entry.foreign and entry.task.name not in tasks]
    others = {
        _work(task): task
        for batch in batched({task.action for task in unmatched})
        for task in read(Task.objects.filter(action__in=batch))
        if task.name not in names
    }
    if others:
        tasks |= {task.name: twin for task in unmatched if (twin := others.pop(_work(task), None))}
    return tasks


def _work(task: Task) -> str:
    return json.dumps([task.action, task.args, task.kwargs, task.schedule, task.timezone], sort_keys=True)
