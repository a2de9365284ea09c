"""A calendar's lists of dates: one date or range on each line, and then its name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from itertools import groupby
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.utils.dateparse import parse_date
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.schedules.cron import ranges
from django_sched.schedules.kinds import DAY
from django_sched.text.user_input import quoted, tidy

MAX_DATES = 1_000
MAX_NAME = 200

_DATE = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{8}"
_MIDNIGHT = r"(?:[ T](?:0?0:00(?::00(?:\.0+)?)?(?:Z|[+-]\d\d:?\d\d)?|12:00(?::00)? ?AM))?"
_GAP = " ,;:|\"'"
_RANGE = re.compile(rf"({_DATE}){_MIDNIGHT}(?: ?(?:\.{{2,3}}|-|to) ?({_DATE}){_MIDNIGHT})?(?!\d)[{_GAP}]*")
_BULLET = re.compile(rf"^(?:[-*+>\u2022\u00b7\u25e6\u25aa{_GAP}]|\d{{1,3}}[.)] (?={_DATE}))+")
# Text after a date that may be more days, and not a name: "- 31st", "25 and 26", "to", or another date.
_MORE_DAYS = re.compile(
    r"^(?:[-/&+.]+|to|until|till|through|thru|and) ?\d|^\d+\b(?!\.)|^(?:\.\.+|-|to)$"
    rf"|{_DATE}|\d[-/.]\d+[-/.]\d",
    re.IGNORECASE,
)


class Line(NamedTuple):
    days: frozenset[date]
    """Empty for a heading or a comment."""
    name: str


def read_dates(typed: Any) -> frozenset[date]:
    return frozenset(day for line in read_lines(typed) for day in line.days)


def read_lines(typed: Any) -> list[Line]:
    """Reads text, a date, a list of these, or a mapping from dates to names."""
    lines, days = [], set[date]()
    for text in _texts(typed):
        for line in _read_text(text):
            lines.append(line)
            days |= line.days
            if len(days) > MAX_DATES or len(lines) > 2 * MAX_DATES:
                raise _too_many()
            if len(line.name) > MAX_NAME:
                message = _("%(name)s has more than %(most)d characters.")
                raise ValidationError(message % {"name": quoted(line.name), "most": MAX_NAME})
    return lines


def format_lines(lines: Iterable[Line]) -> str:
    """Text that `read_lines` reads back. Neighbouring lines of one name are sorted, and joined to ranges."""
    written = []
    for (name, _has_days), group in groupby(lines, lambda line: (line.name, bool(line.days))):
        days = {day.toordinal() for line in group for day in line.days}
        terms = ranges(days, lambda day: str(date.fromordinal(day)), "%(first)s..%(last)s")
        written += [f"{term} # {name}".strip() for term in terms or [""]] if name else terms
    return "\n".join(written)


def _texts(typed: Any) -> Iterable[str]:
    if getattr(typed, "years", None) == set():  # an object of `holidays` fills itself only when it is asked
        raise ValidationError(_("These holidays have no years. Give their country or market as the country."))
    if isinstance(typed, Mapping):
        return (f"{day} # {name}" for day, name in typed.items())
    return map(str, typed if isinstance(typed, Iterable) and not isinstance(typed, str) else [typed or ""])


def _read_text(text: str) -> Iterator[Line]:
    """A line without a date is refused, unless it is a comment or a heading.

    A heading has dates below it. It comes first or after an empty line, or it ends with a colon or a year.
    """
    heading, follows_date = "", False
    for typed in text.splitlines():
        entry, _hash, comment = _BULLET.sub("", tidy(typed)).partition("#")
        comment = comment.strip("# ")
        if _RANGE.match(entry):
            yield _read_entry(entry.strip(), comment)
            heading, follows_date = "", True
        elif not entry.strip("=_"):
            yield from [Line(frozenset(), comment)] if comment else []
            follows_date = False
        elif _RANGE.search(entry):
            raise ValidationError(
                _("Start the line %s with its date, or with # to ignore it.") % quoted(typed)
            )
        else:
            without_years = re.sub(r"\b(19|20)\d\d(/\d\d\b(?!/))?", "", entry)
            if re.search(r"\d", without_years) or (follows_date and not re.search(r"(:|\d{4}) ?$", entry)):
                raise _not_a_date(typed)
            heading, follows_date = typed, False
            yield Line(frozenset(), f"{entry.strip()} {comment}".strip())
    if heading:
        raise _not_a_date(heading)


def _read_entry(entry: str, comment: str) -> Line:
    """A line may list several dates if it has no name."""
    days, end, count = set[date](), 0, 0
    while match := _RANGE.match(entry, end):
        first, last = _read_date(match[1]), _read_date(match[2] or match[1])
        if last < first:
            raise ValidationError(_("The range %s runs backwards.") % quoted(match[0].strip(_GAP)))
        days.update(first + number * DAY for number in range(min((last - first).days, MAX_DATES) + 1))
        end, count = match.end(), count + 1
        if len(days) > MAX_DATES or count > MAX_DATES:
            raise _too_many()
    rest = entry[end:]
    if re.match(r"T?\d\d?:\d\d", rest):
        raise ValidationError(_("%s has a time of day. Give only the date.") % quoted(entry))
    if rest and (count > 1 or _MORE_DAYS.search(rest)):
        message = _('%s may mean more days. Write one date or range on each line, and "#" before its name.')
        raise ValidationError(message % quoted(entry))
    return Line(frozenset(days), f"{rest.strip(_GAP + '-.')} {comment}".strip())


def _read_date(text: str) -> date:
    with suppress(ValueError):
        if (day := parse_date(re.sub("[/.]", "-", text))) and day.year in limits.YEARS:
            return day
    raise _not_a_date(text)


def _too_many() -> ValidationError:
    return ValidationError(_("A list can have at most %d days.") % MAX_DATES)


def _not_a_date(text: str) -> ValidationError:
    return ValidationError(_('%s is not a date. Write the year first, as in "2027-12-24".') % quoted(text))
