"""The way into the queue: arguments, functions as tasks, keys, and many runs at once."""

import importlib
import json
from datetime import timedelta
from functools import partial

import pytest
from django.core.exceptions import ValidationError
from django.db import connections, transaction

from django_sched import api, limits, testing
from django_sched.api import runs
from django_sched.models import Command, Run, Task
from django_sched.models.database import alias
from django_sched.services.pruning import prune
from django_sched.vendors import Vendor
from tests.commands import sched
from tests.declaring import MODULE, code  # noqa: F401
from tests.editing.test_concurrent_edits import together
from tests.testapp.jobs import basic
from tests.world import START

pytestmark = pytest.mark.django_db

NOW, HOUR, DAY = timedelta(0), timedelta(hours=1), timedelta(days=1)


def endings(world, name):
    return [run.reason or run.state for run in Run.objects.filter(task__name=name).order_by("pk")]


# Arguments.


def test_args_take_the_place_of_the_tasks_and_a_retry_keeps_them_with_the_priority(world):
    task = world.add("a", args=[1, 2], kwargs={"x": 1})
    world.instant["a"] = "error"
    run = api.run_at(task, NOW, args=[3], kwargs={"y": 2}, priority=5)
    world.advance("1s")
    retried = api.retry(run)
    world.advance("1s")

    assert [(json.loads(job.args), json.loads(job.kwargs)) for job in world.starts] == [
        ([3], {"x": 1, "y": 2})
    ] * 2
    assert retried.priority == 5


@pytest.mark.parametrize(
    "start", [api.run_now, lambda task: api.run_many([task]), lambda task: api.run_at(task, DAY)]
)
def test_a_manual_task_needs_no_value_but_each_run_does(start):
    task = api.add("@manual", basic.fail_unless)

    with pytest.raises(ValidationError, match="missing a required argument: 'path'"):
        start(task)

    assert not Run.objects.exists()
    assert api.run_at(task, DAY, args=["here"]).args == ["here"]


def test_what_a_manual_task_does_store_must_fit_and_a_scheduled_one_needs_it_all():
    with pytest.raises(ValidationError, match="colour"):
        api.add("@manual", basic.fail_unless, kwargs={"colour": 1})
    api.add("@manual", basic.fail_unless, name="a")
    with pytest.raises(ValidationError, match="path"):
        api.add("@daily", basic.fail_unless, name="a")


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"args": "abc"}, "args"),
        ({"args": [1, 2]}, "args"),
        ({"args": [{1}]}, "args"),
        ({"args": [float("nan")]}, "args"),
        ({"args": [1], "kwargs": {"value": 1}}, "kwargs"),
        ({"priority": "high"}, "priority"),
        ({"priority": True}, "priority"),
        ({"priority": 2**31}, "priority"),
    ],
)
def test_bad_input_stores_nothing_not_even_the_functions_task(arguments, field):
    with pytest.raises(ValidationError) as refusal:
        api.run_at(basic.echo, DAY, **arguments)

    assert list(refusal.value.message_dict) == [field]
    assert not (Task.objects.exists() or Run.objects.exists())


def test_a_run_is_checked_against_its_task_as_that_is_now():
    api.add("@manual", basic.echo, name="a")
    api.run_at("a", DAY, kwargs={"value": 1})
    Task.objects.update(action="tests.testapp.jobs.basic.fail")

    with pytest.raises(ValidationError, match="value"):
        api.run_at("a", DAY, kwargs={"value": 1})
    Task.objects.update(action="tests.testapp.jobs.basic.echo", lock="v:{value}")
    assert api.run_at("a", DAY, args=[7]).lock == api.run_now("a", {"value": 7}).lock == "v:7"


