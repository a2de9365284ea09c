"""The thread that keeps alerts up to date and mails them."""

import logging
import threading
import time

from django_sched import conf
from django_sched.engine.tick import Event
from django_sched.models import Hold
from django_sched.rules.states import State
from django_sched.services import copies
from django_sched.services.alerts import mailer, streaks
from django_sched.services.base import Service

logger = logging.getLogger("django_sched")

# In seconds:
POLL, REMOTE_POLL = 60.0, 15.0
"""How often to look for what other schedulers, and remote workers, have written."""
SHORTEST_GAP, LONGEST_GAP = 1.0, 300.0
RETRY_TASK = 5.0


class AlertService(Service):
    """Mails at once, but ever less often while alerts keep coming or cannot be sent."""

    failure = "Alerts cannot be sent, and will be tried again."
    min_interval = 1.0  # so that a burst costs no query per run

    def __init__(self) -> None:
        super().__init__("alerts")
        self._lock = threading.Lock()
        self._succeeded: set[int] = set()
        self._has_work = False
        self._failing_tasks: set[int] = set()
        self._logged_tasks: set[int] = set()
        self._next_poll = self._next_mail = 0.0
        self._gap = SHORTEST_GAP

    def notice(self, events: list[Event]) -> None:
        """Take the events as a hint to look now. What is mailed depends on the rows alone."""
        succeeded = [event.task_id for event in events if event.state == State.COMPLETED]
        if conf.get().alerts and (succeeded or any(event.reason and event.is_trouble for event in events)):
            with self._lock:
                self._succeeded.update(succeeded)
                self._has_work = True
            self.wake()

    def check_all(self) -> None:
        self._next_poll = 0.0
        self.wake()

    def step(self) -> float | None:
        last = self.stopping.is_set()
        if not conf.get().alerts or (last and not self._has_work):
            return None
        copies.hold_if_copy()
        if Hold.objects.exists():
            return POLL
        self._update_streaks()
        if last or time.monotonic() >= self._next_mail:
            if not mailer.deliver():
                return self._until_next_poll()
            # Only a quiet spell shortens the gap: a steady trickle must not be mailed one by one.
            quiet_minutes = (time.monotonic() - self._next_mail) // POLL
            self._gap = max(self._gap * 0.5**quiet_minutes, SHORTEST_GAP)
            self._next_mail = time.monotonic() + self._gap
            self._gap = min(self._gap * 2, LONGEST_GAP)
        self._has_work = True
        return min(self._next_mail - time.monotonic(), self._until_next_poll())

    def _update_streaks(self) -> None:
        with self._lock:
            succeeded, self._succeeded, self._has_work = self._succeeded, set(), False
        if check_all := time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + (REMOTE_POLL if conf.get().remote_executors else POLL)
        try:
            errors = streaks.update(succeeded | self._failing_tasks, check_all=check_all)
        except Exception:
            self._next_poll, self._has_work = 0.0, True
            raise
        # Not at the first failure, which may only be a lock that another scheduler held for a moment.
        for task_id in errors.keys() & self._failing_tasks - self._logged_tasks:
            text = "The alerts of task %d cannot be stored, and will be tried again: %s"
            logger.warning(text, task_id, str(errors[task_id]).strip())
        self._logged_tasks, self._failing_tasks = errors.keys() & self._failing_tasks, set(errors)

    def _until_next_poll(self) -> float:
        seconds = self._next_poll - time.monotonic()
        return min(seconds, RETRY_TASK) if self._failing_tasks else seconds
