"""What makes a task valid, beyond each field's own type."""

import json
import re
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from difflib import get_close_matches
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ObjectDoesNotExist, ValidationError
from django.core.validators import validate_email
from django.db import models
from django.utils.translation import gettext as _

from django_sched import actions, conf, limits, schedules
from django_sched.actions.kinds import EMPTY, Parameter
from django_sched.models.database import task_model, utcnow
from django_sched.models.fields import text_problem
from django_sched.models.tags import clean_tags
from django_sched.rules import deadlines, locks
from django_sched.schedules.zones import one_instant
from django_sched.text.durations import format_duration
from django_sched.text.user_input import as_text, moment, quoted

if TYPE_CHECKING:
    from django_sched.models.task import Task

ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")
PERIOD = {"starts_at": time.min, "ends_at": time(23, 59, 59)}
"""What time of day a bare date means in each field."""


def group_warning(group: str) -> str:
    """A sentence if the group has no limit but looks like a misspelling of one that has, or else ""."""
    known = {name.lower(): name for name in conf.get().limited_groups}
    near = get_close_matches(group.lower(), known, 1, 0.8)
    if not near or group in conf.get().limited_groups:
        return ""
    setting = "GROUP_LIMITS" if known[near[0]] in conf.get().group_limits else "RATE_LIMITS"
    message = _('SCHED["%(setting)s"] has no limit for the group %(group)s. Did you mean %(near)s?')
    return message % {"setting": setting, "group": quoted(group), "near": quoted(known[near[0]])}


@cache
def _names_of(*kinds: type) -> list[str]:
    return [field.name for field in task_model()._meta.fields if isinstance(field, kinds)]


def _text_fields() -> list[str]:
    return _names_of(models.CharField, models.TextField)


def type_problems(task: "Task", skip: Container[str]) -> dict[str, str]:
    """The cause for each value that Django would convert to something else, or that no database stores."""
    found = {}
    for name in _text_fields():
        try:
            found[name] = text_problem(as_text(getattr(task, name)))
        except ValidationError as error:
            found[name] = error.messages[0]
    for name in _names_of(models.IntegerField):
        if isinstance(number := getattr(task, name), bool) or (isinstance(number, float) and number % 1):
            found[name] = _("Use a whole number, such as 5.")
    return {name: cause for name, cause in found.items() if cause and name not in skip}


def tidy(task: "Task") -> None:
    """Strip text, and give each way of saying "nothing" the value that the column expects."""
    with suppress(ValidationError):  # `type_problems` reports what is not text
        if isinstance(task.alert_emails, list | tuple):
            task.alert_emails = ", ".join(map(as_text, task.alert_emails))
    if isinstance(task.deadline, timedelta):
        task.deadline = format_duration(task.deadline)
    elif isinstance(task.deadline, time) and not task.deadline.tzinfo:
        task.deadline = f"by {task.deadline}"
    for name in _text_fields():
        with suppress(ValidationError):
            value = getattr(task, name)
            text = "" if value in (None, [], (), {}) else as_text(value)
            setattr(task, name, text if name == "description" else text.strip())
    for name in ("timeout", "jitter", "catch_up_window", "starts_at", "ends_at"):
        if getattr(task, name) == "":
            setattr(task, name, None)
    task.args = [] if task.args in (None, "", ()) else task.args
    task.kwargs = {} if task.kwargs in (None, "") else task.kwargs
    task.on_closed_day = task.on_closed_day or schedules.OnClosedDay.SKIP.value
    with suppress(ValidationError):  # `_tags` reports it
        task.tags = clean_tags(task.tags)
    localize_period(task)


def localize_period(task: "Task") -> None:
    for name in PERIOD:
        setattr(task, name, localized(name, getattr(task, name), task.timezone))


def localized(name: str, value: Any, timezone: str) -> Any:
    """Read a naive `starts_at` or `ends_at` in the task's zone. Anything else is left to the field."""
    if isinstance(value, str | date) and not getattr(value, "tzinfo", None):
        with suppress(ValidationError, OverflowError):
            zone = schedules.get_zone(str(timezone or ""))
            at = moment(value, zone, PERIOD[name])
            return one_instant(at.replace(tzinfo=None), zone) if at.tzinfo is zone else at
    return value


def problems(task: "Task", skip: set[str], fans_out: bool | None) -> dict[str, ValidationError]:
    """An error for each field that has one. A check is left out if a field that it reads is unusable."""
    found: dict[str, ValidationError] = {}
    call = ("args", "kwargs", "action"), lambda task: _call(task, fans_out)
    lock = ("lock", "action", "kwargs", "schedule"), lambda task: _lock(task, fans_out)
    for fields, check in [*CHECKS, call, lock, *POLICY_CHECKS]:
        if skip.isdisjoint(fields) and found.keys().isdisjoint(fields):
            try:
                check(task)
            except ValidationError as error:
                code = getattr(error, "code", None)
                found[code if code in fields else fields[0]] = error
    return found


def addresses(text: str) -> list[str]:
    return [address for address in re.split(r"[\s,;]+", text) if address]


