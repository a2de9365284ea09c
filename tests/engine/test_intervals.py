"""What a run stands for, and which inputs it gets. Times are in hours since the start."""

from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connections

from django_sched import api
from django_sched.api import Wait
from django_sched.models import Run
from django_sched.models.database import alias
from django_sched.runtime.context import CurrentRun
from tests.world import START

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def seen_by(run):
    return CurrentRun(run.pk, run.task_id, "", run.scheduled_for, run.attempt, key=run.key)


def hours(*times):
    return tuple(round((at - START) / HOUR, 2) for at in times)


def intervals(world, name):
    return [hours(*seen_by(run).interval) for run in world.runs(name) if run.state == "completed"]


def add(world, name, schedule, **fields):
    """A task whose jobs complete at once, and return the hour that they were for."""
    world.instant.setdefault(name, "")
    world.results.setdefault(name, lambda job: hours(job.scheduled_for)[0])
    return world.add(name, schedule, **fields)


@pytest.fixture
def night(world):
    add(world, "follower", "@after", after=add(world, "root", "0 2 * * *"))


@pytest.mark.parametrize(
    ("edited_at", "edit", "expected"),
    [
        ("14h30m", {"schedule": "@hourly"}, (2, 15)),
        ("3h", {"schedule": "0 6 * * *"}, (2, 6)),
        ("3h", {"schedule": "0 2 * * *", "timezone": "America/New_York"}, (2, 7)),
        ("3h", {"schedule": "@every 5h"}, (2, 8)),
    ],
)
def test_intervals_meet_across_an_edit_and_a_rerun_keeps_its_own(world, night, edited_at, edit, expected):
    world.advance(edited_at)
    add(world, "root", **edit)
    world.advance("6h")
    api.retry(world.runs("root")[0], rerun=True)
    world.settle()
    for name in ("root", "follower"):
        assert intervals(world, name)[:3] == [(-22, 2), (-22, 2), expected]


def test_intervals_meet_when_a_task_starts_and_stops_following(world):
    add(world, "root", "@hourly")
    add(world, "task", "0 2 * * *")
    world.advance("4h30m")
    add(world, "task", "@after", after="root")
    world.advance("2h")
    add(world, "task", "0 9 * * *", after=[])
    world.advance("3h")
    assert intervals(world, "task") == [(-22, 2), (2, 5), (5, 6), (6, 9)]


def test_the_intervals_of_a_join_meet_across_an_edit_of_one_input(world):
    add(world, "join", "@after", after=[add(world, "a", "0 2 * * *"), add(world, "b", "30 * * * *")])
    world.advance("14h45m")
    add(world, "a", "@hourly")
    world.advance("1h")
    [first, second, *_later] = intervals(world, "join")
    assert second[0] == first[1]


@pytest.mark.parametrize("paused", ["root", "follower"])
def test_a_pause_leaves_a_gap_that_a_backfill_fills_exactly_even_after_an_edit(world, night, paused):
    world.advance("3h")
    api.remove(paused)
    world.advance("2d")
    api.resume(paused)
    world.settle()
    add(world, "root", "0 12 * * *")
    world.advance("10h")
    assert intervals(world, "follower") == [(-22, 2), (50, 60)]
    api.backfill("root", START, world.now)
    world.settle()
    between = [(2, 26), (26, 36), (36, 50)] if paused == "root" else [(2, 26), (26, 50)]
    assert intervals(world, "root") == intervals(world, "follower") == [(-22, 2), *between, (50, 60)]


def test_a_backfill_after_an_edit_repeats_a_failed_run_as_it_was_and_nothing_else(world, night):
    world.instant["root"] = lambda job: "error" if job.scheduled_for.day == 2 else ""
    world.advance("38h30m")
    world.instant["root"] = ""
    add(world, "root", "@hourly")
    api.backfill("root", START, world.now)
    world.advance("1h")
    assert intervals(world, "root") == intervals(world, "follower") == [(-22, 2), (2, 26), (26, 39)]


def test_the_first_run_after_a_backfill_and_an_edit_starts_where_the_backfill_ended(world):
    world.advance("2h30m")
    api.backfill(add(world, "task", "@hourly"), START + HOUR, world.now)
    world.settle()
    add(world, "task", "@daily")
    world.advance("1d")
    assert intervals(world, "task") == [(0, 1), (1, 2), (2, 24)]


def test_a_paused_first_occurrence_also_starts_where_the_backfill_ended(world):
    world.advance("2h30m")
    api.backfill(add(world, "task", "@hourly"), START + HOUR, world.now)
    world.settle()
    add(world, "task", "@daily", enabled=False)
    world.advance("1d")
    api.resume("task")
    world.settle()
    api.retry(world.runs("task")[-1])
    world.settle()
    assert intervals(world, "task") == [(0, 1), (1, 2), (2, 24)]


def test_runs_from_before_intervals_were_stored_get_theirs_from_the_migrations(world, night):
    world.advance("3d")
    api.run_now("root")
    world.settle()
    before = intervals(world, "root")
    Run.objects.update(interval_start=None, is_manual=False)
    editor = SimpleNamespace(connection=connections[alias()])
    import_module("django_sched.migrations.0004_store_origin_and_interval").mark_manual_runs(apps, editor)
    import_module("django_sched.migrations.0009_fill_intervals").fill_intervals(apps, editor)
    assert intervals(world, "root") == intervals(world, "follower") == before
    add(world, "root", "@hourly")
    assert intervals(world, "root")[1:] == intervals(world, "follower")[1:] == before[1:]
    assert api.backfill("root", START + 2 * HOUR, world.now) == []


