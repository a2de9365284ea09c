"""The list of tasks: its filters, and what it reads for its columns."""

from collections.abc import Iterator
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

from django import forms
from django.contrib import admin
from django.contrib.admin.utils import label_for_field
from django.contrib.admin.views.main import ORDER_VAR, ChangeList
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.text import capfirst
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_sched import health
from django_sched.admin import history, queue, status
from django_sched.admin.declared import declared
from django_sched.admin.fields import FormFilter, SuggestingInput, options
from django_sched.models import Calendar, Run, Tag, Task
from django_sched.models import database as unreadable
from django_sched.models.database import utcnow
from django_sched.models.tags import TagsFormField, clean_tags
from django_sched.rules.states import State
from django_sched.templatetags.display import relative

STRIP = 10
GROUPS = 100
SUGGESTED_TAGS = 200
LONG_WAIT = timedelta(seconds=10)
NEXT_RUN = "cursor__next_at"
NEED_ATTENTION = {
    "failing": "failed",
    "late": "overdue",
    "overdue": "overdue",
    "broken": "broken",
    "set_aside": "broken",
}
"""Choices of the status filter, each with its kind of badge."""


class StatusFilter(admin.SimpleListFilter):
    title = _("status")
    parameter_name = "status"
    CHOICES: dict[str, Any] = {
        "failing": (_("Failing"), status.failing),
        "late": (_("Late"), health.late),
        "overdue": (_("Overdue"), status.overdue),
        "broken": (_("Broken"), status.broken),
        "set_aside": (_("Set aside"), lambda tasks: tasks.filter(set_aside__isnull=False)),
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

    def has_output(self) -> bool:
        return bool(self.value()) or super().has_output()

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        groups = model_admin.get_queryset(request).exclude(group="").values_list("group", flat=True)
        found = list(groups.order_by("group").distinct()[: GROUPS + 1])
        self.is_cut = len(found) > GROUPS
        return [(group, group) for group in found[:GROUPS]]

    def choices(self, changelist: Any) -> Iterator[Any]:
        yield from super().choices(changelist)
        if self.is_cut:
            yield {"display": _("There are more groups. Search for one."), "query_string": "#searchbar"}

    def queryset(self, request: HttpRequest, queryset: QuerySet[Task]) -> QuerySet[Task]:
        return queryset.filter(group=value.replace("\0", "")) if (value := self.value()) else queryset


class CalendarFilter(admin.SimpleListFilter):
    title = _("calendar")
    parameter_name = "calendar"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(str(pk), name) for pk, name in Calendar.objects.order_by("name").values_list("pk", "name")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Task]) -> QuerySet[Task]:
        if (value := self.value()) is None:
            return queryset
        return queryset.filter(calendar=int(value)) if value in dict(self.lookup_choices) else queryset.none()


def _tags() -> str:
    return options(Tag.objects.order_by("name").values_list("name", flat=True).distinct()[:SUGGESTED_TAGS])


class TagForm(forms.Form):
    tag = forms.CharField(label=_("Tag"), required=False, widget=SuggestingInput(_tags))

    def clean_tag(self) -> Any:
        tag = self.cleaned_data["tag"]
        self.tagged = Task.objects.tagged(tag) if tag else Task.objects.all()
        return tag

    def narrow(self, tasks: QuerySet[Task]) -> QuerySet[Task]:
        return tasks.filter(pk__in=self.tagged.values("pk")) if self.cleaned_data["tag"] else tasks

    def describe(self) -> str:
        return str(self.cleaned_data["tag"])


class TagFilter(FormFilter):
    title = _("tag")
    form_class = TagForm

    def has_output(self) -> bool:
        return bool(self.typed) or Tag.objects.exists()


