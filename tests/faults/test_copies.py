"""Real dumps, replicas and schedulers: which databases are taken for a copy, and which are not."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.conftest import ROOT, SchedulerProcess
from tests.servers import HOST, MariaDB, PostgreSQL, program
from tests.waiting import wait_for

WORK = """
from django_sched import api
from django_sched.models import Alert
task = api.add("@every 100ms", "tests.testapp.jobs.basic.nothing", name="invoices")
api.run_now(task)
Alert.objects.create(task=task, kind="failed", text="Not mailed yet.")
"""


def call(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


class SQLiteDatabase:
    def __init__(self, stack, folder):
        self.file = folder / "db.sqlite3"
        self.url = f"sqlite:///{self.file}"

    def restore(self, source):
        shutil.copyfile(source, self.file)

    def dump(self):
        return shutil.copyfile(self.file, self.file.with_suffix(".dump"))


class PostgreSQLDatabase:
    """Its owner is no superuser."""

    def __init__(self, stack, folder):
        self.server = stack.enter_context(PostgreSQL())
        call("psql", self.server.url, "-c", "CREATE USER shop", "-c", "CREATE DATABASE shop OWNER shop")

    @property
    def url(self):
        return f"postgres://shop@{HOST}:{self.server.port}/shop"

    def dump(self):
        return call("pg_dump", "--format=custom", self.url)

    def restore(self, dump):
        call("pg_restore", "--clean", "--if-exists", "--dbname", self.url, input=dump)


class MariaDBDatabase:
    def __init__(self, stack, folder):
        server = stack.enter_context(MariaDB())
        self.url = server.url
        self.options = ["--no-defaults", f"--host={HOST}", f"--port={server.port}", "--user=root", "sched"]

    def dump(self):
        return call("mariadb-dump", *self.options)

    def restore(self, dump):
        call("mariadb", *self.options, input=dump)


class Replica(PostgreSQL):
    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self, stack):
        self._run("pg_basebackup", "-d", self.primary.url, "-D", "data", "-R", "-c", "fast", "--no-sync")


class Site:
    def __init__(self, stack, folder, kind):
        self.stack, self.folder, self.schedulers = stack, folder, []
        folder.mkdir()
        (folder / "answer").touch()
        self.database = kind(stack, folder)

    def env(self, keys):
        return {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(ROOT),
            "DJANGO_SETTINGS_MODULE": "tests.faults.site_settings",
            "MONITORED_FOLDER": str(self.folder),
            "DATABASE_URL": self.database.url,
            "SECRET_KEYS": keys,
            "SCHED": '{"LEASE": "2s"}',
        }

    def manage(self, *arguments):
        command = [sys.executable, "-m", "django", *arguments]
        return subprocess.check_output(command, env=self.env("any"), text=True)

    def start(self, keys):
        log_path = self.folder / f"{len(self.schedulers)}.log"
        self.schedulers.append(process := SchedulerProcess(["--workers=1"], self.env(keys), log_path))
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        process.wait_until_ready()
        return process

    def is_held_with(self, keys):
        return "is ready: on hold" in stopped(self.start(keys)).log

    def has_mailed(self):
        return (self.folder / "mail").exists()


def stopped(scheduler):
    scheduler.terminate()
    assert scheduler.wait(30) == 0
    return scheduler


@pytest.fixture
def new_site(tmp_path):
    with ExitStack() as stack:
        yield lambda name, kind: Site(stack, tmp_path / name, kind)


@pytest.mark.parametrize("kind", [SQLiteDatabase, PostgreSQLDatabase, MariaDBDatabase])
def test_a_dump_is_held_on_staging_but_not_where_it_came_from(new_site, kind):
    production, staging = new_site("production", kind), new_site("staging", kind)
    production.manage("migrate")
    assert not production.is_held_with("old")
    production.manage("shell", "-c", WORK)
    dump = production.database.dump()

    staging.database.restore(dump)
    scheduler = staging.start("staging")
    assert "a copy of another site's database" in scheduler.log
    assert "Released" in staging.manage("sched", "release")
    wait_for(lambda: "completed" in scheduler.log and staging.has_mailed())
    stopped(scheduler)
    assert not staging.is_held_with("staging")

    (staging.folder / "mail").unlink()
    staging.database.restore(dump)
    scheduler = staging.start("staging")
    assert "completed" not in staging.manage("sched", "runs")
    assert "started" not in stopped(scheduler).log
    assert not staging.has_mailed()

    production.database.restore(dump)
    assert not production.is_held_with("new")


def test_a_dump_that_is_restored_under_a_running_scheduler_is_held(new_site):
    production, staging = new_site("production", PostgreSQLDatabase), new_site("staging", PostgreSQLDatabase)
    production.manage("migrate")
    staging.database.restore(production.database.dump())
    scheduler = staging.start("staging")
    assert not production.is_held_with("old")
    production.manage("shell", "-c", WORK)

    staging.database.restore(production.database.dump())

    wait_for(lambda: "ready: on hold" in scheduler.log)
    assert "invoices" not in stopped(scheduler).log
    assert not staging.has_mailed()


def test_a_rotation_and_a_later_fail_over_hold_nothing(new_site):
    site = new_site("production", PostgreSQLDatabase)
    site.manage("migrate")
    for scheduler in [site.start("old"), site.start("new")]:
        assert "on hold" not in stopped(scheduler).log
    primary = site.database.server
    with Replica(primary) as replica, Replica(primary) as clone:
        primary.crash()
        for server in (replica, clone):
            call("psql", server.url, "-c", "SELECT pg_promote()")

        site.database.server = replica
        assert not site.is_held_with("new")
        site.database.server = clone
        assert site.is_held_with("staging")


def test_a_move_and_a_rotation_at_once_hold_nothing_if_the_old_key_is_a_fallback(new_site):
    before, after = new_site("before", SQLiteDatabase), new_site("after", SQLiteDatabase)
    before.manage("migrate")
    assert not before.is_held_with("old")
    after.database.restore(before.database.dump())

    assert not after.is_held_with("new old")
