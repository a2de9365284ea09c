"""For the schedulers and workers that these tests start."""

from tests.settings import *  # noqa: F403
from tests.settings import DATABASES, INSTALLED_APPS, env

INSTALLED_APPS = [*INSTALLED_APPS, "django_tasks_db"]
# Neither the back end nor the queue is called "default", which our task must not rely on.
TASKS = {"db": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": ["other", "jobs"]}}
TASKS["ours"] = {"BACKEND": "django_sched.backend.SchedBackend"}
CELERY_BROKER_URL = env.str("REDIS_URL")
DATABASES["default"]["CONN_MAX_AGE"] = env.int("CONN_MAX_AGE", 0)
