"""From a dotted path to the action that it names, if that is allowed."""

import difflib
import inspect
import json
import pkgutil
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import get_commands, load_command_class
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.translation import gettext as _

from django_sched.actions import allowlist
from django_sched.actions.allowlist import trust
from django_sched.actions.commands import Command
from django_sched.actions.kinds import COMMAND_PREFIX, Action, Function, function_of, tasks_library
from django_sched.text.user_input import quoted, tidy

__all__ = [
    "COMMAND_PREFIX",
    "Action",
    "discover",
    "job_modules",
    "load_module",
    "path_of",
    "resolve",
    "trust",
]

_COMMAND = re.compile(r"(?:manage ?: ?|(?:python3? |\./)?manage\.py )([\w-]+)(?: (.+))?", re.IGNORECASE)


# How an action is spelled: "shop.jobs.report" or "manage:clearsessions".


def path_of(function_or_text: Any) -> str:
    """The path to store for a function, a Celery or `django.tasks` task, or typed text."""
    if isinstance(function_or_text, str):
        return _clean(function_or_text)
    function = function_of(function_or_text)
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", None)
    if not callable(function) or not module or not name:
        raise ValidationError(
            _("An action is a function or its dotted path, not a value of type %s.") % type(function).__name__
        )
    if module in ("__main__", "__mp_main__"):
        raise ValidationError(
            _("A worker cannot import %s from a script or shell. Move it to an app's jobs.py.") % name
        )
    if not name.isidentifier():
        raise ValidationError(
            _("A worker cannot import %s. Use a function defined with def at the top level of a module.")
            % f"{module}.{name}"
        )
    return f"{module}.{name}"


def _clean(typed: str) -> str:
    text = tidy(typed)
    if command := _COMMAND.fullmatch(text):
        path = COMMAND_PREFIX + command[1]
        if command[2]:
            raise ValidationError(
                _('Write "%(path)s" as the action, and %(args)s as its arguments.')
                % {"path": path, "args": json.dumps(_words(typed, text, command[2]), ensure_ascii=False)}
            )
        return path
    path = re.sub(r" ?[.:] ?", ".", text.removesuffix("()"))
    parts = path.split(".")
    if len(parts) > 1 and all(part.isidentifier() for part in parts):
        return path
    raise ValidationError(
        _('%s is not an action. Write a dotted path, such as "shop.jobs.report", or "manage:clearsessions".')
        % quoted(text)
    )


def _words(typed: str, text: str, arguments: str) -> list[str]:
    """A command's arguments as a shell would split them."""
    skipped = len(text.removesuffix(arguments).split())
    try:
        return shlex.split(typed)[skipped:]
    except ValueError:
        return arguments.split()


# Importing it, if the allowlist permits both the path and what it turns out to be.


def resolve(path: str, enqueued: bool = False) -> Action:
    """The action at this path, or a ValidationError that says why it cannot run.

    If code has `enqueued` it, it must be a `django.tasks` task, and need not be allowed.
    """
    # Always by position, so that there is one entry: a test may have mocked the job since it was added.
    return _resolve(path, enqueued)


@lru_cache(maxsize=16_384)
def _resolve(path: str, enqueued: bool) -> Action:
    path = path_of(path)
    return _command(path) if path.startswith(COMMAND_PREFIX) else _function(path, enqueued)


@receiver(setting_changed)
def forget(**kwargs: Any) -> None:
    _resolve.cache_clear()


def _command(path: str) -> Action:
    name = path.removeprefix(COMMAND_PREFIX)
    if name not in get_commands():
        raise ValidationError(
            _('There is no management command "%s".') % name + _likely(name, get_commands(), COMMAND_PREFIX)
        )
    allowlist.check(path)
    with _importing(path):
        return Command(path, type(load_command_class(get_commands()[name], name)))


