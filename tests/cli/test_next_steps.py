"""Alerts, checks and commands say what a run waits for, and what to do next."""

import pytest

from django_sched import api, testing
from django_sched.checks import check_alert_urls
from django_sched.models import Alert, Run
from django_sched.services import alerts
from tests.commands import sched
from tests.testapp.jobs import basic, waking


@pytest.fixture
def clock(db, settings):
    settings.ADMINS = ["ops@example.com"]
    with testing.Clock("2030-03-01 00:00Z") as clock:
        yield clock


@pytest.fixture
def failed(clock):
    api.add("@manual", basic.fail, name="extract")
    api.add("@after", basic.nothing, name="transform", after="extract")
    api.add("@after", basic.nothing, name="report", after="transform")
    api.run_now("extract")
    return {run.task.name: run for run in clock.advance()}


def test_a_failure_alert_names_the_run_at_the_root(failed):
    alerts.update()
    text = Alert.objects.get(task__name="report").text
    assert f'The cause is run {failed["extract"].pk} of "extract" (error).' in text


def test_a_retry_that_would_fail_again_names_the_run_to_retry(failed):
    refused = sched("retry", str(failed["report"].pk))
    assert refused.code == 1
    assert f"Retry run {failed['extract'].pk} of extract, or add --upstream." in refused.err
    assert not Run.objects.unfinished().exists()

    assert sched("retry", str(failed["report"].pk), "--upstream").code == 0
    assert Run.objects.unfinished().count() == 3


def test_commands_show_a_snooze_and_what_waits_behind_it(clock):
    task = api.add("@manual", waking.wait, overlap="queue")
    first = api.run_now(task)
    clock.advance("1m")
    second = api.run_now(task)
    clock.advance()

    assert [row["waiting_for"] for row in sched("runs", "--json").json] == ["turn", "time"]
    assert "WAITING FOR" in sched("runs").out
    shown = sched("show", str(first.pk)).out
    assert "It has snoozed until 2030-03-0" in shown
    assert "Message:\nWaiting for a yes." in shown
    assert "true or false" in sched("wake", str(first.pk), "--value", "False").err
    assert "has not snoozed" in sched("wake", str(second.pk)).out
    assert sched("wake", str(first.pk)).out == f"Woke run {first.pk}.\n"


def test_only_mail_gets_the_message_of_a_late_snooze(clock, settings):
    settings.SCHED = {**settings.SCHED, "ALERT_URLS": ["json://hooks.invalid/"]}
    api.add("0 2 * * *", waking.wait, timezone="UTC", deadline="1h")
    clock.advance("4h")
    has_message = {a.channel == Alert.MAIL: "Waiting for a yes." in a.text for a in Alert.objects.all()}
    assert has_message == {True: True, False: False}


def test_a_web_address_among_the_alert_urls_gets_a_hint(settings):
    settings.SCHED = {**settings.SCHED, "ALERT_URLS": ["https://hooks.invalid/s3cret"]}
    [error] = check_alert_urls()
    assert "jsons://" in error.msg
    assert "s3cret" not in error.msg
