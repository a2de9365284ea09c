"""Deleting old runs, and what that costs the jobs that come due meanwhile."""

import time
from datetime import timedelta

from django_sched import api
from django_sched.models import Run
from django_sched.models.database import utcnow
from django_sched.services.pruning import prune
from tests.benchmarks.history import seed_history
from tests.benchmarks.scenarios.latencies import time_instants
from tests.benchmarks.systems.base import analyze, names
from tests.benchmarks.systems.ours import entry


def pruning(trial, size):
    """First the scheduler prunes at its own pace while jobs come due; then `prune` runs alone."""

    def add_old_runs():
        seed_history(100, age=timedelta(days=40))
        analyze()

    api.add_many(map(entry, names(size // 100)))
    add_old_runs()
    for hours in (1, 3, 5):  # a scheduler that has just started trusts its clock only as far as the history
        seed_history(1, age=timedelta(hours=hours))
    oldest = Run.objects.order_by("scheduled_for", "pk").values_list("pk", flat=True)[0]
    trial.start()
    trial.wait(lambda: not Run.objects.filter(pk=oldest).exists())
    late = time_instants(trial, trial.system.add_instants(trial, samples=40))
    trial.stop()
    old = Run.objects.filter(finished_at__lt=utcnow() - timedelta(days=30))
    figures = {f"jobs meanwhile: {label}": late[label] for label in ("median, ms", "p99, ms")}
    figures["left to prune after them"] = old.count()

    prune(utcnow())
    add_old_runs()
    began = time.time()
    deleted = prune(utcnow())
    return figures | {"prune, s": time.time() - began, "deleted": deleted}
