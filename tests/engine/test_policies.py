"""Schedules and policies, through the real planner. Histories are in minutes since the start."""

from datetime import timedelta

import pytest

from django_sched import api, limits
from django_sched.engine import occurrences
from django_sched.models import Cursor, Hold, Run, Task
from tests.world import JOB, START

MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize(
    ("overlap", "history"),
    [
        ("skip", ["1 running", "2 overlap", "3 overlap"]),
        ("queue", ["1 running", "2 pending", "3 overlap"]),
        ("allow", ["1 running", "2 running", "3 running"]),
        ("replace", ["1 cancelled", "2 cancelled", "3 running"]),
    ],
)
def test_overlap(world, overlap, history):
    world.add("a", "* * * * *", overlap=overlap)
    world.advance("3m")
    assert world.history("a") == history


def test_a_queued_run_starts_when_the_earlier_one_ends(world):
    world.add("a", "* * * * *", overlap="queue")
    world.advance("2m")
    world.finish("a")
    assert world.history("a") == ["1 completed", "2 running"]


def test_a_manual_run_meets_the_overlap_policy_and_leaves_the_schedule_alone(world):
    task = world.add("a", "@every 10m")
    world.advance("1m")
    first, second = api.run_now(task), api.run_now(task)
    world.settle()
    assert [Run.objects.get(pk=run.pk).reason for run in (first, second)] == ["", "overlap"]
    assert task.next_run_at == START + 10 * MINUTE


@pytest.mark.parametrize(
    ("fields", "outage", "history"),
    [
        ({}, "45m", ["10 missed x3", "40 completed"]),
        ({"catch_up": "skip"}, "45m", ["10 missed x4"]),
        ({"catch_up": "skip"}, "40m30s", ["10 missed x3", "40 completed"]),
        ({"catch_up": "all"}, "35m", ["10 completed", "20 completed", "30 completed"]),
        (
            {"catch_up": "all", "catch_up_window": "20m"},
            "45m",
            ["10 missed x2", "30 completed", "40 completed"],
        ),
        ({"catch_up_window": "2m"}, "45m", ["10 missed x4"]),
        ({"ends_at": START + 25 * MINUTE}, "45m", ["10 missed", "20 completed"]),
    ],
)
@pytest.mark.parametrize("schedule", ["*/10 * * * *", "@every 10m"])
def test_catch_up(world, schedule, fields, outage, history):
    world.add("a", schedule, **fields)
    world.instant["a"] = ""
    world.outage(outage)
    world.settle()
    assert world.history("a") == history


def test_a_catch_up_waits_behind_a_run_that_the_last_scheduler_left_pending(world):
    world.add("a", "@hourly")
    world.workers, world.instant["a"] = 0, ""
    world.advance("61m")
    world.workers = 8
    world.outage("1h")
    world.settle()
    assert world.history("a") == ["60 completed", "120 completed"]


def test_catching_up_all_is_capped_one_at_a_time_and_leaves_no_gap(world):
    world.add("a", "* * * * *", catch_up="all", overlap="allow")
    world.outage(f"{limits.CATCH_UP + 5}m")
    world.advance("1m")
    history = world.history("a")
    assert history[:3] == ["1 missed x5", "6 running", "7 pending"]
    assert (len(history), history[-1]) == (limits.CATCH_UP + 2, f"{limits.CATCH_UP + 6} pending")


def test_a_sweep_reads_only_part_of_a_large_backlog(world):
    for name in "abc":
        world.add(name, "* * * * *", catch_up="all")
    world.outage("300m")
    world.settle()
    rounds = [world.planner.queue.rotate(500) for _ in range(2)]
    assert [len(task_ids) for task_ids in rounds] == [2, 2]
    assert len({*rounds[0], *rounds[1]}) == 3


def test_three_sweeps_find_every_edit_however_far_apart_the_ids(world):
    ids = [1, 2, 4_000, 4_001, 30_000, 55_555, 99_999, 100_000]
    Task.objects.bulk_create(Task(pk=pk, name=str(pk), schedule="@daily", action=JOB) for pk in ids)
    world.settle()
    Task.objects.update(schedule="@hourly")

    for _ in range(3):
        world.settle(sweep=True)

    assert [cursor.schedule for cursor in Cursor.objects.all()] == ["@hourly"] * len(ids)


