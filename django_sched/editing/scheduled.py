"""`@scheduled` and `Wait`, which jobs modules use as they are imported. Django need not be set up.

`@scheduled` only records its uses: `declarations` checks and stores them once everything is imported.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

if TYPE_CHECKING:
    from django_sched.models import Task

TaskRef: TypeAlias = Union["Task", int, str]
T = TypeVar("T")


@dataclass(frozen=True)
class Wait:
    """One prerequisite: how long to wait for it, and whether its failure fails the dependent."""

    task: TaskRef | Callable[..., Any]
    """A function only in `scheduled`, which has declared it."""
    delay: timedelta | str | None = None
    on_failure: str = "stop"
    needs: str = "latest"
    for_each: bool = False


@dataclass(eq=False)
class Use:
    """One use of `@scheduled`."""

    module: str
    spec: object
    """Tells one import of the module from another."""
    target: Any
    after: Any
    fields: dict[str, Any]

    @property
    def is_current(self) -> bool:
        """It is not if its import failed, or a reload has replaced it."""
        return getattr(sys.modules.get(self.module), "__spec__", ...) is self.spec


_uses: list[Use] = []


def scheduled(schedule: str, *, after: Any = (), **fields: Any) -> Callable[[T], T]:
    """Declare a task in a jobs module. The arguments are those of `add`; the function is left as it is."""
    if callable(schedule):  # a bare `@api.scheduled`, which the system check reports
        return scheduled("")(schedule)

    def record(target: T) -> T:
        # The target is not asked for its module: touching a lazy Celery task would finalize its app.
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        names = frame.f_globals if frame else {}
        values = {"schedule": schedule, **fields}
        _uses.append(Use(names.get("__name__", ""), names.get("__spec__"), target, after, values))
        return target

    return record


def latest_use() -> Use | None:
    """It changes whenever `uses` grows, so it can key a cache."""
    return _uses[-1] if _uses else None


def uses() -> list[Use]:
    return [use for use in _uses if use.is_current]
