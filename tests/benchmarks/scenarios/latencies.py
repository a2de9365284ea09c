"""How soon one job starts on an otherwise idle system, measured at the job's first line."""

import math
import statistics
import time

from tests.benchmarks.profiling import profiled
from tests.benchmarks.systems.base import names
from tests.benchmarks.trial import sleep_until

FAR = 12 * 3600


def summary(seconds):
    ordered = sorted(seconds)
    return {
        "median, ms": 1000 * statistics.median(ordered),
        "p99, ms": 1000 * ordered[math.ceil(0.99 * len(ordered)) - 1],
        "samples": len(ordered),
    }


def lateness(trial, expected):
    """`expected` has the time from which each name's start is counted."""
    trial.wait(lambda: expected.keys() <= trial.starts().keys(), timeout=90)
    starts = trial.starts()
    return summary(starts[name] - at for name, at in expected.items())


def sample(trial, prefix, cause):
    """Time the starts that `cause(name)` brings about; it returns the time to count from."""
    expected = {}
    with profiled(trial):
        for name in names(trial.system.samples):
            expected[prefix + name] = cause(prefix + name)
            time.sleep(trial.system.spacing)
        return lateness(trial, expected)


def start_idle(trial, size):
    trial.system.seed(names(size), time.time() + FAR)
    return trial.start()


def on_time(trial, size):
    trial.system.seed(names(size), time.time() + FAR)
    return time_instants(trial, trial.system.start_with_instants(trial))


def time_instants(trial, instants):
    if time.time() > min(instants.values()):
        raise RuntimeError("The system was not ready by the first instant. Is the machine busy?")
    with profiled(trial):
        sleep_until(max(instants.values()) + 0.1)
        return lateness(trial, instants)


def edit(trial, size):
    start_idle(trial, size)
    time.sleep(1)
    return sample(trial, "edit-", trial.system.add_due)
