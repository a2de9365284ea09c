"""What becomes of jobs that share a process."""

import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import psutil
import pytest
from django.contrib.auth.models import Group
from django.db import connection
from django.test import override_settings
from django.utils import timezone

from django_sched import api
from django_sched.api.scheduler import local_pools
from django_sched.executors import supervisor
from django_sched.models import Run, Task
from tests.executors.pools import DrivenPool, DrivenSharedPool, end_session, is_gone, job
from tests.waiting import ended, wait_for

with_database = pytest.mark.django_db(transaction=True, databases="__all__")
both_kinds = pytest.mark.parametrize("kind", ["plain", "waiting"])


def of(name):
    return {"action": f"tests.testapp.jobs.shared.{name}"}


@pytest.fixture(scope="module")
def pool(django_db_setup):
    with DrivenSharedPool() as pool:
        yield pool


@pytest.fixture
def gate(tmp_path):
    """Jobs wait for this file."""
    return tmp_path / "gate"


def by_job(outcomes):
    return {outcome.job: outcome for outcome in outcomes}


@both_kinds
def test_runs_of_one_action_share_a_process(pool, gate, kind):
    pids = {pool.begin("", "wait", str(gate), **of(kind))[1][0] for _count in range(3)}
    assert len(pids) == 1
    assert pool.result("pid") not in pids
    gate.touch()
    assert {json.loads(outcome.result) for outcome in pool.outcomes(3)} == pids


def test_slots_follow_the_kind_of_action(pool):
    for kind in ("plain", "waiting"):
        pool.result("", "pid", **of(kind))
    actions = [of("plain")["action"], of("waiting")["action"]]
    assert [pool.slots(action) for action in actions] == [("threads", 4), ("async", 1000)]


@both_kinds
def test_output_logs_and_progress_belong_to_the_run(pool, gate, kind):
    jobs = {word: job("", "speak", [word, str(gate)], **of(kind)) for word in ("one", "three", "Asia/Tokyo")}
    pool.submit_many(jobs.values())
    progress = {}

    def all_have_reported():
        progress.update({shot.run_id: shot.progress_done for shot in pool.snapshots()})
        return progress == {each.run_id: len(word) for word, each in jobs.items()}

    wait_for(all_have_reported)
    gate.touch()
    outcomes = by_job(pool.outcomes(3))
    for word, each in jobs.items():
        assert (
            outcomes[each].output == f"{word} {each.run_id}\nINFO tests.testapp.jobs.shared: logged {word}\n"
        )
    assert pool.result("", "zone", **of(kind)) == timezone.get_default_timezone_name()


def test_a_failure_and_a_bad_action_are_reported_as_usual(pool):
    failed, absent = pool.run("fail", "raise"), pool.run("absent")
    assert (failed.reason, failed.output, absent.reason) == ("error", "before\n", "bad_action")


def test_http_calls_wait_side_by_side(pool):
    count = 100
    everyone = threading.Barrier(count)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            everyone.wait(60)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = count

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            jobs = [
                job("", f"http://127.0.0.1:{server.server_port}/{n}", **of("fetch")) for n in range(count)
            ]
            pool.submit_many(jobs)
            outcomes = by_job(pool.outcomes(count))
        finally:
            server.shutdown()
    assert [outcomes[each].result for each in jobs] == [f'"/{n}"' for n in range(count)]


# Stopping.


@pytest.mark.parametrize(
    ("kind", "what", "line"),
    [("plain", "spin", "in plain"), ("waiting", "sleep", "await asyncio.sleep(600)")],
)
@pytest.mark.parametrize("reason", ["timeout", "cancelled"])
def test_a_stop_interrupts_that_job_alone(pool, gate, kind, what, line, reason):
    neighbour, _pids = pool.begin("", "wait", str(gate), **of(kind))
    if reason == "timeout":
        pool.submit(job("", what, timeout=0.2, **of(kind)))
    else:
        pool.stop(pool.begin("", what, **of(kind))[0].run_id, reason)
    stopped = pool.outcome()
    assert stopped.reason == reason
    assert line in stopped.error
    assert "shared_worker" not in stopped.error
    gate.touch()
    assert pool.outcome()[:2] == (neighbour, "")


def test_a_failure_also_cancels_the_tasks_that_the_job_started(pool, gate):
    assert "ValueError" in pool.run("", "fail beside a child", str(gate), **of("waiting")).error
    assert gate.exists()


def test_a_stop_also_cancels_the_tasks_that_the_job_started(pool, gate):
    pool.stop(pool.begin("", "child", str(gate), **of("waiting"))[0].run_id, "cancelled")
    assert pool.outcome().reason == "cancelled"
    assert gate.exists()


