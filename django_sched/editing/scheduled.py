"""`@scheduled` and `Wait`, which jobs modules use as they are imported. Django need not be set up.

`@scheduled` only records its uses: `declarations` checks and stores them once everything is imported.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta, tzinfo
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar, Union, Unpack

if TYPE_CHECKING:
    from django_sched.models import Calendar, Task

TaskRef: TypeAlias = Union["Task", int, str, Callable[..., Any]]
"""A stored task, its id or its name, or the function that it runs."""
Action: TypeAlias = str | Callable[..., Any]
Duration: TypeAlias = timedelta | str
T = TypeVar("T")


@dataclass(frozen=True)
class Wait:
    """One prerequisite: how long to wait for it, and whether its failure fails the dependent."""

    task: TaskRef
    delay: Duration | None = None
    on_failure: Literal["stop", "skip", "only"] = "stop"
    needs: Literal["latest", "all"] = "latest"
    for_each: bool = False


Prerequisite: TypeAlias = Wait | TaskRef


class Options(TypedDict, total=False):
    """The keyword arguments of `add` and `scheduled`, for type checkers. `Task` has a field for most."""

    name: str | None
    description: str
    tags: str | Iterable[str]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    after: Prerequisite | Iterable[Prerequisite] | None
    for_each: TaskRef | None
    timezone: str | tzinfo | None
    calendar: "Calendar | str | None"
    on_closed_day: Literal["skip", "previous", "next"]
    enabled: bool
    once: bool
    timeout: Duration | None
    on_timeout: Action | None
    overlap: Literal["skip", "queue", "allow", "replace"]
    catch_up: Literal["latest", "skip", "all"]
    catch_up_window: Duration | None
    retries: int
    retry_delay: Duration
    priority: int
    group: str | None
    lock: str | None
    jitter: Duration | None
    starts_at: date | str | None
    ends_at: date | str | None
    executor: str | None
    alert_emails: str | Sequence[str] | None
    deadline: Duration | None


@dataclass(eq=False)
class Use:
    """One use of `@scheduled`."""

    module: str
    spec: object
    """Tells one import of the module from another."""
    target: Any
    fields: dict[str, Any]

    @property
    def is_current(self) -> bool:
        """It is not if its import failed, or a reload has replaced it."""
        return getattr(sys.modules.get(self.module), "__spec__", ...) is self.spec


_uses: list[Use] = []


def scheduled(schedule: Duration, **fields: Unpack[Options]) -> Callable[[T], T]:
    """Declare a task in a jobs module. The arguments are those of `add`; the function is left as it is."""
    if callable(schedule):  # a bare `@api.scheduled`, which the system check reports
        return scheduled("")(schedule)

    def record(target: T) -> T:
        # The target is not asked for its module: touching a lazy Celery task would finalize its app.
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        names = frame.f_globals if frame else {}
        values: dict[str, Any] = {"schedule": schedule, **fields}
        _uses.append(Use(names.get("__name__", ""), names.get("__spec__"), target, values))
        return target

    return record


def latest_use() -> Use | None:
    """It changes whenever `uses` grows, so it can key a cache."""
    return _uses[-1] if _uses else None


def uses() -> list[Use]:
    return [use for use in _uses if use.is_current]
