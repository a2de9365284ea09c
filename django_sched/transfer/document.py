"""The JSON that `sched export` writes and `sched import json` reads."""

import json
from collections.abc import Callable, Collection, Iterable
from datetime import datetime, timedelta
from difflib import get_close_matches
from functools import cache
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext as _

from django_sched import declarations, limits
from django_sched.editing.checking import faults
from django_sched.editing.scheduled import Wait
from django_sched.editing.writer import get_calendar
from django_sched.models import Calendar, Cursor, Task
from django_sched.models import database as unreadable
from django_sched.models.calendar import FIELDS as CALENDAR_FIELDS
from django_sched.models.dependency import EDGE_FIELDS
from django_sched.models.fields import text_problem
from django_sched.models.tags import clean_tags
from django_sched.models.task import FIELDS, default_overlap
from django_sched.models.validation import ESCAPED_NUL, PERIOD, localized
from django_sched.text.durations import format_duration
from django_sched.text.user_input import as_text, quoted, sentences, tidy
from django_sched.transfer.storing import Entry, Progress, Waits, stored_waits

FORMAT = "django_sched"
VERSION = 3
ADDED_IN = {"tags": 2, "calendar": 2, "on_closed_day": 2, "lock": 3, "deadline": 3}
"""A file of an earlier version knows nothing of these fields, so it leaves them as they are."""
ERRORS_SHOWN = 20

REQUIRED = ("name", "schedule", "action")


def export(tasks: models.QuerySet[Task], progress: Progress) -> str:
    """One task a line, by name, so that two exports can be compared."""
    ordered = sorted(unreadable.read(tasks), key=lambda task: task.name)
    waits, declared = stored_waits(), declarations.export_records()
    used = [task for task in ordered if task.calendar_id]
    models.prefetch_related_objects(used, "calendar")
    calendars = Calendar.objects.values(*CALENDAR_FIELDS)
    if tasks.query.has_filters():
        calendars = calendars.filter(pk__in={task.calendar_id for task in used})
    done = set(Cursor.objects.filter(done=True).values_list("task", flat=True))
    records = (
        _record(task, waits[task.pk], declared.get(task.pk), task.pk in done) for task in progress(ordered)
    )
    calendar_list = _lines(sorted(calendars, key=lambda calendar: calendar["name"]))
    return (
        f'{{"format": "{FORMAT}", "version": {VERSION}, '
        f'"calendars": {calendar_list}, "tasks": {_lines(records)}}}\n'
    )


def _lines(records: Iterable[Any]) -> str:
    lines = ",\n".join(json.dumps(record, default=_text) for record in records)
    return f"[\n{lines}\n]" if lines else "[]"


def _record(task: Task, waits: Waits, declaration: declarations.Record | None, done: bool) -> dict[str, Any]:
    record = {name: getattr(task, name) for name in FIELDS}
    record["after"] = [vars(wait) for wait in waits.values()]
    if done and task.once:
        record["completed"] = True
    if declaration:
        record["declared"] = declaration
    if broken := faults(task, waits.values()):
        record["broken"] = list(broken)
    return record


def _text(value: datetime | timedelta | Calendar) -> str:
    if isinstance(value, Calendar):
        return value.name
    return format_duration(value) if isinstance(value, timedelta) else value.isoformat()


def read(data: bytes, progress: Progress, allow_broken: bool) -> tuple[list[Entry], list[Calendar]]:
    """The file's tasks and calendars, unsaved, or a ValidationError that lists what is wrong."""
    document = _document(data)
    calendars = _calendars(document.get("calendars") or [], document["version"])
    calendar_for = cache(lambda name: calendars.get(name) or get_calendar(name))
    entries: dict[str, Entry] = {}
    errors: list[str] = []
    for number, record in enumerate(progress(document["tasks"]), 1):
        try:
            entry = _entry(record, allow_broken, calendar_for)
            entry.fields = [
                name for name in FIELDS if name in record or ADDED_IN.get(name, 1) <= document["version"]
            ]
            if entries.setdefault(entry.task.name, entry) is not entry:
                raise ValidationError(_("Two entries have this name."))
        except ValidationError as error:
            name = isinstance(record, dict) and record.get("name")
            errors += (
                f"{quoted(name) if name else _('entry %d') % number}: {text}" for text in error.messages
            )
    if len(errors) > ERRORS_SHOWN:
        errors[ERRORS_SHOWN:] = [_("And %d more.") % (len(errors) - ERRORS_SHOWN)]
    if errors:
        raise ValidationError([_("Nothing was imported."), *errors])
    return list(entries.values()), list(calendars.values())


def _calendars(records: Any, version: int) -> dict[str, Calendar]:
    calendars: dict[str, Calendar] = {}
    for number, record in enumerate(records if isinstance(records, list) else [records], 1):
        try:
            _check_keys(record, CALENDAR_FIELDS, ["name"])
            calendar = Calendar(**{name: value for name, value in record.items() if value is not None})
            if version < 3 and not calendar.weekdays:  # it did not mean the country's own week yet
                calendar.weekdays = "mon-fri"
            calendar.clean_fields()
            if calendars.setdefault(calendar.name, calendar) is not calendar:
                raise ValidationError(_("Two calendars have this name."))
        except ValidationError as error:
            causes = [_("calendar %d") % number + f": {text}" for text in sentences(error)]
            raise ValidationError([_("Nothing was imported."), *causes]) from None
    return calendars


