"""Log lines and signals. Handlers and receivers are user code that may block, so each kind has a thread."""

import copy
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import cache, lru_cache
from typing import Any, Generic, TypeVar

from django_sched import signals, tracing
from django_sched.engine.tick import Event
from django_sched.models import Run
from django_sched.models.database import batched
from django_sched.rules.states import UNFINISHED, Reason, State
from django_sched.services.base import Service, isolating, stop
from django_sched.text.durations import describe_duration

logger = logging.getLogger("django_sched")

T = TypeVar("T")
Change = tuple[int, int, str]
"""A run's id, its task's id, and its new state."""

LOGGED_CHARACTERS = 2_000
MAX_QUEUED = 100_000
MAX_QUEUED_CHARACTERS = 20_000_000
TRACEBACK_CHARACTERS = 20_000
"""What a record with `exc_info` counts for, because it keeps its frames alive."""
EXIT_TIMEOUT = 2.0
RUN_LINE = "%r run %d %s"
# The worker logs an exception as an error itself, with its traceback; the others were asked for.
NOT_ERRORS = (Reason.ERROR, Reason.CANCELLED, Reason.INTERRUPTED)


def report(events: list[Event]) -> None:
    """Log the events and send their signals, in the calling thread."""
    for record in _records(events):
        logger.handle(record)
    if _has_receivers():
        for batch in batched(events, 500):
            _send_signals([_change(event) for event in batch])


class Reporter:
    """Does what `report` does, without ever making its caller wait."""

    def __init__(self) -> None:
        self._log, self._signals = LogWriter(), SignalSender()

    def start(self) -> None:
        self._log.start()
        self._signals.start()
        logger.addFilter(self._log.divert)

    def report(self, events: list[Event]) -> None:
        if not events:
            return
        self._log.put_events(events)
        if _has_receivers():
            for batch in batched(events, 500):
                self._signals.put([_change(event) for event in batch], len(batch))

    def flush(self) -> None:
        """Wait until all that was reported has been logged and signalled."""
        self._signals.flush()
        self._log.flush()

    def stop(self) -> None:
        stop(self._signals, self._log)
        logger.removeFilter(self._log.divert)


class QueueService(Service, Generic[T]):
    """Works through a bounded queue of batches. What does not fit is dropped, and counted in the log."""

    min_interval = 0.02  # so that in a burst it does not wake for every tick
    overflow: str

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._lock = threading.Lock()
        self._batches = deque[tuple[T, int, int]]()
        self._count = self._characters = self._dropped = 0
        self._busy_since = math.inf

    def handle(self, batch: T) -> None:
        raise NotImplementedError

    def put(self, batch: T, count: int, characters: int = 0) -> None:
        with self._lock:
            if self._count >= MAX_QUEUED or self._characters >= MAX_QUEUED_CHARACTERS:
                self._dropped += count
                return
            self._batches.append((batch, count, characters))
            self._count += count
            self._characters += characters
        self.wake()

    def flush(self) -> None:
        """Wait until the queue is empty, but no longer than a shutdown would."""
        began = time.monotonic()
        while self._batches and time.monotonic() < min(began, self._busy_since) + self.stop_timeout:
            time.sleep(0.001)

    def wait_until_stopped(self, since: float) -> None:
        """Count the time that the present batch has taken, so that a blocked thread delays no shutdown."""
        super().wait_until_stopped(min(since, self._busy_since))

    def step(self) -> None:
        while self._batches:
            batch, count, characters = self._batches[0]
            self._busy_since = time.monotonic()
            self.handle(batch)
            self._busy_since = math.inf
            with self._lock:
                self._batches.popleft()
                self._count -= count
                self._characters -= characters
                dropped, self._dropped = self._dropped, 0
            if dropped:
                logger.warning(self.overflow, dropped)


class LogWriter(QueueService[Iterable[logging.LogRecord]]):
    failure = "A log record could not be written."
    overflow = "%d log records were dropped, because a log handler was blocked or too slow."

    def __init__(self) -> None:
        super().__init__("log")

    def divert(self, record: logging.LogRecord) -> bool:
        """A log filter that queues the records of other threads, so that none of them waits for a handler."""
        if isinstance(threading.current_thread(), LogWriter) or not self.is_alive():
            return True
        self.put(iter([record]), 1, TRACEBACK_CHARACTERS if record.exc_info else len(record.getMessage()))
        return False

    def put_events(self, events: list[Event]) -> None:
        events, characters = list(events), 0
        for index, event in enumerate(events):
            characters += len(event.error)
            if outcome := event.outcome:
                job = outcome.job
                size = len(outcome.output) + len(outcome.result or "") + len(job.args) + len(job.kwargs)
                if size > LOGGED_CHARACTERS:  # keep only what will be logged
                    output, result = _cut(outcome.output.rstrip()), _cut(outcome.result or "")
                    job, size = job._replace(args="", kwargs=""), len(output) + len(result)
                    outcome = outcome._replace(job=job, output=output, result=result)
                    events[index] = event._replace(outcome=outcome)
                characters += size
        self.put(_records(events), len(events), characters)

    def handle(self, batch: Iterable[logging.LogRecord]) -> None:
        for record in batch:
            try:
                logger.handle(record)
            except Exception:  # from a project's handler or filter, so it goes to stderr
                logging.Handler().handleError(record)
        for handler in logger.handlers:
            if isinstance(handler, ConsoleHandler):
                handler.flush()


