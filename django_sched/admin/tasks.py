"""The admin of tasks: which pages it has, and how adding, editing and deleting differ from Django's."""

from functools import partial
from typing import Any

from django.contrib import messages
from django.http import HttpRequest
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext, ngettext
from django.utils.translation import gettext_lazy as _

from django_sched.admin import task_actions, task_list, task_pages, timeline
from django_sched.admin.base import SchedAdmin, locked
from django_sched.admin.edges import DependencyInline
from django_sched.admin.forms import TaskForm
from django_sched.admin.pipeline import impact_of_pausing
from django_sched.display import listing
from django_sched.models import Dependency, Task
from django_sched.models.database import batched, utcnow

LISTED = 100
"""How many tasks the page that confirms a deletion names."""


def _folded(title: Any, *fields: str) -> Any:
    return title, {"classes": ["collapse"], "fields": fields}


class TaskAdmin(SchedAdmin):
    form = TaskForm
    inlines = [DependencyInline]
    fieldsets = [
        (None, {"fields": ["name", "action", "schedule", "timezone", "enabled"]}),
        _folded(_("Arguments and description"), "args", "kwargs", "description"),
        _folded(
            _("Timeout, retries and alerts"),
            "timeout",
            "on_timeout",
            "retries",
            "retry_delay",
            "alert_emails",
        ),
        _folded(_("Overlap and catch-up"), "overlap", "catch_up", "catch_up_window"),
        _folded(_("Start, end and jitter"), "starts_at", "ends_at", "once", "jitter"),
        _folded(_("Priority, group and executor"), "priority", "group", "executor"),
    ]
    change_form_template = "django_sched/admin/task_form.html"
    change_list_template = "django_sched/admin/task_list.html"
    list_display = task_list.COLUMNS
    list_filter = [task_list.StatusFilter, task_list.GroupFilter]
    search_fields = ["name", "action", "description", "group"]
    ordering = ["name"]
    actions = [task_actions.run_now, task_actions.pause, task_actions.resume]

    def own_urls(self) -> list[URLPattern]:
        switch = task_actions.switch_one
        return [
            self.page_route("timeline/", "timeline", partial(timeline.view, self)),
            self.page_route("preview/", "preview", partial(task_pages.typed_preview, self)),
            self.page_route("<object_id>/overview/", "overview", partial(task_pages.overview, self)),
            self.button_route("<object_id>/run/", "run", partial(task_actions.run_one, self)),
            self.button_route("<object_id>/pause/", "pause", partial(switch, task_actions.pause, self)),
            self.button_route("<object_id>/resume/", "resume", partial(switch, task_actions.resume, self)),
            self.button_route("<object_id>/reset/", "reset", partial(task_actions.reset, self)),
            self.route("<object_id>/backfill/", "backfill", locked(partial(task_actions.backfill, self))),
        ]

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return task_list.TaskChangeList

    def get_list_display(self, request: HttpRequest) -> Any:
        columns = super().get_list_display(request)
        return [*columns, task_list.edit] if self.has_change_permission(request) else columns

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(request, {"title": _("Tasks"), **(extra_context or {})})

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        # The form's own instance holds whatever was typed, so the header is about the stored task.
        if (edited := kwargs.get("obj")) and (task := edited.stored()):
            context |= task_pages.header(self, request, task, "change")
            context["preview"] = task_pages.stored_preview(task)
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Task, form: Any, change: bool) -> None:
        super().save_model(request, obj, form, change)
        if obj.on_timeout and not obj.timeout:
            text = gettext("The task has no timeout, so its callback will never be called.")
            self.message_user(request, text, messages.WARNING)
        if "ends_at" in form.changed_data and obj.ends_at and obj.ends_at < utcnow():
            self.message_user(request, gettext("Its end has passed, so it will not run."), messages.WARNING)
        if change and not obj.enabled and "enabled" in form.changed_data:
            self._warn_of_pause(request, obj)

    def _warn_of_pause(self, request: HttpRequest, obj: Task) -> None:
        texts = (
            gettext("While it is paused, these fail: {}."),
            gettext("While it is paused, these do not run: {}."),
        )
        for text, tasks in zip(texts, impact_of_pausing([obj.pk]), strict=True):
            if tasks:
                self.message_user(
                    request, format_html(text, listing(map(self.links.task, tasks))), messages.WARNING
                )

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """Django's own would load every run, and want a permission to delete them that nobody has."""
        tasks, links = {task.pk: task for task in objs}, self.links
        edges = Dependency.objects.select_related("task", "prerequisite").only(
            "task__name", "prerequisite__name"
        )
        needed = [
            edge
            for ids in batched(tasks)
            for edge in edges.filter(prerequisite__in=ids)
            if edge.task_id not in tasks
        ]
        protected = [
            format_html(
                gettext("{task}, which depends on {other}"),
                task=links.task(edge.task),
                other=edge.prerequisite,
            )
            for edge in needed[:LISTED]
        ]
        lines: list[SafeString | str] = [
            format_html(gettext("{task}, with all its runs"), task=links.task(task))
            for task in list(tasks.values())[:LISTED]
        ]
        for shown, more in ((lines, len(tasks) - LISTED), (protected, len(needed) - LISTED)):
            if more > 0:
                shown.append(format_html(ngettext("and {} more", "and {} more", more), more))
        refused = any(not self.has_delete_permission(request, task) for task in tasks.values())
        lacking = {str(self.opts.verbose_name)} if refused else set()
        return lines, {self.opts.verbose_name_plural: len(tasks)}, lacking, protected
