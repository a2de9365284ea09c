"""Reads the text of an RFC 5545 recurrence rule."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.schedules.zones import get_zone
from django_sched.text.user_input import quoted

RULE_START = re.compile(r"(DTSTART|RRULE) ?[:;=]|(\w+ ?=[^;]*; ?)*FREQ ?=", re.ASCII | re.IGNORECASE)
FREQUENCIES = ("DAILY", "WEEKLY", "MONTHLY", "YEARLY")
WEEKDAY_CODES = ("MO", "TU", "WE", "TH", "FR", "SA", "SU")
# The lowest and highest number of each part. Negative numbers count from the end, and 0 is then not allowed.
RANGES = {
    "INTERVAL": (1, 10_000),
    "COUNT": (1, 100_000),
    "BYMONTH": (1, 12),
    "BYWEEKNO": (-53, 53),
    "BYYEARDAY": (-366, 366),
    "BYMONTHDAY": (-31, 31),
    "BYHOUR": (0, 23),
    "BYMINUTE": (0, 59),
    "BYSECOND": (0, 59),
    "BYSETPOS": (-366, 366),
}
PARTS = {"FREQ", "UNTIL", "WKST", "BYDAY", *RANGES}

_TZID = re.compile(r'TZID ?= ?("[^"]+"|[^:;=]+)', re.IGNORECASE)
_DTSTART = re.compile(r"DTSTART(?:;VALUE=DATE(?:-TIME)?|;TZID=\"?([^:;\"]+)\"?)*[:=]([\d:T-]*Z?);?")
_MOMENT = re.compile(r"\d{4}-?\d\d-?\d\d(T\d\d:?\d\d(:?\d\d)?Z?)?", re.ASCII)
_BYDAY = re.compile(rf"([+-]?\d+)?({'|'.join(WEEKDAY_CODES)})", re.ASCII)


class DayFilter(NamedTuple):
    """The parts that select days. An empty one allows any day."""

    months: tuple[int, ...]
    weeks: tuple[int, ...]
    year_days: tuple[int, ...]
    month_days: tuple[int, ...]
    weekdays: tuple[tuple[int, int], ...]
    """A weekday from 0, Monday, and which one of the month or year it is, or 0 for all."""
    counts_in_month: bool
    week_start: int


class RuleParts(NamedTuple):
    """A rule, with what it leaves unsaid taken from its start."""

    text: str
    zone: ZoneInfo
    start: datetime
    """Naive, in `zone`."""
    frequency: str
    interval: int
    days: DayFilter
    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    second: int
    positions: tuple[int, ...]
    repeats: int | None
    until: datetime | None
    """Aware."""


def read_rule(typed: str, zone: ZoneInfo, starts_at: datetime | None) -> RuleParts:
    if named := _TZID.search(typed):  # before its case and spaces are lost, so that a refusal can quote it
        typed = typed.replace(named[0], "TZID=" + get_zone(named[1].strip('" ')).key)
    # Line breaks arrive as spaces, as a literal \n, or not at all: a browser removes them from a text input.
    text = re.sub(r"\s|\\[RN]", "", typed.upper())
    if other := re.search(r"EXDATE|RDATE|EXRULE|DTEND|RRULE.*(RRULE)", text):
        message = _("A rule has one DTSTART, one RRULE and no %s. To leave out days, use a calendar.")
        raise ValidationError(message % (_("other") if other[1] else other[0]))
    heading = ""
    if dtstart := _DTSTART.search(text):
        start = _moment("DTSTART", dtstart[2], time.min)
        heading = f"DTSTART:{start:%Y%m%dT%H%M%S}{'Z' if start.tzinfo else ''} "
        if start.tzinfo or dtstart[1]:
            zone = get_zone("UTC" if start.tzinfo else dtstart[1])
            heading = heading if start.tzinfo else heading.replace(":", f";TZID={zone.key}:")
        text = text[: dtstart.start()] + text[dtstart.end() :]
    elif starts_at:
        start = starts_at.astimezone(zone)
    else:
        message = _(
            'A rule needs a start: put one such as "DTSTART:20270316T110000" before it, or set starts_at.'
        )
        raise ValidationError(message)
    parts = _split(text.removeprefix("RRULE:"))
    numbers = {name: _numbers(name, parts[name]) for name in RANGES if name in parts}
    _check_combination(parts)
    until = _moment("UNTIL", parts["UNTIL"], time(23, 59, 59)) if "UNTIL" in parts else None
    return RuleParts(
        text=heading + "RRULE:" + ";".join(f"{name}={value}" for name, value in parts.items()),
        zone=zone,
        start=start.replace(tzinfo=None, fold=0),
        frequency=parts["FREQ"],
        interval=numbers.get("INTERVAL", (1,))[0],
        days=_day_filter(parts, numbers, start),
        hours=numbers.get("BYHOUR", (start.hour,)),
        minutes=numbers.get("BYMINUTE", (start.minute,)),
        second=numbers.get("BYSECOND", (start.second,))[0],
        positions=numbers.get("BYSETPOS", ()),
        repeats=numbers.get("COUNT", (None,))[0],
        until=until and until.replace(tzinfo=until.tzinfo or zone).astimezone(UTC),
    )


def _moment(name: str, text: str, day_at: time) -> datetime:
    with suppress(ValueError):
        if _MOMENT.fullmatch(text):
            moment = datetime.fromisoformat(text if "T" in text else f"{text}T{day_at}")
            if moment.year in limits.YEARS:
                return moment
            if name == "UNTIL" and moment.year > limits.YEARS[-1]:  # calendar programs write 9999 for "never"
                return datetime(limits.YEARS.stop, 1, 1, tzinfo=moment.tzinfo)
    message = _('%(name)s is a date and time from 1900 to 8999, such as "20270316T110000", and not %(text)s.')
    raise ValidationError(message % {"name": name, "text": quoted(text)})


def _split(text: str) -> dict[str, str]:
    parts = {}
    for part in filter(None, text.split(";")):
        name, _equals, value = part.partition("=")
        if name not in PARTS:
            raise ValidationError(_("%s is not a part of a rule, such as FREQ=WEEKLY.") % quoted(part))
        if name in parts:
            raise ValidationError(_("The rule has %s twice.") % name)
        parts[name] = value
    if parts.get("FREQ") not in FREQUENCIES:
        message = _(
            "A rule's FREQ is DAILY, WEEKLY, MONTHLY or YEARLY. For shorter periods, use cron or @every."
        )
        raise ValidationError(message)
    return parts


def _numbers(name: str, text: str) -> tuple[int, ...]:
    low, high = RANGES[name]
    terms = [text] if name in ("INTERVAL", "COUNT", "BYSECOND") else text.split(",")
    for term in terms:
        if not re.fullmatch(r"[+-]?[0-9]+", term) or not low <= int(term) <= high or (low and not int(term)):
            message = _("In %(name)s, %(term)s is not a number from %(low)d to %(high)d.")
            if low < 0:
                message = _("In %(name)s, %(term)s is not a number from 1 to %(high)d or from -1 to %(low)d.")
            raise ValidationError(message % {"name": name, "term": quoted(term), "low": low, "high": high})
    return tuple(sorted(set(map(int, terms))))


def _check_combination(parts: dict[str, str]) -> None:
    frequency = parts["FREQ"]
    misplaced = {"BYWEEKNO", "BYYEARDAY"} if frequency != "YEARLY" else set()
    if wrong := parts.keys() & (misplaced | ({"BYMONTHDAY"} if frequency == "WEEKLY" else set())):
        message = _("%(name)s cannot be used with FREQ=%(frequency)s.")
        raise ValidationError(message % {"name": min(wrong), "frequency": frequency})
    if "COUNT" in parts and "UNTIL" in parts:
        raise ValidationError(_("A rule has COUNT or UNTIL, not both."))
    if "BYWEEKNO" in parts and "BYDAY" not in parts:
        raise ValidationError(_("Add BYDAY, to say which days of those weeks are meant."))
    if parts.get("WKST", "MO") not in WEEKDAY_CODES:
        raise ValidationError(_("WKST is one of %s.") % ", ".join(WEEKDAY_CODES))


def _day_filter(parts: dict[str, str], numbers: dict[str, tuple[int, ...]], start: datetime) -> DayFilter:
    frequency, months, month_days = parts["FREQ"], numbers.get("BYMONTH", ()), numbers.get("BYMONTHDAY", ())
    in_month = frequency == "MONTHLY" or bool(months)
    highest = 0 if frequency in ("DAILY", "WEEKLY") or "BYWEEKNO" in parts else 5 if in_month else 53
    weekdays = {_weekday(term, highest) for term in parts["BYDAY"].split(",")} if "BYDAY" in parts else set()
    if not parts.keys() & {"BYDAY", "BYMONTHDAY", "BYYEARDAY"}:
        if frequency == "WEEKLY":
            weekdays = {(start.weekday(), 0)}
        elif frequency != "DAILY":
            month_days = (start.day,)
            months = months or ((start.month,) if frequency == "YEARLY" else ())
    return DayFilter(
        months,
        numbers.get("BYWEEKNO", ()),
        numbers.get("BYYEARDAY", ()),
        month_days,
        tuple(sorted(weekdays)),
        in_month,
        WEEKDAY_CODES.index(parts.get("WKST", "MO")),
    )


def _weekday(term: str, highest: int) -> tuple[int, int]:
    if not (match := _BYDAY.fullmatch(term)):
        message = _("In BYDAY, %(term)s is not one of %(codes)s.")
        raise ValidationError(message % {"term": quoted(term), "codes": ", ".join(WEEKDAY_CODES)})
    if match[1] and not highest:
        message = _("A numbered day such as %s needs FREQ=MONTHLY or YEARLY, without BYWEEKNO.")
        raise ValidationError(message % quoted(term))
    if match[1] and not 1 <= abs(int(match[1])) <= highest:
        raise ValidationError(_("In BYDAY, the number before a day is from 1 to %d.") % highest)
    return WEEKDAY_CODES.index(match[2]), int(match[1] or 0)
