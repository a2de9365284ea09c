"""The schedules of django-q and django-q2: what they call, and when."""

import ast
import calendar
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache, partial
from itertools import islice, pairwise, takewhile
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.translation import gettext as _

from django_sched import limits, schedules
from django_sched.actions import COMMAND_PREFIX
from django_sched.models.database import utcnow
from django_sched.rules.states import CatchUp
from django_sched.rules.timing import INSTANT
from django_sched.schedules.cron import HOUR, MINUTE, MONTH
from django_sched.text.user_input import quoted
from django_sched.transfer.foreign import Draft, Row, Source, read_table, spell

CALL_COMMAND = "django.core.management.call_command"
# The keywords that django-q takes for itself, unless `q_options` has them.
OPTIONS = (
    *("hook", "group", "save", "sync", "cached", "ack_failure"),
    *("iter_count", "iter_cached", "chain", "broker", "timeout"),
)
UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
MONTHS = {"M": 1, "BM": 2, "Q": 3, "Y": 12}
MINUTES_A_DAY = 24 * 60
# Comparisons start here, and cover a leap year and each way in which a month can begin.
SOME_TIME = datetime(2027, 1, 1, tzinfo=UTC)
YEARS_COMPARED = 4


def read(database: str | None) -> list[Source]:
    rows = read_table("django_q", "schedule", database, timezone.get_default_timezone())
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
    _schedule(draft, row, zone)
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


def _schedule(draft: Draft, row: Row, zone: ZoneInfo) -> None:
    """Only `next_run` holds the day and the time."""
    kind, first, repeats = row["schedule_type"], row["next_run"], row["repeats"]
    if not repeats or not first:
        raise ValidationError(_("It has no runs left."))
    if kind == "O":
        draft.run_once_at(first, zone)
        return
    # Hours and years are added to the stored time; days, weeks and months keep the local time of day.
    stored_zone = ZoneInfo("UTC") if settings.USE_TZ else zone
    zone = stored_zone if kind in ("I", "H", "Y") else zone
    wall, minutes = first.astimezone(zone), 60 if kind == "H" else row["minutes"] or 1
    if kind == "I" and not _fits_cron(minutes):
        draft.run_every(timedelta(minutes=minutes), first)
    else:
        line = _from_croniter(row.get("cron") or "") if kind == "C" else _line(kind, minutes, wall)
        if kind in MONTHS and _drifts(line, zone, stored_zone, MONTHS[kind]):
            raise ValidationError(
                _('django-q moves it to another day in a short month. The nearest schedule is "%s".') % line
            )
        _use_line(draft, line, zone, first)
    if repeats > 0:
        _end_after(draft, repeats, first)


def _fits_cron(minutes: int) -> bool:
    return 60 % minutes == 0 or (minutes % 60 == 0 and MINUTES_A_DAY % minutes == 0)


def _line(kind: str, minutes: int, wall: datetime) -> str:
    if kind in ("I", "H"):
        times = range((wall.hour * 60 + wall.minute) % minutes, MINUTES_A_DAY, minutes)
        return f"{spell({at % 60 for at in times}, MINUTE)} {spell({at // 60 for at in times}, HOUR)} * * *"
    if kind in ("D", "W"):
        return f"{wall.minute} {wall.hour} * * {'*' if kind == 'D' else wall.isoweekday() % 7}"
    if kind == "BW":  # with an early start, so that a later import writes the same rule
        start = wall - timedelta(days=(wall.date() - date(2020, 1, 1)).days // 14 * 14)
        return f"DTSTART:{start:%Y%m%dT%H%M}00 RRULE:FREQ=WEEKLY;INTERVAL=2"
    if kind in MONTHS:
        months = {month for month in range(1, 13) if (month - wall.month) % MONTHS[kind] == 0}
        return f"{wall.minute} {wall.hour} {wall.day} {spell(months, MONTH)} *"
    raise ValidationError(_("%s is not a type of schedule.") % quoted(kind))


def _use_line(draft: Draft, line: str, zone: ZoneInfo, first: datetime) -> None:
    start = first.replace(second=0, microsecond=0)
    soonest = schedules.parse(line, zone.key).next_after(utcnow())
    draft.fields |= {
        "schedule": line,
        "timezone": "" if zone.key == settings.TIME_ZONE else zone.key,
        "starts_at": start if soonest and soonest < start else None,
    }
    if first.second:
        draft.notes.append(_("It fires on the minute, %d s before django-q would.") % first.second)


@lru_cache(maxsize=4096)
def _drifts(line: str, zone: ZoneInfo, stored_zone: ZoneInfo, months: int) -> bool:
    """Whether django-q's days would differ from the line's: after February, its 31st stays on the 28th."""
    times = islice(schedules.parse(line, zone.key).times_after(SOME_TIME), YEARS_COMPARED * 12 // months + 1)
    for earlier, later in pairwise(times):
        day = earlier.astimezone(stored_zone).date()
        year, month = divmod(day.year * 12 + day.month - 1 + months, 12)
        theirs = day.replace(year, month + 1, min(day.day, calendar.monthrange(year, month + 1)[1]))
        if theirs - day != later.astimezone(zone).date() - earlier.astimezone(zone).date():
            return True
    return False


def _end_after(draft: Draft, repeats: int, first: datetime) -> None:
    if repeats > limits.BACKFILL:
        raise ValidationError(_("It stops after more than %d runs, too many to count out.") % limits.BACKFILL)
    schedule = schedules.parse(draft.fields["schedule"], draft.fields.get("timezone", ""))
    before = (
        first - schedule.interval if schedule.interval else first.replace(second=0, microsecond=0) - INSTANT
    )
    last = max(islice(schedule.times_after(before), repeats), default=first)
    if last <= utcnow():
        raise ValidationError(_("The times of its remaining runs have passed."))
    draft.fields["ends_at"] = last
    draft.notes.append(
        _("Its remaining runs (%d) became an end: those due while it is paused are lost.") % repeats
    )


@lru_cache(maxsize=4096)
def _from_croniter(line: str) -> str:
    """The line that fires when croniter's does. The two combine the day fields differently."""
    fields = schedules.parse(line, "UTC").text.split()
    if len(fields) == 1 and not fields[0].startswith(("@after", "@manual")):  # @daily and its like
        return fields[0]
    if len(fields) == len(line.split()) == 5:
        minute, hour, day, month, weekday = fields
        theirs = line.split()
        if _agree(f"{minute} {hour} * * *", " ".join([*theirs[:2], "* * *"]), days=1):
            for days in (
                f"{day} {month} {weekday}",
                f"{day.replace('*', '1-31')} {month} {weekday.replace('*', '0-6')}",
                f"* {month} {weekday}",
                f"{day} {month} *",
            ):
                if _agree(f"0 0 {days}", " ".join(["0 0", *theirs[2:]]), days=YEARS_COMPARED * 366):
                    return f"{minute} {hour} {days}"
    raise ValidationError(_("croniter reads %s in a way that cron does not.") % quoted(line))


@lru_cache(maxsize=4096)
def _agree(ours: str, theirs: str, days: int) -> bool:
    try:
        from croniter import croniter
    except ImportError:
        raise ValidationError(
            _("Install croniter: it is needed to read django-q's cron schedules.")
        ) from None

    def within(times: Iterator[datetime]) -> list[datetime]:
        return list(takewhile(lambda at: at <= SOME_TIME + timedelta(days), times))

    try:
        expected = within(croniter(theirs, SOME_TIME).all_next(datetime))
    except ValueError:
        return False
    return expected == within(schedules.parse(ours, "UTC").times_after(SOME_TIME))
