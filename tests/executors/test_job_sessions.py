"""A job's database session is its own, and its work ends with its run."""

import json
from pathlib import Path
from unittest import mock

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from tests.executors.pools import DrivenPool, DrivenSharedPool, job
from tests.waiting import wait_for

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def of(name):
    return {"action": f"tests.testapp.jobs.sessions.{name}"}


@pytest.fixture(scope="module")
def pools(django_db_setup):
    with (
        mock.patch.dict(connection.settings_dict, CONN_MAX_AGE=600),
        DrivenPool(1) as default,
        DrivenSharedPool() as shared,
    ):
        yield {"default": default, "shared": shared}


@pytest.fixture(params=["default", "shared"])
def pool(pools, request):
    return pools[request.param]


@pytest.fixture
def shared(pools):
    return pools["shared"]


def results(pool, jobs):
    pool.submit_many(jobs)
    outcomes = {outcome.job: outcome for outcome in pool.outcomes(len(jobs))}
    assert {outcome.error for outcome in outcomes.values()} == {""}
    return [json.loads(outcomes[each].result) for each in jobs]


def test_async_jobs_each_keep_their_session_between_calls(shared):
    numbers = [str(number) for number in range(100, 130)]
    before, after = zip(*results(shared, [job("", n, **of("mark_twice")) for n in numbers]), strict=True)
    assert list(after) == numbers
    assert not set(before) & set(numbers)


@pytest.mark.parametrize("name", ["mark", "mark_in_thread", "mark_in_module_pool"])
def test_the_next_run_finds_nothing_in_its_session(pool, name):
    assert pool.result("", 101, **of(name)) == pool.result("", 102, **of(name))


@pytest.mark.parametrize("how", ["orm", "driver"])
def test_a_session_that_is_changed_without_a_cursor_is_not_passed_on(pool, how):
    assert pool.result("", how, 101, **of("mark_through")) == pool.result("", how, 102, **of("mark_through"))


def test_an_async_job_with_its_own_loop_leaves_no_connection(pools):
    assert [pools["default"].result("", **of("are_earlier_connections_closed")) for _ in "ab"] == [[], [True]]


def test_iterators_that_wait_for_a_semaphore_do_not_deadlock(shared):
    Group.objects.bulk_create(Group(name=name) for name in "abc")
    assert results(shared, [job("", **of("iterate_in_turns")) for _ in range(30)]) == [list("abc")] * 30


def test_jobs_that_keep_every_connection_and_wait_for_others_do_not_deadlock(shared):
    numbers = [str(number) for number in range(100, 107)]
    assert results(shared, [job("", n, len(numbers), **of("mark_and_meet")) for n in numbers]) == numbers


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("write_async", "orm"),
        ("write_async", "to_thread"),
        ("write_async", "not sensitive"),
        ("write_plain", "own loop"),
        ("write_plain", "pool"),
    ],
)
def test_a_stop_interrupts_the_thread_that_works_for_the_job(pool, tmp_path, name, how):
    begun = job("", how, str(tmp_path / "gate"), **of(name))
    pool.submit(begun)
    wait_for((tmp_path / "gate.begun").exists)
    pool.stop(begun.run_id, "timeout")
    assert pool.outcome().reason == "timeout"
    assert (tmp_path / "gate.interrupted").exists()
    assert not Group.objects.exists()


@pytest.mark.parametrize("how", ["thread", "pool", "module pool", "thread of a thread"])
def test_a_transaction_left_in_a_plain_jobs_own_thread_fails_the_run(pool, how):
    assert "rolled back" in pool.run("", how, **of("leave_open_in_thread")).error
    assert not Group.objects.exists()


@pytest.mark.parametrize("name", ["close_in_transaction", "close_in_transaction_async"])
@pytest.mark.parametrize("how", ["atomic", "old connections", "after an error"])
def test_closing_a_connection_with_uncommitted_writes_fails_the_run(pool, name, how):
    assert "rolled back" in pool.run("", how, **of(name)).error
    assert not Group.objects.exists()


def test_a_job_cannot_catch_the_loss_of_its_writes(pool):
    assert "rolled back" in pool.run("", **of("leave_open_and_catch")).error
    assert not Group.objects.exists()


def test_a_task_that_was_not_awaited_is_cancelled_and_named(pool, tmp_path):
    outcome = pool.run("", str(tmp_path / "cancelled"), **of("leave_task"))
    assert outcome.reason == ""
    assert "_write_later" in outcome.output
    assert "cancelled" in outcome.output
    assert (tmp_path / "cancelled").exists()


def test_the_jobs_own_task_is_cancelled_while_other_runs_go_on(shared, tmp_path):
    neighbour, _ = shared.begin("", "", str(tmp_path / "gate"), **of("leave_task"))
    assert "cancelled" in shared.run("", str(tmp_path / "cancelled"), **of("leave_task")).output
    (tmp_path / "gate").touch()
    assert shared.outcome()[:2] == (neighbour, "")


def test_a_shared_clients_task_lasts_while_other_runs_may_need_it(shared, tmp_path):
    first, second = (str(tmp_path / name) for name in ("first", "second"))
    shared.begin("", first, **of("ask"))
    shared.begin("", second, **of("ask"))
    Path(first).touch()
    wait_for(Path(f"{first}.answered").exists)
    Path(second).touch()
    assert [outcome.result for outcome in shared.outcomes(2)] == ['"answer"'] * 2
    assert shared.result("", first, **of("ask")) == "answer"


def test_a_thread_that_is_left_running_is_named(pool):
    assert "left a thread running" in pool.run("", **of("leave_thread")).output
