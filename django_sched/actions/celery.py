"""Runs a Celery task in this process, with its request, hooks and signals. Imported only for such a task."""

import uuid
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from celery import states
from celery.exceptions import Retry
from celery.utils.time import maybe_iso8601
from django.utils.translation import gettext as _

from django_sched.runtime.context import Snooze, current_run


class RefusedRetry(BaseException):
    """Not an `Exception`, which the task might catch, and so complete without its retry."""


@dataclass
class Request:
    """What the job has asked of Celery so far."""

    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    snooze: Snooze | None = None
    failure: str = ""


_request = ContextVar[Request | None]("django_sched.celery_request", default=None)


def apply(task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return the task's result, or raise its exception. Once it has asked for a retry, it snoozes."""
    _watch(task.app.tasks[task.name])
    run, request = current_run(), Request()
    token = _request.set(request)
    try:
        # With throw=True, Celery would skip `on_failure`.
        result = task.apply(args, kwargs, task_id=request.id, retries=run and run.snoozes, throw=False)
    except RefusedRetry as refusal:
        raise TypeError(*refusal.args) from refusal
    finally:
        _request.reset(token)
    if request.snooze:
        if result.state == states.FAILURE:
            request.snooze.message += ". " + _("Then it raised %r.") % result.result
        raise request.snooze
    if result.state == states.RETRY:
        raise Snooze(_delay(result.result.when), str(result.result))
    if result.state == states.IGNORED:
        if request.failure:
            raise RuntimeError(request.failure)
        return None
    if result.state == states.SUCCESS:
        return result.result
    raise result.result


@cache
def _watch(task: Any) -> None:
    """Wrap two methods, because no signal tells of `retry(throw=False)` or of `update_state()`.

    The wrappers change nothing outside a job, nor for other tasks that the job applies.
    """
    celery_retry, celery_update_state = task.retry, task.update_state

    def of_job() -> Request | None:
        request = _request.get()
        return request if request and request.id == task.request.id else None

    def retry(*args: Any, **kwargs: Any) -> Any:
        try:
            return _note_retry(celery_retry(*args, **kwargs), of_job(), task.request)
        except Retry as raised:
            _note_retry(raised, of_job(), task.request)
            raise

    def update_state(task_id: Any = None, state: Any = None, meta: Any = None, **kwargs: Any) -> Any:
        if (request := of_job()) and task_id in (None, request.id):
            failure = _("The task set its state to %(state)s: %(meta)r") % {"state": state, "meta": meta}
            request.failure = failure if state in states.PROPAGATE_STATES else ""
        return celery_update_state(task_id, state, meta, **kwargs)

    task.retry, task.update_state = retry, update_state


def _note_retry(retry: Any, request: Request | None, called_with: Any) -> Any:
    if request and (signature := getattr(retry, "sig", None)):
        if (list(signature.args), signature.kwargs) != (list(called_with.args), called_with.kwargs):
            raise RefusedRetry(_("A run keeps its arguments, so self.retry() cannot change them."))
        when = signature.options.get("countdown") or retry.when  # given both, Celery ignores the eta
        try:
            request.snooze = Snooze(_delay(when), str(retry))
        except (TypeError, ValueError, OverflowError) as error:
            raise RefusedRetry(_("self.retry() cannot wait for %r.") % (when,)) from error
        retry.sig = None  # or `apply` would call the task again at once, whatever the delay
    return retry


def _delay(when: datetime | str | float | None) -> timedelta:
    if isinstance(when, datetime | str):
        at: datetime = maybe_iso8601(when)
        delay = at.replace(tzinfo=at.tzinfo or UTC) - datetime.now(UTC)  # as Celery's workers take it
    else:
        delay = timedelta(seconds=when or 0)
    return max(delay, timedelta())
