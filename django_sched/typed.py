"""Text as people type and paste it."""

import unicodedata

from django.utils.text import Truncator

_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u2217\u204e", "*")
    | dict.fromkeys("\u2044\u2215", "/")
    | dict.fromkeys("\u2018\u2019\u201c\u201d\u201e`", '"')
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff")
)


def tidy(text: str) -> str:
    """Plain punctuation and single spaces, without invisible characters or surrounding quotes."""
    plain = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)
    return " ".join(plain.split()).strip("\"' ")


def quoted(text: object) -> str:
    """Someone's input, short and printable enough for a message."""
    short = Truncator(str(text)[:200]).chars(80, truncate="…")
    return '"' + "".join(letter if letter.isprintable() else "?" for letter in short) + '"'
