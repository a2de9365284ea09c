"""What the imports from other schedulers have in common."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.utils.translation import gettext as _

from django_sched import schedules
from django_sched.editing.checking import check
from django_sched.models import Task
from django_sched.models.database import utcnow
from django_sched.rules.states import Overlap
from django_sched.schedules.cron import WEEKDAY, Field, ranges
from django_sched.text.durations import format_duration
from django_sched.text.user_input import quoted, sentences
from django_sched.transfer.storing import Entry, Item, Outcome

NAME_LENGTH = Task._meta.get_field("name").max_length or 0
# A repeated import leaves these as the project has edited them.
NEVER_UPDATED = {"name", "description", "group"}


@dataclass
class Draft:
    """The fields of a task, before they are checked."""

    fields: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Each way in which the task differs from its source."""
    lost: list[str] = field(default_factory=list)
    """The parts of its source that are not carried over."""
    active: bool = True
    tiebreak: str = ""
    """Added to the name if other drafts have it too."""

    def lost_to_store(self) -> list[str]:
        """`lost` as the task's description shows it."""
        return self.lost

    def run_once_at(self, instant: datetime, zone: tzinfo) -> None:
        if instant <= utcnow():
            raise ValidationError(
                _("Its only time, %s, has passed.") % instant.astimezone(zone).isoformat(" ")
            )
        self.fields["schedule"] = f"@at {instant.astimezone(zone).isoformat(' ')}"

    def run_every(self, interval: timedelta, in_step_with: datetime | None) -> None:
        """`in_step_with` is a time at which it has fired, or the first at which it is going to."""
        self.fields["schedule"] = f"@every {format_duration(interval)}"
        schedules.parse(self.fields["schedule"])
        if in_step_with:
            now = utcnow()
            self.fields["starts_at"] = max(in_step_with, now + (in_step_with - now) % interval)


class Source(NamedTuple):
    """One line or row. `translate` raises a ValidationError if no task would mean the same."""

    label: str
    translate: Callable[[], Draft]


def in_code_hint() -> str:
    return _(
        "Schedules that are kept in code (beat_schedule, CRONJOBS, APScheduler) move to @api.scheduled: "
        "see docs/how-to/schedules-in-code.md."
    )


def entries(sources: Iterable[Source], group: str | None) -> tuple[list[Entry], list[Item]]:
    """The paused tasks that can be made, and what is left out."""
    made, left_out = [], []
    for label, translate in sources:
        try:
            draft = translate()
            made.append((label, draft.tiebreak, _entry(draft, group)))
        except ValidationError as error:
            left_out.append(Item(Outcome.LEFT_OUT, label, "", error.messages))
    # MySQL ignores case when it compares names.
    uses = Counter(entry.task.name.lower() for _label, _tiebreak, entry in made)
    by_name: dict[str, Entry] = {}
    for label, tiebreak, entry in made:
        if uses[entry.task.name.lower()] > 1:
            entry.task.name = _shortened(f"{entry.task.name} ({tiebreak})")
        if by_name.setdefault(entry.task.name.lower(), entry) is not entry:
            cause = _("An earlier entry has the same name and schedule.")
            left_out.append(Item(Outcome.LEFT_OUT, label, "", [cause, *entry.notes]))
    return list(by_name.values()), left_out


def _entry(draft: Draft, group: str | None) -> Entry:
    # None of the other schedulers checks whether an earlier run has ended.
    fields = {"overlap": Overlap.ALLOW.value, "timezone": "", **draft.fields}
    fields["name"] = _shortened(fields["name"].strip())
    if not draft.active:
        draft.notes.append(_("It is disabled in the source."))
    task = Task(**fields, enabled=False, group=group if group and draft.active else "")
    notes = list(dict.fromkeys(draft.notes))
    lost = _not_carried_over(draft.lost_to_store())
    task.description = "\n".join(filter(None, [task.description, *lost, *notes]))
    given = [task.args, task.kwargs]
    try:
        check(task, ())
    except ValidationError as error:
        raise ValidationError(sentences(error)) from None
    if given != [task.args, task.kwargs]:
        raise ValidationError(
            _("JSON would change its arguments to %s.") % json.dumps([task.args, task.kwargs])
        )
    task.schedule = task.timing.parse().text
    updated = [name for name in fields if name not in NEVER_UPDATED]
    return Entry(task, updated, notes=[*_not_carried_over(draft.lost), *notes], foreign=True)


def _not_carried_over(parts: list[str]) -> list[str]:
    return [_("Not carried over: %s.") % ", ".join(f"`{part}`" for part in parts)] if parts else []


def _shortened(name: str) -> str:
    if len(name) <= NAME_LENGTH:
        return name
    return f"{name[: NAME_LENGTH - 9]}…{hashlib.sha256(name.encode()).hexdigest()[:8]}"


Row = dict[str, Any]


def read_table(app: str, model: str, database: str | None, naive_zone: tzinfo) -> list[Row]:
    """The rows of another app's model by id, with aware times. The app need not be installed.

    `naive_zone` is how the app reads its times without USE_TZ.
    """
    if not database:
        database = DEFAULT_DB_ALIAS
        with suppress(LookupError):
            database = router.db_for_write(apps.get_model(app, model))
    if database not in connections:
        raise ValidationError(_("DATABASES has no entry %s.") % quoted(database))
    connection, table = connections[database], f"{app}_{model}"
    if table not in connection.introspection.table_names():
        raise ValidationError(
            _("The database %(database)s has no table %(table)s. --database names another.")
            % {"database": quoted(database), "table": table}
        )
    zone = connection.timezone if settings.USE_TZ else naive_zone

    def aware(value: Any) -> Any:
        return value.replace(tzinfo=value.tzinfo or zone) if isinstance(value, datetime) else value

    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)} ORDER BY id")
        columns = [column[0] for column in cursor.description]
        return [dict(zip(columns, map(aware, values), strict=True)) for values in cursor.fetchall()]


def spell(values: Set[int], field: Field) -> str:
    """A cron field that matches these values."""
    whole, ordered = range(field.low, field.low + field.cycle), sorted(values)
    if len(ordered) == len(whole):
        return "*"
    if field is not WEEKDAY and len(ordered) > 2 and (step := ordered[1] - ordered[0]) > 1:
        if ordered == [*whole[::step]]:
            return f"*/{step}"
        if ordered == [*range(ordered[0], ordered[-1] + 1, step)] and len(ordered) > 4:
            return f"{ordered[0]}-{ordered[-1]}/{step}"
    return ",".join(ranges(ordered))
