"""`SCHED["MIDDLEWARE"]`: the project's context managers, entered around every job."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import copy_context
from functools import cache, partial
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core import checks
from django.core.exceptions import ValidationError
from django.utils.module_loading import import_string
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.runtime.context import CurrentRun, exception_of

Middleware = Callable[[CurrentRun], AbstractContextManager[Any]]


@cache
def load(path: str) -> Middleware:
    """The middleware at this path, or a ValidationError that says what is wrong with it."""
    try:
        middleware: Middleware = import_string(path)
    except Exception as error:
        raise _refusal(path, _("It cannot be imported: %s") % f"{type(error).__name__}: {error}") from error
    if problem := _problem(middleware):
        raise _refusal(path, problem)
    return middleware


def needs_thread() -> bool:
    """Whether some middleware may block or use a connection, and so cannot be entered on an event loop."""
    return not all(getattr(load(path), "async_capable", False) for path in conf.get().middleware)


@checks.register("django_sched")
def check_middleware(**kwargs: Any) -> list[checks.CheckMessage]:
    errors: list[checks.CheckMessage] = []
    for path in conf.read(getattr(settings, "SCHED", {}))[0].middleware:
        try:
            load(path)
        except ValidationError as error:
            errors.append(checks.Error(error.messages[0], id="django_sched.E030"))
    return errors


def _refusal(path: str, cause: str) -> ValidationError:
    return ValidationError(
        _('SCHED["MIDDLEWARE"] cannot use %(path)s. %(cause)s') % {"path": path, "cause": cause}
    )


def _problem(middleware: Any) -> str:
    try:
        inspect.signature(middleware).bind(None)
    except (TypeError, ValueError):
        return _("It must be a function or a class that takes one argument, the run.")
    if inspect.iscoroutinefunction(middleware) or inspect.isasyncgenfunction(inspect.unwrap(middleware)):
        return _("It is async. Write a plain context manager, which serves async jobs too.")
    if inspect.isgeneratorfunction(middleware):
        return _("It is a generator. Decorate it with @contextlib.contextmanager.")
    if inspect.isclass(middleware) and not issubclass(middleware, AbstractContextManager):
        return _("It is not a context manager: it needs __enter__ and __exit__.")
    return ""


class Stack:
    """The middleware of one run, entered in order and left in reverse."""

    def __init__(self, run: CurrentRun, paths: tuple[str, ...]) -> None:
        self._run = run
        self._middleware = [(path, load(path)) for path in paths]
        self._entered = ExitStack()
        self._raised: list[tuple[BaseException, str]] = []

    def call(self, job: Callable[[], Any]) -> Any:
        try:
            self._enter()
            value = job()
        except BaseException as raised:
            self._exit(raised)
            raise
        self._exit(value)
        return value

    async def call_async(self, job: Callable[[], Awaitable[Any]]) -> Any:
        if needs_thread():
            return await self._call_with_thread(job)
        try:
            self._enter()
            value = await job()
        except BaseException as raised:
            self._exit(raised)
            raise
        self._exit(value)
        return value

    async def _call_with_thread(self, job: Callable[[], Awaitable[Any]]) -> Any:
        """Enter the middleware in the thread of the job's queries, where it has the job's connections."""
        # One context for entering and leaving, because only there can a variable be reset by its token.
        context = copy_context()
        in_thread: Callable[..., Awaitable[Any]] = sync_to_async(context.run)
        try:
            await in_thread(self._enter)
            for variable, setting in context.items():
                variable.set(setting)
            value = await job()
        except BaseException as raised:
            await in_thread(self._exit, raised)
            raise
        await in_thread(self._exit, value)
        return value

    def origin(self, error: BaseException) -> str | None:
        """The path of the middleware that raised this exception, if the job did not."""
        return next((path for raised, path in self._raised if raised is error), None)

    def _enter(self) -> None:
        for path, middleware in self._middleware:
            with self._noting_exception(path):
                entered = ExitStack()
                entered.enter_context(middleware(self._run))
                self._entered.push(partial(self._exit_one, path, entered))

    def _exit(self, ending: object) -> None:
        if (error := exception_of(ending)) is None:
            self._entered.close()
        else:
            self._entered.__exit__(type(error), error, error.__traceback__)

    def _exit_one(self, path: str, entered: ExitStack, kind: Any, error: Any, frames: Any) -> None:
        """Returns nothing, so that no middleware can swallow an exception."""
        with self._noting_exception(path, unless=error):
            entered.__exit__(kind, error, frames)

    @contextmanager
    def _noting_exception(self, path: str, unless: BaseException | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if error is not unless:
                self._raised.append((error, path))
            raise
