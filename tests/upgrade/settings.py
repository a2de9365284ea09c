"""A site that both the old release and today's code can run."""

import os

from tests.settings import DATABASES, SCHED, SECRET_KEY  # noqa: F401

INSTALLED_APPS = ["django_sched", "tests.upgrade"]
TIME_ZONE = "UTC"
SCHED = {**SCHED, "ALLOWED_ACTIONS": ["tests.testapp.jobs.journal.*"]}

EMAIL_BACKEND = "django.core.mail.backends.filebased.EmailBackend"
EMAIL_FILE_PATH = os.environ["MAIL_FOLDER"]
