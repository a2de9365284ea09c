"""The pages for a run's own arguments, fan-outs, calendars, tags and the hold."""

from datetime import timedelta
from unittest import mock

import pytest

from django_sched import api
from django_sched.models import Calendar, Hold, Run, Task
from django_sched.models.database import utcnow
from django_sched.testing.calling import call
from tests.admin.pages import JOB, add, finished, part, staff, url, visit, words
from tests.admin.test_edits import REPORT, UPLOAD, new_row

pytestmark = pytest.mark.django_db


def listed(client, model, **query):
    return list(client.get(url(f"{model}_changelist"), query).context["cl"].result_list)


def test_a_date_or_a_list_is_checked_before_the_job_gets_it(admin_client):
    form = visit(admin_client, "task_run_with", api.add("@manual", REPORT, args=["eu"]))
    assert "like this: 2027-03-01" in form.press("Run with these", {"argument-since": "1/5/2027"}).words
    assert 'like this: ["a", 1]' in form.press("Run with these", {"argument-shops": '{"a": 1}'}).words
    form.press("Run with these", {"argument-since": " 2027-01-05 "})
    assert Run.objects.get().kwargs == {"since": "2027-01-05"}


def test_one_run_gets_other_arguments_and_the_task_keeps_its_own(admin_client):
    task = api.add("@manual", REPORT, args=["eu"], kwargs={"days": 3, "title": "x"})
    form = visit(admin_client, "task_run_with", task)
    assert "Passed by position" in form.words
    assert "Enter a whole number" in form.press("Run with these", {"argument-days": "x"}).words
    assert "do not fit" in form.press("Run with these", kwargs='{"odd": 1}').words
    assert not Run.objects.exists()
    page = form.press("Run with these", {"argument-days": "", "argument-draft": "true"})
    assert Run.objects.get().kwargs == {"days": 7, "title": "x", "draft": True}
    assert "draft=true" in page.words
    assert api.get_task(task).kwargs == {"days": 3, "title": "x"}
    api.add("@manual", REPORT, name=task.name, args=["us"])
    assert "have just been changed" in form.press("Run with these").words
    assert staff("view_task", "run_task").get(url("task_run_with", task)).status_code == 403


def test_the_arguments_of_a_run_are_masked_too():
    run = api.run_now(
        api.add("@manual", UPLOAD, kwargs={"host": "example", "password": "x"}), {"password": "hunter2"}
    )
    text = staff("view_run").get(url("run_change", run)).text
    assert "example" in text
    assert "hunter2" not in text


def test_runs_due_later_are_kept_apart(admin_client):
    past = finished(task := add("task"))
    later = api.run_at(task, timedelta(days=3), key="customer 7")
    assert (listed(admin_client, "run"), listed(admin_client, "run", show="later")) == ([past], [later])
    assert listed(admin_client, "task")[0].status.latest == past
    assert "customer 7" in visit(admin_client, "task_overview", task).words
    assert "It is due in 3 days" in visit(admin_client, "run_change", later).words


def test_a_fan_out_is_one_node_that_opens_to_its_parts(world, admin_client):
    source = add("source")
    task = api.add("@after", UPLOAD, name="each", args=["hunter2"], after=[source], for_each=source)
    world.instant["source"], world.results["source"] = "", lambda job: [f"host {n}" for n in range(3)]
    first = api.run_now(source)
    world.settle()
    jobs = {job.key: job for job in world.running.values()}
    world.settle([(jobs["[0]"], ""), (jobs["[2]"], "error")])
    step = task.runs.steps().get()
    nodes = visit(admin_client, "run_change", first).response.context["graph"]["nodes"]
    assert [(node["label"], node["url"]) for node in nodes[1:]] == [
        ("1/3, 1 failed", url("run_change", step))
    ]
    page = visit(admin_client, "run_change", step)
    assert '1 of 3 done, 1 running, 1 failed PartItemStateDuration Part 2 "host 2"' in page.words
    assert listed(admin_client, "run", task=task.pk) == [step]
    assert page.follow("Part 2").follow("See all the parts").address == page.address
    page.follow("Part 2").press("Retry")
    assert [run.part for run in task.runs.filter(attempt=2)] == [2]


def test_the_form_makes_a_fan_out_whose_item_has_no_field(admin_client):
    typed = {"name": "each", "action": UPLOAD, "schedule": "@after", "dependencies-0-for_each": "on"}
    form = visit(admin_client, "task_add").press("Save", typed | new_row(0, source := add("source")))
    assert "argument-host" not in form.fields()
    form.press("Save", {"argument-password": "x"})
    assert (api.get_task("each").for_each, api.get_task("each").kwargs) == (source, {"password": "x"})


