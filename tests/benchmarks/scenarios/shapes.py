"""Bursts of ours whose tasks ask for more than the plain burst's."""

import time
from datetime import timedelta
from itertools import cycle
from zoneinfo import available_timezones

from django_sched import api
from tests.benchmarks import jobs
from tests.benchmarks.profiling import profiled
from tests.benchmarks.scenarios.bursts import count
from tests.benchmarks.scenarios.calls import timed
from tests.benchmarks.systems.base import names
from tests.benchmarks.systems.ours import entry
from tests.benchmarks.trial import utc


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


def deadlines(trial, size):
    return burst_of(trial, [entry(name, deadline="1h") for name in names(size)])


def prerequisites(trial, size):
    """Each task has a prerequisite of its own, so there are twice as many runs."""
    first = [entry(f"before-{name}") for name in names(size)]
    return burst_of(
        trial, first + [entry(name, after=api.Wait(f"before-{name}", "10m")) for name in names(size)]
    )


def actions(trial, size):
    """Neighbours in the queue never have the same action."""
    return burst_of(
        trial, [entry(name, action=action) for name, action in zip(names(size), cycle(jobs.ACTIONS))]
    )


def manage(trial, size):
    return burst_of(trial, [entry(name, action="manage:job") for name in names(size)])


def burst_and_calls(trial, entries):
    calls = {"add_many, ms": timed(api.add_many, entries), "list_tasks, ms": timed(api.list_tasks)}
    return count(trial, len(entries), trial.system.start_burst(trial, len(entries))) | calls


def calendars(trial, size):
    """Only public holidays are closed, and today is open, whichever day it is."""
    api.add_calendar("office", country="US", weekdays="mon-sun", open=[utc(time.time()).date()])
    return burst_and_calls(
        trial, [entry(name, calendar="office", on_closed_day="next") for name in names(size)]
    )


def rules(trial, size):
    """Every other week, since 1,000 different days up to three years ago."""
    starts = [utc(time.time()) - timedelta(days=days, hours=12) for days in range(1_000)]
    schedules = cycle(f"DTSTART:{start:%Y%m%dT%H%M00} RRULE:FREQ=WEEKLY;INTERVAL=2" for start in starts)
    return burst_and_calls(trial, [entry(name, schedule=next(schedules)) for name in names(size)])


def fan_out(trial, size):
    """From asking for the source until the join starts."""
    source = api.add("@manual", jobs.split, args=[size])
    parts = api.add("@after", jobs.job, after=[source], for_each=source, **trial.system.fields)
    api.add(**entry("join", schedule="@after", after=[parts]))
    trial.start()
    trial.system.settle(trial)
    with profiled(trial):
        began = time.time()
        api.run_now(source)
        trial.wait(lambda: trial.started() > size)
    starts = trial.starts()
    return {
        "parts/s": size / (starts["join"] - began),
        "first start, s": min(starts.values()) - began,
        "last part to join, s": starts.pop("join") - max(starts.values()),
        "doubled": trial.doubled(),
    }
