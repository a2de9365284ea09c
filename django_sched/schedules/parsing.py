"""Reads a schedule's text, or says in one message what is wrong with it."""

import difflib
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils.dateparse import parse_datetime
from django.utils.text import get_text_list
from django.utils.translation import gettext as _

from django_sched import conf, limits
from django_sched.schedules.calendars import ClosedDays, on_open_days
from django_sched.schedules.cron import Cron, CronLine, CronPattern, read_line
from django_sched.schedules.dialects import Translation, translate
from django_sched.schedules.kinds import SOME_TIME, After, At, Every, Kind, Manual, Schedule
from django_sched.schedules.rule import RULE_START, Rule, RulePattern, read_rule
from django_sched.schedules.zones import get_zone, one_instant
from django_sched.text.durations import format_duration, parse_duration
from django_sched.text.user_input import quoted, tidy

CRON_DESCRIPTORS = {
    "yearly": "0 0 1 1 *",
    "annually": "0 0 1 1 *",
    "monthly": "0 0 1 * *",
    "weekly": "0 0 * * 0",
    "daily": "0 0 * * *",
    "midnight": "0 0 * * *",
    "hourly": "0 * * * *",
}
DESCRIPTORS: dict[str, Kind] = {
    **dict.fromkeys(CRON_DESCRIPTORS, "cron"),
    "every": "every",
    "at": "at",
    "after": "after",
    "manual": "manual",
}

_DESCRIPTOR = re.compile(r"@ ?([a-z]*) ?(.*)", re.ASCII | re.IGNORECASE)
_MOMENT = re.compile(r"\d{4}-\d\d?-\d\d?[ T]\d\d?:\d\d(:\d\d(\.\d+)?)? ?(Z|[+-]\d\d(:?\d\d)?)?", re.ASCII)


def parse(
    text: str,
    timezone: str = "",
    calendar: str = "",
    starts_at: datetime | None = None,
    *,
    is_stored: bool = False,
) -> Schedule:
    """The schedule in this zone, or in `settings.TIME_ZONE` if it is blank.

    `calendar` is the text of a `ClosedDays`. `starts_at` is only used as the start of a rule without DTSTART.
    A calendar may close all the days of a stored schedule that has an end, such as an @at that has passed.
    """
    if not isinstance(text, str):
        hint = " " + _("For a single time, use @at or api.run_at.") if isinstance(text, datetime) else ""
        raise ValidationError(_('A schedule is text, such as "0 2 * * *" or "@every 5m".') + hint)
    if len(text) > limits.SCHEDULE_LENGTH:
        raise ValidationError(_("A schedule can have at most %d characters.") % limits.SCHEDULE_LENGTH)
    if starts_at and (_kind_of(text) != "rule" or "DTSTART" in text.upper()):
        starts_at = None  # so that tasks with different starts share one cached schedule
    schedule = _parse(text, timezone or settings.TIME_ZONE, calendar, starts_at)
    if calendar and (schedule.is_endless or not is_stored) and not schedule.ever_fires():
        raise ValidationError(
            _("This never fires: the calendar is closed on all of its days."), code="calendar"
        )
    return _check_interval(schedule)


def _check_interval(schedule: Schedule) -> Schedule:
    if schedule.interval is not None and schedule.interval < (minimum := conf.get().min_interval):
        raise ValidationError(
            _('The interval must be at least %s, which is SCHED["MIN_INTERVAL"].') % format_duration(minimum)
        )
    return schedule


def kind_of(text: str) -> Kind | None:
    """The kind that `parse` would give this text if it is valid. None if it can have no kind."""
    if not isinstance(text, str) or len(text) > limits.SCHEDULE_LENGTH:
        return None
    return _kind_of(text)


def is_after(text: str) -> bool:
    return kind_of(text) == "after"


@lru_cache(maxsize=16_384)
def _kind_of(typed: str) -> Kind | None:
    text = tidy(typed)
    if descriptor := _DESCRIPTOR.fullmatch(text):
        return DESCRIPTORS.get(descriptor[1].lower())
    if RULE_START.match(text):
        return "rule"
    return "cron" if text else None


@lru_cache(maxsize=16_384)
def _parse(typed: str, timezone: str, calendar: str, starts_at: datetime | None) -> Schedule:
    zone, text = get_zone(timezone), tidy(typed)
    try:
        schedule = _read(text, zone, starts_at)
    except ValidationError as error:
        raise _with_suggestion(error, text, zone) from None
    if not calendar:
        return schedule
    if schedule.zone.key != zone.key:
        message = _(
            "With a calendar, DTSTART must be in the task's time zone, %(task)s, and not in %(rule)s."
        )
        raise ValidationError(message % {"task": zone.key, "rule": schedule.zone.key})
    return on_open_days(schedule, ClosedDays.parse(calendar))


def _read(text: str, zone: ZoneInfo, starts_at: datetime | None = None) -> Schedule:
    if not text:
        raise ValidationError(_('Enter a schedule, such as "0 2 * * *" or "@every 5m".'))
    if descriptor := _DESCRIPTOR.fullmatch(text):
        return _descriptor(descriptor[1].lower(), descriptor[2], zone)
    if RULE_START.match(text):
        return _rule(text, zone, starts_at)
    line = read_line(text)
    return _cron(line.text, line, zone)


