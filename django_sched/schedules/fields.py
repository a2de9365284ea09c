"""The five fields of a cron line, read into the values that they match."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.utils.functional import Promise
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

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


_read_field = lru_cache(maxsize=1_024)(Field.read)


def read_line(line: str) -> CronLine:
    words = line.lower().replace("?", "*").split()
    if len(words) > len(FIELDS):  # "0, 30" and "mon - fri"
        words = re.sub(r" ?(,) ?| ([-/#]) ", r"\1\2", " ".join(words)).split()
    if len(words) != len(FIELDS):
        raise _wrong_count(words)
    minute, hour, day, month, weekday = fields = [*map(_read_field, FIELDS, words)]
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
