import threading
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from django.core.mail import EmailMessage
from django.db.models import F

from django_sched import api, testing
from django_sched.engine import recorder
from django_sched.engine.tick import Event
from django_sched.models import Alert, AlertCandidate, Run, Task
from django_sched.models.database import DatabaseTime, alias, utcnow
from django_sched.services import alerts as streaks
from django_sched.services import channels, outbox
from django_sched.services.alerts import AlertService
from tests.bad_rows import locked
from tests.testapp.jobs import basic

START = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def admins(db, settings):
    settings.ADMINS = ["ops@example.com"]
    settings.MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}  # Django 6.1


@pytest.fixture
def task():
    return api.add("@manual", basic.fail, name="nightly")


@pytest.fixture
def subjects(mailoutbox):
    """Delivers, and returns the subjects of the new mails."""

    def subjects():
        mailoutbox.clear()
        outbox.deliver(channels.Mail())
        return [mail.subject.removeprefix("[Django] ") for mail in mailoutbox]

    return subjects


def step():
    """What the threads of a new scheduler do first."""
    (service := AlertService()).step()
    for sender in service.senders:
        sender.step()


def note(*runs):
    events = [Event(run.pk, run.task_id, run.task.name, run.state, run.reason, run.error) for run in runs]
    recorder.add_alert_candidates(events)
    return streaks.update(check_all=True)


def add_run(task, state, reason=""):
    at = utcnow() + timedelta(seconds=task.runs.count())
    return task.runs.create(scheduled_for=at, state=state, reason=reason, finished_at=utcnow())


def test_a_streak_is_mailed_once_and_so_is_its_end(task, subjects, mailoutbox):
    note(testing.run(task))
    assert subjects() == ['Task "nightly": failed']
    assert mailoutbox[0].to == ["ops@example.com"]
    assert "raise ValueError(message)\nValueError: boom" in mailoutbox[0].body

    note(testing.run(task))
    assert subjects() == []
    note(add_run(task, "completed"))
    assert subjects() == ['Task "nightly": recovered']
    note(add_run(task, "completed"))
    assert subjects() == []
    assert not Alert.objects.exists()

    note(testing.run(task))
    assert subjects() == ['Task "nightly": failed']


def test_a_failure_with_a_retry_left_and_a_cancel_are_not_mailed(task, subjects):
    Task.objects.update(retries=1)
    with testing.Clock() as clock:
        api.run_now(task)
        note(*clock.advance(), add_run(task, "failed", "cancelled"), add_run(task, "skipped", "missed"))
        assert subjects() == []
        note(*clock.advance("1m"))
    assert subjects() == ['Task "nightly": failed']


def test_events_that_arrive_together_keep_their_order(task, subjects):
    note(add_run(task, "completed"), add_run(task, "failed", "error"), add_run(task, "completed"))
    assert subjects() == ['Task "nightly": failed, then recovered']

    note(add_run(task, "failed", "error"))
    subjects()
    note(add_run(task, "completed"), add_run(task, "failed", "timeout"))
    assert subjects() == ['Task "nightly": failed']
    assert Alert.objects.get().ongoing


def test_three_skips_behind_one_run_are_mailed(task, subjects, mailoutbox):
    add_run(task, "skipped", "overlap")
    hung = add_run(task, "running")

    mailed = []
    for _ in range(4):
        note(add_run(task, "skipped", "overlap"))
        mailed.append(subjects())

    assert mailed == [[], [], ['Task "nightly": stuck'], []]
    hung.state, hung.finished_at = "completed", utcnow()
    hung.save()
    note(hung)
    assert subjects() == ['Task "nightly": recovered']


def test_who_is_told(task, settings, mailoutbox):
    settings.ADMINS = [("Ops", "ops@example.com")]
    own = api.add("@manual", basic.fail, alert_emails="b@example.com; a@example.com")
    note(testing.run(task), testing.run(own))
    outbox.deliver(channels.Mail())

    assert sorted(mail.to for mail in mailoutbox) == [["a@example.com", "b@example.com"], ["ops@example.com"]]


