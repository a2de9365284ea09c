from datetime import timedelta

import pytest
from django.db import connections

from django_sched import api, limits
from django_sched.models import Cursor, Run, RunKey, SetAside, Task
from django_sched.models.database import alias, utcnow
from django_sched.services import pruning
from tests.bad_rows import locked, make_unreadable
from tests.waiting import wait_for
from tests.world import JOB, START

LATER = START + timedelta(days=31)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@pytest.fixture
def later(time_machine):
    time_machine.move_to(LATER + DAY)


def execute(statement):
    with connections[alias()].cursor() as cursor:
        cursor.execute(statement)


def with_history(name, times):
    task = Task.objects.create(name=name, schedule="@manual", action=JOB)
    Run.objects.bulk_create(
        Run(task=task, scheduled_for=at, finished_at=at, state="completed") for at in times
    )
    return task


def test_old_runs_go_but_the_latest_occurrence_and_success_stay(world, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    world.add("a", "* * * * *")
    world.instant["a"] = ""
    world.advance("4m")
    world.instant["a"] = "error"
    world.advance("3m")

    assert pruning.prune(START + timedelta(days=29)) == 0
    assert pruning.prune(LATER) == 5
    assert world.history("a") == ["4 completed", "7 error"]


def test_a_busy_task_is_capped_and_a_quiet_one_is_not(world, settings):
    settings.SCHED = {"KEEP_RUNS_PER_TASK": 3}
    world.add("busy", "* * * * *")
    world.add("quiet", "*/5 * * * *")
    world.instant = {"busy": "", "quiet": ""}
    world.advance("10m")

    pruning.prune(world.now + HOUR)

    assert world.history("busy") == ["8 completed", "9 completed", "10 completed"]
    assert len(world.runs("quiet")) == 2


def test_what_an_unfinished_run_needs_stays(world):
    world.add("b", "2,4 0 * * *", overlap="queue", after=world.add("a", "1-9/2 * * * *"))
    world.instant["a"] = ""
    world.advance("10m")
    assert world.history("b") == ["2 running", "4 pending"]

    pruning.prune(LATER)

    assert world.history("a") == ["1 completed", "3 completed", "5 completed", "9 completed"]
    assert len(world.runs("b")) == 2


@pytest.fixture
def fan_out(world):
    source = world.add("source", "@hourly")
    world.instant = {"source": "", "step": ""}
    world.results["source"] = lambda job: list(range(5))
    return world.add("step", "@after", after=api.Wait(source, for_each=True))


def test_parts_do_not_count_against_the_cap_and_go_with_their_step(world, fan_out, settings, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    settings.SCHED = {"KEEP_RUNS_PER_TASK": 2}
    world.advance("3h")

    pruning.prune(world.now + HOUR)

    assert [run.scheduled_for.hour for run in world.runs("step")] == [2] * 6 + [3] * 6


def test_old_parts_stay_while_a_later_attempt_at_their_step_does(world, fan_out):
    world.advance("2h")
    fan_out.runs.create(scheduled_for=START + HOUR, attempt=2, state="failed", finished_at=LATER)

    pruning.prune(LATER)

    assert world.runs("step")[0].part_runs().count() == 5


def test_one_off_runs_stay_until_their_time_and_push_out_nothing(world, settings, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    settings.SCHED = {"KEEP_RUNS_PER_TASK": 2, "KEEP_RUNS": None}
    task = with_history("a", [START - DAY, START - HOUR])
    for key in "abcde":
        api.run_at(task, START + 100 * DAY, key=key)
    for run in task.runs.filter(key__in="abc"):
        api.cancel(run)

    assert pruning.prune(LATER) == 0


def test_one_off_runs_of_one_instant_go_with_their_keys_but_the_latest_occurrence_stays(world, monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)
    task = with_history("a", [START - DAY])
    world.instant["a"] = ""
    for key in "abcde":
        api.run_at(task, START + HOUR, key=key)
    api.run_at(task, START + 2 * HOUR, key="last")
    world.advance("3h")

    pruning.prune(LATER)

    assert [run.key for run in world.runs("a")] == ["", "last"]
    assert not RunKey.objects.exists()


@pytest.mark.parametrize("kept", [{"KEEP_RUNS": "3d"}, {"KEEP_RUNS_PER_TASK": 2}])
def test_a_monthly_report_finds_all_its_inputs(world, settings, kept):
    settings.SCHED = kept
    world.add("report", "@monthly", after=api.Wait(world.add("load", "@daily"), needs="all"))
    world.instant = {"load": "", "report": ""}
    world.advance("30d")
    assert pruning.prune(world.now) == 0

    world.advance("9d")
    [report] = world.runs("report")
    assert (report.state, len(report.used)) == ("completed", 31)
    assert pruning.prune(world.now) == 30


def test_a_manual_dependent_keeps_no_more_inputs_than_it_could_use(world, monkeypatch):
    monkeypatch.setattr(limits, "INPUTS", 3)
    load = with_history("load", [START - n * HOUR for n in range(1, 9)])
    report = world.add("report", after=api.Wait(load, needs="all"))
    report.runs.create(scheduled_for=START - DAY, finished_at=START - DAY, state="completed")

    assert pruning.prune(LATER) == 4


def test_a_backfill_is_kept_by_when_it_ran(world):
    world.instant["a"] = ""
    api.backfill(world.add("a", "@daily"), START - timedelta(days=100), START - timedelta(days=98))
    world.settle()
    assert (Run.objects.count(), pruning.prune(START)) == (3, 0)


def test_the_remains_of_a_task_deleted_with_raw_sql_go(world):
    world.add("a", "* * * * *")
    world.instant["a"] = ""
    world.advance("2m")
    SetAside.objects.create(task=Task.objects.get(), since=world.now)
    execute("DELETE FROM django_sched_task")

    assert pruning.prune(world.now) == 2
    assert not Cursor.objects.exists()
    assert not SetAside.objects.exists()


@pytest.mark.parametrize("earlier_jumps", [[], [20 * DAY], [20 * DAY, 29 * DAY], [400 * DAY]])
def test_a_clock_that_is_briefly_ahead_prunes_nothing(db, settings, earlier_jumps):
    settings.SCHED = {"KEEP_RUNS_PER_TASK": 40}
    wrong = START + 30 * DAY
    task = with_history("a", [START - n * DAY for n in range(30)] + [START + jump for jump in earlier_jumps])
    Run.objects.bulk_create(
        Run(task=task, scheduled_for=wrong - n * 7 * HOUR, finished_at=wrong, state="completed")
        for n in range(100)
    )

    assert pruning.prune(pruning.trusted_time([wrong], HOUR)) == 0
    assert pruning.prune(pruning.trusted_time([START] * 6 + [wrong], HOUR)) == 0


def test_a_clock_that_has_held_for_long_enough_is_trusted(db, later):
    with_history("a", [START - DAY, START])
    readings = [LATER + n * pruning.INTERVAL for n in range(7)]

    assert pruning.prune(pruning.trusted_time(readings[:-1], HOUR)) == 0
    assert pruning.prune(pruning.trusted_time(readings, HOUR)) == 1


def test_locked_rows_do_not_hold_up_the_rest(transactional_db, later):
    held, free = (with_history(name, [START - DAY, START]) for name in "ab")

    with locked(held.runs.earliest("pk")):
        assert pruning.prune(LATER) == 1
    assert (held.runs.count(), free.runs.count()) == (2, 1)
    assert pruning.prune(LATER) == 1


def test_an_unreadable_row_does_not_hold_up_other_tasks(transactional_db, later):
    odd, sound = (with_history(name, [START - DAY, START]) for name in "ab")
    make_unreadable(odd.runs.earliest("pk"), "scheduled_for")

    pruning.prune(LATER)

    assert sound.runs.count() == 1


def test_a_scheduler_that_has_just_started_prunes(runscheduler):
    task = with_history("a", [utcnow() - days * DAY for days in (41, 40, 3, 2, 1)])

    runscheduler(LEASE="2s")

    assert wait_for(lambda: task.runs.count() == 3)
