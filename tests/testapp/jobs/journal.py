"""Jobs that keep their own record in a file, to compare with what the scheduler says happened."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from django_sched import api
from django_sched.models.database import writing


class Entry(NamedTuple):
    event: str
    run_id: int
    attempt: str
    """Names the task, the occurrence and the attempt, whichever row stands for them."""
    pid: int


def read(journal, last=0):
    lines = Path(journal).read_text().split("\n")[:-1][-last:] if Path(journal).exists() else []
    return [Entry(event, int(run), key, int(pid)) for event, run, key, pid in map(str.split, lines)]


def _note(journal, event):
    run = api.current_run()
    key = f"{run.task_id}/{run.scheduled_for.isoformat()}/{run.attempt}"
    with open(journal, "a") as file:  # one short append, which is atomic
        file.write(f"{event} {run.id} {key} {os.getpid()}\n")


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


def hold_write_lock(journal):
    with writing():
        work(journal, seconds=600)