class ConsoleHandler(logging.Handler):
    """Writes "time LEVEL message" lines, a batch of run lines at a time.

    A `StreamHandler` formats the time and writes for each record, which costs a fast burst over 10%.
    """

    def __init__(self, stream: Any) -> None:
        super().__init__()
        self._stream = stream
        self._lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        is_run_line = record.msg is RUN_LINE
        text = record.getMessage() if is_run_line else self.format(record)
        self._lines.append(
            f"{_local_time(int(record.created))},{int(record.msecs):03} {record.levelname} {text}\n"
        )
        if not (is_run_line and isinstance(threading.current_thread(), LogWriter)):
            self.flush()

    def flush(self) -> None:
        with self.lock or nullcontext(), suppress(OSError, ValueError):  # nobody reads the stream any more
            text, self._lines = "".join(self._lines), []
            if text:
                encoding = getattr(self._stream, "encoding", None) or "utf-8"
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                self._stream.flush()


class SignalSender(QueueService[list[Change]]):
    failure = "Signals cannot be sent, and will be tried again."
    overflow = "%d signals were dropped, because a receiver was blocked or too slow."

    def __init__(self) -> None:
        super().__init__("signals")

    def handle(self, batch: list[Change]) -> None:
        _send_signals(batch)


def exit_if_blocked() -> None:
    """For a process that is about to exit: end it soon if a handler or a receiver is still blocked.

    At exit Python flushes every log handler and stdout, and would wait for ever for their locks.
    """
    if any(isinstance(thread, QueueService) for thread in threading.enumerate()):
        timer = threading.Timer(EXIT_TIMEOUT, os._exit, [0])
        timer.daemon = True
        timer.start()


def _records(events: list[Event]) -> Iterator[logging.LogRecord]:
    """The events' log records. Copying the first of each level saves a tenth of a fast burst's time."""
    first: dict[int, dict[str, Any]] = {}
    may_copy = logging.getLogRecordFactory() is logging.LogRecord
    for event in events:
        if not logger.isEnabledFor(level := _level(event.state, event.reason)):
            continue
        args = event.task_name, event.run_id, _text(event)
        if may_copy and level in first:
            record = logging.LogRecord.__new__(logging.LogRecord)
            record.__dict__ = first[level].copy()
        else:
            record = logger.makeRecord(logger.name, level, __file__, 0, RUN_LINE, args, None)
            first[level] = vars(record).copy()
        fields = vars(record)
        fields.update(args=args, task_name=event.task_name, run_id=event.run_id)
        fields.update(state=str(event.state), reason=str(event.reason))
        if outcome := event.outcome:
            fields.update(started_at=outcome.started_at, duration=outcome.duration.total_seconds())
        if level == logging.ERROR:
            tracing.report_failure(record)
        yield record


@cache
def _level(state: str, reason: str) -> int:
    if state == State.FAILED:
        return logging.WARNING if reason in NOT_ERRORS else logging.ERROR
    return logging.WARNING if reason in (Reason.OVERLAP, Reason.MISSED) else logging.INFO


@cache
def _status(state: str, reason: str) -> str:
    if state in UNFINISHED:
        return "started" if state == State.RUNNING else "snoozed"
    return f"{state} ({reason})" if reason else str(state)


def _text(event: Event) -> str:
    text, outcome = _status(event.state, event.reason), event.outcome
    if outcome:
        text += f" in {_took(round(outcome.duration.total_seconds(), 3))}"
        if outcome.result:
            text += f", returning {_cut(outcome.result)}"
    if event.error:
        text += f": {event.error.rstrip()}"
    if outcome and outcome.output:
        text += "\n  | " + _cut(outcome.output.rstrip()).replace("\n", "\n  | ")
    return text


@lru_cache(maxsize=1)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


@lru_cache(maxsize=256)
def _took(seconds: float) -> str:
    return describe_duration(timedelta(seconds=seconds))


def _cut(text: str) -> str:
    return text if len(text) <= LOGGED_CHARACTERS else f"[…] {text[-LOGGED_CHARACTERS:]}"


def _has_receivers() -> bool:
    return signals.run_started.has_listeners(Run) or signals.run_finished.has_listeners(Run)


def _change(event: Event) -> Change:
    return event.run_id, event.task_id, event.state


def _send_signals(changes: list[Change]) -> None:
    runs: dict[int, Run] = {}
    stored, run_ids = Run.objects.select_related("task"), list({change[0] for change in changes})
    for run_id, error in isolating(lambda ids: runs.update(stored.in_bulk(ids)), run_ids).items():
        logger.warning("No signal is sent for run %d, because it cannot be read: %s", run_id, error)
    for run_id, task_id, state in changes:
        # A fail-over may have undone the change, or given the id to another run.
        if (run := runs.get(run_id)) and run.task_id == task_id:
            if state == State.RUNNING:
                signals.run_started.send_robust(Run, run=_as_started(run))
            elif state != State.PENDING and run.has_ended:
                signals.run_finished.send_robust(Run, run=run)


def _as_started(run: Run) -> Run:
    """The run as it was when it started. A quick job may have ended by now."""
    run = copy.copy(run)
    run.state, run.reason, run.error, run.output = State.RUNNING.value, "", "", ""
    run.finished_at = run.duration = run.result = None
    return run
