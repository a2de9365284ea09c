"""Sentry: a scope and a span for each run, an issue for each kind of failure, and cron check-ins.

In sentry-sdk 2 a run is a transaction. Version 3 has only spans.
"""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import sentry_sdk
from django.utils.text import slugify
from sentry_sdk.crons import capture_checkin

from django_sched.rules.states import Overlap, Trigger
from django_sched.runtime.context import CurrentRun
from django_sched.schedules.cron import CronLine, CronPattern, ranges
from django_sched.schedules.kinds import Schedule
from django_sched.tracing import FAILURES, OUTCOME, TASK, outcome, span_attributes, span_name

if TYPE_CHECKING:
    from django_sched.models import Task

OPERATION = "queue.task.django_sched"
SLUG_LENGTH = 50
MINUTE = timedelta(minutes=1)
MARGIN = timedelta(minutes=5)
"""How late any run may start. Sentry's own minute would not cover a deploy, or a wait for a worker."""
# Sentry refuses a monitor with more.
LONGEST_MARGIN, LONGEST_RUNTIME = timedelta(days=28), timedelta(days=7)

_ON_SCHEDULE = (Trigger.SCHEDULE, Trigger.CATCH_UP)
_sdk: Any = sentry_sdk
_MAJOR = int(sentry_sdk.VERSION.partition(".")[0])


def is_active() -> bool:
    return _MAJOR >= 2 and sentry_sdk.is_initialized()


@contextmanager
def span(run: CurrentRun) -> Iterator[None]:
    """The scope ends with the run, and takes its user, tags and breadcrumbs with it."""
    with sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.set_tag(TASK, run.task_name)
        scope.set_context("django_sched", dict(span_attributes(run)))
        error = None
        with _start_span(run) as started:
            try:
                yield
            except BaseException as raised:
                error = raised  # kept from the span, which would take a snooze for an error
            _set_outcome(started, outcome(error))
            if outcome(error) == "failed":  # if it was also logged, the SDK drops the duplicate
                sentry_sdk.capture_exception(error)
    if error is not None:
        raise error


def _start_span(run: CurrentRun) -> Any:
    sentry_sdk.continue_trace({})  # with no headers, this begins a new trace
    if _MAJOR == 2:
        transaction = _sdk.start_transaction(name=span_name(run), op=OPERATION, source="task")
        for name, value in span_attributes(run).items():
            transaction.set_data(name, value)
        return transaction
    kind = {"sentry.op": OPERATION, "sentry.segment.name.source": "task"}
    return _sdk.start_span(name=span_name(run), attributes=kind | span_attributes(run), parent_span=None)


def _set_outcome(started: Any, word: str) -> None:
    if _MAJOR == 2:
        started.set_data(OUTCOME, word)
        started.set_status("internal_error" if word in FAILURES else "ok")
    else:
        started.set_attribute(OUTCOME, word)
        started.status = "error" if word in FAILURES else "ok"


def untraced() -> AbstractContextManager[object]:
    return nullcontext() if _MAJOR == 2 else _inside_unsampled_span()  # 2 sends no span outside a transaction


@contextmanager
def _inside_unsampled_span() -> Iterator[None]:
    # No public call makes one. An unsampled trace would not do, because a `traces_sampler` overrules it.
    with sentry_sdk.new_scope() as scope, _sdk.traces.NoOpSpan(scope=scope):
        yield


def flushes(seconds: float) -> list[Callable[[], object]]:
    return [partial(sentry_sdk.get_client().flush, seconds)] if is_active() else []


def report_failure(record: logging.LogRecord) -> None:
    """Send an event that is grouped by task and reason. Run lines would all fall into one issue."""
    if not is_active():
        return
    fields = vars(record)
    name, reason = fields["task_name"], fields["reason"]
    with sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()  # they are the scheduler's, not the run's
        sentry_sdk.capture_event(
            {
                "level": "error",
                "logger": record.name,
                "message": f'Task "{name}" failed ({reason})',
                "fingerprint": ["django_sched", name, reason],
                "tags": {TASK: name, "django_sched.reason": reason},
                "extra": {"run_id": fields["run_id"], "task_name": name, "details": record.getMessage()},
            }
        )
    record.sent_to_sentry = True


