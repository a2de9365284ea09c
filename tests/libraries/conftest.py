"""Small projects that use real libraries, each written to a folder and run in processes of its own."""

import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.conftest import ROOT
from tests.waiting import wait_for

SETTINGS = """
    SECRET_KEY = "tests"
    INSTALLED_APPS = ["django_sched", "store"]
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
    SCHED = {"KILL_GRACE": "500ms"}
"""
MANAGE = """
    from django.core.management import execute_from_command_line
    execute_from_command_line()
"""
# Runs the jobs that follow it in one pool.
POOL = """
import django, json
django.setup()
from tests.executors.pools import DrivenPool
pool = DrivenPool(1)
pool.start()
def run(name, *args, **fields):
    return pool.run("", *args, action=name if ":" in name else f"store.jobs.{name}", **fields)
def result(name, *args):
    outcome = run(name, *args)
    assert not outcome.reason, outcome.error
    return json.loads(outcome.result or "null")
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "DJANGO_SETTINGS_MODULE": "config", "PYTHONPATH": f"{folder}:{ROOT}"}
        self.schedulers = []
        self.write({"config.py": SETTINGS, "manage.py": MANAGE, "store/__init__.py": ""})

    def write(self, files):
        """Add to the files, or make them."""
        for name, text in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("a") as file:
                file.write(dedent(text))

    def python(self, *args):
        done = subprocess.run(
            [sys.executable, *args], cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=90
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def in_pool(self, script, before=""):
        self.python("-c", before + POOL + dedent(script) + "pool.close()")

    def runscheduler(self):
        with (log := self.folder / "log").open("w") as file:
            command = [sys.executable, "manage.py", "runscheduler"]
            scheduler = subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=file, stderr=file)
        self.schedulers.append(scheduler)
        wait_for(lambda: " ready" in log.read_text() or scheduler.poll() is not None, timeout=60)
        assert scheduler.poll() is None, log.read_text()
        return scheduler


@pytest.fixture
def project(tmp_path):
    yield (project := Project(tmp_path))
    for scheduler in project.schedulers:
        scheduler.kill()
        scheduler.wait()
