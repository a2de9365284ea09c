"""Tells remote executors that runs wait. Each has a thread, so that a dead broker delays nothing else."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable

from django.core.exceptions import ImproperlyConfigured

from django_sched import conf
from django_sched.db.sent import SentRuns
from django_sched.db.sql import Sql
from django_sched.models.database import utcnow
from django_sched.remote import backends
from django_sched.remote.outbox import Outbox
from django_sched.rules.timing import READ_AHEAD
from django_sched.services.base import Service, stop

logger = logging.getLogger("django_sched")

REFUSED_AT_ONCE = 500


class Publishers:
    """The publishers of all executors. `wake_loop` is called when `take_refused` has something to give."""

    def __init__(self, wake_loop: Callable[[], None]) -> None:
        names = conf.get().remote_executors.keys() - {conf.LOCAL_EXECUTOR}
        self._publishers = {name: Publisher(name, wake_loop) for name in names}

    def start(self) -> None:
        for publisher in self._publishers.values():
            publisher.start()

    def send(self, messages: Iterable[tuple[str, int]], *, leading: bool) -> None:
        """Call after each commit, with (executor, run id) pairs. It never waits."""
        for name, run_id in messages:
            self._publishers[name].inbox.append(run_id)
        for publisher in self._publishers.values():
            if publisher.inbox or publisher.leading != leading:
                publisher.leading = leading
                publisher.wake()

    def take_refused(self) -> dict[int, str]:
        """The runs whose executor is unusable, each with the cause. Those that stay pending come again."""
        refused = {}
        for publisher in self._publishers.values():
            while publisher.refused:
                refused.update(publisher.refused.pop())
        return refused

    def stop(self) -> None:
        stop(*self._publishers.values())


class Publisher(Service):
    stop_timeout = 0.25  # the next leader sends what is left

    def __init__(self, executor: str, wake_loop: Callable[[], None]) -> None:
        super().__init__(f"publisher {executor}")
        self.failure = f"Executor {executor!r} cannot take runs. They wait, and it will be tried again."
        self.inbox = deque[int]()
        self.refused = deque[dict[int, str]](maxlen=1)
        self.leading = False
        self._executor, self._entry = executor, conf.get().executors[executor]
        self._wake_loop = wake_loop
        self._lease = conf.get().lease.total_seconds()
        self._outbox = Outbox(self._lease)
        self._backend: backends.Backend | None = None
        self._is_down = False

    def should_log(self, error: Exception) -> bool:
        """Once for each outage. A broker's errors may differ from one try to the next."""
        if self._is_down or not (self._outbox.due or super().should_log(error)):
            return False
        self._is_down = True
        return True

    def step(self) -> float | None:
        leading = self.leading and not self.stopping.is_set()
        if not leading:
            self._outbox = Outbox(self._lease)
        self._outbox.add(len([self.inbox.popleft() for _ in range(len(self.inbox))]), time.monotonic())
        if leading and time.monotonic() >= self._outbox.next_review:
            with self.watchdog.watching():
                waiting, running = SentRuns(Sql()).count(self._executor, utcnow() + READ_AHEAD)
            self._outbox.review(time.monotonic(), waiting, running)
        if self._outbox.due:
            self._deliver()
        return self._outbox.next_review - time.monotonic() if leading else None

    def _deliver(self) -> None:
        try:
            self._backend = self._backend or backends.load(self._executor, self._entry)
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
        self.refused.append({run.id: cause for run in runs})
        self._wake_loop()
