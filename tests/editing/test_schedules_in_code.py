"""In docs/how-to/schedules-in-code.md, each "after" fires when its "before" does."""

from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from apscheduler.triggers.cron import CronTrigger

from django_sched import api, schedules
from tests.site.test_docs import ROOT, examples

pytestmark = pytest.mark.django_db

START = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.fixture
def page(monkeypatch):
    """The page's variables. Its declarations are stored as tasks."""

    def scheduled(schedule, **fields):
        return lambda function: api.add(schedule, "tests.testapp.jobs.basic.nothing", **fields)

    monkeypatch.setattr(api, "scheduled", scheduled)
    variables = {"__name__": "example"}
    for code, _runs in examples(ROOT / "docs/how-to/schedules-in-code.md"):
        exec(code, variables)
    return variables


def schedule_of(name):
    task = api.get_task(name)
    return schedules.parse(task.schedule, task.timezone)


def test_apscheduler(page):
    trigger, previous = page["scheduler"].get_job("digest").trigger, START
    for time in islice(schedule_of("digest").times_after(START), 300):
        assert trigger.get_next_fire_time(None, previous + timedelta(seconds=1)) == time
        previous = time
    assert page["scheduler"].get_job("poll").trigger.interval == schedule_of("poll").interval
    assert f"{CronTrigger.from_crontab('0 9 * * 0', UTC).get_next_fire_time(None, START):%A}" == "Monday"


def test_django_crontab(page):
    archive, clear = page["CRONJOBS"]
    assert (archive[0], archive[3]) == (schedule_of("archive").text, api.get_task("archive").kwargs)
    assert clear[0] == schedule_of("clear sessions").text


def test_beat_schedule(page):
    theirs, previous = page["beat_schedule"]["invoices"]["schedule"], START
    theirs.nowfun = lambda: previous
    for time in islice(schedule_of("invoices").times_after(START), 24):
        assert previous + theirs.remaining_estimate(previous) == time
        previous = time
    assert page["beat_schedule"]["refresh"]["schedule"] == schedule_of("refresh").interval.total_seconds()
