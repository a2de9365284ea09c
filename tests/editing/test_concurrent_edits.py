"""Edits in transactions that overlap, as requests do under ATOMIC_REQUESTS."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
from django.core.exceptions import ValidationError
from django.db import OperationalError, connections, transaction

from django_sched import api, declarations
from django_sched.models import Dependency, Run, Task
from django_sched.models.database import alias, utcnow, writing
from tests.declaring import code  # noqa: F401
from tests.testapp.jobs import basic

pytestmark = pytest.mark.django_db(transaction=True)

HAS_ROW_LOCKS = connections[alias()].vendor != "sqlite"


def add(name, schedule="@daily", **fields):
    return api.add(schedule, basic.nothing, name=name, **fields)


def together(*calls):
    """Start the calls at once, each on its own connection. Returns their results or refusals."""
    start = threading.Barrier(len(calls))

    def run(call):
        try:
            if not HAS_ROW_LOCKS:  # they go one at a time, and the last may wait for more than the usual 5 s
                connections[alias()].cursor().execute("PRAGMA busy_timeout = 60000")
            start.wait(30)
            with writing():
                return call()
        except ValidationError as error:
            return error
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(run, calls))


@contextmanager
def left_open(call):
    """Inside, another connection has made the call and has not committed. On SQLite it has."""
    made, finish = threading.Event(), threading.Event()

    def run():
        try:
            with writing():
                call()
                if HAS_ROW_LOCKS:
                    made.set()
                    assert finish.wait(20), "something waited for this transaction"
        finally:
            made.set()
            connections.close_all()

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(run)
        made.wait()
        try:
            yield
        finally:
            finish.set()
        future.result()


def test_twenty_requests_hold_their_edits_open_at_once():
    root, shared = add("root"), add("shared", after="root")
    runs = [api.cancel(api.run_now(add(f"old {n}", after=root))) for n in range(20)]
    all_done = threading.Barrier(20 if HAS_ROW_LOCKS else 1)

    def request(n):
        add(f"new {n}", "@after", after=[root, shared])
        add("shared", after="root")
        add(f"old {n}", priority=1, after=root)
        api.add_many([{"name": f"many {n}", "schedule": "@daily", "action": basic.nothing}])
        api.add("@daily", basic.echo)
        api.retry(runs[n])
        api.run_now(root)
        api.backfill(f"old {n}", "2024-01-01", "2024-01-02")
        all_done.wait(30)

    assert together(*(partial(request, n) for n in range(20))) == [None] * 20
    assert Task.objects.count() == 82


def test_adding_before_and_after_the_sites_own_write_does_not_deadlock(admin_user):
    halfway = threading.Barrier(2 if HAS_ROW_LOCKS else 1)

    def request(first, second):
        first()
        halfway.wait(30)
        second()

    save, root = admin_user.save, add("root")
    one, other = partial(add, "a", after=root), partial(add, "b", after=root)

    assert together(partial(request, one, save), partial(request, save, other)) == [None, None]


@pytest.mark.parametrize("name", ["same", ""])
def test_concurrent_adds_of_one_name_all_succeed(name):
    tasks = together(*[partial(add, name)] * 6)

    assert len({task.pk for task in tasks}) == Task.objects.count() == (1 if name else 6)


def test_concurrent_adds_keep_each_others_fields():
    add("a")

    together(partial(add, "a", priority=1), partial(add, "a", retries=2), partial(api.remove, "a"))

    assert Task.objects.values_list("priority", "retries", "enabled").get() == (1, 2, False)


def test_concurrent_runs_and_retries_of_one_task(monkeypatch):
    task, now = add("a"), utcnow()
    run = api.cancel(api.run_now(task))
    monkeypatch.setattr("django_sched.api.runs.utcnow", lambda: now)

    retries = together(*[partial(api.retry, run)] * 4)
    runs = together(*[partial(api.run_now, task)] * 2)

    assert sorted(type(each).__name__ for each in retries) == ["Run", *["ValidationError"] * 3]
    assert len({each.scheduled_for for each in runs}) == 2
    assert Run.objects.count() == 4


def test_concurrent_adds_cannot_close_a_cycle():
    for n in range(10):
        a, b = add(f"a{n}"), add(f"b{n}")
        together(partial(add, a.name, after=b), partial(add, b.name, after=a))

    assert Dependency.objects.count() == 10


def test_an_old_snapshot_cannot_close_a_cycle():
    add("a"), add("b")
    connection = connections[alias()]
    if connection.vendor == "mysql":
        connection.isolation_level = "repeatable read"
        connection.init_connection_state()
    elif connection.vendor == "postgresql":
        connection.cursor().execute("SET default_transaction_isolation = 'repeatable read'")

    def close_the_cycle():
        with transaction.atomic(alias()):
            if HAS_ROW_LOCKS:
                assert not Dependency.objects.exists()  # takes the snapshot
            together(lambda: add("b", after=add("between", after="a")))
            add("a", after="b")

    with pytest.raises((ValidationError, OperationalError), match=r"cycle|serialize|has changed"):
        close_the_cycle()
    connection.close()
    assert Dependency.objects.count() == 2


def test_a_locked_declaration_is_named_and_the_others_are_stored(code):  # noqa: F811
    source = "".join(f"@api.scheduled(WHEN, name={name!r})\ndef {name}(): pass\n" for name in "ab")
    code(source.replace("WHEN", '"@daily"'))
    declarations.store(declarations.find())
    code(source.replace("WHEN", '"@hourly"'))

    with left_open(partial(api.remove, "a")):
        problems = declarations.store(declarations.find())
        assert api.get_task("b").schedule == "@hourly"

    expected = [(declarations.Locked, "a")] if HAS_ROW_LOCKS else []
    assert [(type(each), each.split()[0]) for each in problems] == expected
    assert declarations.store(declarations.find()) == []
    assert Task.objects.values_list("schedule", "enabled").get(name="a") == ("@hourly", False)


def test_tasks_of_one_calendar_are_added_side_by_side():
    api.add_calendar("office")
    with left_open(partial(add, "one", calendar="office", tags="a")):
        add("two", calendar="office", tags="a")
    assert Task.objects.tagged("a").count() == 2


def test_no_task_keeps_an_old_copy_of_a_calendar_that_is_edited_meanwhile():
    api.add_calendar("office")
    stale = add("stale", calendar="office")
    for day in range(1, 6):
        edit = partial(api.add_calendar, "office", closed=[f"2030-01-0{day}"])
        together(edit, stale.save, *(partial(add, f"{day} {n}", calendar="office") for n in range(3)))

        assert {task.closed_days for task in Task.objects.all()} == {f"1,2,3,4,5;;;2030010{day};;skip"}


def test_a_task_is_not_deleted_while_another_is_given_it_as_prerequisite():
    for n in range(5):
        source = add(f"source {n}")
        results = together(partial(api.delete, source), partial(add, f"follower {n}", after=source))

        assert sum(isinstance(result, ValidationError) for result in results) == 1


def test_different_keys_do_not_wait_for_each_other():
    task = add("remind", "@manual")
    api.run_at(task, "1d", key="b")
    for held in "bd":  # one that has been used, and a new one
        with left_open(partial(api.run_at, task, "1d", key=held)):
            for other in ("a", "c", "e"):
                api.run_at(task, "1d", key=other + held)
    assert task.runs.count() == 8
