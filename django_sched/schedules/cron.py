"""Cron: its five fields, the days and times that they match, and their description.

A description comes from the values that are matched, and not from their spelling.
"""

import re
from array import array
from calendar import monthrange
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.utils.dates import MONTHS, WEEKDAYS
from django.utils.functional import Promise
from django.utils.text import get_text_list
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from django_sched.schedules.kinds import Pattern, WallClock
from django_sched.text.user_input import quoted

_RANGE = re.compile(r"(?:\*|(?P<start>\w+)(?:-(?P<end>\w+))?)(?:/(?P<step>\d+))?", re.ASCII)
_NTH_WEEKDAY = re.compile(r"(?P<day>\w+)(?:#(?P<nth>\d+)|l)", re.ASCII)


LAST, LAST_WEEKDAY = -1, -2

Value = int | tuple[int, int]
"""A number, or a weekday and which one of the month it is: (1, 2) for mon#2, (5, LAST) for friL."""


class CronLine(NamedTuple):
    text: str
    minutes: frozenset[int]
    hours: frozenset[int]
    days: frozenset[int]
    """May include LAST and LAST_WEEKDAY."""
    months: frozenset[int]
    weekdays: frozenset[int]
    """From 0, Sunday, to 6."""
    counted_weekdays: frozenset[tuple[int, int]]
    needs_both_days: bool
    """Whether a day must match both day fields. As in Debian's cron, it must if either starts with *."""


