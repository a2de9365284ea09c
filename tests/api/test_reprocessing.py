"""Backfills, retries and runs of whole pipelines, through the real planner. Day 1 is 1 January 2030."""

from collections import defaultdict
from datetime import timedelta
from itertools import permutations

import pytest
from django.core.exceptions import ValidationError

from django_sched import api
from django_sched.api import Wait
from django_sched.models import Run
from tests.commands import sched
from tests.world import START

LAST_WEEK = "2029-12-25", "2029-12-27"


@pytest.fixture
def world(world):
    """Here, jobs complete at once unless a test says otherwise."""
    add = world.add

    def add_instant(name, *args, **fields):
        world.instant.setdefault(name, "")
        return add(name, *args, **fields)

    world.add = add_instant
    return world


@pytest.fixture
def nightly(world):
    world.add("join", "@after", after=[world.add("orders", "0 2 * * *"), world.add("rates", "0 3 * * *")])


def label(run):
    return f"{run.task.name} {run.scheduled_for:%d %H}"


def outcomes(name):
    """How the last attempt at each occurrence ended and, if it completed, on which inputs."""
    found = {}
    for run in Run.objects.filter(task__name=name, part=None).order_by("scheduled_for", "attempt"):
        inputs = ", ".join(sorted(map(label, Run.objects.filter(pk__in=run.used or ()))))
        found[f"{run.scheduled_for:%d %H}"] = run.reason or inputs or run.state
    return found


def own_days(*days):
    return {f"{day:02} 03": f"orders {day:02} 02, rates {day:02} 03" for day in days}


def made(plan):
    return [label(run) for run in plan]


def test_backfilling_a_root_redoes_the_failed_joins_at_their_own_times(world, nightly):
    world.instant["orders"] = "error"
    world.advance("4d")
    world.instant["orders"] = ""

    assert len(api.backfill("orders", "2030-01-01", "2030-01-04")) == 8
    world.advance("1d")
    assert outcomes("join") == own_days(1, 2, 3, 4, 5)
    assert api.backfill("orders", "2030-01-01", "2030-01-05") == []


@pytest.mark.parametrize(("first", "second"), [("orders", "rates"), ("rates", "orders")])
def test_a_new_join_is_backfilled_once_it_has_both_inputs(world, nightly, first, second):
    world.advance("1d")
    [warning] = api.backfill(first, *LAST_WEEK).warnings
    assert "3 runs of join are left out" in warning
    assert f"{second} has no run for 2029-12-25" in warning
    world.settle()

    assert api.backfill(second, *LAST_WEEK).warnings == []
    world.settle()
    assert outcomes("join") == own_days(25, 26, 27, 1)


@pytest.mark.parametrize("task", ["orders", "join"])
def test_upstream_makes_the_missing_inputs(world, nightly, task):
    world.advance("1d")
    assert len(api.backfill(task, *LAST_WEEK, upstream=True)) == 9
    world.settle()
    assert outcomes("join") == own_days(25, 26, 27, 1)


def test_a_backfill_without_its_inputs_is_warned_of_and_fails(world):
    world.add("report", "0 6 * * *", after=world.add("source", "0 2 * * *"))
    world.advance("1d")

    plan = api.backfill("report", *LAST_WEEK, dry_run=True)
    assert [(lack.task, lack.left_out) for lack in plan.lacking] == [("report", False)] * 3
    assert "source has no run for 2029-12-25 02:00" in plan.warnings[0]
    assert Run.objects.count() == 2
    api.backfill("report", *LAST_WEEK)
    world.settle()
    assert list(outcomes("report").values()) == [*["prerequisite_missing"] * 3, "source 01 02"]

    api.backfill("source", *LAST_WEEK)
    world.settle()
    assert list(outcomes("report").values()) == [f"source {day} 02" for day in ("25", "26", "27", "01")]


def test_a_dependent_outwaits_a_slow_prerequisite_that_is_backfilled_with_it(world):
    world.add("report", "0 6 * * *", after=world.add("source", "0 2 * * *"))
    del world.instant["source"]
    api.backfill("report", "2029-12-25", "2029-12-25", upstream=True)
    world.advance("10m")
    world.finish("source")
    assert outcomes("report") == {"25 06": "source 25 02"}


