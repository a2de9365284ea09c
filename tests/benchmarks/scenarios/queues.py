"""Jobs that a site enqueues: the cost to the site, and how the scheduler copes with very many."""

import multiprocessing
import time
from datetime import timedelta
from itertools import count

from django.contrib.contenttypes.models import ContentType
from django.db import connection, connections, transaction

from django_sched import api
from tests.benchmarks.scenarios.latencies import sample
from tests.benchmarks.systems.base import analyze, flush_to_disk, names, select_one
from tests.benchmarks.trial import sleep_until

SITE_SECONDS = 5
STEADY_RATE = 500
"""Jobs a second."""


def enqueue(trial, size):
    """Each call commits by itself. No worker is running, so the site has the machine to itself."""
    trial.system.enqueue("first")
    began = time.perf_counter()
    for name in names(size):
        trial.system.enqueue(name)
    return {"calls/s": size / (time.perf_counter() - began)}


def enqueue_many(trial, size):
    began = time.perf_counter()
    trial.system.seed(names(size), time.time())
    return {"jobs/s": size / (time.perf_counter() - began)}


def delay(trial, size):
    trial.start()
    return time_enqueue(trial)


def time_enqueue(trial):
    def cause(name):
        with transaction.atomic():
            trial.system.enqueue(name)
            return time.time()

    return sample(trial, "enqueued-", cause)


def site(trial, size):
    """`size` processes each insert a row in a transaction. With it go nothing, a second row, or a job."""
    api.hold()  # or the jobs would take the site's two cores
    trial.start()
    extras = {
        "alone": lambda name: None,
        "with a second insert": lambda name: ContentType.objects.create(app_label="second", model=name),
        "with a job": trial.system.enqueue,
    }
    return {f"commits/s {label}": commit_rate(size, extra) for label, extra in extras.items()}


def commit_rate(size, extra):
    def serve(number):
        for each in count():
            if time.time() > end:
                return
            with transaction.atomic():
                ContentType.objects.create(app_label="site", model=(name := f"{number}-{each}"))
                extra(name)

    connection.cursor().execute(f"TRUNCATE {ContentType._meta.db_table}")
    connections.close_all()
    end = time.time() + SITE_SECONDS
    processes = [multiprocessing.get_context("fork").Process(target=serve, args=[n]) for n in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return ContentType.objects.filter(app_label="site").count() / SITE_SECONDS


def backlog(trial, size, **options):
    """The delay of enqueued jobs, beside `size` runs of another action that are due."""
    trial.system.pile_up(size, **options)
    analyze()
    flush_to_disk()
    trial.start()
    figures = time_enqueue(trial)
    return figures | {"scheduler, MB": trial.tree()[0].memory_info().rss / 2**20}


def backlog_on_lock(trial, size):
    return backlog(trial, size, lock="one")


def backlog_on_rate(trial, size):
    return backlog(trial, size, group="slow")


def steady(trial, size):
    """Jobs arrive for `size` seconds. For the second half, an old transaction holds back vacuum."""
    trial.start()
    began, old, figures = time.time(), connections.create_connection("default"), {}
    for tenth in range(10):
        if tenth == 5:
            old.cursor().execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
        sent = {}
        for step in range(size):  # ten steps to a second
            sleep_until(began + (tenth * size + step) / 10)
            batch = [f"{tenth}-{step}-{name}" for name in names(STEADY_RATE // 10)]
            trial.system.seed(batch, time.time())
            sent[batch[-1]] = time.time()
        trial.wait(lambda: batch[-1] in trial.starts())  # noqa: B023
        starts = trial.starts()
        delays = sorted(starts[name] - at for name, at in sent.items() if name in starts)
        trial.forget_starts()
        until = timedelta(seconds=(tenth + 1) * size // 10)
        figures[f"by {until}: median, ms"] = 1000 * delays[len(delays) // 2]
    old.close()
    return figures | {"rows left": select_one("SELECT count(*) FROM django_sched_run")}