def _with_suggestion(error: ValidationError, text: str, zone: ZoneInfo) -> ValidationError:
    """Adds what was probably meant to a refusal, if that is itself a valid schedule."""
    cause, spellings = translate(text) or _correction(text)
    sentences, valid = [cause or error.messages[0]], {}
    for spelling in spellings:
        try:
            valid[spelling] = _check_interval(_read(spelling, zone))
        except ValidationError as problem:
            sentences += problem.messages if cause else []
    if valid:
        choices = [f'"{each}"' + (f" ({valid[each].describe()})" if len(valid) > 1 else "") for each in valid]
        sentences.append(_("Did you mean %s?") % get_text_list([*choices], _("or")))
    return ValidationError(" ".join(sentences))


def _correction(text: str) -> Translation:
    """Corrects a missing or misspelt descriptor."""
    name, _space, rest = text.removeprefix("@").partition(" ")
    if _MOMENT.fullmatch(text.upper()):
        return Translation(_("A date and time needs @at before it."), [f"@at {text}"])
    if re.fullmatch(r"[\d.]+ ?[a-z]+( ?[\d.]+ ?[a-z]+)*", text):
        return Translation("", [f"@every {text}"])
    if name.lower() in DESCRIPTORS and not text.startswith("@"):
        return Translation(_("The @ is missing."), [f"@{text}"])
    # Of about the same length, so that "biweekly" is not taken for a misspelt "weekly".
    similar = [each for each in DESCRIPTORS if abs(len(each) - len(name)) <= 1]
    near = difflib.get_close_matches(name.lower(), similar, n=1, cutoff=0.8)
    return Translation("", [f"@{each} {rest}".strip() for each in near])


def _descriptor(name: str, rest: str, zone: ZoneInfo) -> Schedule:
    if name == "every":
        return _every(rest, zone)
    if name == "at":
        return _at(rest, zone)
    if name not in DESCRIPTORS:
        message = _("%(name)s is not a schedule. Use five cron fields, a rule, or one of %(known)s.")
        known = ", ".join(f"@{each}" for each in DESCRIPTORS)
        raise ValidationError(message % {"name": quoted(f"@{name or rest}"), "known": known})
    if rest:
        raise ValidationError(
            _("Nothing may follow @%(name)s: remove %(rest)s.") % {"name": name, "rest": quoted(rest)}
        )
    if name in CRON_DESCRIPTORS:
        return _cron(f"@{name}", read_line(CRON_DESCRIPTORS[name]), zone)
    return After("@after", zone) if name == "after" else Manual("@manual", zone)


def _rule(text: str, zone: ZoneInfo, starts_at: datetime | None) -> Rule:
    if starts_at and starts_at.microsecond:  # round up, or the first occurrence would be before the start
        starts_at = starts_at.replace(microsecond=0) + timedelta(seconds=1)
    parts = read_rule(text, zone, starts_at)
    schedule = Rule(parts.text, parts.zone, _rule_pattern(parts))
    if not schedule.ever_fires():
        raise ValidationError(_("This never fires: no day from its start on matches all parts of the rule."))
    return schedule


def _every(duration: str, zone: ZoneInfo) -> Every:
    if not duration:
        raise ValidationError(_('@every needs an interval, such as "@every 1h30m".'))
    step = parse_duration(duration)
    return Every(f"@every {format_duration(step)}", zone, step)


def _at(typed: str, zone: ZoneInfo) -> At:
    text = re.sub(r" ?UTC$", "Z", typed.upper())
    if not _MOMENT.fullmatch(text):
        raise ValidationError(_('@at needs a date and a 24-hour time, such as "@at 2027-03-01 09:00".'))
    with suppress(ValueError, OverflowError):
        if moment := parse_datetime(text):
            instant = moment.astimezone(UTC) if moment.tzinfo else one_instant(moment, zone)
            instant.astimezone(zone)  # overflows near the years 1 and 9999, as describe() would
            precision = "auto" if moment.second or moment.microsecond else "minutes"
            return At(f"@at {moment.isoformat(' ', precision)}", zone, instant)
    raise ValidationError(
        _("There is no such time as %s. The order is year, month, day, hour, minute.") % quoted(typed)
    )


def _cron(text: str, line: CronLine, zone: ZoneInfo) -> Cron:
    schedule = Cron(text, zone, _cron_pattern(line))
    if schedule.ever_fires():
        return schedule
    if next(schedule.pattern.times_after(SOME_TIME), None):
        raise ValidationError(_("This never fires: the clocks in %s always skip that time.") % zone.key)
    raise ValidationError(
        _('This never fires: none of its months has such a day. For the last day of a month, write "L".')
    )


# Patterns compare by identity. Sharing them makes two spellings of one schedule equal.
_cron_pattern = lru_cache(maxsize=4_096)(CronPattern)
_rule_pattern = lru_cache(maxsize=4_096)(RulePattern)
