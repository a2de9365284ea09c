"""Runs with arguments of their own, and one-off runs."""

import json
from datetime import UTC, date, datetime, timedelta
from functools import partial
from uuid import UUID

import pytest
from django.core.exceptions import ValidationError
from django.db import transaction

from django_sched import api, limits, signals
from django_sched.models import Command, Run, RunKey, Task
from django_sched.models.database import alias
from tests.commands import sched
from tests.editing.test_concurrent_edits import together
from tests.testapp.jobs import basic
from tests.world import START

pytestmark = pytest.mark.django_db

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@pytest.fixture
def remind(world):
    world.instant["remind"] = ""
    return world.add("remind", kwargs={"channel": "mail"}, timezone="Asia/Tokyo")


def called_with(world):
    return [json.loads(job.kwargs) for job in world.starts]


def test_a_runs_arguments_are_laid_over_the_tasks_and_kept_by_a_retry(world, remind):
    run = api.run_now(remind, {"customer": 7})
    assert run.kwargs == {"channel": "mail", "customer": 7}
    world.settle()
    world.add("remind", kwargs={"channel": "text"})
    api.retry(run, rerun=True)
    world.settle()

    expected = [{"channel": "mail", "customer": 7}, {"channel": "text", "customer": 7}]
    assert called_with(world) == [run.kwargs for run in world.runs("remind")] == expected


def test_a_one_off_run_starts_at_its_time(world, remind):
    api.run_at(remind, 3 * HOUR, kwargs={"customer": 7})
    api.run_at(remind, 3 * HOUR, kwargs={"customer": 8})
    world.advance("179m")
    assert called_with(world) == []
    world.advance("2m")
    assert sorted(each["customer"] for each in called_with(world)) == [7, 8]


@pytest.mark.parametrize(
    ("when", "at"),
    [
        (DAY, START + DAY),
        (" 1d ", START + DAY),
        (START + DAY, START + DAY),
        ("2030-01-02 09:00", START + DAY),
        ("2030-01-02T01:00+01:00", START + DAY),
        (date(2030, 1, 3), START + DAY + 15 * HOUR),
        (-DAY, START),
        (START - DAY, START),
    ],
)
def test_ways_to_say_when(remind, when, at):
    run = api.run_at("remind", when)
    assert run.scheduled_for == Run.objects.get(pk=run.pk).scheduled_for == at


