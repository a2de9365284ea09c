"""The `django.tasks` back end, on a simulated clock. `tests/libraries` has it with real workers."""

from datetime import timedelta
from importlib import import_module

import django_tasks
import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db import transaction
from django.utils import timezone

from django_sched import api, testing
from django_sched.backend import SchedBackend
from django_sched.models import Run, Task
from django_sched.models.database import alias
from django_sched.remote import load_backend
from django_sched.text.results import ResultNotStored
from tests.commands import sched
from tests.testapp import backported, queued
from tests.testapp.queued import PACKAGE, double, echo, misbehave, third_time

pytestmark = pytest.mark.django_db(databases="__all__")

exceptions, signals = import_module(f"{PACKAGE}.exceptions"), import_module(f"{PACKAGE}.signals")
BACKEND = {"BACKEND": "django_sched.backend.SchedBackend"}


@pytest.fixture(autouse=True)
def clock(settings, db):
    settings.TASKS = {"default": BACKEND, "other": BACKEND | {"QUEUES": ["mail"]}}
    queued.calls.clear()
    with testing.Clock() as clock:
        yield clock


@pytest.fixture
def heard():
    found = []

    def hear(signal, sender, task_result, **kwargs):
        found.append((names[signal], sender, task_result.id, task_result.status))

    names = {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}
    for signal in names:
        signal.connect(hear)
    yield found
    for signal in names:
        signal.disconnect(hear)


def ended(result, clock, by="0"):
    clock.advance(by)
    result.refresh()
    return result


def options(function, **fields):
    return api.add("@manual", function, name=function.module_path, **fields)


def test_an_enqueued_task_is_a_run_of_the_task_that_its_path_names(clock, heard):
    result = echo.enqueue((1, b"two"), three={"n": 3})
    assert (result.status, result.attempts, result.args) == ("READY", 0, [[1, "two"]])
    assert echo.get_result(result.id) == result
    assert len(result.id) < 64

    [run] = clock.advance()
    assert (run.task.name, run.state) == ("tests.testapp.queued.echo", "completed")
    result.refresh()
    assert (result.return_value, result.attempts) == ([[[1, "two"]], {"three": {"n": 3}}], 1)
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    statuses = {"enqueued": "READY", "started": "RUNNING", "finished": "SUCCESSFUL"}
    assert heard == [(name, SchedBackend, result.id, status) for name, status in statuses.items()]


def test_async_tasks_and_callers(clock, heard):
    result = async_to_sync(double.aenqueue)(4)
    clock.advance()
    assert async_to_sync(double.aget_result)(result.id).return_value == 8
    assert [status for *_rest, status in heard] == ["READY", "RUNNING", "SUCCESSFUL"]


def test_each_call_has_its_own_priority_time_queue_and_back_end(clock):
    later = timezone.now() + timedelta(hours=1)
    deferred = echo.using(run_after=later, backend="other", queue_name="mail").enqueue("later")
    for priority in (-5, 0, 100):
        echo.using(priority=priority).enqueue(priority)

    assert ended(deferred, clock, "59m").status == "READY"
    assert queued.calls == [(100,), (0,), (-5,)]
    assert ended(deferred, clock, "2m").status == "SUCCESSFUL"
    assert echo.get_result(deferred.id).task == deferred.task


def test_a_queue_with_the_name_of_an_executor_runs_there():
    echo.using(queue_name="shared").enqueue()
    echo.enqueue()
    assert [run.executor for run in Run.objects.order_by("pk")] == ["shared", ""]
    with pytest.raises(exceptions.TaskException, match="Queue 'typo'"):
        echo.using(queue_name="typo")


