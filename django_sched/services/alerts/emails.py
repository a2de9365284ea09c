"""Writes alerts as one plain-text mail for each set of recipients."""

from collections import Counter
from collections.abc import Iterable

from django.conf import settings
from django.core.mail import EmailMessage
from django.utils.translation import gettext as _

from django_sched.models import Alert
from django_sched.models.validation import addresses

IN_FULL = 20
LISTED = 1_000


def recipients(alert_emails: str) -> tuple[str, ...]:
    entries: Iterable[object] = settings.ADMINS  # addresses, or before Django 6, (name, address) pairs
    admins = {str(entry[1] if isinstance(entry, tuple | list) else entry) for entry in entries}
    return tuple(sorted({*addresses(alert_emails)} or admins))


def compose(alerts: list[Alert], to: tuple[str, ...]) -> EmailMessage:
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
