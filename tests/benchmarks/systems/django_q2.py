"""Cron schedules, the ORM broker and a worker for each core. `Q_CLUSTER` in the settings has the rest."""

import threading

from django.core.management import call_command
from django_q.cluster import Sentinel
from django_q.models import Schedule, Success
from django_q.scheduler import scheduler

from tests.benchmarks.systems.base import JOB, Base, daily
from tests.benchmarks.trial import FOLDER, at_first_call, hold, mark_ready, utc


class System(Base):
    # It looks for due schedules every 30 s.
    spacing = 1.4
    instants = 22

    def seed(self, names, at, work="nothing"):
        timing = {"schedule_type": Schedule.CRON, "cron": daily(at), "next_run": utc(at)}
        Schedule.objects.bulk_create(
            Schedule(name=name, func=JOB, args=repr((name, work)), **timing) for name in names
        )

    def serve(self, role):
        def begin_guarding():
            if (FOLDER / "held").exists():  # its best case: the look falls on the very instant
                threading.Thread(target=lambda: (hold(), scheduler()), daemon=True).start()
            else:
                mark_ready(role)

        at_first_call(Sentinel, "guard", begin_guarding)
        call_command("qcluster")

    def recorded(self):
        return Success.objects.count()