def test_retries_back_off_and_run_out(world):
    world.add("a", "@at 2030-01-01 00:01", retries=2, retry_delay="1m")
    world.instant["a"] = "error"
    world.advance("1h")
    assert world.history("a") == ["1 error", "1 error #2", "1 error #3"]
    first, second, third = (run.started_at for run in world.runs("a"))
    assert MINUTE <= second - first <= 1.26 * MINUTE
    assert 2 * MINUTE <= third - second <= 2.51 * MINUTE


@pytest.mark.parametrize(("reason", "attempts"), [("timeout", 2), ("crashed", 2), ("bad_action", 1)])
def test_which_failures_are_retried(world, reason, attempts):
    api.run_now(world.add("a", retries=1))
    world.instant["a"] = reason
    world.advance("1m")
    assert len(world.runs("a")) == attempts


def test_a_lost_run_is_retried_and_its_owner_can_only_attach_what_it_knows(world):
    api.run_now(world.add("a", retries=1))
    world.settle()
    old = world.loop
    world.replace_scheduler()
    world.settle(sweep=True)
    assert world.history("a") == ["0 lost", "0 pending #2"]

    world.loop = old
    world.turn([(job, "") for job in world.running.values()])
    assert world.history("a") == ["0 lost", "0 pending #2"]
    assert "the job completed" in world.runs("a")[0].error


def test_priority_then_the_longest_due(world):
    world.workers = 0
    for name, priority in [("old", 0), ("new", 0), ("urgent", 5)]:
        api.run_now(world.add(name, priority=priority))
        world.instant[name] = ""
        world.advance("1s")
    world.workers = 1
    world.settle()
    assert [job.task_name for job in world.starts] == ["urgent", "old", "new"]


def test_a_full_group_holds_back_only_its_own(world, settings):
    settings.SCHED = {"GROUP_LIMITS": {"mail": 1}}
    world.add("a", "@hourly", group="mail", priority=2)
    world.add("b", "@hourly", group="mail", priority=1)
    world.add("c", "@hourly")
    world.advance("1h")
    assert world.names_running() == ["a", "c"]
    world.finish("a")
    assert world.names_running() == ["b", "c"]


def test_jitter_delays_the_start_and_not_the_occurrence(world):
    world.add("a", "*/10 * * * *", jitter="5m")
    world.instant["a"] = ""
    world.advance("36m")
    assert world.history("a") == ["10 completed", "20 completed", "30 completed"]
    delays = {run.started_at - run.scheduled_for for run in world.runs("a")}
    assert len(delays) == 3
    assert max(delays) < 5 * MINUTE


@pytest.mark.parametrize(("schedule", "minutes"), [("*/10 * * * *", [20, 30]), ("@every 10m", [15, 25])])
def test_start_and_end_dates(world, schedule, minutes):
    task = world.add("a", schedule, starts_at=START + 15 * MINUTE, ends_at=START + 30 * MINUTE)
    world.instant["a"] = ""
    world.advance("1h")
    assert world.history("a") == [f"{minute} completed" for minute in minutes]
    assert task.next_run_at is None


def test_once_is_tried_until_it_completes(world):
    task = world.add("a", "* * * * *", once=True, overlap="queue")
    world.advance("1m")
    world.finish("a", "error")
    world.advance("2m")
    world.finish("a")
    api.remove(task)
    api.resume(task)
    world.advance("5m")
    assert world.history("a") == ["1 error", "2 completed", "3 disabled"]
    assert (task.state, task.next_run_at) == ("completed", None)

    world.add("a", "* * * * *", once=False)
    world.advance("1m")
    assert world.history("a")[3:] == ["9 running"]


def test_pausing_skips_what_is_pending_and_counts_the_gap(world):
    task = world.add("a", "* * * * *", overlap="queue")
    world.advance("2m")
    api.remove(task)
    world.advance("3m30s")
    world.finish("a")
    api.resume(task)
    world.advance("1m")
    assert world.history("a") == ["1 completed", "2 disabled", "3 disabled x3", "6 running"]


