"""Recognises a schedule that is written for another system, or in words, and translates it.

A translation is only ever a suggestion. The parser offers it if it accepts it.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from django.utils.translation import gettext as _

from django_sched.schedules.cron import FIELDS, WEEKDAY, Field

DAYS = [name[:3] for name in WEEKDAY.names]
_DAY = "(?:" + "|".join(name[:3] + f"(?:{name[3:]}s?)?" for name in WEEKDAY.names) + "|tues|thurs?)"
_VALUES = r"[\d*,./]+"
_SYSTEMD = re.compile(
    rf"(?P<weekdays>{_DAY}(?:(?:,|\.\.|-){_DAY})*)? ?"
    rf"(?:(?:(?P<year>{_VALUES})-)?(?P<month>{_VALUES})(?P<day>[-~]{_VALUES}))? ?"
    rf"(?:(?P<hour>{_VALUES}):(?P<minute>{_VALUES})(?::(?P<second>{_VALUES}))?)?(?P<zone> utc| \w+/\S+)?"
)
_SYSTEMD_WORDS = {
    "minutely": "*:*",
    "hourly": "*:0",
    "daily": "*-*",
    "weekly": "mon",
    "monthly": "*-1",
    "quarterly": "1,4,7,10-1",
    "yearly": "1-1",
}
_TIME_OF_DAY = re.compile(
    r"(?:\bat |\b(?=\d\d?(?:[:.]\d\d| ?[ap]\.?m)|noon|midnight))"
    r"(?:(?P<word>noon|midnight)|(?P<hour>\d\d?)(?:[:.](?P<minute>\d\d))?"
    r"(?: ?(?P<half>[ap])\.?m\.?)?)(?= |,|$)"
)
_DAY_WORDS = {"day": "*", "daily": "*", "everyday": "*", "weekday": "mon-fri", "weekend": "sat,sun"}


class Translation(NamedTuple):
    cause: str
    """Replaces the parser's own message, unless it is empty."""
    spellings: Sequence[str] = ()
    """What was meant, in our notation. Two if it is ambiguous, and none if there is no equivalent."""


def translate(text: str) -> Translation | None:
    readers = (_aws, _quartz, _jenkins, _systemd, _words, _long_step, _extra_fields)
    return next(filter(None, (read(text.lower()) for read in readers)), None)


def _aws(text: str) -> Translation | None:
    call = re.fullmatch(r"(cron|rate|at) ?\( ?(.*?) ?\)", text)
    if call and call[1] != "cron":
        spelling = f"@every {call[2]}" if call[1] == "rate" else f"@at {call[2].replace('t', ' ')}"
        return Translation(_("This is an AWS expression."), [spelling])
    fields = (call[2] if call else text).split()
    if len(fields) != 6 or not (call or "?" in (fields[2], fields[4])):
        return None
    cause = _(
        "This is an AWS expression, with a year at the end and Sunday as day 1. Its zone is usually UTC."
    )
    return _with_sunday_as_one(cause, "0", fields[:5], fields[5])


def _quartz(text: str) -> Translation | None:
    fields = text.split()
    if len(fields) not in (6, 7) or not re.match(r"[\d*]", text) or "?" not in (fields[3], fields[5]):
        return None
    cause = _("This is a Quartz expression, with seconds first and Sunday as day 1.")
    if re.match(r"\d", fields[5]):
        cause += " " + _("If it is from Spring, Monday is day 1 instead.")
    return _with_sunday_as_one(cause, fields[0], fields[1:6], fields[6] if len(fields) == 7 else "*")


def _with_sunday_as_one(cause: str, second: str, fields: list[str], year: str) -> Translation:
    *others, weekday = (field.replace("?", "*") for field in fields)
    if re.search(r"(?<![#/\d])(0|[89]|\d\d)", weekday):
        return Translation(cause + " " + _("Its weekdays are from 1 to 7."))
    weekday = re.sub(r"(?<![#/\d])[1-7]", lambda number: DAYS[int(number[0]) - 1], weekday)
    weekday = re.sub(r"(?<![-\w])([a-z]{3})/", r"\1-sat/", weekday)  # our week would go on to Sunday
    weekday = "sat" if weekday == "l" else re.sub(r"l\b", "L", weekday)
    return _five_fields(cause, second, [*others, weekday], year)


def _five_fields(cause: str, second: str, fields: list[str], year: str) -> Translation:
    """Translates fields that must all match."""
    if year != "*":
        return Translation(cause + " " + _("Here there is no year field: set starts_at and ends_at instead."))
    if second.strip("0"):
        return Translation(cause + " " + _("Here cron fires on the minute. For seconds, use @every."))
    if not (fields[2].startswith("*") or fields[4].startswith("*")):
        return Translation(cause + " " + _("Here either day field may match. For both, use an RRULE."))
    return Translation(cause, [" ".join(fields)])


def _jenkins(text: str) -> Translation | None:
    fields = text.split()
    if len(fields) != 5 or not re.search(r"\bh\b", text) or not re.match(r"[h\d*]\S* [h\d*]", text):
        return None
    cause = _(
        "H is from Jenkins, which picks a value for it. Here you pick one, and jitter spreads the load."
    )
    return _five_fields(cause, "0", [*map(_lowest_for_hash, FIELDS, fields)], "*")