@pytest.mark.parametrize(
    ("kind", "what", "line"),
    [
        ("plain", "sleep", "time.sleep(600)"),
        ("waiting", "deaf", "asyncio.sleep(600)"),
        ("waiting", "sleep in a thread", "to_thread"),
        ("waiting", "sleep in an ORM thread", "sync_to_async"),
    ],
)
def test_a_job_that_does_not_stop_is_killed_once_its_neighbours_have_finished(pool, gate, kind, what, line):
    neighbour, [pid] = pool.begin("", "wait", str(gate), **of(kind))
    pool.submit(stuck := job("", what, timeout=0.2, **of(kind)))
    wait_for(lambda: pool.result("", "pid", **of(kind)) != pid)
    assert not is_gone(pid)
    gate.touch()
    outcomes = by_job(pool.outcomes(2))
    assert (outcomes[neighbour].reason, outcomes[stuck].reason) == ("", "timeout")
    assert line in outcomes[stuck].error
    assert is_gone(pid)


def test_a_job_that_blocks_the_loop_is_interrupted(pool, gate, tmp_path):
    neighbour, _pids = pool.begin("", "wait", str(gate), **of("waiting"))
    blocked = pool.run("", "block", str(tmp_path), timeout=0.2, **of("waiting"))
    assert blocked.reason == "timeout"
    assert "time.sleep(600)" in blocked.error
    gate.touch()
    assert pool.outcome()[:2] == (neighbour, "")


def test_a_loop_that_is_blocked_for_good_is_killed(pool, gate, tmp_path):
    neighbour, _pids = pool.begin("", "wait", str(gate), **of("waiting"))
    blocker, _pids = pool.begin("", "block for good", str(tmp_path), **of("waiting"))
    pool.submit(late := job("", "pid", timeout=0.1, **of("waiting")))
    pool.stop(blocker.run_id, "cancelled")
    outcomes = by_job(pool.outcomes(3))
    assert [outcomes[each].reason for each in (neighbour, blocker, late)] == ["crashed", "cancelled", ""]
    assert "blocked its event loop" in outcomes[neighbour].error
    assert "time.sleep(600)" in outcomes[neighbour].error


def test_a_job_that_holds_the_gil_is_killed_and_shows_where(pool, tmp_path):
    outcome = pool.run("", "hold the GIL", str(tmp_path), timeout=0.2, **of("waiting"))
    assert outcome.reason == "timeout"
    assert "in waiting" in outcome.error


@pytest.mark.parametrize(("kind", "cause"), [("plain", "SIGSEGV"), ("waiting", "code 7")])
def test_a_crash_fails_the_neighbours_and_says_so(pool, gate, tmp_path, kind, cause):
    pool.begin("", "wait", str(gate), **of(kind))
    pool.submit(job("", "crash", str(tmp_path), **of(kind)))
    for outcome in pool.outcomes(2):
        assert outcome.reason == "crashed"
        assert cause in outcome.error
        assert "one of 2 in that process" in outcome.error
        assert outcome.output
    assert pool.result("", "pid", **of(kind))


def test_a_crash_does_not_fail_the_jobs_that_had_not_begun(pool):
    pool.result("", False, **of("crash_if"))
    pool.submit_many(job("", n == 0, **of("crash_if")) for n in range(50))
    assert [outcome.reason for outcome in pool.outcomes(50)] == ["crashed"] + [""] * 49


def test_closing_interrupts_every_job(gate):
    with DrivenSharedPool() as pool:
        _job, [pid] = pool.begin("", "wait", str(gate), **of("waiting"))
    assert [outcome.reason for outcome in pool.collect()] == ["interrupted"]
    assert is_gone(pid)


# The database.


@with_database
def test_a_thousand_async_jobs_use_the_orm_through_a_few_threads(pool, gate):
    _job, [pid] = pool.begin("", "read", "", str(gate), **of("use_orm"))
    pool.submit_many(job("", "read", "", str(gate), **of("use_orm")) for _count in range(999))
    have_read = []
    wait_for(lambda: have_read.extend(pool.snapshots()) or len(have_read) == 999)
    assert psutil.Process(pid).num_threads() < 10
    gate.touch()
    assert {outcome.error for outcome in pool.outcomes(1000)} == {""}
    wait_for(lambda: psutil.Process(pid).num_threads() == 3)  # they have closed their connections


@with_database
def test_an_async_jobs_transaction_is_its_own(pool, gate, tmp_path):
    pool.begin("", "roll back", "undone", str(gate), **of("use_orm"))
    pool.submit_many(job("", "create", str(n), str(tmp_path), **of("use_orm")) for n in range(5))
    outcomes = [] if connection.vendor == "sqlite" else pool.outcomes(5)  # SQLite has one writer at a time
    gate.touch()
    assert {outcome.error for outcome in outcomes + pool.outcomes(6 - len(outcomes))} == {""}
    assert sorted(Group.objects.values_list("name", flat=True)) == list("01234")


