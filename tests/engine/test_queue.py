"""Runs that wait as only rows: their order, their locks and rates, and how little memory they take."""

import json
from datetime import timedelta
from unittest import mock

import pytest
from django.db import connections
from django.test.utils import CaptureQueriesContext

from django_sched import api
from django_sched.api import Wait
from django_sched.db import Stale
from django_sched.db.runs import RunStore
from django_sched.db.sql import Sql
from django_sched.engine import backlog, run_queue
from django_sched.engine.runner import Runner
from django_sched.models import Run, SetAside, Task
from django_sched.models.command import notify
from django_sched.models.database import alias
from tests.world import JOB

NOW = timedelta(0)
CHARGE = "tests.testapp.jobs.basic.for_customer"


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(backlog, "PAGE", 10)
    monkeypatch.setattr(backlog, "NEWEST", 2)
    monkeypatch.setattr(run_queue, "MOST_IN_LANE", 10)


def add(name, **fields):
    return api.add("@manual", CHARGE, name=name, **fields)


def enqueue(task, *customers, **options):
    return api.enqueue_many(task, [{"customer": customer} for customer in customers], **options)


def started(world):
    return [json.loads(job.kwargs).get("customer") for job in world.starts]


def in_memory(world):
    return len(world.planner.queue.runs)


def waits(task):
    return sorted(task.runs.filter(state="pending").values_list("waiting_for", flat=True))


def test_the_highest_priority_goes_first_from_behind_a_pile_and_then_the_oldest(world):
    task, world.workers = add("a"), 0
    enqueue(task, *range(100))
    world.advance("1s")
    enqueue(task, "low", priority=-1), enqueue(task, "high", priority=5)
    world.settle()
    assert in_memory(world) <= 17

    world.workers, world.instant["a"] = 1, ""
    world.settle()

    assert started(world) == ["high", *range(100), "low"]


@pytest.mark.parametrize("reason", ["snoozed", "error"])
def test_runs_that_snooze_or_wait_for_a_retry_take_no_memory_nor_do_their_followers(world, reason):
    task = add("a", retries=1, retry_delay="1m")
    follower = api.add("@after", JOB, name="b", after=task)
    enqueue(task, *range(50))
    world.instant = {"a": reason, "b": ""}
    world.settle()
    assert (len(world.starts), in_memory(world)) == (50, 0)
    assert waits(follower) == ["prerequisite"] * 50

    world.instant["a"] = ""
    enqueue(task, "new")
    world.settle()
    assert follower.runs.completed().count() == 1
    world.replace_scheduler()
    world.advance("80s")

    assert follower.runs.completed().count() == 51
    assert max(
        b.started_at - task.runs.filter(key=b.key).latest("attempt").finished_at for b in follower.runs.all()
    ) < timedelta(seconds=1)


def test_a_follower_that_is_only_a_row_hears_that_its_input_was_cancelled(world):
    follower = api.add("@after", JOB, name="b", after=(task := add("a")))
    [run] = enqueue(task, 1)
    world.instant["a"] = "snoozed"
    world.settle()

    api.cancel(run)
    world.settle()

    assert follower.runs.get().reason == "prerequisite_failed"


def test_a_follower_that_is_only_a_row_keeps_its_limit(world):
    follower = api.add("@after", JOB, name="b", after=Wait(task := add("a"), delay="150s"))
    enqueue(task, 1)
    world.instant["a"] = "snoozed"

    world.advance("149s")
    assert follower.runs.get().state == "pending"
    world.advance("2s")
    assert follower.runs.get().reason == "wait_timeout"


def test_followers_that_fall_behind_go_back_to_being_rows(world, settings):
    settings.SCHED = {"GROUP_LIMITS": {"slow": 1}}
    follower = api.add("@after", JOB, name="b", after=(task := add("a")), group="slow")
    enqueue(task, *range(100))
    world.instant["a"] = ""
    world.settle()
    assert (task.runs.completed().count(), in_memory(world) < 30) == (100, True)

    world.instant["b"] = ""
    world.settle()
    assert follower.runs.completed().count() == 100


