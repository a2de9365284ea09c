"""One-off runs: the queue.

For one task and key, at most one run waits and at most one runs. Whoever changes a key's runs locks the key,
and then those runs. The scheduler knows nothing of that lock: it only sees `superseded`.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, timedelta
from itertools import islice
from types import EllipsisType
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db.models.base import ModelState
from django.utils import timezone
from django.utils.translation import gettext as _

from django_sched import declarations, limits, schedules
from django_sched.api.runs import call_fields, cancel_runs, check_by, check_storable, get_run
from django_sched.api.tasks import add
from django_sched.db.one_offs import OneOffStore, Target
from django_sched.editing.scheduled import TaskRef
from django_sched.editing.writer import get_task, is_function, task_key
from django_sched.models import Run, Task, locks
from django_sched.models.command import announce, notify
from django_sched.models.database import pks, utcnow, writing
from django_sched.rules.states import State, Trigger
from django_sched.rules.timing import INSTANT, READ_AHEAD
from django_sched.text.durations import parse_duration
from django_sched.text.user_input import moment, quoted, tidy

Key = str | int | UUID
When = date | timedelta | str

KEY_COLUMNS = ("scheduled_for", "attempt", "state", "parts", "due_at", "sent_at", "finished_at")
REMEMBERED_TASKS = 1_000
BLANK = vars(Run(trigger=Trigger.ONE_OFF.value))
YEAR_FIRST = re.compile(r"\d{4}-")
TIME_OF_DAY = re.compile(r"\d\d?:[\d:.]+")
PART_NUMBER = re.compile(r"\[\d+\]$")


_targets: dict[int | str, Target] = {}
"""The tasks as they were last read. An insert finds out whether one is still so."""


def run_at(
    task: TaskRef,
    when: When,
    *,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    key: Key | None = None,
    priority: int | None = None,
    replace: bool = True,
    by: str = "",
) -> Run:
    """Make one run at a time, or after a duration. It takes the place of the one that waits with its `key`.

    With `replace=False`, that one is kept and returned instead.
    """
    options = _options(priority, by)
    if not isinstance(replace, bool):
        raise ValidationError({"replace": _("Use True or False.")})
    if key is None:
        return _add(task, when, args, kwargs, options)
    store, key = OneOffStore(), checked_key(key)
    with writing(), _task(store, task) as target:
        run = _new_run(target, _checked_time(when, target.task), key, args, kwargs, options)
        unfinished = lock_key(run.task_id, key)
        if not replace and (waiting := [other for other in unfinished if _waits(other)]):
            return get_run(waiting[-1])
        if unseen := [other for other in unfinished if _is_unseen(other)]:
            Run.objects.filter(pk__in=[other.pk for other in unseen]).delete()
            notify(runs=[other.pk for other in unseen if other.scheduled_for <= utcnow() + READ_AHEAD])
        seen = [other for other in unfinished if other not in unseen]
        _supersede(seen, by, _("Replaced by a newer run with the same key."))
        while not store.add(run):  # an earlier run with this key has the same time
            run.scheduled_for += INSTANT
            run.join_lane()
        announce(run.lane, run.ready_at)
    return run


def enqueue(
    task: TaskRef,
    when: When | None,
    *,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    priority: int | None = None,
    **fields: Any,
) -> Run:
    """`run_at` for the `django.tasks` back end, which gives a run further `fields`."""
    return _add(task, timedelta(0) if when is None else when, args, kwargs, fields | _options(priority, ""))


def _add(task: TaskRef, when: When, args: Any, kwargs: Any, fields: dict[str, Any]) -> Run:
    """Make a run that has no key of the caller's."""

    def new_run(target: Target) -> Run:
        return _new_run(target, _checked_time(when, target.task), _new_key(), args, kwargs, fields)

    store, run = OneOffStore(), None
    if known := _targets.get(_reference(task)):
        with suppress(ValidationError):  # the task may have been edited to fit
            run = new_run(known)
    if not (run and known and store.add_if_unchanged(run, known)):
        with _task(store, task) as target:
            store.add(run := new_run(target))
    announce(run.lane, run.ready_at)
    return run


def enqueue_many(
    task: TaskRef,
    calls: Iterable[Mapping[str, Any]],
    when: When | None = None,
    *,
    priority: int | None = None,
    by: str = "",
) -> list[Run]:
    """Make a run for each of these keyword arguments, all or nothing. By default they are due now."""
    if isinstance(calls, Mapping | str) or not isinstance(calls, Iterable):
        raise ValidationError(_("enqueue_many takes a list of dicts, each with one run's keyword arguments."))
    if len(listed := list(islice(calls, limits.ENQUEUED_AT_ONCE + 1))) > limits.ENQUEUED_AT_ONCE:
        raise ValidationError(_("One call makes at most %d runs.") % limits.ENQUEUED_AT_ONCE)
    store, options, runs = OneOffStore(), _options(priority, by), []
    with _task(store, task) as target:
        at = utcnow() if when is None else _checked_time(when, target.task)
        for number, kwargs in enumerate(listed, 1):
            try:
                if kwargs is None:
                    raise ValidationError({"kwargs": _("It is None. For no arguments, use {}.")})
                runs.append(_new_run(target, at, _new_key(), None, kwargs, options))
            except ValidationError as error:
                text = _("Entry %(number)d: %(cause)s") % {"number": number, "cause": error.messages[0]}
                raise ValidationError(dict.fromkeys(error.message_dict, text)) from None
        if runs:
            with writing():
                store.add_many(runs)
                announce(runs[0].lane, runs[0].ready_at)
    return runs


