"""django-celery-beat's periodic tasks. Celery itself reads their cron fields and names."""

import json
from collections.abc import Set
from datetime import UTC, timedelta
from functools import partial
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.translation import gettext as _

from django_sched import actions
from django_sched.models.database import utcnow
from django_sched.rules.timing import INSTANT
from django_sched.schedules.cron import DAY, HOUR, MINUTE, MONTH, WEEKDAY
from django_sched.schedules.rule import WEEKDAY_CODES
from django_sched.text.user_input import quoted
from django_sched.transfer.foreign import Draft, Row, Source, read_table, spell

APP = "django_celery_beat"
KINDS = ("interval", "crontab", "clocked")
CRON_COLUMNS = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
DELIVERY_COLUMNS = ("queue", "exchange", "routing_key", "priority", "headers")


def read(database: str | None) -> list[Source]:
    rows = read_table(APP, "periodictask", database, UTC)
    for kind in KINDS:
        by_id = {row["id"]: row for row in read_table(APP, f"{kind}schedule", database, UTC)}
        for row in rows:
            row[kind] = by_id.get(row[f"{kind}_id"])
    app = _celery_app()
    return [Source(row["name"], partial(_translate, row, app)) for row in rows]


def _celery_app() -> Any:
    try:
        from celery import current_app
    except ImportError:
        raise ValidationError(_("Install celery: it is needed to read beat's schedules.")) from None
    try:
        current_app.loader.import_default_modules()
    except Exception as error:
        raise ValidationError(_("Celery cannot load the project's tasks: %s") % error) from error
    return current_app


def _translate(row: Row, app: Any) -> Draft:
    draft = Draft(active=bool(row["enabled"]), tiebreak=str(row["id"]))
    draft.fields = {
        "name": row["name"],
        "description": row["description"],
        "args": _json(row, "args") or [],
        "kwargs": _json(row, "kwargs") or {},
        "starts_at": row["start_time"],
        # Beat disables the task at `expires`, whereas `ends_at` is inclusive.
        "ends_at": row["expires"] and row["expires"] - INSTANT,
    }
    _action(draft, row["task"], app)
    _schedule(draft, row, app)
    if row.get("expire_seconds"):
        draft.fields["catch_up_window"] = timedelta(seconds=row["expire_seconds"])
        draft.notes.append(
            _("Its expiry bounds catching up only: a run that waits for a worker does not expire.")
        )
    draft.lost = [f"{name}={row[name]}" for name in DELIVERY_COLUMNS if row.get(name) not in (None, "", "{}")]
    return draft


def _json(row: Row, column: str) -> Any:
    def plain(value: dict[str, Any]) -> dict[str, Any]:
        if value.keys() == {"__type__", "__value__"}:  # kombu's encoding of a date, a UUID and so on
            raise ValueError(_("it holds a %s") % value["__type__"])
        return value

    try:
        return json.loads(row[column] or "null", object_hook=plain)
    except (ValueError, RecursionError) as error:
        message = _("Its %(column)s are not plain JSON: %(cause)s.")
        raise ValidationError(message % {"column": column, "cause": error}) from None


def _action(draft: Draft, name: str, app: Any) -> None:
    if name.startswith("celery."):
        raise ValidationError(_("%s is Celery's own maintenance task.") % name)
    if task := app.tasks.get(name):
        draft.fields["action"] = actions.path_of(task)
        if limit := task.soft_time_limit or task.time_limit:
            draft.fields["timeout"] = timedelta(seconds=limit)
        if getattr(task, "autoretry_for", None):
            draft.notes.append(_("Celery's own retries do not apply. Set the task's retries instead."))
        return
    try:
        draft.fields["action"] = actions.resolve(name).path
    except ValidationError as error:
        text = _("Celery knows no task named %s. Does your project import its Celery app?")
        raise ValidationError([text % quoted(name), error]) from None
    draft.notes.append(_("Celery knows no task of that name, so it was read as an import path."))


