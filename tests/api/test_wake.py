"""`api.wake` ends a snooze, and tells the job who did so and with what."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.db import connections

from django_sched import api, testing
from django_sched.models.database import utcnow
from django_sched.services.pruning import prune
from tests.testapp.jobs import basic
from tests.waiting import ended, wait_for

JOBS = "tests.testapp.jobs.waking"


@pytest.fixture
def clock(db):
    with testing.Clock() as clock:
        yield clock


def start(how, name="wait", **fields):
    task = api.add("@manual", f"{JOBS}.{name}", **fields)
    return api.run_now(task) if how == "now" else api.run_at(task, "1s", key="order 1")


@pytest.mark.parametrize("how", ["now", "one-off"])
def test_a_wake_ends_the_snooze_and_reaches_the_job(clock, how):
    run = start(how)
    assert clock.advance("1h") == []
    assert api.wake(run, {"ok": True}, by="ann")
    assert not api.wake(run, {"ok": False}, by="bob")
    assert [each.result for each in clock.advance()] == [[{"ok": True}, "ann"]]
    assert not api.wake(run)


def test_a_wake_before_the_start_is_kept_and_does_not_bring_it_forward(clock):
    run = api.run_at(api.add("@manual", f"{JOBS}.wait"), "1h")
    assert api.wake(run, 1)
    assert clock.advance("59m") == []
    assert [each.result for each in clock.advance("1m")] == [[1, ""]]


@pytest.mark.parametrize("how", ["now", "one-off"])
def test_a_wake_while_the_job_runs_ends_its_next_snooze(clock, how):
    start(how, "be_woken_meanwhile")
    assert [each.result for each in clock.advance("2s")] == ["early"]


def test_a_wake_is_for_one_call(clock):
    run = start("now", "snooze_again")
    clock.advance()
    api.wake(run, "first")
    assert [each.result for each in clock.advance("2d")] == [None]


def test_automatic_retries_keep_the_wake_and_a_retry_by_hand_waits_again(clock):
    run = start("now", "fail_when_woken", retries=2, retry_delay="1s")
    clock.advance()
    api.wake(run, "yes")
    attempts = clock.advance("1m")
    assert ["ValueError: yes" in each.error for each in attempts] == [True] * 3
    api.retry(run)
    assert clock.advance("1m") == []
    assert api.wake(run, "again")  # the first attempt stands for the latest
    assert "ValueError: again" in clock.advance()[0].error


@pytest.mark.parametrize("how", ["now", "one-off"])
def test_a_wake_outlasts_an_edit_a_pause_pruning_and_a_restart(db, how):
    with testing.Clock() as clock:
        run = start(how)
        clock.advance("1h")
        api.remove(run.task_id)
        assert api.wake(run, "yes")
        api.add("@manual", f"{JOBS}.wait", name=run.task.name, timeout="1m")
        api.resume(run.task_id)
        prune(now := utcnow() + timedelta(days=90))
    with testing.Clock(now) as clock:
        assert [each.result for each in clock.advance()] == [["yes", ""]]


def test_each_night_needs_an_approval_of_its_own(db):
    with testing.Clock("2030-03-01 00:00Z") as clock:
        approval = api.add("0 2 * * *", f"{JOBS}.wait", timezone="UTC", overlap="allow")
        api.add("@after", f"{JOBS}.charge", name="publish", after=approval, overlap="allow")
        assert clock.advance("2d") == []
        first, second = approval.runs.order_by("scheduled_for")
        api.wake(second)
        assert [each.scheduled_for for each in clock.advance("1h")] == [second.scheduled_for] * 2
        assert not api.wake(second)
        assert api.wake(first)


def test_a_part_is_woken_alone_and_its_step_not_at_all(clock):
    source = api.add("@manual", basic.echo, args=[["a", "b"]])
    step = api.add("@after", f"{JOBS}.wait_for_item", for_each=source)
    api.run_now(source)
    clock.advance()
    with pytest.raises(ValidationError, match="parts"):
        api.wake(step.runs.get(part=None))
    assert api.wake(step.runs.get(part=1), "yes")
    assert [(each.part, each.result) for each in clock.advance()] == [(1, ["yes", ""])]


def test_of_people_who_wake_at_once_exactly_one_decides(transactional_db):
    with testing.Clock() as clock:
        run, together = start("now"), threading.Barrier(4)
        clock.advance()

        def wake(number):
            together.wait()
            try:
                return api.wake(run, number)
            finally:
                connections.close_all()

        with ThreadPoolExecutor(4) as people:
            answers = list(people.map(wake, range(4)))
        assert answers.count(True) == 1
        assert [each.result for each in clock.advance()] == [[answers.index(True), ""]]


def test_a_wake_that_comes_too_late_does_not_change_what_a_retry_gets(clock):
    run = start("now", "be_contradicted", retries=1, retry_delay="1s")
    clock.advance()
    api.wake(run, "no")
    assert ["ValueError: no" in each.error for each in clock.advance("1m")] == [True] * 2


@pytest.mark.parametrize("value", [{1, 2}, float("nan"), "a\0", "x" * 300_000], ids=range(4))
def test_a_value_that_cannot_be_stored_is_refused(clock, value):
    run = start("now")
    with pytest.raises(ValidationError, match="value"):
        api.wake(run, value)
    assert api.wake(run)


@pytest.mark.parametrize("executor", ["default", "shared"])
def test_no_wake_is_lost_however_it_falls(runscheduler, executor):
    runscheduler()
    task = api.add("@manual", f"{JOBS}.wait_slowly", executor=executor)
    runs = [api.run_at(task, "1ms") for _ in range(30)]
    wait_for(task.runs.filter(state="running").exists)
    assert all(api.wake(run, number) for number, run in enumerate(runs))
    assert [ended(run).result for run in runs] == [[number, ""] for number in range(30)]


@pytest.mark.parametrize("how", ["now", "one-off"])
def test_a_retry_gets_each_wake_that_its_failed_attempt_was_owed_in_turn(clock, how):
    run = start(how, "need_two_wakes", retries=1, retry_delay="1m")
    clock.advance("1s")
    api.wake(run, "first")
    assert [each.reason for each in clock.advance()] == ["error"]
    assert not api.wake(run, "third")
    assert [(each.result, each.snoozes) for each in clock.advance("5m")] == [("second", 1)]
