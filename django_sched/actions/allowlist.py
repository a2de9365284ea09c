"""Which paths may run. Nothing here imports the code that a path names."""

import os
import sys
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import django
from django.apps import AppConfig, apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.management import get_commands
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.actions.kinds import COMMAND_PREFIX

JOB_MODULES = ("jobs", "tasks", "cron")

_trusted: set[str] = set()


def trust(path: str) -> None:
    """Allow exactly this path in this process, as an entry of ALLOWED_ACTIONS would."""
    _trusted.add(path)


def patterns() -> list[str]:
    return [*conf.get().allowed_actions, *_trusted]


def is_named(path: str) -> bool:
    """Whether the project allows this very path, whatever it turns out to be."""
    return path in _trusted or path in conf.get().allowed_actions


def covers(path: str) -> bool:
    """Whether the path lies in the project's own jobs or commands, or matches a pattern."""
    if any(fnmatchcase(path, pattern) for pattern in conf.get().allowed_actions):
        return True
    if path.startswith(COMMAND_PREFIX):
        name = path.removeprefix(COMMAND_PREFIX)
        return name == "clearsessions" or get_commands().get(name) in own_apps()
    return path.startswith(tuple(f"{root}." for root in job_roots()))


def check(path: str) -> None:
    if is_named(path):
        return
    if any(part.startswith("_") for part in path.split(".")):
        raise refusal(path, _("Its name is private."))
    if covers(path):
        return
    if path.startswith(COMMAND_PREFIX):
        raise refusal(path, _("It is not a command of one of the project's own apps."))
    raise refusal(path, _("It is not in a jobs, tasks or cron module of one of the project's own apps."))


def refusal(path: str, cause: str) -> ValidationError:
    return ValidationError(
        _("%(path)s is not allowed. %(cause)s To allow it, add to the settings: %(line)s")
        % {"path": path, "cause": cause, "line": f'SCHED = {{"ALLOWED_ACTIONS": ["{path}"]}}'},
        code="not_allowed",
    )


def job_roots() -> list[str]:
    """The modules whose functions may run by default, whether or not they exist."""
    packages = dict.fromkeys([*own_apps(), *_settings_packages()])
    return [f"{package}.{name}" for package in packages for name in JOB_MODULES]


def own_apps() -> list[str]:
    project = _settings_packages()[:1]
    return [app.name for app in apps.get_app_configs() if _is_own(app, project)]


def _is_own(app: AppConfig, project: list[str]) -> bool:
    top = app.name.partition(".")[0]
    if top in ("django", "django_sched"):
        return False
    return top in project or not _is_installed(app.path, sys.prefix, sys.base_prefix)


@cache  # listing the actions asks this for each app and each name in each jobs module
def _is_installed(path: str, prefix: str, base_prefix: str) -> bool:
    folder = Path(path)
    if {"site-packages", "dist-packages"} & set(folder.parts):
        return True
    if folder.is_relative_to(Path(django.__file__).parent.parent):  # pip install --target
        return True
    # "pip install -e git+..." clones to a virtualenv's src/NAME. Elsewhere, /usr/src/app is a project.
    return prefix != base_prefix and Path(prefix, "src") in folder.parent.parents


def _settings_packages() -> list[str]:
    """The packages around the settings module, outermost first; none for a lone settings.py."""
    # override_settings() hides SETTINGS_MODULE, and settings.configure() has none.
    module = getattr(settings, "SETTINGS_MODULE", None) or os.environ.get("DJANGO_SETTINGS_MODULE", "")
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]
