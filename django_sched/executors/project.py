"""Sets the project up for workers, as it is set up in the scheduler, and makes it safe to fork.

Importing the settings again is not enough: a test runner, for one, changes the database's name and the
email backend afterwards. So whatever differs from the settings module is carried over.
"""

import gc
import logging
import logging.handlers
import os
import pickle
import random
import runpy
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from types import FunctionType
from typing import Any

import django
from django.conf import ENVIRONMENT_VARIABLE, UserSettingsHolder, global_settings, settings
from django.core.cache import caches
from django.core.exceptions import ValidationError
from django.core.management import BaseCommand, get_commands
from django.db import connections

from django_sched import actions, conf
from django_sched.executors import capture, isolation, wire
from django_sched.runtime import middleware

logger = logging.getLogger("django_sched")


_UNSEEDED_BITS = 96  # numpy takes 128 random bits when it is given no seed
_RESTART_THREADS_ON_USE = ("sentry_sdk.",)

_unseeded_numpy: list[Any] = []
_unseeded_random: weakref.WeakSet[random.Random] = weakref.WeakSet()


@contextmanager
def _noting_seeds() -> Iterator[None]:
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


class SetUpDone(BaseException):
    """Ends the script that `load` runs, once it has reached `runscheduler`."""


_loading = False


def describe(script: str | None = None) -> bytes:
    """What `load` needs. `script` is the `manage.py` that set this process up, if one did."""
    holder = current = vars(settings)["_wrapped"]
    while isinstance(holder, UserSettingsHolder):  # from override_settings() or settings.configure()
        holder = holder.default_settings
    module_name = getattr(holder, "SETTINGS_MODULE", None)
    module = sys.modules.get(module_name or "")
    changed = {}
    for name in dir(current):
        if name.isupper() and name not in ("SETTINGS_MODULE", "DATABASES"):
            value = getattr(current, name)
            if name == "SCHED" or value is not getattr(module, name, getattr(global_settings, name, ...)):
                changed[name] = value
    values = _pickle_each(changed)
    for name in changed.keys() - values.keys():
        logger.warning("Workers will not see the setting %s, because it cannot be pickled.", name)
    # What cannot be pickled here, such as a connection pool's callbacks, comes from the settings module.
    databases = {alias: _pickle_each(config) for alias, config in connections.settings.items()}
    configurations = getattr(sys.modules.get("configurations.importer"), "installed", False)
    return pickle.dumps((os.getcwd(), sys.argv, script, configurations, module_name, values, databases))


def store(description: bytes) -> int:
    """A descriptor for `load`. Settings hold secrets, so they stay out of command lines."""
    descriptor = wire.scratch_file()
    with open(descriptor, "wb", closefd=False) as file:
        file.write(description)
    return descriptor


@_noting_seeds()
def load(descriptor: int) -> None:
    description = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    directory, sys.argv, script, configurations, module_name, values, databases = pickle.loads(description)
    os.chdir(directory)
    if script:
        _run_set_up(script)
    elif configurations:  # django-configurations reads the settings module through an import hook
        import_module("configurations.importer").install()
    if module_name:
        os.environ[ENVIRONMENT_VARIABLE] = module_name
    elif not settings.configured:
        settings.configure()
    for alias, config in databases.items():
        settings.DATABASES.setdefault(alias, {}).update(_unpickle_each(config))
    for name, value in _unpickle_each(values).items():
        setattr(settings, name, value)
    if not script:
        django.setup()


def _run_set_up(script: str) -> None:
    global _loading
    _loading = True
    with suppress(SetUpDone):
        runpy.run_path(script, run_name="__main__")
    _loading = False


def stop_if_loading() -> None:
    """Keep `runscheduler` from starting in a process that runs `manage.py` only for its set-up."""
    if _loading:
        raise SetUpDone


@_noting_seeds()
def preload() -> None:
    """Import what jobs will need, and close every connection that this opened."""
    modules = []
    for name in actions.job_modules():
        with suppress(Exception, SystemExit):  # the runs that need this module will report it
            modules.append(import_module(name))
    # A command is imported afresh for each run, even if a job module has imported it.
    actions.forget()
    for name, app in get_commands().items():
        if app != "django_sched":
            sys.modules.pop(f"{app}.management.commands.{name}", None)
    BaseCommand().create_parser("", "").parse_args([])  # compiles the patterns that every command needs
    for module in modules:
        for member, value in list(vars(module).items()):
            if type(value) is FunctionType and value.__module__ == module.__name__:
                with suppress(ValidationError):
                    # Or each worker's first job waits for it.
                    actions.resolve(f"{module.__name__}.{member}", False)
    for path in conf.get().middleware:
        with suppress(ValidationError):  # likewise
            middleware.load(path)
    import_module("django_sched.db.details")  # what `current_run()` reads through
    for alias in connections:
        with suppress(Exception):  # likewise
            connections[alias]  # imports the driver
    _before_forks()


def can_fork() -> bool:
    """Whether forked workers would have the threads that the project has started. If not, this says so."""
    if "START_METHOD" in getattr(settings, "SCHED", {}) or not (lost := _threads_lost_in_forks()):
        return True
    logger.warning(
        "A thread of %s was started while Django was set up, and a forked worker would lack it. "
        "So each worker starts as a fresh interpreter, which is slower. "
        'To choose for yourself, set SCHED["START_METHOD"].',
        ", ".join(lost),
    )
    capture.flush_logs(1)
    return False


def _pickle_each(values: Mapping[str, Any]) -> dict[str, bytes]:
    pickled = {}
    for name, value in values.items():
        with suppress(Exception):
            pickled[name] = pickle.dumps(value)
    return pickled


def _unpickle_each(pickled: Mapping[str, bytes]) -> dict[str, Any]:
    values = {}
    for name, data in pickled.items():
        try:
            values[name] = pickle.loads(data)
        except Exception as error:
            logger.warning("Workers will not see the setting %s: %s", name, error)
    return values


# What a fork must not share with its parent, and what it lacks.


def has_random_generators() -> bool:
    """Whether there is a `random.Random` besides those that Python itself seeds again in a fork."""
    pythons = [vars(random)["_inst"], getattr(vars(tempfile)["_name_sequence"], "_rng", None)]
    return any(
        issubclass(type(item), random.Random)
        and type(item) is not random.SystemRandom
        and item not in pythons
        for item in gc.get_objects()
    )


def _before_forks() -> None:
    """Close every connection, empty the log buffers, and note the numpy generators that have no seed."""
    isolation.close_connections()
    caches.close_all()
    capture.flush_logs(0)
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


def _threads_lost_in_forks() -> list[str]:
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
