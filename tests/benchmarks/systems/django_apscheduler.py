"""`DjangoJobStore` and 10 threads, with no misfire limit, or it would drop most of a burst."""

import os
import pickle

from apscheduler.job import Job
from apscheduler.schedulers.blocking import BlockingScheduler
from apscheduler.triggers.cron import CronTrigger
from django_apscheduler.jobstores import DjangoJobStore
from django_apscheduler.models import DjangoJob, DjangoJobExecution

from tests.benchmarks import jobs
from tests.benchmarks.systems.base import Base
from tests.benchmarks.trial import at_first_call, hold, utc


class System(Base):
    def __init__(self):
        self.scheduler = BlockingScheduler(timezone="UTC", job_defaults={"misfire_grace_time": None})

    def seed(self, names, at, work="nothing"):
        at = utc(int(at))
        fields = {
            "func": jobs.job,
            "kwargs": {},
            "trigger": CronTrigger(hour=at.hour, minute=at.minute, second=at.second, timezone="UTC"),
            "executor": "default",
            "next_run_time": at,
            **self.scheduler._job_defaults,
        }
        states = {
            name: Job(self.scheduler, name, args=[name, work], **fields).__getstate__() for name in names
        }
        DjangoJob.objects.bulk_create(
            DjangoJob(id=name, next_run_time=at, job_state=pickle.dumps(state))
            for name, state in states.items()
        )

    def serve(self, role):
        self.scheduler.add_jobstore(DjangoJobStore(), "default")
        if os.environ["BENCH_SCENARIO"] == "edit":  # it looks at the table only when a job is due
            self.scheduler.add_job(jobs.heartbeat, "interval", seconds=1)
        at_first_call(BlockingScheduler, "_process_jobs", hold)
        self.scheduler.start()

    def recorded(self):
        return DjangoJobExecution.objects.filter(status=DjangoJobExecution.SUCCESS).count()
