from datetime import datetime
from typing import NamedTuple

from django_sched import api


class Call(NamedTuple):
    """What a job saw of its run."""

    start: datetime
    end: datetime
    last_success: datetime
    results: dict
    customer: int


calls = {}
"""By the id of the run."""


def note(customer=None):
    run = api.current_run()
    calls[run.id] = Call(*run.interval, run.last_success, run.results, customer)
