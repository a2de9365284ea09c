"""Two versions of a project's declarations, in real schedulers side by side."""

import os
from contextlib import contextmanager

import pytest
from django.db import connections

from django_sched import api
from django_sched.executors.pool import ProcessPool
from django_sched.models import Node, Run, Task
from django_sched.models.database import alias
from tests.bad_rows import locked
from tests.declaring import ALLOWED, write_jobs
from tests.waiting import wait_for

OLD = """
@api.scheduled("@daily", name="kept")
def kept(): pass

@api.scheduled("@every 100ms", name="dropped")
def dropped(): pass
"""
NEW = """
@api.scheduled("@hourly", name="kept")
def kept(): pass

@api.scheduled("@every 100ms", name="added")
def added(): pass
"""


@pytest.fixture
def start(runscheduler, process_env, tmp_path):
    def start(source, *args, **options):
        folder = tmp_path / str(hash(source))
        write_jobs(folder, source)
        path = os.pathsep.join([str(folder), process_env["PYTHONPATH"]])
        return runscheduler(
            "--workers=1", *args, **options, env={"PYTHONPATH": path}, ALLOWED_ACTIONS=ALLOWED, LEASE="3s"
        )

    return start


@contextmanager
def table_away(model):
    cursor, table = connections[alias()].cursor(), model._meta.db_table
    cursor.execute(f"ALTER TABLE {table} RENAME TO away")
    try:
        yield
    finally:
        cursor.execute(f"ALTER TABLE away RENAME TO {table}")


def enabled():
    return {task.name: task.schedule for task in api.list_tasks()}


def runs_again(name):
    completed = Run.objects.filter(task__name=name, state="completed")
    before = completed.count()
    return wait_for(lambda: completed.count() > before)


def test_a_rolling_deploy_and_its_rollback(start):
    old = start(OLD)
    assert enabled() == {"kept": "@daily", "dropped": "@every 100ms"}

    new = start(NEW)
    assert enabled() == {"kept": "@hourly", "added": "@every 100ms"}
    old.terminate()
    assert old.wait(30) == 0
    restarted = start(OLD)
    assert "newer declarations" in restarted.log
    assert runs_again("added")
    assert enabled() == {"kept": "@hourly", "added": "@every 100ms"}

    new.terminate()
    assert runs_again("dropped")
    assert enabled() == {"kept": "@daily", "dropped": "@every 100ms"}
    assert not Run.objects.filter(state="failed").exists()


def test_a_database_that_fails_at_first_and_a_machine_that_cannot_import_its_jobs(start):
    with table_away(Node):
        sound = start(OLD, wait=False)
        wait_for(lambda: "cannot be stored yet" in sound.log)
    sound.wait_until_ready()
    assert "dropped" in enabled()

    broken = start(NEW + "import missing\n")

    assert "No module named 'missing'" in broken.log
    assert "ready: standing by" in broken.log
    assert runs_again("dropped")


def test_a_locked_task_holds_up_only_its_own_declaration(start):
    old = start(OLD)
    old.terminate()
    old.wait(30)

    with locked(Task.objects.get(name="kept")):
        new = start(NEW)
        assert runs_again("added")
        assert new.log.count("kept was not stored") == 1
        assert enabled()["kept"] == "@daily"

    assert wait_for(lambda: enabled()["kept"] == "@hourly")


def test_the_ready_file_exists_from_reaching_the_database_until_the_signal_to_stop(start, tmp_path):
    ready = tmp_path / "ready"
    ready.touch()  # as a killed process leaves it
    slow = "import time\n@api.scheduled('@every 100ms')\ndef slow(): time.sleep(60)"
    with table_away(Node):
        scheduler = start(slow, f"--ready-file={ready}", wait=False)
        wait_for(lambda: "The database failed" in scheduler.log)
        assert not ready.exists()
    wait_for(ready.exists)
    wait_for(Run.objects.filter(state="running").exists)

    scheduler.terminate()

    wait_for(lambda: not ready.exists())
    assert scheduler.poll() is None


def test_the_ready_file_is_gone_while_no_worker_can_start(process_env, tmp_path, monkeypatch, settings):
    settings.SCHED, ready = {"LEASE": "2s"}, tmp_path / "ready"
    for name, value in process_env.items():
        monkeypatch.setenv(name, value)
    scheduler = api.Scheduler(1, ready_file=ready)
    scheduler.start()
    try:
        wait_for(ready.exists)
        with monkeypatch.context() as patch:
            patch.setattr(ProcessPool, "problem", property(lambda pool: "Out of processes."))
            wait_for(lambda: not ready.exists())
        wait_for(ready.exists)
    finally:
        scheduler.stop().result()


def test_a_standby_is_ready_unless_its_jobs_do_not_load(start, tmp_path):
    start(OLD)
    broken = start("import nowhere", f"--ready-file={tmp_path}/broken", "--skip-checks")
    start(OLD, f"--ready-file={tmp_path}/sound")

    wait_for((tmp_path / "sound").exists)
    assert "standing by" in broken.log
    assert not (tmp_path / "broken").exists()


@pytest.mark.parametrize("name", ["missing/ready", "notes.txt", "."])
def test_a_ready_file_that_cannot_be_used_is_refused(runscheduler, tmp_path, name):
    (tmp_path / "notes.txt").write_text("Keep me.")

    scheduler = runscheduler(f"--ready-file={tmp_path / name}", wait=False)

    assert scheduler.wait(30) == 1
    assert "--ready-file" in scheduler.log
    assert (tmp_path / "notes.txt").exists()


def test_while_jobs_modules_load_it_is_not_ready_and_handles_sigterm(runscheduler, process_env, tmp_path):
    (project := tmp_path / "slow_project").mkdir()
    (project / "__init__.py").touch()
    (project / "settings.py").write_text("from tests.settings import *")
    (project / "jobs.py").write_text("import time; print('loading', flush=True); time.sleep(60)")
    (ready := tmp_path / "ready").touch()
    path = os.pathsep.join([str(tmp_path), process_env["PYTHONPATH"]])
    env = {"PYTHONPATH": path, "DJANGO_SETTINGS_MODULE": "slow_project.settings"}
    scheduler = runscheduler(f"--ready-file={ready}", env=env, wait=False)
    wait_for(lambda: "loading" in scheduler.log)

    scheduler.terminate()

    assert scheduler.wait(30) == 0
    assert not ready.exists()


def test_each_scheduler_logs_a_hold_and_its_end(start):
    schedulers = [start(OLD), start(OLD)]

    api.hold(by="ann", cause="Backup")
    wait_for(lambda: all("by ann. Backup" in scheduler.log for scheduler in schedulers))
    api.release()
    wait_for(lambda: all("has been released" in scheduler.log for scheduler in schedulers))
    assert runs_again("dropped")