def test_a_retried_follower_needs_the_root_of_its_own_day(world):
    world.add("load", "@after", after=world.add("root", "0 2 * * *"))
    world.instant["root"] = "error"
    api.backfill("root", "2029-12-29", "2029-12-29")
    world.settle()
    world.instant["root"] = ""
    api.run_now("root")
    world.settle()

    old = world.runs("load")[0]
    assert "root failed" in api.plan_retry(old).warnings[0]
    api.retry(old)
    world.settle()
    assert outcomes("load")["29 02"] == "prerequisite_failed"
    api.retry(old, upstream=True)
    world.settle()
    assert outcomes("load")["29 02"] == "root 29 02"


@pytest.mark.parametrize("selection", [*permutations(["orders", "join", "rates", "mail"], 4)][::5])
def test_a_whole_pipeline_runs_each_step_once_in_order(world, nightly, selection):
    world.add("mail", "@after", after=["join"], overlap="skip")
    world.advance("1d10h")
    world.starts.clear()

    assert made(api.run_many([*selection, "join"]))[2:] == ["join 02 10", "mail 02 10"]
    world.settle()
    assert [job.task_name for job in world.starts][2:] == ["join", "mail"]
    assert outcomes("join")["02 10"] == "orders 02 10, rates 02 10"


def test_nothing_is_made_outside_a_tasks_dates(world):
    root = world.add("root", "0 2 * * *", starts_at=START - timedelta(days=4))
    world.add(
        "load", "@after", after=root, starts_at=START - timedelta(days=3), ends_at=START - timedelta(days=2)
    )
    assert made(api.backfill(root, "2029-12-01", "2029-12-30")) == [
        "root 28 02",
        "root 29 02",
        "load 29 02",
        "root 30 02",
    ]


def test_each_occurrence_of_a_missed_stretch_gets_all_its_retries(world):
    world.add("flaky", "0 2 * * *", retries=1, catch_up="skip")
    world.settle()
    world.outage("3d")
    world.instant["flaky"] = "error"
    world.settle()
    api.backfill("flaky", "2030-01-01", "2030-01-03")
    world.advance("1h")
    assert [job.scheduled_for.day for job in world.starts] == [1, 1, 2, 2, 3, 3]


def test_a_report_on_all_of_a_days_loads_is_backfilled_and_mended(world):
    world.add("report", "0 0 * * *", after=Wait(world.add("load", "0 */6 * * *"), needs="all"))
    assert len(api.backfill("report", "2029-12-30", "2029-12-30", upstream=True)) == 5
    world.instant["load"] = "error"
    world.settle()
    world.instant["load"] = ""

    assert len(api.plan_retry(world.runs("load")[0])) == 1  # the report would still lack three
    assert len(api.backfill("load", "2029-12-29 01:00", "2029-12-30 00:00")) == 5
    world.settle()
    assert outcomes("report") == {"30 00": "load 29 06, load 29 12, load 29 18, load 30 00"}
    assert made(api.plan_retry(world.runs("load")[0], rerun=True)) == ["load 29 06", "report 30 00"]


def test_rerun_repeats_what_used_the_run_and_nothing_else(world, nightly):
    world.add("report", "0 6 * * *", after="join")
    world.advance("3d")
    second = world.runs("orders")[1]

    assert made(api.plan_retry(second, downstream=False, rerun=True)) == ["orders 02 02"]
    expected = ["orders 02 02", "join 02 03", "report 02 06"]
    assert made(api.backfill("orders", "2030-01-02", "2030-01-02", rerun=True, dry_run=True)) == expected
    world.starts.clear()
    new = api.retry(second, rerun=True)
    world.settle()
    assert [label(Run.objects.get(pk=job.run_id)) for job in world.starts] == expected
    assert new.pk in Run.objects.get(task__name="join", attempt=2).used