def test_one_result_covers_all_attempts(clock, heard):
    options(third_time, retries=5, retry_delay="1m")
    result = ended(third_time.enqueue(), clock)
    assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)

    assert ended(result, clock, "1h").return_value == "lucky"
    assert queued.calls == [(result.id, "RUNNING", n, n - 1) for n in (1, 2, 3)]
    assert [error.exception_class for error in result.errors] == [KeyError, KeyError]
    assert "raise KeyError(context.attempt)" in result.errors[0].traceback
    assert result.attempts == 3
    assert result.started_at < result.last_attempted_at
    assert [name for name, *_rest in heard] == ["enqueued", *["started"] * 3, "finished"]


@pytest.mark.parametrize(("how", "kind"), [("uuid", TypeError), ("huge", ResultNotStored), ("no", KeyError)])
def test_a_failure_has_its_class_and_no_value(clock, how, kind):
    result = ended(misbehave.enqueue(how), clock)
    assert (result.status, [error.exception_class for error in result.errors]) == ("FAILED", [kind])
    with pytest.raises(ValueError, match="failed"):
        result.return_value  # noqa: B018


def test_a_skip_succeeds_a_snooze_is_ready_and_a_cancel_fails(clock):
    skipped, snoozed, cancelled = (misbehave.enqueue(how) for how in ("skip", "snooze", "snooze"))
    assert ended(skipped, clock).return_value is None
    assert ended(snoozed, clock).status == "READY"
    api.cancel(Run.objects.latest("pk"))

    assert (ended(snoozed, clock, "1h").return_value, snoozed.attempts) == ("awake", 1)
    assert ended(cancelled, clock).errors[0].exception_class.__name__ == "CancelledError"


def test_a_paused_function_waits(clock):
    api.remove(options(echo))
    result = echo.enqueue()
    assert ended(result, clock, "1h").status == "READY"
    api.resume(echo.module_path)
    assert ended(result, clock).status == "SUCCESSFUL"


def test_it_is_part_of_the_callers_transaction(clock):
    with transaction.atomic(alias()):
        lost = echo.enqueue("lost")
        transaction.set_rollback(True, alias())
    echo.enqueue("kept")
    clock.advance()
    assert queued.calls == [("kept",)]
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        lost.refresh()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: double.enqueue(timezone.now()), TypeError),
        (lambda: double.enqueue(float("nan")), ValidationError),
        (lambda: double.enqueue("\0"), ValidationError),
        (lambda: double.enqueue(), ValidationError),
        (lambda: double.enqueue(m=1), ValidationError),
        (lambda: queued.misnamed.enqueue(), ValidationError),
    ],
)
def test_a_bad_call_raises_in_the_caller_and_stores_nothing(call, error):
    with pytest.raises(error):
        call()
    assert not Run.objects.exists()
    assert not Task.objects.exists()


@pytest.mark.parametrize("id", ["", "1", None, "1-1-a", "9" * 18 + "-" + "9" * 17 + "-a", "1-1-\0", "٣-1-a"])
def test_an_unknown_id_has_no_result(id):
    with pytest.raises(exceptions.TaskResultDoesNotExist):
        echo.get_result(id)


def test_the_backport_gets_its_own_classes_on_every_version_of_django(clock):
    result = ended(backported.kind_of_context.enqueue(), clock)
    assert isinstance(result, django_tasks.TaskResult)
    assert result.return_value == "django_tasks.base"
    for package in (django_tasks, import_module(PACKAGE)):
        assert type(package.task(queued.plain)) is import_module(f"{package.__name__}.base").Task
    with pytest.raises(django_tasks.exceptions.TaskResultDoesNotExist):
        backported.kind_of_context.get_result("1")


def test_people_cannot_call_a_function_that_only_code_may_enqueue(clock):
    echo.enqueue("from code")
    task = api.get_task(echo.module_path)
    for refused in [
        lambda: options(echo, kwargs={"a": 1}),
        lambda: api.add("@daily", echo, name=task.name),
        lambda: api.run_now(task, {"a": 1}),
        lambda: api.run_at(task, "0s", args=["mine"]),
        lambda: api.enqueue_many(task, [{"a": 1}]),
        lambda: api.add("@manual", "tests.testapp.queued.plain"),
        lambda: api.add("@manual", "this.s"),
    ]:
        with pytest.raises(ValidationError, match="not allowed"):
            refused()

    by_hand = api.run_now(task)
    Task.objects.update(args=["mine"], kwargs={"a": 1})
    clock.advance()
    by_hand.refresh_from_db()
    assert (by_hand.reason, queued.calls) == ("bad_action", [("from code",)])