def _timezone(task: "Task") -> None:
    if task.timezone:
        task.timezone = schedules.get_zone(task.timezone).key


def _tags(task: "Task") -> None:
    clean_tags(task.tags)


def _schedule(task: "Task") -> None:
    start = task.starts_at if isinstance(task.starts_at, datetime) else None
    # Only a rule depends on the zone. For the other kinds, a bad zone must not hide this error.
    zone = task.timezone if schedules.kind_of(task.schedule) == "rule" else ""
    schedule = schedules.parse(task.schedule, zone, starts_at=start)
    respelt = schedule.kind != "cron" and task.schedule.split()[0] != schedule.text.split()[0]
    if respelt or schedule.kind == "rule":
        task.schedule = schedule.text  # the usual spelling of "@ At" and the like, and a rule on one line
    if schedule.kind == "at":
        _check_year(schedule.next_after(utcnow()))


def parsed_schedule(task: "Task") -> schedules.Schedule:
    """The schedule of a task that may not be saved yet, with its calendar."""
    try:
        closed_days = str(task.calendar.closed_days(task.on_closed_day)) if task.calendar else ""
    except ObjectDoesNotExist:
        raise ValidationError(_("That calendar has been deleted.")) from None
    except ValidationError as error:
        raise ValidationError(" ".join(error.messages)) from None
    if not closed_days and task.on_closed_day != schedules.OnClosedDay.SKIP:
        raise ValidationError(_("Only a task with a calendar has closed days."), code="on_closed_day")
    return schedules.parse(task.schedule, task.timezone, closed_days, task.starts_at)


def _check_year(at: datetime | None) -> None:
    if at and at.year not in limits.YEARS:
        years = {"first": limits.YEARS[0], "last": limits.YEARS[-1]}
        raise ValidationError(_("Use a year from %(first)d to %(last)d.") % years)


def _time(name: str, task: "Task") -> None:
    _check_year(getattr(task, name))


def _restarted_at(task: "Task") -> None:
    if not task.restarted_at:  # SQLite reads other text as None
        raise ValidationError(_("The stored value is not a time."))
    _check_year(task.restarted_at)


def _description(task: "Task") -> None:
    if len(task.description) > limits.DESCRIPTION_LENGTH:
        raise ValidationError(_("A description can have at most %d characters.") % limits.DESCRIPTION_LENGTH)


def _not_in_the_past(task: "Task") -> None:
    if not (task.enabled and schedules.kind_of(task.schedule) in ("at", "rule")):
        return
    start = task.starts_at if isinstance(task.starts_at, datetime) else None
    schedule = schedules.parse(task.schedule, task.timezone, starts_at=start)
    if not schedule.next_after(utcnow()):
        stored = task.stored()
        if not stored or (stored.schedule, stored.timezone) != (task.schedule, task.timezone):
            if schedule.kind == "rule":
                raise ValidationError(_("All of this rule's times have passed."))
            raise ValidationError(_("That time has already passed in %s.") % schedule.zone.key)


def _action(task: "Task") -> None:
    task.action = actions.path_of(task.action)
    action_of(task)


def action_of(task: "Task") -> actions.Action:
    """Code may enqueue a `django.tasks` task that is not allowed, and that needs a stored task too.

    Such a task has no schedule and no arguments. Workers call it only for the runs that code has enqueued.
    """
    try:
        return actions.resolve(task.action)
    except ValidationError:
        if schedules.kind_of(task.schedule) == "manual" and not (task.args or task.kwargs):
            # Nobody may have a module imported just by typing its path.
            is_loaded = task.action.rpartition(".")[0] in sys.modules
            if is_loaded or ((stored := task.stored()) and stored.action == task.action):
                with suppress(ValidationError):
                    return actions.resolve(task.action, enqueued=True)
        raise


def _not_json(value: Any, path: str) -> Iterator[str]:
    """A sentence for each value or key that JSON has no type for."""
    scalar = str | int | float | None
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(key, scalar):
                yield from _not_json(key, _("A key of %s") % path)
            yield from _not_json(item, f"{path}[{key!r:.60}]")
    elif not isinstance(value, scalar):
        message = _("%(path)s is a %(type)s, which is not JSON. Pass it as text, a number or a list.")
        yield message % {"path": path, "type": type(value).__name__}


