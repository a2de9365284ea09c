"""Jobs that keep their own record in a file, to compare with what the scheduler says happened."""

import os
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from django_sched import api
from django_sched.models.database import writing


class Entry(NamedTuple):
    event: str
    run_id: int
    attempt: str
    """Names the task, the occurrence, its key and the attempt, whichever row stands for them."""
    pid: int
    at: float = 0
    """By `time.monotonic`, which no test steps."""

    @property
    def task_id(self):
        return int(self.attempt.partition("/")[0])


def read(journal, last_bytes=None):
    if not Path(journal).exists():
        return []
    with open(journal, "rb") as file:
        if last_bytes and os.path.getsize(journal) > last_bytes:
            file.seek(-last_bytes, os.SEEK_END)
            file.readline()
        lines = file.read().decode().split("\n")[:-1]
    return [
        Entry(event, int(run), key, int(pid), float(at)) for event, run, key, pid, at in map(str.split, lines)
    ]


def _note(journal, event):
    run = api.current_run()
    own_key = quote(getattr(run, "key", ""))  # the release that tests/upgrade runs has none
    key = f"{run.task_id}/{run.scheduled_for.isoformat()}/{own_key}/{run.attempt}"
    with open(journal, "a") as file:  # one short append, which is atomic
        file.write(f"{event} {run.id} {key} {os.getpid()} {time.monotonic()}\n")


def work(journal, seconds=0, until=None, failures=0, child=False):
    """Takes `seconds`, then lasts until the file `until` exists. The first `failures` attempts fail."""
    _note(journal, "start")
    if child and not os.fork():
        time.sleep(600)
        os._exit(0)
    time.sleep(seconds)
    while until and not Path(until).exists():
        time.sleep(0.02)
    _note(journal, "end")
    if api.current_run().attempt <= failures:
        raise ValueError("not this time")
    return "done"


def snooze_once(journal, duration="100ms"):
    marker = Path(f"{journal}-snoozed-{api.current_run().id}")
    if marker.exists():
        return work(journal)
    _note(journal, "start")
    marker.touch()
    _note(journal, "snooze")
    raise api.Snooze(duration)


def charge(journal, customer, trouble):
    if trouble == "snooze" and not api.current_run().snoozes:
        _note(journal, "start")
        time.sleep(0.1)
        _note(journal, "snooze")
        raise api.Snooze("100ms")
    return work(journal, seconds=0.1, failures=int(trouble == "fail"))


def split(journal):
    work(journal)
    return [0, 1, 0]


def part(failures, journal):
    return work(journal, failures=failures)


def hold_write_lock(journal):
    with writing():
        work(journal, seconds=600)


def answer(journal, until, value):
    print(value)
    work(journal, until=until)
    return value


def input_from(name):
    return api.current_run().results[name]
