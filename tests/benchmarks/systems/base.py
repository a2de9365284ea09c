import os
import time

import psutil
from django.core.management import call_command
from django.db import connection

from tests.benchmarks.trial import FOLDER, release, utc

JOB = "tests.benchmarks.jobs.job"


def daily(timestamp):
    return f"{utc(timestamp).minute} {utc(timestamp).hour} * * *"


def names(size):
    return [f"job{number}" for number in range(size)]


def postgresql_url():
    return os.environ["DATABASE_URL"].replace("postgres://", "postgresql://")


def select_one(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def analyze():
    """Give the query planner the statistics that a database in use would have.

    Not of empty tables: told that its queue is empty, it makes plans that slow a peer down several times.
    """
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT relid::regclass::text FROM pg_stat_user_tables WHERE pg_relation_size(relid) > 0"
            )
            for (table,) in cursor.fetchall():
                cursor.execute(f"VACUUM ANALYZE {table}")
    elif connection.vendor == "mysql":
        connection.cursor().execute(f"ANALYZE TABLE {', '.join(connection.introspection.table_names())}")


def flush_to_disk():
    """Write out what was just seeded, which would otherwise hold up the commits that are being timed."""
    if connection.vendor == "postgresql":
        connection.cursor().execute("CHECKPOINT")
    os.sync()


class Base:
    """A scheduler under test. Times are timestamps."""

    roles = ("main",)
    spacing = 0.37
    """Seconds between samples of a latency. Together they must cover the system's polling period."""
    samples = 20
    instants = 10

    def migrate(self):
        call_command("migrate", verbosity=0)

    def seed(self, names, at, work="nothing"):
        """Before the start: a daily cron schedule for each name, next due at `at`, which may have passed."""
        raise NotImplementedError

    def seed_instants(self, instants):
        """Before the start: a schedule for each name, due at its whole second."""
        for name, at in instants.items():
            self.seed([name], at)

    def add_due(self, name):
        """While it runs: add a schedule that is due already. Returns the time just before the commit."""
        began = time.time()
        self.seed([name], began - 1)
        return began

    def start(self, trial):
        for role in self.roles:
            trial.spawn(role, "-m", "tests.benchmarks.process", "serve", role)

    def serve(self, role):
        raise NotImplementedError

    def is_ready(self):
        return all((FOLDER / f"{role}.ready").exists() for role in self.roles)

    def prepare_burst(self, trial, size, work):
        """Start with `size` tasks that all come due at the instant returned.

        Waiting for a real cron minute would take most of the benchmark's time. So a peer is given schedules
        that have just passed, loads them, and is held in front of its firing step until the instant. That
        spares it the time that it would take to notice.
        """
        (FOLDER / "held").touch()
        self.seed(names(size), (time.time() // 60 - 1) * 60, work)
        analyze()
        trial.start()
        release(due := time.time() + 1)
        return due

    def start_with_instants(self, trial):
        """Start with schedules that come due one at a time. Returns when each name is due."""
        own_start = time.time() - psutil.Process().create_time()  # about what the system's start will take
        first = int(time.time() + 2 * own_start + 3)
        instants = {f"due-{name}": first + n for n, name in enumerate(names(self.instants))}
        self.seed_instants(instants)
        trial.start()
        return instants

    def recorded(self):
        """How many runs the history shows as successful."""
        raise NotImplementedError
