"""Bursts of ours whose tasks ask for more than the plain burst's."""

import time
from itertools import cycle
from zoneinfo import available_timezones

from django_sched import api
from tests.benchmarks.scenarios.bursts import count
from tests.benchmarks.systems.base import names
from tests.benchmarks.systems.ours import entry
from tests.benchmarks.trial import FOLDER, utc


def burst_of(trial, entries):
    return count(trial, len(entries), trial.system.prepare_entries(trial, entries))


def varied(trial, size):
    """1,000 different schedules in 50 zones, none of which fires by itself meanwhile."""
    zones = cycle(sorted(zone for zone in available_timezones() if "/" in zone)[::10][:50])
    later, timings = utc(time.time() + 900), []
    for number in range(1_000):
        schedule = f"{number % 60} {number // 60} * * *"
        zone = next(zone for zone in zones if api.upcoming(schedule, zone, count=1)[0] > later)
        timings.append({"schedule": schedule, "timezone": zone})
    return burst_of(trial, [entry(name, **timing) for name, timing in zip(names(size), cycle(timings))])


def timeouts(trial, size):
    return burst_of(trial, [entry(name, timeout="10m") for name in names(size)])


def prerequisites(trial, size):
    """Each task has a prerequisite of its own, so there are twice as many runs."""
    first = [entry(f"before-{name}") for name in names(size)]
    return burst_of(
        trial, first + [entry(name, after=api.Wait(f"before-{name}", "10m")) for name in names(size)]
    )


def celery_executor(trial, size):
    trial.spawn("worker", "-m", "celery", "--app=tests.benchmarks.celery", "worker")
    trial.wait((FOLDER / "worker.ready").exists)
    return burst_of(trial, [entry(name, executor="celery") for name in names(size)])
