"""Where alerts go, and how they are worded there: mail, and each of `SCHED["ALERT_URLS"]`."""

import hashlib
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import chain
from typing import Any
from urllib.parse import unquote

from django.conf import settings
from django.core.mail import EmailMessage
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.models import Alert, Task
from django_sched.models.validation import addresses

IN_FULL = 20
LISTED = 1_000
ONE_BY_ONE = 5
"""For up to so many tasks at once, a URL gets a message each. For more, it gets one summary."""

# Chat services make mentions of "@channel", "<!here>" and "<at>". These lookalikes are only text.
_NO_MENTIONS = str.maketrans("@<>", "\uff20\uff1c\uff1e")
_complaints: ContextVar[list[str] | None] = ContextVar("complaints", default=None)


class NotSent(Exception):
    """Its text has no part of a URL."""


def channels() -> "list[Channel]":
    return [Mail(), *urls(conf.get().alert_urls)]


def urls(entries: Iterable[conf.AlertUrl]) -> "list[Url]":
    found = []
    alike = Counter[tuple[str, tuple[str, ...]]]()
    for number, entry in enumerate(entries):
        scheme = match[1].lower() if (match := re.match(r"(\w{1,20})://", entry.url)) else "?"
        alike[scheme, entry.tags] += 1
        # Nothing secret goes into the key, so alerts that wait also outlast the change of a token.
        key = hashlib.sha256(json.dumps([scheme, entry.tags, alike[scheme, entry.tags]]).encode())
        found.append(Url(entry, key.hexdigest()[:16], f"ALERT_URLS[{number}] ({scheme})"))
    return found


class Mail:
    """One plain-text mail for each set of recipients."""

    key, name = Alert.MAIL, "mail"

    def addressed(self, tasks: QuerySet[Task]) -> QuerySet[Task]:
        return tasks if settings.ADMINS else tasks.exclude(alert_emails="")

    def messages(self, alerts: QuerySet[Alert]) -> Iterable[list[int]]:
        groups = defaultdict(list)
        for pk, emails in alerts.values_list("pk", "task__alert_emails"):
            groups[_recipients(emails)].append(pk)
        return groups.values()

    def send(self, alerts: list[Alert]) -> None:
        alerts = sorted(alerts, key=lambda alert: (not alert.ongoing, alert.pk))
        subject = f"{settings.EMAIL_SUBJECT_PREFIX}{_subject(alerts)}"
        paragraphs = [f"{_headline(alert)}\n{_text(alert)}" for alert in alerts[:IN_FULL]]
        lines = _headlines(alerts[IN_FULL:], LISTED - IN_FULL)
        if any(alert.ongoing for alert in alerts):
            lines.append(_("You will not be told of this again until the task has recovered."))
        body, to = "\n\n".join([*paragraphs, "\n".join(lines)]), _recipients(alerts[0].task.alert_emails)
        EmailMessage(subject, body, settings.SERVER_EMAIL, to).send()


def _recipients(alert_emails: str) -> tuple[str, ...]:
    entries: Iterable[object] = settings.ADMINS  # addresses, or before Django 6, (name, address) pairs
    admins = {str(entry[1] if isinstance(entry, tuple | list) else entry) for entry in entries}
    return tuple(sorted({*addresses(alert_emails)} or admins))


