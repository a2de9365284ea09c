"""The list of tasks: its filters and its columns."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.admin.views.main import ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import Truncator
from django.utils.translation import gettext_lazy as _

from django_sched.admin import history, standing
from django_sched.admin.declared import Declared, declared
from django_sched.display import Links, badge, brief, listing, moment, outcome, relative, two_lines
from django_sched.durations import describe_duration
from django_sched.models import Task

STRIP = 10
GROUPS = 100


class StatusFilter(admin.SimpleListFilter):
    title = _("status")
    parameter_name = "status"
    CHOICES: dict[str, Any] = {
        "failing": (_("Failing"), standing.failing),
        "overdue": (_("Overdue"), standing.overdue),
        "broken": (_("Broken"), standing.broken),
        "paused": (_("Paused"), lambda tasks: tasks.filter(enabled=False)),
        "enabled": (_("Enabled"), lambda tasks: tasks.filter(enabled=True)),
        "declared": (_("Declared in code"), lambda tasks: tasks.filter(declaration__isnull=False)),
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        return [(name, label) for name, (label, _narrow) in self.CHOICES.items()]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Task]) -> Any:
        choice = self.CHOICES.get(self.value() or "")
        return choice[1](queryset) if choice else queryset


class GroupFilter(admin.SimpleListFilter):
    title = _("group")
    parameter_name = "group"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        groups = model_admin.get_queryset(request).exclude(group="").values_list("group", flat=True)
        return [(group, group) for group in groups.order_by("group").distinct()[:GROUPS]]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Task]) -> QuerySet[Task]:
        return queryset.filter(group=value.replace("\0", "")) if (value := self.value()) else queryset


class TaskChangeList(ChangeList):
    """Reads what the columns need for the whole page at once, and leaves it on each task."""

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        if not self.queryset.query.has_filters():  # or the page would offer to "show all"
            self.full_result_count = self.result_count
        self.links = Links(self.model_admin.admin_site.name)
        tasks: list[Any] = list(self.result_list)
        standings, declarations = standing.standings(tasks), declared(tasks)
        recent = history.recent(standings.keys(), STRIP)
        for task in tasks:
            task.standing, task.recent = standings[task.pk], recent[task.pk]
            task.declared, task.changelist = declarations.get(task.pk), self

    def url_for_result(self, result: Any) -> str:
        return self.links.task_url(result.pk)


def _live(task: Task, column: str, content: Any) -> SafeString:
    return format_html('<div id="{}-{}" data-live>{}</div>', column, task.pk, content)


def _tags(task: Task, source: Declared | None) -> SafeString:
    tags: list[tuple[Any, Any]] = [(_("Group"), task.group)] if task.group else []
    if source:
        tags.append((source.module, _("retired") if source.retired else _("in code")))
    if source and source.overrides:
        values = (f"{each.label}: {Truncator(each.in_code).chars(80)}" for each in source.overrides)
        labels = listing((each.label for each in source.overrides), 3)
        tags.append((_("In the code: %s") % "; ".join(values), format_html(str(_("overridden: {}")), labels)))
    return format_html_join("", ' <span class="sched-tag" title="{}">{}</span>', tags)


@admin.display(description=_("task"), ordering="name")
def title(task: Any) -> SafeString:
    return two_lines(task.name, _tags(task, task.declared))


@admin.display(description=_("state"))
def status(task: Any) -> SafeString:
    cause = Truncator(task.standing.problem).chars(90)
    return _live(task, "state", two_lines(badge(*task.standing.status), cause))


@admin.display(description=_("schedule"))
def in_words(task: Any) -> SafeString:
    words = format_html('<span title="{}">{}</span>', task.schedule, task.standing.schedule)
    return two_lines(words, task.timezone)


def next_time(own: standing.Standing) -> SafeString:
    if at := own.position.fires_at:
        return two_lines(moment(at, relative(at)), moment(at, brief(at)))
    return format_html('<span class="quiet">{}</span>', own.why_no_time)


def last_outcome(own: standing.Standing, links: Links) -> SafeString:
    if not (run := own.last_ended):
        return format_html('<span class="quiet">{}</span>', _("None yet"))
    at = run.finished_at or run.scheduled_for
    took = "" if run.duration is None else _("took %s, ") % describe_duration(run.duration)
    return two_lines(links.run(run, outcome(run)), format_html("{}{}", took, moment(at, relative(at))))


@admin.display(description=_("next run"), ordering="cursor__next_at")
def next_run(task: Any) -> SafeString:
    return _live(task, "next", next_time(task.standing))


@admin.display(description=_("last result"))
def last_result(task: Any) -> SafeString:
    return _live(task, "last", last_outcome(task.standing, task.changelist.links))


@admin.display(description=_("recent runs"))
def recent_runs(task: Any) -> SafeString:
    return _live(task, "recent", task.changelist.links.strip(task.recent))


@admin.display(description="")
def edit(task: Any) -> SafeString:
    page = task.changelist
    context = {"preserved_filters": page.preserved_filters, "opts": page.opts}
    url = add_preserved_filters(context, page.links.url("task_change", task.pk))
    label = _("Edit %s") % task.name
    return format_html('<a class="changelink" href="{0}" title="{1}" aria-label="{1}"></a>', url, label)


COLUMNS: list[Any] = [title, status, in_words, next_run, last_result, recent_runs]
