"""Runs that are executed by Celery or by a `django.tasks` back end."""
