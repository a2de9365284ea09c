"""Opens every page of the admin, and edits each kind of stored thing there."""

import re

from django.contrib import admin
from django.contrib.auth.models import User
from django.test import Client
from django.urls import reverse

from django_sched import api, schedules
from django_sched.models import Calendar, Hold, Run, Task
from tests.admin.pages import visit

MAY_BE_FORBIDDEN = {f"django_sched_{model}_{page}" for model in ("run", "node") for page in ("add", "delete")}


def logged_in():
    client = Client()
    client.force_login(User.objects.create_superuser("admin"))
    return client


def one_of_each_kind(model):
    """Of the rows that are alike, one is enough, and that keeps the test quick."""
    kind_of = {Task: kind_of_task, Run: kind_of_run}.get(model, lambda row: row.pk)
    return list({kind_of(row): row for row in model.objects.order_by("pk")}.values())


def kind_of_task(task):
    edges = tuple(task.dependencies.values_list("on_failure", "needs", "for_each").distinct())
    declared = hasattr(task, "declaration")
    return schedules.kind_of(task.schedule), task.enabled, task.calendar_id, bool(task.tags), declared, edges


def kind_of_run(run):
    shape = map(bool, (run.key, run.parts, run.part is None, run.snoozes))
    return run.state, run.reason, run.trigger, run.waiting_for, *shape


def open_every_page(client):
    """The pages are found in the URL patterns, so a new one is covered at once."""
    for model, model_admin in admin.site._registry.items():
        if model._meta.app_label != "django_sched":
            continue
        rows = [{"object_id": row.pk} for row in one_of_each_kind(model)]
        for pattern in (pattern for pattern in model_admin.get_urls() if pattern.name):
            for kwargs in rows if pattern.pattern.converters else [{}]:
                address = reverse(f"admin:{pattern.name}", kwargs=kwargs)
                status = client.get(address).status_code
                assert status in (200, 302) or (status == 403 and pattern.name in MAY_BE_FORBIDDEN), address


def edit_tasks(client):
    for task in one_of_each_kind(Task):
        before = Task.objects.values().get(pk=task.pk), list(task.dependencies.order_by("pk").values())
        visit(client, "task_change", task).press("Save", tags="edited", priority=7)
        after = Task.objects.values().get(pk=task.pk), list(task.dependencies.order_by("pk").values())
        assert after == (before[0] | {"tags": ["edited"], "priority": 7}, before[1]), task.name
    assert "overridden: tags" in visit(client, "task_changelist", q="declared").words

    report = api.get_task("report")
    visit(client, "task_change", report).press("Save", {"dependencies-0-delay": "3h"})
    assert str(report.dependencies.get().delay) == "3:00:00"


def reset_declarations(client):
    for name in ("declared", "declared follower"):
        page = visit(client, "task_reset", api.get_task(name))
        page.press("Reset to code", field=re.findall(r'name="field" value="(.*?)"', page.response.text))
        assert api.get_task(name).declaration.overridden_fields() == []


def edit_calendars(client):
    for calendar in Calendar.objects.all():
        visit(client, "calendar_change", calendar).press("Save", closed="2030-01-02")
        assert Calendar.objects.get(pk=calendar.pk).closed == "2030-01-02"


def cancel_and_retry(client):
    failed = Run.objects.get(task__name="not yet mailed")
    visit(client, "run_change", failed).press("Retry with downstream")
    assert failed.task.runs.filter(state="pending").exists()

    for run in one_of_each_kind(Run):
        run.refresh_from_db()  # a part ends with its step
        if run.state == "pending":
            visit(client, "run_cancel", run).press("Yes, cancel it")
            assert Run.objects.get(pk=run.pk).reason == "cancelled"


def release(client):
    if Hold.objects.exists():
        visit(client, "node_release").press("Release")
        assert not Hold.objects.exists()


def use_the_admin():
    client = logged_in()
    open_every_page(client)
    for edit in (edit_tasks, reset_declarations, edit_calendars, cancel_and_retry, release):
        edit(client)
