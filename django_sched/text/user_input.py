"""Cleans up text as people type and paste it, and quotes it in messages."""

import re
import unicodedata
from contextlib import suppress
from datetime import date, datetime, time, tzinfo
from uuid import UUID

from django.core.exceptions import ValidationError
from django.utils.dateparse import parse_datetime
from django.utils.functional import Promise
from django.utils.text import Truncator
from django.utils.translation import gettext as _

_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_INVISIBLE = "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff"
_NEEDLESS = re.compile(
    r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
    r"|(?<![^\x00-\x7f])[\u200c\u200d]+|[\u200c\u200d]+(?![^\x00-\x7f])"
)
_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2217\u204e", "*")
    | dict.fromkeys("\u2044\u2215", "/")
    | dict.fromkeys("\u2018\u2019\u201c\u201d\u201e`", '"')
    | dict.fromkeys(_INVISIBLE)
)


def as_text(value: object) -> str:
    """Text, or the one way to write an id or a time zone. Refuses the rest, whose `str` nobody means."""
    if isinstance(value, str):
        return str.__str__(value)  # for a member of an enum, its value
    if isinstance(value, int | UUID | Promise | tzinfo) and not isinstance(value, bool):
        return str(value)
    message = _("%(value)s is a %(type)s, not text.")
    raise ValidationError(message % {"value": quoted(value), "type": type(value).__name__})


def tidy(text: str) -> str:
    """Plain punctuation and single spaces, without invisible characters or surrounding quotes."""
    plain = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)
    return " ".join(plain.split()).strip("\"' ")


def trim(text: str) -> str:
    """Without the spaces and invisible characters that pasting leaves at its ends."""
    return text.strip().strip(_INVISIBLE).strip()


def visible(text: str) -> str:
    """Without invisible characters, and with plain spaces. The joiners in emoji and in Persian words stay."""
    return _NEEDLESS.sub("", text).replace("\u00a0", " ").strip()


def without_colour(text: str) -> str:
    """Without the codes that colour text on a terminal, or move its cursor."""
    return _COLOUR.sub("", text)


def as_on_a_terminal(text: str) -> str:
    """Of a line that was drawn again and again, as a progress bar is, only the last drawing."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in without_colour(text).split("\n"))


def moment(typed: str | date, zone: tzinfo, day_at: time = time.min) -> datetime:
    """A date and time, in `zone` unless it has an offset. A bare date means `day_at` on that day."""
    if isinstance(typed, datetime):
        return typed.replace(tzinfo=typed.tzinfo or zone)
    text = tidy(str(typed)).upper().replace(" UTC", "Z")
    with suppress(ValueError):
        bare_date = ":" not in text and len(text) <= len("2027-03-01")
        at = parse_datetime(f"{text} {day_at}" if bare_date else text)
        if at and not 1900 <= at.year < 9000:
            raise ValidationError(_("Check the year of %s.") % quoted(typed))
        if at:
            return at.replace(tzinfo=at.tzinfo or zone)
    raise ValidationError(
        _('%s is not a time. Write the year first: "2027-03-01" or "2027-03-01 09:00".') % quoted(typed)
    )


def sentences(error: ValidationError) -> list[str]:
    """The error's messages, each after the name of its field if it has one."""
    if not hasattr(error, "error_dict"):
        return error.messages
    return [f"{name}: {text}" for name, texts in error.message_dict.items() for text in texts]


def quoted(text: object) -> str:
    """Someone's input, short and printable enough for a message."""
    short = Truncator(str(text)[:200]).chars(80, truncate="…")
    return '"' + "".join(letter if letter.isprintable() else "?" for letter in short) + '"'
