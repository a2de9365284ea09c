"""OpenTelemetry: a root span for each run, linked to the spans of its prerequisites."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from django.db import Error as DatabaseError
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from django_sched.runtime.context import CurrentRun
from django_sched.tracing.attributes import FAILURES, OUTCOME, attributes, outcome, span_name

MAX_LINKS = 128  # the SDK keeps no more by default

_w3c = TraceContextTextMapPropagator()
_tracer = trace.get_tracer("django_sched")


def is_active() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


@contextmanager
def span(run: CurrentRun) -> Iterator[None]:
    started = _tracer.start_span(
        span_name(run), Context(), trace.SpanKind.CONSUMER, attributes(run), _links(run)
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


def flush(seconds: float) -> None:
    if force_flush := getattr(trace.get_tracer_provider(), "force_flush", None):  # only in the SDK's provider
        force_flush(int(seconds * 1000))