def test_a_snoozed_run_says_why_and_when_it_is_called_again(world, admin_client):
    run = api.run_now(add("task"))
    world.settle(beat=True)
    with mock.patch(JOB, side_effect=api.Snooze("5m", "The file is not there yet.")):
        world.pool.finish(run.pk, call)
    world.settle()
    sentence = "Snoozed 1 time. It is called again in 5 min. The file is not there yet."
    assert sentence in visit(admin_client, "run_change", run).words


def test_a_backfill_says_what_would_lack_its_input_and_can_make_it(world, admin_client):
    task = world.add("report", "0 3 * * *", after=[world.add("extract", "0 2 * * *")])
    alone = visit(admin_client, "task_backfill", task).press(
        "Count the runs", start="2029-12-01", end="2029-12-02"
    )
    assert "extract" in " ".join(alone.response.context["form"].plan.warnings)
    alone.press("Count the runs", upstream="on").press("Start 4 runs")
    assert len(world.runs("extract")) == len(world.runs("report")) == 2


def test_a_rerun_repeats_the_runs_that_used_this_one(world, admin_client):
    world.add("next", "@after", after=[root := world.add("root")])
    world.instant = {"root": "", "next": ""}
    run = api.run_now(root)
    world.settle()
    question = visit(admin_client, "run_change", run).follow("Run again")
    question.press("Count the runs", downstream="on").press("Start 2 runs")
    assert len(world.runs("root")) == len(world.runs("next")) == 2


def test_tasks_are_tagged_in_the_form_and_filtered_by_tag(admin_client):
    add("other", tags=["tenant:4"])
    visit(admin_client, "task_change", task := add("task")).press("Save", tags="tenant:42, mail")
    assert listed(admin_client, "task", tag="tenant:42") == [task]
    assert listed(admin_client, "task", tag="tenant") == []
    assert visit(admin_client, "task_overview", task).links["mail"].endswith("?tag=mail")


def test_a_calendar_shows_its_year_and_moves_its_tasks(world, admin_client):
    visit(admin_client, "calendar_add").press("Save", name="Office", country="DE", closed="2030-01-02")
    calendar = Calendar.objects.get()
    typed = {"schedule": "0 9 * * *", "timezone": "UTC", "calendar": calendar.pk}
    assert "UTC) Thu 2030-01-03 09:00" in part(admin_client.get(url("task_preview"), typed), "sched-times")
    visit(admin_client, "task_change", task := world.add("task", "0 9 * * *")).press(
        "Save", calendar=calendar
    )
    assert api.get_task(task).next_run_at.day == 3
    page = visit(admin_client, "calendar_change", calendar)
    assert "Wed 2 Jan: Listed as closed" in page.words
    assert page.follow("Used by 1 task").response.context["cl"].result_list == [task]
    assert "Wed 1 Jan" in page.follow("2031 ›").words  # noqa: RUF001
    api.add_calendar("Office", country="DE", closed=["2030-01-02"], weekdays="mon-sat")
    page.press("Save", closed="2030-01-02..2030-01-04").press("Save")  # the first is a conflict
    assert api.get_task(task).next_run_at.day == 5
    assert "protected" in words(admin_client.post(url("calendar_delete", calendar), {"post": "yes"}))
    assert Task.objects.get().calendar == calendar


def test_the_hold_has_a_button_and_a_banner_on_every_page():
    client, viewer = staff("view_task", "view_node", "hold_scheduler"), staff("view_task", "view_node")
    assert viewer.post(url("node_hold")).status_code == 403
    visit(client, "node_changelist").follow("Hold everything").press("Hold", cause="Moving the database.")
    Task.objects.filter(pk=add("task", "@hourly").pk).update(restarted_at=utcnow() - timedelta(days=1))
    assert visit(viewer, "node_changelist").words.count("Moving the database") == 1
    seen = visit(viewer, "task_changelist")
    assert listed(viewer, "task")[0].status.badge[1] == "On hold"
    assert listed(viewer, "task", status="overdue") == []
    assert "Held by staff0. Moving the database." in seen.words
    assert "Release the hold" not in seen.links
    question = visit(client, "task_timeline").follow("Release the hold")
    api.release()
    api.hold(by="someone")
    question.press("Release").press("Release")
    assert not Hold.objects.exists()


def test_a_second_hold_or_release_changes_nothing_and_says_so(admin_client):
    question = visit(admin_client, "node_hold")
    api.hold(by="someone")
    assert "It was already on hold." in question.press("Hold", cause="Mine").words
    assert Hold.objects.get().by == "someone"

    question = visit(admin_client, "node_release")
    api.release()
    assert "It was not on hold." in question.press("Release").words


def test_a_schedulers_own_address_leads_to_the_list(admin_client):
    address = url("node_changelist") + "leader/change/"
    assert admin_client.get(address).url == url("node_changelist")
    assert admin_client.post(address).status_code == 403
