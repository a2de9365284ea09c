"""People write tasks and dependencies. The engine writes cursors, runs and nodes. Commands join the two."""

from django_sched.models.alert import Alert, AlertCandidate
from django_sched.models.calendar import Calendar
from django_sched.models.command import Command
from django_sched.models.cursor import Cursor
from django_sched.models.declaration import Declaration
from django_sched.models.dependency import Dependency
from django_sched.models.fingerprint import Fingerprint
from django_sched.models.hold import Hold
from django_sched.models.node import Lease, Node
from django_sched.models.pruned import PrunedPeriod
from django_sched.models.release import Release
from django_sched.models.run import Run
from django_sched.models.run_key import RunKey
from django_sched.models.set_aside import SetAside
from django_sched.models.submission import Submission
from django_sched.models.tags import Tag
from django_sched.models.task import Task

__all__ = [
    "Alert",
    "AlertCandidate",
    "Calendar",
    "Command",
    "Cursor",
    "Declaration",
    "Dependency",
    "Fingerprint",
    "Hold",
    "Lease",
    "Node",
    "PrunedPeriod",
    "Release",
    "Run",
    "RunKey",
    "SetAside",
    "Submission",
    "Tag",
    "Task",
]