def test_a_run_without_a_key_is_one_insert(monkeypatch):
    api.run_at(basic.echo, NOW)
    api.run_at(basic.echo, NOW)
    Command.objects.all().delete()
    statements, run = [], Vendor.run
    monkeypatch.setattr(Vendor, "run", lambda *args: statements.append(args[1].split()[0]) or run(*args))

    api.run_at(basic.echo, NOW)

    # Elsewhere the task is read first. SQLite's insert uses a cursor of its own.
    expected = {"postgresql": ["INSERT"], "mysql": ["SELECT", "INSERT"], "sqlite": ["SELECT"]}
    assert statements == expected[connections[alias()].vendor]
    assert (Run.objects.count(), Command.objects.count()) == (3, 0)


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_a_dead_connection_is_replaced_if_the_site_has_health_checks(monkeypatch):
    api.run_at(basic.echo, NOW)
    connection = connections[alias()]
    old = connection.connection
    monkeypatch.setattr(connection, "is_usable", lambda: False)  # SQLite's never says so
    monkeypatch.setattr(connection, "health_check_enabled", True)
    connection.health_check_done = False  # as at the start of a request

    api.run_at(basic.echo, NOW)

    assert connection.connection is not old
    assert Run.objects.count() == 2


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_a_connection_that_enqueues_often_survives_edits_and_a_reset_of_its_session():
    connection, task = connections[alias()], api.add("@manual", basic.echo)
    connection.close()

    def enqueue_ten():
        return {api.run_at(task, NOW, args=["100%"], priority=n or None).lock for n in range(10)}

    assert enqueue_ten() == {""}
    Task.objects.update(lock="v:{value}")
    assert enqueue_ten() == {"v:100%"}
    if connection.vendor == "postgresql":
        connection.cursor().execute("DEALLOCATE ALL")
    with transaction.atomic(alias()):
        enqueue_ten()
    enqueue_ten()

    assert [run.own_args for run in Run.objects.all()] == [["100%"]] * 40


# A function names its task.


def test_a_function_gets_a_task_on_its_first_use():
    with testing.Clock() as clock:
        for value in (1, 2):
            api.run_at(basic.echo, HOUR, args=[value])
        assert sorted(run.result for run in clock.advance("2h")) == [1, 2]

    assert list(Task.objects.values_list("name", "schedule")) == [
        ("tests.testapp.jobs.basic.echo", "@manual")
    ]


@pytest.mark.django_db(transaction=True)
def test_first_uses_at_once_make_one_task():
    together(*[partial(api.run_at, basic.echo, DAY)] * 3)
    assert (Task.objects.count(), Run.objects.count()) == (1, 3)


def test_a_function_that_is_not_allowed_is_refused():
    with pytest.raises(ValidationError, match="ALLOWED_ACTIONS"):
        api.run_at(json.dumps, DAY, args=[1])


DECLARED = """
@api.scheduled("@daily", name="first")
def first(): ...

@api.scheduled("@manual", name="remind", retries=3, after="first")
def remind(order_id): ...
"""


@pytest.mark.parametrize("by_name", [True, False])
def test_a_declared_task_works_before_any_scheduler_has_run(code, by_name):  # noqa: F811
    code(DECLARED)
    task = "remind" if by_name else importlib.import_module(MODULE).remind

    run = api.run_at(task, DAY, args=[7])
    assert (run.task.name, run.task.retries) == ("remind", 3)

    Task.objects.filter(name="remind").update(name="renamed in the admin")
    testing.load_declarations()
    assert api.run_at(task, DAY, args=[8]).task_id == run.task_id
    assert Task.objects.count() == 2


def test_a_later_declaration_takes_over_the_functions_task(code):  # noqa: F811
    code("def remind(order_id): ...")
    run = api.run_at(importlib.import_module(MODULE).remind, DAY, args=[7])
    Task.objects.update(priority=4)
    code('@api.scheduled("@manual", retries=3)\ndef remind(order_id): ...')

    testing.load_declarations()

    assert list(Task.objects.values_list("pk", "retries", "priority")) == [(run.task_id, 3, 4)]


# Keys.


@pytest.mark.parametrize("ending", ["error", "snoozed"])
@pytest.mark.parametrize("cancel", [False, True])
def test_a_running_run_that_has_lost_its_key_finishes_but_does_not_come_back(world, ending, cancel):
    task = world.add("a", retries=3)
    api.run_at(task, NOW, key="k", kwargs={"n": 1})
    world.advance("1s")
    if cancel:
        assert api.cancel_pending(task, "k") == 0
    else:
        api.run_at(task, NOW, key="k", kwargs={"n": 2})
    world.advance("1s")
    assert endings(world, "a") == ["running", "pending"][: 2 - cancel]

    world.finish("a", ending)
    world.instant["a"] = ""
    world.advance("1h")

    assert [json.loads(job.kwargs)["n"] for job in world.starts] == [1, 2][: 2 - cancel]
    assert not Run.objects.unfinished().exists()


def test_without_replace_the_run_that_waits_is_kept(world):
    task = world.add("a")
    first = api.run_at(task, HOUR, key="k", kwargs={"n": 1}, replace=False)

    kept = api.run_at(task, DAY, key="k", kwargs={"n": 2}, replace=False)

    assert (kept, kept.kwargs, Run.objects.count()) == (first, {"n": 1}, 1)
    world.advance("61m")
    assert api.run_at(task, DAY, key="k", replace=False) != first  # that one has started


