"""The admin of tasks. Each column, page and action is a method, so a subclass can replace it."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from django.contrib import admin
from django.core.exceptions import ValidationError
from django.db.models import ProtectedError, QuerySet, RestrictedError
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import Truncator
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext
from django.views.decorators.http import require_safe

from django_sched import api, declarations, limits
from django_sched.admin import arguments, charts, explain, graph, history, preview, task_list, timeline
from django_sched.admin.arguments import mask_arguments
from django_sched.admin.base import (
    ConcurrentEdit,
    atomic_post,
    digest,
    is_confirmed,
    require,
    selects_unseen_rows,
)
from django_sched.admin.declared import declared
from django_sched.admin.editable import EditableAdmin
from django_sched.admin.forms import TaskForm
from django_sched.admin.run_forms import BackfillForm, RunNowForm
from django_sched.admin.status import finished, statuses
from django_sched.api.reprocessing import backfill_zone, run_to_retry
from django_sched.models import Calendar, Dependency, Run, Task, locks, validation
from django_sched.models.database import UNREADABLE, utcnow, writing
from django_sched.rules.states import Overlap, State
from django_sched.templatetags.display import link, listing, two_lines

RECENT_RUNS = 10
TAGS = 5


def _folded(title: Any, *fields: str) -> Any:
    return title, {"classes": ["collapse"], "fields": fields}


class TaskAdmin(EditableAdmin):
    form = TaskForm
    fieldsets = [
        (None, {"fields": ["name", "action", "schedule", "timezone", "enabled"]}),
        (
            gettext_lazy("Arguments as JSON"),
            {
                "classes": ["collapse"],
                "fields": ["args", "kwargs"],
                "description": gettext_lazy(
                    "All the arguments, also those that have no field. Change each in one place only."
                ),
            },
        ),
        _folded(gettext_lazy("Description and tags"), "description", "tags"),
        _folded(gettext_lazy("Calendar"), "calendar", "on_closed_day"),
        _folded(
            gettext_lazy("Timeout, retries and alerts"),
            "timeout",
            "on_timeout",
            "retries",
            "retry_delay",
            "deadline",
            "alert_emails",
        ),
        _folded(gettext_lazy("Overlap and catch-up"), "overlap", "catch_up", "catch_up_window"),
        _folded(gettext_lazy("Start, end and jitter"), "starts_at", "ends_at", "once", "jitter"),
        _folded(gettext_lazy("Priority, group, lock and executor"), "priority", "group", "lock", "executor"),
    ]
    change_form_template = "django_sched/admin/task_form.html"
    change_list_template = "django_sched/admin/task_list.html"
    list_display = ["title", "status", "in_words", "next_run", "last_result", "recent_runs"]
    list_filter = [
        task_list.StatusFilter,
        task_list.GroupFilter,
        task_list.TagFilter,
        task_list.CalendarFilter,
    ]
    search_fields = ["name", "action", "description", "group", "tag_rows__name"]
    search_help_text = gettext_lazy("Name, action, group or tag")
    ordering = ["name"]
    actions = ["run_now", "pause", "resume", "tag", "delete_selected"]

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.route("timeline/", "timeline", require_safe(self.timeline_view)),
            self.route("preview/", "preview", require_safe(self.preview_view)),
            self.route("arguments/", "arguments", require_safe(self.arguments_view)),
            self.route("<object_id>/overview/", "overview", require_safe(self.overview_view)),
            self.route("<object_id>/run/", "run", self.run_view),
            self.route("<object_id>/run-with/", "run_with", self.run_with_view),
            self.route("<object_id>/pause/", "pause", self.pause_view),
            self.route("<object_id>/resume/", "resume", self.resume_view),
            self.route("<object_id>/reset/", "reset", self.reset_view),
            self.route("<object_id>/backfill/", "backfill", self.backfill_view),
        ]

    # The list. `TaskChangeList` gives each task the attributes that the columns read.

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return task_list.TaskChangeList

    def search(self, request: HttpRequest, queryset: Any, text: str) -> tuple[Any, bool]:
        if request.resolver_match and request.resolver_match.url_name == "autocomplete":
            queryset = queryset.only("name")
        return super().search(request, queryset, text)

    def get_list_display(self, request: HttpRequest) -> Any:
        """An address names the sorted column by its number, so each has the same number for all users."""
        first = [] if self.get_actions(request) else ["no_checkbox"]
        last = ["edit"] if self.has_change_permission(request) else []
        return [*first, *super().get_list_display(request), *last]

    def get_list_display_links(self, request: HttpRequest, list_display: Any) -> Any:
        return super().get_list_display_links(
            request, [name for name in list_display if name != "no_checkbox"]
        )

    @admin.display(description="")
    def no_checkbox(self, task: Task) -> str:
        return ""

    @admin.display(description=gettext_lazy("task"), ordering="name")
    def title(self, task: Any) -> SafeString:
        tags: list[tuple[Any, Any]] = [(_("Group"), task.group)] if task.group else []
        own = task.tags if isinstance(task.tags, list) else []
        tags += [(_("Tag"), tag) for tag in own[:TAGS]]
        if more := own[TAGS:]:
            tags.append((", ".join(map(str, more)), _("and %d more") % len(more)))
        if source := task.declared:
            tags.append((source.module, _("retired") if source.retired else _("in code")))
        if source and source.overrides:
            values = (f"{each.label}: {Truncator(each.in_code).chars(80)}" for each in source.overrides)
            labels = listing((each.label for each in source.overrides), 3)
            tags.append((_("In the code: %s") % "; ".join(values), format_html(_("overridden: {}"), labels)))
        return two_lines(
            task.name, format_html_join("", ' <span class="sched-tag" title="{}">{}</span>', tags)
        )

    @admin.display(description=gettext_lazy("state"))
    def status(self, task: Any) -> SafeString:
        return two_lines(task.status.badges, Truncator(task.status.cause).chars(90))

    @admin.display(description=gettext_lazy("schedule"))
    def in_words(self, task: Any) -> SafeString:
        words = format_html('<span title="{}">{}</span>', task.schedule, task.status.schedule)
        return two_lines(words, task.status.zone)

    @admin.display(description=gettext_lazy("next run"), ordering=task_list.NEXT_RUN)
    def next_run(self, task: Any) -> Any:
        return task.status.next_run()

    @admin.display(description=gettext_lazy("last result"))
    def last_result(self, task: Any) -> Any:
        return task.status.last_result(task.links)

    @admin.display(description=gettext_lazy("recent runs"))
    def recent_runs(self, task: Any) -> Any:
        return task.links.strip(task.recent)

    @admin.display(description="")
    def edit(self, task: Any) -> SafeString:
        url, label = task.links.url(Task, "change", task.pk), _("Edit %s") % task.name
        return format_html('<a href="{}" aria-label="{}">{}</a>', url, label, _("Edit"))

    # Pages

    def get_header_context(self, request: HttpRequest, task: Task, tab: str) -> dict[str, Any]:
        """The title, buttons and tabs that all of a task's pages have."""
        status = statuses([task])[task.pk]
        can = {
            "run": self.has_run_permission(request),
            "pause": self.has_pause_permission(request),
            "change": self.has_change_permission(request, task),
            "backfill": status.kind != "manual"
            and not status.position.problem
            and self.has_run_permission(request),
        }
        return {
            "title": task.name,
            "subtitle": None,
            "task": task,
            "tab": tab,
            "can": can,
            "status": status,
            "runs_url": self.get_links(request).list_url(Run, task=task.pk),
            "has_prerequisites": task.dependencies.exists(),
            "declared": declared([task], lambda task: can["change"]).get(task.pk),
        }

    def overview_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        task, links = self.get_viewable_object(request, object_id), self.get_links(request)
        context = self.get_header_context(request, task, "overview")
        status, plan = context["status"], preview.stored_preview(task)
        # An error's first line can hold what the job worked on, so it is for those who may read runs.
        if status.latest and context["runs_url"]:
            for run in task.runs.defer("output", "result").filter(pk=status.latest.pk):
                context["sentence"] = explain.explain(run, links)
        return self.render(
            request,
            "task_overview",
            **context,
            preview=plan,
            arguments=arguments.describe(
                task.action, task.args, task.kwargs, masked=not context["can"]["change"]
            ),
            next_run=status.next_run(),
            last_result=status.last_result(links),
            usual=history.usual_durations([task.pk]).get(task.pk),
            graph=charts.task_graph(task, links),
            chart=charts.duration_chart(task, links),
            runs=history.light().history().filter(history.of_task(task.pk)).newest_first()[:RECENT_RUNS],
            later=history.light()
            .filter(history.of_task(task.pk), state=State.PENDING, scheduled_for__gt=utcnow())
            .order_by("task_id", "scheduled_for")[:RECENT_RUNS],
            later_url=links.list_url(Run, task=task.pk, show="later"),
            calendar_url=Calendar in links.viewable and links.url(Calendar, "change", task.calendar_id),
            tag_links=[link(links.list_url(Task, tag=tag), tag) for tag in task.tags or ()],
        )

    def get_typed_task(self, request: HttpRequest) -> Task | None:
        """The stored task, if any, whose form asks for a part of itself."""
        if request.GET.get("task"):
            task: Task = self.get_viewable_object(request, request.GET["task"])
            return task
        require(self.has_add_permission(request) or self.has_view_or_change_permission(request))
        return None

    def preview_view(self, request: HttpRequest) -> HttpResponse:
        """The parts of the form that follow the typed schedule and prerequisites."""
        stored = self.get_typed_task(request)
        task, edges = preview.task_from_form(stored, request.GET)
        plan = preview.preview(task, edges if self.has_view_permission(request) else {})
        impact = (
            graph.impact_of_pausing([stored.pk]) if stored and stored.enabled and not task.enabled else None
        )
        return self.render(request, "preview", preview=plan, impact=impact)

    def arguments_view(self, request: HttpRequest) -> HttpResponse:
        """The form's fields for the parameters of the typed action."""
        stored = self.get_typed_task(request)
        require(self.has_change_permission(request, stored) if stored else self.has_add_permission(request))
        task = stored or Task()
        form = arguments.ArgumentsForm(
            request.GET.get("action", ""), task.args, task.kwargs, takes_item=bool(request.GET.get("item"))
        )
        return self.render(request, "parts/arguments", arguments=form)

    def timeline_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_or_change_permission(request))
        query = request.GET.get("q", "").replace("\0", "")
        tasks = self.get_search_results(request, self.get_queryset(request), query)[0]
        context = timeline.context(tasks, request.GET, self.get_links(request))
        return self.render(request, "timeline", title=_("Timeline"), query=query, **context)

    # Running, pausing and resuming. A GET, which is where logging in again leads, only asks.

    def run_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require(self.has_run_permission(request))
        task = self.get_object_or_404(request, object_id)
        alone = "ignore_prerequisites" in request.POST
        failed = None if is_confirmed(request) else run_to_retry(task)
        if failed or request.method != "POST":
            title, button = _("Run this task now?"), "" if failed else _("Run now")
            return self.confirm(
                request, [task], "run_now", title=title, button=button, failed=failed, alone=alone
            )
        try:
            [run] = self.run_tasks(request, [task], ignore_prerequisites=alone)
        except ValidationError as error:
            if "kwargs" not in getattr(error, "error_dict", ()) or not self.has_change_permission(
                request, task
            ):
                raise
            self.message_warning(request, _("It needs arguments for each run."))
            return HttpResponseRedirect(self.get_links(request).url(Task, "run_with", task.pk))
        return self.redirect_to(request, run)

    def run_with_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """One run with other arguments. Choosing them is as powerful as editing the task."""
        task = self.get_object_or_404(request, object_id)
        require(self.has_run_permission(request) and self.has_change_permission(request, task))
        form, shown = RunNowForm(task, request.POST or None), digest(task.action, task.args, task.kwargs)
        if form.is_valid() and request.POST.get("shown", shown) != shown:
            form.add_error(
                None, _("The task's arguments have just been changed. Check these, and run again.")
            )
        elif form.is_valid():
            try:
                return self.redirect_to(request, self.run_tasks(request, [task], **form.cleaned_data)[0])
            except ValidationError as error:
                form.add_error(None, error.messages)
        header = self.get_header_context(request, task, "run_with")
        return self.render(request, "run_with", **header, form=form, shown=shown)

    @admin.action(description=gettext_lazy("Run selected tasks now"), permissions=["run"])
    def run_now(self, request: HttpRequest, queryset: QuerySet[Task]) -> HttpResponse | None:
        tasks = list(queryset.only("name")[: limits.RUN_SELECTED + 1])
        if len(tasks) > limits.RUN_SELECTED:
            text = _("At most %d tasks can be run at once. Select fewer.") % limits.RUN_SELECTED
            self.message_error(request, text)
            return None
        if selects_unseen_rows(request):
            title = ngettext("Run %d task now?", "Run %d tasks now?", len(tasks)) % len(tasks)
            return self.confirm(request, tasks, title=title, button=_("Run now"))
        unfinished = (
            Run.objects.occurrences().unfinished().filter(task__in=tasks, scheduled_for__lte=utcnow())
        )
        busy = dict(unfinished.exclude(task__overlap=Overlap.ALLOW).values_list("task", "task__overlap"))
        self.run_tasks(request, tasks)
        if size := len(tasks) - len(busy):
            self.message_success(request, ngettext("Queued %d run.", "Queued %d runs.", size) % size)
        for policy, label in Overlap.choices:
            text = _("These have a run that has not ended, so their policy applies (“%s”): {}.") % label
            self.warn_of(request, text, [task for task in tasks if busy.get(task.pk) == policy])
        return None

    def run_tasks(self, request: HttpRequest, tasks: Collection[Task], **options: Any) -> list[Run]:
        """Starts a run of each task. The options are those of `api.run_now`, or of `api.run_many`."""
        by = request.user.get_username()
        if "kwargs" in options:
            runs = [api.run_now(task, **options, by=by) for task in tasks]
        else:
            runs = api.run_many(tasks, **options, by=by)
        alone = options.get("ignore_prerequisites")
        self.log_action(request, tasks, _("Ran now, ignoring prerequisites.") if alone else _("Ran now."))
        return runs

    def pause_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require(self.has_pause_permission(request))
        task = self.get_object_or_404(request, object_id)
        return self.pause(request, Task.objects.filter(pk=task.pk)) or self.redirect_to(request, task)

    @admin.action(description=gettext_lazy("Pause selected tasks"), permissions=["pause"])
    def pause(self, request: HttpRequest, queryset: QuerySet[Task]) -> HttpResponse | None:
        """Asks first if other tasks would fail or stop running."""
        if not (tasks := list(queryset.filter(enabled=True).only("name"))):
            self.message_warning(request, _("Nothing has changed: all that you chose was already paused."))
            return None
        impact = None if is_confirmed(request) else graph.impact_of_pausing([task.pk for task in tasks])
        if impact or selects_unseen_rows(request) or request.method != "POST":
            title = ngettext("Pause %d task?", "Pause %d tasks?", len(tasks)) % len(tasks)
            button = _("Pause anyway") if impact else _("Pause")
            return self.confirm(request, tasks, "pause", title=title, button=button, impact=impact)
        size = api.remove_all(queryset)
        self.log_action(request, tasks, _("Paused."))
        self.message_success(request, ngettext("Paused %d task.", "Paused %d tasks.", size) % size)
        return None

    def resume_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require(self.has_pause_permission(request))
        task = self.get_object_or_404(request, object_id)
        return self.resume(request, Task.objects.filter(pk=task.pk)) or self.redirect_to(request, task)

    @admin.action(description=gettext_lazy("Resume selected tasks"), permissions=["pause"])
    def resume(self, request: HttpRequest, queryset: QuerySet[Task]) -> HttpResponse | None:
        if not (tasks := list(queryset.filter(enabled=False).only("name"))):
            self.message_warning(request, _("Nothing was resumed: it was not paused."))
            return None
        if selects_unseen_rows(request) or request.method != "POST":
            title = ngettext("Resume %d task?", "Resume %d tasks?", len(tasks)) % len(tasks)
            return self.confirm(request, tasks, title=title, button=_("Resume"))
        size = api.resume_all(queryset, retired=len(tasks) == 1)
        left = set(queryset.filter(enabled=False).values_list("pk", flat=True))
        resumed = [task for task in tasks if task.pk not in left]
        self.log_action(request, resumed, _("Resumed."))
        self.message_success(request, ngettext("Resumed %d task.", "Resumed %d tasks.", size) % size)
        self.warn_of(
            request,
            _("Retired tasks are resumed only one at a time: {}."),
            [task for task in tasks if task.pk in left],
        )
        self.warn_if_unable_to_run(request, [task.pk for task in resumed])
        return None

    @admin.action(description=gettext_lazy("Tag or untag selected tasks"), permissions=["change"])
    def tag(self, request: HttpRequest, queryset: QuerySet[Task]) -> HttpResponse | None:
        tasks = list(queryset.only("name")[: limits.RUN_SELECTED + 1])
        if len(tasks) > limits.RUN_SELECTED:
            raise ValidationError(_("At most %d tasks can be tagged at once.") % limits.RUN_SELECTED)
        require(all(self.has_change_permission(request, task) for task in tasks))
        form = task_list.RetagForm(request.POST if is_confirmed(request) else None)
        if not form.is_valid():
            title = ngettext("Tag %d task?", "Tag %d tasks?", len(tasks)) % len(tasks)
            return self.confirm(request, tasks, "tag", title=title, button=_("Change the tags"), form=form)
        locked = locks.for_update(Task.objects.filter(pk__in=[task.pk for task in tasks]).order_by("pk"))
        size = len(changed := list(filter(form.apply, locked)))
        self.log_action(request, changed, _("Changed the tags."))
        text = ngettext("Changed the tags of %d task.", "Changed the tags of %d tasks.", size)
        self.message_success(request, text % size)
        return None

    def warn_if_unable_to_run(self, request: HttpRequest, task_ids: Collection[int]) -> None:
        """For tasks that have just been enabled or edited."""
        self.warn_of(
            request,
            _("It cannot run while these prerequisites are paused: {}."),
            graph.paused_prerequisites(task_ids),
        )
        self.warn_of(
            request, _("These have no fire time to come, so they will not run: {}."), finished(task_ids)
        )

    def warn_of(self, request: HttpRequest, text: str, tasks: Collection[Task]) -> None:
        """Warns if there are any tasks, with links to them in the place of `{}`."""
        if tasks:
            names = listing(map(self.get_links(request).task, tasks))
            self.message_warning(request, format_html(text, names))

    # Resetting and backfilling

    def reset_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """Gives the code's values back to one overridden field, or to all after asking."""
        task = self.get_viewable_object(request, object_id)
        require(self.has_change_permission(request, task))
        source = declared([task], lambda task: True).get(task.pk)
        overrides = {each.token: each for each in source.resettable} if source else {}
        chosen = request.POST.getlist("field")
        if not overrides:
            self.message_warning(request, _("Nothing is overridden."))
        elif not chosen or set(chosen) - overrides.keys():
            notes = [_("The values have changed since you saw them. Nothing was reset.")] if chosen else []
            title, button = _("Reset to the values in the code?"), _("Reset to code")
            return self.confirm(
                request,
                [task],
                "reset",
                title=title,
                button=button,
                notes=notes,
                overrides=overrides.values(),
            )
        else:
            try:
                names = declarations.reset(task, [overrides[token].name for token in chosen])
            except ValidationError as error:
                self.message_error(request, *error.messages)
            else:
                text = _("Reset to code: %s.") % ", ".join(names)
                self.log_action(request, [task], text)
                self.message_success(request, text)
        return self.redirect_to(request, task)

    def backfill_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """Counts the runs, and makes them only when asked for the very runs that it counted."""
        require(self.has_run_permission(request))
        task = self.get_viewable_object(request, object_id)
        form = BackfillForm(task, request.POST or (request.GET if "start" in request.GET else None))
        if request.method == "POST" and form.is_confirmed():
            runs = api.backfill(task, **form.cleaned_data, by=request.user.get_username())
            text = ngettext(
                "Backfilled %(start)s to %(end)s: %(size)d run.",
                "Backfilled %(start)s to %(end)s: %(size)d runs.",
                len(runs),
            ) % {**form.cleaned_data, "size": len(runs)}
            self.log_action(request, [task], text)
            self.message_success(request, text)
            return self.redirect_to(request, task)
        if request.method == "POST":
            return self.redirect_to_plan(request, form)
        header, zone = self.get_header_context(request, task, "backfill"), None
        with suppress(ValidationError, *UNREADABLE):  # the form says why it cannot be backfilled
            zone = backfill_zone(task)
        return self.render(request, "backfill", **header, form=form, zone=zone)

    # Editing

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form: Any = super().get_form(request, *args, **kwargs)
        form.admin_site = self.admin_site
        return form

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        fieldsets = super().get_fieldsets(request, obj)
        if not obj or self.has_change_permission(request, obj):
            return fieldsets
        masked = {"args": "masked_args", "kwargs": "masked_kwargs"}
        if not any(request.user.has_perm(f"django_sched.{verb}_calendar") for verb in ("view", "change")):
            masked["calendar"] = "calendar_name"
        return [
            (title, {**options, "fields": [masked.get(str(name), name) for name in options["fields"]]})
            for title, options in fieldsets
        ]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return [*super().get_readonly_fields(request, obj), "masked_args", "masked_kwargs", "calendar_name"]

    @admin.display(description=gettext_lazy("calendar"))
    def calendar_name(self, task: Task) -> str | None:
        return task.calendar.name if task.calendar else None

    @admin.display(description=gettext_lazy("arguments"))
    def masked_args(self, task: Task) -> str:
        return json.dumps(mask_arguments(task.action, task.args, {})[0], ensure_ascii=False)

    @admin.display(description=gettext_lazy("keyword arguments"))
    def masked_kwargs(self, task: Task) -> str:
        return json.dumps(mask_arguments(task.action, [], task.kwargs)[1], ensure_ascii=False)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        # The form's own instance holds whatever was typed, so the header is about the stored task.
        if (edited := kwargs.get("obj")) and (task := self.get_object(request, edited.pk)):
            context |= self.get_header_context(request, task, "change")
            context["preview"] = preview.stored_preview(task)
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Task, form: Any, change: bool) -> None:
        with self.reporting_moves(request, Task.objects.filter(pk=obj.pk or 0)):
            super().save_model(request, obj, form, change)

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        super().save_related(request, form, formsets, change)
        task = form.instance
        if task.on_timeout and not task.timeout:
            text = _("The task has no timeout, so its callback will never be called.")
            self.message_warning(request, text)
        if hint := validation.group_warning(task.group):
            self.message_warning(request, hint)
        if task.enabled:
            self.warn_if_unable_to_run(request, [task.pk])
        elif change and "enabled" in form.changed_data:
            impact = graph.impact_of_pausing([task.pk])
            self.warn_of(request, _("While it is paused, these fail: {}."), impact.failing)
            self.warn_of(request, _("While it is paused, these do not run: {}."), impact.idle)

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        message = super().construct_change_message(request, form, formsets, add)
        if not add and (others := form.other_changes()):
            message.append({"changed": {"fields": others}})
        return message

    # Deleting. Django's own pages would load every run, and want a permission to delete runs.

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        return atomic_post(self._delete_view)(request, object_id)

    def _delete_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require(self.has_delete_permission(request))
        task = self.get_object_or_404(request, object_id)
        tasks = (
            self.get_confirmed_rows(request) if "shown" in request.POST else Task.objects.filter(pk=task.pk)
        )
        if tasks.count() > 1:  # with its dependents
            return self.delete_selected(request, tasks) or self.redirect_to_list(request)
        if question := self.delete_tasks(request, tasks):
            return question
        return self.response_delete(request, task.name, task.pk)

    @admin.action(description=gettext_lazy("Delete selected tasks"), permissions=["delete"])
    def delete_selected(self, request: HttpRequest, queryset: QuerySet[Task]) -> HttpResponse | None:
        size = queryset.count()
        if question := self.delete_tasks(request, queryset):
            return question
        self.message_success(request, ngettext("Deleted %d task.", "Deleted %d tasks.", size) % size)
        return None

    def delete_queryset(self, request: HttpRequest, queryset: QuerySet[Task]) -> None:
        try:
            api.delete(queryset)
        except ValidationError:  # a dependent was added just now
            raise ConcurrentEdit from None

    def delete_tasks(self, request: HttpRequest, queryset: QuerySet[Task]) -> HttpResponse | None:
        """Deletes the tasks once that is confirmed. Until then, returns the page that asks."""
        tasks = list(queryset.only("name").order_by("name"))
        require(all(self.has_delete_permission(request, task) for task in tasks))
        ids = {task.pk for task in tasks}
        needed_by = graph.dependents(ids)
        if is_confirmed(request) and not needed_by:
            try:
                with writing():
                    self.delete_queryset(request, Task.objects.filter(pk__in=ids).only("name"))
            except (ProtectedError, RestrictedError) as error:  # by a model of the site's own
                self.message_error(request, error.args[0])
                return self.redirect_to_list(request)
            self.log_deletions(request, tasks)  # type: ignore[arg-type]
            return None
        dependents = list(self.get_queryset(request).filter(pk__in=needed_by).only("name").order_by("name"))
        rows = tasks + dependents
        allowed = len(dependents) == len(needed_by) and all(
            self.has_delete_permission(request, task) for task in dependents
        )
        edges = Dependency.objects.filter(prerequisite__in=ids, task__in=dependents).select_related(
            "task", "prerequisite"
        )
        named = Task.objects.filter(pk__in=ids | needed_by).only("name")
        return self.confirm(
            request,
            rows,
            "delete",
            title=ngettext("Delete %d task?", "Delete %d tasks?", len(rows)) % len(rows),
            button=allowed and ngettext("Delete %d task", "Delete %d tasks", len(rows)) % len(rows),
            danger=True,
            dependents=dependents,
            edges=edges.only("task__name", "prerequisite__name"),
            running=named.filter(pk__in=Run.objects.filter(state=State.RUNNING).values("task")),
            declared=named.filter(declaration__retired=False),
        )
