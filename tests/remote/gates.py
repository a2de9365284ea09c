from pathlib import Path

from django_sched import api
from tests.testapp.jobs import remote
from tests.waiting import wait_for


class Gate:
    """A run that counts its starts, and goes on until the gate is opened."""

    def __init__(self, path, executor, **fields):
        self.path = path
        self.task = api.add("@manual", remote.count, args=[str(path)], executor=executor, **fields)
        self.run = api.run_now(self.task)

    @property
    def starts(self):
        """The pid of each."""
        path = Path(f"{self.path}.starts")
        return list(map(int, path.read_text().split())) if path.exists() else []

    def wait_until_started(self):
        return wait_for(lambda: self.starts, timeout=60)[0]

    def open(self):
        self.path.touch()
        return self
