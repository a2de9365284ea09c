"""`manage.py runscheduler` with default settings, logging to a file."""

import time
from datetime import timedelta

from django.db import transaction
from django.utils.module_loading import import_string

from django_sched import api
from django_sched.models import Command, Cursor, Run, Task
from tests.benchmarks.systems.base import JOB, Base, analyze, daily, names
from tests.benchmarks.trial import FOLDER, utc

HOUR = 3600


def entry(name, work="nothing", **fields):
    """For `api.add_many`. By default it is not due while the benchmark runs."""
    far = daily(time.time() + 12 * HOUR)
    return {"name": name, "schedule": far, "action": JOB, "args": [name, work], **fields}


class System(Base):
    spacing = 0.073
    samples = 100
    fields = {}
    """What every task of a burst gets."""

    def seed(self, names, at, work="nothing"):
        api.add_many(entry(name, work, schedule=daily(at)) | self.fields for name in names)

    def start_with_instants(self, trial):
        trial.start()
        return self.add_instants(trial)

    def add_instants(self, trial, samples=None):
        self.settle(trial)
        first = time.time() + 1.5
        instants = {
            f"due-{name}": first + self.spacing * n for n, name in enumerate(names(samples or self.samples))
        }
        api.add_many(entry(name, schedule="@every 1h", starts_at=utc(at)) for name, at in instants.items())
        return instants

    def add_due(self, name):
        with transaction.atomic():
            Task(
                **entry(name, schedule="@every 1h", restarted_at=utc(time.time()) - timedelta(hours=1))
            ).save()
            return time.time()

    def start(self, trial):
        trial.spawn("main", "-m", "django", "runscheduler")

    def is_ready(self):
        return " ready" in (FOLDER / "main.log").read_text()

    def settle(self, trial):
        """Wait until the running scheduler has applied every edit."""
        trial.wait(lambda: not Command.objects.exists())

    def prepare_burst(self, trial, size, work):
        return self.prepare_entries(trial, [entry(name, work) for name in names(size)])

    def prepare_entries(self, trial, entries):
        api.add_many(each | self.fields for each in entries)
        return self.start_burst(trial, len(entries))

    def start_burst(self, trial, size):
        trial.start()
        self.settle(trial)
        return self.make_due(trial, size)

    def make_due(self, trial, size):
        """Move every task's next time to an instant just ahead.

        The engine learns of it beforehand, as it does of a real cron minute, and at the instant does all the
        same work: it reads the task, makes the run, computes the next cron time and stores it.
        """
        lead = 1 + size / 10_000
        while True:
            due = time.time() + lead
            with transaction.atomic():
                Cursor.objects.update(next_at=utc(due))
                tasks = Task.objects.values_list("pk", flat=True)
                Command.objects.bulk_create((Command(task_id=pk) for pk in tasks), batch_size=5_000)
                Task.objects.first().save()  # wakes the scheduler, whichever version it is
            analyze()
            self.settle(trial)
            if time.time() < due - 0.2:
                return due
            # A slow machine. Let this occurrence pass, unmeasured, and allow longer.
            trial.wait(lambda: not Cursor.objects.filter(next_at=utc(due)).exists())  # noqa: B023
            trial.wait(lambda: not Run.objects.filter(finished_at=None).exists())
            Run.objects.filter(scheduled_for=utc(due)).delete()
            trial.forget_starts()
            lead *= 2

    def recorded(self):
        return Run.objects.filter(state="completed").count()


class Threads(System):
    fields = {"executor": "threads"}


class Async(System):
    fields = {"executor": "shared", "action": "tests.benchmarks.jobs.async_job"}


class ThroughCelery(System):
    """With the same workers as the back end has when it is measured alone."""

    fields = {"executor": "remote"}
    backend = "tests.benchmarks.systems.celery.System"
    roles = ("worker",)

    def start(self, trial):
        Base.start(self, trial)
        super().start(trial)

    def serve(self, role):
        import_string(self.backend)().serve(role)

    def is_ready(self):
        return Base.is_ready(self) and super().is_ready()


class ThroughTasks(ThroughCelery):
    backend = "tests.benchmarks.systems.django_tasks_db.System"
    roles = ("worker1", "worker2")
