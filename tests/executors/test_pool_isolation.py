"""One job cannot reach into the next, and a command runs as it does under cron."""

import json
import os
from unittest import mock

import psutil
import pytest
from django.contrib.auth.models import Group
from django.db import connection

from django_sched.executors import supervisor
from django_sched.rules.states import SNOOZED
from tests.executors.pools import DrivenPool, end_session, is_gone, job
from tests.waiting import wait_for

with_database = pytest.mark.django_db(transaction=True, databases="__all__")


def of(name):
    return {"action": f"tests.testapp.jobs.isolation.{name}"}


@pytest.fixture(scope="module")
def pool(django_db_setup):
    """One job at a time, with connections that last."""
    with mock.patch.dict(connection.settings_dict, CONN_MAX_AGE=600), DrivenPool(1) as pool:
        yield pool


def test_another_action_gets_another_process(pool):
    changed = pool.result("", **of("change_process"))
    pid, *found = pool.result("", **of("read_process"))
    assert (pid != changed, found) == (True, [None, False])
    assert pool.result("", **of("change_process")) == changed


def test_a_callback_is_another_action(pool):
    callback = {"is_callback": True, "on_timeout": of("read_process")["action"]}
    changed = pool.result("", **of("change_process"))
    assert pool.result("", **of("change_process"), **callback)[0] != changed


def test_the_next_run_gets_no_alarm_and_the_usual_directory(pool):
    first, second = (pool.result("", **of("alarm_and_directory")) for _ in range(2))
    assert first == second == [first[0], 0, os.getcwd()]


@with_database
@pytest.mark.parametrize("in_atomic", [True, False])
def test_a_job_that_returns_inside_a_transaction_fails(pool, in_atomic):
    outcome = pool.run("leave_state", in_atomic)
    assert (outcome.reason, outcome.result) == ("error", None)
    assert "its changes were rolled back" in outcome.error


@with_database
def test_a_job_that_commits_by_hand_completes(pool):
    commits_its_read = connection.vendor == "mysql"
    assert pool.result("", commits_its_read, **of("commit_by_hand")) == 1


@with_database
def test_the_next_run_gets_no_raw_transaction(pool):
    assert "rolled back" in pool.run("", "undone", True, **of("make_group")).error
    pool.result("", "kept", **of("make_group"))
    assert [group.name for group in Group.objects.all()] == ["kept"]


@with_database
def test_the_next_run_gets_no_dead_connection(pool):
    pid, session = pool.result("", **of("session"))
    assert pool.result("", **of("session")) == [pid, session]
    end_session(session)
    assert pool.result("", **of("session"))[0] == pid


@with_database
def test_no_more_workers_keep_a_connection_than_can_run_at_once(pool):
    def is_connected(process):
        files = [file for file in process.open_files() if ".sqlite3" in file.path]
        return bool(files or process.net_connections("tcp"))

    first = psutil.Process(pool.result("", **of("connect")))
    assert is_connected(first)
    pool.result("", **of("connect_too"))
    wait_for(lambda: not is_connected(first))
    assert pool.result("", **of("connect")) == first.pid


def test_the_least_recently_used_idle_worker_makes_room(monkeypatch):
    monkeypatch.setattr(supervisor, "IDLE_WORKERS", 1)
    with DrivenPool(1) as pool:
        kept, evicted = pool.result("pid"), pool.result("", **of("change_process"))
        pool.result("pid")
        pool.result("nothing")
        wait_for(lambda: is_gone(evicted))
        assert pool.result("pid") == kept


@pytest.mark.parametrize("how", [{"args": ["--word", "hi"]}, {"kwargs": {"word": "hi"}}])
def test_a_command_has_a_process_of_its_own(pool, tmp_path, how):
    args, kwargs = [str(tmp_path), *how.get("args", [])], json.dumps(how.get("kwargs", {}))
    first, second = (pool.run("", *args, action="manage:like_cron", kwargs=kwargs) for _ in range(2))
    assert (first.error, second.error) == ("", "")
    assert first.result.startswith('"like_cron ')
    assert first.result != second.result
    assert second.output.startswith("INFO tests.testapp.management.commands.like_cron: hi\n")
    assert second.output.endswith("exited\n")
    assert (tmp_path / "log").read_text() == "hi\nhi\n"
    assert (tmp_path / "unclosed").read_text() == "hihi"


def test_a_command_error_is_named(pool, tmp_path):
    (tmp_path / "lock").touch()
    outcome = pool.run("", str(tmp_path), action="manage:like_cron")
    assert outcome.error.startswith("The job raised CommandError: already running")


@pytest.mark.parametrize(
    ("args", "kwargs", "ending"),
    [
        (["--snooze", "1m"], "{}", (SNOOZED, 60, "No file yet.")),
        ([], '{"snooze": "1m"}', (SNOOZED, 60, "No file yet.")),
        ([], "{}", ("skipped_by_job", 0, "No new rows.")),
    ],
)
def test_a_command_can_snooze_or_skip(pool, args, kwargs, ending):
    outcome = pool.run("", *args, action="manage:unready", kwargs=kwargs)
    assert (outcome.reason, outcome.snooze, outcome.error, outcome.output) == (*ending, "")


def test_a_stopped_command_runs_its_exit_handlers(pool, tmp_path):
    pool.submit(hung := job("", str(tmp_path), "--hang", action="manage:like_cron"))
    wait_for(lambda: any(shot.output.endswith("0\n") for shot in pool.snapshots()))
    pool.stop(hung.run_id, "cancelled")
    assert pool.outcome().reason == "cancelled"
    assert not (tmp_path / "lock").exists()


def test_a_command_that_reads_its_own_command_line_gets_it(pool):
    kwargs = json.dumps({"top": 3, "tag": ["a", "b"], "dry_run": True})
    outcome = pool.run("", "other", "--its-own", action="manage:reads_argv", kwargs=kwargs)
    assert outcome.output == "reads_argv other --its-own --top 3 --tag a --tag b --dry-run\n"
    assert pool.run("", action="manage:reads_argv", kwargs='{"tpo": 3}').reason == "bad_action"
