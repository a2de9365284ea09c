"""`sched` and `runscheduler --reload`, with real processes."""

import json
import os
import subprocess
import sys

import pytest

from django_sched import api
from django_sched.models import Node, Run
from tests.commands import sched
from tests.conftest import ROOT
from tests.testapp.jobs import basic
from tests.waiting import ended, wait_for

MANAGE = [sys.executable, str(ROOT / "tests" / "manage.py")]


def test_wait_follows_output_and_retries_and_exits_with_the_outcome(runscheduler, process_env):
    runscheduler()
    api.add("@manual", basic.echo, name="greet")
    api.add("@manual", basic.fail, name="doomed", retries=2, retry_delay="10ms")
    api.add("@manual", basic.hang, name="hang")

    assert sched("health").code == 0
    assert sched("run", "greet", "--wait")[:2] == (0, "hello\n")
    doomed = sched("run", "doomed", "--wait")
    assert (doomed.code, doomed.out.count("Traceback")) == (1, 3)
    assert "Attempt 3 follows" in doomed.err
    assert sched("run", "greet", "--wait", "--json").json["result"] == "hello"

    command = [*MANAGE, "sched", "run", "hang", "--wait"]
    with subprocess.Popen(command, env=process_env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as waiter:
        assert waiter.stdout.readline() == b"hanging\n"
        waiter.stdout.close()  # as `| head -1` does
        assert sched("cancel", Run.objects.get(task__name="hang", state="running").pk).code == 0
        assert waiter.stderr.read().endswith(b"failed (cancelled).\n")
    assert waiter.returncode == 1


def test_wait_says_that_no_scheduler_is_alive_and_gives_up(transactional_db, settings, monkeypatch):
    settings.SCHED = {"LEASE": "1s"}
    monkeypatch.setattr("django_sched.cli.runs.LEASES_TO_WAIT", 0)
    api.add("@manual", basic.echo, name="greet")

    result = sched("run", "greet", "--wait", "--json")

    assert (result.code, result.json["state"]) == (3, "pending")
    assert "No scheduler is alive" in result.err
    assert "time to wait is up" in sched("run", "greet", "--timeout", "0").err


def test_an_export_can_be_piped_into_an_import(process_env):
    api.add("@daily", basic.echo, name="greet")
    command = [*MANAGE, "sched", "import", "json", "-", "--json", "--settings", "tests.settings"]
    done = subprocess.run(command, env=process_env, input=sched("export").out, capture_output=True, text=True)
    assert json.loads(done.stdout)["counts"]["unchanged"] == 1


@pytest.fixture
def project(tmp_path, process_env):
    """The package of a project with one app, which is only ever imported by other processes."""
    package = tmp_path / "site" / "live"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "models.py").touch()
    (package / "jobs.py").write_text("def version():\n    return 1\n")
    (package / "settings.py").write_text("from tests.settings import *\nINSTALLED_APPS += ['live']\n")
    process_env |= {"DJANGO_SETTINGS_MODULE": "live.settings", "PYTHONPATH": f"{ROOT}:{package.parent}"}
    return package


def edit(scheduler, path, text):
    """The reloader notices only changes after its first look, so save until it has."""
    path.write_text(text)
    wait_for(lambda: os.utime(path) or f"{path} changed" in scheduler.log)


def test_reload_lets_jobs_finish_survives_a_mistake_and_stops_on_ctrl_c(project, runscheduler, tmp_path):
    scheduler = runscheduler("--reload", LEASE="10m")  # so the test ends only if the lease is handed over
    version = api.add("@manual", basic.nothing, name="version")
    type(version).objects.update(action="live.jobs.version")
    slow = api.run_now(api.add("@manual", basic.wait_for_file, args=[str(tmp_path / "go")]))
    wait_for((tmp_path / "go.started").exists)

    edit(scheduler, project / "jobs.py", "def version():\n    return 'two'\n")
    wait_for(lambda: "Stopping" in scheduler.log)
    (project / "models.py").write_text("def (")
    (tmp_path / "go").touch()
    assert ended(slow).state == "completed"
    wait_for(lambda: "does not load" in scheduler.log)
    assert "SyntaxError" in scheduler.log

    (project / "models.py").write_text("")
    assert ended(api.run_now(version)).result == "two"

    scheduler.ctrl_c()
    assert scheduler.wait(30) == 0
    assert not Node.objects.exists()
