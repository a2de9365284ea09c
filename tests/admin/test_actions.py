"""The buttons: what they do, who may press them, and what they leave in the history."""

import re
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
from django.contrib.admin.models import LogEntry
from django.core.exceptions import ValidationError
from django.test import Client

from django_sched import api, limits, testing
from django_sched.admin import TaskAdmin
from django_sched.models import Run, Task
from tests.admin.pages import JOB, Page, add, at_once, declare, staff, url, visit, words

pytestmark = pytest.mark.django_db

EVERYTHING = {"view_task", "add_task", "change_task", "delete_task", "view_run", "view_node"} | {
    "run_task",
    "pause_task",
    "cancel_run",
}


def history():
    return list(LogEntry.objects.order_by("pk").values_list("object_repr", "change_message"))


def act(client, action, *objects, model="task", **more):
    data = {"action": action, "_selected_action": [each.pk for each in objects], "index": 0, **more}
    return client.post(url(f"{model}_changelist"), data, follow=True)


@pytest.mark.parametrize(
    ("name", "permission"),
    [
        ("task_run", "run_task"),
        ("task_pause", "pause_task"),
        ("task_resume", "pause_task"),
        ("task_reset", "change_task"),
        ("run_cancel", "cancel_run"),
        ("run_retry", "run_task"),
    ],
)
def test_a_button_needs_a_post_with_a_token_and_its_own_permission(name, permission):
    run = api.run_now(task := add("task"))
    address = url(name, task if name.startswith("task") else run)
    allowed, strict = staff(permission), Client(enforce_csrf_checks=True)
    strict.cookies = allowed.cookies
    assert staff(*EVERYTHING - {permission}).post(address).status_code == 403
    assert allowed.get(address).status_code in (200, 302)
    assert strict.post(address).status_code == 403
    assert "login" in Client().post(address).url
    assert (Run.objects.get().state, Task.objects.get().enabled, history()) == ("pending", True, [])
    assert "login" not in allowed.post(address).get("Location", "")


def test_every_page_needs_a_permission():
    run, nobody = api.run_now(task := add("task", "@daily")), staff()
    pages = [url(name) for name in ("task_changelist", "task_timeline", "task_preview", "task_add")]
    pages += [url(f"task_{name}", task) for name in ("overview", "change", "backfill", "history")]
    of_runs = [url("run_changelist"), *(url(f"run_{name}", run) for name in ("change", "history"))]
    assert {nobody.get(page).status_code for page in [*pages, *of_runs, url("node_changelist")]} == {403}
    viewer = staff("view_task")
    assert {viewer.get(page).status_code for page in [*of_runs, url("task_backfill", task)]} == {403}
    assert "Run now" not in words(viewer.get(url("task_overview", task)))
    act(viewer, "run_now", task)
    assert Run.objects.count() == 1


def test_runs_cannot_be_edited_even_by_a_superuser(admin_client):
    run = api.run_now(add("task"))
    pages = [url("run_add"), url("run_change", run), url("run_delete", run)]
    assert {admin_client.post(page, {"post": "yes"}).status_code for page in pages} == {403}


def test_support_staff_run_pause_and_resume_from_the_list():
    client, tasks = staff("view_task", "run_task", "pause_task"), [add("a"), add("b")]
    assert "Queued 2 runs" in words(act(client, "run_now", *tasks))
    assert list(Run.objects.values_list("requested_by", flat=True)) == ["staff0", "staff0"]
    assert "Paused 1 task" in words(act(client, "pause", tasks[0]))
    assert "Resumed 1 task" in words(act(client, "resume", *tasks))
    assert history() == [("a", "Ran now."), ("b", "Ran now."), ("a", "Paused."), ("a", "Resumed.")]
    assert "_save" not in client.get(url("task_change", tasks[0])).text


def test_too_many_tasks_are_not_run(admin_client, monkeypatch):
    monkeypatch.setattr(limits, "RUN_SELECTED", 1)
    assert "At most 1" in words(act(admin_client, "run_now", add("a"), add("b")))
    assert not Run.objects.exists()


def test_run_now_leads_to_the_run(admin_client):
    response = admin_client.post(url("task_run", add("task")), {"ignore_prerequisites": ""})
    assert response.url == url("run_change", Run.objects.get(ignore_prerequisites=True, requested_by="admin"))


def test_pausing_a_prerequisite_asks_first(admin_client):
    root = add("root", "@daily")
    add("follower", "@after", after=[root])
    add("mail", "@daily", after=[add("report", "@daily", after=[root])])
    for question in (admin_client.post(url("task_pause", root)), act(admin_client, "pause", root)):
        assert "during the pause: mail, report These will not run during the pause: follower" in words(
            question
        )
    assert api.get_task(root).enabled
    Page(question).press("Pause anyway")
    assert list(Task.objects.filter(enabled=False)) == [root]


