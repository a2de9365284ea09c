"""Runs of `django.tasks` tasks: their `TaskResult`, their context and their signals.

A site may use Django's package and its backport at once, so each task gets the classes of its own.
"""

import json
import logging
import re
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property, partial
from importlib import import_module
from socket import gethostname
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error as DatabaseError
from django.utils import timezone

from django_sched.rules.states import Reason, State
from django_sched.runtime.context import CurrentRun, Skip, exception_of
from django_sched.text.results import ResultNotStored

if TYPE_CHECKING:
    from django_sched.models import Run

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
RESULT_ID = re.compile(r"([0-9]{1,18})-([0-9]{1,17})-([0-9a-f]{1,64})")


class RunFailed(Exception):
    """Stands in a `TaskError` for a failure that raised nothing, such as a crash."""


_STAND_INS: dict[str, type[BaseException]] = {Reason.TIMEOUT: TimeoutError, Reason.CANCELLED: CancelledError}


@cache
def library(package: str) -> Any:
    """What we use of `django.tasks` or `django_tasks`."""
    parts = {name: import_module(f"{package}.{name}") for name in ("base", "exceptions", "signals")}
    utilities = import_module("django.utils.json" if package == "django.tasks" else f"{package}.utils")
    return SimpleNamespace(
        **parts,
        BaseTaskBackend=import_module(f"{package}.backends.base").BaseTaskBackend,
        task_backends=import_module(package).task_backends,
        normalize_json=utilities.normalize_json,
    )


def library_of(task: Any) -> Any:
    backport = sys.modules.get("django_tasks.base")
    return library("django_tasks" if backport and isinstance(task, backport.Task) else "django.tasks")


def result_id(task_id: int, scheduled_for: datetime, key: str) -> str:
    """What all the attempts of a run share. Unlike a run's id, no other run can get it after a fail-over."""
    return f"{task_id}-{(scheduled_for - EPOCH) // MICROSECOND}-{key}"


def result_lookup(result: object) -> dict[str, Any] | None:
    """For a `TaskResult` or its id, the filter that finds its run's attempts."""
    if not (found := RESULT_ID.fullmatch(str(getattr(result, "id", result)))):
        return None
    at = EPOCH + int(found[2]) * MICROSECOND
    return {"task": int(found[1]), "scheduled_for": at, "key": found[3], "enqueued__isnull": False}


def options_of(task: Any, now: datetime) -> dict[str, Any]:
    """What `Run.enqueued` keeps of one call."""
    return {
        "path": task.module_path,
        "at": now.isoformat(),
        "backend": task.backend,
        "queue_name": task.queue_name,
        "priority": task.priority,
        "run_after": task.run_after and task.run_after.isoformat(),
    }


def as_enqueued(task: Any, enqueued: Mapping[str, Any]) -> Any:
    """The task with the options that it had in that call."""
    options = {name: enqueued[name] for name in ("backend", "queue_name", "priority") if name in enqueued}
    if run_after := enqueued.get("run_after"):
        options["run_after"] = datetime.fromisoformat(run_after)
    if any(getattr(task, name) != value for name, value in options.items()):
        # The queue or the back end may have gone from the settings since. The run is still owed.
        with suppress(library_of(task).exceptions.TaskException, ImproperlyConfigured):
            return task.using(**options)
    return task


def task_result(
    task: Any, id: str, enqueued_at: datetime, args: Any, kwargs: Any, attempts: Sequence["Run"] = ()
) -> Any:
    """The result after these attempts, oldest first. With none, it is ready."""
    base = library_of(task).base
    started = [run for run in attempts if run.started_at]
    errors = [base.TaskError(**_error_of(run)) for run in attempts if _has_failed(run)]
    status, value, last = "READY", None, attempts[-1] if attempts else None
    if last and last.has_ended:
        status = "FAILED" if _has_failed(last) else "SUCCESSFUL"
        try:
            value = last.result
        except ResultNotStored as error:
            status = "FAILED"
            errors.append(base.TaskError(exception_class_path=class_path(type(error)), traceback=str(error)))
    elif last and last.state == State.RUNNING:
        status = "RUNNING"
    result = base.TaskResult(
        task=task,
        id=id,
        status=base.TaskResultStatus(status),
        enqueued_at=_as_django_has(enqueued_at),
        started_at=_as_django_has(started[0].started_at) if started else None,
        last_attempted_at=_as_django_has(started[-1].started_at) if started else None,
        finished_at=_as_django_has(last.finished_at) if last else None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=errors,
        worker_ids=[run.owner for run in started],
    )
    _change(result, _return_value=value)
    return result


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _has_failed(run: "Run") -> bool:
    return run.reason not in ("", Reason.SKIPPED_BY_JOB)