def _document(data: bytes) -> dict[str, Any]:
    if not data.strip():
        raise ValidationError(_("The file is empty."))
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValidationError(_("The file is not JSON: %s.") % error) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValidationError(_('This is not a file from `sched export`: it lacks "format": "%s".') % FORMAT)
    versions = range(1, VERSION + 1)
    if document.get("version") not in [*versions, *map(str, versions)]:
        raise ValidationError(
            _("The file has version %(theirs)s of the format, and this release reads up to version %(ours)d.")
            % {"theirs": quoted(document.get("version")), "ours": VERSION}
        )
    if not isinstance(document.get("tasks"), list):
        raise ValidationError(_('The file has no list of "tasks".'))
    return document | {"version": int(document["version"])}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) not in [value]:  # unlike !=, this is sound for NaN
            raise ValueError(_("an object has two values for %s") % quoted(key))
    return found


def _entry(record: Any, allow_broken: bool, calendar_for: Callable[[str], Calendar]) -> Entry:
    _check_keys(record, {*FIELDS, "after", "broken", "completed", "declared"}, REQUIRED)
    period = {name: localized(name, record.get(name), record.get("timezone")) for name in PERIOD}
    values = _values(record | period | {"calendar": None}, FIELDS)
    calendar = str(record.get("calendar") or "").strip()
    task = Task(**values, calendar=calendar_for(calendar) if calendar else None)
    try:
        task.tags = clean_tags(task.tags)
    except ValidationError:
        if not (allow_broken or record.get("broken")):  # even if paused, since no tag would find the task
            raise
    task.name = task.name.strip()
    if not task.name:
        raise ValidationError(_("A task needs a name."))
    if "overlap" not in record:
        task.overlap = default_overlap(task.schedule)
    waits = _waits(record.get("after") or [])
    found = faults(task, waits.values())
    if task.ends_at and task.ends_at.year > limits.YEARS[-1]:  # it does no harm, and old exports can have it
        found.pop("ends_at", None)
    causes = [f"{field}: {cause}" for field, cause in found.items()]
    if causes and task.enabled and not (allow_broken or record.get("broken")):
        raise ValidationError([*causes[:-1], causes[-1] + " " + _("(--allow-broken stores it anyway.)")])
    notes = [_("Broken: %s") % cause for cause in causes]
    if record.get("completed") and task.enabled and not Task.objects.filter(name=task.name).exists():
        task.enabled = False
        notes.append(_("It runs once and has completed, so it is paused. Resume it to run it here too."))
    declaration = declarations.checked_record(record["declared"]) if "declared" in record else None
    return Entry(task, FIELDS, waits, notes, declared=declaration)


def _check_keys(record: Any, known: Collection[str], required: Collection[str]) -> None:
    if not isinstance(record, dict):
        raise ValidationError(_("%s is not a JSON object.") % quoted(record))
    for key in record:
        if key not in known:
            near = get_close_matches(key.lower()[:100], known, n=1)
            hint = " " + _('Did you mean "%s"?') % near[0] if near else ""
            raise ValidationError(_("There is no field %s.") % quoted(key) + hint)
    if missing := [key for key in required if record.get(key) is None]:
        raise ValidationError(_("It lacks: %s.") % ", ".join(missing))


def _values(record: dict[str, Any], columns: dict[str, Any]) -> dict[str, Any]:
    """The values as the columns hold them. This refuses only what cannot be stored, or has no meaning."""
    values, broken = {}, record.get("broken")
    broken = broken if isinstance(broken, list) else []
    for name, field in columns.items():
        if name in record and not (record[name] is None and field.blank):
            try:
                values[name] = _value(field, record[name], as_it_is=name in broken)
            except ValidationError as error:
                raise ValidationError(f"{name}: {' '.join(error.messages)}") from None
            except (TypeError, ValueError, OverflowError, RecursionError):
                message = _(
                    "%(field)s: %(value)s cannot be stored: wrong type or size, NaN, a NUL or a surrogate."
                )
                raise ValidationError(message % {"field": name, "value": quoted(record[name])}) from None
    return values


def _value(field: Any, value: Any, *, as_it_is: bool) -> Any:
    if isinstance(field, models.JSONField):
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        if text_problem(text) or ESCAPED_NUL.search(text):
            raise ValueError
        return value
    if isinstance(value, list | dict) or (isinstance(value, float) and not value.is_integer()):
        raise TypeError
    if value is not None and isinstance(field, models.CharField | models.TextField):
        value = as_text(value)
    if isinstance(value, str):
        if text_problem(value):
            raise ValueError
        if not value and field.empty_strings_allowed:
            return value
        if isinstance(field, models.BooleanField):
            value = tidy(value).capitalize()
        elif field.choices and not as_it_is:
            value = tidy(value).lower()
    if as_it_is and value is not None:
        return field.to_python(value)
    return field.clean(None if value == "" else value, None)


def _waits(after: Any) -> Waits:
    waits: Waits = {}
    for item in after if isinstance(after, list) else [after]:
        record = {"task": item} if isinstance(item, str) else item
        _check_keys(record, {"task", *EDGE_FIELDS}, ["task"])
        name = _values(record, {"task": FIELDS["name"]})["task"].strip()
        if name in waits:
            raise ValidationError(_("%s is listed twice.") % name)
        waits[name] = Wait(name, **_values(record, EDGE_FIELDS))
    return waits
