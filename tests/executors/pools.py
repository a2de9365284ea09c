"""Drives a real pool as the engine does."""

import itertools
import json
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import psutil
from django.db import OperationalError, connection

from django_sched.executors.messages import Job, SharedLimits
from django_sched.executors.pool import ProcessPool
from django_sched.executors.shared_pool import SharedPool
from tests.waiting import wait_for

_ids = itertools.count(1)


def job(name, *args, timeout=None, **fields):
    return Job(
        run_id=next(_ids),
        task_id=1,
        task_name=name,
        scheduled_for=datetime(2027, 3, 10, tzinfo=UTC),
        attempt=1,
        action=f"tests.testapp.jobs.pool.{name}",
        args=json.dumps(args),
        kwargs="{}",
        timeout=timeout and timedelta(seconds=timeout),
        on_timeout="",
    )._replace(**fields)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Driven:
    def submit(self, job):
        self.submit_many([job])

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.close()

    def outcomes(self, count):
        outcomes = []
        while len(outcomes) < count:
            assert self.notified.wait(60)
            self.notified.clear()
            outcomes += self.collect()
        assert len(outcomes) == count
        return outcomes

    def outcome(self):
        return self.outcomes(1)[0]

    def run(self, name, *args, **fields):
        self.submit(job(name, *args, **fields))
        return self.outcome()

    def result(self, name, *args, **fields):
        outcome = self.run(name, *args, **fields)
        assert (outcome.reason, outcome.error) == ("", "")
        return outcome.result and json.loads(outcome.result)

    def begin(self, name, *args, lines=1, **fields):
        """Start a job that prints process ids, and return it with them."""
        self.submit(begun := job(name, *args, **fields))

        def printed():
            assert begun not in [outcome.job for outcome in self._outcomes], self._outcomes
            shots = [shot for shot in self.snapshots() if shot.run_id == begun.run_id]
            return [shot for shot in shots if shot.output.count("\n") >= lines]

        [shot] = wait_for(printed)
        return begun, [int(line) for line in shot.output.split()]


class DrivenPool(Driven, ProcessPool):
    def __init__(self, size=2, **options):
        self.notified = threading.Event()
        super().__init__(size, self.notified.set, **options)


class DrivenSharedPool(Driven, SharedPool):
    def __init__(self, concurrency=1000, threads=4):
        self.notified = threading.Event()
        super().__init__(SharedLimits(concurrency, threads), self.notified.set)


def end_session(session):
    """Have the server close a connection. SQLite has no server."""
    ending = {"postgresql": "SELECT pg_terminate_backend(%s, 30000)", "mysql": "KILL %s"}
    if connection.vendor in ending:
        with suppress(OperationalError):  # MySQL refuses if it has ended already
            connection.cursor().execute(ending[connection.vendor], [session])
