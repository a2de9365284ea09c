"""Each page of the admin, through Django's test client: the median of three requests."""

import statistics

from django.contrib.auth.models import User
from django.test import Client

from django_sched.admin.task_list import StatusFilter
from django_sched.models import Run, Task
from tests.benchmarks.scenarios.calls import installation, timed


def admin(trial, size):
    def fetch(path):
        response = client.get(path if path.startswith("/") else f"/admin/django_sched/{path}")
        assert response.status_code == 200, (path, response.status_code)

    installation(trial, size)
    client = Client()
    client.force_login(User.objects.create_superuser("benchmarks"))
    task = Task.objects.get(name="pipelinejob25").pk
    run = Run.objects.filter(task=task, state="failed").latest("scheduled_for").pk
    pages = {
        "tasks": "task/",
        "tasks, last page": f"task/?p={size // 50}",
        "tasks, by next run": "task/?o=4",
        "tasks, search": "task/?q=job12",
        **{f"tasks, {status}": f"task/?status={status}" for status in StatusFilter.CHOICES},
        "add a task": "task/add/",
        "edit a task": f"task/{task}/change/",
        "schedule preview": "task/preview/?schedule=0+2+*+*+*",
        "prerequisite suggestions": "/admin/autocomplete/?app_label=django_sched&model_name=dependency"
        "&field_name=prerequisite&term=job",
        "a task and its graph": f"task/{task}/overview/",
        "backfill": f"task/{task}/backfill/",
        "delete a task": f"task/{task}/delete/",
        "timeline": "task/timeline/",
        "timeline, 24 h": "task/timeline/?hours=24",
        "runs": "run/",
        "runs, failed": "run/?state__exact=failed",
        "runs, for a reason that none has": "run/?reason=lost",
        "runs, search": "run/?q=job12",
        "runs, search for a key": "run/?q=order+12",
        "the queue": "run/queue/",
        "failed one-off runs": "run/failures/",
        "runs of a task": f"run/?task={task}",
        "a run and its graph": f"run/{run}/change/",
        "schedulers": "node/",
    }
    return {label: statistics.median(timed(fetch, path) for _ in range(3)) for label, path in pages.items()}