def test_a_task_disabled_without_a_command_never_starts(world):
    world.workers = 0
    world.add("a", "* * * * *")
    world.advance("1m")
    Task.objects.update(enabled=False)
    world.workers = 1
    world.settle()
    assert world.history("a") == ["1 disabled"]


def test_only_a_change_of_schedule_restarts_it(world):
    world.add("a", "@every 10m")
    world.advance("4m")
    assert world.add("a", "@every 10m", timeout="1m", priority=3).next_run_at == START + 10 * MINUTE
    world.outage("20m")
    task = world.add("a", "@every 5m")
    assert task.next_run_at == START + 29 * MINUTE
    world.advance("5m")
    assert world.history("a") == ["10 missed x2", "29 running"]


def test_an_occurrence_is_not_made_again_when_the_clock_goes_back(world):
    task = world.add("a", "* * * * *")
    world.instant["a"] = ""
    world.advance("2m")
    Run.objects.all().delete()
    world.set_clock(START)
    api.remove(task)
    api.resume(task)
    world.advance("3m")
    assert world.history("a") == ["3 completed"]


def test_the_unique_key_guards_against_a_cursor_that_was_set_back(world):
    world.add("a", "* * * * *", catch_up="all")
    world.instant["a"] = ""
    world.advance("2m")
    Cursor.objects.update(next_at=START + MINUTE, last_at=None)
    world.replace_scheduler()
    world.settle()
    assert len(world.starts) == 2


def test_a_broken_row_says_why_delays_nobody_and_can_be_mended(world):
    broken = world.add("broken", "* * * * *")
    world.add("sound", "* * * * *")
    world.settle()
    Task.objects.filter(name="broken").update(timezone="Mars/Olympus")
    world.advance("1m")
    assert world.names_running() == ["sound"]
    assert "Mars/Olympus" in Cursor.objects.get(task=broken).problem

    Task.objects.update(timezone="")
    for _ in range(3):
        world.settle(sweep=True)
    world.advance("1m")
    assert world.history("broken") == ["2 running"]


@pytest.mark.parametrize("raw", [False, True])
def test_a_deleted_task_has_its_job_stopped_which_counts_for_its_group_until_then(world, settings, raw):
    settings.SCHED = {"GROUP_LIMITS": {"mail": 1}}
    task = world.add("a", "* * * * *", overlap="queue", retries=1, group="mail")
    world.advance("2m")
    api.run_now(world.add("b", group="mail"))
    world.settle()

    world.store.sql.execute("DELETE FROM {task} WHERE name = 'a'") if raw else task.delete()
    world.turn(sweep=True, roll_back=True)
    world.turn(sweep=True)
    assert (world.names_running(), list(world.pool.stopped.values())) == (["a"], ["cancelled"])

    world.settle()
    assert world.names_running() == ["b"]
    assert ("a", "Its task was deleted.") in [(event.task_name, event.error) for event in world.events]
    assert not Run.objects.filter(finished_at=None).exclude(task__name="b").exists()


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "America/Santiago"])
def test_a_year_runs_a_nightly_task_once_each_local_day(world, zone):
    tasks = [world.add(hour, f"30 {hour} * * *", timezone=zone) for hour in "12"]
    world.instant = {"1": "", "2": ""}
    world.advance("365d")
    for task in tasks:
        local = task.timing.parse().zone
        days = [job.scheduled_for.astimezone(local).date() for job in world.starts if job.task_id == task.pk]
        assert days == [days[0] + timedelta(days=n) for n in range(365)]


@pytest.mark.parametrize("fields", [{}, {"starts_at": START - 20 * MINUTE}])
def test_an_interval_keeps_its_phase_through_a_pause(world, fields):
    task = world.add("a", "@every 10m", **fields)
    world.advance("3m")
    api.remove(task)
    world.advance("14m")
    api.resume(task)
    assert task.next_run_at == START + 20 * MINUTE


def test_an_interval_counts_from_a_start_that_has_passed(world):
    assert world.add("a", "@every 10m", starts_at=START - 23 * MINUTE).next_run_at == START + 7 * MINUTE


