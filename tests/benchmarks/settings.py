"""The settings of one measurement. Every system gets the same database options."""

import environ

from tests import settings as site
from tests.benchmarks.plan import SYSTEMS

env = environ.Env()

SECRET_KEY = "benchmarks"
ALLOWED_HOSTS = ["testserver"]
TIME_ZONE = "UTC"

DATABASES = {"default": {**env.db("DATABASE_URL"), "CONN_MAX_AGE": None}}
if "sqlite" in DATABASES["default"]["ENGINE"]:
    DATABASES["default"]["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL;",
        "transaction_mode": "IMMEDIATE",
        "timeout": 30,
    }

SYSTEM, SCENARIO = env("BENCH_SYSTEM"), env("BENCH_SCENARIO")
INSTALLED_APPS = ["django.contrib.contenttypes", *SYSTEMS[SYSTEM].apps]  # the first for jobs that query
if SCENARIO == "manage":
    INSTALLED_APPS.append("tests.benchmarks")
if SCENARIO in ("admin", "commands"):
    INSTALLED_APPS = [app for app in site.INSTALLED_APPS if app.startswith(("django.", "django_sched"))]
    MIDDLEWARE, TEMPLATES = site.MIDDLEWARE, site.TEMPLATES
    ROOT_URLCONF, STATIC_URL = site.ROOT_URLCONF, site.STATIC_URL

SCHED = {}
if SYSTEM == "ours-celery":
    SCHED = {"EXECUTORS": {"remote": {"BACKEND": "celery", "APP": "tests.benchmarks.celery"}}}
if SYSTEM == "ours-tasks":
    SCHED = {"EXECUTORS": {"remote": {"BACKEND": "django_tasks"}}}
if SYSTEM in ("ours-threads", "ours-queue-threads"):
    threads = {"THREADS": 64} if SCENARIO == "wait-threads" else {}
    SCHED = {"EXECUTORS": {"threads": {"BACKEND": "shared", **threads}}}
if SYSTEM.startswith("ours-queue"):
    TASKS = {"default": {"BACKEND": "django_sched.backend.SchedBackend"}}
    SCHED |= {"ALLOWED_ACTIONS": ["tests.benchmarks.*"], "RATE_LIMITS": {"slow": "5/s"}}
if SCENARIO == "steady":
    SCHED |= {"KEEP_RUNS": "10s"}

if "django_tasks_db" in INSTALLED_APPS:
    TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
if "django_ox" in INSTALLED_APPS:
    TASKS = {"default": {"BACKEND": "django_ox.backend.OxBackend"}}

Q_CLUSTER = {
    "orm": "default",
    "timeout": 50,
    "bulk": 100,
    "queue_limit": 500,
    "save_limit": 0,  # keep all history
    "recycle": 100_000,
    "log_level": "WARNING",
}