def test_cancel_then_retry_with_downstream(world, admin_client):
    root = world.add("root")
    world.add("next", "@after", after=[root])
    run = api.run_now(root)
    world.settle()
    assert "is being stopped" in words(admin_client.post(url("run_cancel", run), follow=True))
    world.settle()
    assert "cancelled by admin" in words(admin_client.get(url("run_change", run)))
    visit(admin_client, "run_change", run).follow("Run it anyway").press("Start 2 runs")
    assert world.history("next") == ["0 prerequisite_failed", "0 pending #2"]
    assert "already an attempt 2" in words(admin_client.post(url("run_retry", run), follow=True))
    assert history() == [(str(run), "Cancelled."), (str(run), "Retried with downstream, as attempt 2.")]


def test_selected_runs_are_cancelled(admin_client):
    runs = [api.run_now(add(name)) for name in "ab"]
    assert "Cancelled 2 runs" in words(act(admin_client, "cancel_selected", *runs, model="run"))
    assert Run.objects.filter(reason="cancelled", cancelled_by="admin").count() == 2


def test_a_backfill_is_counted_before_it_is_made(world, admin_client):
    task = world.add("task", "0 23 * * *", timezone="Asia/Tokyo")
    world.add("next", "@after", after=[task])
    address, days = (
        url("task_backfill", task),
        {"start": "2029-12-01", "end": "2029-12-03", "downstream": "on"},
    )
    counted = words(admin_client.get(address, days))
    assert "6 runs, from 2029-12-01 23:00:00 JST to 2029-12-03 23:00:00 JST: next, task" in counted
    assert "The end is before the start" in words(admin_client.get(address, {**days, "end": "2029-01-01"}))
    assert "Check the year" in words(admin_client.get(address, {**days, "start": "0001-01-01"}))
    assert staff(*EVERYTHING - {"run_task"}).post(address, days).status_code == 403
    assert not Run.objects.exists()
    counted = visit(admin_client, "task_backfill", task).press("Count the runs", days, end="2029-12-02")
    recounted = counted.press("Start 4 runs", end="2029-12-03")
    assert "not the runs that were counted" in recounted.words
    assert not Run.objects.exists()
    recounted.press("Start 6 runs")
    assert Run.objects.filter(trigger="backfill", requested_by="admin").count() == 6
    assert history() == [("task", "Backfilled 2029-12-01 to 2029-12-03: 6 runs.")]


def test_a_declared_task_shows_its_overrides_and_is_reset(admin_client):
    task = add("task", "@daily", timeout="20s", after=[api.Wait(add("first"), "2m")])
    declaration = declare(task)
    add("task", "@hourly", after=[])
    assert "in code overridden: schedule, prerequisites" in words(admin_client.get(url("task_changelist")))
    add("task", "@hourly", timeout="1h")
    api.remove(task)
    page = visit(admin_client, "task_overview", task)
    assert "Schedule Here @hourly In the code @daily" in page.words
    page.press("Reset timeout")
    assert (api.get_task(task).schedule, api.get_task(task).timeout.seconds) == ("@hourly", 20)
    add("task", "@weekly")
    assert "Nothing was reset" in page.press("Reset schedule").words
    question = page.press("Reset all to code")
    admin_client.post(
        question.address,
        {
            **question.fields("Reset to code"),
            "field": re.findall(r'name="field" value="(.*?)"', question.response.text),
        },
    )
    task.refresh_from_db()
    assert (task.schedule, task.dependencies.get().delay, task.enabled) == (
        "@daily",
        timedelta(minutes=2),
        False,
    )
    assert [message for _task, message in history()] == [
        "Reset to code: timeout.",
        "Reset to code: schedule, after.",
    ]
    declaration.retired = True
    declaration.save()
    assert "Retired: it is no longer declared in shop.jobs" in words(
        admin_client.get(url("task_change", task))
    )


@pytest.mark.parametrize(
    ("action", "button", "untouched"),
    [
        ("pause", "Pause", {"enabled": True}),
        ("run_now", "Run now", {"runs": None}),
        ("delete_selected", "Delete 2 tasks", {}),
    ],
)
def test_select_all_acts_on_the_rows_that_the_question_showed(admin_client, action, button, untouched):
    first, leaves = add("first", group="g"), add("leaves", group="g")
    page = visit(admin_client, "task_changelist", group="g")
    question = page.press("Go", action=action, _selected_action=first, select_across="1")
    assert question.links["No, take me back"] == page.address
    add("enters", group="g")
    add(leaves.name, group="")
    question.press(button)
    assert [task.name for task in Task.objects.filter(**untouched)] == ["enters"]


