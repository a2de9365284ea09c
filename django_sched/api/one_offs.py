"""One-off runs: a single run of a task at a later time, such as a reminder."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from types import EllipsisType
from typing import Any
from uuid import UUID, uuid4

from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.translation import gettext as _

from django_sched import limits, schedules
from django_sched.api.runs import cancel_runs, check_by, check_storable, own_arguments
from django_sched.db.one_offs import OneOffStore
from django_sched.editing.scheduled import TaskRef
from django_sched.editing.writer import get_task, task_key
from django_sched.models import Run, RunKey, Task, locks
from django_sched.models.command import notify
from django_sched.models.database import utcnow, writing
from django_sched.rules.states import State, Trigger
from django_sched.rules.timing import INSTANT, READ_AHEAD
from django_sched.text.durations import parse_duration
from django_sched.text.user_input import moment, quoted, tidy

Key = str | int | UUID

YEAR_FIRST = re.compile(r"\d{4}-")
TIME_OF_DAY = re.compile(r"\d\d?:[\d:.]+")
PART_NUMBER = re.compile(r"\[\d+\]$")


def run_at(
    task: TaskRef,
    when: date | timedelta | str,
    *,
    kwargs: Mapping[str, Any] | None = None,
    key: Key | None = None,
    by: str = "",
) -> Run:
    """Make one run at a time, or after a duration. It replaces the task's pending run with the same `key`."""
    check_by(by)
    store, now = OneOffStore(), utcnow()
    given = task if isinstance(task, Task) and task.pk and kwargs is None else None  # enough as it is
    task, fans_out = (given, None) if given else _read_task(store, task)
    run = Run(
        task_id=task.pk,
        scheduled_for=max(_checked_time(when, task, now), now),
        key=uuid4().hex if key is None else checked_key(key),
        trigger=Trigger.ONE_OFF.value,
        requested_by=str(by),
        **own_arguments(task, kwargs, fans_out),
    )
    is_soon = run.scheduled_for <= now + READ_AHEAD  # the scheduler finds later ones by itself
    if not is_soon and store.add_at_once(run, may_replace=key is not None):
        return run
    if given:
        _read_task(store, task)  # raises if it has been deleted
    with writing():
        if previous := store.move_key(run):
            _remove_previous(store, run, previous, by)
        while not store.add(run):  # an earlier run with this key has the same time
            if not store.delete_unseen(run, run.scheduled_for):
                run.scheduled_for += INSTANT
                store.move_key(run)
        if is_soon:
            notify(runs=[run.pk])
    return run


def cancel_pending(task: TaskRef, key: Key | EllipsisType = ..., *, by: str = "") -> int:
    """Cancel a task's pending runs, or the one with this key. Returns how many it cancelled."""
    with writing():
        task = get_task(task)
        keys = RunKey.objects.filter(task=task)
        pending = Run.objects.without_parts().filter(task=task, state=State.PENDING)
        if key is not ...:
            keys, pending = keys.filter(key=(key := checked_key(key))), pending.filter(key=key)
            at = locks.for_update(keys).values_list("scheduled_for", flat=True).first()
            # Runs that follow a one-off run, and its late retries, have a key but no row for it.
            pending = pending.filter(scheduled_for=at) if at else pending.so_far()
        keys.delete()
        return cancel_runs(pending, by=by)


def _read_task(store: OneOffStore, task: TaskRef) -> tuple[Task, bool | None]:
    """The task and, if one quick query found it, whether it fans out."""
    ref = task_key(task)
    is_plain = ref.isascii() and ref.isprintable() if isinstance(ref, str) else 0 < (ref or 0) < 2**63
    return (is_plain and store.read_task(ref)) or (get_task(task), None)


def _remove_previous(store: OneOffStore, run: Run, at: datetime, by: str) -> None:
    """Delete the run that this one replaces. If it has come due, others may wait for it, so cancel it."""
    if not store.delete_unseen(run, at):
        pending = Run.objects.filter(task=run.task_id, scheduled_for=at, key=run.key, state=State.PENDING)
        cancel_runs(pending, by=by, error=_("Replaced by a newer run with the same key."))


def _checked_time(when: Any, task: Task, now: datetime) -> datetime:
    try:
        with suppress(OverflowError):
            if (at := _read_time(when, task, now).astimezone(UTC)).year in limits.YEARS:
                return at
        years = {"first": limits.YEARS[0], "last": limits.YEARS[-1]}
        raise ValidationError(_("Use a year from %(first)d to %(last)d.") % years)
    except ValidationError as error:
        raise ValidationError({"when": error.messages}) from None


def _read_time(when: Any, task: Task, now: datetime) -> datetime:
    if isinstance(when, timedelta):
        return now + when
    if isinstance(when, datetime):
        if settings.USE_TZ and timezone.is_naive(when):
            raise ValidationError(
                _("%s has no time zone. Use timezone.now(), or pass tzinfo.") % quoted(when)
            )
        return moment(when, timezone.get_default_timezone())
    if isinstance(when, str) and TIME_OF_DAY.fullmatch(tidy(when)):
        message = _('%s could be a time of day or a duration. Add the date, or use units, such as "9h".')
        raise ValidationError(message % quoted(when))
    if isinstance(when, str) and not YEAR_FIRST.match(tidy(when)):
        with suppress(ValidationError):
            return now + parse_duration(when)
    elif isinstance(when, str | date):
        return moment(when, schedules.get_zone(task.timing.timezone))
    raise ValidationError(
        _('%s is not a time, such as "2030-03-01 09:00", or a duration, such as "3d".') % quoted(when)
    )


def checked_key(key: Any) -> str:
    try:
        if key is None:
            raise ValidationError(_("The key is None. To select without it, leave it out."))
        if isinstance(key, bool) or not isinstance(key, Key):
            raise ValidationError(_("A key is text, an integer or a UUID, not a %s.") % type(key).__name__)
        text = str(key).strip()
        if not 0 < len(text) <= limits.KEY_LENGTH:
            raise ValidationError(_("A key has from 1 to %d characters.") % limits.KEY_LENGTH)
        if not text.isprintable():
            raise ValidationError(_("The key %s has a control or invisible character.") % quoted(text))
        if PART_NUMBER.search(text):
            raise ValidationError(_("A key cannot end in a number in brackets, which marks a part."))
        check_storable(text)
    except ValidationError as error:
        raise ValidationError({"key": error.messages}) from None
    return text
