"""Without `rerun`, no period is worked on twice. Day 1 is 1 January 2030."""

from datetime import timedelta
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import connections

from django_sched import api, migrations
from django_sched.models import Run
from django_sched.models.database import alias
from django_sched.services.pruning import prune
from tests.commands import sched
from tests.world import START

DAY = timedelta(days=1)


def made(plan):
    return [f"{run.task.name} {run.scheduled_for:%d %H}" for run in plan]


def upgrade(migration, function):
    [path] = Path(migrations.__file__).parent.glob(f"*_{migration}.py")
    module = import_module(f"{migrations.__name__}.{path.stem}")
    getattr(module, function)(apps, SimpleNamespace(connection=connections[alias()]))


@pytest.fixture
def charge(world):
    world.instant = {"charge": "", "report": ""}
    return world.add("charge", "0 2 * * *")


def test_a_backfill_leaves_out_pruned_history_and_says_so(world, charge):
    world.advance("45d")
    assert prune(world.now) == 15

    plan = api.backfill(charge, START, world.now)

    assert (plan, len(plan.pruned)) == ([], 15)
    assert "15 runs of charge are left out, because history was pruned" in plan.warnings[0]
    assert "history was pruned" in sched("backfill", "charge", "2030-01-01", "2030-01-02").err
    assert made(api.backfill(charge, "2029-12-31", "2030-01-02")) == ["charge 31 02"]
    assert len(api.backfill(charge, "2030-01-01", "2030-01-02", rerun=True)) == 2


def test_pruning_under_a_clock_that_is_ahead_repeats_nothing(world, charge):
    world.advance("5d")
    prune(world.now + 400 * DAY)

    assert api.backfill(charge, START, world.now) == []


def test_a_backfill_that_was_pruned_is_not_repeated(world, charge):
    world.advance("1d")
    api.backfill(charge, "2029-06-01", "2029-06-03")
    world.settle()
    prune(world.now + 40 * DAY)

    assert api.backfill(charge, "2029-06-01", "2029-06-03") == []


def test_a_pruned_input_is_not_made_again(world, charge):
    world.add("report", "@after", after=charge)
    world.instant["report"] = "error"
    world.advance("40d")
    api.retry(world.runs("report")[0])
    world.settle()
    prune(world.now)
    [failed] = Run.objects.filter(task__name="report", attempt=2)

    plan = api.plan_retry(failed, upstream=True)

    assert made(plan) == ["report 01 02"]
    assert [each.task for each in plan.pruned] == ["charge"]
    assert "charge 01 02" in made(api.plan_retry(failed, upstream=True, rerun=True))


def test_a_pruned_dependent_is_not_made_again(world, charge):
    world.add("report", "@after", after=api.Wait(charge, on_failure="skip"))
    world.instant["charge"] = "error"
    world.advance("40d")
    api.retry(world.runs("charge")[0], downstream=False)
    world.settle()
    prune(world.now)

    plan = api.backfill(charge, "2030-01-01", "2030-01-01")

    assert made(plan) == ["charge 01 02"]
    assert [each.task for each in plan.pruned] == ["report"]


@pytest.mark.parametrize(
    "edit", [{"schedule": "0 6 * * *"}, {"schedule": "@hourly"}, {"timezone": "Asia/Tokyo"}]
)
@pytest.mark.parametrize("has_intervals", [True, False])
def test_new_fire_times_do_not_repeat_what_the_old_ones_covered(world, charge, edit, has_intervals):
    world.add("report", "@after", after=charge)
    world.advance("5d")
    if not has_intervals:  # as in 0.2.0
        Run.objects.update(interval_start=None)
        upgrade("fill_intervals", "fill_intervals")
    world.add("charge", **{"schedule": "0 2 * * *", **edit})
    world.settle()

    plan = api.backfill(charge, "2030-01-02", world.now)

    assert plan == []


def test_a_failure_under_the_old_schedule_is_what_a_backfill_mends(world, charge):
    world.instant["charge"] = lambda job: "error" if job.scheduled_for.day == 3 else ""
    world.advance("5d")
    world.add("charge", "@hourly")
    world.settle()

    [run] = api.backfill(charge, "2030-01-02", "2030-01-04")

    assert (made([run]), run.attempt, run.interval_start.day) == (["charge 03 02"], 2, 2)


