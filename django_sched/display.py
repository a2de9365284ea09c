"""Times, states and links as small pieces of HTML. Whatever a user wrote is escaped here.

Not in `admin/`, because Django loads the template tags that use it even where the admin is not installed.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta, tzinfo
from typing import Any

from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_sched.durations import describe_duration
from django_sched.models import Run, Task
from django_sched.models.database import utcnow
from django_sched.states import Reason, State

GLYPHS = {
    State.COMPLETED.value: "✓",
    State.FAILED.value: "✕",
    State.RUNNING.value: "►",
    State.PENDING.value: "…",
    State.SKIPPED.value: "»",
    "paused": "‖",
    "broken": "!",
    "overdue": "!",
    "idle": "○",
}
"""A shape for each colour, so that colour never says anything alone."""


def local(at: datetime, zone: tzinfo | None = None) -> datetime:
    """In the viewer's zone. Django's own filters leave aware times alone when `USE_TZ` is off."""
    try:
        return at.astimezone(zone or timezone.get_current_timezone())
    except OverflowError:  # the last day of the year 9999
        return at


def exact(at: datetime, zone: tzinfo | None = None) -> str:
    return f"{local(at, zone):%Y-%m-%d %H:%M:%S %Z}"


def brief(at: datetime) -> str:
    """Without the date if it is today, and without seconds that are zero."""
    there = local(at)
    day = "" if there.date() == local(utcnow()).date() else "%Y-%m-%d "
    return there.strftime(f"{day}%H:%M{':%S' if there.second else ''} %Z")


def relative(at: datetime) -> str:
    seconds = (at - utcnow()).total_seconds()
    if abs(seconds) < 1:
        return _("now")
    unit = next(
        unit
        for limit, unit in ((60, 1), (6 * 3600, 60), (259_200, 3600), (1e99, 86_400))
        if abs(seconds) < limit
    )
    length = describe_duration(timedelta(seconds=round(seconds / unit) * unit))
    return _("in %s") % length if seconds > 0 else _("%s ago") % length


def moment(at: datetime, text: str | None = None) -> SafeString:
    return format_html(
        '<time datetime="{}" title="{}">{}</time>', at.isoformat(), exact(at), text or exact(at)
    )


def two_lines(first: Any, second: Any) -> SafeString:
    return format_html('{}<span class="sched-sub">{}</span>', first, second)


def badge(kind: str, label: Any) -> SafeString:
    return format_html(
        '<span class="sched-badge sched-{}"><span aria-hidden="true">{}</span> {}</span>',
        kind,
        GLYPHS.get(kind, ""),
        label,
    )


STATES, REASONS = dict(State.choices), dict(Reason.choices)


def state_label(run: Run) -> str:
    return str(STATES.get(run.state, run.state))


def outcome(run: Run) -> str:
    """The reason if there is one, else the state."""
    return str(REASONS.get(run.reason, run.reason)) or state_label(run)


def summary(run: Run) -> str:
    """One line for a tooltip or a screen reader."""
    parts = [exact(run.scheduled_for), state_label(run)]
    if run.reason:
        parts.append(outcome(run))
    if run.attempt > 1:
        parts.append(_("attempt %d") % run.attempt)
    if run.duration is not None:
        parts.append(describe_duration(run.duration))
    return " · ".join(parts)


def link(url: str, text: Any) -> SafeString:
    return format_html('<a href="{}">{}</a>', url, text)


def listing(items: Iterable[Any], most: int = 5) -> SafeString:
    items = list(items)
    shown = format_html_join(", ", "{}", ((item,) for item in items[:most]))
    if len(items) <= most:
        return shown
    return format_html(_("{names} and {count} more"), names=shown, count=len(items) - most)


class Links:
    """The pages of one admin site."""

    def __init__(self, site: str) -> None:
        self.site = site
        self._patterns: dict[str, tuple[str, str, str]] = {}

    def url(self, name: str, *args: Any) -> str:
        return reverse(f"admin:django_sched_{name}", args=args, current_app=self.site)

    def _numbered(self, name: str, pk: int) -> str:
        # A page has a thousand of these, and `reverse` for each would be most of its time.
        if name not in self._patterns:
            self._patterns[name] = self.url(name, 0).rpartition("0")
        before, _zero, after = self._patterns[name]
        return f"{before}{pk}{after}"

    def task_url(self, pk: int) -> str:
        return self._numbered("task_overview", pk)

    def run_url(self, pk: int) -> str:
        return self._numbered("run_change", pk)

    def task(self, task: Task) -> SafeString:
        return link(self.task_url(task.pk), task.name)

    def run(self, run: Run, text: Any) -> SafeString:
        return link(self.run_url(run.pk), text)

    def strip(self, runs: Iterable[Run]) -> SafeString:
        cells = format_html_join(
            "",
            '<a href="{0}" class="sched-{1}" title="{2}" aria-label="{2}">{3}</a>',
            ((self.run_url(run.pk), run.state, summary(run), GLYPHS.get(run.state, "")) for run in runs),
        )
        return format_html(
            '<span class="sched-strip" role="group" aria-label="{}" data-arrows>{}</span>',
            _("Recent runs, oldest first"),
            cells,
        )