def test_a_manual_run_keeps_its_interval_across_an_edit(world, night):
    world.advance("10h")
    api.run_now("root")
    world.advance("1h")
    add(world, "root", "@hourly")
    world.advance("1h")
    assert intervals(world, "root") == intervals(world, "follower") == [(-22, 2), (2, 10), (2, 12)]


@pytest.mark.parametrize("source", ["root", "follower"])
@pytest.mark.parametrize("needs", ["latest", "all"])
def test_a_manual_run_never_takes_the_place_of_a_scheduled_one(world, night, source, needs):
    add(world, "report", "0 6 * * *", after=Wait(source, needs=needs))
    world.instant["root"] = "error"
    world.advance("3h")
    world.instant["root"] = ""
    api.run_now("root")
    world.advance("4h")
    assert world.history("report") == ["360 prerequisite_failed"]
    api.retry(world.runs("root")[0])
    world.settle()
    assert seen_by(world.runs("report")[1]).results == {source: [2] if needs == "all" else 2}


@pytest.mark.parametrize("source", ["root", "follower"])
def test_a_manual_dependent_takes_the_newest_run_that_had_no_arguments_of_its_own(world, night, source):
    add(world, "report", "@manual", after=source)
    for kwargs in (None, {"customer": 7}):
        world.advance("3h")
        api.run_now("root", kwargs)
    world.advance("1h")
    report = api.run_now("report")
    world.settle()
    assert seen_by(report).results == {source: 3}


def test_a_total_gets_each_load_once_across_edits_of_both(world):
    add(world, "total", "0 */6 * * *", after=Wait(add(world, "load", "0 */3 * * *"), needs="all"))
    world.advance("9h30m")
    add(world, "load", "@hourly")
    world.advance("3h")
    add(world, "total", "0 15 * * *")
    world.advance("3h")
    totals = [seen_by(run).results["load"] for run in world.runs("total")]
    assert totals == [[3, 6], [9, 10, 11, 12], [13, 14, 15]]


def test_a_period_in_which_the_prerequisite_is_not_due_has_no_inputs(world):
    add(world, "total", "0 */6 * * *", after=Wait(add(world, "load", "0 2 * * *"), needs="all"))
    world.advance("13h")
    assert [seen_by(run).results["load"] for run in world.runs("total")] == [[2], []]


def test_a_period_whose_inputs_are_gone_is_not_taken_for_an_empty_one(world):
    add(world, "total", "0 */6 * * *", after=Wait(add(world, "load", "@hourly"), needs="all"))
    world.advance("13h")
    Run.objects.filter(task__name="load", scheduled_for__lt=START + 10 * HOUR).delete()  # as pruning does
    add(world, "load", "@weekly")
    api.retry(world.runs("total")[0], rerun=True)
    world.settle()
    assert world.history("total")[1] == "360 prerequisite_missing #2"


def test_a_follower_that_is_given_another_prerequisite_goes_on_where_it_was(world, night):
    add(world, "other", "@hourly")
    world.advance("4h30m")
    add(world, "follower", "@after", after="other")
    world.advance("1h")
    assert intervals(world, "follower") == [(-22, 2), (2, 5)]


def test_each_missed_occurrence_keeps_its_place_in_the_results(world):
    add(world, "total", "@daily", after=Wait(add(world, "load", "@hourly"), needs="all", on_failure="skip"))
    world.advance("2h30m")
    api.hold()
    world.advance("6h")
    api.release()
    world.advance("16h")
    [total] = world.runs("total")
    assert seen_by(total).results["load"] == [1, 2, *[None] * 5, *range(8, 25)]


@pytest.fixture
def two_fan_outs(world):
    add(world, "first", "@after", for_each=add(world, "list", "@manual"))
    add(world, "second", "@after", for_each="first")
    world.results["list"] = lambda job: ["a", "b", "c"]
    world.results["first"] = lambda job: job.key


def test_a_part_that_skipped_gives_the_next_fan_out_no_item(world, two_fan_outs):
    world.instant["first"] = lambda job: "skipped_by_job" if job.key == "[1]" else ""
    api.run_now("list")
    world.settle()
    assert [part.item for part in world.runs("second")[0].part_runs()] == ["[0]", "[2]"]


@pytest.mark.parametrize("source", ["list", "first"])
def test_a_fan_out_over_a_result_that_was_not_stored_fails(world, two_fan_outs, source):
    world.results[source] = lambda job: "[result not stored: it is not JSON] {1, 2}"
    api.run_now("list")
    world.settle()
    [step] = world.runs("first" if source == "list" else "second")
    assert step.reason == "bad_list"
    assert step.error.endswith("was not stored: it is not JSON.")


def test_a_fan_out_over_parts_of_which_some_are_gone_fails(world, two_fan_outs):
    api.run_now("list")
    world.settle()
    Run.objects.filter(task__name="first", part=1).delete()
    again = api.retry(world.runs("second")[0], rerun=True)
    world.settle()
    again.refresh_from_db()
    assert again.reason == "bad_list"
