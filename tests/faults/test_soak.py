"""Seeded random faults under load, then the audit. The environment makes it long:

SOAK_FAULTS=70 SOAK_RUNS=35000 SOAK_SEED=1 pytest tests/faults/test_soak.py -n 3 -rP --timeout=0
"""

import os
import random
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil

from django_sched.models import Run
from django_sched.models.database import utcnow
from tests.faults.conftest import everywhere
from tests.faults.proxy import CLAIM, RENEWAL
from tests.faults.site import freeze, thaw
from tests.testapp.jobs import journal
from tests.waiting import wait_for

FAULTS = int(os.environ.get("SOAK_FAULTS", 0))
"""At least this many on each database. Each kind happens once in any case."""
RUNS = int(os.environ.get("SOAK_RUNS", 500))
SEED = int(os.environ.get("SOAK_SEED", 1))
JOURNAL_BYTES_BETWEEN_FAULTS = 100 * RUNS // FAULTS if FAULTS else 2_000  # about 100 a run
LEASE = 1.0
SCHEDULERS = 3
WORKERS = 32 if FAULTS else 6


def add_load(site):
    common = {"starts_at": utcnow() + timedelta(seconds=1), "retries": 2, "retry_delay": "50ms"}
    for n in range(WORKERS):
        site.add("@every 100ms", name=f"quick {n}", overlap="allow", **common)
    for n in range(4):
        site.add("@every 200ms", name=f"gapless {n}", catch_up="all", overlap="queue", **common)
    site.add("@every 200ms", name="slow", job={"seconds": 0.7}, **common)
    site.add("@every 1s", name="flaky", job={"failures": 1}, **common)
    site.add("@every 1s", name="too slow", job={"seconds": 60, "child": True}, timeout="300ms", **common)
    top = site.add("@every 300ms", name="top", job={"seconds": 0.05}, **common)
    sides = [site.add("@after", name=name, after=[top], retries=2, retry_delay="50ms") for name in "ab"]
    site.add("@after", name="join", after=sides)


class Faults:
    def __init__(self, site):
        self.site, self.random = site, random.Random(SEED)
        self.kinds = [self.kill_leader, self.stop_leader, self.kill_worker, self.kill_launcher, self.freeze]
        if site.server:
            self.kinds += [self.freeze_in_transaction, self.crash_database, self.cut, self.silence]
            self.kinds += [self.lose_commit, self.lose_answer]
        self.done = Counter()
        self.pending = []

    def inject(self):
        """The next fault, at a random moment after jobs have been seen to start again."""
        self.pending = self.pending or self.random.sample(self.kinds, len(self.kinds))
        fault = self.pending.pop()
        for _ in range(SCHEDULERS - len(self.site.alive())):
            self.site.start(workers=WORKERS, wait=False, LEASE=f"{LEASE}s")
        size = self.journal_size()
        wait_for(lambda: self.journal_size() > size + JOURNAL_BYTES_BETWEEN_FAULTS, timeout=120)
        leader = wait_for(self.site.leader)
        time.sleep(self.random.uniform(0, 0.5))
        with suppress(psutil.NoSuchProcess):  # it was about to go anyway, so this does not count
            if fault(leader) is not False:
                self.done[fault.__name__] += 1

    def journal_size(self):
        return path.stat().st_size if (path := Path(self.site.journal)).exists() else 0

    def leases(self, most):
        time.sleep(self.random.uniform(0, most) * LEASE)

    def kill_leader(self, leader):
        leader.kill()
        leader.wait()

    def stop_leader(self, leader):
        leader.terminate()

    def kill_worker(self, leader):
        """One that is in the middle of a job, if the journal shows one."""
        ours = {process.pid: process for process in psutil.Process(leader.pid).children(recursive=True)}
        last = {entry.pid: entry.event for entry in journal.read(self.site.journal, last=500)}
        busy_first = sorted(ours.keys() & last, key=lambda pid: last[pid] != "start")
        return ours[busy_first[0]].kill() if busy_first else False

    def kill_launcher(self, leader):
        launchers = psutil.Process(leader.pid).children()
        return launchers[0].kill() if launchers else False

    def freeze(self, leader):
        freeze(leader)
        time.sleep(LEASE)
        self.leases(4)
        thaw(leader)

    def freeze_in_transaction(self, leader):
        sprung = self.spring(leader, leader.proxy.before(CLAIM, lambda link: freeze(leader)))
        self.leases(4)
        thaw(leader)
        return sprung

    def crash_database(self, leader):
        self.site.server.crash()
        self.leases(4)
        self.site.restart_database()

    def cut(self, leader):
        leader.proxy.cut()

    def silence(self, leader):
        return self.spring(leader, leader.proxy.before(RENEWAL, lambda link: setattr(link, "silent", True)))

    def lose_commit(self, leader):
        return self.spring(leader, leader.proxy.break_commit(CLAIM, stored=False))

    def lose_answer(self, leader):
        return self.spring(leader, leader.proxy.break_commit(CLAIM, stored=True))

    def spring(self, leader, sprung):
        """The lease may have moved on, and then the trap is taken away."""
        sprung.wait(2)
        leader.proxy.trap = None
        return sprung.wait(0.1)


@everywhere
def test_random_faults_leave_no_run_doubled_unaccounted_for_or_stuck(site):
    add_load(site)
    faults, started = Faults(site), Run.objects.filter(started_at__isnull=False)

    while faults.done.total() < FAULTS or len(faults.done) < len(faults.kinds) or started.count() < RUNS:
        faults.inject()
    site.start(workers=WORKERS, LEASE=f"{LEASE}s")
    violations = site.finish(timeout=120)

    endings = Counter(reason or state for state, reason in Run.objects.values_list("state", "reason"))
    starts = sum(entry.event == "start" for entry in journal.read(site.journal))
    print(f"\n{faults.done.total()} faults: {dict(faults.done)}")
    print(f"{endings.total()} runs, of which {starts} started: {dict(endings)}")
    assert violations == {}
    assert not [process.log_path for process in site.schedulers if "met an" in process.log]
    assert {process.returncode for process in site.schedulers} <= {0, -9, -15}
