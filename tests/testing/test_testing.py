from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
from django.contrib.auth.models import Group
from django.core.exceptions import ValidationError
from django.test import TestCase

from django_sched import api, signals, testing
from django_sched.models import Node, Run, Task
from tests.declaring import code  # noqa: F401
from tests.testapp.jobs import basic, inprocess

START = datetime(2030, 1, 1, tzinfo=UTC)


def summary(runs):
    return [(run.task.name, f"{run.scheduled_for:%d %H:%M}", run.reason or run.state) for run in runs]


def test_a_task_runs_alone_and_is_recorded(db):
    first = api.add("@every 50ms", basic.nothing, name="first")
    api.add("@daily", basic.echo, name="task", args=["héllo"], after=first)
    api.add("@after", basic.nothing, name="follower", after="task")

    run = testing.run("task")

    assert (run.state, run.result, run.output) == ("completed", "héllo", "héllo\n")
    assert list(Run.objects.all()) == [run]


def test_mocks_apply_inside_a_job_and_in_its_place(db):
    task = api.add("@manual", inprocess.uses_fetch)
    assert "ConnectionError" in testing.run(task).error

    with mock.patch.object(inprocess, "fetch", return_value=1):
        assert testing.run(task).result == 1
    with mock.patch.object(inprocess, "uses_fetch", return_value=2):
        assert testing.run(task).result == 2
    with mock.patch.object(inprocess, "uses_fetch", mock.AsyncMock(return_value=3)):
        assert testing.run(task).result == 3


def test_retries_pass_in_simulated_time_and_no_schedule_fires_meanwhile(db):
    api.add("@every 1m", basic.nothing)
    task = api.add("@every 1m", inprocess.uses_fetch, retries=5, retry_delay="10m")

    with mock.patch.object(inprocess, "fetch", side_effect=[OSError, OSError, "at last"]):
        run = testing.run(task)

    assert (run.attempt, run.result, Run.objects.count()) == (3, "at last", 3)
    assert run.started_at - run.scheduled_for > timedelta(minutes=30)


def test_a_pipeline_runs_as_one_occurrence_each_time(db):
    api.add("0 2 * * *", basic.echo, name="extract")
    api.add("@weekly", basic.echo, name="rates", args=[2])
    api.add("@after", basic.prerequisite_results, name="join", after=["extract", "rates"])
    api.add("0 3 * * *", basic.prerequisite_results, name="report", after="join")
    api.add("@daily", basic.nothing, name="unrelated")

    with testing.Clock(START):
        runs = testing.run_pipeline("extract")
        with mock.patch.object(basic, "echo", side_effect=OSError):
            again = testing.run_pipeline("report")

    assert list(runs) == ["extract", "rates", "join", "report"]
    assert runs["report"].result == {"join": {"extract": "hello", "rates": 2}}
    assert [again[name].reason for name in runs] == ["error"] * 2 + ["prerequisite_failed"] * 2


def test_the_clock_runs_what_comes_due(db):
    api.add("0 2 * * *", inprocess.describes_its_run, name="nightly", timezone="UTC")
    with testing.Clock(START) as clock:
        api.add("@every 20h", basic.fail, name="often")

        assert clock.advance("1h59m") == []
        runs = clock.advance(to=START + timedelta(hours=26))

        assert clock.now == START + timedelta(hours=26)
        with pytest.raises(ValueError, match="cannot go back"):
            clock.advance(to=START)
    assert summary(runs) == [
        ("nightly", "01 02:00", "completed"),
        ("often", "01 20:00", "error"),
        ("nightly", "02 02:00", "completed"),
    ]
    assert runs[0].result == ["nightly", "2030-01-01T02:00:00+00:00", 1, {}]
    assert (runs[0].progress_done, runs[0].progress_total) == (1, 2)
    assert api.run_now("often").scheduled_for.year != 2030


def test_a_wait_runs_out_across_several_advances(db):
    api.add("@manual", basic.nothing, name="never")
    task = api.add("@manual", basic.nothing, name="waits", after=api.Wait("never", delay="30m"))
    with testing.Clock(START) as clock:
        api.run_now(task)

        assert clock.advance("29m") == []
        assert summary(clock.advance("1m")) == [("waits", "01 00:00", "wait_timeout")]


def test_the_clock_sees_edits_that_send_no_signal(db):
    api.add("@hourly", basic.nothing)
    with testing.Clock(START) as clock:
        assert len(clock.advance("1h")) == 1
        Task.objects.update(enabled=False)

        assert clock.advance("400d") == []


def test_a_preview_calls_and_keeps_nothing(db):
    api.add("0 2 * * *", basic.fail, name="first", timezone="UTC")
    api.add("@after", basic.fail, name="second", after="first")
    with testing.Clock(START) as clock:
        runs = clock.preview("1d")

        assert summary(runs) == [("first", "01 02:00", "completed"), ("second", "01 02:00", "completed")]
        assert (clock.now, Run.objects.count()) == (START, 0)
        assert [run.reason for run in clock.advance("1d")] == ["error", "prerequisite_failed"]


