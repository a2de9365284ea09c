"""The scheduler as the first process of its own PID namespace, as in a container without an init.

The kernel drops the signals for which that process has no handler, and makes it the parent of every orphan.
"""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from django_sched import api
from tests.conftest import ROOT
from tests.waiting import ended, wait_for

UNSHARE = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
JOBS = "tests.testapp.jobs"


class Container(subprocess.Popen):
    def __init__(self, env, folder):
        self.ready_file = folder / "ready"
        command = [
            sys.executable,
            ROOT / "tests" / "manage.py",
            "runscheduler",
            "--ready-file",
            self.ready_file,
        ]
        super().__init__([*UNSHARE, *command], env=env)

    @property
    def scheduler(self):
        return psutil.Process(self.pid).children()[0]

    def processes(self):
        """The status of each process below the scheduler, by its id."""
        found = {}
        for process in self.scheduler.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found[process.pid] = process.status()
        return found


@pytest.fixture
def container(process_env, tmp_path):
    with Container(process_env, tmp_path) as started:
        try:
            wait_for(started.ready_file.exists, timeout=60)
            yield started
        finally:
            started.kill()


def begin(path):
    run = api.run_now(api.add("@manual", f"{JOBS}.basic.wait_for_file", args=[str(path)]))
    wait_for(path.with_suffix(".started").exists)
    return run


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_takes_the_ready_file_away_and_lets_the_job_finish(container, tmp_path, number):
    run = begin(tmp_path / "go")

    container.scheduler.send_signal(number)

    wait_for(lambda: not container.ready_file.exists())
    (tmp_path / "go").touch()
    assert container.wait(30) == 0
    assert ended(run).state == "completed"


def test_a_second_signal_interrupts_the_job(container, tmp_path):
    run = begin(tmp_path / "never")

    container.scheduler.terminate()
    wait_for(lambda: not container.ready_file.exists())
    container.scheduler.terminate()

    container.wait(30)
    assert ended(run).reason == "interrupted"


def test_a_program_that_a_job_leaves_behind_is_reaped(container):
    before = set(container.processes())
    run = ended(api.run_now(api.add("@manual", f"{JOBS}.orphans.leave_a_daemon")))
    assert run.result == {"the first process": "runscheduler"}
    daemon = wait_for(lambda: [pid for pid in set(container.processes()) - before if is_sleep(pid)])[0]

    psutil.Process(daemon).kill()

    wait_for(lambda: daemon not in container.processes())


def test_a_job_can_be_stopped_after_it_has_been_orphaned_by_its_launcher(container, tmp_path):
    run = begin(tmp_path / "never")

    for launcher in container.scheduler.children():
        launcher.kill()
    api.cancel(run)

    assert ended(run).reason == "cancelled"
    assert ended(api.run_now(api.add("@manual", f"{JOBS}.basic.nothing"))).state == "completed"


def is_sleep(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).name() == "sleep"
