import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from django.conf import settings
from django.db import connections

from tests.waiting import wait_for
from tests.world import new_world

ROOT = Path(__file__).parent.parent


def pytest_configure():
    gc.set_threshold(20_000)  # instead of 700, with which the collector takes much of the suite's time


def pytest_collection_finish():
    gc.freeze()  # modules and tests stay to the end, so no collection need look at them again


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Twice the cores, because many tests mostly wait for a real scheduler."""
    return 2 * psutil.cpu_count()


def pytest_collection_modifyitems(items):
    """With the app's tables in another alias, a test that uses the database uses both."""
    if len(settings.DATABASES) > 1:
        for item in items:
            marker = item.get_closest_marker("django_db")
            if marker or {"db", "transactional_db"} & set(item.fixturenames):
                options = {**(marker.kwargs if marker else {}), "databases": "__all__"}
                item.add_marker(pytest.mark.django_db(**options), append=False)


@pytest.fixture
def process_env(transactional_db):
    """The environment in which another process sees this test's database."""
    names = {alias: connections[alias].settings_dict["NAME"] for alias in connections}
    return {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "DATABASE_NAMES": json.dumps(names),
        "PYTHONPATH": str(ROOT),
    }


class SchedulerProcess(subprocess.Popen):
    """`manage.py runscheduler`, leading a process group as it would under a shell."""

    def __init__(self, args, env, log_path, **options):
        self.log_path = log_path
        command = [sys.executable, str(ROOT / "tests" / "manage.py"), "runscheduler", *args]
        with log_path.open("w") as log:
            super().__init__(command, env=env, stdout=log, stderr=log, start_new_session=True, **options)

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_until_ready(self):
        wait_for(lambda: " ready" in self.log or self.poll() is not None, timeout=60)
        assert self.poll() is None, self.log

    def ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)


@pytest.fixture
def runscheduler(process_env, tmp_path):
    """Starts a real scheduler: `runscheduler("--workers", "1", LEASE="2s")`. Capitals go into `SCHED`."""
    processes = []

    def start(*args, wait=True, env=None, **sched):
        sched = json.dumps({**json.loads(process_env.get("SCHED", "{}")), **sched})
        log_path = tmp_path / f"scheduler{len(processes)}.log"
        processes.append(SchedulerProcess(args, {**process_env, "SCHED": sched, **(env or {})}, log_path))
        if wait:
            processes[-1].wait_until_ready()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        print(process.log[-20_000:])


@pytest.fixture
def world(db):
    with new_world() as made:
        yield made
