"""OpenTelemetry: a root span for each run, linked to the spans of its prerequisites."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from django.db import Error as DatabaseError
from opentelemetry import metrics, trace
from opentelemetry._logs import get_logger_provider
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from django_sched.runtime.context import CurrentRun
from django_sched.tracing import FAILURES, OUTCOME, outcome, span_attributes, span_name

MAX_LINKS = 128  # the SDK keeps no more by default

_w3c = TraceContextTextMapPropagator()
_tracer = trace.get_tracer("django_sched")


def is_active() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


@contextmanager
def span(run: CurrentRun) -> Iterator[None]:
    started = _tracer.start_span(
        span_name(run), Context(), trace.SpanKind.CONSUMER, span_attributes(run), _links(run)
    )
    with trace.use_span(started, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        headers: dict[str, str] = {}
        _w3c.inject(headers)
        run.trace = headers.get("traceparent", "")
        error = None
        try:
            yield
        except BaseException as raised:
            error = raised
        started.set_attribute(OUTCOME, outcome(error))
        if error is not None and outcome(error) in FAILURES:
            started.record_exception(error)
            kind = f"{type(error).__module__}.{type(error).__qualname__}"
            started.set_attribute("error.type", kind.removeprefix("builtins."))
            started.set_status(trace.StatusCode.ERROR, type(error).__name__)
    if error is not None:
        raise error


def _links(run: CurrentRun) -> list[trace.Link]:
    parents: list[str] = []
    if run.has_inputs:
        with suppress(DatabaseError), untraced():  # the job can run without its links
            parents = run.read(lambda details: details.input_traces(MAX_LINKS))
    spans = (trace.get_current_span(_w3c.extract({"traceparent": parent})) for parent in parents)
    return [trace.Link(each.get_span_context()) for each in spans]


def untraced() -> AbstractContextManager[object]:
    utilities = sys.modules.get("opentelemetry.instrumentation.utils")  # every instrumentation imports it
    return utilities.suppress_instrumentation() if utilities else nullcontext()


def flushes(seconds: float) -> list[Callable[[], object]]:
    providers: list[Any] = [trace.get_tracer_provider(), metrics.get_meter_provider(), get_logger_provider()]
    # Only the SDK's providers can flush.
    return [
        partial(each.force_flush, int(seconds * 1000)) for each in providers if hasattr(each, "force_flush")
    ]
