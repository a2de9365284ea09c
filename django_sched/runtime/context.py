"""What a job can learn about the run that it is part of, say about it, and raise to end it early."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, Token, copy_context
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property, partial
from importlib import import_module
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

from django.core.exceptions import ValidationError
from django.db import InterfaceError, OperationalError, connections
from django.utils.translation import gettext as _

from django_sched.text.durations import parse_duration
from django_sched.text.results import ResultNotStored

if TYPE_CHECKING:
    from django_sched.db.details import RunDetails
    from django_sched.models import Run, Task

T = TypeVar("T")
ProgressReport = Callable[[int, int | None], None]

MISSING = "missing"
_NOT_YET_RUN = (CoroutineType, GeneratorType, AsyncGeneratorType)


class Interval(NamedTuple):
    """The period that a run stands for."""

    start: datetime | None
    end: datetime


class Wake(NamedTuple):
    """What `api.wake` was given."""

    value: Any = None
    by: str = ""


class Prerequisite(NamedTuple):
    """How a prerequisite's run ended. The state is `MISSING` if there is no such run."""

    state: str = "completed"
    reason: str = ""
    result: Any = None
    error: str = ""


class _WithoutResult(Prerequisite):
    """Its result was not stored. The tuple holds the exception in that place, and every way to it raises."""

    def _raise(self, *args: Any) -> Any:
        _state, _reason, not_stored, _error = cast(Any, tuple.__iter__(self))
        raise not_stored

    result, __getitem__, __iter__ = property(_raise), _raise, _raise


class _Results(Mapping[str, Any]):
    """Reads each result only when it is asked for, so that one which was not stored spoils no other."""

    def __init__(self, prerequisites: dict[str, Prerequisite]) -> None:
        self._prerequisites = prerequisites

    def __getitem__(self, name: str) -> Any:
        return self._prerequisites[name].result

    def __contains__(self, name: object) -> bool:
        return name in self._prerequisites

    def __iter__(self) -> Iterator[str]:
        return iter(self._prerequisites)

    def __len__(self) -> int:
        return len(self._prerequisites)


def _prerequisite(state: str, reason: str = "", result: Any = None, error: str = "") -> Prerequisite:
    kind = _WithoutResult if isinstance(result, ResultNotStored) else Prerequisite
    return kind(state, reason, result, error)


@dataclass
class CurrentRun:
    """Inside `with`, this is what `current_run()` returns. Each property makes its queries once."""

    id: int
    task_id: int
    task_name: str
    scheduled_for: datetime
    attempt: int
    on_progress: ProgressReport | None = field(default=None, repr=False)
    key: str = ""
    snoozes: int = 0
    has_inputs: bool = field(default=False, repr=False)
    is_callback: bool = False
    shared: bool = field(default=False, repr=False)
    """Whether other runs use this process at the same time."""
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False)
    trace: str = field(default="", repr=False)
    """The W3C `traceparent` of the run's span, which is stored with the run."""
    enqueued: str = field(default="", repr=False)
    """`Run.enqueued`, as JSON."""
    _token: "Token[CurrentRun]" = field(init=False, repr=False, compare=False)

    @cached_property
    def task(self) -> "Task":
        return self.read(lambda details: details.task())

    @cached_property
    def row(self) -> "Run":
        """The stored run."""
        return self.read(lambda details: details.run())

    @cached_property
    def earlier_attempts(self) -> "list[Run]":
        return self.read(lambda details: list(details.run().attempts().filter(attempt__lt=self.attempt)))

    @cached_property
    def part(self) -> int | None:
        """In a fan-out, the position of this run's item in the list."""
        return self.row.part if self.key else None

    @cached_property
    def interval(self) -> Interval:
        """From the task's previous fire time to this one."""
        return Interval(*self.read(lambda details: details.interval()))

    @cached_property
    def last_success(self) -> datetime | None:
        """When the task's latest completed occurrence before this one was due."""
        return self.read(lambda details: details.last_success())

    @cached_property
    def prerequisites(self) -> dict[str, Prerequisite]:
        """How each prerequisite ended, by task name."""
        endings = self.read(lambda details: details.prerequisites())
        return {name: _prerequisite(*ending or [MISSING]) for name, ending in endings.items()}

    @cached_property
    def results(self) -> Mapping[str, Any]:
        """What the prerequisites' runs returned, by task name."""
        results = _Results({name: each for name, each in self.prerequisites.items() if each.state != MISSING})
        try:
            return dict(results)
        except ResultNotStored:
            return results

    @cached_property
    def woken(self) -> Wake | None:
        """The wake that ended the snooze before this call, or that came before the job had started."""
        found = self.read(lambda details: details.woken(self.snoozes))
        return Wake(*found) if found else None

    def progress(self, done: int, total: int | None = None) -> None:
        """Say how far the job has got. Cheap enough to call for every item."""
        if self.on_progress:
            self.on_progress(_count(done), None if total is None else _count(total))

    def read(self, query: "Callable[[RunDetails], T]") -> T:
        """Make a query, in another thread if this one has an event loop, where Django would refuse it."""
        # Imported late, because jobs import this module before the models can be loaded.
        details = import_module("django_sched.db.details").RunDetails(
            self.id, self.task_id, self.scheduled_for
        )
        checked: Callable[[], T] = partial(details.checked, query, self.key, self.attempt)
        if not _in_event_loop():
            return checked()
        in_context = partial(copy_context().run, checked)  # so that it is traced as the caller is
        if self.shared:
            return _shared_thread.submit(_reconnecting, in_context).result()
        with ThreadPoolExecutor(1) as thread:  # a worker closes a thread's connections when it ends
            return thread.submit(in_context).result()

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        if not self.shared:
            _whole_process.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _current.reset(self._token)
        if not self.shared:
            _whole_process.pop()