def checked_json(value: Any, kind: type) -> Any:
    if value == kind():
        return kind()
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        size = len(text.encode())
    except TypeError as error:
        raise ValidationError(
            next(_not_json(value, "args" if kind is list else "kwargs"), str(error))
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValidationError(_("This is not JSON: %s.") % error) from None
    if size > limits.ARGUMENT_BYTES:
        raise ValidationError(
            _("This is %(size)d bytes of JSON; the limit is %(limit)d. Pass an id instead of the data.")
            % {"size": size, "limit": limits.ARGUMENT_BYTES}
        )
    if ESCAPED_NUL.search(text):
        raise ValidationError(_("Null characters are not allowed."))
    if not isinstance(decoded := json.loads(text), kind):
        if kind is list:
            raise ValidationError(_('Use a JSON list, such as ["eu", 10].'))
        raise ValidationError(_('Use a JSON object, such as {"region": "eu"}.'))
    return decoded


def _args(task: "Task") -> None:
    task.args = checked_json(task.args, list)


def _kwargs(task: "Task") -> None:
    task.kwargs = checked_json(task.kwargs, dict)


def _call(task: "Task", fans_out: bool | None) -> None:
    """A `@manual` task may leave values to its runs, which are checked when they are made."""
    action, kwargs = action_of(task), task.kwargs
    if fans_out is None:
        fans_out = bool(task.for_each)
    if schedules.kind_of(task.schedule) == "manual":
        if not (task.args or kwargs or fans_out):
            return
        filled = [each for each in action.parameters if each.positional][: len(task.args) + fans_out]
        left = [each for each in action.parameters if each.keyword and each not in filled]
        kwargs = {each.name: _stand_in(each) for each in left if each.default is EMPTY} | kwargs
    check_call(action, task.args, kwargs, fans_out=fans_out)


def _stand_in(parameter: Parameter | None) -> Any:
    """A command parses its arguments, so a value that is not known yet must pass as a number or a choice."""
    return parameter.choices[0] if parameter and parameter.choices else 1


def check_call(action: actions.Action, args: list[Any], kwargs: dict[str, Any], *, fans_out: bool) -> None:
    """A task that fans out is passed an item before its `args`."""
    if not fans_out:
        action.check_arguments(args, kwargs)
        return
    item = _stand_in(next((each for each in action.parameters if each.positional), None))
    try:
        action.check_arguments([item, *args], kwargs)
    except ValidationError as error:
        note = _("With for_each, the item is passed first, before the task's own arguments.")
        raise ValidationError(f"{error.messages[0]} {note}", code=error.code) from None


def _lock(task: "Task", fans_out: bool | None) -> None:
    """A scheduler imports no job. For the runs that it makes, it knows only `kwargs` and the item."""
    if not task.lock:
        return
    names, action = locks.names(task.lock), action_of(task)
    parameters = [each.name for each in action.parameters]
    if task.lock in parameters:
        text = _("For a lock on each value, write {%s}. For one lock on all runs, choose another word.")
        raise ValidationError(text % task.lock)
    if fans_out is None:
        fans_out = bool(task.for_each)
    if locks.KEY in names and locks.KEY in parameters:
        raise ValidationError(_("{key} could mean the run's key or the parameter. Rename the parameter."))
    for name in names:
        if name in (locks.KEY, *task.kwargs) or (fans_out and [name] == parameters[:1]):
            continue
        if name not in parameters:
            values = {"path": action.path, "name": name, "signature": action.signature}
            raise ValidationError(_("%(path)s has no parameter %(name)s; it takes %(signature)s.") % values)
        if fans_out or schedules.kind_of(task.schedule) != "manual":
            raise ValidationError(_("The lock needs %s among the task's keyword arguments.") % name)


def _timeout(task: "Task") -> None:
    if task.timeout == timedelta(0):
        raise ValidationError(_("Use a duration above zero, or leave it blank for no timeout."))


def _on_timeout(task: "Task") -> None:
    if task.on_timeout:
        task.on_timeout = actions.path_of(task.on_timeout)
        callback = actions.resolve(task.on_timeout)
        callback.check_arguments([None] if callback.takes_argument else [], {})


def _period(task: "Task") -> None:
    if task.starts_at and task.ends_at and task.ends_at < task.starts_at:
        raise ValidationError(_("The end is before the start."))


def _executor(task: "Task") -> None:
    known = conf.get().executor_names
    if task.executor and task.executor not in known:
        raise ValidationError(
            _('SCHED["EXECUTORS"] has no entry %(name)r. Choose from: %(known)s.')
            % {"name": task.executor, "known": ", ".join(known)}
        )


def _deadline(task: "Task") -> None:
    if task.deadline:
        task.deadline = str(deadlines.parse(task.deadline))


def _alert_emails(task: "Task") -> None:
    for address in addresses(task.alert_emails):
        try:
            validate_email(address)
        except ValidationError:
            raise ValidationError(_("%r is not an email address.") % address) from None


Check = tuple[tuple[str, ...], Callable[["Task"], object]]
"""The fields that a function reads, with the one that gets its error first."""

CHECKS: list[Check] = [
    *(((name,), partial(_time, name)) for name in ("starts_at", "ends_at")),
    (("restarted_at",), _restarted_at),
    (("description",), _description),
    (("tags",), _tags),
    (("timezone",), _timezone),
    (("schedule",), _schedule),
    (("schedule", "timezone"), _not_in_the_past),
    (("calendar", "on_closed_day", "schedule", "timezone", "starts_at"), parsed_schedule),
    (("action",), _action),
    (("args",), _args),
    (("kwargs",), _kwargs),
]
POLICY_CHECKS: list[Check] = [
    (("timeout",), _timeout),
    (("on_timeout",), _on_timeout),
    (("ends_at", "starts_at"), _period),
    (("executor",), _executor),
    (("alert_emails",), _alert_emails),
    (("deadline",), _deadline),
]
