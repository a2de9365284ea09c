"""Keeps one task's locked, refused or unreadable rows from holding up the upkeep of the others."""

from collections.abc import Callable

from django_sched.models import Lease
from django_sched.models.database import writing


def isolating(work: Callable[[list[int]], object], ids: list[int]) -> dict[int, Exception]:
    """Call `work` with all the ids, and if it raises, with each half. Returns the ids that fail alone."""
    try:
        if ids:
            work(ids)
    except Exception as error:
        with writing():
            Lease.objects.exists()  # raises if the database as a whole is at fault
        if len(ids) == 1:
            return {ids[0]: error}
        half = len(ids) // 2
        return isolating(work, ids[:half]) | isolating(work, ids[half:])
    return {}
