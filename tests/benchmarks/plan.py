"""What is measured: each scenario, and the cases of it that a full run covers."""

from typing import NamedTuple

OURS = ("ours",)
SYSTEMS = ("ours", "dbos", "django-q2", "django-apscheduler", "procrastinate", "django-celery-beat")
EDITABLE = tuple(system for system in SYSTEMS if system != "procrastinate")
DATABASES = ("postgresql", "sqlite", "mariadb")


class Scenario(NamedTuple):
    function: str
    title: str
    sizes: tuple[int, ...]
    systems: tuple[str, ...] = OURS
    databases: tuple[str, ...] = ("postgresql",)
    optional: bool = False


BURSTS = (1_000, 10_000)
SCENARIOS = {
    "burst": Scenario("bursts.plain", "Tasks due at one instant", BURSTS, SYSTEMS, DATABASES[:2]),
    "varied": Scenario("shapes.varied", "The same, with 1,000 schedules in 50 zones", BURSTS),
    "timeouts": Scenario("shapes.timeouts", "The same, with a timeout on each", BURSTS),
    "prerequisites": Scenario("shapes.prerequisites", "The same, with a prerequisite for each", BURSTS),
    "query": Scenario("bursts.query", "Jobs that each make an ORM query", (1_000,), SYSTEMS),
    "cpu": Scenario("bursts.cpu", "Jobs that each use 100 ms of CPU", (100,), SYSTEMS),
    "on-time": Scenario(
        "latencies.on_time", "One job on an idle scheduler: due to first line", (10,), SYSTEMS
    ),
    "edit": Scenario("latencies.edit", "A new task: commit to first line", (10,), EDITABLE, DATABASES),
    "run-now": Scenario("reactions.run_now", "`run_now`: commit to first line", (10,), OURS, DATABASES),
    "chain": Scenario("reactions.chain", "A chain: one job's end to the next one's first line", (100,)),
    "idle": Scenario("idle.idle", "Idle", (10_000,), SYSTEMS),
    "large": Scenario("reactions.large", "A large installation, with ten stored runs a task", (100_000,)),
    "celery-executor": Scenario(
        "shapes.celery_executor", "A burst through the Celery executor", (100, 1_000)
    ),
    "api": Scenario("calls.library", "The API, in ms", BURSTS),
    "commands": Scenario("calls.commands", "`manage.py sched` with 100 stored runs a task, in ms", BURSTS),
    "admin": Scenario("pages.admin", "The admin with 100 stored runs a task, in ms", BURSTS),
    "pruning": Scenario("upkeep.pruning", "Pruning old runs", (30_000, 300_000)),
    "catch-up": Scenario("upkeep.catch_up", "Catch-up after a week down", BURSTS),
    "memory": Scenario("upkeep.memory", "Memory over many runs", (1_000_000,), optional=True),
}


def runs_on(system, scenario, database):
    """Of the peers, only django-apscheduler is meant for SQLite, and it is compared there in a burst."""
    on_sqlite = (system, scenario, database) == ("django-apscheduler", "burst", "sqlite")
    return system == "ours" or database == "postgresql" or on_sqlite