def cancel_pending(task: TaskRef, key: Key | EllipsisType = ..., *, by: str = "") -> int:
    """Cancel a task's pending runs, or the one with this key. Returns how many it cancelled.

    A running run with the key finishes, but is not retried or snoozed.
    """
    check_by(by)
    key = key if key is ... else checked_key(key)
    with writing(), _task(OneOffStore(), task) as target:
        task_id = target.task.pk
        if key is not ...:
            return _supersede(lock_key(task_id, key), by)
        pending = Run.objects.without_parts().filter(task=task_id, state=State.PENDING)
        return cancel_runs(pending, by=by, only_pending=True)


# Keys.


def lock_key(task_id: int, key: str) -> list[Run]:
    """Lock a key and its unfinished runs until the commit. Returns those, oldest first."""
    OneOffStore().lock_key(task_id, key, utcnow())
    unfinished = locks.committed(Run.objects.filter(key=key, task=task_id, finished_at=None))
    # By id, or MySQL might lock other keys' runs on its way.
    while ids := pks(unfinished):
        rows = Run.objects.filter(pk__in=ids).only(*KEY_COLUMNS).order_by("pk")
        runs = list(locks.for_update(rows))
        if not any(run.finished_at for run in runs):  # or the scheduler may just have added a retry
            return runs
    return []


def _waits(run: Run) -> bool:
    """A step of a fan-out is pending while its parts run, but it has started."""
    return run.state == State.PENDING and run.parts is None


def _is_unseen(run: Run) -> bool:
    """Whether nothing has come of it yet, so that no other run can be waiting for it."""
    return _waits(run) and not (run.due_at or run.sent_at) and run.attempt == 1


def _supersede(runs: list[Run], by: str, error: str = "") -> int:
    """Cancel those of these locked runs that wait, and let the others only finish. Counts the former."""
    if started := [run.pk for run in runs if not _waits(run)]:
        Run.objects.filter(pk__in=started).update(superseded=True)
    waiting = [run.pk for run in runs if _waits(run)]
    return cancel_runs(Run.objects.filter(pk__in=waiting), by=by, error=error) if waiting else 0


def _new_key() -> str:
    """It begins with the time, so that a burst's keys lie together in an index."""
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


# Tasks.


def _reference(task: TaskRef) -> Any:
    return declarations.name_for(task) if is_function(task) else task_key(task)


@contextmanager
def _task(store: OneOffStore, task: TaskRef) -> Iterator[Target]:
    """Read the task. One that has yet to be stored is so only if the block succeeds."""
    ref = _reference(task)
    is_plain = ref.isascii() and ref.isprintable() if isinstance(ref, str) else 0 < (ref or 0) < 2**63
    if target := is_plain and store.read_task(ref):
        if len(_targets) >= REMEMBERED_TASKS:
            _targets.clear()
        if target.version:
            _targets[ref] = target
        yield target
        return
    with writing():
        found = _find_task(task, ref)
        yield Target(found, bool(found.for_each), None)


def _find_task(task: TaskRef, ref: Any) -> Task:
    """The task. One that is declared, or that a function stands for, is stored on its first use."""
    try:
        return get_task(ref)
    except Task.DoesNotExist:
        if isinstance(ref, str) and ref.isprintable() and (declared := declarations.declared_task(ref)):
            return declared
        if is_function(task):
            return add("@manual", ref, name=ref)
        raise


# Checking a run.


def _new_run(target: Target, at: datetime, key: str, args: Any, kwargs: Any, fields: dict[str, Any]) -> Run:
    is_enqueued = fields.get("enqueued") is not None
    fields = fields | call_fields(
        target.task, args, kwargs, key=key, fans_out=target.fans_out, enqueued=is_enqueued
    )
    fields["own_kwargs"] = fields["own_kwargs"] or {}  # with or without arguments, it speaks only for itself
    run = Run.__new__(Run)  # with so many fields, `Run()` would take a third of `enqueue_many`'s time
    vars(run).update(BLANK | fields, task_id=target.task.pk, scheduled_for=at, key=key, _state=ModelState())
    run.join_lane()
    return run


def _options(priority: int | None, by: str) -> dict[str, Any]:
    if by != "":
        check_by(by)
    is_whole = isinstance(priority, int) and not isinstance(priority, bool)
    if priority is not None and not (is_whole and abs(priority) < 2**31):
        raise ValidationError({"priority": _("Use a whole number, such as 5, of at most nine digits.")})
    return {"priority": None if priority is None else int(priority), "requested_by": str(by)}


def _checked_time(when: Any, task: Task) -> datetime:
    now = utcnow()
    try:
        with suppress(OverflowError):
            if (at := _read_time(when, task, now).astimezone(UTC)).year in limits.YEARS:
                return max(at, now)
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
