"""Beat, waking at least every second; Redis; a worker with a child for each core; django-db results."""

import time
from datetime import timedelta

from django_celery_beat.models import ClockedSchedule, CrontabSchedule, PeriodicTask
from django_celery_beat.schedulers import DatabaseScheduler
from django_celery_results.models import TaskResult

from tests.benchmarks import jobs
from tests.benchmarks.celery import app
from tests.benchmarks.systems.base import Base
from tests.benchmarks.trial import FOLDER, at_first_call, hold, utc


class System(Base):
    roles = ("worker", "main")

    def seed(self, names, at, work="nothing"):
        crontab = CrontabSchedule.objects.create(minute=utc(at).minute, hour=utc(at).hour)
        fields = {"task": "job", "crontab": crontab, "last_run_at": utc(at) - timedelta(days=1)}
        PeriodicTask.objects.bulk_create(
            PeriodicTask(name=name, args=f'["{name}", "{work}"]', **fields) for name in names
        )

    def seed_instants(self, instants):
        """Its cron has no seconds."""
        for name, at in instants.items():
            clocked = ClockedSchedule.objects.create(clocked_time=utc(at))
            PeriodicTask.objects.create(
                name=name, task="job", args=f'["{name}"]', clocked=clocked, one_off=True
            )

    def add_due(self, name):
        self.seed_instants({name: (began := time.time())})
        return began

    def serve(self, role):
        app.conf.update(result_backend="django-db", result_expires=None, beat_max_loop_interval=1)
        app.task(name="job")(jobs.job)
        if role == "worker":
            app.start(["worker"])
        else:
            at_first_call(DatabaseScheduler, "apply_entry" if (FOLDER / "held").exists() else "tick", hold)
            app.start(["beat", "--scheduler", "django_celery_beat.schedulers:DatabaseScheduler"])

    def recorded(self):
        return TaskResult.objects.filter(status="SUCCESS").count()
