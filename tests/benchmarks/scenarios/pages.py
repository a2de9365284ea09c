"""Each page of the admin, through Django's test client: the median of three requests."""

import statistics
from datetime import timedelta

from django.contrib.auth.models import User
from django.db import connection
from django.test import Client

from django_sched import api
from django_sched.admin.task_list import StatusFilter
from django_sched.models import Run, Task
from django_sched.models.database import utcnow
from tests.benchmarks.history import seed_one_offs
from tests.benchmarks.scenarios.calls import installation, timed
from tests.benchmarks.systems.base import analyze
from tests.benchmarks.systems.ours import entry

HOUR, MONTH = timedelta(hours=1), timedelta(days=30)


def admin(trial, size):
    seed(trial, size)
    client = Client()
    client.force_login(User.objects.create_superuser("benchmarks"))
    return {
        label: statistics.median(timed(fetch, client, path) for _ in range(3))
        for label, path in pages(size).items()
    }


def seed(trial, size):
    """For each task 100 past runs, and 100 waiting ones that belong to two tasks: a backlog, and reminders.

    The scheduler is stopped, so that the backlog stays.
    """
    if connection.vendor == "mysql":  # the default cache, of 128 MB, is a tenth of the table
        connection.cursor().execute(f"SET GLOBAL innodb_buffer_pool_size = {2 * 2**30}")
    mail, reminder = (
        api.add(**entry(name, schedule="@manual", tags=["customers"])) for name in ("mail", "reminder")
    )
    installation(trial, size - 2)
    trial.stop()
    now = utcnow()
    seed_one_offs(mail, 10, now - 2 * HOUR, HOUR, state="completed")
    seed_one_offs(mail, 50, now - HOUR, HOUR)
    seed_one_offs(reminder, 50, now, MONTH)
    analyze()


def fetch(client, path):
    response = client.get(path if path.startswith("/") else f"/admin/django_sched/{path}")
    assert response.status_code == 200, (path, response.status_code)


def pages(size):
    task, mail, reminder = (Task.objects.get(name=name).pk for name in ("pipelinejob25", "mail", "reminder"))
    run = Run.objects.filter(task=task, state="failed").latest("scheduled_for").pk
    waiting = Run.objects.filter(task=reminder).latest("scheduled_for").pk
    return {
        "tasks": "task/",
        "tasks, last page": f"task/?p={size // 50}",
        "tasks, by next run": "task/?o=4",
        "tasks, search": "task/?q=job12",
        "tasks with the waiting runs": "task/?tag=customers",
        **{f"tasks, {status}": f"task/?status={status}" for status in StatusFilter.CHOICES},
        "add a task": "task/add/",
        "edit a task": f"task/{task}/change/",
        "schedule preview": "task/preview/?schedule=0+2+*+*+*",
        "prerequisite suggestions": "/admin/autocomplete/?app_label=django_sched&model_name=dependency"
        "&field_name=prerequisite&term=job",
        "a task and its graph": f"task/{task}/overview/",
        "a task with a backlog": f"task/{mail}/overview/",
        "a task with reminders": f"task/{reminder}/overview/",
        "edit a task with a backlog": f"task/{mail}/change/",
        "delete a task with a backlog": f"task/{mail}/delete/",
        "backfill": f"task/{task}/backfill/",
        "delete a task": f"task/{task}/delete/",
        "timeline": "task/timeline/",
        "timeline, 24 h": "task/timeline/?hours=24",
        "runs": "run/",
        "runs, failed": "run/?state__exact=failed",
        "runs, for a reason that none has": "run/?reason=lost",
        "runs, search": "run/?q=job12",
        "runs, pending": "run/?state__exact=pending",
        "runs, cancelled": "run/?state__exact=cancelled",
        "runs, due later": "run/?show=later",
        "runs, search for a customer": "run/?q=customer:1234",
        "runs, search for every key": "run/?q=customer:",
        "runs, search for a tag": "run/?q=customers",
        "runs, search for nothing": "run/?q=order+12",
        "the queue": "run/queue/",
        "failed one-off runs": "run/failures/",
        "runs that failed in one way": f"run/?task={mail}&error=OSError",
        "runs of a task with a backlog": f"run/?task={mail}",
        "runs of a task": f"run/?task={task}",
        "a run and its graph": f"run/{run}/change/",
        "a waiting run": f"run/{waiting}/change/",
        "schedulers": "node/",
    }