def _lowest_for_hash(field: Field, text: str) -> str:
    whole = "1-28" if field is FIELDS[2] else "*"  # Jenkins keeps to days that every month has
    text = re.sub(r"\bh(?:\((\d+-\d+)\))?/", lambda match: f"{match[1] or whole}/", text)
    return re.sub(r"\bh\b(?:\((\d+)-\d+\))?", lambda match: match[1] or str(field.low), text)


def _systemd(text: str) -> Translation | None:
    event = re.sub(r"^oncalendar ?= ?", "", text)
    if event == text and not re.search(r"\.\.|\*[-:~]|[-:]\*|:\d+/", text):
        return None
    if not (match := _SYSTEMD.fullmatch(_SYSTEMD_WORDS.get(event, event))) or not event:
        return None
    cause = _("This is a systemd calendar event.")
    if match["zone"]:
        cause += " " + _("The time zone has a field of its own.")
    day = "L" if match["day"] in ("~1", "~01") else (match["day"] or "*").removeprefix("-")
    weekdays = re.sub(r"([a-z]{3})[a-z]*", r"\1", match["weekdays"] or "*")
    fields = [match["minute"] or "0", match["hour"] or "0", day, match["month"] or "*", weekdays]
    fields = [re.sub(r"\b0(?=\d)", "", field.replace("..", "-")) for field in fields]
    return _five_fields(cause, match["second"] or "0", fields, match["year"] or "*")


def _words(text: str) -> Translation | None:
    """Reads "every day at 9am", "weekdays at 07:30" and "mon, thu 18:00"."""
    text, cause = text.removeprefix("@"), _("A schedule is not written in words.")
    if unit := re.fullmatch(r"(?:every|each) (minute|hour|day)", text):
        return Translation(cause, ["@daily" if unit[1] == "day" else f"@every 1{unit[1][0]}"])
    if unit := re.fullmatch(r"(?:every|each) (week|month|year)", text):
        return Translation(cause, [f"@{unit[1]}ly"])
    if re.match(rf"(?:every|each) (?:other|second|2nd) {_DAY}\b", text):
        return Translation(cause + " " + _("For every other week, use an RRULE with FREQ=WEEKLY;INTERVAL=2."))
    time = _TIME_OF_DAY.search(text)
    rest = re.sub(r" ?(?:-|\bto\b|\bthrough\b) ?", "-", _TIME_OF_DAY.sub(" ", text, count=1))
    words = [word for word in re.findall(r"[^\s,]+", rest) if word not in ("every", "each", "on", "and")]
    days = [_day_field(word) for word in words]
    if not days or not all(days) or ("*" in days and (len(days) > 1 or not time)):
        return None
    field = ",".join(days)
    if not time:
        return Translation(cause + " " + _("Write a minute, an hour, two stars, and then %s.") % field)
    hour = {"noon": 12, "midnight": 0}.get(time["word"], int(time["hour"] or 0))
    if time["half"]:
        if not 1 <= hour <= 12:
            return Translation(cause)
        hour = hour % 12 + (12 if time["half"] == "p" else 0)
    return Translation(cause, [f"{int(time['minute'] or 0)} {hour} * * {field}"])


def _day_field(word: str) -> str:
    if re.fullmatch(rf"{_DAY}(-{_DAY})?", word):
        return "-".join(name[:3] for name in word.split("-"))
    return _DAY_WORDS.get(word.removesuffix("s"), "")


def _long_step(text: str) -> Translation | None:
    """A step that is longer than its field, such as */90 for minutes."""
    for pattern, unit in (
        (r"\*/(\d+) \* \* \* \*", "m"),
        (r"0 \*/(\d+) \* \* \*", "h"),
        (r"0 0 \*/(\d+) \* \*", "d"),
    ):
        if step := re.fullmatch(pattern, text):
            return Translation("", [f"@every {step[1]}{unit}"])
    return None


def _extra_fields(text: str) -> Translation | None:
    """Six or seven fields of no particular dialect, or a whole line of a crontab."""
    fields = text.split()
    if len(fields) < 6 or not re.match(r"[\d*]", text) or re.search(r", | ,| [-/#] ", text):
        return None
    if not re.fullmatch(rf"([\d*,/#l-]|{_DAY})+", fields[5]):
        if re.fullmatch(r"(?:utc|gmt)\S*|[a-z]+/[\w/+-]+", " ".join(fields[5:])):
            return Translation(_("The time zone has a field of its own."), [" ".join(fields[:5])])
        return Translation("", [" ".join(fields[:5])])
    if seconds := re.fullmatch(r"[*0]/(\d+)( \*){5,6}", text):
        divides_a_minute = int(seconds[1]) and 60 % int(seconds[1]) == 0
        return Translation("", [f"@every {seconds[1]}s"] if divides_a_minute else [])
    without_seconds = (
        [" ".join(fields[1:6])] if not fields[0].strip("0") and fields[6:] in ([], ["*"]) else []
    )
    # Nothing says whether the extra field is seconds at the start or a year at the end.
    return Translation("", without_seconds + ([" ".join(fields[:5])] if fields[5:] == ["*"] else []))
