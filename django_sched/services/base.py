"""How the threads beside the loop start, sleep, meet errors and stop."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache

from django.db import Error as DatabaseError
from django.db import connections, reset_queries

from django_sched import tracing
from django_sched.db.session import Watchdog
from django_sched.models import Lease
from django_sched.models.database import in_halves, return_to_pool, writing

logger = logging.getLogger("django_sched")

# In seconds:
RETRY = 1.0
KEEP_CONNECTION = 2.0


class Service(threading.Thread):
    """A thread that calls `step` when it starts, when it is woken, and once more when it is stopped."""

    failure: str
    """What the log says when `step` raises. The step is then tried again."""
    stop_timeout = 5.0
    """Seconds after which `stop` leaves the thread behind."""
    min_interval = 0.0
    """Seconds between two steps, however often the service is woken."""

    def __init__(self, name: str) -> None:
        super().__init__(name=f"django_sched {name}", daemon=True)
        self.stopping = threading.Event()
        self._woken = threading.Event()
        self._error: str | None = None
        self._logged_error: str | None = None

    def step(self) -> float | None:
        """Do the work that is due. Returns the seconds until there is more, or None to sleep until woken."""
        raise NotImplementedError

    def should_log(self, error: Exception) -> bool:
        """Whether a failed step is worth a line. The loop already reports a database that is down."""
        return not isinstance(error, DatabaseError)

    def wait_until_stopped(self, since: float) -> None:
        if self.is_alive():
            self.join(since + self.stop_timeout - time.monotonic())

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    @cached_property
    def watchdog(self) -> Watchdog:
        return Watchdog()

    @tracing.untraced()
    def run(self) -> None:
        last = False
        while not last:
            self._woken.clear()
            last = self.stopping.is_set()
            delay = self._try_step()
            self.stopping.wait(self.min_interval if self._error is None else RETRY)
            self._sleep(math.inf if delay is None else delay - self.min_interval)
        if "watchdog" in vars(self):
            self.watchdog.close()
        _disconnect()

    def _try_step(self) -> float | None:
        try:
            delay = self.step()
            reset_queries()
            return_to_pool()
        except Exception as error:
            _disconnect()
            first, self._error = self._error is None, str(error).strip()
            if first and isinstance(error, DatabaseError):  # perhaps only this connection had died
                return self._try_step()
            if self._error != self._logged_error and self.should_log(error):
                self._logged_error = self._error
                unexpected = not isinstance(error, DatabaseError)
                logger.warning(
                    "%s %s: %s", self.failure, type(error).__name__, self._error, exc_info=unexpected
                )
            return 0
        self._error = self._logged_error = None
        return delay

    def _sleep(self, seconds: float) -> None:
        """Wait to be woken. A service that sleeps for long holds no connection meanwhile."""
        if self.stopping.is_set() or self._woken.wait(min(seconds, KEEP_CONNECTION)):
            return
        if seconds > KEEP_CONNECTION:
            _disconnect()
            self._woken.wait(min(seconds - KEEP_CONNECTION, threading.TIMEOUT_MAX))


def stop(*services: Service) -> None:
    """Stop the services side by side, and wait for each for at most its `stop_timeout`."""
    began = time.monotonic()
    for service in services:
        service.stopping.set()
        service.wake()
    for service in services:
        service.wait_until_stopped(began)


def _disconnect() -> None:
    with suppress(DatabaseError):
        connections.close_all()


@lru_cache(maxsize=10_000)
def warn_once(text: str, row_id: int, error: str) -> None:
    """For a row that `isolating` has found at fault. It is tried again every few seconds."""
    logger.warning(text, row_id, error.strip())


def isolating(work: Callable[[list[int]], object], ids: list[int]) -> dict[int, Exception]:
    """Call `work` with all the ids, and if it raises, with each half. Returns the ids that fail alone.

    So one task's locked, refused or unreadable rows do not hold up the upkeep of the others.
    """

    def attempt(some: list[int]) -> Exception | None:
        try:
            work(some)
        except Exception as error:
            with writing():
                Lease.objects.exists()  # raises if the database as a whole is at fault
            return error
        return None

    return {some[0]: error for some, error in in_halves(ids, attempt) if error is not None}
