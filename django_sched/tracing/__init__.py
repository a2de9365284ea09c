"""Reports runs to Sentry and OpenTelemetry. Neither is imported unless the project has imported it."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from django_sched.runtime.context import CurrentRun, Interrupted, Skip, Snooze

_SDKS = {"sentry_sdk.scope": "sentry", "opentelemetry.trace": "otel"}


class Tracer(Protocol):
    """What the module for each SDK has."""

    def is_active(self) -> bool: ...
    def span(self, run: CurrentRun) -> AbstractContextManager[None]: ...
    def untraced(self) -> AbstractContextManager[object]: ...
    def flushes(self, seconds: float) -> list[Callable[[], object]]: ...


@cache
def _tracer(name: str) -> Tracer:
    return cast(Tracer, import_module(f"{__name__}.{name}"))


def tracers() -> list[Tracer]:
    """Those that the project has set up."""
    if sys.modules.keys().isdisjoint(_SDKS):  # the quick way, since every job asks
        return []
    return [each for sdk, name in _SDKS.items() if sdk in sys.modules and (each := _tracer(name)).is_active()]


@contextmanager
def untraced() -> Iterator[None]:
    """Make no spans for this thread's queries."""
    with ExitStack() as stack:
        for tracer in tracers():
            stack.enter_context(tracer.untraced())
        yield


def flush(seconds: float) -> None:
    """Send the spans, metrics and logs that are waiting. A process that exits normally does so by itself.

    Each is sent by a thread of its own, because OpenTelemetry's `force_flush` ignores its time limit.
    """
    deadline = time.monotonic() + seconds
    calls = [
        call for sdk, name in _SDKS.items() if sdk in sys.modules for call in _tracer(name).flushes(seconds)
    ]
    threads = [threading.Thread(target=call, name="django_sched flush", daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())


def report_failure(record: logging.LogRecord) -> None:
    """Tell Sentry of a run that failed without an exception. Call this before the record is logged."""
    if "sentry_sdk.scope" in sys.modules:
        import_module(f"{__name__}.sentry").report_failure(record)


# What a run's span says, in either SDK. Arguments and results are left out, since they may be private.

TASK = "django_sched.task"
OUTCOME = "django_sched.outcome"
FAILURES = ("failed", "interrupted")


def span_name(run: CurrentRun) -> str:
    return f"{run.task_name} (on_timeout)" if run.is_callback else run.task_name


def span_attributes(run: CurrentRun) -> dict[str, str | int]:
    return {
        TASK: run.task_name,
        "django_sched.run_id": run.id,
        "django_sched.attempt": run.attempt,
        "django_sched.scheduled_for": run.scheduled_for.isoformat(),
    }


def outcome(error: BaseException | None) -> str:
    if error is None:
        return "completed"
    words = {Snooze: "snoozed", Skip: "skipped", Interrupted: "interrupted"}
    return next((word for kind, word in words.items() if isinstance(error, kind)), "failed")