def test_an_old_failure_is_not_retried_beside_the_keys_newer_run(world):
    failed = api.run_at(task := world.add("a"), NOW, key="k")
    world.advance("1s")
    world.finish("a", "error")
    api.run_at(task, DAY, key="k")

    with pytest.raises(ValidationError, match="has the same key"):
        api.retry(failed)


def test_cancelling_what_is_pending_leaves_a_run_that_starts_meanwhile(world, monkeypatch):
    api.run_at(task := world.add("a"), NOW)
    batched = runs.batched
    monkeypatch.setattr(runs, "batched", lambda ids: world.advance("1s") or batched(ids))

    assert api.cancel_pending(task) == 0
    assert list(Run.objects.values_list("state", "cancel_requested")) == [("running", False)]


def test_the_command_line_takes_the_same_options(world):
    world.add("a")
    first = sched("run-at", "a", "1h", "--args", "[1]", "--priority", "5", "--key", "k", "--json").json

    assert (first["args"], first["priority"]) == ([1], 5)
    assert sched("run-at", "a", "2h", "--key", "k", "--no-replace", "--json").json == first
    assert "--args" in sched("run-at", "a", "1h", "--args", "[1").err


# Many at once.


def test_many_runs_are_made_and_start_in_order(world, monkeypatch):
    monkeypatch.setattr("django_sched.db.one_offs.BATCH_ROWS", 2)
    world.instant["a"], world.workers = "", 1

    made = api.enqueue_many(world.add("a"), ({"n": n} for n in range(5)), HOUR)

    assert [Run.objects.get(pk=run.pk).kwargs for run in made] == [{"n": n} for n in range(5)]
    assert {run.scheduled_for for run in made} == {START + HOUR}
    world.advance("2h")
    assert [job.run_id for job in world.starts] == [run.pk for run in made]
    assert api.enqueue_many("a", []) == []


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ([{}, {"colour": 1}], "Entry 2: .*colour"),
        ([{}, None], "Entry 2: It is None"),
        ([{}, 7], "Entry 2: .*JSON object"),
        ({"value": 1}, "list of dicts"),
        (iter(dict, None), "at most 3 runs"),
    ],
)
def test_many_runs_are_all_or_nothing(calls, cause, monkeypatch):
    monkeypatch.setattr(limits, "ENQUEUED_AT_ONCE", 3)
    with pytest.raises(ValidationError, match=cause):
        api.enqueue_many(basic.echo, calls)
    assert not (Run.objects.exists() or Task.objects.exists())


def test_a_rollback_takes_the_runs_with_it():
    with transaction.atomic(alias()):
        api.enqueue_many(basic.echo, [{}])
        api.run_at(basic.echo, NOW)
        transaction.set_rollback(True, alias())

    assert not Run.objects.exists()
    assert api.run_at(basic.echo, NOW).task == Task.objects.get()


# History.


def test_the_cap_takes_no_one_off_run_that_failed_or_is_recent(world, settings):
    settings.SCHED = {"KEEP_RUNS_PER_TASK": 1}
    task = world.add("a", retries=1)
    world.instant["a"] = lambda job: (
        "error" if job.key == "failed" or (job.key, job.attempt) == ("mended", 1) else ""
    )
    for hours, key in enumerate(["old", "failed", "mended"]):
        api.run_at(task, hours * HOUR, key=key)
    for hours, key in enumerate(["recent", "latest"]):
        api.run_at(task, DAY + hours * HOUR, key=key)
    world.advance("30h")

    prune(world.now)

    assert [run.key for run in world.runs("a")] == [
        "failed",
        "failed",
        "mended",
        "mended",
        "recent",
        "latest",
    ]


def test_runs_that_were_made_together_are_pruned_one_by_one(world):
    world.instant["a"] = ""
    api.enqueue_many(world.add("a"), [{}] * 5)
    world.advance("1s")

    assert prune(world.now + 40 * DAY) == 4


def test_a_follower_whose_input_was_pruned_is_not_retried_on_another(world, settings):
    settings.SCHED = {"KEEP_RUNS_PER_TASK": 1}
    world.add("mail", "@after", after=world.add("bill", "@daily"))
    world.instant = {"bill": "", "mail": lambda job: "error" if job.key else ""}
    world.advance("1h")
    api.run_at("bill", DAY, key="k")
    world.advance("3d")
    prune(world.now)

    with pytest.raises(ValidationError, match="has been pruned"):
        api.retry(Run.objects.get(key="k"))
