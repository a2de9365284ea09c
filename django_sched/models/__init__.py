"""People write tasks and dependencies. The engine writes cursors, runs and nodes. Commands join the two."""

from django_sched.models.command import Command
from django_sched.models.cursor import Cursor
from django_sched.models.dependency import Dependency
from django_sched.models.node import Lease, Node
from django_sched.models.run import Run
from django_sched.models.task import Task

__all__ = ["Command", "Cursor", "Dependency", "Lease", "Node", "Run", "Task"]
