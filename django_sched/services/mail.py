"""Mails the alerts that are due. They stay in the database until a mail server has taken them."""

import logging
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, wait
from functools import lru_cache

from django.conf import settings
from django.core.mail import EmailMessage
from django.db import connections
from django.db.models import Exists, Q, QuerySet
from django.utils.translation import gettext as _

from django_sched.models import Alert, Hold
from django_sched.models.database import DatabaseTime, batched
from django_sched.models.locks import brief_waits
from django_sched.models.validation import addresses
from django_sched.services.base import isolating

logger = logging.getLogger("django_sched")

IN_FULL = 20
LISTED = 1_000
# In seconds:
SEND_TIMEOUT = 60.0
CLAIM = 120.0


def deliver() -> bool:
    """Mail what is due. Returns whether a mail was attempted."""
    groups = defaultdict(list)
    for pk, emails in _due().values_list("pk", "task__alert_emails"):
        groups[_recipients(emails)].append(pk)
    attempted = [_deliver(ids, to) for to, ids in groups.items()]
    return any(attempted)


def _due() -> QuerySet[Alert]:
    unsent = Alert.objects.filter(Q(mailed=False) | Q(ongoing=None), claimed_until__lt=DatabaseTime())
    return unsent.filter(~Exists(Hold.objects.all()))  # a hold may begin between two mails


def _deliver(ids: list[int], to: tuple[str, ...]) -> bool:
    claim = secrets.token_hex(16)
    claimed = Alert.objects.filter(claim=claim)
    _write(_due(), ids, claim=claim, claimed_until=DatabaseTime() + CLAIM)
    alerts = list(claimed.select_related("task").only("kind", "text", "ongoing", "mailed", "task__name"))
    if alerts and _send(alerts, to):
        _write(
            claimed, [alert.pk for alert in alerts if alert.ongoing], mailed=True, claim="", claimed_until=0
        )
        _write(claimed, [alert.pk for alert in alerts if not alert.ongoing])
    else:
        _write(claimed, [alert.pk for alert in alerts], claim="", claimed_until=0)
    return bool(alerts)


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
            _warn_once(pk, str(error).strip())


@lru_cache(maxsize=10_000)
def _warn_once(alert_id: int, error: str) -> None:
    logger.warning("Alert %d cannot be written, and will be tried again: %s", alert_id, error)


def _send(alerts: list[Alert], to: tuple[str, ...]) -> bool:
    """Send one mail, in a thread that can be left behind: by default Django waits for a server for ever."""
    message, sent = _compose(alerts, to), Future[object]()

    def send() -> None:
        try:
            sent.set_result(message.send())
        except Exception as error:
            sent.set_exception(error)
        finally:
            connections.close_all()  # a back end may queue mail in the database

    threading.Thread(target=send, name="django_sched mail", daemon=True).start()
    error = sent.exception() if wait([sent], SEND_TIMEOUT).done else TimeoutError("no answer")
    if error:
        logger.error("Could not mail %r, and will try again: %r", message.subject, error)
    return not error


# One plain-text mail for each set of recipients.


def _recipients(alert_emails: str) -> tuple[str, ...]:
    entries: Iterable[object] = settings.ADMINS  # addresses, or before Django 6, (name, address) pairs
    admins = {str(entry[1] if isinstance(entry, tuple | list) else entry) for entry in entries}
    return tuple(sorted({*addresses(alert_emails)} or admins))


def _compose(alerts: list[Alert], to: tuple[str, ...]) -> EmailMessage:
    alerts = sorted(alerts, key=lambda alert: (not alert.ongoing, alert.pk))
    paragraphs = [_paragraph(alert) for alert in alerts[:IN_FULL]]
    lines = [_headline(alert) for alert in alerts[IN_FULL:LISTED]]
    if len(alerts) > LISTED:
        lines.append(_("And %d more. The admin lists them all.") % (len(alerts) - LISTED))
    if any(alert.ongoing for alert in alerts):
        lines.append(_("You will not be told of this again until the task has recovered."))
    subject = f"{settings.EMAIL_SUBJECT_PREFIX}{_subject(alerts)}"
    return EmailMessage(subject, "\n\n".join([*paragraphs, "\n".join(lines)]), settings.SERVER_EMAIL, to)


def _subject(alerts: list[Alert]) -> str:
    if len({alert.task_id for alert in alerts}) == 1:
        return _headline(alerts[0])
    counts = Counter(news for news, _task in dict.fromkeys((_news(alert), alert.task_id) for alert in alerts))
    return _("Scheduled tasks: %s") % ", ".join(f"{count} {news}" for news, count in counts.items())


def _headline(alert: Alert) -> str:
    name = "".join(each if each.isprintable() else " " for each in alert.task.name)  # it goes in a header
    name = name.replace("=?", "= ?")  # or mail programs would decode what follows
    return _('Task "%(name)s": %(news)s') % {"name": name, "news": _news(alert)}


def _news(alert: Alert) -> str:
    if alert.mailed:
        return _("recovered")
    if alert.kind == Alert.Kind.RUN_FAILED:
        return _("run failed")
    if alert.kind == Alert.Kind.STUCK:
        return _("stuck") if alert.ongoing else _("stuck, then recovered")
    return _("failed") if alert.ongoing else _("failed, then recovered")


def _paragraph(alert: Alert) -> str:
    return f"{_headline(alert)}\n{_('A run has completed again.') if alert.mailed else alert.text}"
