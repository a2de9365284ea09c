"""What makes a task valid, beyond each field's own type."""

import json
import re
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.utils.translation import gettext as _

from django_sched import actions, conf, limits, schedules
from django_sched.models.database import utcnow

if TYPE_CHECKING:
    from django_sched.models import Task

ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")


def tidy(task: "Task") -> None:
    for name in ("name", "schedule", "timezone", "action", "on_timeout", "group", "executor"):
        value = getattr(task, name)
        if value is None or isinstance(value, str):
            setattr(task, name, (value or "").strip())
    for name in ("timeout", "jitter", "catch_up_window", "starts_at", "ends_at"):
        if getattr(task, name) == "":
            setattr(task, name, None)
    if isinstance(task.alert_emails, list | tuple):
        task.alert_emails = ", ".join(task.alert_emails)
    task.args = [] if task.args in (None, "", ()) else task.args
    task.kwargs = {} if task.kwargs in (None, "") else task.kwargs


def problems(task: "Task", skip: set[str]) -> dict[str, ValidationError]:
    """An error for each field that has one. A check is left out if a field that it reads is unusable."""
    found: dict[str, ValidationError] = {}
    for fields, check in CHECKS:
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


def _schedule(task: "Task") -> None:
    schedules.parse(task.schedule)  # alone first, so that a bad zone does not hide its error


def _not_in_the_past(task: "Task") -> None:
    schedule = task.timing.parse()
    if task.enabled and schedule.kind == "at" and not schedule.next_after(utcnow()):
        stored = task.stored()
        if not stored or (stored.schedule, stored.timezone) != (task.schedule, task.timezone):
            raise ValidationError(_("That time has already passed in %s.") % schedule.zone.key)


def _action(task: "Task") -> None:
    task.action = actions.path_of(task.action)
    actions.resolve(task.action)


def _json(value: Any, kind: type, hint: str) -> Any:
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ValidationError(_("This is not JSON: %s.") % error) from None
    if size > limits.ARGUMENT_BYTES:
        raise ValidationError(
            _("This is %(size)d bytes of JSON; the limit is %(limit)d. Pass an id instead of the data.")
            % {"size": size, "limit": limits.ARGUMENT_BYTES}
        )
    if ESCAPED_NUL.search(text):
        raise ValidationError(_("Null characters are not allowed."))
    if not isinstance(decoded := json.loads(text), kind):
        raise ValidationError(hint)
    return decoded


def _args(task: "Task") -> None:
    task.args = _json(task.args, list, _('Use a JSON list, such as ["eu", 10].'))


def _kwargs(task: "Task") -> None:
    task.kwargs = _json(task.kwargs, dict, _('Use a JSON object, such as {"region": "eu"}.'))


def _arguments(task: "Task") -> None:
    actions.resolve(task.action).check_arguments(task.args, task.kwargs)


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
    known = sorted({conf.LOCAL_EXECUTOR, *conf.get().executors})
    if task.executor and task.executor not in known:
        raise ValidationError(
            _('SCHED["EXECUTORS"] has no entry %(name)r. Choose from: %(known)s.')
            % {"name": task.executor, "known": ", ".join(known)}
        )


def _alert_emails(task: "Task") -> None:
    for address in addresses(task.alert_emails):
        try:
            validate_email(address)
        except ValidationError:
            raise ValidationError(_("%r is not an email address.") % address) from None


CHECKS: list[tuple[tuple[str, ...], Callable[["Task"], None]]] = [
    (("timezone",), _timezone),
    (("schedule",), _schedule),
    (("schedule", "timezone", "starts_at", "ends_at"), _not_in_the_past),
    (("action",), _action),
    (("args",), _args),
    (("kwargs",), _kwargs),
    (("args", "kwargs", "action"), _arguments),
    (("timeout",), _timeout),
    (("on_timeout",), _on_timeout),
    (("ends_at", "starts_at"), _period),
    (("executor",), _executor),
    (("alert_emails",), _alert_emails),
]
