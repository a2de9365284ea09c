"""Runs that are executed by Celery or by a `django.tasks` back end, and the back ends that send them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string
from django.utils.translation import gettext as _

from django_sched import conf

# Name: (class, the extra that installs its library, its options).
BACKENDS = {
    "celery": ("django_sched.remote.celery.CeleryBackend", "celery", ("APP", "QUEUE")),
    "django_tasks": ("django_sched.remote.django_tasks.TasksBackend", "tasks", ("ALIAS", "QUEUE")),
}


class Backend(Protocol):
    def connect(self) -> AbstractContextManager[Callable[[str], object]]:
        """Gives the function that sends one message, given the executor's name."""


def load_backend(name: str, entry: Mapping[str, Any]) -> Backend:
    """Raises `ImproperlyConfigured` if the entry cannot be used. Connects to nothing."""
    try:
        return _load(name, entry)
    except Exception as error:  # the project's own modules are imported here, and may raise anything
        cause = error if isinstance(error, ImproperlyConfigured) else f"{type(error).__name__}: {error}"
        raise ImproperlyConfigured(f'SCHED["EXECUTORS"]["{name}"]: {cause}') from error


def _load(name: str, entry: Mapping[str, Any]) -> Backend:
    if name in ("", conf.LOCAL_EXECUTOR):
        raise ImproperlyConfigured(_("This name always means the scheduler's own pool. Choose another."))
    options = dict(entry)
    kind = str(options.pop("BACKEND", "")).strip().lower().replace(".", "_").replace("-", "_")
    if kind not in BACKENDS:
        raise ImproperlyConfigured(_('Set "BACKEND" to "shared", "process", "celery" or "django_tasks".'))
    path, extra, known = BACKENDS[kind]
    for key, value in options.items():
        if key not in known:
            raise ImproperlyConfigured(
                _("There is no option %(key)r. Choose from: %(known)s.")
                % {"key": key, "known": ", ".join(known)}
            )
        if not isinstance(value, str | None):
            raise ImproperlyConfigured(_('"%s" must be text.') % key)
    try:
        backend_class: Callable[..., Backend] = import_string(path)
    except ModuleNotFoundError as error:
        raise ImproperlyConfigured(
            _("%(error)s. Install django-runscheduler[%(extra)s].") % {"error": error, "extra": extra}
        ) from error
    return backend_class(**{key.lower(): value for key, value in options.items() if value})
