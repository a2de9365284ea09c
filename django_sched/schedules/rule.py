"""RFC 5545 recurrence rules: their text, the days and times that one matches, and its description.

dateutil selects the days, one year at a time. INTERVAL, BYSETPOS, COUNT and UNTIL are applied here, because
dateutil would walk from DTSTART for every answer, and on to the year 9999 for a rule that never fires.
So is BYWEEKNO, because dateutil misnumbers the week at the start of some years.
"""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import MAXYEAR, UTC, date, datetime, time
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from dateutil import rrule
from django.contrib.humanize.templatetags.humanize import ordinal
from django.core.exceptions import ValidationError
from django.utils.text import get_text_list
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import limits
from django_sched.schedules.cron import (
    clock,
    describe_dates,
    describe_months,
    describe_times,
    in_words,
    joined,
    weekday_name,
)
from django_sched.schedules.kinds import DAY, HORIZON, SECOND, Pattern, WallClock, seconds_of_day
from django_sched.schedules.zones import get_zone, one_instant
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


LONGEST_PERIOD = {"DAILY": DAY, "WEEKLY": 7 * DAY, "MONTHLY": 31 * DAY, "YEARLY": 366 * DAY}


class Rule(WallClock):
    kind = "rule"


class RulePattern(Pattern):
    def __init__(self, rule: RuleParts, counted: Callable[[date], bool] = bool) -> None:
        """`counted` says which days BYSETPOS counts. By default all are."""
        if rule.interval * LONGEST_PERIOD[rule.frequency] > HORIZON:
            raise ValidationError(_("A rule's INTERVAL can be at most 50 years."))
        self.rule, self.counted, self.first_day = rule, counted, rule.start.date()
        self.first_period = self._period(self.first_day)
        if rule.days.weeks and not _is_in_weeks(self.first_day, rule.days):
            self.first_period = self.first_day.year  # 1 January can be in the last week of the year before
        self.times = array("I", [h * 3600 + m * 60 + rule.second for h in rule.hours for m in rule.minutes])
        self.end = datetime.max
        if rule.repeats:
            self.end = self._occurrence(rule.repeats)
        elif until := rule.until:
            midnight = datetime.fromordinal(until.astimezone(rule.zone).toordinal())
            walls = (midnight + seconds * SECOND for seconds in self.times)
            in_time = (wall for wall in walls if one_instant(wall, rule.zone) <= until)
            self.end = max(in_time, default=midnight - SECOND)
        self.last_day = self.end.date()

    def describe(self) -> str:
        return describe_rule(self.rule)

    def times_on(self, day: date) -> Sequence[int]:
        if not self.first_day <= day <= self.last_day or not self._selects(day):
            return ()
        period = self._period(day)
        if (period - self.first_period) % self.rule.interval:
            return ()
        times: Sequence[int] = self.times
        if self.rule.positions:
            picks = _cached_picks(self, period).values()
            times = sorted({seconds_of_day(wall) for wall in picks if wall.date() == day})
        if day == self.first_day:
            times = times[bisect_left(times, seconds_of_day(self.rule.start)) :]
        if day == self.last_day:
            times = times[: bisect_right(times, seconds_of_day(self.end))]
        return times

    def occurrences_at(self, wall: datetime) -> list[Any]:
        if not self.rule.positions:
            return [wall]
        period = self._period(wall.date())
        return [(period, position) for position, at in _cached_picks(self, period).items() if at == wall]

    def time_of(self, occurrence: Any) -> datetime | None:
        if not self.rule.positions:
            return super().time_of(occurrence)
        period, position = occurrence
        return _cached_picks(self, period).get(position)

    def _selects(self, day: date) -> bool:
        return day in _selected_days(self.rule.days, day.year)

    def _period(self, day: date) -> int:
        """The number of the day, week, month or year that this day is in."""
        match self.rule.frequency:
            case "DAILY":
                return day.toordinal()
            case "WEEKLY":  # day 1 was a Monday
                return (day.toordinal() - 1 - self.rule.days.week_start) // 7
            case "MONTHLY":
                return day.year * 12 + day.month - 1
        return _middle_of_week(day, self.rule.days).year if self.rule.days.weeks else day.year

    def _first_day_of(self, period: int) -> date:
        match self.rule.frequency:
            case "DAILY":
                return date.fromordinal(period)
            case "WEEKLY":
                return date.fromordinal(period * 7 + 1 + self.rule.days.week_start)
            case "MONTHLY":
                return date(period // 12, period % 12 + 1, 1)
        return date(period, 1, 1)

    def _picks(self, period: int) -> Mapping[int, datetime]:
        """The local time at each of BYSETPOS's positions among all those in a period."""
        first, length = self._first_day_of(period), LONGEST_PERIOD[self.rule.frequency].days
        nearby = (first + number * DAY for number in range(-3, length + 3))  # a week can span New Year
        days = [
            day for day in nearby if self._period(day) == period and self._selects(day) and self.counted(day)
        ]
        picks = {}
        for position in self.rule.positions:
            if abs(position) <= len(days) * len(self.times):
                day, time = divmod(position - 1 if position > 0 else position, len(self.times))
                picks[position] = datetime.fromordinal(days[day].toordinal()) + self.times[time] * SECOND
        return picks

    def _occurrence(self, number: int) -> datetime:
        """The local time of the occurrence with this number, or of the last if there are fewer."""
        wall = self.rule.start - SECOND
        while number and (walls := [*islice(self.times_after(wall), number)]):
            wall, number = walls[-1], number - len(walls)
            if number and wall.year - self.first_day.year > 100:
                raise ValidationError(_("Its COUNT lasts for more than 100 years. Leave it out."))
        return wall


_cached_picks = lru_cache(maxsize=4_096)(RulePattern._picks)


@lru_cache(maxsize=1_024)
def _selected_days(days: DayFilter, year: int) -> frozenset[date]:
    # Given both plain and numbered weekdays at once, dateutil would need a day to match both.
    plain = [rrule.weekday(day) for day, nth in days.weekdays if not nth]
    numbered = [rrule.weekday(day, nth) for day, nth in days.weekdays if nth]
    return frozenset(
        moment.date()
        for weekdays in ([plain, numbered] if days.weekdays else [list(rrule.weekdays)])
        if weekdays
        for moment in rrule.rrule(
            rrule.YEARLY,
            dtstart=datetime(year, 1, 1),
            interval=MAXYEAR,  # so that it stops after this year
            bymonth=days.months or (range(1, 13) if days.counts_in_month else None),
            byyearday=days.year_days or None,
            bymonthday=days.month_days or None,
            byweekday=weekdays,
        )
        if not days.weeks or _is_in_weeks(moment.date(), days)
    )


def _middle_of_week(day: date, days: DayFilter) -> date:
    """A week belongs to the year that has four of its days, and so its middle one."""
    return day + (3 - (day.weekday() - days.week_start) % 7) * DAY


def _is_in_weeks(day: date, days: DayFilter) -> bool:
    middle = _middle_of_week(day, days)
    before, after = (middle - date(middle.year, 1, 1)).days, (date(middle.year, 12, 31) - middle).days
    return before // 7 + 1 in days.weeks or -(after // 7 + 1) in days.weeks


def describe_rule(rule: RuleParts) -> str:
    if len(rule.hours) * len(rule.minutes) <= 4:
        seconds = f":{rule.second:02}" if rule.second else ""
        times = _("At %s") % joined(clock(h, m) + seconds for h in rule.hours for m in rule.minutes)
    else:
        times = describe_times([*rule.hours], [*rule.minutes])
    once, several = {
        "DAILY": (_("every day"), _("every %d days")),
        "WEEKLY": (_("every week"), _("every %d weeks")),
        "MONTHLY": (_("every month"), _("every %d months")),
        "YEARLY": (_("every year"), _("every %d years")),
    }[rule.frequency]
    clauses = [
        " ".join([times, once if rule.interval == 1 else several % rule.interval, *_rule_days(rule.days)])
    ]
    if rule.positions:
        clauses.append(
            _("but only %s of these each time") % joined(map(_nth, _from_both_ends(rule.positions)))
        )
    clauses.append(_("from %s") % rule.start.date())
    if rule.until:
        clauses.append(_("until %s") % f"{rule.until.astimezone(rule.zone):%Y-%m-%d %H:%M}")
    if rule.repeats:
        clauses.append(ngettext("%d time", "%d times", rule.repeats) % rule.repeats)
    if "TZID=" in rule.text or "Z RRULE" in rule.text:
        clauses.append(_("in the time zone %s") % rule.zone.key)
    return ", ".join(clauses)


def _rule_days(days: DayFilter) -> list[str]:
    of_month, of_year = _("%(nth)s %(day)s of the month"), _("%(nth)s %(day)s of the year")
    weekdays = in_words([day + 1 for day, nth in days.weekdays if not nth], weekday_name) + [
        (of_month if days.counts_in_month else of_year) % {"nth": _nth(nth), "day": weekday_name(day + 1)}
        for day, nth in days.weekdays
        if nth
    ]
    conditions = [
        describe_dates([day for day in days.month_days if day > 0])
        + [of_month % {"nth": _nth(day), "day": _("day")} for day in days.month_days if day < 0],
        [of_year % {"nth": _nth(day), "day": _("day")} for day in _from_both_ends(days.year_days)],
        weekdays,
    ]
    words: list[str] = []
    for condition in filter(None, conditions):
        words.append(
            _("if that is %s") % get_text_list([*condition], _("or"))
            if words
            else _("on %s") % joined(condition)
        )
    if days.weeks:
        words.append(_("in %s week of the year") % joined(map(_nth, _from_both_ends(days.weeks))))
    if days.months:
        words.append(describe_months(days.months))
    return words


def _from_both_ends(numbers: Iterable[int]) -> list[int]:
    return sorted(numbers, key=lambda number: (number < 0, number))


def _nth(number: int) -> str:
    """2 is "the 2nd", -1 "the last" and -2 "the 2nd to last"."""
    if number == -1:
        return _("the last")
    return (_("the %s") if number > 0 else _("the %s to last")) % ordinal(abs(number))
