"""Sends the alerts that are due. Each stays in the database until its channel has taken it."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from django.db import connections
from django.db.models import Exists, Max, Q, QuerySet

from django_sched import tracing
from django_sched.models import Alert, Hold
from django_sched.models.database import DatabaseTime, batched
from django_sched.models.locks import brief_waits
from django_sched.services.base import Service, isolating, warn_once
from django_sched.services.channels import Channel

logger = logging.getLogger("django_sched")

# In seconds:
SEND_TIMEOUT = 60.0
CLAIM, RENEW = 10.0, 2.0
"""A sender renews its claim while it waits for a server. If it is killed, another soon sends its alerts."""
SHORTEST_GAP, LONGEST_GAP = 1.0, 300.0
QUIET = 60.0
"""Each quiet spell of this length halves the gap."""


class Sender(Service):
    """Sends one channel's alerts at once, but ever less often while they keep coming or cannot be sent.

    Each channel has a sender, and so a thread, of its own. One that is down delays no other.
    """

    failure = "Alerts cannot be sent, and will be tried again."

    def __init__(self, channel: Channel) -> None:
        super().__init__(f"alerts to {channel.name}")
        self.channel = channel
        self._has_work = False
        self._next_message, self._gap = 0.0, SHORTEST_GAP
        self._newest_late: int | None = None

    def expect(self) -> None:
        """Call when the channel has alerts to send."""
        self._has_work = True
        self.wake()

    def step(self) -> float | None:
        if not self._has_work:
            return None
        # A missed deadline does not wait for the gap. If it cannot be sent, its next try does.
        late = due().filter(channel=self.channel.key, kind=Alert.Kind.LATE).aggregate(pk=Max("pk"))["pk"]
        is_urgent, self._newest_late = late not in (None, self._newest_late), late
        if is_urgent or self.stopping.is_set() or time.monotonic() >= self._next_message:
            self._has_work = False  # first, so that a call of `expect` meanwhile is not lost
            try:
                if not deliver(self.channel):
                    return None
            except Exception:
                self._has_work = True
                raise
            # Only a quiet spell shortens the gap: a steady trickle must not be sent one by one.
            quiet_spells = max(time.monotonic() - self._next_message, 0) // QUIET
            gap = max(self._gap * 0.5**quiet_spells, SHORTEST_GAP)
            self._next_message, self._gap = time.monotonic() + gap, min(gap * 2, LONGEST_GAP)
            self._has_work = True  # some may have failed
        return self._next_message - time.monotonic()


def unsent() -> QuerySet[Alert]:
    alerts = Alert.objects.filter(Q(mailed=False) | Q(ongoing=None))
    return alerts.filter(~Exists(Hold.objects.all()))  # a hold may begin between two messages


def due() -> QuerySet[Alert]:
    return unsent().filter(claimed_until__lt=DatabaseTime())


def deliver(channel: Channel) -> bool:
    """Send what is due. Returns whether a message was attempted."""
    attempted = [_deliver(channel, ids) for ids in channel.messages(due().filter(channel=channel.key))]
    return any(attempted)


def _deliver(channel: Channel, ids: list[int]) -> bool:
    claim = secrets.token_hex(16)
    claimed = Alert.objects.filter(claim=claim)
    _write(due(), ids, claim=claim, claimed_until=DatabaseTime() + CLAIM)
    columns = ("kind", "text", "ongoing", "mailed", "task__name", "task__alert_emails")
    if not (alerts := list(claimed.select_related("task").only(*columns))):
        return False
    if error := send(channel, alerts, lambda: _write(claimed, ids, claimed_until=DatabaseTime() + CLAIM)):
        logger.error(
            "Could not send %d alerts to %s, and will try again: %r", len(alerts), channel.name, error
        )
        _write(claimed, [alert.pk for alert in alerts], claim="", claimed_until=0)
    else:
        ongoing = [alert.pk for alert in alerts if alert.ongoing]
        _write(claimed, ongoing, mailed=True, claim="", claimed_until=0)
        _write(claimed, [alert.pk for alert in alerts if not alert.ongoing])
    return True


def _write(alerts: QuerySet[Alert], ids: list[int], **values: object) -> None:
    """Update the alerts, or without `values`, delete them. Those that are locked are left for next time."""

    def write(ids: list[int]) -> None:
        with brief_waits():
            if values:
                alerts.filter(pk__in=ids).update(**values)
            else:
                alerts.filter(pk__in=ids).delete()

    for batch in batched(ids):
        for pk, error in isolating(write, batch).items():
            warn_once("Alert %d cannot be written, and will be tried again: %s", pk, str(error))


def send(
    channel: Channel, alerts: list[Alert], renew: Callable[[], None] = lambda: None
) -> BaseException | None:
    """Send one message, and return its error. Its thread can be left behind if a server never answers."""
    sent = Future[None]()

    @tracing.untraced()  # a span would have the URL
    def call() -> None:
        try:
            channel.send(alerts)
            sent.set_result(None)
        except Exception as error:
            sent.set_exception(error)
        finally:
            connections.close_all()  # a back end may queue mail in the database

    threading.Thread(target=call, name=f"django_sched {channel.name}", daemon=True).start()
    end = time.monotonic() + SEND_TIMEOUT
    while not wait([sent], min(RENEW, SEND_TIMEOUT)).done:
        if time.monotonic() >= end:
            return TimeoutError("no answer")
        renew()
    return sent.exception()
