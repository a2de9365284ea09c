"""Dotted path -> allowed callable."""

from django_sched.actions.allowlist import trust
from django_sched.actions.kinds import COMMAND_PREFIX, Action
from django_sched.actions.loading import discover, job_modules, path_of, resolve

__all__ = ["COMMAND_PREFIX", "Action", "discover", "job_modules", "path_of", "resolve", "trust"]
