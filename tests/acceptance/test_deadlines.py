"""With real schedulers, a late alert arrives once, and soon after the deadline, whatever the cause."""

import json
import re
from collections import Counter
from datetime import timedelta

import pytest

from django_sched import api
from django_sched.models import Alert, DeadlineState, Run
from django_sched.models.database import utcnow
from tests.testapp.jobs import basic
from tests.waiting import wait_for

SOON = 15
"""Seconds. A check that waited for the next poll would take 60."""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "answer").touch()
    return {"DJANGO_SETTINGS_MODULE": "tests.monitored_settings", "MONITORED_FOLDER": str(tmp_path)}


@pytest.fixture
def mailed(tmp_path):
    """Waits for this many late alerts, and returns the task and the cause of each."""

    def read():
        path = tmp_path / "bodies"
        text = "\n".join(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else ""
        return re.findall(r'Task "([^"]+)": late\nThe run for .*? by .*?\. (?:Run \d+ of )?(.*)', text)

    def mailed(count):
        wait_for(lambda: len(read()) >= count and not Alert.objects.filter(kind="late").exists(), SOON)
        assert Counter(name for name, _why in read()).most_common(1)[0][1] == 1
        return dict(read())

    return mailed


def pipeline(name, at, job, **fields):
    """A step with this name at this time, and behind it a report that has three seconds."""
    step = api.add(f"@at {at.isoformat()}", job, name=name, **fields)
    api.add("@after", basic.nothing, name=f"{name} report", after=step, deadline="3s")


def in_seconds(seconds):
    return utcnow().replace(microsecond=0) + timedelta(seconds=seconds)


def test_each_cause_is_named_and_a_punctual_run_sends_none(runscheduler, env, mailed):
    runscheduler("--workers", "8", env=env, GROUP_LIMITS={"one": 1})
    api.run_now(api.add("@manual", basic.hang, name="hog", group="one"))
    at = in_seconds(3)
    pipeline("punctual", at, basic.nothing)
    pipeline("slow", at, basic.hang)
    pipeline("failed", at, basic.fail)
    pipeline("skipped", at, basic.skip)
    pipeline("paused", at, basic.nothing, enabled=False)
    pipeline("grouped", at, basic.nothing, group="one")
    pipeline("snoozed", at, basic.snooze)

    assert mailed(6) == {
        "slow report": '"slow" is still running.',
        "failed report": '"failed" failed: raised an error.',
        "skipped report": '"skipped" was skipped: skipped by its job.',
        "paused report": '"paused" is paused.',
        "grouped report": '"grouped" waits for room in its group.',
        "snoozed report": '"snoozed" has snoozed.',
    }
    assert DeadlineState.objects.get(task__name="punctual report").late_for is None
    assert Run.objects.get(task__name="slow").state == "running"


def test_a_missed_step_and_no_free_worker(runscheduler, env, mailed):
    api.run_now(api.add("@manual", basic.hang, name="hog", priority=9))
    pipeline("missed", at := in_seconds(2), basic.nothing, catch_up_window="1ms")
    pipeline("starved", at, basic.nothing)
    wait_for(lambda: utcnow() > at)
    runscheduler("--workers", "1", env=env)

    assert mailed(2) == {
        "missed report": '"missed" was skipped: missed.',
        "starved report": '"starved" waits for a free worker.',
    }


def test_a_leader_that_is_killed_at_the_deadline_neither_loses_nor_repeats_the_alert(
    runscheduler, env, mailed
):
    leader = runscheduler(env=env, LEASE="1s")
    standby = runscheduler(env=env, LEASE="1s")
    pipeline("first", at := in_seconds(2), basic.skip)
    wait_for(lambda: utcnow() >= at + timedelta(seconds=3))
    leader.kill()
    leader.wait()
    assert list(mailed(1)) == ["first report"]

    pipeline("second", in_seconds(2), basic.skip)
    standby.kill()
    runscheduler(env=env, LEASE="1s")
    assert list(mailed(2)) == ["first report", "second report"]
