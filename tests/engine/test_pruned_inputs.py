"""Pruning spares a few old runs. None of them may pass for an input that has gone."""

from datetime import timedelta

import pytest

from django_sched import api
from django_sched.api import Wait
from django_sched.models import PrunedPeriod, Run
from django_sched.services.pruning import prune
from tests.engine.test_intervals import HOUR, add, seen_by
from tests.world import START


def prune_between(first, last, *names):
    runs = Run.objects.filter(
        task__name__in=names, scheduled_for__range=(START + first * HOUR, START + last * HOUR)
    )
    PrunedPeriod.extend(runs)
    runs.delete()


@pytest.mark.parametrize("source", ["load", "clean"])
@pytest.mark.parametrize("needs", ["latest", "all"])
def test_an_older_run_does_not_stand_in_after_a_change_to_a_rarer_schedule(world, source, needs):
    add(world, "clean", "@after", after=add(world, "load", "@hourly"))
    add(world, "report", "30 */4 * * *", after=Wait(source, needs=needs))
    world.advance("10h")
    prune_between(2, 8, "load", "clean")
    add(world, "load", "@weekly")
    world.settle()

    api.retry(Run.objects.get(task__name="report", scheduled_for=START + 4.5 * HOUR), rerun=True)
    world.settle()

    assert "270 prerequisite_missing #2" in world.history("report")


@pytest.mark.parametrize("source", ["load", "clean"])
def test_a_pruned_manual_run_does_not_put_the_latest_occurrence_in_doubt(world, source):
    add(world, "clean", "@after", after=add(world, "load", "0 1 * * *"))
    add(world, "report", "0 6 * * *", after=source)
    world.advance("2h")
    api.run_now("load")
    world.advance("1h")
    prune_between(2, 2, "load", "clean")
    world.advance("4h")
    assert seen_by(world.runs("report")[0]).results == {source: 1}


def test_a_dependent_that_waits_for_long_keeps_its_input(world, settings):
    settings.SCHED = {**settings.SCHED, "KEEP_RUNS": "1h"}
    add(world, "report", "30 1 * * *", after=add(world, "load", "@hourly"), retries=1, retry_delay="6h")
    world.instant["report"] = lambda job: "error" if job.attempt == 1 else ""
    world.advance("7h")
    assert prune(world.now)
    world.advance(timedelta(hours=3))
    assert seen_by(world.runs("report")[1]).results == {"load": 1}
