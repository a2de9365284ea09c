"""One installation under test: a database, its schedulers, and the journal that their jobs keep."""

import json
import os
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

import psutil
from django.db import connections

from django_sched import api
from django_sched.models import Cursor, Node, Run, SetAside, Task
from django_sched.models.database import alias, utcnow
from tests.conftest import ROOT, SchedulerProcess
from tests.faults.audit import Audit
from tests.faults.clock import remove_shared_memory
from tests.faults.proxy import Proxy
from tests.testapp.jobs import journal
from tests.waiting import wait_for


class Site:
    def __init__(self, url, server, folder):
        self.url, self.server, self.folder = url, server, folder
        self.journal = str(folder / "journal")
        self.schedulers = []

    def env(self, **sched):
        """The environment in which another process uses this site. `sched` goes into `SCHED`."""
        return {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "tests.settings",
            "DATABASE_URL": self.url,
            "OTHER_ALIAS": "0",
            "PYTHONPATH": str(ROOT),
            "SCHED": json.dumps({"LEASE": "1s", "KEEP_RUNS": None, "KEEP_RUNS_PER_TASK": None, **sched}),
        }

    def start(self, *, workers=2, wait=True, env=None, cwd=None, preexec_fn=None, **sched):
        """A real scheduler. With a database server, it connects through its own `proxy`."""
        proxy, env = self.server and Proxy(self.server.port), self.env(**sched) | (env or {})
        if proxy:
            env["DATABASE_URL"] = self.url.replace(f":{self.server.port}/", f":{proxy.port}/")
        log = self.folder / f"scheduler{len(self.schedulers)}.log"
        process = SchedulerProcess(["--workers", str(workers)], env, log, cwd=cwd, preexec_fn=preexec_fn)
        process.proxy = proxy
        self.schedulers.append(process)
        if wait:
            process.wait_until_ready()
        return process

    def alive(self):
        return [process for process in self.schedulers if process.poll() is None]

    def leader(self):
        node = Node.objects.leader()
        return next((process for process in self.alive() if node and owns(process, node.pk)), None)

    def add(self, schedule="@manual", *, job=None, **fields):
        return api.add(schedule, journal.work, args=[self.journal], kwargs=job or {}, **fields)

    def begin(self, gate="go", *, job=None, **fields):
        """A run whose job has started, and lasts until `open(gate)`."""
        run = api.run_now(self.add(job={"until": str(self.folder / gate), **(job or {})}, **fields))
        wait_for(lambda: self.noted("start", run))
        return run

    def open(self, gate="go"):
        (self.folder / gate).touch()

    def noted(self, event, run):
        return [entry for entry in journal.read(self.journal) if entry[:2] == (event, run.pk)]

    def wait_for_a_run_by(self, process):
        runs = Run.objects.filter(state="completed", started_at__gt=utcnow()).values_list("owner", flat=True)
        wait_for(lambda: any(owns(process, owner) for owner in runs.all()))

    def freeze(self, process):
        """On SQLite, between transactions: nothing can take its file lock from a frozen process."""
        if self.server:
            return freeze(process)
        with closing(sqlite3.connect(connections[alias()].settings_dict["NAME"], timeout=30)) as database:
            database.execute("BEGIN EXCLUSIVE")
            return freeze(process)

    def restart_database(self):
        self.server.start()
        connections.close_all()

    def finish(self, timeout=60, **exceptions):
        """End every schedule, let the runs end and stop the schedulers. Returns what the audit finds."""
        Task.objects.filter(schedule__startswith="@every", ends_at=None).update(ends_at=utcnow())
        to_come = Cursor.objects.filter(next_at__isnull=False, enabled=True)
        soon = utcnow() + timedelta(days=1)  # a clock that was ahead leaves later ones
        unfinished = Run.objects.filter(state__in=["pending", "running"], scheduled_for__lt=soon)
        with suppress(AssertionError):  # the audit says what is stuck
            wait_for(
                lambda: not (to_come.exists() or unfinished.exists() or SetAside.objects.exists()), timeout
            )
        for process in (alive := self.alive()):
            process.wait_until_ready()
            process.terminate()
        audit = Audit(journal.read(self.journal), **exceptions)
        if not (violations := audit.violations()):
            assert [process.wait(30) for process in alive] == [0] * len(alive)
        return violations

    def close(self):
        for process in self.schedulers:
            process.kill()
            process.wait()
            remove_shared_memory(process.pid)
            if process.proxy:
                process.proxy.close()
        try:
            wait_for(lambda: not python_descendants(), timeout=10)
        finally:
            for orphan in python_descendants():
                orphan.kill()


def owns(process, owner):
    return f":{process.pid}:" in owner


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def thaw(process):
    process.send_signal(signal.SIGCONT)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def python_descendants():
    """Orphans are among them, because the test process adopts them."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if Path(process.exe()) == Path(sys.executable).resolve():
                found.append(process)
    return found