def test_a_remote_executors_task_runs_here(db, settings):
    settings.SCHED = {"EXECUTORS": {"far": {"BACKEND": "celery"}}}
    api.add("@manual", basic.fail, name="first", executor="far", retries=1)
    api.add("@after", basic.echo, name="second", executor="far", after=api.Wait("first", on_failure="skip"))

    runs = testing.run_pipeline("first")

    assert (runs["first"].attempt, runs["second"].result) == (2, "hello")


def test_signals_are_sent_around_the_job(db):
    seen = []

    def receiver(sender, run, **kwargs):
        seen.append((sender, run.state))

    task = api.add("@manual", inprocess.uses_fetch)
    with mock.patch.object(inprocess, "fetch", lambda: seen.append("job")):
        signals.run_started.connect(receiver)
        signals.run_finished.connect(receiver)
        try:
            testing.run(task)
        finally:
            signals.run_started.disconnect(receiver)
            signals.run_finished.disconnect(receiver)

    assert seen == [(Run, "running"), "job", (Run, "completed")]


@pytest.mark.parametrize("job", [inprocess.bad_sql, inprocess.duplicate_rows])
def test_a_failed_query_does_not_spoil_the_tests_transaction(db, job):
    assert testing.run(api.add("@manual", job)).reason == "error"
    assert not Group.objects.exists()


def test_ctrl_c_reaches_the_test_runner(db):
    task = api.add("@manual", inprocess.uses_fetch)
    with (
        mock.patch.object(inprocess, "fetch", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        testing.run(task)


def test_bad_declarations_are_not_loaded_in_silence(db, code):  # noqa: F811
    code('@api.scheduled("@dayly")\ndef a(): pass')
    with pytest.raises(ValidationError, match="schedule"):
        testing.load_declarations()


def test_a_fake_run_needs_no_database():
    with testing.FakeRun(task_name="t", scheduled_for=START, attempt=2, results={"a": 1}) as run:
        assert inprocess.describes_its_run() == ["t", START.isoformat(), 2, {"a": 1}]

    assert (run.reported, run.last_success, api.current_run()) == ([(1, 2)], None, None)


class UnderTestCase(TestCase):
    databases = "__all__"

    def names(self):
        return set(Group.objects.values_list("name", flat=True))

    def test_an_async_job_shares_the_transaction(self):
        Group.objects.create(name="staff")
        api.add("@manual", basic.echo, name="first")
        api.add("@after", inprocess.copies_groups, name="second", after="first")

        assert testing.run_pipeline("first")["second"].result == {"first": "hello"}
        assert self.names() == {"staff", "copy of staff"}

    def test_a_job_writes_as_it_would_in_a_worker(self):
        run = testing.run(api.add("@manual", inprocess.writes_and_fails))

        assert "afterwards" in run.error
        assert self.names() == {"in a block", "on commit"}


def test_a_pipeline_gives_a_summary_the_one_run_that_it_makes(db):
    api.add("* * * * *", basic.nothing, name="load")
    api.add("@yearly", basic.nothing, name="summary", after=api.Wait("load", needs="all"))

    runs = testing.run_pipeline("load")

    assert (runs["summary"].state, runs["summary"].used) == ("completed", [runs["load"].pk])


def test_a_manual_task_is_run_with_its_job_mocked(db):
    task = api.add("@manual", "tests.testapp.jobs.inprocess.uses_fetch")
    with mock.patch(task.action, return_value=7):
        assert testing.run(task).result == 7


def test_the_clock_stores_what_runs_wait_for(db):
    with testing.Clock(START) as clock:
        task = api.add("0 2 * * *", basic.nothing, timezone="UTC", overlap="queue", deadline="1h")
        with mock.patch.object(basic, "nothing", side_effect=api.Snooze("7d")):
            clock.advance("28h")
        assert clock.late[-1].text.endswith("waits for an earlier run of its task.")
    assert task.runs.latest("scheduled_for").waiting_for == "turn"
    assert not Node.objects.exists()


def test_a_function_stands_for_the_one_task_that_runs_it(db):
    with pytest.raises(Task.DoesNotExist, match=r"basic.echo'.*load_declarations"):
        testing.run(basic.echo)
    task = api.add("@daily", basic.echo, name="list", args=[[1]])
    assert api.get_task(basic.echo) == task
    assert testing.run(basic.echo).result == [1]
    follower = api.add("@after", basic.nothing, after=basic.echo)
    step = api.add("@after", "tests.testapp.jobs.waking.charge", for_each=basic.echo)
    assert {edge.task for edge in task.dependents.all()} == {follower, step}

    api.add("@daily", basic.echo, name="other", args=[2])
    with pytest.raises(ValidationError, match="Name one of them: list, other"):
        api.run_now(basic.echo)
