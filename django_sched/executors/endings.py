"""How the pool explains a job that did not end by itself."""

import signal
from datetime import timedelta

from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.executors.messages import Job
from django_sched.rules.states import Reason
from django_sched.text.durations import format_duration


def time_limit(job: Job) -> timedelta | None:
    return limits.CALLBACK_TIME if job.is_callback else job.timeout


def stop_sentence(job: Job, reason: str) -> str:
    if reason == Reason.TIMEOUT:
        limit = format_duration(time_limit(job) or timedelta())
        return _("The job was stopped at its time limit of %(limit)s.") % {"limit": limit}
    if reason == Reason.CANCELLED:
        return _("The run was cancelled.")
    if reason == Reason.LOST:
        return _("The job was stopped, because its scheduler had been given up for lost.")
    return _("The job was stopped, because its scheduler was shutting down.")


def crash_sentence(exit_code: int | None) -> str:
    if exit_code is None:
        return _("The worker process died.")
    if exit_code >= 0:
        return _("The worker process exited with code %(code)d.") % {"code": exit_code}
    if -exit_code == signal.SIGKILL:
        return _("The worker process was killed by SIGKILL, perhaps for lack of memory.")
    name = next((known.name for known in signal.Signals if known == -exit_code), -exit_code)
    return _("The worker process was killed by signal %(name)s.") % {"name": name}