def test_runs_cannot_be_turned_to_another_such_function(clock):
    double.enqueue(1)
    options(echo).delete()
    api.add("@manual", echo, name=double.module_path)
    assert [run.reason for run in clock.advance()] == ["bad_action"]
    assert not queued.calls


def test_the_admin_shows_such_a_task_as_sound_and_gives_it_options(admin_client):
    echo.enqueue()
    assert "not allowed" not in admin_client.get("/admin/django_sched/task/").text
    options(echo, retries=2).full_clean()


def test_the_executor_for_django_tasks_refuses_this_back_end():
    with pytest.raises(ImproperlyConfigured, match="cannot send runs to itself"):
        load_backend("remote", {"BACKEND": "django_tasks"})


def test_a_retry_by_hand_belongs_to_the_same_result(clock):
    result = ended(third_time.enqueue(), clock)
    for _ in range(2):
        assert result.status == "FAILED"
        api.retry(Run.objects.latest("pk"))
        ended(result, clock)
    assert (result.return_value, result.attempts, len(result.errors)) == ("lucky", 3, 2)


def test_an_enqueued_task_obeys_its_lock_and_rate_and_takes_followers(clock, settings):
    settings.SCHED = {**settings.SCHED, "RATE_LIMITS": {"psp": "2/m"}}
    source = options(double, group="psp", lock="n:{n}")
    follower = api.add("@after", "tests.testapp.jobs.basic.prerequisite_results", after=source)
    results = [double.enqueue(1), double.enqueue(n=2), double.enqueue(1)]

    assert [ended(result, clock).status for result in results] == ["SUCCESSFUL", "SUCCESSFUL", "READY"]
    clock.advance("61s")
    assert [run.lock for run in source.runs.order_by("pk")] == ["n:1", "n:2", "n:1"]
    assert sorted(run.result[source.name] for run in follower.runs.all()) == [2, 2, 4]


def test_a_fan_out_gives_people_no_way_to_pass_an_item(clock):
    source = api.add("@manual", "tests.testapp.jobs.billing.charge", args=["mine"])
    Run.objects.create(task=source, scheduled_for=clock.now, state="completed", result=["mine"])
    Run.objects.update(finished_at=clock.now)
    options(echo, for_each=source)
    echo.enqueue("from code")
    clock.advance()
    assert not any("mine" in call for call in queued.calls)


def test_django_logs_a_failure_and_on_request_a_start_and_a_success(clock, caplog):
    def logged(result):
        caplog.clear()
        ended(result, clock)
        return [record.args[-1] for record in caplog.records if record.name == PACKAGE]

    caplog.set_level("INFO")
    assert logged(echo.enqueue()) == logged(double.enqueue(1)) == []
    assert logged(misbehave.enqueue("uuid")) == logged(double.enqueue(None)) == ["FAILED"]
    caplog.set_level("INFO", PACKAGE)
    assert logged(echo.enqueue()) == logged(double.enqueue(1)) == ["RUNNING", "SUCCESSFUL"]


def test_the_check_asks_for_the_app(monkeypatch):
    backend = SchedBackend("default", BACKEND)
    assert list(backend.check()) == []

    monkeypatch.setattr("django.apps.apps.is_installed", lambda name: False)
    assert [error.id for error in backend.check()] == ["django_sched.E040"]


def test_the_id_of_a_result_leads_to_its_run(clock):
    result = echo.enqueue(1)
    [run] = clock.advance()
    assert api.get_run(result.id) == run
    assert api.retry(result.id, rerun=True) == api.get_run(result.id) != run
    assert sched("show", result.id, "--json").json["attempt"] == 2