class RetagForm(forms.Form):
    add = TagsFormField(label=_("Add"), required=False, help_text=_("Tags, with commas between them."))
    remove = TagsFormField(label=_("Remove"), required=False)

    def apply(self, task: Task) -> bool:
        """Returns whether that changed the task."""
        tags = clean_tags(
            {*clean_tags(task.tags), *self.cleaned_data["add"]} - {*self.cleaned_data["remove"]}
        )
        if changed := tags != task.tags:
            task.tags = tags
            task.save(update_fields=["tags"])
        return bool(changed)


class Attention(NamedTuple):
    kind: str
    text: str
    url: str


class TaskChangeList(ChangeList):
    """Reads what the columns need for the whole page at once, and leaves it on each task."""

    model_admin: Any

    def get_results(self, request: HttpRequest) -> None:
        self.links = self.model_admin.get_links(request)
        ids, first = self.queryset.values_list("pk", flat=True), self.get_ordering(request, self.queryset)[0]
        if first in (NEXT_RUN, f"-{NEXT_RUN}"):
            ids = status.ids_by_next_run(self.queryset, self.edited, descending=first != NEXT_RUN)
        # As a list, or a costly filter would run once for the count and again for the page.
        self.paginator = self.model_admin.get_paginator(request, list(ids), self.list_per_page)
        page = self.paginator.get_page(self.page_num)  # the last one, if this one has emptied
        self.page_num, self.multi_page = page.number, page.has_other_pages()
        self.result_count = self.full_result_count = self.paginator.count
        found = {task.pk: task for task in unreadable.read(self.root_queryset.filter(pk__in=list(page)))}
        tasks = self.result_list = [found[pk] for pk in page if pk in found]
        statuses = status.statuses(tasks)
        declarations = declared(tasks, lambda task: self.model_admin.has_change_permission(request, task))
        recent = history.recent(statuses.keys(), STRIP)
        for task in tasks:
            task.status, task.recent = statuses[task.pk], recent[task.pk]
            task.declared, task.links = declarations.get(task.pk), self.links

    @cached_property
    def edited(self) -> status.Positions:
        return status.edited_positions(self.root_queryset)

    def url_for_result(self, result: Any) -> str:
        return str(self.links.task_url(result.pk))

    @cached_property
    def sort_choices(self) -> list[dict[str, Any]]:
        """For the sort menu, which a phone has in place of the table's header."""
        return [
            {
                "display": text % capfirst(str(label_for_field(name, self.model, self.model_admin))),
                "query_string": self.get_query_string({ORDER_VAR: f"{sign}{column}"}),
                "selected": self.params.get(ORDER_VAR, "").split(".")[0] == f"{sign}{column}",
            }
            for column, name in enumerate(cast(list[Any], self.list_display))
            if name != "action_checkbox" and self.get_ordering_field(name)
            for sign, text in (("", "%s"), ("-", gettext("%s, reversed")))
        ]

    def sorted_by(self) -> str:
        return next((choice["display"] for choice in self.sort_choices if choice["selected"]), "")

    def attention(self) -> Iterator[Attention]:
        """What needs a person now, among all tasks."""
        for name, kind in NEED_ATTENTION.items():
            label, narrow = StatusFilter.CHOICES[name]
            if narrow is status.broken:
                narrow = partial(narrow, edited=self.edited)
            is_listed = self.params.keys() - {ORDER_VAR} == {"status"} and self.params["status"] == name
            if size := self.result_count if is_listed else narrow(self.root_queryset).count():
                yield Attention(kind, f"{size} {label.lower()}", self.links.list_url(Task, status=name))
        since = utcnow() - LONG_WAIT
        waiting = sorted((at, pk) for pk, at in queue.first_waiting().items() if at < since)
        tasks = self.root_queryset.filter(enabled=True).only("name").in_bulk([pk for _at, pk in waiting])
        for at, pk in [(at, pk) for at, pk in waiting if pk in tasks][:1]:
            text = gettext("Waiting longest: %(name)s, due %(when)s")
            url = self.links.list_url(Run, task=pk, state__exact=State.PENDING) or self.links.task_url(pk)
            yield Attention("pending", text % {"name": tasks[pk].name, "when": relative(at)}, url)
