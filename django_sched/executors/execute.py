"""Call a job in this process, and say how it ended. Nothing here knows about workers."""

import asyncio
import json
import logging
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Self

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import actions, conf, limits, tracing
from django_sched.actions.tasks import class_path
from django_sched.executors.messages import Job, Outcome, error_text, result_json, storable
from django_sched.rules.states import SNOOZED, Reason
from django_sched.runtime.context import CurrentRun, Interrupted, ProgressReport, Skip, Snooze, exception_of
from django_sched.runtime.middleware import Stack, needs_thread

logger = logging.getLogger("django_sched.job")

Resolve = Callable[[str, bool], actions.Action]
ErrorReport = Callable[[Job, BaseException], None]


def log_failure(job: Job, error: BaseException) -> None:
    logger.error(
        "%s raised %s in run %s",
        job.on_timeout if job.is_callback else job.task_name,
        type(error).__name__,
        job.run_id,
        exc_info=error,
        extra={"run_id": job.run_id, "task_name": job.task_name},
    )


def execute(
    job: Job,
    on_progress: ProgressReport | None = None,
    on_error: ErrorReport = log_failure,
    resolve: Resolve = actions.resolve,
    *,
    own_process: bool = False,
    shared: bool = False,
) -> Outcome:
    """Call the job. The outcome has no output: whoever owns the process's streams adds it.

    `Interrupted` passes through. `shared` means that other jobs run in this process at the same time.
    """
    with _Call(job, on_progress, on_error, shared) as call:
        action, args, kwargs = call.prepare(resolve)
        run = action.run_in_own_process if own_process else action
        if not call.middleware:
            call.value = run(*args, **kwargs)
        elif action.is_async:
            call.value = action.finish(call.middleware.call_async(partial(action.start, *args, **kwargs)))
        else:
            call.value = call.middleware.call(partial(run, *args, **kwargs))
    return call.outcome


def runs_on_loop(job: Job) -> bool:
    """Whether the job can share an event loop, and the threads of its queries, with other runs."""
    try:
        return actions.resolve(job.path, job.is_as_enqueued).is_async and not needs_thread()
    except ValidationError:  # a bad action or bad middleware, which `execute` reports
        return False


async def execute_async(
    job: Job, on_progress: ProgressReport | None = None, on_error: ErrorReport = log_failure
) -> Outcome:
    """The same for a job that `runs_on_loop`, as a task. Cancelling the task passes through."""
    with _Call(job, on_progress, on_error, shared=True, task=asyncio.current_task()) as call:
        action, args, kwargs = call.prepare(actions.resolve)
        start = partial(action.start, *args, **kwargs)
        call.value = await (call.middleware.call_async(start) if call.middleware else start())
    return call.outcome


class _Call:
    """One call of a job. Leaving the `with` block turns its `value`, or its exception, into `outcome`."""

    outcome: Outcome
    value: Any = None
    middleware: Stack | None = None
    _spans: ExitStack | None = None
    _prepared = False

    def __init__(
        self,
        job: Job,
        on_progress: ProgressReport | None,
        on_error: ErrorReport,
        shared: bool,
        task: asyncio.Task[Any] | None = None,
    ) -> None:
        self._job, self._on_error, self._task = job, on_error, task
        self._run = CurrentRun(
            *(job.run_id, job.task_id, job.task_name, job.scheduled_for, job.attempt, on_progress),
            *(job.key, job.snoozes, job.has_inputs, job.is_callback, shared),
        )

    def __enter__(self) -> Self:
        self._started_at, self._start = datetime.now(UTC), time.monotonic()
        self._run.__enter__()
        return self

    def prepare(self, resolve: Resolve) -> tuple[actions.Action, list[Any], dict[str, Any]]:
        """Start the run's spans. Returns the action and its arguments, or raises a ValidationError."""
        job, run = self._job, self._run
        for tracer in tracing.tracers():
            self._spans = self._spans or ExitStack()
            self._spans.enter_context(tracer.span(run))
        action, run.enqueued = resolve(job.path, job.is_as_enqueued), job.enqueued
        if paths := conf.get().middleware:
            self.middleware = Stack(run, paths)
        if job.kwargs != "{}":
            run.kwargs = _decode(job.kwargs, dict)
        if job.is_callback:
            self._prepared = True
            return action, [run.row] if action.takes_argument else [], {}
        args = [] if job.args == "[]" else _decode(job.args, list)
        action.check_arguments(args, run.kwargs)
        self._prepared = True
        return action, args, run.kwargs

    def __exit__(self, kind: object, raised: BaseException | None, frames: object) -> bool:
        error = exception_of(self.value if raised is None else raised)
        try:
            if error is None:
                limit = limits.SOURCE_RESULT_BYTES if self._job.is_source else limits.RESULT_BYTES
                self.outcome = self._outcome("", result=result_json(self.value, limit))
            elif self._is_interruption(raised):
                error = error if isinstance(error, Interrupted) else Interrupted()
                return False
            else:
                self.outcome = self._outcome_of(error, was_raised=raised is not None)
            return True
        finally:
            if self._spans:
                self._spans.__exit__(
                    None if error is None else type(error), error, getattr(error, "__traceback__", None)
                )
            self._run.__exit__()

    def _is_interruption(self, raised: BaseException | None) -> bool:
        if isinstance(raised, asyncio.CancelledError):  # a job may also raise this by itself
            return bool(self._task and self._task.cancelling())
        return isinstance(raised, Interrupted)

    def _outcome_of(self, error: BaseException, *, was_raised: bool) -> Outcome:
        if isinstance(error, ValidationError) and not self._prepared:
            cause = traceback_text(error.__cause__) if error.__cause__ else ""
            return self._outcome(Reason.BAD_ACTION.value, error_text(" ".join(error.messages), cause))
        if isinstance(error, Snooze) and not self._job.is_callback:
            return self._outcome(SNOOZED, error_text(error.message), snooze=error.delay.total_seconds())
        if isinstance(error, Skip) and not self._job.is_callback:
            return self._outcome(Reason.SKIPPED_BY_JOB.value, error_text(error.message))
        self._on_error(self._job, error)
        if path := self.middleware and self.middleware.origin(error):
            sentence = _("The middleware %(path)s raised %(exception)s")
        else:
            sentence = (
                _("The job raised %(exception)s") if was_raised else _("The job returned %(exception)s")
            )
        text = error_text(sentence % {"path": path, "exception": _name(error)}, traceback_text(error))
        kind = storable(class_path(type(error)))[: limits.CLASS_PATH_LENGTH]
        return self._outcome(Reason.ERROR.value, text)._replace(error_class=kind)

    def _outcome(self, reason: str, error: str = "", result: str | None = None, snooze: float = 0) -> Outcome:
        took = timedelta(0, time.monotonic() - self._start)
        return Outcome(self._job, reason, self._started_at, took, error, result, "", snooze, self._run.trace)


def traceback_text(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("django_sched."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _decode(text: str, kind: type) -> Any:
    try:
        value = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        value = None
    if isinstance(value, kind):
        return value
    if kind is list:
        raise ValidationError(_("The arguments must be a JSON list."))
    raise ValidationError(_("The keyword arguments must be a JSON object."))


def _name(error: BaseException) -> str:
    """The exception's type and the first line of its message."""
    message = str(traceback.TracebackException(type(error), error, None)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:300]}" if message else type(error).__name__
