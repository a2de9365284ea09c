"""Send all that jobs print and log down one pipe, which the pool reads, and flush it before a kill."""

import io
import logging
import logging.handlers
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Queue, SimpleQueue
from typing import Any

from django_sched import tracing
from django_sched.executors import wire

if sys.platform != "win32":
    import fcntl
    import termios

_STREAMS = (1, 2)
# The root logger's level while it is lowered to let INFO through. No project would choose this number.
_LOWERED = logging.INFO - 1


class Capture:
    """For a process with one job at a time: all that it and its children write belongs to that job."""

    def __init__(self, pipe: int) -> None:
        os.set_inheritable(pipe, False)
        self._pipe = pipe
        self._inode = os.fstat(pipe).st_ino
        self._console = [os.dup(stream) for stream in _STREAMS]
        for stream in (sys.stdout, sys.stderr):  # log handlers keep these
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
        _redirect([pipe, pipe])
        # Jobs get new ones, because a stream that began on a file goes on believing that it can seek.
        self._stdout, self._stderr = _replace_streams(io.FileIO(stream, "w", False) for stream in _STREAMS)
        self._handler = _capture_logging()

    def is_intact(self) -> bool:
        """Whether standard output and error still lead to the pipe."""
        try:
            return (
                sys.stdout is self._stdout
                and sys.stderr is self._stderr
                and not (self._stdout.closed or self._stderr.closed)
                and os.fstat(1).st_ino == os.fstat(2).st_ino == self._inode
            )
        except (OSError, ValueError):  # closed, or detached
            return False

    def has_unread(self) -> bool:
        """Whether the pool has yet to read some output. Asking here spares the scheduler a system call."""
        return sys.platform != "linux" or any(fcntl.ioctl(self._pipe, termios.FIONREAD, bytes(4)))

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Let the project's console handlers write to the scheduler's console."""
        _redirect(self._console)
        self._handler.setLevel(logging.CRITICAL + 1)
        try:
            yield
        finally:
            self._handler.setLevel(logging.INFO)
            _redirect([self._pipe, self._pipe])


class SharedCapture:
    """For a process with many jobs: Python's streams and logging go to the job in the present context.

    `run_id` gives the id of that job's run. What belongs to no job goes to the scheduler's console.
    """

    def __init__(self, pipe: int, run_id: Callable[[], int | None]) -> None:
        os.set_inheritable(pipe, False)
        self._streams = _replace_streams(_JobStream(stream, pipe, run_id) for stream in _STREAMS)
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            for handler in getattr(logger, "handlers", ()):
                if isinstance(handler, logging.StreamHandler) and (stream := _console_of(handler)):
                    with suppress(AttributeError):  # some look up `sys.stderr` for each record
                        handler.setStream(self._streams[stream - 1])
        _capture_logging().addFilter(lambda record: run_id() is not None)

    def is_intact(self) -> bool:
        return [sys.stdout, sys.stderr] == self._streams and not any(each.closed for each in self._streams)


class _JobStream(io.FileIO):
    def __init__(self, stream: int, pipe: int, run_id: Callable[[], int | None]) -> None:
        super().__init__(stream, "w", closefd=False)
        self._pipe, self._run_id = pipe, run_id

    def seekable(self) -> bool:
        return False

    def isatty(self) -> bool:
        return False

    def write(self, data: Any) -> int:
        if (run_id := self._run_id()) is None:
            return super().write(data)
        wire.write_tagged(self._pipe, run_id, data := bytes(data))
        return len(data)


def _replace_streams(files: Iterable[io.FileIO]) -> "list[io.TextIOWrapper[io.FileIO]]":
    streams = [io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True) for file in files]
    sys.stdout, sys.stderr = streams
    return streams


def _redirect(targets: list[int]) -> None:
    for target, stream in zip(targets, _STREAMS, strict=True):
        os.dup2(target, stream)


def _capture_logging() -> logging.Handler:
    """Make a handler that prints the records that none of the project's own handlers prints.

    It is attached to no logger, because a handler on the root would make `logging.basicConfig` do nothing.
    """
    capture = logging.StreamHandler(sys.stderr)
    capture.setLevel(logging.INFO)
    capture.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
    configured, call_handlers = logging.root.level, logging.Logger.callHandlers

    def call_handlers_and_capture(logger: logging.Logger, record: logging.LogRecord) -> None:
        # The project's handlers get no more than they did before the level was lowered.
        wanted = record.levelno >= configured or logger.getEffectiveLevel() != _LOWERED
        if wanted:
            call_handlers(logger, record)
        if record.levelno >= capture.level and not (wanted and _is_printed(logger, record)):
            capture.handle(record)

    logging.Logger.callHandlers = call_handlers_and_capture  # type: ignore[method-assign,assignment]
    logging.lastResort = logging.NullHandler()
    if configured > logging.INFO:
        logging.root.setLevel(_LOWERED)
    return capture


def _is_printed(logger: logging.Logger | None, record: logging.LogRecord) -> bool:
    while logger:
        if any(_prints(handler, record) for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


def _prints(handler: logging.Handler, record: logging.LogRecord) -> bool:
    return bool(_console_of(handler) and record.levelno >= handler.level and handler.filter(record))


def _console_of(handler: Any) -> int | None:
    """The descriptor of the standard stream that the handler writes to, if it does."""
    try:
        descriptor: int = handler.stream.fileno()
    except (AttributeError, OSError, ValueError):
        return None
    return descriptor if descriptor in _STREAMS else None


def flush(seconds: float) -> None:
    """Send the log records and traces that are waiting, in about this long."""
    flush_logs(seconds / 2)
    tracing.flush(seconds / 2)


def flush_logs(seconds: float) -> None:
    """Wait this long for any `QueueListener` to catch up, and then flush every handler."""
    deadline = time.monotonic() + seconds
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    for handler in [handler for logger in loggers for handler in getattr(logger, "handlers", ())]:
        if isinstance(handler, logging.handlers.QueueHandler):
            while _has_records(handler.queue) and time.monotonic() < deadline:
                time.sleep(0.005)
    # As `logging.shutdown` does, but without closing them. The newest may feed older ones.
    for reference in vars(logging)["_handlerList"][::-1]:
        with suppress(Exception):
            reference().flush()


def _has_records(queue: Any) -> bool:
    if isinstance(queue, Queue):
        return queue.unfinished_tasks > 0
    return isinstance(queue, SimpleQueue) and not queue.empty()
