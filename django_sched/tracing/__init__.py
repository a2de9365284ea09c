"""Reports runs to Sentry and OpenTelemetry. Neither is imported unless the project has imported it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import Protocol, cast

from django_sched.runtime.context import CurrentRun

_SDKS = {"sentry_sdk.scope": "sentry", "opentelemetry.trace": "otel"}


class Tracer(Protocol):
    """What the module for each SDK has."""

    def is_active(self) -> bool: ...
    def span(self, run: CurrentRun) -> AbstractContextManager[None]: ...
    def untraced(self) -> AbstractContextManager[object]: ...
    def flush(self, seconds: float) -> None: ...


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
    """Send what is waiting, in about this long. A process that exits normally does so by itself."""
    for tracer in (active := tracers()):
        tracer.flush(seconds / len(active))


def report_failure(record: logging.LogRecord) -> None:
    """Tell Sentry of a run that failed without an exception. Call this before the record is logged."""
    if "sentry_sdk.scope" in sys.modules:
        import_module(f"{__name__}.sentry").report_failure(record)
