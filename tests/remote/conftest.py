"""A private Redis, two Celery workers and a django-tasks-db worker, shared by all tests."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from django.db import connections
from redis import Redis as Client

from tests.conftest import ROOT
from tests.servers import Redis
from tests.waiting import wait_for

APP = "tests.remote.celery"
EXECUTORS = {
    "celery": {"BACKEND": "celery", "APP": APP},
    "tasks": {"BACKEND": "django_tasks", "ALIAS": "db", "QUEUE": "jobs"},
    # Queues of their own: for each shared worker, for a worker that a test starts, and for none.
    **{name: {"BACKEND": "celery", "APP": APP, "QUEUE": name} for name in ("prefork", "threads", "private")},
    "private tasks": {"BACKEND": "django_tasks", "ALIAS": "db", "QUEUE": "other"},
}
SCHED = {
    "LEASE": "1s",
    "ALLOWED_ACTIONS": ["tests.remote.actions.*"],
    "MIDDLEWARE": ["tests.testapp.jobs.remote.middleware"],
}
MANAGE = str(ROOT / "tests" / "manage.py")


@pytest.fixture(scope="session")
def broker():
    with Redis() as server:
        yield server


@pytest.fixture
def redis(broker):
    with Client.from_url(broker.url) as client:
        yield client
        client.delete("private")


@pytest.fixture(scope="session")
def worker_env(django_db_setup, broker):
    names = {alias: connections[alias].settings_dict["NAME"] for alias in connections}
    env = {name: value for name, value in os.environ.items() if not name.startswith("CELERY_")} | {
        "DJANGO_SETTINGS_MODULE": "tests.remote.settings",
        "DATABASE_NAMES": json.dumps(names),
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
        "REDIS_URL": broker.url,
        "SCHED": json.dumps(SCHED),
    }
    if connections["default"].vendor == "sqlite":  # as the system check advises
        options = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL"}
        env["DATABASE_OPTIONS"] = json.dumps(options)
    subprocess.run([sys.executable, MANAGE, "migrate", "django_tasks_database", "-v0"], env=env, check=True)
    return env


@pytest.fixture
def process_env(worker_env, transactional_db, settings):
    """Only schedulers are told of the executors."""
    settings.SCHED = {**settings.SCHED, **SCHED, "EXECUTORS": EXECUTORS}
    return {**worker_env, "SCHED": json.dumps({**SCHED, "EXECUTORS": EXECUTORS})}


class Workers:
    def __init__(self, env, folder, stack):
        self.env, self.folder, self.stack = env, folder, stack
        self.started = []

    def celery(self, name, queues, *options):
        quick = ("--without-mingle", "--without-gossip", "--without-heartbeat", "--loglevel=INFO")
        command = ("-m", "celery", "-A", APP, "worker", "-n", name, "-Q", queues, *quick, *options)
        return self.stack.enter_context(self._process(name, command, " ready."))

    def tasks(self, name, queue):
        options = ("--interval=0.1", "--no-startup-delay", "--no-reload")
        command = (MANAGE, "db_worker", "--backend=db", f"--queue-name={queue}", *options)
        return self.stack.enter_context(self._process(name, command, "Starting worker"))

    def wait_until_ready(self):
        for process in self.started:
            wait_for(lambda p=process: p.ready in p.log() or p.poll() is not None, timeout=90)
            assert process.poll() is None, process.log()

    @contextmanager
    def _process(self, name, command, ready):
        path = Path(self.folder, f"{name}.log")
        with path.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *command],
                env={**self.env, "WORKER_NAME": name},
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        process.log, process.ready = path.read_text, ready
        self.started.append(process)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(process.log()[-10_000:])


@pytest.fixture(scope="package")  # the fault tests would take them for orphans
def workers(worker_env, tmp_path_factory):
    with ExitStack() as stack:
        shared = Workers(worker_env, tmp_path_factory.mktemp("workers"), stack)
        shared.celery("prefork", "celery,prefork", "--pool=prefork", "--concurrency=1")
        shared.celery("threads", "celery,threads", "--pool=threads", "--concurrency=2")
        shared.tasks("tasks", "jobs")
        shared.wait_until_ready()
        yield shared


@pytest.fixture
def private(worker_env, transactional_db, redis, tmp_path):
    """Starts workers for one test."""
    with ExitStack() as stack:
        yield Workers(worker_env, tmp_path, stack)