def _schedule(draft: Draft, row: Row, app: Any) -> None:
    # Beat disables a one-off task after its run, and resets the count and the time of that run.
    still_to_come = row["clocked"] and row["clocked"]["clocked_time"] > utcnow()
    if row["one_off"] and (row["total_run_count"] or not (row["enabled"] or still_to_come)):
        raise ValidationError(_("It is a one-off task that has run, or was disabled."))
    if row["expires"] and row["expires"] <= utcnow():
        raise ValidationError(_("It has expired."))
    if interval := row["interval"]:
        try:
            step = timedelta(**{interval["period"]: interval["every"]})
        except (TypeError, OverflowError):
            raise ValidationError(_("Beat cannot read its interval either.")) from None
        draft.run_every(step, max(filter(None, [row["last_run_at"], row["start_time"]]), default=None))
    elif crontab := row["crontab"]:
        own_zone = getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True)
        draft.fields["timezone"] = crontab["timezone"] if own_zone else str(app.timezone)
        draft.fields["schedule"] = _cron(crontab)
    elif row["solar_id"]:
        raise ValidationError(_("There are no solar schedules."))
    elif clocked := row["clocked"]:
        at = clocked["clocked_time"]
        draft.run_once_at(max(at, row["start_time"] or at), timezone.get_default_timezone())
        return
    else:
        raise ValidationError(_("It has no schedule."))
    draft.fields["once"] = bool(row["one_off"])
    if row["one_off"]:
        draft.notes.append(
            _("Beat would send it once. Here it is tried at each occurrence until it completes.")
        )


def _cron(row: Row) -> str:
    from celery.schedules import ParseException, crontab

    try:
        parsed = crontab(**{name: row[name] for name in CRON_COLUMNS})
    except (ValueError, ParseException) as error:
        line = quoted(" ".join(row[name] for name in CRON_COLUMNS))
        hint = [_("For Celery, Sunday is 0 and never 7.")] if "7" in row["day_of_week"] else []
        message = _("Beat never runs it, because it cannot read %(line)s: %(cause)s")
        raise ValidationError([message % {"line": line, "cause": error}, *hint]) from None
    return matching_all(*(getattr(parsed, name) for name in CRON_COLUMNS))


WEEKS = [set(range(first, min(first + 7, 32))) for first in range(1, 32, 7)]


def matching_all(
    minutes: Set[int], hours: Set[int], days: Set[int], months: Set[int], weekdays: Set[int]
) -> str:
    """The schedule that fires when all five match. Weekdays are from 0, Sunday, to 6."""
    if both := _both_days(days, weekdays):
        return f"{spell(minutes, MINUTE)} {spell(hours, HOUR)} {both[0]} {spell(months, MONTH)} {both[1]}"
    numbers = {
        "BYMONTH": months if len(months) < 12 else (),
        "BYMONTHDAY": days,
        "BYHOUR": hours,
        "BYMINUTE": minutes,
    }
    parts = [f"{name}={','.join(map(str, sorted(values)))}" for name, values in numbers.items() if values]
    codes = ",".join(WEEKDAY_CODES[day - 1] for day in sorted(weekdays))
    return f"DTSTART:20200101T000000 RRULE:FREQ=DAILY;BYDAY={codes};{';'.join(parts)}"


def _both_days(days: Set[int], weekdays: Set[int]) -> tuple[str, str] | None:
    """The two day fields, written so that both must match, if cron has a way.

    Cron needs both only if one starts with a star. `*/7` is such a way to write Sunday, and `*/31` the 1st.
    """
    day, weekday = spell(days, DAY), spell(weekdays, WEEKDAY)
    if day.startswith("*") or weekday == "*":
        return day, weekday
    weeks = [number for number, week in enumerate(WEEKS, 1) if week <= days]
    if days == set().union(*(WEEKS[number - 1] for number in weeks)):
        return "*", ",".join(f"{each}#{number}" for each in sorted(weekdays) for number in weeks)
    if 0 in weekdays:
        return day, f"*/7,{spell(weekdays - {0}, WEEKDAY)}".rstrip(",")
    if 1 in days:
        return f"*/31,{spell(days - {1}, DAY)}".rstrip(","), weekday
    return None
