"""Tells remote executors that runs wait. Each has a thread, so that a dead broker delays nothing else."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

from django.core.exceptions import ImproperlyConfigured

from django_sched import conf
from django_sched.db.runs import SentRuns
from django_sched.db.sql import Sql
from django_sched.models.database import utcnow
from django_sched.remote import Backend, load_backend
from django_sched.rules.timing import READ_AHEAD
from django_sched.services.base import Service, stop

logger = logging.getLogger("django_sched")

REFUSED_AT_ONCE = 500
SLICE = 0.5
"""Seconds for which one message lets a worker claim further runs."""
QUEUED = 16
"""Messages to keep in the queue while many runs wait, besides one for each busy worker."""
PREFETCHED = 4
"""Messages that a busy worker may hold back from the free ones. This is Celery's default."""
SHORTEST_REVIEW, LONGEST_REVIEW = 0.1, 1.0
LEASES_UNTIL_RESENT = 3
MOST_LEASES_BETWEEN_SENDS = 96


class Outbox:
    """How many messages to send to one executor. Pure; times are on the monotonic clock.

    A message tells a worker to take the executor's waiting runs from the database, so any message serves
    any run. The queue needs only enough of them for each free worker to get one. Its length cannot be read,
    and is estimated from the runs that were claimed.
    """

    def __init__(self, lease: float) -> None:
        self.next_review = -math.inf
        self._lease = lease
        self._waiting = self._added = self._running = 0
        self._queued = 0
        self._spare = 0
        """Messages beyond one for each run, in case a busy worker has prefetched those."""
        self._owes_one = False
        self._reviewed_at = self._claimed_at = self._sent_at = -math.inf
        self._resend_after = LEASES_UNTIL_RESENT * lease

    @property
    def due(self) -> int:
        """How many messages to send now."""
        wanted = min(self._waiting + self._added, QUEUED + self._running) + self._spare
        return max(wanted - self._queued, int(self._owes_one))

    def add(self, runs: int, now: float) -> None:
        """Take note of runs that have just been marked as sent."""
        if runs:
            self._added += runs
            self.next_review = min(self.next_review, now + SHORTEST_REVIEW)

    def sent(self, now: float) -> None:
        self._queued += 1
        self._owes_one, self._sent_at = False, now

    def review(self, now: float, waiting: int, running: int) -> None:
        """Take note of how many runs the database has as waiting and as running."""
        claimed = max(self._waiting + self._added - waiting, 0)
        if claimed or not self._waiting:
            self._claimed_at, self._resend_after = now, LEASES_UNTIL_RESENT * self._lease
        if not waiting or claimed >= max(self._waiting, 1):  # the workers may have emptied the queue
            self._queued = self._spare = 0
            self._owes_one = False
        elif self._waiting:
            self._still_waiting(now, claimed, running)
        self._waiting, self._added, self._running, self._reviewed_at = waiting, 0, running, now
        pause = min(max((now - self._claimed_at) / 4, SHORTEST_REVIEW), LONGEST_REVIEW)
        self.next_review = now + (pause if waiting else self._lease / 2)

    def _still_waiting(self, now: float, claimed: int, running: int) -> None:
        slices = math.ceil((now - self._reviewed_at) / SLICE)
        self._queued = max(self._queued - min(claimed, (running + 1) * slices), 0)
        self._spare = min(max(2 * self._spare, 1), PREFETCHED * (running + 1))
        # If messages were lost, the estimate is too high. Then each claim brings the message for the next.
        self._owes_one |= bool(claimed)
        if now >= max(self._sent_at, self._claimed_at) + self._resend_after and not self._owes_one:
            self._owes_one = True
            self._resend_after = min(2 * self._resend_after, MOST_LEASES_BETWEEN_SENDS * self._lease)


class Publishers:
    """The publishers of all executors. `wake_loop` is called when `take_refused` has something to give."""

    def __init__(self, wake_loop: Callable[[], None]) -> None:
        names = conf.get().remote_executors.keys() - {conf.LOCAL_EXECUTOR}
        self._publishers = {name: Publisher(name, wake_loop) for name in names}

    def start(self) -> None:
        for publisher in self._publishers.values():
            publisher.start()

    def send(self, executors: Iterable[str], *, leading: bool) -> None:
        """Call after each commit, with the executor of each run that was sent. It never waits."""
        counts = Counter(executors)
        for name, publisher in self._publishers.items():
            publisher.offer(counts[name], leading=leading)

    def take_refused(self) -> dict[int, str]:
        """The runs whose executor is unusable, each with the cause. Those that stay pending come again."""
        return {pk: cause for each in self._publishers.values() for pk, cause in each.take_refused().items()}

    def stop(self) -> None:
        stop(*self._publishers.values())


class Publisher(Service):
    stop_timeout = 0.25  # the next leader sends what is left

    def __init__(self, executor: str, wake_loop: Callable[[], None]) -> None:
        super().__init__(f"publisher {executor}")
        self.failure = f"Executor {executor!r} cannot take runs. They wait, and it will be tried again."
        self._offered = deque[int]()
        """How many runs each commit has marked as sent."""
        self._refused = deque[dict[int, str]](maxlen=1)
        self._leading = False
        self._executor, self._entry = executor, conf.get().executors[executor]
        self._wake_loop = wake_loop
        self._lease = conf.get().lease.total_seconds()
        self._outbox = Outbox(self._lease)
        self._backend: Backend | None = None
        self._is_down = False

    def offer(self, runs: int, *, leading: bool) -> None:
        if runs or leading != self._leading:
            self._offered.append(runs)
            self._leading = leading
            self.wake()

    def take_refused(self) -> dict[int, str]:
        return self._refused.pop() if self._refused else {}

    def should_log(self, error: Exception) -> bool:
        """Once for each outage. A broker's errors may differ from one try to the next."""
        if self._is_down or not (self._outbox.due or super().should_log(error)):
            return False
        self._is_down = True
        return True

    def step(self) -> float | None:
        leading = self._leading and not self.stopping.is_set()
        if not leading:
            self._outbox = Outbox(self._lease)
        while self._offered:
            self._outbox.add(self._offered.popleft(), time.monotonic())
        if leading and time.monotonic() >= self._outbox.next_review:
            with self.watchdog.watching():
                waiting, running = SentRuns(Sql()).count(self._executor, utcnow() + READ_AHEAD)
            self._outbox.review(time.monotonic(), waiting, running)
        if self._outbox.due:
            self._deliver()
        return self._outbox.next_review - time.monotonic() if leading else None

    def _deliver(self) -> None:
        try:
            self._backend = self._backend or load_backend(self._executor, self._entry)
        except ImproperlyConfigured as error:
            self._refuse(str(error))
            return
        with self._backend.connect() as send:
            while self._outbox.due:
                with self.watchdog.watching():  # a back end may keep its queue in our database
                    send(self._executor)
                self._outbox.sent(time.monotonic())
        if self._is_down:
            self._is_down = False
            logger.info("Executor %r takes runs again.", self._executor)

    def _refuse(self, cause: str) -> None:
        with self.watchdog.watching():
            runs = SentRuns(Sql()).waiting(self._executor, utcnow() + READ_AHEAD, REFUSED_AT_ONCE)
        self._refused.append({run.id: cause for run in runs})
        self._wake_loop()
