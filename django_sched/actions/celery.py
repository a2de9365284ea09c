"""Runs a Celery task in this process, with its request, hooks and signals. Imported only for such a task."""

import uuid
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any

from celery import signals, states
from django.utils.translation import gettext as _

from django_sched.runtime.context import current_run
from django_sched.runtime.exceptions import Snooze

# The id of the request that is the job. Other tasks that the job applies are left alone.
_request_id = ContextVar("django_sched.celery_request", default="")


class RetryWithOtherArguments(BaseException):
    """Not an `Exception`, which Celery would catch and log on its way out of a signal."""


def apply(task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the task's result, or raise its exception."""
    run = current_run()
    token = _request_id.set(str(uuid.uuid4()))
    try:
        # With throw=True, Celery would skip `on_failure`.
        result = task.apply(args, kwargs, task_id=_request_id.get(), retries=run and run.snoozes, throw=False)
    except RetryWithOtherArguments as error:
        raise TypeError(_("A run keeps its arguments, so self.retry() cannot change them.")) from error
    finally:
        _request_id.reset(token)
    if result.state == states.IGNORED:
        return None
    if result.state == states.SUCCESS:
        return result.result
    raise result.result


@signals.task_retry.connect  # type: ignore[untyped-decorator]
def _snooze(request: Any, reason: Any, **kwargs: Any) -> None:
    """Turn `self.retry()` into a snooze. `apply` would call the task again at once, whatever the delay."""
    if request.id != _request_id.get():
        return
    if reason.sig and (list(reason.sig.args), reason.sig.kwargs) != (list(request.args), request.kwargs):
        raise RetryWithOtherArguments
    if isinstance(reason.when, datetime):  # Celery takes a time without a zone for UTC
        delay = reason.when.replace(tzinfo=reason.when.tzinfo or UTC) - datetime.now(UTC)
    else:
        delay = timedelta(seconds=reason.when or 0)
    raise Snooze(max(delay, timedelta()), str(reason))
