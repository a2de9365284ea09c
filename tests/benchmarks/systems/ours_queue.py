"""`manage.py runscheduler` as the back end of django.tasks, with jobs stored beforehand."""

import time

from django_sched import api
from tests.benchmarks import queued
from tests.benchmarks.jobs import ACTIONS
from tests.benchmarks.systems import ours
from tests.benchmarks.systems.base import analyze, names
from tests.benchmarks.trial import sleep_until


class System(ours.System):
    action = "tests.benchmarks.queued.job"

    def migrate(self):
        super().migrate()
        self.task = api.add("@manual", self.action, name=self.action, **self.fields)

    def seed(self, names, at, work="nothing"):
        api.enqueue_many(self.task, [{"name": name, "work": work} for name in names])

    def enqueue(self, name):
        queued.job.enqueue(name, "nothing")

    def pile_up(self, size, **options):
        task = api.add("@manual", ACTIONS[0], **options)
        for done in range(0, size, 100_000):
            api.enqueue_many(task, [{"name": "pile", "work": "short-wait"}] * min(100_000, size - done))

    def prepare_burst(self, trial, size, work):
        """The hold keeps it from reading any run before the instant, as the peers are kept."""
        api.hold()
        self.seed(names(size), time.time(), work)
        analyze()
        trial.start()
        sleep_until(due := time.time() + 1)
        api.release()
        return due


class Threads(System):
    fields = {"executor": "threads"}


class Async(System):
    action = "tests.benchmarks.queued.async_job"
    fields = {"executor": "shared"}
