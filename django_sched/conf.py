"""`settings.SCHED`, typed and read once."""

import difflib
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.text.durations import parse_duration

LOCAL_EXECUTOR = "default"
SHARED_EXECUTOR = "shared"
LOCAL_BACKENDS = {"shared": {"CONCURRENCY": 1000, "THREADS": 32}, "process": {"WORKERS": 2}}
"""The kinds of executor that run jobs in the scheduler's own processes, with their options' defaults."""


class Rate(NamedTuple):
    """At most this many starts in any period of this length."""

    starts: int
    seconds: float


@dataclass(frozen=True)
class AlertUrl:
    url: str = field(repr=False)
    tags: tuple[str, ...] = ()
    """It is for the tasks that have one of these. Without any, it is for all."""


@dataclass(frozen=True)
class Settings:
    workers: int = 8
    min_interval: timedelta = timedelta(seconds=30)
    allowed_actions: tuple[str, ...] = ()
    middleware: tuple[str, ...] = ()
    kill_grace: timedelta = timedelta(seconds=5)
    shutdown_grace: timedelta | None = None
    lease: timedelta = timedelta(seconds=10)
    keep_runs: timedelta | None = timedelta(days=30)
    keep_runs_per_task: int | None = 10_000
    group_limits: Mapping[str, int] = field(default_factory=dict)
    rate_limits: Mapping[str, Rate] = field(default_factory=dict)
    executors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    alerts: bool = True
    alert_urls: tuple[AlertUrl, ...] = ()
    metrics_token: str = field(default="", repr=False)
    # On macOS, system libraries can crash in a process that was forked without exec.
    start_method: str = "spawn" if sys.platform == "darwin" else "forkserver"

    @property
    def remote_executors(self) -> Mapping[str, Mapping[str, Any]]:
        """The entries of `executors` that send runs to other processes."""
        return {name: entry for name, entry in self.executors.items() if not _is_local(entry)}

    @property
    def local_executors(self) -> Mapping[str, Mapping[str, Any]]:
        """The scheduler's own pools besides the default one, with all their options."""
        entries = {SHARED_EXECUTOR: _executor(SHARED_EXECUTOR, {"BACKEND": "shared"}), **self.executors}
        return {name: entry for name, entry in entries.items() if _is_local(entry)}

    @property
    def limited_groups(self) -> list[str]:
        return [*{**self.group_limits, **self.rate_limits}]

    @property
    def executor_names(self) -> list[str]:
        """Every name that a task's `executor` may have."""
        return sorted({LOCAL_EXECUTOR, SHARED_EXECUTOR, *self.executors})


def _count(value: Any) -> int:
    if isinstance(value, str) and value.strip().isdecimal():  # as read from the environment
        value = int(value)
    if type(value) is not int or value < 1:
        raise ValidationError(_("Use a whole number of at least 1."))
    return value


def _positive_duration(value: Any) -> timedelta:
    if not (duration := parse_duration(value)):
        raise ValidationError(_("Use a duration above zero."))
    return duration


def _lease(value: Any) -> timedelta:
    if (duration := parse_duration(value)) < timedelta(seconds=1):
        raise ValidationError(_("Use at least 1s."))
    return duration


def _rate(value: Any) -> Rate:
    if not (found := re.fullmatch(r"\s*(\d{1,9})\s*/\s*([\d.]*)\s*([a-zA-Z].*)", str(value), re.ASCII)):
        raise ValidationError(_('%r is not a rate, such as "5/s", "100/m" or "10/2s".') % (value,))
    return Rate(_count(found[1]), _positive_duration((found[2] or "1") + found[3]).total_seconds())


def _patterns(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set) or not all(isinstance(item, str) for item in value):
        raise ValidationError(_('Use a list of patterns, such as ["shop.reports.*"].'))
    return tuple(value)


