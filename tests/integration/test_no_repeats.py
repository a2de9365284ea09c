"""Without `rerun`, no period is worked on twice. Day 1 is 1 January 2030."""

from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError

from django_sched import api
from tests.commands import sched

DAY = timedelta(days=1)


def made(plan):
    return [f"{run.task.name} {run.scheduled_for:%d %H}" for run in plan]


@pytest.fixture
def charge(world):
    world.instant = {"charge": "", "report": ""}
    return world.add("charge", "0 2 * * *")


def test_a_completed_run_is_retried_only_as_a_rerun(world, charge):
    world.advance("1d")
    [run] = world.runs("charge")

    with pytest.raises(ValidationError, match="Ask for a rerun"):
        api.retry(run)
    assert api.retry(run, rerun=True).attempt == 2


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
