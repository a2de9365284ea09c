"""What becomes of a job in a real worker."""

import json
import select
import signal
import threading
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from django_sched import limits
from django_sched.executors.execute import execute
from django_sched.models import Run, Task
from django_sched.runtime.context import current_run
from tests.executors.pools import DrivenPool, is_gone, job
from tests.waiting import wait_for

with_database = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture(scope="module")
def pool(django_db_setup):
    with DrivenPool() as pool:
        yield pool


def test_a_job_gives_its_result_and_times(pool):
    before = datetime.now(UTC)
    outcome = pool.run("echo", kwargs='{"value": {"a": [1, "é"]}}')
    assert (outcome.reason, outcome.error, outcome.output) == ("", "", "")
    assert json.loads(outcome.result) == {"a": [1, "é"]}
    assert before <= outcome.started_at <= outcome.started_at + outcome.duration <= datetime.now(UTC)


def test_a_worker_is_used_again(pool):
    assert pool.result("pid") == pool.result("pid")


def test_arguments_larger_than_a_socket_buffer_arrive(pool):
    text = "x" * (limits.ARGUMENT_BYTES - 10)
    assert pool.result("echo", text) == text


def test_exiting_with_zero_is_success(pool):
    assert pool.result("fail", "not at all") is None


@pytest.mark.parametrize(
    ("how", "reason", "sentence", "detail"),
    [
        ("raise", "error", "The job raised ValueError: no\ufffd good \ufffd", "in fail"),
        ("return", "error", "The job returned KeyError: 'given back'", "KeyError"),
        ("exit", "error", "The job raised SystemExit: 3", "sys.exit(3)"),
        ("keyboard", "error", "The job raised KeyboardInterrupt", "in fail"),
        ("huge", "error", "The job raised ValueError: xxx", "[cut here"),
        ("_exit", "crashed", "The worker process exited with code 7.", ""),
        ("segfault", "crashed", "The worker process was killed by signal SIGSEGV.", "in fail"),
        ("kill", "crashed", "The worker process was killed by SIGKILL", ""),
    ],
)
def test_a_failure_is_explained_and_harms_no_other_job(pool, how, reason, sentence, detail):
    outcome = pool.run("fail", how)
    assert (outcome.reason, outcome.output) == (reason, "before\n")
    assert outcome.error.startswith(sentence)
    assert detail in outcome.error
    assert len(outcome.error) <= limits.ERROR_CHARACTERS
    assert pool.result("echo", 1) == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"action": "os.system"}, "not allowed"),
        ({"action": "tests.testapp.jobs.pool.absent"}, "no function"),
        ({"args": "{}"}, "JSON list"),
        ({"args": "[1"}, "JSON list"),
        ({"kwargs": "null"}, "JSON object"),
        ({"args": "[1, 2]"}, "do not fit"),
    ],
)
def test_a_job_that_cannot_be_called_is_a_bad_action(pool, fields, cause):
    pool.submit(job("echo", 1)._replace(**fields))
    outcome = pool.outcome()
    assert outcome.reason == "bad_action"
    assert cause in outcome.error


def test_output_has_everything_once(pool):
    printed, complained, informed, served, *rest = pool.run("chatter").output.splitlines()
    assert (printed, complained) == ("printed", "complained")
    assert informed == "INFO tests.testapp.jobs.pool: informed"
    assert served.endswith("] served")
    assert rest == ["WARNING django: warned", "child", "\ufffd\ufffd\\ud800"]


def test_a_flood_keeps_its_head_and_tail(pool):
    output = pool.run("flood", 20).output
    assert output.startswith("first\nxxx")
    assert output.endswith("xxxlast\n")
    assert f"[cut here: the job printed {20 * 2**20 + 11} bytes]" in output
    assert len(output.encode()) <= limits.OUTPUT_BYTES


def test_a_running_job_shows_its_output_and_progress_once(pool, tmp_path):
    pool.submit(waiting := job("wait", str(tmp_path / "gate")))
    [shot] = wait_for(lambda: [shot for shot in pool.snapshots() if shot.progress_done and shot.output])
    assert (shot.run_id, shot.progress_done, shot.progress_total) == (waiting.run_id, 3, 10)
    wait_for(lambda: not pool.snapshots())
    (tmp_path / "gate").touch()
    assert pool.outcome().output.startswith(shot.output)


@pytest.mark.parametrize(
    ("how", "unwinds"),
    [("sleep", True), ("swallow", True), ("child", True), ("persist", False), ("loop in C", False)],
)
def test_a_stop_ends_the_job_and_its_children(pool, how, unwinds):
    hung, pids = pool.begin("hang", how, lines=2 if how in ("child", "loop in C") else 1)
    pool.stop(hung.run_id, "interrupted")
    outcome = pool.outcome()
    assert all(map(is_gone, pids))
    assert (outcome.reason, outcome.result) == ("interrupted", None)
    assert "in hang" in outcome.error
    assert outcome.output.split() == [*map(str, pids), *["unwound"] * unwinds]


@pytest.mark.parametrize("how", ["swallow", "loop in C"])
def test_a_job_is_stopped_at_its_time_limit(pool, how):
    outcome = pool.run("hang", how, timeout=0.2)
    assert (outcome.reason, outcome.result) == ("timeout", None)
    assert outcome.error.startswith("The job was stopped at its time limit of 200ms.")
    assert outcome.duration >= timedelta(seconds=0.2)


