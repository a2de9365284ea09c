"""Call a job in the test's own thread and transaction, as nearly as possible as a worker would."""

import asyncio
import contextvars
import io
import sys
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cached_property, partial
from typing import Any, TextIO

from asgiref.sync import async_to_sync
from django.db import DatabaseError, connections, transaction
from django.test import TestCase

from django_sched import actions
from django_sched.actions import allowlist, load_module
from django_sched.actions.kinds import COMMAND_PREFIX, Function
from django_sched.executors.execute import execute, log_failure
from django_sched.executors.messages import Job, Outcome, Output
from django_sched.models import Run
from django_sched.runtime.context import CurrentRun, current_run


def call(job: Job) -> Outcome:
    output = Output()
    progress: dict[str, int | None] = {}

    def on_progress(done: int, total: int | None) -> None:
        progress.update(progress_done=done, progress_total=total)

    on_error = partial(_on_error, sys.stderr)
    with ExitStack() as stack:
        for connection in connections.all(initialized_only=True):
            if connection.in_atomic_block:
                stack.enter_context(_as_if_autocommit(connection))
        stack.enter_context(redirect_stdout(_Tee(sys.stdout, output)))
        stack.enter_context(redirect_stderr(_Tee(sys.stderr, output)))
        # The active time zone and language are context variables, so they end with the job.
        outcome = contextvars.copy_context().run(execute, job, on_progress, on_error, _resolve)
    if progress:
        Run.objects.filter(pk=job.run_id).update(**progress)
    return outcome._replace(output=output.text())


@contextmanager
def _as_if_autocommit(connection: Any) -> Iterator[None]:
    """`on_commit` callbacks run, `durable` blocks are allowed, and a failed query spoils only this job."""
    waiting = len(connection.run_on_commit)
    savepoint: Any = transaction.atomic(connection.alias)
    savepoint._from_testcase = True
    with TestCase.captureOnCommitCallbacks(using=connection.alias, execute=True), savepoint:
        yield
        with suppress(DatabaseError), transaction.mark_for_rollback_on_error(connection.alias):
            connection.cursor().execute("SELECT 1")  # PostgreSQL refuses it once a query has failed
    del connection.run_on_commit[waiting:]


def _on_error(stderr: TextIO, job: Job, error: BaseException) -> None:
    # Ctrl-C, pytest.fail() and the like are meant for the test runner.
    if not isinstance(error, Exception | SystemExit | asyncio.CancelledError):
        raise error
    with redirect_stderr(stderr):  # as in a worker, the traceback is not part of the output
        log_failure(job, error)


def _resolve(path: str, enqueued: bool) -> actions.Action:
    """Looked up afresh, and wherever it was defined, because the test may have put a mock in its place."""
    if not path.startswith(COMMAND_PREFIX):
        if not enqueued:
            allowlist.check(path)
        module, _dot, name = path.rpartition(".")
        if (target := getattr(load_module(module), name, None)) is not None:
            return _InTest(path, target)
    return actions.resolve(path)


class _InTest(Function):
    def finish(self, job: Awaitable[Any]) -> Any:
        """Under `async_to_sync`, the job's queries come back to this thread, and so to its transaction."""
        if run := current_run():
            for name, attribute in vars(CurrentRun).items():
                if isinstance(attribute, cached_property):
                    getattr(run, name)  # from the event loop, it would use another connection

        async def wait() -> Any:
            return await job

        return async_to_sync(wait)()


class _Tee(io.TextIOWrapper):
    """What a job prints is recorded, and still shows in a debugger or a test report."""

    def __init__(self, stream: TextIO, output: Output) -> None:
        super().__init__(io.BytesIO(), "utf-8")
        self._stream, self._output = stream, output

    def write(self, text: str) -> int:
        self._output.add(text.encode(errors="backslashreplace"))
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()