class Values(NamedTuple):
    """One field of a line."""

    text: str
    numbers: frozenset[int]
    counted: frozenset[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Field:
    label: str | Promise
    low: int
    high: int
    cycle: int  # how many different values there are, and so the longest step
    names: tuple[str, ...] = ()

    def read(self, text: str) -> Values:
        terms = [self._term(term) for term in text.split(",")]
        values = [value for _text, matched in terms for value in matched]
        return Values(
            ",".join(text for text, _matched in terms),
            frozenset(each % 7 if self is WEEKDAY else each for each in values if isinstance(each, int)),
            frozenset(each for each in values if isinstance(each, tuple)),
        )

    def _term(self, term: str) -> tuple[str, Sequence[Value]]:
        if not term:
            raise self._refusal(_("a comma has nothing on one side."))
        if self is DAY and term in ("l", "lw"):
            return term.upper(), [LAST if term == "l" else LAST_WEEKDAY]
        if self is WEEKDAY and (nth := _NTH_WEEKDAY.fullmatch(term)):
            if nth["nth"] and not 1 <= int(nth["nth"]) <= 5:
                raise self._refusal(_("the number after # is from 1 to 5."))
            name, day = self._value(nth["day"])
            suffix = f"#{int(nth['nth'])}" if nth["nth"] else "L"
            return name + suffix, [(day % 7, int(nth["nth"] or LAST))]
        if not (match := _RANGE.fullmatch(term)):
            raise self._refusal(
                _("%(term)s is not *, a value, a range (%(low)d-5) or a step (*/2).")
                % {"term": quoted(term), "low": self.low}
            )
        text, first, last = self._range(match["start"], match["end"])
        step = self._step(int(match["step"] or 1))
        if first > last:
            raise self._backwards(text, first, last, step)
        if not match["step"]:
            return text, range(first, last + 1)
        return f"{text}/{step}", range(first, (last if match["end"] else self.high) + 1, step)

    def _range(self, start: str | None, end: str | None) -> tuple[str, int, int]:
        if not start:
            return "*", self.low, self.high
        start, first = self._value(start)
        if not end:
            return start, first, first
        end, last = self._value(end)
        if self is WEEKDAY and first > last:  # Sunday is both ends of the week
            first, last = first % 7, last or (7 if first < 7 else 0)
        return f"{start}-{end}", first, last

    def _backwards(self, text: str, first: int, last: int, step: int) -> ValidationError:
        high = 6 if self is WEEKDAY else self.high
        if step == 1:
            terms = [f"{a}-{b}" if a < b else str(a) for a, b in ((first, high), (self.low, last))]
        else:
            terms = [*map(str, [*range(first, high + 1), *range(self.low, last + 1)][::step])]
        cause = _('the range %(range)s runs backwards. To wrap around, write "%(likely)s".')
        return self._refusal(cause % {"range": text, "likely": ",".join(terms)})

    def _value(self, word: str) -> tuple[str, int]:
        if word.isdecimal() and self.low <= int(word) <= self.high:
            return str(int(word)), int(word)
        for number, name in enumerate(self.names, self.low):
            if len(word) >= 3 and f"{name}s".startswith(word):
                return name[:3], number
        cause = _("%(word)s is not a number from %(low)d to %(high)d.")
        if self.names:
            cause = _('%(word)s is not a number from %(low)d to %(high)d or a name such as "%(name)s".')
        example = self.names[1][:3] if self.names else ""
        raise self._refusal(
            cause % {"word": quoted(word), "low": self.low, "high": self.high, "name": example}
        )

    def _step(self, step: int) -> int:
        if step == 0:
            raise self._refusal(_("a step is at least 1."))
        if step > self.cycle:
            raise self._refusal(_("a step is at most %d, because the count starts over.") % self.cycle)
        return step

    def _refusal(self, cause: str) -> ValidationError:
        return ValidationError(_("In the %(field)s field, %(cause)s") % {"field": self.label, "cause": cause})


_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"

MINUTE = Field(gettext_lazy("minute"), 0, 59, cycle=60)
HOUR = Field(gettext_lazy("hour"), 0, 23, cycle=24)
DAY = Field(gettext_lazy("day of month"), 1, 31, cycle=31)
MONTH = Field(gettext_lazy("month"), 1, 12, cycle=12, names=tuple(_MONTHS.split()))
WEEKDAY = Field(gettext_lazy("weekday"), 0, 7, cycle=7, names=tuple(_WEEKDAYS.split()))
FIELDS = (MINUTE, HOUR, DAY, MONTH, WEEKDAY)


def read_line(line: str) -> CronLine:
    words = line.lower().replace("?", "*").split()
    if len(words) > len(FIELDS):  # "0, 30" and "mon - fri"
        words = re.sub(r" ?(,) ?| ([-/#]) ", r"\1\2", " ".join(words)).split()
    if len(words) != len(FIELDS):
        raise _wrong_count(words)
    minute, hour, day, month, weekday = fields = [*map(Field.read, FIELDS, words)]
    return CronLine(
        " ".join(field.text for field in fields),
        minute.numbers,
        hour.numbers,
        day.numbers,
        month.numbers,
        weekday.numbers,
        weekday.counted,
        needs_both_days=day.text.startswith("*") or weekday.text.startswith("*"),
    )


def ranges(
    numbers: Iterable[int], name: Callable[[int], str] = str, form: str = "%(first)s-%(last)s"
) -> list[str]:
    """Names the numbers in order, and joins three or more in a row: 1, 2, 3, 5 gives "1-3" and "5"."""
    terms = []
    for _gap, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [name(number) for _index, number in pairs]
        terms += [form % {"first": run[0], "last": run[-1]}] if len(run) > 2 else run
    return terms


def _wrong_count(words: list[str]) -> ValidationError:
    message = _("A cron schedule has five fields (minute, hour, day of month, month, weekday), not %d.")
    sentences = [message % len(words)]
    if words[0].startswith(("tz=", "cron_tz=")):
        sentences.append(_("The time zone has a field of its own."))
    elif len(words) in (6, 7):
        sentences.append(_("There is no field for seconds, years or a command."))
    return ValidationError(" ".join(sentences))


class Cron(WallClock):
    kind = "cron"


class CronPattern(Pattern):
    def __init__(self, line: CronLine) -> None:
        self.line = line
        self.follows_clock_changes = any(field.startswith("*") for field in line.text.split()[:2])
        hours, minutes = sorted(line.hours), sorted(line.minutes)
        self.times = array("I", [hour * 3600 + minute * 60 for hour in hours for minute in minutes])

    def describe(self) -> str:
        return describe_cron(self.line)

    def times_on(self, day: date) -> Sequence[int]:
        if day.month not in self.line.months:
            return ()
        if self.line.needs_both_days:
            return self.times if self._matches_date(day) and self._matches_weekday(day) else ()
        return self.times if self._matches_date(day) or self._matches_weekday(day) else ()

    def _matches_date(self, day: date) -> bool:
        days = self.line.days
        if day.day in days:
            return True
        if LAST in days and _days_left(day) == 0:
            return True
        # A Friday is the last weekday if no more than the weekend is left.
        spare = 2 if day.isoweekday() == 5 else 0
        return LAST_WEEKDAY in days and day.isoweekday() <= 5 and _days_left(day) <= spare

    def _matches_weekday(self, day: date) -> bool:
        weekday, counted = day.isoweekday() % 7, self.line.counted_weekdays
        return (
            weekday in self.line.weekdays
            or (weekday, (day.day + 6) // 7) in counted
            or ((weekday, LAST) in counted and _days_left(day) < 7)
        )


def _days_left(day: date) -> int:
    return monthrange(day.year, day.month)[1] - day.day


def describe_cron(fields: CronLine) -> str:
    hours, minutes = sorted(fields.hours), sorted(fields.minutes)
    days = _days(fields)
    if len(hours) * len(minutes) <= 4 and len(hours) < 24:
        times = _("At %s") % joined(clock(hour, minute) for hour in hours for minute in minutes)
        parts = [times, days or _("every day")]
    else:
        parts = [describe_times(hours, minutes), days]
    if len(fields.months) < 12:
        parts.append(describe_months(fields.months))
    return " ".join(part for part in parts if part)


def describe_months(months: Collection[int]) -> str:
    return _("in %s") % joined(in_words(months, lambda month: str(MONTHS[month])))


def describe_times(hours: list[int], minutes: list[int]) -> str:
    which_hours = ngettext("hour %s", "hours %s", len(hours)) % joined(in_words(hours))
    if step := _even_step(minutes, 60):
        every = _("Every minute") if step == 1 else _("Every %d minutes") % step
        if len(hours) == 24:
            return every
        if hours[-1] - hours[0] == len(hours) - 1:
            first, last = clock(hours[0], 0), clock(hours[-1], minutes[-1])
            return _("%(every)s from %(first)s to %(last)s") % {"every": every, "first": first, "last": last}
        return _("%(every)s during %(hours)s") % {"every": every, "hours": which_hours}
    which_minutes = ngettext("minute %s", "minutes %s", len(minutes)) % joined(in_words(minutes))
    if step := _even_step(hours, 24):
        every = _("Every hour") if step == 1 else _("Every %d hours") % step
        if minutes == [0]:
            return every
        return _("%(every)s at %(minutes)s") % {"every": every, "minutes": which_minutes}
    return _("At %(minutes)s of %(hours)s") % {"minutes": which_minutes, "hours": which_hours}


def _days(fields: CronLine) -> str:
    """Empty if every day matches."""
    dates, weekdays = describe_dates(fields.days), _weekdays(fields)
    if dates and weekdays:
        both = _("on %(dates)s if that is %(weekdays)s")
        either = _("on %(dates)s and on %(weekdays)s")
        return (both if fields.needs_both_days else either) % {
            "dates": joined(dates),
            "weekdays": get_text_list([*weekdays], _("or") if fields.needs_both_days else _("and")),
        }
    # Where either field may match, one that matches every day leaves nothing to the other.
    return _("on %s") % joined(dates or weekdays) if fields.needs_both_days and (dates or weekdays) else ""


def describe_dates(days: Collection[int]) -> list[str]:
    numbers = [day for day in days if day > 0]
    if len(numbers) == 31:
        return []
    words = []
    if numbers:
        words.append(
            ngettext("day %s of the month", "days %s of the month", len(numbers)) % joined(in_words(numbers))
        )
    if LAST in days:
        words.append(_("the last day of the month"))
    if LAST_WEEKDAY in days:
        words.append(_("the last weekday of the month"))
    return words


def _weekdays(fields: CronLine) -> list[str]:
    plain = {day or 7 for day in fields.weekdays}
    if len(plain) == 7:
        return []
    ordinals = {
        1: _("the first %s of the month"),
        2: _("the second %s of the month"),
        3: _("the third %s of the month"),
        4: _("the fourth %s of the month"),
        5: _("the fifth %s of the month"),
        LAST: _("the last %s of the month"),
    }
    counted = sorted(fields.counted_weekdays)
    return [*in_words(plain, weekday_name), *(ordinals[nth] % weekday_name(day) for day, nth in counted)]


def weekday_name(day: int) -> str:
    return str(WEEKDAYS[(day - 1) % 7])


def _even_step(values: list[int], cycle: int) -> int | None:
    """The step, if the values divide the cycle evenly from zero: 15 for the minutes 0, 15, 30 and 45."""
    return (
        values[1] if len(values) > 1 and [*values, cycle] == [*range(0, cycle + 1, values[1] or 1)] else None
    )


def in_words(values: Collection[int], name: Callable[[int], str] = str) -> list[str]:
    return ranges(values, name, _("%(first)s to %(last)s"))


def joined(words: Iterable[str]) -> str:
    return str(get_text_list([*words], _("and")))


def clock(hour: int, minute: int) -> str:
    return f"{hour:02}:{minute:02}"
