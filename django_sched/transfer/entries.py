"""What every import is made of: entries going in, and an item of the report for each."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _

from django_sched.editing.scheduled import Wait
from django_sched.models import Task

Progress = Callable[[Collection[Any]], Iterable[Any]]

Waits = dict[str, Wait]
"""By the prerequisite's name."""


@dataclass
class Entry:
    task: Task
    """Checked, and not saved."""
    fields: Collection[str]
    """The fields to compare and overwrite, if the task exists."""
    waits: Waits | None = None
    """None if the source has no prerequisites to give, so that stored ones are kept."""
    notes: list[str] = field(default_factory=list)
    foreign: bool = False
    declared: dict[str, Any] | None = None


class Outcome(TextChoices):
    CREATED = "created", _("created")
    UPDATED = "updated", _("updated")
    UNCHANGED = "unchanged", _("unchanged")
    KEPT = "kept", _("kept")
    LEFT_OUT = "left_out", _("left out")


class Item(NamedTuple):
    outcome: Outcome
    name: str
    schedule: str
    notes: list[str]
