"""Dependencies, through the real planner. Histories are in minutes since the start."""

from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError

from django_sched import api
from django_sched.api import Wait
from django_sched.db import Store
from django_sched.db.dependencies import DependencyResolver
from django_sched.engine import due
from django_sched.models import Run, Task
from tests.world import JOB, START

MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize(
    ("reason", "on_failure", "result"),
    [
        ("", "stop", "running"),
        ("", "skip", "running"),
        ("error", "stop", "prerequisite_failed"),
        ("error", "skip", "running"),
        ("bad_action", "skip", "prerequisite_missing"),
    ],
)
def test_how_the_prerequisite_ends_settles_the_edge(world, reason, on_failure, result):
    world.add("b", "@hourly", after=Wait(world.add("a", "@hourly"), on_failure=on_failure))
    world.advance("1h")
    assert world.history("b") == ["60 pending"]
    world.finish("a", reason)
    assert world.history("b") == [f"60 {result}"]
    assert world.runs("b")[0].used == [world.runs("a")[0].pk]


@pytest.mark.parametrize(
    "change", [{"enabled": False}, {"schedule": "nonsense"}, {"ends_at": START + 90 * MINUTE}]
)
@pytest.mark.parametrize("on_failure", ["stop", "skip"])
def test_an_earlier_success_does_not_stand_in_for_a_missing_prerequisite(world, change, on_failure):
    world.add("b", "@hourly", after=Wait(world.add("a", "@hourly"), on_failure=on_failure))
    world.instant = {"a": "", "b": ""}
    world.advance("1h")
    Task.objects.filter(name="a").update(**change)
    world.advance("1h")
    assert world.history("b") == ["60 completed", "120 prerequisite_missing"]


@pytest.mark.parametrize(
    "fields", [{"schedule": "@at 2030-01-01 00:05"}, {"schedule": "*/5 * * * *", "once": True}]
)
def test_a_completed_one_off_stays_completed(world, fields):
    setup = world.add("a", **fields)
    world.add("b", "@hourly", after=setup)
    world.instant = {"a": "", "b": ""}
    world.advance("1h")
    api.remove(setup)
    world.advance("1h")
    assert world.history("b") == ["60 completed", "120 completed"]


def test_the_default_wait_ends_before_the_next_occurrence_a_minute_later(world):
    world.add("b", "* * * * *", after=world.add("a", "* * * * *", overlap="allow"))
    world.advance("3m")
    assert world.history("b") == ["1 wait_timeout", "2 wait_timeout", "3 pending"]
    assert world.runs("b")[0].error == "Waited 1 min for a, which was still running."


def test_a_dependent_waits_through_retries(world):
    world.add("b", "@hourly", after=Wait(world.add("a", "@hourly", retries=1), delay="10m"))
    world.advance("1h")
    world.finish("a", "error")
    world.advance("1m")
    assert world.history("b") == ["60 pending"]
    world.finish("a")
    assert world.runs("b")[0].used == [world.runs("a")[1].pk]
    assert world.names_running() == ["b"]


def test_a_dependent_waits_for_the_first_run_ever(world):
    world.add("b", "@hourly", after=Wait(world.add("a", "5 1 * * *"), delay="10m"))
    world.instant["a"] = ""
    world.advance("65m")
    assert world.history("b") == ["60 running"]


def test_time_without_a_scheduler_is_not_counted_as_waiting(world):
    world.workers = 0
    world.add("b", "@hourly", after=world.add("a", "@hourly"))
    world.advance("1h")
    world.outage("10m")
    world.workers, world.instant["a"] = 1, ""
    world.settle()
    assert world.history("b") == ["60 running"]


@pytest.mark.parametrize("hour", [1, 2])
@pytest.mark.parametrize(("on_failure", "result"), [("stop", "prerequisite_missing"), ("skip", "running")])
def test_a_later_catch_up_does_not_stand_in_for_a_missed_occurrence(world, hour, on_failure, result):
    world.add("b", f"0 {hour} * * *", after=Wait(world.add("a", "@hourly"), on_failure=on_failure))
    world.instant["a"] = ""
    world.outage("5h30m")
    world.settle()
    assert world.history("a") == ["60 missed x4", "300 completed"]
    assert (world.history("b"), world.runs("b")[0].used) == (
        [f"{hour * 60} {result}"],
        [world.runs("a")[0].pk],
    )


def test_a_manual_run_does_not_mend_a_failure_that_it_followed(world):
    world.add("b", "@hourly", after=world.add("a", "@hourly"))
    world.advance("61m")
    world.finish("a", "error")
    api.run_now("a")
    api.retry(world.runs("b")[0])
    world.instant["a"] = ""
    world.settle()
    assert world.history("b") == ["60 wait_timeout", "60 prerequisite_failed #2"]


def test_pairs_hold_across_batches(world, monkeypatch):
    monkeypatch.setattr(due, "FIRED_PER_STEP", 1)
    world.add("b", "@hourly", priority=9, after=world.add("a", "@hourly"))
    world.instant = {"a": "", "b": ""}
    world.advance("2h")
    assert [run.used for run in world.runs("b")] == [[run.pk] for run in world.runs("a")]


def test_every_dependents_keep_step_with_their_prerequisite(world):
    first = world.add("a", "@every 10m")
    world.advance("3m")
    last = world.add("c", "@every 600s", after=world.add("b", "@every 10m", after=first))
    assert last.next_run_at == first.next_run_at == START + 10 * MINUTE
    world.instant = {"a": "", "b": "", "c": ""}
    world.advance("12m")
    world.add("a", "@every 10m", starts_at=START + 25 * MINUTE)
    world.advance("10m")
    assert world.history("a") == world.history("b") == world.history("c") == ["10 completed", "25 completed"]