@pytest.mark.parametrize(("name", "value"), [("ADMINS", []), ("SCHED", {"ALERTS": False})])
def test_nothing_is_stored_if_nobody_is_to_be_told(task, settings, name, value):
    setattr(settings, name, value)

    note(testing.run(task))
    assert not Alert.objects.exists()
    assert not AlertCandidate.objects.exists()


def test_a_name_stays_text_in_the_subject(task, mailoutbox):
    Task.objects.update(name="é\r\nBcc: x@example.com\u2028=?utf-8?q?=0A?=")
    note(testing.run(task))
    outbox.deliver(channels.Mail())

    message = mailoutbox[0].message()
    assert mailoutbox[0].subject == '[Django] Task "é  Bcc: x@example.com = ?utf-8?q?=0A?=": failed'
    assert "Bcc" not in message


def test_many_failures_make_one_mail(subjects, mailoutbox, monkeypatch):
    monkeypatch.setattr(channels, "LISTED", 30)
    tasks = api.add_many({"schedule": "@manual", "action": basic.fail, "name": f"t{n}"} for n in range(50))
    Run.objects.bulk_create(
        Run(task=task, scheduled_for=START, finished_at=utcnow(), state="failed", reason="error")
        for task in tasks
    )
    note(*Run.objects.select_related("task"))

    assert subjects() == ["Scheduled tasks: 50 failed"]
    assert mailoutbox[0].body.count('": failed') == 30
    assert "And 20 more." in mailoutbox[0].body


def test_an_alert_outlasts_a_mail_server_that_refuses_or_hangs(task, subjects, caplog, monkeypatch):
    note(testing.run(task))
    released = threading.Event()
    with mock.patch.object(EmailMessage, "send", side_effect=ConnectionRefusedError):
        outbox.deliver(channels.Mail())
    with (
        mock.patch.object(EmailMessage, "send", lambda self: released.wait()),
        monkeypatch.context() as patch,
    ):
        patch.setattr(outbox, "SEND_TIMEOUT", 0.01)
        outbox.deliver(channels.Mail())
    released.set()

    assert "ConnectionRefusedError" in caplog.text
    assert "no answer" in caplog.text
    assert subjects() == ['Task "nightly": failed']


def test_what_another_scheduler_is_sending_is_left_until_its_claim_ends(task, subjects):
    note(testing.run(task))

    Alert.objects.update(claim="theirs", claimed_until=DatabaseTime() + 60)
    assert subjects() == []
    Alert.objects.update(claimed_until=DatabaseTime() - 1)
    assert subjects() == ['Task "nightly": failed']


def test_a_claim_is_short_and_lasts_for_as_long_as_its_sender_lives(task, monkeypatch):
    note(testing.run(task))
    lengths, waited = [], outbox.wait

    def slow_server(futures, timeout):
        lengths.append(Alert.objects.values_list(F("claimed_until") - DatabaseTime(), flat=True).get())
        Alert.objects.update(claimed_until=0)  # as if the time had passed
        return waited(futures if len(lengths) > 1 else [Future()], timeout if len(lengths) > 1 else 0)

    monkeypatch.setattr(outbox, "wait", slow_server)
    outbox.deliver(channels.Mail())
    assert [0 < length <= 10 for length in lengths] == [True, True]


def test_a_new_leader_looks_again_when_the_claim_of_a_killed_one_ends(task):
    note(testing.run(task))
    Alert.objects.update(claim="theirs", claimed_until=DatabaseTime() + 8)
    assert 0 < AlertService().step() <= 8


def test_a_burst_of_successes_costs_no_query_per_run(django_assert_max_num_queries):
    service = AlertService()
    with django_assert_max_num_queries(9, using=alias()):
        for pk in range(3_000):
            events = [Event(pk, pk, "name", "running"), Event(pk, pk, "name", "completed")]
            recorder.add_alert_candidates(events)
            service.notice(events)
        service.step()


