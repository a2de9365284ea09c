"""Keeps one task's locked, refused or unreadable rows from holding up the upkeep of the others."""

from collections.abc import Callable

from django_sched.models import Lease
from django_sched.models.database import in_halves, writing


def isolating(work: Callable[[list[int]], object], ids: list[int]) -> dict[int, Exception]:
    """Call `work` with all the ids, and if it raises, with each half. Returns the ids that fail alone."""

    def attempt(some: list[int]) -> Exception | None:
        try:
            work(some)
        except Exception as error:
            with writing():
                Lease.objects.exists()  # raises if the database as a whole is at fault
            return error
        return None

    return {some[0]: error for some, error in in_halves(ids, attempt) if error is not None}
