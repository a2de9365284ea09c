"""A question says what will be done, and its answer does exactly that."""

from datetime import timedelta

import pytest

from django_sched import api
from django_sched.models import Run, Task
from tests.admin.pages import staff, url, visit

TAKES_ITEM = "tests.testapp.jobs.typed.upload"


@pytest.fixture
def fan_out(world):
    """The step of a fan-out over three hosts. The part for the second has failed."""
    source = world.add("source")
    api.add("@after", TAKES_ITEM, name="each", kwargs={"password": "x"}, for_each=source)
    world.results["source"] = lambda job: ["a.example", "b.example", "c.example"]
    world.instant = {"source": "", "each": lambda job: "error" if job.key == "[1]" else ""}
    api.run_now(source)
    world.settle()
    world.instant["each"] = ""
    world.starts.clear()
    return Run.objects.steps().get()


def fail(world, *names):
    world.instant = {task.name: "error" if task.name in names else "" for task in Task.objects.all()}


def last(world, name):
    return world.runs(name)[-1]


@pytest.mark.parametrize(("rerun", "jobs"), [(None, "1 job"), ("on", "3 jobs")])
def test_the_retry_of_a_fan_out_counts_the_jobs_that_it_calls(world, fan_out, admin_client, rerun, jobs):
    question = visit(admin_client, "run_retry", fan_out).press("Count the runs", rerun=rerun)
    assert f"It calls {jobs}." in question.words
    question.press("Start 1 run")
    world.settle()
    assert f"{len(world.starts)} job" in jobs


def test_a_fan_out_whose_list_is_still_to_come_is_not_counted_as_one_job(world, fan_out, admin_client):
    question = visit(admin_client, "run_change", last(world, "source")).follow("Run again")
    words = question.press("Count the runs", downstream="on").words
    assert "It calls 1 job. 1 run of a fan-out also calls one for each item" in words


def test_the_questions_about_a_part_name_its_item(world, fan_out, admin_client):
    part = fan_out.part_runs()[1]
    assert 'Item"b.example"' in visit(admin_client, "run_retry", part).words
    assert 'Item"b.example"' in visit(admin_client, "run_cancel", api.retry(part)).words


def test_the_question_about_waking_a_part_names_its_item(world, fan_out, admin_client):
    world.instant["each"] = "snoozed"
    part = api.retry(fan_out.part_runs()[1])
    world.settle()
    assert 'Item"b.example"' in visit(admin_client, "run_change", part).follow("Wake").words


def test_a_key_and_an_item_that_are_cut_are_whole_on_the_runs_page(world, admin_client):
    key, item = "k" * 150 + " end", "i" * 3000 + " end"
    api.add("@after", TAKES_ITEM, name="each", kwargs={"password": "x"}, for_each=world.add("source"))
    world.instant["source"], world.results["source"], world.workers = "", lambda job: [item, item], 1
    source = api.run_at("source", "1s", key=key)
    world.advance("2s")
    assert key not in visit(admin_client, "run_changelist").words
    assert key in visit(admin_client, "run_change", source).words
    step = visit(admin_client, "run_change", Run.objects.steps().get())
    assert item not in step.words
    for started_or_not in ("Part 0", "Part 1"):
        assert item in step.follow(started_or_not).words


def test_the_question_about_cancelling_a_step_counts_its_parts(world, fan_out, admin_client):
    del world.instant["each"]
    step = api.retry(fan_out, rerun=True)
    world.settle()
    assert "3 of its parts have not ended" in visit(admin_client, "run_cancel", step).words


def test_a_backfill_names_the_zone_in_which_it_takes_the_days(world, admin_client):
    task = world.add("next", "@after", timezone="", after=world.add("a", "0 1 * * *", timezone="Asia/Tokyo"))
    page = visit(admin_client, "task_backfill", task).press(
        "Count the runs", start="2029-12-01", end="2029-12-01"
    )
    assert "on these days, in Asia/Tokyo" in page.words
    assert "for 2029-12-01 01:00:00 JST" in page.words


def test_each_page_of_a_backfill_can_be_reached_with_the_back_button(world, admin_client):
    page = visit(admin_client, "task_backfill", world.add("task", "@daily"))
    counted = page.press("Count the runs", start="2029-12-01", end="2029-12-02")
    recounted = counted.press("Start 2 runs", end="2029-12-03")
    assert {each.response.wsgi_request.method for each in (counted, recounted)} == {"GET"}
    assert "Start 3 runs" in recounted.buttons