def test_a_new_scheduler_mails_what_a_killed_one_had_only_stored(task, mailoutbox):
    run = add_run(task, "failed", "lost")
    recorder.add_alert_candidates([Event(run.pk, task.pk, task.name, run.state, run.reason)] * 2)
    step()
    add_run(task, "completed")
    step()

    assert [mail.subject.split(": ")[1] for mail in mailoutbox] == ["failed", "recovered"]


@pytest.mark.parametrize("failed_at", [None, utcnow() + timedelta(days=30)], ids=["missing", "ahead"])
def test_a_streak_without_a_usable_time_ends_with_the_next_success(task, subjects, failed_at):
    add_run(task, "completed")
    add_run(task, "failed", "error")
    Alert.objects.create(task=task, kind="failed", mailed=True, failed_at=failed_at)

    note()
    assert subjects() == []
    note(add_run(task, "completed"))
    assert subjects() == ['Task "nightly": recovered']


def test_a_success_dated_in_the_future_is_no_recovery(task, subjects):
    add_run(task, "completed")
    task.runs.update(finished_at=utcnow() + timedelta(days=30))
    note(add_run(task, "failed", "error"))

    assert subjects() == ['Task "nightly": failed']


def test_an_old_occurrence_that_is_retried_by_hand_is_a_recovery(task, subjects):
    note(add_run(task, "failed", "error"))
    subjects()
    task.runs.create(scheduled_for=utcnow() - timedelta(days=9), state="completed", finished_at=utcnow())
    streaks.update([task.pk])

    assert subjects() == ['Task "nightly": recovered']


def test_an_alert_that_is_locked_or_refused_holds_up_no_other(transactional_db, task, subjects, caplog):
    other = api.add("@manual", basic.fail, name="other")
    note(add_run(task, "failed", "error"))

    with locked(Alert.objects.get()):
        add_run(task, "completed")
        assert note(add_run(task, "failed", "error"), add_run(other, "failed", "error")).keys() == {task.pk}
        assert subjects() == ['Task "other": failed']
        assert not outbox.deliver(channels.Mail())  # or the gap between mails would grow
        assert caplog.text.count("cannot be written") == 1

    assert not note()
    assert subjects() == ['Task "nightly": failed']


def test_alerts_wait_for_a_hold_to_end(task, mailoutbox):
    testing.run(task)
    api.hold()
    step()
    assert not mailoutbox

    api.release()
    step()
    assert len(mailoutbox) == 1


def test_a_step_alerts_once_and_its_parts_neither_alert_nor_recover(world, subjects):
    world.add("step", "@after", after=api.Wait(world.add("source", "@hourly"), for_each=True))
    world.results["source"] = lambda job: ["bad", "good"]
    world.instant = {"source": "", "step": lambda job: "error" if "bad" in job.args else ""}
    world.advance("1h")
    note()
    assert subjects() == ['Task "step": failed']

    del world.instant["step"]
    world.advance("1h")
    world.finish("step")
    note()
    assert subjects() == []

    world.finish("step")
    note()
    assert subjects() == ['Task "step": recovered']


def test_a_run_that_its_job_skips_is_neither_a_failure_nor_a_recovery(world, subjects):
    world.add("a", "@hourly")
    for reason, expected in [("skipped_by_job", 0), ("error", 1), ("skipped_by_job", 0), ("", 1)]:
        world.instant["a"] = reason
        world.advance("1h")
        note()
        assert len(subjects()) == expected


def test_the_retry_of_another_one_off_run_does_not_hide_a_failure(task, subjects):
    task.runs.create(scheduled_for=START, key="other", attempt=2)
    note(task.runs.create(scheduled_for=START, key="one", state="failed", reason="error", finished_at=START))

    assert subjects() == ['Task "nightly": run failed']
