"""What is measured: the systems, the scenarios, and the cases that a full run covers."""

from typing import NamedTuple


class System(NamedTuple):
    implementation: str
    """A class in `systems/`."""
    title: str
    package: str = ""
    """A peer's name on PyPI."""
    apps: tuple[str, ...] = ()
    does_less: str = ""
    """The part of our work that a peer does not do."""


APP = ("django_sched",)
QUEUE = (*APP, "django_tasks")
TASKS_DB = ("django_tasks", "django_tasks_db")
NO_SCHEDULES = "Its jobs are stored before the clock starts, so it evaluates no schedule and inserts no job."
SYSTEMS = {
    "ours": System("ours.System", "django_sched", apps=APP),
    "ours-threads": System("ours.Threads", "django_sched, shared", apps=APP),
    "ours-async": System("ours.Async", "django_sched, shared async", apps=APP),
    "ours-celery": System("ours.ThroughCelery", "django_sched on Celery", apps=APP),
    "ours-tasks": System("ours.ThroughTasks", "django_sched on django.tasks", apps=APP + TASKS_DB),
    "ours-queue": System("ours_queue.System", "django_sched, enqueued", apps=QUEUE),
    "ours-queue-threads": System("ours_queue.Threads", "django_sched, enqueued, shared", apps=QUEUE),
    "ours-queue-async": System("ours_queue.Async", "django_sched, enqueued, shared async", apps=QUEUE),
    "oban-queue": System("oban.Queue", "Oban, enqueued", "oban", does_less=NO_SCHEDULES),
    "oban": System(
        "oban.System",
        "Oban",
        "oban",
        does_less="Its schedules live in code, so it stores no next time and makes up for no missed one.",
    ),
    "dbos": System("dbos.System", "DBOS", "dbos"),
    "django-q2": System("django_q2.System", "django-q2", "django-q2", ("django_q",)),
    "django-apscheduler": System(
        "django_apscheduler.System", "django-apscheduler", "django-apscheduler", ("django_apscheduler",)
    ),
    "procrastinate": System(
        "procrastinate.System", "Procrastinate", "procrastinate", ("procrastinate.contrib.django",)
    ),
    "django-celery-beat": System(
        "django_celery_beat.System",
        "django-celery-beat",
        "django-celery-beat",
        ("django_celery_beat", "django_celery_results"),
    ),
    "pgqueuer": System("pgqueuer.System", "PgQueuer", "pgqueuer", does_less=NO_SCHEDULES),
    "django-ox": System(
        "django_ox.System", "django-ox", "django-ox", ("django_tasks", "django_ox"), NO_SCHEDULES
    ),
    "celery": System(
        "celery.System", "Celery", "celery", does_less="It evaluates no schedule and keeps no history."
    ),
    "django-tasks-db": System(
        "django_tasks_db.System", "django-tasks-db", "django-tasks-db", TASKS_DB, NO_SCHEDULES
    ),
}
OURS = ("ours",)
EDITABLE = ("ours", "dbos", "django-q2", "django-apscheduler", "django-celery-beat")
SCHEDULERS = (*EDITABLE, "procrastinate")
CONCURRENT = ("ours-threads", "ours-async", "oban")
ENQUEUED = ("ours-queue", "ours-queue-threads", "ours-queue-async")
DATABASES = ("postgresql", "sqlite", "mariadb", "mysql", "postgresql-2ms")


class Scenario(NamedTuple):
    function: str
    title: str
    sizes: tuple[int, ...]
    systems: tuple[str, ...] = OURS
    databases: tuple[str, ...] = ("postgresql",)
    optional: bool = False