def test_an_old_join_whose_intervals_are_unknown_is_not_repeated(world, charge):
    world.instant["rates"] = ""
    world.add("report", "@after", after=[charge, world.add("rates", "0 3 * * *")])
    world.advance("5d")
    Run.objects.update(interval_start=None)
    upgrade("remember_pruned_history", "assume_pruned")
    upgrade("fill_intervals", "fill_intervals")
    world.add("rates", "0 6 * * *")
    world.settle()

    plan = api.backfill("report", "2030-01-02", "2030-01-04")

    assert (plan, len(plan.pruned)) == ([], 3)


def test_the_success_before_a_failure_stays_as_long_as_the_failure(world, charge):
    world.instant["charge"] = lambda job: "error" if job.scheduled_for.day in (3, 4) else ""
    world.advance("6d")

    for _ in range(2):
        prune(START + 33 * DAY)
        assert made(world.runs("charge")) == ["charge 02 02", "charge 04 02", "charge 05 02", "charge 06 02"]
    for _ in range(2):
        prune(START + 34 * DAY)
    assert made(world.runs("charge")) == ["charge 05 02", "charge 06 02"]


def test_a_completed_run_is_retried_only_as_a_rerun(world, charge):
    world.advance("1d")
    [run] = world.runs("charge")

    with pytest.raises(ValidationError, match="Ask for a rerun"):
        api.retry(run)
    assert api.retry(run, rerun=True).attempt == 2


def test_an_upgrade_takes_the_time_before_the_oldest_run_as_pruned(world, charge):
    world.advance("10d")
    api.retry(world.runs("charge")[1], rerun=True)  # so that it outlasts the days after it
    world.settle()
    Run.objects.filter(scheduled_for__lt=START + 5 * DAY, attempt=1).delete()

    upgrade("remember_pruned_history", "assume_pruned")

    plan = api.backfill(charge, START, world.now)
    assert (plan, [each.scheduled_for.day for each in plan.pruned]) == ([], [1, 3, 4, 5])
    assert len(api.backfill(charge, "2001-01-01", "2001-01-02")) == 2


@pytest.fixture
def failed_night(world, charge):
    world.add("report", "@after", after=charge)
    world.instant["charge"] = "error"
    world.advance("1d")
    world.instant["charge"] = ""
    return world.runs("charge")[0]


def test_sched_run_names_the_retry_that_would_mend_the_night(world, failed_night):
    for _ in range(2):  # an extra run mends nothing
        assert f"sched retry {failed_night.pk}" in sched("run", "charge").err
        world.advance("1m")
    assert "sched retry" not in sched("run", "report").err
    api.retry(failed_night)
    assert "sched retry" not in sched("run", "charge").err


def test_run_now_offers_that_retry_first(world, failed_night, admin_client):
    url = f"/admin/django_sched/task/{failed_night.task_id}/run/"

    page = admin_client.post(url, {"ignore_prerequisites": ""})

    assert f'formaction="/admin/django_sched/run/{failed_night.pk}/retry/"' in page.text
    assert 'name="ignore_prerequisites"' in page.text
    assert len(world.runs("charge")) == 1
    assert admin_client.post(url, {"post": "yes"}).status_code == 302
    assert len(world.runs("charge")) == 2


def test_a_retry_does_not_complete_on_what_pruning_has_left_of_its_manual_inputs(world):
    upload = world.add("upload")
    world.add("total", "0 0 1 * *", after=api.Wait(upload, needs="all"))
    world.instant = {"upload": "", "total": "error"}
    for _ in range(3):
        world.advance("1d")
        api.run_now(upload)
        world.advance("9d")
    world.advance("5d")
    [failed] = world.runs("total")
    assert len(failed.used) == 3
    prune(world.now)
    world.instant["total"] = ""

    api.retry(failed)
    world.settle()

    retried = world.runs("total")[-1]
    assert retried.reason == "prerequisite_missing"