def test_a_site_without_time_zones_passes_naive_times(remind, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Paris"
    assert api.run_at(remind, datetime(2030, 1, 2, 1)).scheduled_for == START + DAY


@pytest.mark.parametrize(
    ("arguments", "field", "cause"),
    [
        ({"when": datetime(2031, 1, 1)}, "when", "no time zone"),
        ({"when": datetime.max.replace(tzinfo=UTC)}, "when", "year"),
        ({"when": timedelta.max}, "when", "year"),
        ({"when": "0030-01-01"}, "when", "year"),
        ({"when": 60}, "when", "not a time"),
        ({"when": None}, "when", "not a time"),
        ({"when": "01/02/2031"}, "when", "not a time"),
        ({"when": "09:00:00"}, "when", "time of day"),
        ({"replace": "no"}, "replace", "True or False"),
        ({"key": " "}, "key", "from 1 to"),
        ({"key": "k" * (limits.KEY_LENGTH + 1)}, "key", "from 1 to"),
        ({"key": "a\0b"}, "key", "control"),
        ({"key": "\ud800"}, "key", "control"),
        ({"key": "order[3]"}, "key", "brackets"),
        ({"key": ("order", 3)}, "key", "tuple"),
        ({"kwargs": {"colour": 1}}, "kwargs", "colour"),
        ({"kwargs": {"value": UUID(int=1)}}, "kwargs", "UUID"),
        ({"kwargs": [1]}, "kwargs", "JSON object"),
        ({"kwargs": {"value": "x" * limits.ARGUMENT_BYTES}}, "kwargs", "limit"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(arguments, field, cause, settings):
    if cause == "no time zone":
        settings.USE_TZ = True  # without it, such a time is valid
    task = api.add("@manual", basic.echo)
    kept = api.run_at(task, DAY, key="kept")
    with pytest.raises(ValidationError) as refusal:
        api.run_at(task, **{"when": DAY, "key": "kept", **arguments})

    assert cause in refusal.value.message_dict[field][0]
    assert (list(Run.objects.all()), RunKey.objects.count()) == ([kept], 1)


@pytest.mark.parametrize("task", ["nobody", "no\0body", 2**70, 404, None, True, [1]])
def test_an_unknown_task_is_refused(task):
    with pytest.raises(Task.DoesNotExist):
        api.run_at(task, DAY)


def test_who_asked_can_be_a_user(remind, django_user_model):
    user = django_user_model(username="ada")
    api.run_at(remind, DAY, by=user)
    api.run_now(remind, by=user)
    assert [run.requested_by for run in Run.objects.all()] == ["ada", "ada"]


def test_a_task_that_has_been_deleted_is_refused(remind):
    api.delete("remind")
    with pytest.raises(Task.DoesNotExist):
        api.run_at(remind, DAY)
    assert not (Run.objects.exists() or RunKey.objects.exists())


@pytest.mark.parametrize("first", [HOUR / 2, 2 * HOUR, 3 * HOUR])
def test_the_same_key_replaces_the_pending_run(world, remind, first):
    api.run_at(remind, first, kwargs={"n": 1}, key=7)
    api.run_at(remind, first, kwargs={"n": 0}, key="other")
    world.settle()
    api.run_at(remind, 2 * HOUR, kwargs={"n": 2}, key=" 7")
    world.advance("4h")
    assert sorted(each["n"] for each in called_with(world)) == [0, 2]
    assert Run.objects.count() == 2


def test_keys_are_compared_exactly(remind):
    for key in ("a", "A", "á", "%"):
        api.run_at(remind, DAY, key=key)
    assert (api.cancel_pending(remind, "a"), api.cancel_pending(remind)) == (1, 3)


def test_replacing_a_run_that_has_come_due_and_has_followers_cancels_it(world, remind):
    world.add("follower", "@after", after=remind)
    world.workers = 0
    first = api.run_at(remind, START, key="k")
    world.settle()
    second = api.run_at(remind, START, key="k")
    world.workers = 1
    world.advance("1s")

    assert [(run.pk, run.reason or run.state) for run in world.runs("remind")] == [
        (first.pk, "cancelled"),
        (second.pk, "completed"),
    ]


def test_a_running_run_is_not_replaced(world):
    api.run_at(task := world.add("slow"), START, key="k")
    world.settle()
    api.run_at(task, HOUR, key="k")
    world.finish("slow")
    assert world.history("slow") == ["0 completed k", "60 pending k"]


def test_a_cancelled_key_can_be_used_again_for_the_same_time(remind):
    run = api.run_at(remind, DAY)
    assert [api.cancel_pending(remind, run.key), api.cancel_pending(remind, run.key)] == [1, 0]
    with pytest.raises(ValidationError, match="before its time"):
        api.retry(run)

    again = api.run_at(remind, DAY, key=run.key)
    assert list(Run.objects.order_by("pk").values_list("pk", "state")) == [
        (run.pk, "failed"),
        (again.pk, "pending"),
    ]


def test_cancelling_by_key_reaches_a_retry_that_is_waiting(world):
    api.run_at(task := world.add("flaky", retries=1), START, key="k")
    world.settle()
    world.finish("flaky", "error")
    assert api.cancel_pending(task, "k") == 1
    world.advance("1h")
    assert world.history("flaky") == ["0 error k", "0 cancelled k #2"]


def test_a_cancelled_run_is_reported_on_commit(remind, django_capture_on_commit_callbacks):
    run, seen = api.run_at(remind, DAY), []
    signals.run_finished.connect(receiver := lambda run, **_: seen.append((run.pk, run.reason)))
    with django_capture_on_commit_callbacks(using=alias(), execute=True):
        api.cancel_pending(remind, by="ann")
        assert seen == []
    signals.run_finished.disconnect(receiver)
    assert seen == [(run.pk, "cancelled")]


def test_a_rollback_undoes_the_replacement(remind):
    first = api.run_at(remind, DAY, key="k")
    with transaction.atomic(alias()):
        api.run_at(remind, 2 * DAY, key="k")
        transaction.set_rollback(True, alias())
    assert (list(Run.objects.all()), api.cancel_pending(remind, "k")) == ([first], 1)


@pytest.mark.django_db(transaction=True)
def test_transactions_that_use_one_key_at_once_leave_one_run():
    task = api.add("@manual", basic.echo)
    for key in "aabbcc":
        together(*(partial(api.run_at, task, days * DAY, key=key) for days in (1, 2, 3)))
    assert sorted(Run.objects.values_list("key", flat=True)) == ["a", "b", "c"]
    assert sum(together(*[partial(api.cancel_pending, task, "a")] * 3)) == 1


def test_runs_far_ahead_cost_the_scheduler_nothing_and_are_not_the_latest(world, remind):
    api.run_now(remind)
    world.settle()
    api.run_at(remind, DAY)
    api.cancel(api.run_at(remind, 2 * HOUR))
    assert not Command.objects.exists()
    api.run_at(remind, 3 * HOUR + timedelta(minutes=1))
    world.advance("3h")
    assert remind.state == "completed"


def test_the_command_line_schedules_lists_and_cancels(world, remind):
    run = sched("run-at", "remind", "3d", "--kwargs", '{"customer": 7}', "--key", "cart 7", "--json").json
    assert (run["key"], run["kwargs"]) == ("cart 7", {"channel": "mail", "customer": 7})
    assert sched("runs", "--json").json == []
    assert "cart 7" in sched("runs", "remind", "--upcoming").out
    assert '"customer": 7' in sched("show", str(run["id"])).out

    assert [sched("cancel-pending", "remind", "--key", "cart 7").code for _ in range(2)] == [0, 1]
    assert [row["reason"] for row in sched("runs", "--key", "cart 7", "--json").json] == ["cancelled"]
    assert sched("cancel-pending", "remind", "--all", "--json").json == {"cancelled": 0}


def test_the_command_line_finds_the_past_and_future_runs_of_a_key(world, remind):
    other = world.add("other")
    ended = api.run_at(remind, HOUR, key="cart 7")
    world.advance("2h")
    later = [api.run_at(task, days * DAY, key="cart 7") for task, days in [(remind, 1), (other, 2)]]
    api.run_at(remind, DAY, key="cart 8")

    def listed(*arguments):
        return [row["id"] for row in sched("runs", *arguments, "--key", "cart 7", "--json").json]

    assert listed() == [later[1].pk, later[0].pk, ended.pk]
    assert listed("remind") == [later[0].pk, ended.pk]
    assert listed("--upcoming", "--limit", "1") == [later[0].pk]


@pytest.mark.parametrize(("typed", "cause"), [("{value: 1}", "not JSON"), ('{"colour": 1}', "colour")])
def test_the_command_line_refuses_bad_arguments(typed, cause):
    api.add("@manual", basic.echo, name="echo")
    result = sched("run", "echo", "--kwargs", typed)
    assert (result.code, cause in result.err, Run.objects.count()) == (2, True, 0)


def test_a_key_that_is_none_cancels_nothing(world):
    run = api.run_at(world.add("reminder"), DAY, key=7)

    with pytest.raises(ValidationError, match="The key is None"):
        api.cancel_pending("reminder", key=None)

    assert Run.objects.get(pk=run.pk).state == "pending"