def test_missed_occurrences_are_made_up_for_together(world, admin_client):
    world.add("task", "@hourly", catch_up="skip")
    world.instant["task"] = ""
    world.settle()
    world.outage("390m")
    world.settle()
    api.retry(missed := world.runs("task")[0])
    world.settle()
    page = visit(admin_client, "run_change", missed)
    assert "1 of them has completed since." in page.words
    assert "Attempt 2: Completed" not in page.words
    page.follow("Backfill them").press("Start 5 runs")
    world.settle()
    page = visit(admin_client, "run_change", missed)
    assert "6 of them have completed since." in page.words
    assert "Backfill them" not in page.links


def test_a_cancelled_run_is_not_shown_as_failed_and_is_sent_only_after_a_question(world, admin_client):
    run = api.run_at(task := world.add("remind"), timedelta(hours=1), key="order 397")
    world.workers = 0
    world.advance("61m")
    question = visit(admin_client, "run_change", run).follow("Cancel run")
    assert "Scheduled for2030-01-01 01:00:00 UTC Keyorder 397" in question.words
    page = question.press("Yes, cancel it")
    for shown in (page, visit(admin_client, "task_overview", task), visit(admin_client, "run_changelist")):
        assert "sched-badge sched-failed" not in shown.response.text
    assert "sched-badge sched-cancelled" in page.response.text
    assert "Failed" not in page.words
    assert "Retry" not in page.buttons
    assert not visit(admin_client, "task_changelist", status="failing").response.context["cl"].result_list
    admin_client.post(url("run_retry", run), {"quick": "alone"})
    assert task.runs.count() == 1
    question = page.follow("Run it anyway")
    assert "It was cancelled by admin" in question.words
    question.press("Start 1 run")
    assert task.runs.count() == 2


def test_a_retry_names_the_cancelled_followers_that_it_leaves_out(world, admin_client):
    world.add("next", "@after", after=world.add("root"))
    run = api.run_now("root")
    world.settle()
    api.cancel(last(world, "next"))
    world.finish("root", "error")
    page = visit(admin_client, "run_change", run).press("Retry with downstream")
    assert "Cancelled, and so left out: next." in page.words


@pytest.mark.parametrize("start", ["schedule", "one-off"])
def test_running_again_with_upstream_and_rerun_repeats_the_inputs(world, admin_client, start):
    world.add("c", "@after", after=world.add("b", "@after", after=world.add("a", "0 * * * *")))
    fail(world)
    if start == "one-off":
        api.run_at("a", "70m", key="k")
    world.advance("80m")
    run = last(world, "c")
    question = visit(admin_client, "run_change", run).follow("Run again")
    question.press("Count the runs", upstream="on").press("Start 3 runs")
    world.settle()
    again = Run.objects.filter(attempt=2, state="completed", scheduled_for=run.scheduled_for, key=run.key)
    assert again.count() == 3


def test_deleting_a_task_with_its_dependents_reports_them_all(world, admin_client):
    world.add("c", "@after", after=world.add("b", "@after", after=(root := world.add("a"))))
    assert "Deleted 3 tasks." in visit(admin_client, "task_delete", root).press("Delete 3 tasks").words


@pytest.mark.parametrize(
    ("edit", "at"), [({"timezone": "Asia/Tokyo"}, "2030-01-02 00:00"), ({"schedule": "0 5 * * *"}, "05:00")]
)
def test_an_edit_says_that_it_has_moved_the_next_run(world, admin_client, edit, at):
    form = visit(admin_client, "task_change", world.add("task", "0 9 * * *"))
    assert f"The next run has moved: task (from 09:00 UTC to {at} UTC)" in form.press("Save", edit).words
    form = visit(admin_client, "task_change", api.get_task("task"))
    assert "has moved" not in form.press("Save", description="New").words


def test_an_edit_of_a_calendar_names_the_tasks_whose_next_run_it_drops(world, admin_client):
    calendar = api.add_calendar("Office")
    world.add("daily", "0 9 * * *", calendar=calendar)
    world.add("fridays", "0 9 * * FRI", calendar=calendar)
    page = visit(admin_client, "calendar_change", calendar).press("Save", closed="2030-01-01")
    assert "The next run has moved: daily (from 09:00 UTC to 2030-01-02 09:00 UTC)." in page.words


