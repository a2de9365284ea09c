"""All that the subcommands print goes through here, so stored text cannot act on a terminal."""

import json
import os
import re
import time
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta, tzinfo
from enum import IntEnum
from typing import Any, TypeVar

from django.core.management.base import OutputWrapper
from django.utils import timezone

from django_sched.text.user_input import without_colour

T = TypeVar("T")

CELL_LENGTH = 200
PADDED_WIDTH = 48
"""A longer cell pushes its own row aside, and no other."""
PROGRESS_SECONDS = 2

_CONTROL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Exit(IntEnum):
    FAILED = 1
    MISTAKE = 2
    GAVE_UP = 3
    DATABASE = 4
    INTERRUPTED = 130


def printable(text: str, *, lines: bool = False) -> str:
    """Control codes spelled out. With `lines`, line ends and tabs stay, and colours are dropped."""
    kept = "\n\t" if lines else ""
    if lines:
        text = without_colour(text).replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL.sub(lambda code: code[0] if code[0] in kept else ascii(code[0])[1:-1], text)


def clock(at: datetime | None, zone: tzinfo | None = None) -> str:
    return at.astimezone(zone or timezone.get_default_timezone()).isoformat(" ", "seconds") if at else ""


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(letter) else 1 + (unicodedata.east_asian_width(letter) in "WF")
        for letter in text
    )


def _cell(value: object) -> str:
    text = "-" if value in (None, "") else str(value)
    return printable(text if len(text) <= CELL_LENGTH else text[:CELL_LENGTH] + "…")


def _jsonable(value: datetime | timedelta) -> str | float:
    return value.total_seconds() if isinstance(value, timedelta) else value.isoformat()


class Console:
    """Standard output holds the answer, as text or as one JSON value. Remarks go to standard error."""

    def __init__(self, stdout: OutputWrapper, stderr: OutputWrapper, *, as_json: bool, quiet: bool) -> None:
        self.as_json = as_json
        self.has_answered = False
        self._stdout, self._stderr, self._quiet = stdout, stderr, quiet

    def answer(self, value: Any) -> None:
        if self.as_json:
            self.write(json.dumps(value, default=_jsonable) + "\n")
            self.has_answered = True

    def say(self, *lines: str) -> None:
        if lines and not self.as_json:
            self.write("".join(printable(line) + "\n" for line in lines))

    def stream(self, text: str) -> None:
        """A job's output or traceback."""
        if text and not self.as_json:
            self.write(printable(text, lines=True))

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        if self.as_json:
            return
        cells = [[heading.upper() for heading in headings], *([*map(_cell, row)] for row in rows)]
        widths = [min(max(map(_width, column)), PADDED_WIDTH) for column in zip(*cells, strict=True)]
        padded = (
            "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
            for row in cells
        )
        self.write("".join(line.rstrip() + "\n" for line in padded))

    def remark(self, text: str) -> None:
        if not self._quiet:
            self.write(printable(text) + "\n", self._stderr)

    def progress(self, label: str, items: Collection[T]) -> Iterator[T]:
        """The items, with a remark now and then if going through them takes long."""
        last = time.monotonic()
        for done, item in enumerate(items):
            if time.monotonic() - last >= PROGRESS_SECONDS:
                self.remark(f"{label}: {done}/{len(items)}")
                last = time.monotonic()
            yield item

    def write(self, text: str, stream: OutputWrapper | None = None) -> None:
        stream = stream or self._stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding), str, ending="")
            stream.flush()
        except BrokenPipeError:  # the reader has seen enough; the work and its exit code still count
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