_current: ContextVar[CurrentRun] = ContextVar("django_sched.run")
# For the threads that a job starts, which do not inherit a context variable.
_whole_process: list[CurrentRun] = []
# The runs on a shared event loop read through this thread, so they need only one connection.
_shared_thread = ThreadPoolExecutor(1, "django_sched-queries")


def current_run() -> CurrentRun | None:
    """The run that this code is part of, or None outside a job."""
    return _current.get(None) or next(reversed(_whole_process), None)


def _count(value: int) -> int:
    return min(max(int(value), 0), 2**63 - 1)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _reconnecting(read: Callable[[], T]) -> T:
    """Call `read` again if the server has closed the connection since its last use."""
    try:
        return read()
    except (InterfaceError, OperationalError):
        connections.close_all()
        return read()


# The exceptions that end a job without being errors. `except Exception` catches none of them.


class Snooze(BaseException):
    """Raise this in a job to have it called again after `delay`, as the same run."""

    def __init__(self, delay: timedelta | str, message: str = "") -> None:
        try:
            self.delay = parse_duration(delay)
        except ValidationError as error:
            raise ValueError(f"Cannot snooze. {error.messages[0]}") from None
        self.message = str(message)
        super().__init__(delay, self.message)


class Skip(BaseException):
    """Raise this in a job to end its run as skipped, with a sentence that says why."""

    def __init__(self, message: str = "") -> None:
        self.message = str(message)


class Interrupted(KeyboardInterrupt):
    """Raised inside a job that must stop.

    Libraries know what to do about its base class: psycopg cancels its query, and asyncio ends its loop.
    """


def exception_of(ending: object) -> BaseException | None:
    """The exception in what a job returned or raised, or None if the job succeeded."""
    # The job forgot an `await`, or a decorator hid a generator function from the check on save.
    if isinstance(ending, _NOT_YET_RUN) and ending.__name__ != "<genexpr>":
        sentence = _("%s is a generator, or was not awaited: calling it ran none of its code.")
        return TypeError(sentence % ending.__name__)
    if not isinstance(ending, BaseException) or (isinstance(ending, SystemExit) and ending.code in (0, None)):
        return None
    if isinstance(ending, BaseExceptionGroup):  # as from an asyncio.TaskGroup
        requests, errors = ending.split((Snooze, Skip))
        if requests and not errors:
            return exception_of(requests.exceptions[0])
    return ending
