"""Looks for a copied database from time to time, and logs when a hold begins and ends."""

import logging
import math
import time

from django_sched.models import Hold
from django_sched.services import copies

logger = logging.getLogger("django_sched")

CHECK_EVERY = 60.0
"""Seconds. It must be well below `copies.FORGET_AFTER`."""


class HoldWatcher:
    def __init__(self) -> None:
        self.next_check = -math.inf
        """When to look for a copy again, on the monotonic clock."""
        self._logged: list[str] = []

    def look(self) -> None:
        holds = _descriptions()
        # Also after a release, which may have adopted a copy.
        if time.monotonic() >= self.next_check or (self._logged and not holds):
            copies.hold_if_copy()
            copies.record()
            self.next_check, holds = time.monotonic() + CHECK_EVERY, _descriptions()
        if holds and holds != self._logged:
            logger.warning("%s", " ".join(holds))
        elif self._logged and not holds:
            logger.info("The hold has been released.")
        self._logged = holds


def _descriptions() -> list[str]:
    return [hold.describe() for hold in Hold.objects.order_by("pk")]