def _function(path: str, enqueued: bool) -> Action:
    try:
        if not enqueued:
            allowlist.check(path)
    except ValidationError:
        _refuse_misspelt_module(path)
        raise
    module_name, _dot, name = path.rpartition(".")
    module = load_module(module_name)
    with _importing(path):
        target = getattr(module, name, None)
        function = function_of(target)  # this makes a lazy Celery task real
    if target is None:
        names = [each for each, value in vars(module).items() if not isinstance(value, ModuleType)]
        raise ValidationError(
            _('%(module)s has no function "%(name)s".') % {"module": module_name, "name": name}
            + _likely(name, names, f"{module_name}.")
        )
    if not callable(function) or inspect.isclass(function):
        raise ValidationError(_("%s is not a function.") % path)
    origin = _origin(function, module_name, name)
    if enqueued:
        if not tasks_library(target):
            raise ValidationError(_("%s is not a django.tasks task.") % path)
    elif not allowlist.is_named(path) and not (allowlist.covers(origin) or allowlist.is_named(origin)):
        raise allowlist.refusal(path, _("It is defined elsewhere, as %s.") % origin)
    if any(_yields(each) for each in (function, inspect.unwrap(function))):
        raise ValidationError(_("%s is a generator: calling it would run none of its code.") % path)
    return Function(path, target)


def _refuse_misspelt_module(path: str) -> None:
    """Name the allowed action that was meant, if the path is in a module like a job module."""
    module, _dot, name = path.rpartition(".")
    package = module.rpartition(".")[0]
    with suppress(ImportError, ValueError):
        # Only in a package that is loaded already, because finding a module imports its package.
        if (package in sys.modules and find_spec(module)) or name.startswith("_"):
            return
    for root in difflib.get_close_matches(module, allowlist.job_roots(), cutoff=0.85):
        if root != module and _resolves(meant := f"{root}.{name}"):
            raise ValidationError(
                _("There is no action %s.") % path + " " + _('Did you mean "%s"?') % meant
            ) from None


def _resolves(path: str) -> bool:
    try:
        resolve(path)
    except ValidationError:
        return False
    return True


def load_module(name: str) -> ModuleType:
    with _importing(name):
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module exists, and something that it imports does not
            missing = str(error.name)
    parent, _dot, last = missing.rpartition(".")
    if hasattr(sys.modules.get(parent), last):
        raise ValidationError(
            _("%s is not a module. An action is a function at the top level of a module.") % missing
        )
    raise ValidationError(_("There is no module %s.") % missing)


@contextmanager
def _importing(name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ValidationError(
            _("%(name)s cannot be imported: %(kind)s: %(error)s")
            % {"name": name, "kind": type(error).__name__, "error": error}
        ) from error


def _origin(function: Any, module: str, name: str) -> str:
    """The path at which the function was defined."""
    # A decorator without functools.wraps hides the function, but holds it in its closure.
    inside, seen = [function], set()
    while inside:
        each = inside.pop()
        if inspect.isfunction(each) and each not in seen:
            if (each.__module__, each.__qualname__) == (module, name):
                return f"{module}.{name}"
            seen.add(each)
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # an empty cell
                    inside.append(cell.cell_contents)
    own_name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{getattr(function, '__module__', None) or 'builtins'}.{own_name}"


def _yields(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _likely(name: str, names: Iterable[str], prefix: str) -> str:
    near = difflib.get_close_matches(name.lower(), [each for each in names if not each.startswith("_")], n=1)
    return " " + _('Did you mean "%s"?') % (prefix + near[0]) if near else ""


# Listing the actions that a project offers.


def job_modules() -> list[str]:
    """The project's jobs, tasks and cron modules and their public submodules, without importing them."""
    return [name for root in allowlist.job_roots() for name in _tree(root)]


def discover() -> list[Action]:
    """Every allowed action that can be listed, by path. What cannot be imported is left out."""
    paths = {COMMAND_PREFIX + name for name in get_commands()}
    modules = job_modules()
    for pattern in allowlist.patterns():
        if wildcard := re.fullmatch(r"([\w.]+)\.\w*[*?\[].*", pattern):
            with suppress(ValidationError):
                load_module(wildcard[1])
                modules += _tree(wildcard[1])
        else:
            paths.add(pattern)
    for name in modules:
        with suppress(ValidationError):
            paths.update(f"{name}.{member}" for member in vars(load_module(name)) if member[0] != "_")
    actions = []
    for path in sorted(paths):
        with suppress(ValidationError):
            actions.append(resolve(path))
    return actions


def _tree(name: str) -> list[str]:
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):  # its parent is not a package
        return []
    return [name, *_submodules(name, spec.submodule_search_locations or [])] if spec else []


def _submodules(package: str, folders: Iterable[str]) -> Iterator[str]:
    folders = list(folders)
    for module in pkgutil.iter_modules(folders):
        if module.name.isidentifier() and not module.name.startswith("_"):
            name = f"{package}.{module.name}"
            yield name
            if module.ispkg:
                yield from _submodules(name, (str(Path(folder, module.name)) for folder in folders))