@with_database
def test_an_iterator_keeps_its_connection(pool):
    Group.objects.bulk_create(Group(name=name) for name in "ab")
    assert pool.result("", "iterate", "", "", **of("use_orm")) == ["a", "b"]


@with_database
def test_a_transaction_left_open_is_rolled_back_and_fails_the_run(pool, tmp_path):
    assert "rolled back" in pool.run("", "open transaction", **of("plain")).error
    assert "rolled back" in pool.run("", "leave open", "a", str(tmp_path), **of("use_orm")).error
    assert pool.result("", "count", **of("plain")) == 0


@with_database
@pytest.mark.parametrize("kind", [DrivenSharedPool, DrivenPool])
def test_an_async_job_leaves_no_transaction_or_dead_connection_in_any_thread(kind, subtests):
    with mock.patch.dict(connection.settings_dict, CONN_MAX_AGE=600), kind() as pool:
        for how in ("orm", "to_thread", "not sensitive"):
            with subtests.test(how):
                assert "rolled back" in pool.run("", how, "leave open", **of("in_thread")).error
                end_session(pool.result("", how, "session", **of("in_thread")))
                pool.result("", how, "kept", **of("in_thread"))
                assert Group.objects.all().delete()[0] == 1


@with_database
def test_a_callback_gets_its_run(pool):
    task = Task.objects.create(name="late", schedule="@manual", action="tests.testapp.jobs.pool.nothing")
    when = datetime(2027, 3, 10, tzinfo=UTC)
    run = Run.objects.create(task=task, scheduled_for=when, state="failed", duration=timedelta())
    callback = {"on_timeout": of("on_timeout")["action"], "is_callback": True, "run_id": run.pk}
    callback |= {"task_id": task.pk, "scheduled_for": when}
    assert pool.result("nothing", **callback) == "failed"


# Processes.


def test_a_command_has_a_process_to_itself(runscheduler, settings, tmp_path):
    runscheduler(ALLOWED_ACTIONS=["manage:like_cron"])
    settings.SCHED = {"ALLOWED_ACTIONS": ["manage:like_cron"]}
    task = api.add("@manual", "manage:like_cron", args=[str(tmp_path)], executor="shared")
    first, second = (ended(api.run_now(task)) for _count in range(2))
    assert (first.error, second.error) == ("", "")
    assert first.output != second.output


@pytest.mark.parametrize("make", [DrivenSharedPool, lambda: DrivenPool(on_demand=True)])
def test_a_pool_has_nothing_until_it_is_used_and_no_worker_once_idle(monkeypatch, make):
    monkeypatch.setattr(supervisor, "IDLE_SECONDS", 0.2)
    threads = threading.active_count()
    with make() as pool:
        pool.warm({})
        assert (threading.active_count(), pool._supervisor.workers) == (threads, set())
        pid = pool.result("pid")
        wait_for(lambda: is_gone(pid) and not pool._supervisor.workers)
        assert pool.result("pid") != pid


def test_the_settings_name_the_pools(settings):
    settings.SCHED = {
        "EXECUTORS": {
            "polls": {"BACKEND": " Shared", "THREADS": "64"},
            "reports": {"BACKEND": "process", "WORKERS": 3},
            "far": {"BACKEND": "celery"},
        }
    }
    sizes = {name: pool.slots("shop.jobs.poll")[1] for name, pool in local_pools(8, print).items()}
    commands = {"shared (commands)": 8, "polls (commands)": 8}
    assert sizes == {"default": 8, "shared": 32, "polls": 64, "reports": 3, **commands}


def test_a_scheduler_runs_tasks_on_each_kind_of_pool(runscheduler):
    runscheduler(EXECUTORS={"reports": {"BACKEND": "process"}})
    with override_settings(SCHED={"EXECUTORS": {"reports": {"BACKEND": "process"}}}):
        tasks = [
            api.add("@manual", of("waiting")["action"], name=name, args=["pid"], executor=name)
            for name in ("default", "shared", "reports")
        ]
        runs = [ended(api.run_now(task)) for task in tasks]
    assert [run.state for run in runs] == ["completed"] * 3
    assert len({run.result for run in runs}) == 3


def test_a_job_whose_own_code_cancels_its_task_fails(pool):
    outcome = pool.run("", "cancel itself", **of("waiting"))
    assert outcome.reason == "error"
    assert "task was cancelled" in outcome.error
