"""Running, pausing, resuming, backfilling and resetting tasks: one from its page, or many from the list."""

from collections.abc import Collection
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from django_sched import api, declarations, limits
from django_sched.admin.base import SchedAdmin, require
from django_sched.admin.forms import BackfillForm
from django_sched.admin.pipeline import impact_of_pausing
from django_sched.admin.task_pages import header
from django_sched.display import exact
from django_sched.models import Run, Task


def _start(
    page: SchedAdmin, request: HttpRequest, tasks: Collection[Task], *, alone: bool = False
) -> list[Run]:
    runs = [api.run_now(task, ignore_prerequisites=alone, by=request.user.get_username()) for task in tasks]
    page.record(request, tasks, _("Ran now, ignoring prerequisites.") if alone else _("Ran now."))
    return runs


def run_one(page: SchedAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    require(page.has_run_permission(request))
    [run] = _start(
        page, request, [page.find(request, object_id)], alone="ignore_prerequisites" in request.POST
    )
    return page.show_run(request, run)


@admin.action(description=gettext_lazy("Run selected tasks now"), permissions=["run"])
def run_now(page: Any, request: HttpRequest, queryset: QuerySet[Task]) -> None:
    tasks = queryset[: limits.RUN_SELECTED + 1]
    if len(tasks) > limits.RUN_SELECTED:
        text = _("At most %d tasks can be run at once. Select fewer.") % limits.RUN_SELECTED
        page.message_user(request, text, messages.ERROR)
        return
    size = len(_start(page, request, tasks))
    page.message_user(request, ngettext("Queued %d run.", "Queued %d runs.", size) % size, messages.SUCCESS)


@admin.action(description=gettext_lazy("Pause selected tasks"), permissions=["pause"])
def pause(page: Any, request: HttpRequest, queryset: QuerySet[Task]) -> HttpResponse | None:
    """Asks first if other tasks would suffer."""
    tasks = list(queryset.filter(enabled=True).only("name"))
    if "confirmed" not in request.POST and (impact := impact_of_pausing([task.pk for task in tasks])):
        posted = [pair for pair in request.POST.lists() if pair[0] != "csrfmiddlewaretoken"]
        title = ngettext("Pause this task?", "Pause these tasks?", len(tasks))
        question: HttpResponse = page.render(
            request, "pause", title=title, tasks=tasks, impact=impact, posted=posted
        )
        return question
    size = api.remove_all(queryset)
    page.record(request, tasks, _("Paused."))
    page.message_user(request, ngettext("Paused %d task.", "Paused %d tasks.", size) % size, messages.SUCCESS)
    return None


@admin.action(description=gettext_lazy("Resume selected tasks"), permissions=["pause"])
def resume(page: Any, request: HttpRequest, queryset: QuerySet[Task]) -> None:
    paused = list(queryset.filter(enabled=False).only("name"))
    size = api.resume_all(queryset, retired=len(paused) == 1)
    left = set(queryset.filter(enabled=False).values_list("pk", flat=True))
    page.record(request, [task for task in paused if task.pk not in left], _("Resumed."))
    if left:
        page.message_user(request, _("Retired tasks are resumed only one at a time."), messages.WARNING)
    page.message_user(
        request, ngettext("Resumed %d task.", "Resumed %d tasks.", size) % size, messages.SUCCESS
    )


def switch_one(action: Any, page: SchedAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    require(page.has_pause_permission(request))
    task = page.find(request, object_id)
    question: HttpResponse | None = action(page, request, Task.objects.filter(pk=task.pk))
    return question or page.show_task(task)


def reset(page: SchedAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    task = page.find_to_view(request, object_id)
    require(page.has_change_permission(request, task))
    try:
        if names := declarations.reset(task):
            page.record(request, [task], _("Reset to code: %s.") % ", ".join(names))
        page.message_user(request, _("The task now has the values in the code."), messages.SUCCESS)
    except ValidationError as error:
        page.refuse(request, error)
    return page.show_task(task)


def backfill(page: SchedAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    """A GET with a range counts the runs; a POST makes them."""
    require(page.has_run_permission(request))
    task = page.find_to_view(request, object_id)
    posted = request.method == "POST"
    form = BackfillForm(request.POST if posted else request.GET or None)
    runs = None
    if form.is_valid():
        try:
            runs = api.backfill(task, **form.cleaned_data, dry_run=not posted, by=request.user.get_username())
        except ValidationError as error:
            form.add_error(None, error.messages)
    if posted and runs is not None:
        text = ngettext(
            "Backfilled %(start)s to %(end)s: %(size)d run.",
            "Backfilled %(start)s to %(end)s: %(size)d runs.",
            len(runs),
        ) % {**form.cleaned_data, "size": len(runs)}
        page.record(request, [task], text)
        page.message_user(request, text, messages.SUCCESS)
        return HttpResponseRedirect(page.links.task_url(task.pk))
    plan = None
    if runs is not None:
        times = sorted(run.scheduled_for for run in runs)
        ends = [exact(at, task.timing.parse().zone) for at in times[:1] + times[-1:]]
        plan = {"size": len(runs), "others": sum(run.task_id != task.pk for run in runs), "ends": ends}
    return page.render(request, "backfill", **header(page, request, task, "backfill"), form=form, plan=plan)
