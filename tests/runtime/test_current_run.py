"""What a job learns of its run in pipelines, fan-outs and one-off runs, as the test helpers run them."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connections
from django.db.backends.signals import connection_created

from django_sched import api, testing
from django_sched.executors.execute import execute_async
from django_sched.runtime import context
from tests.executors.pools import job

START = datetime(2030, 1, 1, tzinfo=UTC)  # a Tuesday


def day(time):
    return time and f"{time:%d %H:%M}"


def echo(value=None):
    if value == "fail":
        raise OSError("down")
    return value


def when():
    return day(api.current_run().scheduled_for)


def period():
    run = api.current_run()
    return [*map(day, run.interval), day(run.last_success)]


async def period_async():
    return period()


def part(item):
    run = api.current_run()
    if item == "skip":
        raise api.Skip("Not this one.")
    return [echo(item), run.part, run.key]


def inputs():
    run = api.current_run()
    return {
        name: [each.state, each.reason, run.results.get(name)] for name, each in run.prerequisites.items()
    }


def snooze_twice():
    if (snoozes := api.current_run().snoozes) < 2:
        raise api.Snooze("1h", "No file yet.")
    return snoozes


def remind_again(days):
    api.run_at(api.current_run().task_name, timedelta(days=days), key="next")


@pytest.fixture(autouse=True)
def project(db, settings):
    settings.TIME_ZONE = "UTC"
    settings.SCHED = {"ALLOWED_ACTIONS": [f"{__name__}.*"]}


@pytest.mark.parametrize("action", [period, period_async])
def test_the_interval_follows_the_schedule_and_last_success_ignores_one_off_runs(action):
    with testing.Clock(START) as clock:
        api.add("0 2 * * *", action, name="nightly")
        api.add("@after", action, name="follower", after="nightly")
        clock.advance("3h")
        api.run_at("nightly", timedelta(hours=1))
        results = [run.result for run in clock.advance("1d")]
    assert results == [["01 02:00", "01 04:00", "01 02:00"]] * 2 + [["01 02:00", "02 02:00", "01 02:00"]] * 2


def test_the_interval_spans_closed_days():
    api.add_calendar("office")
    with testing.Clock(START + timedelta(days=4)) as clock:
        api.add("0 2 * * *", period, calendar="office")
        assert [run.result for run in clock.advance("3d")] == [["04 02:00", "07 02:00", None]]


def test_a_task_without_fire_times_has_no_start_of_its_interval():
    assert testing.run(api.add("@manual", period)).result[0] is None


@pytest.mark.parametrize(
    ("items", "results"),
    [
        ([], []),
        (["a", "skip"], [["a", 0, "[0]"], None]),
        (list(range(12)), [[number, number, f"[{number}]"] for number in range(12)]),
    ],
)
def test_a_fan_out_gives_its_results_in_the_order_of_the_items(items, results):
    api.add("@daily", echo, name="source", args=[items])
    api.add("@after", part, name="each", after="source", for_each="source")
    api.add("@after", inputs, name="sum", after="each")

    runs = testing.run_pipeline("each")

    assert runs["sum"].result == {"each": ["completed", "", results]}
    assert (runs["each"].part, runs["each"].part_runs().count()) == (None, len(items))


def test_a_fan_out_cannot_run_alone():
    api.add("@daily", echo, name="source", args=[[1]])
    api.add("@after", part, name="each", after="source", for_each="source")
    assert testing.run("each").reason == "bad_list"


def test_needing_all_gives_a_list_oldest_first():
    with testing.Clock(START) as clock:
        api.add("0 4,12,20 * * *", when, name="load")
        api.add("0 21 * * *", inputs, name="report", after=api.Wait("load", needs="all"))
        report = clock.advance("2d")[-1]
    assert report.result == {"load": ["completed", "", ["02 04:00", "02 12:00", "02 20:00"]]}


@pytest.mark.parametrize("value", ["fail", 1])
def test_a_failure_handler_sees_how_each_prerequisite_ended(value):
    api.add("0 2 * * *", echo, name="first", args=[value])
    api.add("0 3 * * *", echo, name="second", args=[2])
    api.add(
        "@after",
        inputs,
        name="handler",
        after=[api.Wait(each, on_failure="only") for each in ("first", "second")],
    )

    handler = testing.run_pipeline("first")["handler"]

    if value == "fail":
        assert handler.result == {"first": ["failed", "error", None], "second": ["completed", "", 2]}
    else:
        assert handler.reason == "nothing_failed"
    assert testing.run("handler").result == {"first": ["missing", "", None], "second": ["missing", "", None]}


def test_snoozes_pass_in_simulated_time():
    task = api.add("@manual", snooze_twice)
    assert testing.run(task).result == 2
    with testing.Clock(START) as clock:
        run = api.run_now(task)
        assert clock.advance("119m") == []
        assert clock.advance("1m") == [run]


def test_a_snoozed_run_has_its_sentence_until_it_is_called_again():
    with testing.Clock(START) as clock:
        run = api.run_now(api.add("@manual", snooze_twice))
        clock.advance("1m")
        run.refresh_from_db()
        assert (run.state, run.error) == ("pending", "No file yet.")
        assert [run.error for run in clock.advance("2h")] == [""]


def test_a_run_takes_arguments_and_leaves_later_one_off_runs_to_the_clock():
    task = api.add("@manual", remind_again, kwargs={"days": 1})
    with testing.Clock(START) as clock:
        assert testing.run(task, {"days": 3}).kwargs == {"days": 3}
        assert task.runs.get(state="pending").scheduled_for == START + timedelta(days=3)
        assert [day(run.scheduled_for) for run in clock.advance("4d")] == ["04 00:00", "05 00:00"]


def test_a_one_off_run_that_is_soon_due_is_left_to_the_clock_too():
    task = api.add("@manual", echo)
    soon = api.run_at(task, timedelta(minutes=5))
    testing.run(task)
    assert task.runs.get(state="pending") == soon


def test_a_fake_run_has_every_attribute():
    failed = testing.Prerequisite("failed", "timeout")
    with testing.FakeRun(interval=(START, "2030-01-02 00:00"), results={"a": 1}, prerequisites={"b": failed}):
        assert period() == ["01 00:00", "02 00:00", None]
        assert when() == "02 00:00"
        assert inputs() == {"a": ["completed", "", 1], "b": ["failed", "timeout", None]}
    with testing.FakeRun(part=3, key="[3]", snoozes=2):
        assert (part("x"), snooze_twice()) == (["x", 3, "[3]"], 2)


@pytest.mark.django_db(transaction=True)
def test_the_jobs_on_a_shared_loop_read_through_one_connection():
    task, opened = api.add("0 2 * * *", period_async), []
    jobs = [job("", action=task.action, task_id=task.pk, attempt=number + 1) for number in range(20)]
    for each in jobs:
        task.runs.create(pk=each.run_id, scheduled_for=each.scheduled_for, attempt=each.attempt)

    def note(**kwargs):
        opened.append(1)

    async def main():
        return await asyncio.gather(*map(execute_async, jobs))

    connection_created.connect(note)
    try:
        assert {outcome.result for outcome in asyncio.run(main())} == {'["09 02:00", "10 00:00", null]'}
    finally:
        context._shared_thread.submit(connections.close_all).result()
    assert len(opened) == 1
