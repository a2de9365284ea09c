"""The exceptions that end a job early without being errors. `except Exception` catches none of them."""

from datetime import timedelta

from django.core.exceptions import ValidationError

from django_sched.text.durations import parse_duration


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
    if not isinstance(ending, BaseException) or (isinstance(ending, SystemExit) and ending.code in (0, None)):
        return None
    if isinstance(ending, BaseExceptionGroup):  # as from an asyncio.TaskGroup
        requests, errors = ending.split((Snooze, Skip))
        if requests and not errors:
            return exception_of(requests.exceptions[0])
    return ending
