"""What a fork must not share with its parent, and what a process must send off before it is killed."""

import gc
import logging
import logging.handlers
import os
import pickle
import random
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Queue, SimpleQueue
from typing import Any

from django.core.cache import caches
from django.db import connections

from django_sched import tracing
from django_sched.executors import sessions

_UNSEEDED_BITS = 96  # numpy takes 128 random bits when it is given no seed
_RESTART_THREADS_ON_USE = ("sentry_sdk.",)

_unseeded_numpy: list[Any] = []
_unseeded_random: weakref.WeakSet[random.Random] = weakref.WeakSet()


@contextmanager
def noting_seeds() -> Iterator[None]:
    """Note each `random.Random` that is given no seed. Afterwards it cannot be told from one that was."""

    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        (_unseeded_random.add if a is None else _unseeded_random.discard)(generator)
        python_seed(generator, a, version)

    python_seed = random.Random.seed
    random.Random.seed = seed  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        random.Random.seed = python_seed  # type: ignore[method-assign]


def has_random_generators() -> bool:
    """Whether there is a `random.Random` besides those that Python itself seeds again in a fork."""
    pythons = [vars(random)["_inst"], getattr(vars(tempfile)["_name_sequence"], "_rng", None)]
    return any(
        issubclass(type(item), random.Random)
        and type(item) is not random.SystemRandom
        and item not in pythons
        for item in gc.get_objects()
    )


def before_forks() -> None:
    """Close every connection, empty the log buffers, and note the numpy generators that have no seed."""
    sessions.close_all()
    caches.close_all()
    flush_logs(0)
    if numpy_random := sys.modules.get("numpy.random"):
        for item in gc.get_objects():
            if numpy_random.BitGenerator in type(item).__bases__:
                entropy = getattr(getattr(item, "seed_seq", None), "entropy", None)
                if isinstance(entropy, int) and entropy.bit_length() > _UNSEEDED_BITS:
                    _unseeded_numpy.append(item)


def after_fork() -> None:
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    for generator in _unseeded_numpy:
        generator.state = type(generator)().state
    for generator in _unseeded_random:
        random.Random.seed(generator)
    # The server may close a connection while its worker is idle.
    for database in connections.settings.values():
        database["CONN_HEALTH_CHECKS"] = True
    open_caches()


def open_caches() -> None:
    """Make the cache clients in this context, so that the runs in copies of it share them."""
    with suppress(Exception):
        caches.all()


def threads_lost_in_forks() -> list[str]:
    """The modules whose threads a fork of this process would lack. A trial fork shows which come back."""
    if not (here := _thread_modules()):
        return []
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, pickle.dumps(_thread_modules()))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as answer:
        there = pickle.load(answer)
    os.waitpid(pid, 0)
    return sorted(here - there)


def _thread_modules() -> set[str]:
    """The modules whose code the other threads run."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    modules = [getattr(vars(each).get("_target"), "__module__", None) or each.__module__ for each in others]
    return {module for module in modules if not module.startswith(_RESTART_THREADS_ON_USE)}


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
