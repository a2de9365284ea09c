"""Reads and writes durations such as "1h30m"."""

import re
from datetime import timedelta
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import limits
from django_sched.text.user_input import quoted, tidy

_MICROSECONDS = {"d": 86_400_000_000, "h": 3_600_000_000, "m": 60_000_000, "s": 1_000_000, "ms": 1_000}
_UNITS = {
    spelling: size
    for spellings, size in {
        "w wk wks week weeks": 7 * _MICROSECONDS["d"],
        "d day days": _MICROSECONDS["d"],
        "h hr hrs hour hours": _MICROSECONDS["h"],
        "m min mins minute minutes": _MICROSECONDS["m"],
        "s sec secs second seconds": _MICROSECONDS["s"],
        "ms msec msecs millisecond milliseconds": _MICROSECONDS["ms"],
    }.items()
    for spelling in spellings.split()
}
_TERM = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?([a-z]*)(?:(?<=[a-z]),)? ?(?:and )?", re.ASCII | re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d+) (?:days?,? )?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)", re.ASCII | re.IGNORECASE)


def parse_duration(value: str | timedelta) -> timedelta:
    """A duration from zero to `limits.DURATION`, or a ValidationError."""
    if isinstance(value, timedelta):
        microseconds = value // timedelta.resolution
    elif isinstance(value, str):
        microseconds = _read(value)
    elif type(value) in (int, float):
        raise _no_unit(str(value))
    else:
        raise ValidationError(_('A duration is a timedelta or text, such as "90s" or "1h30m".'))
    if microseconds < 0:
        raise ValidationError(_("A duration cannot be negative."))
    if microseconds > limits.DURATION // timedelta.resolution:
        raise ValidationError(_("A duration can be at most %s.") % format_duration(limits.DURATION))
    return timedelta(microseconds=microseconds)


def _read(typed: str) -> int:
    if len(typed) > limits.SCHEDULE_LENGTH:
        raise ValidationError(_("A duration can have at most %d characters.") % limits.SCHEDULE_LENGTH)
    text = tidy(typed)
    if text == "0":
        return 0
    if text.startswith("-"):
        raise ValidationError(_("A duration cannot be negative."))
    if clock := _CLOCK.fullmatch(text):
        terms = list(zip(clock.groups("0"), "dhms", strict=True))
    elif text and not _TERM.sub("", text):
        terms = _TERM.findall(text)
    else:
        raise _unreadable(text)
    total = Decimal(0)
    for position, (number, unit) in enumerate(terms):
        if not unit:
            raise _no_unit(number)
        if unit == "M" and position == 0:  # after hours or days, it can only be minutes
            raise ValidationError(
                _('"%(number)sM" could be minutes or months. For minutes, write "%(number)sm".')
                % {"number": number}
            )
        if unit.lower() not in _UNITS:
            raise _unknown_unit(unit)
        total += Decimal(number) * _UNITS[unit.lower()]
    return round(total)


def _no_unit(number: str) -> ValidationError:
    return ValidationError(
        _('%(number)s has no unit. Write "%(number)ss" for seconds or "%(number)sm" for minutes.')
        % {"number": number}
    )


def _unknown_unit(unit: str) -> ValidationError:
    if unit.lower().startswith(("mo", "y")):
        return ValidationError(_('Months and years have no fixed length. Use days, such as "30d".'))
    return ValidationError(_("%s is not a unit. Use ms, s, m, h or d.") % quoted(unit))


def _unreadable(text: str) -> ValidationError:
    if pair := re.fullmatch(r"(\d+):(\d\d)", text):
        return ValidationError(
            _('"%(a)s:%(b)s" is ambiguous. Write "%(a)sh%(b)sm" or "%(a)sm%(b)ss".')
            % {"a": pair[1], "b": pair[2]}
        )
    if re.search(r"\d,\d", text):
        return ValidationError(_('Write numbers without a comma, such as "1.5h" or "1500s".'))
    return ValidationError(
        _('%s is not a duration. Write a number and a unit, such as "90s" or "1h30m".') % quoted(text)
    )


def format_duration(duration: timedelta) -> str:
    """The exact text that `parse_duration` reads back, such as "1h30m"."""
    rest, text = abs(duration) // timedelta.resolution, ""
    for unit, size in _MICROSECONDS.items():
        count, rest = (Decimal(rest) / size, 0) if unit == "ms" else divmod(rest, size)
        if count:
            text += f"{count}{unit}"
    return ("-" if duration < timedelta(0) else "") + (text or "0s")


def describe_duration(duration: timedelta) -> str:
    """The length of a duration for a sentence, rounded to its two largest units: "2 h 5 min"."""
    seconds = abs(duration).total_seconds()
    if 0 < seconds < 0.9995:
        return _("%d ms") % round(seconds * 1000)
    if seconds < 10:
        return _("%s s") % f"{round(seconds, 1):g}"
    precision = 1 if seconds < 3600 else 60 if seconds < 86_400 else 3600
    days, rest = divmod(round(seconds / precision) * precision, 86_400)
    parts = [
        (days, ngettext("%d day", "%d days", days)),
        (rest // 3600, _("%d h")),
        (rest // 60 % 60, _("%d min")),
        (rest % 60, _("%d s")),
    ]
    return " ".join(words % count for count, words in parts if count)
