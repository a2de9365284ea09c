"""The monitors that check-ins ask Sentry for. Sentry reads cron lines with cronsim."""

from datetime import UTC, datetime
from itertools import islice

import pytest
from cronsim import CronSim

from django_sched import api
from django_sched.tracing.sentry import monitor_config
from tests.testapp.jobs import basic

pytestmark = pytest.mark.django_db(databases="__all__")


def add(schedule="@daily", **fields):
    return api.add(schedule, basic.nothing, timezone="UTC", **fields)


@pytest.mark.parametrize(
    "line",
    [
        *["0 9 * * sat-sun", "0 9 * * mon-sun", "0 9 * * 7-2", "0 9 * * 1/2", "0 9 1 * fri-sun"],
        *["5-5/2 */6 * jan-mar *", "0 9 */2 * sat-sun", "0 9 1-7 * */3,sat-sun", "0 9 1-31 * mon"],
    ],
)
def test_sentry_expects_the_times_at_which_the_task_fires(line):
    task, start = add(line), datetime(2027, 1, 1, tzinfo=UTC)
    expected = CronSim(monitor_config(task)["schedule"]["value"], start)
    assert list(islice(expected, 50)) == list(islice(task.timing.parse().times_after(start), 50))


@pytest.mark.parametrize(
    ("timeout", "minutes"), [(None, 10_080), ("90s", 3), ("7d", 10_080), ("30d", 10_080)]
)
def test_a_run_may_take_as_long_as_its_timeout_within_sentrys_limit(timeout, minutes):
    assert monitor_config(add(timeout=timeout))["max_runtime"] == minutes


def test_a_run_may_start_as_late_as_its_task_allows():
    def margin(*args, **fields):
        return monitor_config(add(*args, **fields))["checkin_margin"]

    assert margin() == 5
    assert margin(jitter="10m") == 15
    assert margin("@hourly", after=add()) == margin("@hourly", group="psp") == 60
    assert margin("@every 2h", overlap="queue") == 120
    assert margin("@yearly", group="psp") == 40_320
