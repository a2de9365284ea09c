"""What the engine and a worker say to each other. Its text is bounded, and every database accepts it."""

import json
import math
import re
import reprlib
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from typing import Any, NamedTuple

from django.core.serializers.json import DjangoJSONEncoder
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.rules.states import Reason
from django_sched.text.durations import format_duration
from django_sched.text.results import marker_text

_MARK_ROOM = 200
_JSON_DEPTH = 30  # MariaDB refuses anything much deeper
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_ESCAPED_NUL_OR_BACKSLASH = re.compile(r"\\u0000|\\\\")
_encoder = DjangoJSONEncoder(ensure_ascii=False, allow_nan=False)
_preview = reprlib.Repr()
_preview.maxstring = _preview.maxother = 500


class Job(NamedTuple):
    scheduled_for: datetime
    timeout: timedelta | None
    run_id: int
    task_id: int
    task_name: str
    attempt: int
    action: str
    args: str
    """JSON text, as stored: only the worker decodes it, so a bad value fails one run."""
    kwargs: str
    on_timeout: str
    is_callback: bool = False
    """Call `on_timeout` for this run, whose timeout is already recorded, instead of `action`."""
    once: bool = False
    key: str = ""
    snoozes: int = 0
    has_inputs: bool = False
    is_source: bool = False
    """Another task fans out over its result, which may therefore be larger."""
    enqueued: str = ""
    """`Run.enqueued`, as JSON."""

    @property
    def path(self) -> str:
        """The action to call."""
        return self.on_timeout if self.is_callback else self.action

    @property
    def is_as_enqueued(self) -> bool:
        """Whether code has enqueued this very action, which then need not be allowed."""
        return (
            bool(self.enqueued) and not self.is_callback and json.loads(self.enqueued)["path"] == self.action
        )

    @property
    def time_limit(self) -> timedelta | None:
        return limits.CALLBACK_TIME if self.is_callback else self.timeout

    @property
    def seconds_allowed(self) -> float:
        return limit.total_seconds() if (limit := self.time_limit) else math.inf

    def stop_sentence(self, reason: str) -> str:
        if reason == Reason.TIMEOUT:
            limit = format_duration(self.time_limit or timedelta())
            return _("The job was stopped at its time limit of %(limit)s.") % {"limit": limit}
        if reason == Reason.CANCELLED:
            return _("The run was cancelled.")
        if reason == Reason.LOST:
            return _("The job was stopped, because its scheduler had been given up for lost.")
        return _("The job was stopped, because its scheduler was shutting down.")

    def pack(self) -> tuple[Any, ...]:
        """Without the timeout, which the pool enforces. A time goes as text, which is quicker to pickle."""
        scheduled_for, _timeout, *others = self
        return scheduled_for.isoformat(), others

    @classmethod
    def unpack(cls, packed: tuple[Any, ...]) -> "Job":
        scheduled_for, others = packed
        return cls(datetime.fromisoformat(scheduled_for), None, *others)


class Outcome(NamedTuple):
    job: Job
    reason: str
    """Empty for success; otherwise a `states.Reason`."""
    started_at: datetime
    duration: timedelta
    error: str = ""
    result: str | None = None
    """JSON text that every supported database accepts."""
    output: str = ""
    snooze: float = 0
    """With the reason `states.SNOOZED`: the seconds after which to call the job again."""
    trace: str = ""
    error_class: str = ""

    def pack(self) -> tuple[Any, ...]:
        """Without the job and the output, which the pool has."""
        at, seconds = self.started_at.timestamp(), self.duration.total_seconds()
        return self.reason, at, seconds, self.error, self.result, self.snooze, self.trace, self.error_class

    @classmethod
    def unpack(cls, job: Job, fields: tuple[Any, ...], output: str) -> "Outcome":
        reason, at, seconds, error, result, snooze, trace, error_class = fields
        started_at, duration = datetime.fromtimestamp(at, UTC), timedelta(0, seconds)
        return cls(job, reason, started_at, duration, error, result, output, snooze, trace, error_class)