def _paths(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValidationError(_('Use a list of dotted paths, such as ["shop.middleware.tenant"].'))
    return tuple(value)


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValidationError(_("Use True or False."))
    return value


def _token(value: Any) -> str:
    if not isinstance(value, str | None):
        raise ValidationError(_("Use a long random string."))
    return (value or "").strip()


def _alert_urls(value: Any) -> tuple[AlertUrl, ...]:
    """The URLs are secrets, so no message quotes any part of an entry."""
    if not isinstance(value, list | tuple):
        raise ValidationError(_('Use a list of URLs, or of {"URL": ..., "TAGS": [...]}.'))
    return tuple(_alert_url(number, entry) for number, entry in enumerate(value))


def _alert_url(number: int, typed: Any) -> AlertUrl:
    entry = typed if isinstance(typed, Mapping) else {"URL": typed}
    url, tags = entry.get("URL"), entry.get("TAGS", ())
    if not (isinstance(url, str) and url.strip()) or entry.keys() - {"URL", "TAGS"}:
        raise ValidationError(_('Entry %d is neither a URL nor {"URL": ..., "TAGS": [...]}.') % number)
    is_list = isinstance(tags, list | tuple | set) and all(
        isinstance(tag, str) and tag.strip() for tag in tags
    )
    if "TAGS" in entry and not (is_list and tags):
        raise ValidationError(
            _("The TAGS of entry %d are a list of tags. For all tasks, leave them out.") % number
        )
    return AlertUrl(url.strip(), tuple(sorted({tag.strip() for tag in tags})))


def _start_method(value: Any) -> str:
    if value not in ("forkserver", "spawn"):
        raise ValidationError(_('Use "forkserver" or "spawn".'))
    return str(value)


def _by_name(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise ValidationError(_("Use a dict whose keys are names."))
    return dict(value)


def _is_local(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("BACKEND")).strip().lower() in LOCAL_BACKENDS


def _executors(value: Any) -> dict[str, Any]:
    return {name: _executor(name, _by_name(entry)) for name, entry in _by_name(value).items()}


def _executor(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    """A local executor's entry, with its defaults. A remote one is checked when its back end is loaded."""
    if not _is_local(entry):
        return entry
    if name in ("", LOCAL_EXECUTOR):
        raise ValidationError(_('"%s" always means the default pool. Choose another name.') % name)
    backend = entry.pop("BACKEND").strip().lower()
    options = dict(LOCAL_BACKENDS[backend])
    for key, value in entry.items():
        if key not in options:
            raise ValidationError(
                _('"%(name)s" has no option %(key)r. Choose from: %(known)s.')
                % {"name": name, "key": key, "known": ", ".join(options)}
            )
        try:
            options[key] = _count(value)
        except ValidationError as error:
            raise ValidationError(f'"{name}", {key}: {error.messages[0]}') from None
    if any(count > limits.JOBS_AT_ONCE for count in options.values()):
        raise ValidationError(
            _('"%(name)s" can run at most %(count)d jobs at once.')
            % {"name": name, "count": limits.JOBS_AT_ONCE}
        )
    return {"BACKEND": backend, **options}


def _each(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: {name: read(item) for name, item in _by_name(value).items()}


def _optional(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else read(value)


READERS: dict[str, Callable[[Any], Any]] = {
    "WORKERS": _count,
    "MIN_INTERVAL": _positive_duration,
    "ALLOWED_ACTIONS": _patterns,
    "MIDDLEWARE": _paths,
    "KILL_GRACE": parse_duration,
    "SHUTDOWN_GRACE": _optional(parse_duration),
    "LEASE": _lease,
    "KEEP_RUNS": _optional(_positive_duration),
    "KEEP_RUNS_PER_TASK": _optional(_count),
    "GROUP_LIMITS": _each(_count),
    "RATE_LIMITS": _each(_rate),
    "EXECUTORS": _executors,
    "ALERTS": _switch,
    "ALERT_URLS": _alert_urls,
    "METRICS_TOKEN": _token,
    "START_METHOD": _start_method,
}


def read(raw: object) -> tuple[Settings, list[str]]:
    """The settings, and a sentence for each entry that could not be used."""
    if not isinstance(raw, Mapping):
        return Settings(), [_("SCHED must be a dict.")]
    values, problems = {}, []
    for key, value in raw.items():
        if key not in READERS:
            likely = difflib.get_close_matches(str(key).upper(), READERS, n=1) or READERS
            problems.append(
                _("SCHED has no setting %(key)r. Did you mean %(likely)s?")
                % {"key": key, "likely": ", ".join(likely)}
            )
            continue
        try:
            values[key.lower()] = READERS[key](value)
        except ValidationError as error:
            problems.append(f'SCHED["{key}"]: {error.messages[0]}')
    return Settings(**values), problems


@cache
def get() -> Settings:
    values, problems = read(getattr(settings, "SCHED", {}))
    if problems:
        raise ImproperlyConfigured(" ".join(problems))
    return values


@receiver(setting_changed)
def _forget(*, setting: str, **kwargs: Any) -> None:
    if setting == "SCHED":
        get.cache_clear()