def test_followers_and_fan_outs_cost_no_query_for_each_run(world, monkeypatch):
    monkeypatch.setattr(backlog, "PAGE", 500)
    monkeypatch.setattr(run_queue, "MOST_IN_LANE", 1_000)
    step = api.add("@after", JOB, name="step", after=Wait(task := add("a"), for_each=True))
    total = api.add("@after", JOB, name="total", after=step)
    world.workers, world.instant = 1_000, dict.fromkeys(["a", "step", "total"], "")
    world.results["a"] = lambda job: [1, 2]
    enqueue(task, *range(200))

    with (
        mock.patch.object(Sql, "_texts", autospec=True, side_effect=Sql._texts) as texts,
        CaptureQueriesContext(connections[alias()]) as orm,
    ):
        world.settle()

    assert total.runs.completed().count() == 200
    by_hand = [call for call in texts.call_args_list if call.args[2] is None or call.args[2]]
    assert len(by_hand) + len(orm) < 200


def test_a_follower_waits_while_its_input_is_paused(world):
    step = api.add("@after", JOB, name="step", after=Wait(task := add("a"), for_each=True))
    total = api.add("@after", JOB, name="total", after=step)
    world.instant, world.results["a"] = {"a": "", "total": ""}, lambda job: [1, 2, 3]
    world.workers = 1
    enqueue(task, 1)
    world.settle()

    api.remove(step)
    world.instant["step"] = ""
    world.advance("1h")
    assert total.runs.get().state == "pending"
    api.resume(step)
    world.settle()

    assert total.runs.get().state == "completed"


def test_a_run_waits_for_the_running_one_with_its_key(world):
    task = add("a")
    first = api.run_at(task, NOW, kwargs={"customer": "old"}, key="k")
    world.advance("1s")
    second = api.run_at(task, NOW, kwargs={"customer": "new"}, key="k")
    world.settle(beat=True)
    world.turn(beat=True)
    second.refresh_from_db()
    assert (started(world), second.waiting_for, second.cause_run_id) == (["old"], "turn", first.pk)

    world.finish("a")
    assert started(world) == ["old", "new"]


def test_a_run_that_is_refused_holds_up_only_itself(world, caplog):
    bad, *_others = enqueue(task := add("a", lock="all"), *range(5))
    claim, world.instant["a"] = RunStore.claim, ""

    def refuse(self, batch, runs, now):
        if bad.pk in [run.id for run in runs]:
            raise ValueError("refused") if self.sql.lock_wait == 0 else Stale
        claim(self, batch, runs, now)

    with mock.patch.object(RunStore, "claim", refuse):
        world.settle()
    assert (started(world), SetAside.objects.count()) == ([1, 2, 3, 4], 0)
    assert f"Run {bad.pk} is held back" in caplog.text
    world.advance("2s")
    assert task.runs.completed().count() == 5


def test_a_task_set_aside_by_a_commit_that_got_no_answer_comes_back(world):
    world.settle()
    SetAside.objects.create(task=add("a"), cause="gone", since=world.now)
    world.turn(roll_back=True)

    world.advance("1s")

    assert not SetAside.objects.exists()


def test_a_run_cancelled_after_a_claim_that_got_no_answer_never_starts(world):
    world.settle()
    run = api.run_at(world.add("a"), NOW)
    with mock.patch.object(Runner, "dispatch", side_effect=Stale):  # the commit has gone through
        assert not world.try_turn()
    assert api.cancel(run).state == "running"

    world.loop.runner.doubt()
    world.advance("1s")

    run.refresh_from_db()
    assert (world.starts, run.reason) == ([], "cancelled")


# Locks.


def test_runs_with_one_lock_go_one_at_a_time_oldest_first_across_tasks_and_a_takeover(world):
    tasks = [add(name, lock="customer:{customer}", priority=n) for n, name in enumerate("ab")]
    world.workers, runs = 0, []
    for number in range(30):
        runs += enqueue(tasks[number % 3 == 0], 7)
        world.set_clock(world.now + timedelta(seconds=1))
    world.workers = 8
    world.settle()
    assert (waits(tasks[0]), in_memory(world)) == (["lock"] * 20, 1)

    for number in range(30):
        [job] = world.running.values()
        if number == 10:
            world.workers = 0
        world.finish(job.task_name)
        if number == 10:
            world.replace_scheduler()
            world.workers = 8
            world.settle()

    assert [job.run_id for job in world.starts] == [run.pk for run in runs]


def test_a_new_run_is_found_before_the_pile_that_waits_for_a_lock_has_been_passed(world):
    enqueue(task := add("a", lock="{customer}"), *[7] * 500)
    world.set_clock(world.now + timedelta(seconds=1))
    enqueue(task, 8)

    for _ in range(6):
        world.turn()

    assert started(world) == [7, 8]
    assert waits(task).count("lock") < 100


