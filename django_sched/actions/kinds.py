"""The one way to describe, check and call an action, and how it works for functions."""

import asyncio
import inspect
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, get_type_hints

from asgiref.sync import ThreadSensitiveContext, iscoroutinefunction
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.actions.tasks import Attempt
from django_sched.runtime.context import current_run

COMMAND_PREFIX = "manage:"
EMPTY: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Parameter:
    """Described alike for functions and commands, so that a form can ask for it."""

    name: str
    annotation: Any = EMPTY
    default: Any = EMPTY
    """`EMPTY` if it is required."""
    choices: Sequence[Any] = ()
    help: str = ""
    positional: bool = True
    """Whether `args` can fill it."""
    keyword: bool = True
    """Whether `kwargs` can fill it."""


class Action(ABC):
    path: str
    signature: str
    doc: str
    takes_argument: bool
    is_async = False

    @cached_property
    @abstractmethod
    def parameters(self) -> list[Parameter]:
        """The parameters that have a name, in order."""

    def __repr__(self) -> str:
        return f"<Action {self.path}>"

    def check_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raise a ValidationError whose code, "args" or "kwargs", is the field at fault."""
        if not isinstance(args, list | tuple):
            raise ValidationError(_('Arguments are a list, such as ["eu", 3].'), code="args")
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise ValidationError(
                _('Keyword arguments are names with values, such as {"region": "eu"}.'), code="kwargs"
            )
        if fault := self._fault(args, kwargs):
            field, cause = fault
            raise ValidationError(
                _("The arguments do not fit %(path)s: %(cause)s.")
                % {"path": self.path, "cause": cause.rstrip(".")},
                code=field,
            )

    def named_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """What each parameter comes to in a call with these arguments."""
        parameters = self.parameters
        defaults = {each.name: each.default for each in parameters if each.default is not EMPTY}
        by_position = zip((each.name for each in parameters if each.positional), args, strict=False)
        return {**defaults, **dict(by_position), **kwargs}

    @abstractmethod
    def _fault(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, str] | None:
        """The field that is wrong and why, if one is."""

    @abstractmethod
    def start(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call it. Returns the result, or an awaitable for `finish`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run to the end in this process, and return the result."""
        result = self.start(*args, **kwargs)
        return self.finish(result) if result is not None and inspect.isawaitable(result) else result

    def run_in_own_process(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same, in a process that runs no other action, and so may be changed."""
        return self(*args, **kwargs)

    def finish(self, job: Awaitable[Any]) -> Any:
        """Await the job on an event loop of its own."""
        # Not async_to_sync: its loop runs in another thread, which a timeout cannot interrupt.
        cancellations: list[BaseException] = []
        try:
            return asyncio.run(_finish(job, cancellations))
        except KeyboardInterrupt as interruption:
            # Its own traceback ends in the event loop. The cancellation shows where the job was waiting.
            raise interruption from next(iter(cancellations), None)


class Function(Action):
    """A plain or async function, a Celery task or a `django.tasks` task."""

    def __init__(self, path: str, target: Any) -> None:
        function = function_of(target)
        self._target = target
        self._library = tasks_library(target)
        self._is_celery_task = is_celery_task(target)
        self._signature = _signature_of(function)
        if self._library and target.takes_context:
            self._signature = self._signature.replace(parameters=[*self._signature.parameters.values()][1:])
        self.path = path
        self.signature = str(self._signature)
        self.doc = inspect.getdoc(function) or ""
        self.is_async = iscoroutinefunction(function) and not self._is_celery_task
        self._fitting: object = None
        self.takes_argument = self._fault([None], {}) is None

    @cached_property
    def parameters(self) -> list[Parameter]:
        return _parameters(function_of(self._target), self._signature)

    def check_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        # Binding takes longer than a quick job, and depends only on this shape.
        if not (type(args) is list and type(kwargs) is dict and self._fitting == (len(args), kwargs.keys())):
            super().check_arguments(args, kwargs)
            self._fitting = len(args), set(kwargs)

    def _fault(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, str] | None:
        field = "args"
        try:
            self._signature.bind_partial(*args)
            field = "kwargs" if kwargs or self._needs_keyword() else "args"
            self._signature.bind_partial(*args, **kwargs)  # a misspelt name says more than a missing one
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            cause = {"error": error, "signature": self.signature}
            return field, _("%(error)s; it takes %(signature)s") % cause
        return None

    def _needs_keyword(self) -> bool:
        parameters = self._signature.parameters.values()
        return any(each.kind is each.KEYWORD_ONLY and each.default is each.empty for each in parameters)

    def start(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_celery_task:
            return import_module("django_sched.actions.celery").apply(self._target, args, kwargs)
        if self._library:
            return Attempt(self._target, current_run(), args, kwargs).call()
        return self._target(*args, **kwargs)


def _parameters(function: Callable[..., Any], signature: inspect.Signature) -> list[Parameter]:
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    return [
        Parameter(
            each.name,
            _resolved(each.annotation, namespace),
            each.default,
            positional=each.kind is not each.KEYWORD_ONLY,
            keyword=each.kind is not each.POSITIONAL_ONLY,
        )
        for each in signature.parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _resolved(annotation: Any, namespace: dict[str, Any]) -> Any:
    # An annotation is any expression, perhaps of names that only a type checker has.
    with suppress(Exception):
        return get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), namespace)["it"]
    return EMPTY


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A decorator's own parameters if it spells them out, else those of the function inside."""
    with suppress(ValueError, NameError):
        outer = inspect.signature(function, follow_wrapped=False)
        if not any(each.kind is each.VAR_POSITIONAL for each in outer.parameters.values()):
            return outer
    with suppress(ValueError, NameError):  # written in C, or annotated with names that do not exist
        return inspect.signature(function)
    return inspect.signature(lambda *args, **kwargs: None)


def _keep_waking() -> None:
    """Wake the loop now and then. No signal reaches this thread, so only Python code can be interrupted."""
    asyncio.get_running_loop().call_later(0.1, _keep_waking)


async def _finish(job: Awaitable[Any], cancellations: list[BaseException]) -> Any:
    """Await the job. As for an ASGI request, its ORM calls get one thread, with its connections."""
    if threading.current_thread() is not threading.main_thread():
        _keep_waking()
    async with ThreadSensitiveContext():
        try:
            return await job
        except asyncio.CancelledError as cancellation:
            cancellations.append(cancellation)
            raise
        finally:
            if not cancellations and (left := asyncio.all_tasks() - {asyncio.current_task()}):
                report_cancelled(left)


def report_cancelled(tasks: Iterable[Any]) -> None:
    """Say in the run's output that these asyncio tasks will not finish."""
    print(
        _("The job did not await these tasks, so they were cancelled: %s.") % task_names(tasks),
        file=sys.stderr,
    )


def task_names(tasks: Iterable[Any]) -> str:
    return ", ".join(sorted({getattr(task.get_coro(), "__qualname__", task.get_name()) for task in tasks}))


# Tasks of Celery and `django.tasks`, recognised without importing either.


def _library(target: object, *names: str) -> ModuleType | None:
    modules = (sys.modules.get(name) for name in names)
    return next((module for module in modules if module and isinstance(target, module.Task)), None)


def tasks_library(target: object) -> ModuleType | None:
    """The module that defines the class of this `django.tasks` task, built in or backported."""
    return _library(target, "django.tasks.base", "django_tasks.base")


def is_celery_task(target: object) -> bool:
    return bool(_library(target, "celery.app.task"))


def function_of(target: Any) -> Any:
    """The function that a task was made from; anything else as it is."""
    if tasks_library(target):
        return target.func
    if is_celery_task(target):
        return target.run
    return target