def test_an_old_attempt_of_a_completed_occurrence_needs_rerun(world):
    world.add("a")
    world.instant["a"] = "error"
    first = api.run_now("a")
    world.settle()
    world.instant["a"] = ""
    api.retry(first)
    world.settle()

    with pytest.raises(ValidationError, match=r"Attempt 2 .* has completed"):
        api.retry(first)
    assert api.retry(first, rerun=True).attempt == 3


def test_a_rerun_names_a_dependent_that_is_still_running_on_the_old_input(world, nightly):
    del world.instant["join"]
    world.advance("4h")
    assert "under way" in api.plan_retry(world.runs("orders")[0], rerun=True).warnings[0]


def test_a_retry_names_the_paused_followers_that_it_leaves_out(world, nightly):
    world.add("mail", "@after", after="orders", enabled=False)
    world.add("unrelated", "0 1 1 6 *", after="orders", enabled=False)
    world.instant["orders"] = "error"
    world.advance("1d")
    api.remove("join")
    result = sched("retry", str(world.runs("orders")[0].pk))
    assert "Paused, and so left out: join, mail." in result.err
    assert len(world.runs("join")) == 1


def test_a_retry_reaches_skipped_followers_and_failure_handlers(world):
    root = world.add("root", "0 2 * * *")
    world.add("load", "@after", after=root)
    world.add("handler", "@after", after=Wait(root, on_failure="only"))
    world.instant["root"] = "skipped_by_job"
    world.advance("3h")
    assert api.backfill(root, "2030-01-01", "2030-01-01") == []

    seen = defaultdict(list)
    for reason in ("error", "error", ""):
        world.instant["root"] = reason
        api.retry(world.runs("root")[-1])
        world.settle()
        for name in ("load", "handler"):
            seen[name].append(outcomes(name)["01 02"])
    assert seen["load"] == ["prerequisite_failed", "prerequisite_failed", "root 01 02"]
    assert seen["handler"] == ["root 01 02", "root 01 02", "nothing_failed"]


@pytest.mark.parametrize("start", [api.run_now, lambda task: api.run_at(task, START, key="k")])
@pytest.mark.parametrize("ending", ["error", "cancelled before it was seen"])
def test_the_followers_of_an_extra_run_follow_its_retry(world, start, ending):
    world.add("load", "@after", after=world.add("root"))
    world.instant["root"] = "error"
    run = start("root")
    if ending != "error":
        api.cancel(run)
    world.settle()
    world.instant["root"] = ""

    new = api.retry(run)
    world.settle()
    last = world.runs("load")[-1]
    assert (new.key, last.key, last.state, last.used) == (run.key, run.key, "completed", [new.pk])


def test_retrying_a_missed_occurrence_makes_its_followers(world):
    world.add("load", "@after", after=world.add("root", "0 2 * * *", catch_up="skip"))
    world.settle()
    world.outage("5h")
    world.settle()
    api.retry(world.runs("root")[0])
    world.settle()
    assert outcomes("load") == {"01 02": "root 01 02"}


@pytest.mark.parametrize("name", ["root", "load"])
def test_a_task_without_fire_times_cannot_be_backfilled(world, name):
    world.add("load", "@after", after=world.add("root"))
    with pytest.raises(ValidationError, match="fire times"):
        api.backfill(name, *LAST_WEEK)


def test_the_command_line_previews_a_backfill_with_its_inputs(world, nightly):
    alone = sched("backfill", "join", *LAST_WEEK, "--dry-run")
    assert "Would queue 3 runs" in alone.out
    assert "3 runs of join lack an input" in alone.err
    assert len(sched("backfill", "join", *LAST_WEEK, "--upstream", "--json").json) == Run.objects.count() == 9