@pytest.fixture
def diamond(world):
    root = world.add("a", "@hourly")
    world.add("d", "@after", after=[world.add(name, "@after", after=root) for name in "bc"])
    world.instant = dict.fromkeys("abcd", "")
    return root


def test_a_diamond_shares_one_time_and_joins_once(world, diamond):
    del world.instant["c"]
    world.advance("90m")
    assert world.history("d") == ["60 pending"]
    world.finish("c")
    assert [job.task_name for job in world.starts] == ["a", "b", "c", "d"]
    assert {job.scheduled_for for job in world.starts} == {START + 60 * MINUTE}


def test_retry_resumes_what_failed_downstream_and_reruns_no_success(world, diamond):
    world.instant["b"] = "error"
    world.advance("1h")
    world.instant["b"] = ""
    api.retry(world.runs("b")[0])
    with pytest.raises(ValidationError, match="has not ended"):
        api.retry(world.runs("b")[0])
    world.settle()
    assert [job.task_name for job in world.starts] == ["a", "b", "c", "b", "d"]
    assert world.history("d") == ["60 prerequisite_failed", "60 completed #2"]


def test_retry_can_leave_downstream_alone(world, diamond):
    world.instant["a"] = "error"
    world.advance("1h")
    api.retry(world.runs("a")[0], downstream=False)
    assert Run.objects.filter(attempt=2).count() == 1


def test_cancelling_a_pending_run_fails_what_follows(world, diamond):
    del world.instant["a"]
    world.advance("1h")
    assert api.cancel(world.runs("b")[0]).reason == "cancelled"
    world.settle()
    assert (world.history("c"), world.history("d")) == (["60 pending"], ["60 prerequisite_failed"])


def test_running_a_paused_root_by_hand_runs_its_pipeline(world, diamond):
    api.remove(diamond)
    api.run_now(diamond)
    world.settle()
    assert world.history("d") == ["0 completed"]


def test_run_now_can_ignore_prerequisites(world, diamond):
    api.run_now("d", ignore_prerequisites=True)
    world.settle()
    assert [job.task_name for job in world.starts] == ["d"]


def test_a_pipeline_catches_up_every_occurrence_of_its_root(world, diamond):
    world.add("a", "@hourly", catch_up="all")
    world.outage("3h5m")
    world.settle()
    assert world.history("d") == ["60 completed", "120 completed", "180 completed"]


def test_a_join_follows_its_slowest_prerequisite(world):
    world.add("j", "@after", after=[world.add("fast", "*/10 * * * *"), world.add("slow", "25 * * * *")])
    world.instant = dict.fromkeys(["fast", "slow", "j"], "")
    world.advance("2h")
    assert world.history("j") == ["25 completed", "85 completed"]


def test_backfill_fills_only_the_gaps_in_order(world, diamond):
    world.advance("1h")
    world.instant["b"] = "error"
    world.advance("1h")
    world.instant["b"] = ""
    world.starts.clear()
    period = (START - 60 * MINUTE, START + 500 * MINUTE)

    assert len(api.backfill("a", *period, dry_run=True)) == len(api.backfill("a", *period)) == 10
    world.settle()

    assert [job.scheduled_for for job in world.starts if job.task_name == "a"] == [START - 60 * MINUTE, START]
    assert world.history("d") == [
        "-60 completed",
        "0 completed",
        "60 completed",
        "120 prerequisite_failed",
        "120 completed #2",
    ]
    assert api.backfill("a", *period) == []


def test_a_backfill_past_the_limit_is_refused(world):
    with pytest.raises(ValidationError, match="at most 10000 runs"):
        api.backfill(world.add("a", "* * * * *"), START - timedelta(days=3650), START)
    assert not Run.objects.exists()


def test_a_chain_two_thousand_deep(world):
    names = [str(n) for n in range(2000)]
    api.add_many(
        {
            "name": name,
            "action": JOB,
            "schedule": "@after" if n else "@manual",
            "after": names[n - 1 : n] if n else [],
        }
        for n, name in enumerate(names)
    )
    with pytest.raises(ValidationError, match="cycle"):
        world.add("0", after="1999")
    world.instant = dict.fromkeys(names, "")
    api.run_now("0")
    world.settle()
    assert [job.task_name for job in world.starts] == names


def test_a_handler_of_tasks_with_different_schedules_sees_each_failure_once(world):
    watched = [world.add("hourly", "@hourly"), world.add("daily", "0 3 * * *")]
    world.add("handler", "@after", after=[Wait(task, on_failure="only") for task in watched])
    failure = START + timedelta(hours=5)
    world.instant = {"daily": "", "handler": ""}
    world.instant["hourly"] = lambda job: "error" if job.scheduled_for == failure else ""

    world.advance("3d")

    assert world.history("handler") == ["180 nothing_failed", "1620 completed", "3060 nothing_failed"]
    assert Run.objects.get(reason="error").pk in world.runs("handler")[1].used


def test_a_follower_has_its_roots_interval_on_the_first_day(world):
    first, day = START + timedelta(hours=2), timedelta(days=1)
    follower = world.add("b", "@after", after=world.add("a", "0 2 * * *", starts_at=first))
    assert DependencyResolver(Store(), START).interval(follower.pk, first) == (first - day, first)


def test_a_run_that_a_wrong_clock_left_in_the_future_is_no_input(world):
    world.add("b", "@after", after=(a := world.add("a", "@manual")))
    ahead = START + timedelta(days=30)
    Run.objects.create(task=a, scheduled_for=ahead, due_at=ahead)
    world.instant["a"] = "error"
    api.run_now(a)
    world.advance("1m")
    assert world.history("b") == ["0 prerequisite_failed"]
