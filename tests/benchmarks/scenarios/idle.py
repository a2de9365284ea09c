import time

from tests.benchmarks.scenarios.latencies import FAR
from tests.benchmarks.systems.base import analyze, names

SETTLING = 4
WINDOW = 30  # the longest polling period of any of the systems


def idle(trial, size):
    """All of a system's processes together, but not its database or broker."""

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:4]) for process in trial.tree())

    trial.system.seed(names(size), time.time() + FAR)
    analyze()
    ready = trial.start()
    time.sleep(SETTLING)
    before = cpu_seconds()
    time.sleep(WINDOW)
    return {
        "PSS, MB": trial.megabytes(),
        "CPU, s a minute": (cpu_seconds() - before) * 60 / WINDOW,
        "processes": len(trial.tree()),
        "ready, s": ready,
    }


def with_deadlines(trial, size):
    trial.system.fields = {"deadline": "1h"}
    return idle(trial, size)