def test_an_edit_of_a_calendar_does_not_repeat_a_run(world, admin_client):
    calendar = api.add_calendar("Office", closed=["2030-01-02"])
    world.add("pay", "0 9 2 * *", calendar=calendar, on_closed_day="previous")
    fail(world)
    world.advance("10h")
    assert world.history("pay") == ["540 completed"]
    page = visit(admin_client, "calendar_change", calendar).press("Save", closed="")
    world.advance("3d")
    assert (world.history("pay"), "has moved" in page.words) == (["540 completed"], False)


def test_a_change_of_zone_says_that_the_task_runs_again_today(world, admin_client):
    task = world.add("task", "0 9 * * *")
    fail(world)
    world.advance("10h")
    page = visit(admin_client, "task_change", task).press("Save", timezone="America/New_York")
    assert "The next run has moved: task (from 2030-01-02 09:00 UTC to 14:00 UTC)" in page.words
    world.advance("5h")
    assert world.history("task") == ["540 completed", "840 completed"]


def test_a_join_with_two_failed_inputs_is_retried_from_both(world, admin_client):
    world.add("join", "@after", after=[world.add("a", "0 * * * *"), world.add("b", "0 * * * *")])
    fail(world, "a", "b")
    world.advance("61m")
    fail(world)
    question = visit(admin_client, "run_change", last(world, "join")).press("Retry from a")
    assert Run.objects.count() == 3
    question.press("Start 3 runs")
    world.settle()
    assert last(world, "join").state == "completed"


def test_when_the_first_cause_is_mended_the_page_leads_to_the_next(world, admin_client):
    world.add("join", "@after", after=[world.add("a", "0 * * * *"), world.add("b", "0 * * * *")])
    world.add("end", "@after", after=world.add("middle", "@after", after="a"))
    fail(world, "a", "b")
    world.advance("61m")
    fail(world)
    api.retry(last(world, "a"), downstream=False)
    world.settle()
    for name, cause in (("join", "b"), ("end", "middle")):
        visit(admin_client, "run_change", last(world, name)).press(f"Retry from {cause}")
        world.settle()
        assert last(world, name).state == "completed"


def test_a_run_whose_input_has_no_run_is_retried_with_upstream(world, admin_client):
    world.add("report", "30 0 * * *", after=world.add("load", "0 12 * * *"))
    fail(world)
    world.advance("40m")
    page = visit(admin_client, "run_change", last(world, "report"))
    assert "Retry" not in page.buttons
    page.follow("Retry with upstream").press("Start 2 runs")
    world.settle()
    assert last(world, "report").state == "completed"


def test_a_retry_is_said_to_fail_again_only_if_it_will(world, admin_client):
    world.add("next", "@after", after=world.add("root"))
    fail(world, "root")
    api.run_now("root")
    world.settle()
    run = last(world, "next")
    assert "It will fail again" in visit(admin_client, "run_retry", run).words
    world.add("next", "@after", after=api.Wait("root", on_failure="skip"))
    assert "It will fail again" not in visit(admin_client, "run_retry", run).words
    visit(admin_client, "run_change", run).press("Retry")
    world.settle()
    assert last(world, "next").state == "completed"


def test_several_tasks_are_tagged_and_untagged_at_once(world, admin_client):
    tasks = [world.add("a", tags=["old", "kept"]), world.add("b")]
    world.add("other")
    chosen = {"action": "tag", "_selected_action": [task.pk for task in tasks]}
    question = visit(admin_client, "task_changelist").press("Go", chosen)
    assert "invisible character" in question.press("Change the tags", add="a\tb").words
    assert "Changed the tags of 2 tasks." in question.press("Change the tags", add="new", remove="old").words
    assert [task.tags for task in Task.objects.tagged("new").order_by("name")] == [["kept", "new"], ["new"]]
    assert "Tag or untag" not in visit(staff("view_task", "run_task"), "task_changelist").words


def test_run_now_asks_for_the_arguments_that_a_task_leaves_to_its_runs(world, admin_client):
    task = api.add("@manual", TAKES_ITEM)
    page = visit(admin_client, "task_overview", task).press("Run now")
    assert ("Run with these" in page.buttons, Run.objects.exists()) == (True, False)
    assert "host" in visit(staff("view_task", "run_task"), "task_overview", task).press("Run now").words
