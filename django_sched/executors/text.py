"""Whatever a job prints, raises or returns, as bounded text that every database accepts."""

import json
import re
import reprlib
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.text.results import marker_text

_MARK_ROOM = 200
_JSON_DEPTH = 30  # MariaDB refuses anything much deeper
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_ESCAPED_NUL_OR_BACKSLASH = re.compile(r"\\u0000|\\\\")
_encoder = DjangoJSONEncoder(ensure_ascii=False, allow_nan=False)
_preview = reprlib.Repr()
_preview.maxstring = _preview.maxother = 500


def storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def error_text(*paragraphs: str) -> str:
    text = "\n\n".join(filter(None, paragraphs)).rstrip()
    if len(text) > limits.ERROR_CHARACTERS:
        keep = (limits.ERROR_CHARACTERS - _MARK_ROOM) // 2
        mark = _("[cut here: the error has %(count)d characters]") % {"count": len(text)}
        text = f"{text[:keep]}\n{mark}\n{text[-keep:]}"
    return storable(text)


def result_json(value: Any, limit: int) -> str | None:
    """The value as JSON or, if it cannot be stored in `limit` bytes, a JSON string that says why."""
    if value is None:
        return None
    try:
        text = _encoder.encode(value)
    except Exception as error:
        return _not_stored(_("it is not JSON (%(cause)s)") % {"cause": error}, value)
    # Only when short enough to be kept is the text worth cleaning.
    if len(text) <= limit:
        text = _storable_json(text)
    if len(text) > limit or len(text.encode()) > limit:
        return _not_stored(_("it is over %(count)d bytes") % {"count": limit}, value)
    if text.count("[") + text.count("{") > _JSON_DEPTH and _depth(json.loads(text)) > _JSON_DEPTH:
        return _not_stored(_("it is nested over %(count)d deep") % {"count": _JSON_DEPTH}, value)
    return text


def _storable_json(text: str) -> str:
    return storable(_ESCAPED_NUL_OR_BACKSLASH.sub(lambda match: match[0].replace(r"\u0000", "\0"), text))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _not_stored(why: str, value: Any) -> str:
    try:
        preview = _preview.repr(value)
    except Exception:
        preview = type(value).__name__
    return _encoder.encode(storable(f"{marker_text(why)} {preview}"[:2000]))


class Output:
    """The beginning and the end of a stream of bytes."""

    def __init__(self) -> None:
        self.size = 0
        self._kept = bytearray()

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._kept += data
        if len(self._kept) > limits.OUTPUT_BYTES:
            half = limits.OUTPUT_BYTES // 2
            del self._kept[half:-half]

    def text(self) -> str:
        if not self.size:
            return ""
        text = storable(self._kept.decode(errors="replace"))
        data = text.encode()  # replacement characters are longer than what they replace
        if max(self.size, len(data)) <= limits.OUTPUT_BYTES:
            return text
        keep = (limits.OUTPUT_BYTES - _MARK_ROOM) // 2
        mark = _("[cut here: the job printed %(count)d bytes]") % {"count": self.size}
        return f"{data[:keep].decode(errors='ignore')}\n{mark}\n{data[-keep:].decode(errors='ignore')}"
