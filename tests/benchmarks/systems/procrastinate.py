"""Periodic tasks in one worker with a concurrency of 10. They live in code, so they cannot be edited."""

import asyncio
import json

from django.core.management import execute_from_command_line
from procrastinate.contrib.django import app
from procrastinate.contrib.django.models import ProcrastinateJob
from procrastinate.periodic import PeriodicDeferrer

from tests.benchmarks import jobs
from tests.benchmarks.systems.base import Base, daily
from tests.benchmarks.trial import FOLDER, hold, utc


def job(name, work, timestamp):
    jobs.job(name, work)


class System(Base):
    def seed(self, names, at, work="nothing"):
        with (FOLDER / "schedules").open("a") as file:
            for name in names:
                print(json.dumps([name, work, f"{daily(at)} {utc(at).second}"]), file=file)

    def serve(self, role):
        task = app.task(name="job")(job)
        for name, work, cron in map(json.loads, (FOLDER / "schedules").read_text().splitlines()):
            app.periodic(cron=cron, periodic_id=name, task_kwargs={"name": name, "work": work})(task)
        defer_periodically = PeriodicDeferrer.worker

        async def hold_first(deferrer):
            await asyncio.to_thread(hold)
            await defer_periodically(deferrer)

        PeriodicDeferrer.worker = hold_first
        options = ["--concurrency", "10", "--fetch-job-polling-interval", "1"]
        execute_from_command_line(["manage.py", "procrastinate", "worker", *options])

    def recorded(self):
        return ProcrastinateJob.objects.filter(status="succeeded").count()