def test_the_pause_question_names_only_tasks_that_have_dependents(admin_client):
    add("next", "@after", after=[needed := add("needed")])
    assert "depend on: needed These" in words(act(admin_client, "pause", needed, add("alone")))


def test_a_run_that_will_be_skipped_is_not_called_queued(admin_client):
    api.run_now(busy := add("busy"))
    page = words(act(admin_client, "run_now", busy, add("free")))
    assert "Queued 1 run" in page
    assert "(“Skip the new run”): busy" in page


def test_resuming_warns_of_a_paused_prerequisite_and_of_a_time_that_has_passed(world, admin_client):
    task = world.add("task", "@daily", enabled=False, after=[world.add("first", enabled=False)])
    past = world.add("past", "@at 2030-01-01 01:00", enabled=False)
    world.advance("2h")
    page = words(act(admin_client, "resume", task, past))
    assert "prerequisites are paused: first" in page
    assert "no fire time to come, so they will not run: past" in page


def test_cancel_asks_first_and_a_second_one_is_not_recorded(world, admin_client):
    run = api.run_now(world.add("task"))
    world.settle()
    question = visit(admin_client, "run_change", run).follow("Cancel run")
    assert not Run.objects.get().cancel_requested
    api.cancel(run, by="someone")
    assert "already been cancelled by someone" in question.press("Yes, cancel it").words
    assert history() == []


def test_an_old_page_does_not_retry_what_has_since_completed(world, admin_client):
    run = api.run_now(world.add("task"))
    world.settle()
    world.finish("task", "error")
    page = visit(admin_client, "run_change", run)
    api.retry(run)
    world.settle()
    world.finish("task")
    later = page.press("Retry")
    assert "already an attempt 2: Completed" in later.words
    assert "Retry" not in visit(admin_client, "run_change", run).buttons
    assert Run.objects.count() == 2
    later.follow("Run again").press("Start 1 run")
    assert Run.objects.count() == 3


def test_a_victim_leads_to_its_cause_and_a_retry_names_paused_followers(world, admin_client):
    root = world.add("root")
    world.add("last", "@after", after=[world.add("middle", "@after", after=[root])])
    paused = world.add("paused", "@after", after=[root])
    api.run_now(root)
    world.settle()
    world.finish("root", "error")
    api.remove(paused)
    page = visit(admin_client, "run_change", world.runs("last")[0])
    assert f"It began with {world.runs('root')[0]}: Raised an error" in page.words
    kinds = {node["name"]: node["kind"] for node in page.response.context["graph"]["nodes"]}
    assert kinds == {"root": "failed", "middle": "blocked", "last": "blocked", "paused": "blocked"}
    assert "It will fail again" in page.follow("Retry with options").words
    assert "paused" in "".join(map(str, page.press("Retry from root").response.context["messages"]))
    assert [len(world.runs(name)) for name in ("root", "middle", "last", "paused")] == [2, 2, 2, 1]


def test_a_refusal_by_the_api_is_a_message_and_leaves_nothing(admin_client, monkeypatch):
    def refuse(self, request, objects, message):
        raise ValidationError("Not today.")

    monkeypatch.setattr(TaskAdmin, "log_action", refuse)
    assert "Not today." in visit(admin_client, "task_overview", add("task")).press("Run now").words
    assert not Run.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_of_simultaneous_retries_one_is_made_and_the_others_are_told():
    add("next", "@after", after=add("root"))
    with mock.patch(JOB, side_effect=ValueError):
        run = testing.run_pipeline("root")["root"]
    pages = [visit(staff(*EVERYTHING), "run_change", run) for _ in range(4)]
    answers = at_once(*(partial(page.press, "Retry with downstream") for page in pages))
    assert sorted(Run.objects.values_list("attempt", flat=True)) == [1, 1, 2, 2]
    assert len(history()) == 1
    told = "already an attempt 2|Attempt 2 at this occurrence has not ended"
    assert sum(bool(re.search(told, answer.words)) for answer in answers) == 3


@pytest.mark.django_db(transaction=True)
def test_of_simultaneous_cancels_one_is_recorded_and_the_others_are_told():
    run = api.run_now(add("task"))
    pages = [visit(staff(*EVERYTHING), "run_cancel", run) for _ in range(4)]
    answers = at_once(*(partial(page.press, "Yes, cancel it") for page in pages))
    who = LogEntry.objects.get().user.username
    assert Run.objects.get().cancelled_by == who
    assert sum(f"already been cancelled by {who}" in answer.words for answer in answers) == 3
