"""The schedules of django-q and django-q2: what they call."""

import ast
from datetime import timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.translation import gettext as _

from django_sched import schedules
from django_sched.actions import COMMAND_PREFIX
from django_sched.rules.states import CatchUp
from django_sched.text.user_input import quoted
from django_sched.transfer import django_q_times, tables
from django_sched.transfer.foreign import Draft, Source
from django_sched.transfer.tables import Row

CALL_COMMAND = "django.core.management.call_command"
# The keywords that django-q takes for itself, unless `q_options` has them.
OPTIONS = (
    *("hook", "group", "save", "sync", "cached", "ack_failure"),
    *("iter_count", "iter_cached", "chain", "broker", "timeout"),
)
UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def read(database: str | None) -> list[Source]:
    rows = tables.rows("django_q", "schedule", database, timezone.get_default_timezone())
    return [
        Source(f"{row['name'] or row['func']} (id {row['id']})", partial(_translate, row)) for row in rows
    ]


def _translate(row: Row) -> Draft:
    if row.get("intended_date_kwarg"):
        raise ValidationError(
            _("It is passed its time as %s. Read api.current_run().scheduled_for in the job instead.")
            % quoted(row["intended_date_kwarg"])
        )
    draft = Draft(tiebreak=f"id {row['id']}")
    action, args, kwargs = row["func"], _args(row["args"]), _kwargs(row["kwargs"])
    options = _take_options(kwargs, row)
    if action == CALL_COMMAND and args:
        action = f"{COMMAND_PREFIX}{args.pop(0)}"
    # The row's cluster schedules it. The cluster that runs it may be another, named in its q_options.
    cluster = _cluster(row.get("cluster"))
    worker = _cluster(options.get("cluster", options.get("broker_name")))
    timeout = options.pop("timeout", worker.get("timeout"))
    # A cron schedule's next time is counted from now, so it never runs more than the latest.
    catches_up = cluster.get("catch_up", True) and row["schedule_type"] not in ("C", "O")
    draft.fields = {
        "name": (row["name"] or "").strip() or action,
        "action": action,
        "args": _lists(args),
        "kwargs": _lists(kwargs),
        "timeout": timedelta(seconds=timeout)
        if type(timeout) in (int, float) and 0 < timeout < 1e9
        else None,
        "catch_up": (CatchUp.ALL if catches_up else CatchUp.LATEST).value,
    }
    if [args, kwargs] != [draft.fields["args"], draft.fields["kwargs"]]:
        draft.notes.append(_("Tuples in its arguments become lists."))
    draft.lost = [f"{name}={value}" for name, value in options.items() if value and name != "group"]
    zone = schedules.get_zone(cluster.get("time_zone", "") if settings.USE_TZ else "")
    django_q_times.translate(draft, row, zone)
    return draft


def _cluster(name: object) -> dict[str, Any]:
    """A cluster's settings: Q_CLUSTER, overridden by its entry in ALT_CLUSTERS."""
    main = getattr(settings, "Q_CLUSTER", {})
    return {**main, **(main.get("ALT_CLUSTERS") or {}).get(str(name), {})}


def _args(text: str | None) -> list[Any]:
    try:
        value = ast.literal_eval(text) if text else ()
    except UNREADABLE:
        raise ValidationError(_("Its args, %s, are not Python literals.") % quoted(text)) from None
    return list(value) if isinstance(value, tuple) else [value]


def _kwargs(text: str | None) -> dict[str, Any]:
    """Written as a dict, or as in a call: `region="eu", days=3`."""
    try:
        call: Any = ast.parse(f"f({text or ''}\n)", mode="eval").body
        if len(call.args) == 1 and not call.keywords:
            return {**ast.literal_eval(call.args[0])}
        if not call.args:
            return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (*UNREADABLE, AttributeError):
        pass
    raise ValidationError(_("Its kwargs, %s, are not Python literals.") % quoted(text))


def _take_options(kwargs: dict[str, Any], row: Row) -> dict[str, Any]:
    options = kwargs.pop("q_options", {})
    if not isinstance(options, dict):
        raise ValidationError(_("Its q_options are not a dict."))
    # The scheduler always sets a group, so a keyword of that name reaches the function.
    options = {"group": None, **options} | {name: row[name] for name in ("hook", "cluster") if row.get(name)}
    kwargs.pop("task_name", None)
    options.pop("task_name", None)
    return options | {name: kwargs.pop(name) for name in OPTIONS if name in kwargs and name not in options}


def _lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _lists(item) for key, item in value.items()}
    return [_lists(item) for item in value] if isinstance(value, list | tuple) else value
