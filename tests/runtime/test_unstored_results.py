"""The text that takes the place of a result which could not be stored is never read as data."""

import copy
import json

import pytest
from django.core import serializers

from django_sched import api, testing
from django_sched.models import Run
from django_sched.runtime.context import CurrentRun
from tests.commands import sched

MARKER = "[result not stored: it is over 65536 bytes] ['a@example.com', ...]"
"""As 0.2.0 stored it too."""


def inputs_of(run):
    return CurrentRun(run.pk, run.task_id, run.task.name, run.scheduled_for, run.attempt)


def naming(run):
    return pytest.raises(Exception, match=rf"run {run.pk} was not stored: it is over 65536 bytes\.")


@pytest.fixture
def large(world):
    world.add("count", "@after", after=[world.add("large", "@hourly"), world.add("small", "@hourly")])
    world.instant = {"large": "", "small": "", "count": ""}
    world.results = {"large": lambda job: MARKER, "small": lambda job: 3}
    world.advance("1h")
    return world.runs("large")[0]


def test_a_dependent_that_reads_it_fails(db):
    api.add("@manual", "tests.testapp.jobs.basic.addresses", name="addresses")
    api.add("@after", "tests.testapp.jobs.basic.count_addresses", name="count", after="addresses")

    runs = testing.run_pipeline("addresses")

    assert (runs["addresses"].state, runs["count"].state) == ("completed", "failed")
    assert f"The result of run {runs['addresses'].pk} was not stored: it is over" in runs["count"].error


@pytest.mark.parametrize(
    "read",
    [
        lambda run: run.results["large"],
        lambda run: run.results.get("large"),
        lambda run: list(run.results.values()),
        lambda run: {**run.results},
        lambda run: run.prerequisites["large"].result,
        lambda run: run.prerequisites["large"][2],
        lambda run: run.prerequisites["large"]._asdict(),
    ],
)
def test_every_way_for_a_job_to_read_it_raises(world, large, read):
    with naming(large):
        read(inputs_of(world.runs("count")[0]))


def test_the_rest_can_still_be_read(world, large):
    run = inputs_of(world.runs("count")[0])

    assert (run.results["small"], "large" in run.results) == (3, True)
    assert run.prerequisites["large"].state == "completed"


def test_one_among_a_list_of_results_raises(world):
    source = world.add("source", "@hourly")
    step = world.add("step", "@after", for_each=source)
    world.add("gather", "@after", after=step)
    world.instant = dict.fromkeys(["source", "step", "gather"], "")
    world.results = {"source": lambda job: [1, 2], "step": lambda job: MARKER if "2" in job.args else 1}
    world.advance("1h")

    with naming(Run.objects.get(part=1)):
        inputs_of(world.runs("gather")[0]).results["step"]


def test_a_run_raises_but_can_be_refreshed_saved_dumped_and_shown(large, admin_client):
    large.refresh_from_db()
    large.save()
    dump = serializers.serialize("json", [large])
    assert json.loads(dump)[0]["fields"]["result"] == MARKER
    [loaded] = serializers.deserialize("json", dump)
    loaded.save()

    for run in (large, copy.copy(large), loaded.object, Run.objects.defer("result").get(pk=large.pk)):
        with naming(large):
            len(run.result)
    with pytest.raises(TypeError):
        len(Run.objects.values_list("result", flat=True).get(pk=large.pk))
    shown = sched("show", str(large.pk), "--json").json
    assert "result" not in shown
    assert shown["result_not_stored"] == MARKER
    assert MARKER in sched("show", str(large.pk)).out
    assert "it is over 65536 bytes" in admin_client.get(f"/admin/django_sched/run/{large.pk}/change/").text