class Url:
    """A service that Apprise sends to."""

    def __init__(self, entry: conf.AlertUrl, key: str, name: str) -> None:
        self._entry, self.key, self.name = entry, key, name

    def addressed(self, tasks: QuerySet[Task]) -> QuerySet[Task]:
        return tasks.filter(tag_rows__name__in=self._entry.tags).distinct() if self._entry.tags else tasks

    def messages(self, alerts: QuerySet[Alert]) -> Iterable[list[int]]:
        groups = defaultdict(list)
        for pk, task_id, kind in alerts.order_by("pk").values_list("pk", "task", "kind"):
            groups[task_id, kind in Alert.STREAKS].append(pk)
        is_few = len({task_id for task_id, _is_streak in groups}) <= ONE_BY_ONE
        return groups.values() if is_few else [[*chain(*groups.values())]]

    def send(self, alerts: list[Alert]) -> None:
        alerts = sorted(alerts, key=lambda alert: (_is_over(alert), alert.pk))
        if len({alert.task_id for alert in alerts}) == 1:
            # The title leaves out the news, because a pager finds the incident to resolve by its title.
            title = _('Task "%s"') % _name(alerts[0])
            lines = [f"{_news(alert).capitalize()}: {_text(alert)}" for alert in alerts[:IN_FULL]]
            lines += _headlines(alerts[IN_FULL:], 0)
        else:
            title, lines = _subject(alerts), _headlines(alerts, IN_FULL)
        url = self._entry.url
        # PagerDuty keeps a streak in one incident, which its recovery resolves. Any other alert pages anew.
        if (
            url.lower().startswith("pagerduty://")
            and "action=" not in url
            and all(a.is_streak for a in alerts)
        ):
            url += ("&" if "?" in url else "?") + "action=map"
        self._call_apprise(
            url,
            title=title.translate(_NO_MENTIONS),
            body="\n".join(lines).translate(_NO_MENTIONS),
            notify_type="success" if _is_over(alerts[0]) else "failure",
            body_format="text",
            overflow="truncate",  # by default Apprise sends all, and a service may refuse that for ever
        )

    def check(self) -> None:
        """Raise `NotSent` unless Apprise can read the URL. It sends nothing."""
        self._call_apprise(self._entry.url)

    def _call_apprise(self, url: str, **message: Any) -> None:
        try:
            from apprise import Apprise  # optional, and slow to load
        except ImportError:
            raise NotSent(_('It needs another package: pip install "django-runscheduler[alerts]".')) from None
        for name in ("apprise", "urllib3.connectionpool", "urllib3.connection", "urllib3.util.retry"):
            logging.getLogger(name).addFilter(_keep_out_of_log)
        token = _complaints.set(complaints := [])
        try:
            # Not `Apprise.notify`: its threads are shared, so a URL that hangs could hold up the others.
            service = Apprise.instantiate(url)
            if service is not None and (not message or service.notify(**message)):
                return
        except Exception as error:
            complaints.append(type(error).__name__)
        finally:
            _complaints.reset(token)
        if not message:
            hint = _("For a webhook, write json:// in the place of http://, or jsons:// for https://.")
            is_web = url.lower().startswith(("http://", "https://"))
            raise NotSent(_("Apprise cannot read this URL.") + (f" {hint}" if is_web else ""))
        raise NotSent(_without_secrets(" ".join(complaints), url) or _("Apprise gave no cause."))


Channel = Mail | Url
"""Its alerts have its `key` in `Alert.channel`. It gets those of the tasks that are `addressed` to it, groups
their ids into `messages`, and can `send` one of those or raise."""


def _keep_out_of_log(record: logging.LogRecord) -> bool:
    """These libraries log the addresses that they call. While they work for us, keep only their warnings."""
    if (complaints := _complaints.get()) is not None and record.levelno >= logging.WARNING:
        complaints.append(record.getMessage())
    return complaints is None


def _without_secrets(text: str, url: str) -> str:
    rest = url.partition("://")[2]
    for part in sorted(re.findall(r"[\w.-]{4,}", f"{rest} {unquote(rest)}"), key=len, reverse=True):
        text = re.sub(re.escape(part), "…", text, flags=re.IGNORECASE)
    return text


def _subject(alerts: list[Alert]) -> str:
    if len({alert.task_id for alert in alerts}) == 1:
        return _headline(alerts[0])
    counts = Counter(news for news, _task in dict.fromkeys((_news(alert), alert.task_id) for alert in alerts))
    return _("Scheduled tasks: %s") % ", ".join(f"{count} {news}" for news, count in counts.items())


def _headlines(alerts: list[Alert], most: int) -> list[str]:
    lines = [_headline(alert) for alert in alerts[:most]]
    if len(alerts) > most:
        lines.append(_("And %d more. The admin lists them all.") % (len(alerts) - most))
    return lines


def _headline(alert: Alert) -> str:
    return _('Task "%(name)s": %(news)s') % {"name": _name(alert), "news": _news(alert)}


def _name(alert: Alert) -> str:
    name = "".join(each if each.isprintable() else " " for each in alert.task.name)  # it goes in a header
    return name.replace("=?", "= ?")  # or mail programs would decode what follows


def _is_over(alert: Alert) -> bool:
    return alert.is_streak and not alert.ongoing


def _news(alert: Alert) -> str:
    if alert.mailed:
        return _("recovered")
    news = {
        Alert.Kind.FAILED.value: _("failed"),
        Alert.Kind.STUCK.value: _("stuck"),
        Alert.Kind.RUN_FAILED.value: _("run failed"),
        Alert.Kind.LATE.value: _("late"),
    }.get(alert.kind, _("test"))
    return _("%s, then recovered") % news if _is_over(alert) else news


def _text(alert: Alert) -> str:
    return _("A run has completed again.") if alert.mailed else alert.text
