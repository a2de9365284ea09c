"""The admin of runs, which are read, cancelled and retried, but never edited."""

from typing import Any
from urllib.parse import urlencode

from django.contrib import admin
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db.models import Case, Q, QuerySet, When
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from django_sched import api, limits
from django_sched.admin import arguments, charts, explain, history, queue, run_list
from django_sched.admin.base import ConcurrentEdit, ReadOnlyAdmin, require, selects_unseen_rows
from django_sched.admin.run_forms import RetryForm, WakeForm
from django_sched.api.plans import Occurrence
from django_sched.api.reprocessing import grouped_failures, retry_failures
from django_sched.api.runs import cancel_runs
from django_sched.models import Run, Task
from django_sched.models import database as unreadable
from django_sched.rules.states import UNFINISHED, Reason, State
from django_sched.templatetags.display import (
    Links,
    duration,
    exact,
    outcome,
    relative,
    run_badge,
    run_tags,
    two_lines,
    why,
)
from django_sched.text.results import result_text
from django_sched.text.user_input import as_on_a_terminal

CANCELLABLE = Q(state__in=UNFINISHED, cancel_requested=False)


class RunAdmin(ReadOnlyAdmin):
    change_list_template = "django_sched/admin/run_list.html"
    list_display = ["scheduled", "of_task", "status", "took", "cause"]
    list_filter = [
        run_list.StateFilter,
        run_list.ReasonFilter,
        run_list.DateRangeFilter,
        run_list.TaskFilter,
        run_list.KindFilter,
        run_list.ErrorFilter,
    ]
    search_fields = ["task__name"]
    search_help_text = gettext_lazy("Task, tag, key, lock or number")
    sortable_by = ()
    actions = ["cancel_selected"]

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.route("queue/", "queue", self.queue_view),
            self.route("failures/", "failures", self.failures_view),
            self.route("failures/retry/", "retry_failures", self.retry_failures_view),
            self.route("<object_id>/wake/", "wake", self.wake_view),
            self.route("<object_id>/cancel/", "cancel", self.cancel_view),
            self.route("<object_id>/retry/", "retry", self.retry_view),
        ]

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        run: Any = super().get_object(request, object_id, from_field)
        for task in unreadable.read(Task.objects.filter(pk=run.task_id)) if run else ():
            run.task = task
            return run
        return None  # a run outlives its deleted task for a moment

    # The list

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return run_list.RunChangeList

    def search(self, request: HttpRequest, queryset: Any, text: str) -> tuple[Any, bool]:
        return run_list.search(request, queryset, text), False

    @admin.display(description=gettext_lazy("scheduled for"))
    def scheduled(self, run: Run) -> SafeString:
        at = format_html('<span title="{}">{}</span>', relative(run.scheduled_for), exact(run.scheduled_for))
        return at + run_tags(run)

    @admin.display(description=gettext_lazy("task"))
    def of_task(self, run: Any) -> SafeString:
        links: Links = run.links
        return links.task(run.task)

    @admin.display(description=gettext_lazy("state"))
    def status(self, run: Any) -> SafeString:
        reason = why(run)
        if run.covers > 1:
            reason = _("%(why)s (%(size)d occurrences)") % {"why": reason, "size": run.covers}
        status = format_html("{} {}", run_badge(run), reason)
        if not (later := run.later):
            return status
        text = _("Mended by attempt %d") if later.state == State.COMPLETED else _("Retried: see attempt %d")
        return two_lines(status, run.links.run(later, text % later.attempt))

    @admin.display(description=gettext_lazy("duration"))
    def took(self, run: Run) -> str:
        return duration(run.duration)

    @admin.display(description=gettext_lazy("trigger"))
    def cause(self, run: Run) -> str:
        trigger = run.get_trigger_display()
        return f"{trigger} ({run.requested_by})" if run.requested_by else trigger

    # The queue

    def queue_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_permission(request))
        return self.render(request, "queue", title=_("Queue"), **queue.overview(self.get_links(request)))

    def failures_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_view_permission(request))
        groups, has_more = grouped_failures()
        rows = [
            (each, urlencode({"task": each.task.pk, "error": each.error})) for each in groups[: queue.ROWS]
        ]
        return self.render(
            request,
            "failures",
            title=_("Failed one-off runs"),
            rows=rows,
            others=len(groups) - len(rows),
            has_more=has_more,
            most=limits.FAILURES,
            can_retry=self.has_run_permission(request),
        )

    def retry_failures_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_run_permission(request) and self.has_view_permission(request))
        back = self.get_links(request).url(Run, "failures")
        if "shown" in request.POST:
            shown = self.get_confirmed_rows(request).values_list("pk", flat=True)
            runs = retry_failures(shown, by=request.user.get_username())
            self.log_action(request, runs, _("Retried."))
            self.message_success(
                request, ngettext("Retried %d run.", "Retried %d runs.", len(runs)) % len(runs)
            )
            return HttpResponseRedirect(back)
        task = run_list.ExactTaskForm(request.GET)
        found = task.is_valid() and task.found
        groups = grouped_failures(found.pk, run_list.chosen_error(request))[0] if found else []
        if not (ids := [pk for group in groups for pk in group.run_ids]):
            self.message_warning(request, _("Those runs have all been retried."))
            return HttpResponseRedirect(back)
        runs = list(history.named().filter(pk__in=ids[: limits.RUN_SELECTED]).order_by("-pk"))
        size = len(runs)
        notes = [_("These are the newest of them. Come back here for the others.")] if len(ids) > size else []
        title = ngettext("Retry %d run?", "Retry %d runs?", size) % size
        return self.confirm(request, runs, title=title, button=_("Yes, retry"), notes=notes)

    # A run's page

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        require(request.method != "POST")
        run, links = self.get_viewable_object(request, object_id), self.get_links(request)
        attempts, used = history.attempts(run), explain.used_runs(run)
        # A later attempt at a skipped stretch is for its first occurrence only.
        later = attempts[-1] if attempts and attempts[-1].pk != run.pk and run.covers == 1 else None
        made_up = history.made_up(run)
        is_blocked, root_cause = (False, None) if later else explain.obstacle(run)
        return self.render(
            request,
            "run",
            title=str(run),
            run=run,
            sentence=explain.explain(run, links),
            root_cause=root_cause,
            is_blocked=is_blocked,
            upstream_url=self.upstream_url(request, run),
            made_up=made_up,
            output=as_on_a_terminal(run.output),
            traceback=explain.split_error(run)[1],
            result=result_text(run.stored_result, indent=2),
            waited=run.started_at and run.started_at - (run.due_at or run.scheduled_for),
            arguments=self.describe_arguments(request, run),
            **self.get_fan_out_context(request, run),
            attempts=attempts,
            later=later,
            used=used,
            pruned=len(run.used or ()) - len(used),
            graph=charts.occurrence_graph(run, links),
            has_dependents=run.task.dependents.exists(),
            can_cancel=self.has_cancel_permission(request) and not (run.has_ended or run.cancel_requested),
            can_wake=self.has_run_permission(request) and run.is_snoozed,
            can_retry=self.has_run_permission(request)
            and run.has_ended
            and not later
            and made_up < run.covers,
        )

    def is_masked(self, request: HttpRequest, run: Run) -> bool:
        """Secrets are for those who may edit the run's task."""
        return not self.has_permission_on(request, Task, "change", run.task)

    def describe_arguments(self, request: HttpRequest, run: Run) -> str:
        """What the job was, or will be, called with."""
        args = run.args if run.args is not None else [run.item] if run.part is not None else []
        return arguments.describe(
            run.task.action, args, run.kwargs or {}, masked=self.is_masked(request, run)
        )

    def describe_item(self, request: HttpRequest, run: Run) -> str:
        if run.part is None:
            return ""
        return arguments.describe(run.task.action, [run.item], {}, masked=self.is_masked(request, run))

    def get_fan_out_context(self, request: HttpRequest, run: Run) -> dict[str, Any]:
        if run.part is not None:
            steps = history.light().filter(
                task=run.task_id, scheduled_for=run.scheduled_for, key=run.step_key
            )
            return {"step": steps.order_by("attempt").last()}
        if not run.parts:
            return {}
        progress, parts = history.progress(run), run.part_runs().only(*history.LIGHT, "item")
        troubled_first = Case(When(state=State.FAILED, then=0), When(state=State.RUNNING, then=1), default=2)
        paginator = Paginator(parts.order_by(troubled_first, "part"), self.list_per_page)
        page = paginator.get_page(request.GET.get("parts"))
        masked = self.is_masked(request, run)
        rows = [(part, arguments.describe(run.task.action, [part.item], {}, masked=masked)) for part in page]
        return {"progress": progress, "parts": rows, "parts_page": page}

    # Cancelling and retrying. A GET asks, and a POST acts.

    def cancel_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require(self.has_cancel_permission(request))
        run = self.get_object_or_404(request, object_id)
        if request.method != "POST" and not (run.has_ended or run.cancel_requested):
            notes = [_("Its job is running, and will be stopped.")] if run.state == State.RUNNING else []
            title, button = _("Cancel this run?"), _("Yes, cancel it")
            if run.parts:
                notes = [
                    _("%d of its parts have not ended, and are cancelled too.")
                    % run.part_runs().unfinished().count()
                ]
            about = {"run": run, "item": self.describe_item(request, run), "notes": notes}
            return self.confirm(request, [run], "cancel", title=title, button=button, danger=True, **about)
        if request.method != "POST" or not self.cancel_runs(request, [run]):
            run.refresh_from_db(fields=["cancelled_by"])
            text = (
                _("It had already been cancelled by %s.") % run.cancelled_by
                if run.cancelled_by
                else _("The run had already ended.")
            )
            self.message_warning(request, text)
        return self.redirect_to(request, run)

    @admin.action(description=gettext_lazy("Cancel selected runs"), permissions=["cancel"])
    def cancel_selected(self, request: HttpRequest, queryset: QuerySet[Run]) -> HttpResponse | None:
        runs = list(
            queryset.filter(CANCELLABLE).select_related("task").only("task__name")[: limits.RUN_SELECTED + 1]
        )
        if len(runs) > limits.RUN_SELECTED:
            text = (
                _("At most %d runs can be cancelled at once. Pause their task instead.") % limits.RUN_SELECTED
            )
            self.message_error(request, text)
        elif runs and selects_unseen_rows(request):
            title = ngettext("Cancel %d run?", "Cancel %d runs?", len(runs)) % len(runs)
            return self.confirm(request, runs, title=title, button=_("Yes, cancel"), danger=True)
        elif size := self.cancel_runs(request, runs):
            self.message_success(request, ngettext("Cancelled %d run.", "Cancelled %d runs.", size) % size)
        else:
            self.message_warning(request, _("Those runs had already ended or been cancelled."))
        return None

    def cancel_runs(self, request: HttpRequest, runs: list[Run]) -> int:
        """Returns how many this request cancelled. The lock tells them from those of someone else."""
        rows = Run.objects.select_for_update().filter(CANCELLABLE, pk__in=[run.pk for run in runs])
        ours = set(rows.order_by("pk").values_list("pk", flat=True))
        runs = [run for run in runs if run.pk in ours]
        cancel_runs(Run.objects.filter(pk__in=ours), by=request.user.get_username())
        self.log_action(request, runs, _("Cancelled."))
        return len(runs)

    def wake_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require(self.has_run_permission(request))
        run, form = self.get_object_or_404(request, object_id), WakeForm(request.POST or None)
        # An answer must not count for a later question of the job's, which this user has not seen.
        seen = str(run.woken_call)
        if run.has_ended or request.POST.get("seen", seen) != seen:
            is_woken = False
        elif form.is_valid():
            is_woken = api.wake(run, form.cleaned_data["value"], by=request.user.get_username())
        else:
            title, notes = _("Wake this run?"), [run.error] if run.error else []
            about = {"run": run, "item": self.describe_item(request, run), "notes": notes, "seen": seen}
            return self.confirm(request, [run], "wake", title=title, button=_("Wake"), form=form, **about)
        if is_woken:
            self.log_action(request, [run], _("Woken."))
        else:
            self.message_warning(request, _("Nothing was done: it had ended, or someone else had woken it."))
        return self.redirect_to(request, run)

    def retry_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        require(self.has_run_permission(request))
        run = self.get_object_or_404(request, object_id)
        if run.covers == 1 and (last := history.attempts(run)[-1]).pk != run.pk:
            text = _("Nothing was retried, because there is already an attempt %(number)d: %(state)s.")
            self.message_warning(request, text % {"number": last.attempt, "state": outcome(last)})
            return self.redirect_to(request, last)
        try:
            if "quick" in request.POST:
                return self.retry_at_once(request, run, downstream=request.POST["quick"] == "downstream")
            return self.retry_as_planned(request, run)
        except ValidationError as error:
            self.message_error(request, *error.messages)
            return self.redirect_to(request, run)

    def retry_at_once(self, request: HttpRequest, run: Run, *, downstream: bool) -> HttpResponse:
        """For the buttons on a failed run's page. Anything that could surprise shows its plan first."""
        if run.state == State.COMPLETED or run.reason == Reason.CANCELLED or run.covers > 1:
            return HttpResponseRedirect(request.get_full_path())
        wanted = self.get_object_or_404(request, request.POST.get("for_run", str(run.pk)))
        plan = api.plan_retry(run, downstream)
        if plan.blocked_by or Occurrence.of(wanted) not in map(Occurrence.of, plan):
            self.message_warning(request, _("That alone would not be enough, so nothing was retried yet."))
            return HttpResponseRedirect(self.upstream_url(request, wanted))
        return self.redirect_to(request, self.retry_run(request, run, downstream=downstream))

    def retry_as_planned(self, request: HttpRequest, run: Run) -> HttpResponse:
        initial = {"rerun": "on"} if run.state == State.COMPLETED else {"downstream": "on"}
        form = RetryForm(run, request.POST or (request.GET if "count" in request.GET else initial))
        if request.method != "POST":
            title = _("Backfill %d occurrences?") % run.covers if run.covers > 1 else _("Run this again?")
            item = self.describe_item(request, run)
            form.is_valid()
            return self.render(request, "retry", title=title, run=run, item=item, form=form)
        if not form.is_confirmed():
            return self.redirect_to_plan(request, form)
        if run.covers == 1:
            return self.redirect_to(request, self.retry_run(request, run, **form.cleaned_data))
        size = len(form.backfill(by=request.user.get_username()))
        text = ngettext("Backfilled %d run.", "Backfilled %d runs.", size) % size
        self.log_action(request, [run], text)
        self.message_success(request, text)
        return self.redirect_to(request, run)

    def upstream_url(self, request: HttpRequest, run: Run) -> str:
        """The question about retrying this run together with the inputs that it lacks."""
        url = self.get_links(request).url(Run, "retry", run.pk)
        return f"{url}{'&' if '?' in url else '?'}upstream=on&downstream=on&count="

    def retry_run(self, request: HttpRequest, run: Run, **options: bool) -> Run:
        """Makes the next attempt, and returns it. The options are those of `api.retry`."""
        warnings = api.plan_retry(run, **options).warnings
        new = api.retry(run, **options, by=request.user.get_username())
        if new.attempt != run.attempt + 1:
            raise ConcurrentEdit
        chosen = ", ".join(name for name in options if options[name])
        text = (
            _("Retried with %(options)s, as attempt %(number)d.")
            if chosen
            else _("Retried, as attempt %(number)d.")
        )
        self.log_action(request, [run], text % {"options": chosen, "number": new.attempt})
        for warning in warnings:
            self.message_warning(request, warning)
        return new