@pytest.mark.parametrize("workers", [1, 3])
def test_a_job_of_another_action_gets_the_next_free_worker_ahead_of_a_pile(world, workers):
    world.workers = workers
    api.add_many({"name": f"pile {n}", "schedule": "@hourly", "action": JOB} for n in range(20))
    api.add("1 * * * *", "tests.testapp.jobs.basic.echo", name="other", starts_at=START + 60 * MINUTE)
    world.advance("61m")
    world.finish(world.names_running()[0])
    assert "other" in world.names_running()


def test_a_catch_up_with_many_followers_is_made_in_steps_and_holds_up_no_other_task(world, monkeypatch):
    monkeypatch.setattr(occurrences, "PIPELINE_BACKLOG", 30)
    root = world.add("root", "*/10 * * * *", catch_up="all")
    names = [world.add(str(n), "@after", after=root).name for n in range(9)]
    world.instant = dict.fromkeys([*names, "root", "other"], "")
    world.workers, sizes = 1, []
    world.on_start = lambda job: sizes.append(len(world.planner.queue.runs))
    world.outage("205m")
    world.turn()
    api.run_now(world.add("other"))
    world.advance("1m")

    assert [job.task_name for job in world.starts].index("other") <= 2
    assert max(sizes) <= 31
    assert world.history("8") == [f"{minute} completed" for minute in range(10, 201, 10)]


@pytest.mark.parametrize("schedule", ["*/10 * * * *", "@every 10m"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_clock_that_was_ahead_leaves_no_gap_and_repeats_nothing(world, schedule, restart):
    world.add("a", schedule)
    world.instant["a"] = ""
    world.advance("15m")
    world.set_clock(START + 65 * MINUTE)
    world.settle()
    world.set_clock(START + 25 * MINUTE)
    if restart:
        world.replace_scheduler()
    world.advance("50m")
    assert world.history("a") == ["10 completed", "20 missed", *(f"{m} completed" for m in range(30, 71, 10))]
    assert len(world.starts) == 6


def test_a_hold_starts_nothing_and_the_catch_up_policy_applies_on_release(world):
    world.add("a", "*/10 * * * *")
    world.advance("10m")
    Hold.objects.create(since=world.now)
    manual = api.run_now(world.add("b"))
    world.instant = {"a": "", "b": ""}
    world.advance("35m")
    assert (world.history("a"), world.history("b")) == (["10 completed"], ["10 pending"])

    Hold.objects.all().delete()
    world.settle()
    assert world.history("a") == ["10 completed", "20 missed x2", "40 completed"]
    assert Run.objects.get(pk=manual.pk).state == "completed"


def test_lowering_the_jitter_brings_a_waiting_run_forward(world):
    world.add("a", "@hourly", jitter="3000d")
    world.advance("61m")
    world.add("a", "@hourly", jitter=None)
    world.settle()
    assert world.history("a") == ["60 running"]


def test_editing_a_calendar_during_an_outage_loses_no_catch_up(world):
    api.add_calendar("shop", weekdays="mon-sun")
    world.add("a", "@hourly", calendar="shop")
    world.settle()
    world.outage("90m")
    api.add_calendar("shop", weekdays="mon-sun", closed=["2030-12-24"])
    world.settle()
    assert world.history("a") == ["60 running"]


def test_a_run_that_a_pause_skips_and_a_newer_run_replaces_ends_once(world):
    task = world.add("a", "* * * * *", overlap="replace")
    world.workers = 0
    world.advance("61s")
    api.remove(task)
    api.run_now(task)
    world.tick()
    assert world.history("a") == ["1 disabled", "1.017 pending"]


def test_missed_occurrences_are_recorded_behind_those_that_were_backfilled(world):
    task = world.add("a", "* * * * *")
    world.instant["a"] = ""
    world.settle()
    world.outage("2m 30s")
    api.backfill(task, START + MINUTE, START + 2 * MINUTE)
    world.outage("3m")
    world.settle()
    assert world.history("a") == ["1 completed", "2 completed", "3 missed x2", "5 completed"]
    assert world.runs("a")[2].interval_start == START + 2 * MINUTE
