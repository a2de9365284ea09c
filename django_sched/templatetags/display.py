"""Times, states and links as small pieces of HTML. Whatever a user wrote is escaped here.

It is not in `admin/`, because Django loads the template tags even where the admin is not installed.
"""

from collections.abc import Container, Iterable, Mapping
from datetime import datetime, timedelta, tzinfo
from typing import Any
from urllib.parse import urlencode

from django.urls import NoReverseMatch, reverse
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import Truncator
from django.utils.translation import gettext as _

from django_sched.models import Run, Task
from django_sched.models.database import utcnow
from django_sched.rules.states import CAUSED_BY_PREREQUISITE, Reason, State
from django_sched.text.durations import describe_duration

GLYPHS = {
    State.COMPLETED.value: "✓",
    State.FAILED.value: "✕",
    State.RUNNING.value: "►",
    State.PENDING.value: "…",
    State.SKIPPED.value: "»",
    "blocked": "↳",
    "cancelled": "⊘",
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


def run_tags(run: Run) -> SafeString:
    """What tells a run apart from the others of its task and time."""
    labels = [run.step_key] if run.step_key else []
    if run.part is not None:
        labels.append(_("part %d") % run.part)
    if run.attempt > 1:
        labels.append(_("attempt %d") % run.attempt)
    tag = ' <span class="sched-tag" title="{}">{}</span>'
    return format_html_join("", tag, ((label, Truncator(label).chars(40)) for label in labels))


def badge(kind: str, label: Any) -> SafeString:
    return format_html(
        '<span class="sched-badge sched-{}"><span aria-hidden="true">{}</span> {}</span>',
        kind,
        GLYPHS.get(kind, ""),
        label,
    )


STATES, REASONS = dict(State.choices), dict(Reason.choices)


def kind_of(run: Run) -> str:
    """What decides a run's colour: its state, except that a failure can be "cancelled" or "blocked"."""
    if run.reason == Reason.CANCELLED:
        return "cancelled"
    if run.state == State.FAILED and run.reason in CAUSED_BY_PREREQUISITE:
        return "blocked"
    return State.RUNNING if run.state == State.PENDING and run.parts else run.state


def state_label(run: Run) -> str:
    if run.reason == Reason.CANCELLED:
        return _("Cancelled")
    if run.state == State.PENDING and run.parts:
        return _("Running its parts")
    if run.state == State.PENDING and run.snoozes:
        return _("Snoozed")
    return str(STATES.get(run.state, run.state))


def run_badge(run: Run) -> SafeString:
    return badge(kind_of(run), state_label(run))


def duration(value: timedelta | float | None) -> str:
    if value is None:
        return ""
    return describe_duration(value if isinstance(value, timedelta) else timedelta(seconds=value))


def outcome(run: Run) -> str:
    """The reason if there is one, else the state."""
    return str(REASONS.get(run.reason, run.reason)) or state_label(run)


def why(run: Run) -> str:
    """The reason, if it says more than the badge."""
    return "" if run.reason in ("", Reason.CANCELLED) else outcome(run)


def summary(run: Run) -> str:
    """One line for a tooltip or a screen reader."""
    parts = [exact(run.scheduled_for), state_label(run)]
    if why(run):
        parts.append(why(run))
    if run.attempt > 1:
        parts.append(_("attempt %d") % run.attempt)
    if run.duration is not None:
        parts.append(describe_duration(run.duration))
    return " · ".join(parts)


def href(url: str) -> SafeString:
    """The attribute, or nothing for a page that the user may not open: an `<a>` without it is plain text."""
    return format_html(' href="{}"', url) if url else SafeString()


def link(url: str, text: Any) -> SafeString:
    return format_html("<a{}>{}</a>", href(url), text)


def listing(items: Iterable[Any], most: int = 5) -> SafeString:
    items = list(items)
    shown = format_html_join(", ", "{}", ((item,) for item in items[:most]))
    if len(items) <= most:
        return shown
    return format_html(_("{names} and {count} more"), names=shown, count=len(items) - most)


class Links:
    """The addresses of one admin site's pages. That of a page which the user may not open is empty."""

    def __init__(self, site: str, viewable: Container[type], filters: Mapping[type, str]) -> None:
        self.site, self.viewable = site, viewable
        self._filters = filters
        self._patterns: dict[str, tuple[str, str, str]] = {}

    def home(self) -> str:
        return reverse("admin:index", current_app=self.site)

    def url(self, model: Any, page: str, *args: Any) -> str:
        """It carries the filters of the list that the user came from, as Django's own pages do."""
        name = f"admin:django_sched_{model._meta.model_name}_{page}"
        try:
            url = reverse(name, args=args, current_app=self.site)
        except NoReverseMatch:  # the site has unregistered the model
            return ""
        return f"{url}?{filters}" if (filters := self._filters.get(model)) else url

    def list_url(self, model: Any, **query: Any) -> str:
        if model not in self.viewable:
            return ""
        url = self.url(model, "changelist").partition("?")[0]
        return f"{url}?{urlencode(query)}" if query else url

    def _numbered(self, model: type, page: str, pk: int) -> str:
        if model not in self.viewable:
            return ""
        # A page has a thousand of these, and `reverse` for each would be most of its time.
        if page not in self._patterns:
            self._patterns[page] = self.url(model, page, "PK").rpartition("/PK/")
        before, _pk, after = self._patterns[page]
        return f"{before}/{pk}/{after}"

    def task_url(self, pk: int) -> str:
        return self._numbered(Task, "overview", pk)

    def run_url(self, pk: int) -> str:
        return self._numbered(Run, "change", pk)

    def of(self, obj: Task | Run) -> str:
        return self.run_url(obj.pk) if isinstance(obj, Run) else self.task_url(obj.pk)

    def task(self, task: Task) -> SafeString:
        return link(self.task_url(task.pk), task.name)

    def run(self, run: Run, text: Any) -> SafeString:
        return link(self.run_url(run.pk), text)

    def strip(self, runs: Iterable[Run]) -> SafeString:
        cells = format_html_join(
            "",
            '<a{0} class="sched-{1}" title="{2}" aria-label="{2}">{3}</a>',
            (
                (href(self.run_url(run.pk)), kind_of(run), summary(run), GLYPHS.get(kind_of(run), ""))
                for run in runs
            ),
        )
        return format_html(
            '<span class="sched-strip" role="group" aria-label="{}" data-arrows>{}</span>',
            _("Recent runs, oldest first"),
            cells,
        )
