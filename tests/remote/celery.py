"""A project's usual Celery app. It says nothing of django_sched."""

from celery import Celery

app = Celery("project")
app.config_from_object("django.conf:settings", namespace="CELERY")
