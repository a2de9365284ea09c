"""Small jobs for any test. Those that take a path use files to talk to the test."""

import time
from pathlib import Path

from django_sched import api


def nothing(*args, **kwargs):
    pass


def echo(value="hello"):
    print(value)
    return value


def fail(message="boom"):
    raise ValueError(message)


def fail_unless(path):
    return Path(path).read_text()


def hang():
    print("hanging")
    time.sleep(600)


def wait_for_file(path):
    """Creates `path.started`, then runs until `path` exists."""
    Path(f"{path}.started").touch()
    while not Path(path).exists():
        time.sleep(0.01)


def prerequisite_results():
    return api.current_run().results


def complain(run):
    print(f"run {run.pk} is {run.state}: {run.reason}")
    raise ConnectionError("the pager is down")


def addresses():
    return [f"customer{number}@example.com" for number in range(12_000)]


def count_addresses():
    return len(api.current_run().results["addresses"])


def skip():
    raise api.Skip("Nothing to do.")


def snooze():
    raise api.Snooze("1h")


def for_customer(customer):
    return customer
