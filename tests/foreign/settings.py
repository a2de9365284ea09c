"""pytest tests/foreign --ds tests.foreign.settings"""

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "django_celery_beat", "django_q"]
TIME_ZONE = "Europe/Paris"
Q_CLUSTER = {"orm": "default", "timeout": 90, "retry": 120}
SCHED = {"ALLOWED_ACTIONS": ["tests.foreign.tasks.*"]}
