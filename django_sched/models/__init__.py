"""People write tasks and dependencies. The engine writes cursors, runs and nodes. Commands join the two."""

from django_sched.models.alert import Alert, AlertCandidate, DeadlineState, SetAside
from django_sched.models.calendar import Calendar
from django_sched.models.command import Command, Submission
from django_sched.models.cursor import Cursor
from django_sched.models.declaration import Declaration
from django_sched.models.dependency import Dependency
from django_sched.models.locks import Lease
from django_sched.models.node import CodeVersion, Fingerprint, Hold, Node, Start
from django_sched.models.run import PrunedPeriod, Run, RunKey
from django_sched.models.tags import Tag
from django_sched.models.task import Task

__all__ = [
    "Alert",
    "AlertCandidate",
    "Calendar",
    "CodeVersion",
    "Command",
    "Cursor",
    "DeadlineState",
    "Declaration",
    "Dependency",
    "Fingerprint",
    "Hold",
    "Lease",
    "Node",
    "PrunedPeriod",
    "Run",
    "RunKey",
    "SetAside",
    "Start",
    "Submission",
    "Tag",
    "Task",
]
