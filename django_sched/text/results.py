"""The marker that is stored in the place of a result that could not be. It is never read as data."""

import json
from dataclasses import dataclass
from typing import Any

from django.utils.translation import gettext as _

PREFIX = "[result not stored: "
"""Never translated, because stored markers are recognised by it."""


@dataclass(frozen=True)
class Marker:
    """Not a `str`, so that a query for the column cannot pass it off as what the job returned."""

    text: str
    """The prefix, the cause, a closing bracket, and the beginning of the value."""

    @property
    def cause(self) -> str:
        return self.text.removeprefix(PREFIX).partition("] ")[0].removesuffix("]")


class ResultNotStored(Exception):
    """Raised on reading a result that could not be stored."""

    def __init__(self, run_id: int, marker: Marker) -> None:
        super().__init__(run_id, marker)
        self.run_id, self.marker = run_id, marker

    def __str__(self) -> str:
        text = _("The result of run %(id)s was not stored: %(cause)s.")
        return text % {"id": self.run_id, "cause": self.marker.cause}


def marker_text(cause: str) -> str:
    return f"{PREFIX}{cause}]"


def recognised(stored: Any) -> Any:
    """The stored value or, if it is the text of a marker, that `Marker`."""
    return Marker(stored) if isinstance(stored, str) and stored.startswith(PREFIX) else stored


def result_text(stored: Any, indent: int | None = None) -> str:
    """A stored result, or its marker, for a person to read."""
    if isinstance(stored, Marker):
        return stored.text
    return "" if stored is None else json.dumps(stored, indent=indent, ensure_ascii=False)