def _error_of(run: "Run") -> dict[str, str]:
    path = run.error_class or class_path(_STAND_INS.get(run.reason, RunFailed))
    return {"exception_class_path": path, "traceback": run.error}


def _as_django_has(time: datetime | None) -> datetime | None:
    return timezone.make_naive(time) if time and not settings.USE_TZ else time


def _change(result: Any, **values: Any) -> None:
    for name, value in values.items():
        object.__setattr__(result, name, value)  # it is frozen, and this is how Django's back ends do it


class Attempt:
    """One call of a task's function in a worker. Only a run that was enqueued sends signals."""

    def __init__(
        self, task: Any, run: CurrentRun | None, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._run = run or CurrentRun(0, 0, "", datetime.now(UTC), attempt=1)
        self._task, self._args, self._kwargs = task, args, kwargs
        self._library = library_of(task)
        self._is_enqueued = bool(self._run.enqueued) and not self._run.is_callback

    def call(self) -> Any:
        """Returns the result, or an awaitable for it."""
        context = (
            [self._library.base.TaskContext(task_result=self._result)] if self._task.takes_context else []
        )
        function = partial(self._task.func, *context, *self._args, **self._kwargs)
        if not self._is_enqueued:
            return function()
        if iscoroutinefunction(self._task.func):
            return self._call_async(function)
        if is_heard := self._is_heard():
            self._send(self._library.signals.task_started)
        try:
            value = self._library.normalize_json(function())
        except (Exception, SystemExit, Skip) as error:
            self._finish(None, error)
            raise
        if is_heard:
            self._finish(value)
        return value

    async def _call_async(self, function: Callable[[], Any]) -> Any:
        """The same, with the signals in a thread, because a site's receivers may make queries."""
        if is_heard := self._is_heard():
            await sync_to_async(self._send)(self._library.signals.task_started)
        try:
            value = self._library.normalize_json(await function())
        except (Exception, SystemExit, Skip) as error:
            await sync_to_async(self._finish)(None, error)
            raise
        if is_heard:
            await sync_to_async(self._finish)(value)
        return value

    def _is_heard(self) -> bool:
        """Whether the site wants to hear of a start or a success, by a receiver or in Django's own log.

        Those two log lines would take several times as long as a quick job, and be added to its output.
        """
        signals = self._library.signals
        own = id(signals.log_task_started), id(signals.log_task_finished)
        receivers = signals.task_started.receivers + signals.task_finished.receivers
        return logging.NOTSET < signals.logger.level <= logging.INFO or any(
            each[0][0] not in own for each in receivers
        )

    @cached_property
    def _result(self) -> Any:
        run, now, earlier = self._run, timezone.now(), []
        enqueued = json.loads(run.enqueued) if self._is_enqueued else {"at": run.scheduled_for.isoformat()}
        with suppress(DatabaseError):  # it must not take the place of the job's own exception
            earlier = run.earlier_attempts if run.attempt > 1 else []
        task, enqueued_at = as_enqueued(self._task, enqueued), datetime.fromisoformat(enqueued["at"])
        id = result_id(run.task_id, run.scheduled_for, run.key)
        result = task_result(task, id, enqueued_at, self._args, self._kwargs, earlier)
        pruned = [""] * (run.attempt - 1 - len(result.worker_ids))
        _change(
            result,
            status=self._library.base.TaskResultStatus.RUNNING,
            started_at=result.started_at or now,
            last_attempted_at=now,
            finished_at=None,
            worker_ids=[*result.worker_ids, *pruned, gethostname()],
        )
        return result

    def _finish(self, value: Any, raised: BaseException | None = None) -> None:
        base, error = self._library.base, exception_of(raised)
        status = base.TaskResultStatus.SUCCESSFUL
        if error is not None and not isinstance(error, Skip):
            with suppress(DatabaseError):
                if self._run.row.retries_used < self._run.task.retries:
                    return
            status, text = base.TaskResultStatus.FAILED, "".join(traceback.format_exception(error))
            self._result.errors.append(
                base.TaskError(exception_class_path=class_path(type(error)), traceback=text)
            )
        _change(self._result, status=status, finished_at=timezone.now(), _return_value=value)
        self._send(self._library.signals.task_finished)

    def _send(self, signal: Any) -> None:
        signal.send_robust(type(self._result.task.get_backend()), task_result=self._result)