def _drop_if_sent(event: Any, hint: Any) -> Any:
    """Keep the logging integration from sending a failure again."""
    return None if hasattr(hint.get("log_record"), "sent_to_sentry") else event


_sdk.scope.add_global_event_processor(_drop_if_sent)


@contextmanager
def check_ins(run: CurrentRun) -> Iterator[None]:
    """Middleware that reports each scheduled run to a Sentry cron monitor that is named after its task."""
    if not is_active() or run.is_callback or run.key or run.row.trigger not in _ON_SCHEDULE:
        yield
        return
    check_in = partial(
        capture_checkin,
        monitor_slug(run.task_name),
        _digest(f"{run.id} {run.scheduled_for}"),  # the same after a snooze
        monitor_config=run.read(lambda details: monitor_config(details.task())),
    )
    check_in("in_progress")
    start, word = time.monotonic(), "completed"
    try:
        yield
    except BaseException as error:
        word = outcome(error)
        raise
    finally:
        if word != "snoozed":
            check_in("error" if word in FAILURES else "ok", time.monotonic() - start)


check_ins.async_capable = True  # type: ignore[attr-defined]


def monitor_slug(name: str) -> str:
    """The name, if Sentry accepts it. Otherwise a hash keeps similar names apart."""
    slug = slugify(name.replace(".", "-").replace(":", "-"))
    if slug == name and len(slug) <= SLUG_LENGTH and not slug.isdecimal():
        return slug
    return f"{slug[: SLUG_LENGTH - 9] or 'task'}-{_digest(name)[:8]}"


def monitor_config(task: "Task") -> Any:
    """What Sentry needs to create the monitor, or None if it has no way to write the schedule."""
    schedule = task.timing.parse()
    when: dict[str, Any]
    if task.closed_days or task.once:
        return None
    if isinstance(pattern := getattr(schedule, "pattern", None), CronPattern):
        if set(pattern.line.text) & set("L#"):  # dialects differ on these
            return None
        when = {"type": "crontab", "value": _in_numbers(pattern.line)}
    elif schedule.interval and not schedule.interval % MINUTE:
        when = {"type": "interval", "value": schedule.interval // MINUTE, "unit": "minute"}
    else:
        return None
    runtime = task.timeout + MINUTE if task.timeout else LONGEST_RUNTIME  # left out, it would be 30 minutes
    return {
        "schedule": when,
        "timezone": schedule.zone.key,
        "checkin_margin": math.ceil(min(_margin(task, schedule), LONGEST_MARGIN) / MINUTE),
        "max_runtime": math.ceil(min(runtime, LONGEST_RUNTIME) / MINUTE),
    }


def _in_numbers(line: CronLine) -> str:
    """Sentry refuses ranges such as `sat-sun`. A leading `*` stays: it decides how the day fields combine."""
    fields = []
    matched = line.minutes, line.hours, line.days, line.months, line.weekdays
    for text, numbers in zip(line.text.split(), matched, strict=True):
        first, comma, _rest = text.partition(",")
        if not first.startswith("*"):
            fields.append(",".join(ranges(numbers)))
        else:
            fields.append(",".join([first, *ranges(numbers)]) if comma else first)
    return " ".join(fields)


def _margin(task: "Task", schedule: Schedule) -> timedelta:
    """How late a healthy run may start. One that waits for other runs has until the next is due."""
    margin = MARGIN + (task.jitter or timedelta())
    if task.group or task.lock or task.overlap == Overlap.QUEUE or task.dependencies.exists():
        times = list(islice(schedule.times_after(datetime.now(UTC)), 2))
        return max(margin, times[-1] - times[0]) if times else margin
    return margin


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