class AfterJob(IntEnum):
    """The state in which a job has left its worker."""

    IDLE = 0
    HOLDING = 1
    """Idle, with a database connection or much memory."""
    EXITING = 2


class SharedLimits(NamedTuple):
    """How many jobs a shared pool runs at once."""

    concurrency: int
    """On event loops."""
    threads: int

    @property
    def slots(self) -> int:
        return max(self.concurrency, self.threads)


class Order:
    """What a pool sends to a shared worker, each with one value."""

    RUN = 0
    """A list of slots and packed jobs."""
    STOP = 1
    """A run's id."""
    LIMIT_CONNECTIONS = 2
    """How many database connections its async jobs may have."""
    RETIRED = 3
    """No more jobs will come."""


class News:
    """What a shared worker sends back, in lists, each with a run's id and one value."""

    ENDED = 0
    """The packed outcome, or None for a job that was stopped."""
    STOPPING = 1
    """Where the job was when it was told to stop."""
    IS_ASYNC = 2
    """Whether the worker's action runs on the event loop."""
    RETIRING = 3
    """The worker should get no more jobs."""
    BLOCKED = 4
    """Where a job has blocked the event loop for too long. The worker should be killed."""
    CONNECTIONS = 5
    """The limit that it keeps to, and how many connections its async jobs have."""


class Snapshot(NamedTuple):
    """What a running job has printed and reported so far."""

    run_id: int
    output: str
    progress_done: int | None
    progress_total: int | None


# Whatever a job prints, raises or returns.


def storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def error_text(*paragraphs: str) -> str:
    text = "\n\n".join(filter(None, paragraphs)).rstrip()
    if len(text) > limits.ERROR_CHARACTERS:
        keep = (limits.ERROR_CHARACTERS - _MARK_ROOM) // 2
        mark = _("[cut here: the error has %(count)d characters]") % {"count": len(text)}
        text = f"{text[:keep]}\n{mark}\n{text[-keep:]}"
    return storable(text)


def result_json(value: Any, limit: int) -> str | None:
    """The value as JSON or, if it cannot be stored in `limit` bytes, a JSON string that says why."""
    if value is None:
        return None
    try:
        text = _encoder.encode(value)
    except Exception as error:
        return _not_stored(_("it is not JSON (%(cause)s)") % {"cause": error}, value)
    # Only when short enough to be kept is the text worth cleaning.
    if len(text) <= limit:
        text = _storable_json(text)
    if len(text) > limit or len(text.encode()) > limit:
        return _not_stored(_("it is over %(count)d bytes") % {"count": limit}, value)
    if text.count("[") + text.count("{") > _JSON_DEPTH and _depth(json.loads(text)) > _JSON_DEPTH:
        return _not_stored(_("it is nested over %(count)d deep") % {"count": _JSON_DEPTH}, value)
    return text


def _storable_json(text: str) -> str:
    return storable(_ESCAPED_NUL_OR_BACKSLASH.sub(lambda match: match[0].replace(r"\u0000", "\0"), text))


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _not_stored(why: str, value: Any) -> str:
    try:
        preview = _preview.repr(value)
    except Exception:
        preview = type(value).__name__
    return _encoder.encode(storable(f"{marker_text(why)} {preview}"[:2000]))


class Output:
    """The beginning and the end of a stream of bytes."""

    def __init__(self) -> None:
        self.size = 0
        self._kept = bytearray()

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._kept += data
        if len(self._kept) > limits.OUTPUT_BYTES:
            half = limits.OUTPUT_BYTES // 2
            del self._kept[half:-half]

    def text(self) -> str:
        if not self.size:
            return ""
        text = storable(self._kept.decode(errors="replace"))
        data = text.encode()  # replacement characters are longer than what they replace
        if max(self.size, len(data)) <= limits.OUTPUT_BYTES:
            return text
        keep = (limits.OUTPUT_BYTES - _MARK_ROOM) // 2
        mark = _("[cut here: the job printed %(count)d bytes]") % {"count": self.size}
        return f"{data[:keep].decode(errors='ignore')}\n{mark}\n{data[-keep:].decode(errors='ignore')}"
