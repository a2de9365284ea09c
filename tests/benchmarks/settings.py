"""The settings of one measurement. Every system gets the same database options; `SCHED` stays unset."""

import environ

from tests import settings as site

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

INSTALLED_APPS = [
    "django.contrib.contenttypes",  # for the job that makes a query
    *{
        "ours": ["django_sched"],
        "dbos": [],
        "django-q2": ["django_q"],
        "django-apscheduler": ["django_apscheduler"],
        "procrastinate": ["procrastinate.contrib.django"],
        "django-celery-beat": ["django_celery_beat", "django_celery_results"],
    }[env("BENCH_SYSTEM")],
]
if env("BENCH_SCENARIO") in ("admin", "commands"):
    INSTALLED_APPS = [app for app in site.INSTALLED_APPS if app.startswith(("django.", "django_sched"))]
    MIDDLEWARE, TEMPLATES = site.MIDDLEWARE, site.TEMPLATES
    ROOT_URLCONF, STATIC_URL = site.ROOT_URLCONF, site.STATIC_URL
if env("BENCH_SCENARIO") == "celery-executor":
    SCHED = {"EXECUTORS": {"celery": {"BACKEND": "celery", "APP": "tests.benchmarks.celery"}}}

Q_CLUSTER = {
    "orm": "default",
    "timeout": 50,
    "bulk": 100,
    "queue_limit": 500,
    "save_limit": 0,  # keep all history
    "recycle": 100_000,
    "log_level": "WARNING",
}