def test_the_first_reason_to_stop_wins(pool):
    hung, _ = pool.begin("hang", "sleep")
    pool.stop(-1, "interrupted")
    pool.stop(hung.run_id, "cancelled")
    pool.stop(hung.run_id, "lost")
    assert pool.outcome().reason == "cancelled"


def test_a_stop_that_comes_after_the_end_leaves_the_outcome_alone():
    unblocked = threading.Event()
    with DrivenPool(1) as pool:
        pool._notify = lambda: (pool.notified.set(), unblocked.wait(60))  # so that its thread hears no more
        pool.run("fail", "not at all")
        pool.submit(quick := job("fail", "not at all"))
        assert select.select([worker.channel.socket for worker in pool._supervisor.busy], [], [], 60)[0]
        pool.stop(quick.run_id, "cancelled")
        unblocked.set()
        assert pool.outcome().reason == ""


def test_a_job_can_be_stopped_as_it_is_handed_over(pool):
    for _ in range(5):
        pool.submit(hung := job("hang", "sleep"))
        pool.stop(hung.run_id, "cancelled")
        assert pool.outcome().reason == "cancelled"


@with_database
def test_an_async_job_unwinds(pool):
    hung, _ = pool.begin("hang_async")
    pool.stop(hung.run_id, "cancelled")
    outcome = pool.outcome()
    assert outcome.output.endswith("unwound 0\n")
    assert "await asyncio.sleep(600)" in outcome.error


@with_database
def test_a_timeout_stops_a_job_that_waits_for_a_query(pool):
    assert pool.run("hang_in_query", timeout=0.3).reason == "timeout"
    if connection.vendor == "postgresql" and connection.Database.__name__ == "psycopg":
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT pid FROM pg_stat_activity "
                "WHERE wait_event = 'PgSleep' AND datname = current_database()"
            )
            assert cursor.fetchall() == []


@with_database
def test_a_stopped_transaction_is_rolled_back(pool):
    hung, _ = pool.begin("hang_in_transaction")
    pool.stop(hung.run_id, "cancelled")
    assert pool.outcome().reason == "cancelled"
    pool.result("make_group", "kept")
    assert [group.name for group in Group.objects.all()] == ["kept"]


@with_database
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_job_leaves_nothing_of_django_behind(pool, settings, in_transaction):
    pool.run("leave_state", in_transaction)
    assert pool.result("read_state") == [settings.TIME_ZONE, "en-us", 0, 0]


@pytest.mark.parametrize(
    "what", ["child", "grandchild", "thread", "memory", "stdout", "descriptor", "handler"]
)
def test_what_a_job_leaves_in_its_process_ends_with_that_process(pool, what):
    left = pool.result("abandon", what)
    assert pool.run("fail", "not at all").output == "before\n"
    wait_for(lambda: is_gone(left))


def test_a_forked_child_gives_no_second_outcome(pool):
    assert pool.result("fork_and_return") is True
    assert pool.result("echo", 2) == 2


def test_children_have_the_usual_signals(pool):
    assert pool.result("terminate_children") == [-signal.SIGTERM, -signal.SIGINT, [1]]


@pytest.fixture
def run():
    def stored(task, day, state, **fields):
        when = datetime(2027, 3, day, tzinfo=UTC)
        fields = {"reason": "" if state == "completed" else "error", **fields}
        return Run.objects.create(task=task, scheduled_for=when, state=state, finished_at=when, **fields)

    extract, load = (
        Task.objects.create(name=name, schedule="@manual", action="tests.testapp.jobs.pool.nothing")
        for name in ("extract", "load")
    )
    for day, state in [(7, "completed"), (8, "completed"), (9, "failed"), (11, "completed")]:
        stored(load, day, state)
    used = stored(extract, 10, "completed", result={"rows": 3})
    return stored(load, 10, "failed", reason="timeout", used=[used.pk])


@with_database
@pytest.mark.parametrize("name", ["describe", "describe_async"])
def test_a_job_knows_its_run(pool, run, name):
    described = pool.result(name, run_id=run.pk, task_id=run.task_id)
    assert described == [run.pk, name, 1, 8, {"extract": {"rows": 3}}]


def test_a_thread_of_a_job_knows_its_run(pool):
    assert pool.result("describe_in_thread", run_id=77) == 77


@with_database
def test_a_callback_gets_the_run_if_it_takes_it(pool, run):
    callback = {"run_id": run.pk, "task_id": run.task_id, "attempt": run.attempt, "is_callback": True}
    assert pool.result("hang", on_timeout="tests.testapp.jobs.pool.page", **callback) == [run.pk, "timeout"]
    assert pool.result("hang", on_timeout="tests.testapp.jobs.pool.nothing", **callback) is None


@pytest.mark.django_db(databases="__all__")
def test_a_job_can_run_in_this_process_and_transaction(run):
    outcome = execute(job("describe", run_id=run.pk, task_id=run.task_id))
    assert json.loads(outcome.result)[3:] == [8, {"extract": {"rows": 3}}]
    assert current_run() is None