class TestFanOut:
    @pytest.fixture
    def step(self, world):
        """Three parts, which are running."""
        source = world.add("source", "0 2 * * *")
        world.add("total", "@after", after=world.add("each", "@after", after=Wait(source, for_each=True)))
        del world.instant["each"]
        world.results["source"] = lambda job: ["a", "b", "c"]
        world.advance("3h")
        return Run.objects.get(task__name="each", part=None)

    def fail_the_second(self, world, step):
        reasons = {run.pk: "error" if run.part == 1 else "" for run in step.part_runs()}
        world.settle([(job, reasons[job.run_id]) for job in world.running.values()])
        assert outcomes("total") == {"01 02": "prerequisite_failed"}
        world.instant["each"] = ""
        world.starts.clear()

    @pytest.mark.parametrize("which", ["part", "step"])
    def test_only_the_failed_part_is_repeated(self, world, step, which):
        self.fail_the_second(world, step)
        api.retry(step if which == "step" else step.part_runs()[1])
        world.settle()
        assert [(job.task_name, job.args) for job in world.starts] == [("each", '["b"]'), ("total", "[]")]

    def test_cancelling_a_step_stops_its_parts(self, world, step):
        api.cancel(step)
        world.settle()
        assert [run.reason for run in world.runs("each")] == ["cancelled"] * 4

    def test_the_command_line_sums_up_the_parts(self, world, step):
        self.fail_the_second(world, step)
        assert "Parts: 2 completed, 1 failed." in sched("show", str(step.pk)).out
        assert [row["parts"] for row in sched("runs", "each", "--json").json] == [3]
        [failed] = sched("runs", "--parts-of", str(step.pk), "--state", "failed", "--json").json
        assert sched("show", str(failed["id"]), "--json").json["item"] == "b"


@pytest.mark.parametrize("hour", [1, 4])
@pytest.mark.parametrize("used", ["extract", "load"])
def test_a_day_keeps_its_inputs_after_their_schedule_has_moved(world, hour, used):
    world.add("load", "@after", after=[world.add("extract", "0 2 * * *")])
    world.add("report", "0 6 * * *", after=[used])
    world.advance("2d5h")
    world.add("extract", f"0 {hour} * * *")

    assert api.backfill("report", "2030-01-01", "2030-01-02", rerun=True).warnings == []
    world.advance("2h")

    assert outcomes("report") == {f"{day:02} 06": f"{used} {day:02} 02" for day in (1, 2, 3)}


def test_a_run_of_an_earlier_schedule_fills_no_gap_in_the_day_before(world):
    world.add("report", "0 6 * * *", after=[world.add("extract", "0 2 * * *")])
    world.advance("1d")
    world.add("extract", "0 4 * * *")

    api.backfill("report", "2029-12-31", "2029-12-31")
    world.settle()

    assert outcomes("report")["31 06"] == "prerequisite_missing"


@pytest.mark.parametrize("schedule", ["@manual", "0 22 * * *"])
def test_the_followers_of_a_manual_run_go_by_that_run_alone(world, schedule):
    first = world.add("a", schedule)
    world.add("b", "@after", after=[first])
    world.add("handler", "@after", after=[Wait(first, on_failure="only")])
    for reason in ("error", ""):
        world.instant["a"] = reason
        api.run_now(first)
        world.advance("1h")

    api.retry(world.runs("b")[0])
    api.retry(world.runs("handler")[0], rerun=True)
    world.settle()

    assert outcomes("b") == {"01 00": "prerequisite_failed", "01 01": "a 01 01"}
    assert outcomes("handler") == {"01 00": "a 01 00", "01 01": "nothing_failed"}


def test_a_first_run_does_not_stand_for_all_the_runs_of_the_day_before(world):
    world.advance("23h30m")
    world.add("summary", "@daily", after=[Wait(world.add("load", "5 * * * *"), "1h", needs="all")])
    world.advance("2h")
    assert outcomes("summary") == {"02 00": "prerequisite_missing"}


def test_rerunning_upstream_repeats_both_sides_of_a_diamond_and_nothing_beside_it(world):
    top = world.add("top", "0 2 * * *")
    left, right, _beside = (world.add(name, "@after", after=[top]) for name in ("left", "right", "beside"))
    world.add("bottom", "@after", after=[left, right])
    world.advance("3h")

    plan = api.backfill(left, "2030-01-01", "2030-01-01", upstream=True, rerun=True)

    assert sorted(run.task.name for run in plan) == ["bottom", "left", "right", "top"]
