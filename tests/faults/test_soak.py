"""Seeded random faults under load, then the audit. The environment makes it long:

SOAK_FAULTS=200 SOAK_RUNS=420000 SOAK_SEED=1 pytest tests/faults/test_soak.py -k postgresql -rP

Run it on an otherwise idle machine, because it checks a delay. The counts are for each database.
SOAK_KINDS="lock_run bad_value" causes only those kinds. SOAK_SECONDS ends it sooner.
"""

import os
import random
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from pprint import pformat

import psutil
import pytest
from django.db.models import Count

from django_sched.models import Run, SetAside
from django_sched.models.database import utcnow
from tests.faults.clock import SteppedClock
from tests.faults.conftest import everywhere
from tests.faults.soak.callers import LOCKED, RATE_LIMITS, Callers
from tests.faults.soak.celery_worker import EXECUTORS, celery_worker
from tests.faults.soak.load import ALLOWED_DELAY, LONGEST_DELAY, add_load, set_reminders
from tests.faults.soak.process_faults import LEASE, ProcessFaults
from tests.faults.soak.task_faults import TaskFaults
from tests.faults.sql import execute
from tests.waiting import wait_for

FAULTS = int(os.environ.get("SOAK_FAULTS", 0))
"""At least this many. Each kind happens once in any case."""
RUNS = int(os.environ.get("SOAK_RUNS", 0))
SECONDS = float(os.environ.get("SOAK_SECONDS", "inf"))
SEED = int(os.environ.get("SOAK_SEED", 1))
KINDS = os.environ.get("SOAK_KINDS", "").split()
SECONDS_A_FAULT = 3.5
RUNS_A_SECOND = int(RUNS / FAULTS / SECONDS_A_FAULT) if FAULTS else 10
SCHEDULERS = 3
WORKERS = 8
TRIES = 5
SCHED = {"LEASE": f"{LEASE}s", "EXECUTORS": EXECUTORS, "RATE_LIMITS": RATE_LIMITS}


class Soak:
    def __init__(self, site, celery):
        self.site, self.random, self.clock = site, random.Random(SEED), SteppedClock(site.folder)
        self.env = self.clock.env | celery.broker
        if not site.server:  # as the system check advises; test_sqlite.py covers the defaults
            execute("PRAGMA journal_mode=WAL")
        self.probe = add_load(site, RUNS_A_SECOND)
        self.callers = Callers(site, SEED)
        self.processes = ProcessFaults(site, self.random, self.clock, self.probe, celery)
        self.tasks = TaskFaults(site, self.random)
        kinds = [*self.processes.outages, *self.processes.others, *self.tasks.kinds]
        self.kinds = [kind for kind in kinds if not KINDS or kind.__name__ in KINDS]
        self.done, self.history = Counter(), []
        self.outages = []

    def run(self):
        began = utcnow()
        self.recover()
        self.outages.append((began - LONGEST_DELAY, utcnow()))
        started = Run.objects.filter(started_at__isnull=False)
        while not self.done or self.done.total() < FAULTS or started.count() < RUNS:
            for fault in self.random.sample(self.kinds, len(self.kinds)):
                if (utcnow() - began).total_seconds() > SECONDS:
                    return
                assert any(self.inject(fault) for _ in range(TRIES)), f"{fault.__name__} keeps missing"

    def inject(self, fault):
        """Returns whether the fault happened."""
        set_reminders(self.random)
        time.sleep(self.random.uniform(0, 0.5))
        leader, began = wait_for(self.site.leader), utcnow()
        self.history.append((began, fault.__name__))
        print(f"{began:%H:%M:%S.%f} {fault.__name__}, while {leader.log_path.stem} leads")
        happened = False
        with suppress(psutil.NoSuchProcess):  # it was about to go anyway, so this does not count
            happened = fault(leader) is not False
        self.done[fault.__name__] += happened
        self.recover()
        if fault in self.processes.outages:
            self.outages.append((began, utcnow()))
        return happened

    def recover(self):
        """Replace the schedulers that have gone, and wait until jobs run again."""
        now = utcnow()
        for _ in range(SCHEDULERS - len(self.site.alive())):
            self.site.start(workers=WORKERS, wait=False, env=self.env, **SCHED)
        wait_for(lambda: self.probe.has_run_since(now), timeout=120)

    def longest_delays(self):
        """The probe's longest delay in seconds, by the kind of fault in the middle of that delay."""
        longest = {}
        for due, delay in self.probe.delays(self.outages + self.tasks.table_locks).items():
            kind = next((kind for at, kind in reversed(self.history) if at <= due + delay / 2), "none")
            longest[kind] = max(longest.get(kind, 0), round(delay.total_seconds(), 2))
        return longest


@pytest.fixture
def celery(site, settings):
    settings.SCHED = {**settings.SCHED, **SCHED}
    settings.TASKS = {"default": {"BACKEND": "django_sched.backend.SchedBackend"}}
    with celery_worker(site, LEASE=f"{LEASE}s") as worker:
        yield worker


@everywhere
@pytest.mark.timeout(0 if FAULTS else 600)
def test_random_faults_double_or_lose_no_run_and_delay_no_unrelated_task(site, celery):
    soak = Soak(site, celery)

    with soak.callers.calling():
        soak.run()
    violations = site.finish(timeout=60, deleted=soak.tasks.deleted, clock_steps=soak.processes.clock_steps)

    endings = Run.objects.values_list("state", "reason").annotate(Count("pk")).order_by()
    delays = soak.longest_delays()
    print(f"\n{soak.done.total()} faults: {dict(soak.done)}")
    print(f"{Run.objects.count()} runs, of which {Run.objects.exclude(started_at=None).count()} started")
    print({reason or state: count for state, reason, count in endings})
    print(f"The probe's longest delays: {delays}")
    ddl_wait = max((end - began for began, end in soak.tasks.table_locks), default=timedelta(0))
    print(f"The longest wait for a table lock: {ddl_wait.total_seconds():.2f} s")
    print(f"Calls to the queue: {dict(soak.callers.done)}; {len(soak.callers.errors)} met an error")
    assert not violations, pformat(violations)
    assert soak.callers.doubly_waiting == []
    assert soak.callers.unexplained_errors(soak.outages + soak.tasks.table_locks) == []
    completed = Run.objects.filter(state="completed")
    assert {*LOCKED, "limited"} <= {*completed.values_list("task__name", flat=True)}
    assert completed.exclude(enqueued=None).exists()
    assert ddl_wait <= 5 * ALLOWED_DELAY, "a slow query or a long transaction would hold up a migration"
    assert max(delays.values()) <= ALLOWED_DELAY.total_seconds()
    assert not SetAside.objects.exists()
    assert not [process.log_path for process in site.schedulers if "met an" in process.log]
    assert {process.returncode for process in site.schedulers} <= {0, -9, -15}