MILLION = (1_000_000,)
BURSTS = (1_000, 10_000)
SCENARIOS = {
    "burst": Scenario(
        "bursts.plain",
        "Tasks due at one instant",
        BURSTS,
        ("ours", *CONCURRENT, *SCHEDULERS[1:]),
        DATABASES[:2],
    ),
    "queue": Scenario(
        "bursts.plain",
        "Jobs stored beforehand",
        (10_000,),
        (*ENQUEUED, "oban-queue", "pgqueuer", "django-ox"),
    ),
    "enqueue": Scenario(
        "queues.enqueue", "`enqueue()`, one at a time", (10_000,), ("ours-queue", "django-ox")
    ),
    "enqueue-many": Scenario(
        "queues.enqueue_many", "`enqueue_many`", (100_000,), ("ours-queue", "django-ox")
    ),
    "enqueue-delay": Scenario("queues.delay", "`enqueue()`: commit to first line", (1,), ENQUEUED[:1]),
    "site": Scenario("queues.site", "Site processes that enqueue in their transactions", (16,), ENQUEUED[:1]),
    "backlog": Scenario("queues.backlog", "An enqueued job, beside runs that are due", MILLION, ENQUEUED[:1]),
    "backlog-lock": Scenario("queues.backlog_on_lock", "The same, on one lock", MILLION, ENQUEUED[:1]),
    "backlog-rate": Scenario("queues.backlog_on_rate", "The same, under a rate", MILLION, ENQUEUED[:1]),
    "steady": Scenario("queues.steady", "Steady load with pruning", (600,), ENQUEUED[:1], optional=True),
    "varied": Scenario("shapes.varied", "The same, with 1,000 schedules in 50 zones", BURSTS),
    "timeouts": Scenario("shapes.timeouts", "The same, with a timeout on each", BURSTS),
    "deadlines": Scenario("shapes.deadlines", "The same, with a deadline on each", BURSTS),
    "prerequisites": Scenario("shapes.prerequisites", "The same, with a prerequisite for each", BURSTS),
    "actions": Scenario("shapes.actions", "The same, spread over 50 actions", BURSTS),
    "calendars": Scenario("shapes.calendars", "The same, with a calendar on each", BURSTS),
    "rules": Scenario("shapes.rules", "The same, with 1,000 recurrence rules", BURSTS),
    "manage": Scenario("shapes.manage", "A burst of `manage:` commands", (500,)),
    "query": Scenario("bursts.query", "Jobs that each make an ORM query", (1_000,), SCHEDULERS),
    "cpu": Scenario("bursts.cpu", "Jobs that each use 100 ms of CPU", (100,), SCHEDULERS),
    "wait-async": Scenario(
        "bursts.waiting",
        "Async jobs that wait 1 s, 1,000 at once",
        (5_000,),
        ("ours-async", "oban", "pgqueuer"),
    ),
    "wait-threads": Scenario(
        "bursts.waiting", "Plain jobs that wait 1 s, on 64 threads", (1_000,), ("ours-threads", "django-ox")
    ),
    "celery": Scenario("bursts.plain", "A burst through Celery", BURSTS, ("ours-celery", "celery")),
    "django-tasks": Scenario(
        "bursts.plain", "A burst through django.tasks", (1_000,), ("ours-tasks", "django-tasks-db")
    ),
    "pile": Scenario("fairness.pile", "A job of another action, behind jobs that wait 100 ms", (500,)),
    "long-job": Scenario(
        "fairness.long_job", "Quick jobs behind a long one, through Celery", (100,), ("ours-celery",)
    ),
    "fan-out": Scenario("shapes.fan_out", "A fan-out and its join", BURSTS, ("ours", "ours-threads")),
    "on-time": Scenario(
        "latencies.on_time", "One job on an idle scheduler: due to first line", (10,), SCHEDULERS
    ),
    "edit": Scenario("latencies.edit", "A new task: commit to first line", (10,), EDITABLE, DATABASES[:3]),
    "run-now": Scenario("reactions.run_now", "`run_now`: commit to first line", (10,), OURS, DATABASES[:3]),
    "chain": Scenario("reactions.chain", "A chain: one job's end to the next one's first line", (100,)),
    "chain-2": Scenario("reactions.chain_of_two", "The same, alternating between two actions", (100,)),
    "chain-50": Scenario("reactions.chain_of_fifty", "The same, through 50 actions in turn", (100,)),
    "idle": Scenario("idle.idle", "Idle", (10_000,), (*SCHEDULERS, "oban")),
    "idle-deadlines": Scenario("idle.with_deadlines", "Idle, with a deadline on each task", (10_000,)),
    "large": Scenario("reactions.large", "A large installation, with ten stored runs a task", (100_000,)),
    "api": Scenario("calls.library", "The API, in ms", BURSTS),
    "run-at": Scenario("calls.run_at", "`run_at` beside a plain insert, in ms each", (500,)),
    "commands": Scenario("calls.commands", "`manage.py sched` with 100 stored runs a task, in ms", BURSTS),
    "admin": Scenario("pages.admin", "The admin with 100 stored runs a task, in ms", BURSTS),
    "pruning": Scenario("pruning.pruning", "Pruning old runs", (30_000, 300_000)),
    "catch-up": Scenario("upkeep.catch_up", "Catch-up after a week down", BURSTS),
    "memory": Scenario("upkeep.memory", "Memory over many runs", (1_000_000,), optional=True),
}


def runs_on(system, scenario, database):
    """Of the peers, only django-apscheduler is meant for SQLite, and it is compared there in a burst."""
    on_sqlite = (system, scenario, database) == ("django-apscheduler", "burst", "sqlite")
    return is_ours(system) or database.startswith("postgresql") or on_sqlite


def is_ours(system):
    return not SYSTEMS[system].package