@pytest.mark.parametrize("reason", ["snoozed", "error"])
def test_a_run_that_snoozes_or_waits_for_a_retry_gives_up_its_lock(world, reason):
    enqueue(add("a", lock="x", retries=1, retry_delay="1m"), 1, 2)
    world.settle()
    world.finish("a", reason)
    world.advance("2m")
    assert started(world) == [1, 2]

    world.finish("a")
    assert started(world) == [1, 2, 1]


def test_a_paused_tasks_run_does_not_hold_up_its_lock(world):
    first, second = add("a", lock="x"), add("b", lock="x")
    enqueue(first, 1, 2), enqueue(second, 3)
    world.settle()
    api.remove(first)
    world.instant = {"a": "", "b": ""}
    world.settle()
    assert started(world) == [1, 3]

    api.resume(first)
    world.settle()
    assert started(world) == [1, 3, 2]


def test_scheduled_runs_and_parts_take_locks_too(world):
    source = world.add("source", "@hourly")
    api.add("@after", CHARGE, name="step", after=Wait(source, for_each=True), lock="{customer}")
    nightly = api.add("1 * * * *", CHARGE, name="other", kwargs={"customer": 1}, lock="{customer}")
    world.instant["source"], world.results["source"] = "", lambda job: [1, 2, 1]
    world.advance("30m")
    world.finish("other")
    world.advance("32m")
    world.turn(beat=True)
    assert (sorted(job.key for job in world.running.values()), waits(nightly)) == (["[0]", "[1]"], ["lock"])

    world.instant |= {"step": "", "other": ""}
    world.settle()
    assert [(job.task_name, job.key) for job in world.starts[-2:]] == [("step", "[2]"), ("other", "")]


def test_a_run_whose_lock_cannot_be_filled_says_so(world):
    api.run_now(task := world.add("a"))
    Task.objects.update(lock="{missing}")
    world.settle()
    assert (task.runs.get().reason, task.runs.get().error) == (
        "bad_action",
        "The task's lock needs a value for missing.",
    )


def test_the_job_of_a_deleted_task_keeps_its_lock_until_it_has_stopped(world):
    enqueue(first := add("a", lock="x"), 1), enqueue(add("b", lock="x"), 2)
    world.settle()
    first.delete()
    for _ in range(3):
        world.turn()
    assert started(world) == [1]
    world.settle()
    assert started(world) == [1, 2]


# Rates.


def most_in_a_window(runs, seconds):
    times = sorted(run.started_at for run in runs if run.started_at)
    return max(sum(at <= other < at + timedelta(seconds=seconds) for other in times) for at in times)


def test_a_rate_counts_every_start_in_any_window_across_tasks_retries_and_a_takeover(world, settings):
    settings.SCHED = {"RATE_LIMITS": {"psp": "5/10s"}}
    world.replace_scheduler()
    tasks = [add(name, group="psp", retries=1, retry_delay="1s") for name in "ab"]
    world.instant = {"a": lambda job: "error" if job.attempt == 1 else "", "b": "", "c": ""}
    enqueue(tasks[0], 0, 1)
    world.advance("7s")
    enqueue(tasks[1], *range(30)), enqueue(add("c"), "unrelated")
    world.advance("1s")
    world.turn(beat=True)
    assert (len(world.starts), "rate" in waits(tasks[1]), in_memory(world) <= 15) == (6, True, True)

    world.replace_scheduler()
    world.advance("65s")

    limited = Run.objects.filter(task__in=tasks)
    assert (limited.ended().count(), most_in_a_window(limited, 10)) == (34, 5)


def test_a_run_that_was_sent_counts_for_its_rate_until_a_window_after_its_claim(world, settings):
    settings.SCHED = {"RATE_LIMITS": {"psp": "2/s"}, "EXECUTORS": {"far": {"BACKEND": "celery"}}}
    enqueue(task := add("a", group="psp", executor="far"), *range(5))
    world.advance("1m")
    assert len(world.messages) == 2

    task.runs.exclude(sent_at=None).update(state="running", owner="far", started_at=world.now)
    notify(runs=[run_id for _executor, run_id in world.messages])
    world.advance("900ms")
    assert len(world.messages) == 2
    world.advance("200ms")
    assert len(world.messages) == 4


def test_a_queued_snooze_made_while_the_clock_was_ahead_lasts_only_as_long_as_was_asked(world):
    true_time = world.now
    enqueue(add("a"), 1)
    world.settle()
    world.set_clock(true_time + timedelta(days=30))
    world.finish("a", "snoozed")

    world.set_clock(true_time)
    world.advance("61s")

    assert world.names_running() == ["a"]
