"""How an action is spelled: "shop.jobs.report" or "manage:clearsessions"."""

import json
import re
import shlex
from typing import Any

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.actions.libraries import function_of
from django_sched.text.user_input import quoted, tidy

COMMAND_PREFIX = "manage:"

_COMMAND = re.compile(r"(?:manage ?: ?|(?:python3? |\./)?manage\.py )([\w-]+)(?: (.+))?", re.IGNORECASE)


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
