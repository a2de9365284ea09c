"""A task's overview, and the preview that its form shows while it is typed."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from django_sched import schedules
from django_sched.admin import charts, explain, history, preview, task_list
from django_sched.admin.base import SchedAdmin, require
from django_sched.admin.declared import declared
from django_sched.admin.pipeline import impact_of_pausing
from django_sched.admin.standing import standings
from django_sched.models import Run, Task

RECENT = 10


def header(page: SchedAdmin, request: HttpRequest, task: Task, tab: str) -> dict[str, Any]:
    """For the title, buttons and tabs that all of a task's pages have."""
    own = standings([task])[task.pk]
    has_clock = not own.position.problem and task.timing.parse().kind not in ("after", "manual")
    can = {
        "run": page.has_run_permission(request),
        "pause": page.has_pause_permission(request),
        "change": page.has_change_permission(request, task),
        "view_runs": page.admin_site.get_model_admin(Run).has_view_permission(request),
        "backfill": has_clock and page.has_run_permission(request),
    }
    return {
        "title": task.name,
        "subtitle": None,
        "task": task,
        "tab": tab,
        "can": can,
        "standing": own,
        "has_prerequisites": task.dependencies.exists(),
        "declared": declared([task]).get(task.pk),
    }


def stored_preview(task: Task) -> dict[str, Any]:
    return preview.preview(task, dict(task.dependencies.values_list("prerequisite", "delay")))


def overview(page: SchedAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    task, links = page.find_to_view(request, object_id), page.links
    context = header(page, request, task, "overview")
    own, plan = context["standing"], stored_preview(task)
    if schedules.is_after(task.schedule) and task.enabled:
        prerequisites = [pairing.prerequisite for pairing in plan.get("pairings", ())]
        context["needs"] = explain.why_no_occurrence(task, prerequisites, links)
    # An error's first line can hold what the job worked on, so it is for those who may read runs.
    if (
        own.latest
        and context["can"]["view_runs"]
        and (run := task.runs.defer("output", "result").filter(pk=own.latest.pk).first())
    ):
        context["sentence"] = explain.explain(run, links)
    return page.render(
        request,
        "task_overview",
        **context,
        preview=plan,
        next_run=task_list.next_time(own),
        last_result=task_list.last_outcome(own, links),
        usual=history.usual_durations([task.pk]).get(task.pk),
        graph=charts.task_graph(task, links),
        chart=charts.duration_chart(task, links),
        runs=history.light("trigger").filter(task=task).order_by(*history.NEWEST_FIRST)[:RECENT],
    )


def typed_preview(page: SchedAdmin, request: HttpRequest) -> HttpResponse:
    stored = page.find_to_view(request, request.GET["task"]) if request.GET.get("task") else None
    require(bool(stored) or page.has_add_permission(request) or page.has_view_or_change_permission(request))
    task, waits = preview.as_typed(stored, request.GET)
    context = {"preview": preview.preview(task, waits if page.has_view_permission(request) else {})}
    if stored and stored.enabled and "pausing" in request.GET:
        context["impact"] = impact_of_pausing([stored.pk])  # type: ignore[assignment]
    request.current_app = page.admin_site.name
    return TemplateResponse(request, "django_sched/admin/preview.html", context)
