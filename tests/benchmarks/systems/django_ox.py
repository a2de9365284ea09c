"""Jobs stored beforehand, and one worker with 8 threads, or 64 for jobs that wait."""

import os

from django.core.management import call_command
from django_ox.bulk import enqueue_many
from django_ox.models import OxTask
from django_ox.worker import Worker

from tests.benchmarks import queued
from tests.benchmarks.systems.base import Base
from tests.benchmarks.trial import at_first_call, hold


class System(Base):
    def seed(self, names, at, work="nothing"):
        enqueue_many(queued.job, [((name, work), {}) for name in names])

    def enqueue(self, name):
        queued.job.enqueue(name, "nothing")

    def serve(self, role):
        at_first_call(Worker, "run", hold)
        threads = 64 if os.environ["BENCH_SCENARIO"] == "wait-threads" else 8
        call_command("ox_worker", concurrency=threads, verbosity=0)

    def recorded(self):
        return OxTask.objects.filter(status="SUCCESSFUL").count()
