"""Import the jobs modules and check what they declare. Needs no database."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import actions, conf
from django_sched.actions.loading import load_module
from django_sched.editing.scheduled import Note, Wait, notes
from django_sched.editing.writer import checked_waits, fanned_out, fill, given_name
from django_sched.models import Calendar, Task
from django_sched.models.declaration import values_of
from django_sched.models.task import FIELDS, default_overlap
from django_sched.models.validation import check_edges
from django_sched.rules import graph


class Declared(NamedTuple):
    module: str
    values: dict[str, Any]
    after: dict[str, Wait]
    """By the prerequisite's name."""


@dataclass
class Found:
    tasks: dict[str, Declared] = field(default_factory=dict)
    """The valid declarations by name, prerequisites first."""
    invalid: list[tuple[str, str]] = field(default_factory=list)
    """(name, what is wrong)"""
    unimportable: dict[str, str] = field(default_factory=dict)
    """Why, by module."""
    stray: list[tuple[str, str]] = field(default_factory=list)
    """Like `invalid`, but it depends on what this process happens to have imported."""

    @property
    def problems(self) -> list[str]:
        return [*self.unimportable.values(), *(f"{name}: {text}" for name, text in self.invalid)]

    @property
    def digest(self) -> str:
        content = [self.tasks, sorted(self.unimportable), sorted(name for name, _text in self.invalid)]
        return hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode()).hexdigest()


def find() -> Found:
    found, modules = Found(), _modules()
    for module in modules:
        try:
            load_module(module)
        except ValidationError as error:
            if error.__cause__:  # otherwise there is no such module
                found.unimportable[module] = error.messages[0]
    named = [(_name(note), note) for note in notes() if note.module in modules]
    hint = _("It is declared in %s, where no scheduler looks. Move it to a jobs module of one of your apps.")
    found.stray = [(_name(note), hint % note.module) for note in notes() if note.module not in modules]
    names_by_path, uses = defaultdict(list), Counter(name for name, _note in named)
    for name, note in named:
        names_by_path[_path(note.target)].append(name)
    for name, note in named:
        try:
            if uses[name] > 1:
                raise ValidationError(_("Another declaration has this name. Give each its own name=."))
            after = _after(note, names_by_path)
            found.tasks[name] = Declared(note.module, _values(name, note, after), after)
        except ValidationError as error:
            found.invalid += [(name, text) for text in _sentences(error)]
    _put_in_order(found)
    return found


def _modules() -> list[str]:
    """The jobs modules, and those that ALLOWED_ACTIONS names."""
    patterns = (re.fullmatch(r"([\w.]+)\.[^.]+", pattern) for pattern in conf.get().allowed_actions)
    return list(dict.fromkeys([*actions.job_modules(), *(match[1] for match in patterns if match)]))


def _path(target: Any) -> str:
    try:
        return actions.path_of(target)
    except ValidationError:  # `fill` says why
        return repr(target)


def _name(note: Note) -> str:
    with suppress(ValidationError):  # `_values` says why
        return given_name(note.fields) or _path(note.target)
    return repr(note.fields["name"])


def _values(name: str, note: Note, after: dict[str, Wait]) -> dict[str, Any]:
    if not note.fields["schedule"]:
        raise ValidationError(_('Give a schedule, as in @api.scheduled("0 2 * * *").'))
    task = Task()
    fields = {key: value for key, value in note.fields.items() if key != "for_each"}
    fill(task, {**fields, "name": given_name(fields) or name, "action": note.target}, _always_open)
    task.fans_out = any(wait.for_each for wait in after.values())
    # An @at time is refused once it has passed, unless disabled. A declaration must stay valid after that.
    enabled, task.enabled = FIELDS["enabled"].to_python(task.enabled), False
    task.clean_fields()
    task.enabled, task.overlap = enabled, task.overlap or default_overlap(task.schedule)
    return values_of(task)


def _always_open(calendar: Calendar | str) -> Calendar:
    """Stands in for a calendar, which is only looked up when the declaration is stored."""
    return Calendar(name=str(calendar).strip(), weekdays="mon-sun")


def _after(note: Note, names_by_path: dict[str, list[str]]) -> dict[str, Wait]:
    waits = {}
    for wait in checked_waits([] if note.after in (None, "") else note.after):
        name = _prerequisite(wait.task, names_by_path)
        if name in waits:
            raise ValidationError(_("%s is listed twice.") % name)
        waits[name] = replace(wait, task=name)
    if (source := note.fields.get("for_each")) is not None:
        name = _prerequisite(source, names_by_path)
        waits = {str(wait.task): wait for wait in fanned_out(waits.values(), name, [name])}
    check_edges(note.fields["schedule"], waits.values())
    return waits


def _prerequisite(task: Any, names_by_path: dict[str, list[str]]) -> str:
    if isinstance(task, str):
        return task.strip()
    names = names_by_path.get(_path(task), [])
    if len(names) > 1:
        raise ValidationError(
            _("%(path)s is declared more than once. Name the one to wait for: %(names)s.")
            % {"path": _path(task), "names": ", ".join(names)}
        )
    if not names:
        raise ValidationError(_("%s is neither a task's name nor a scheduled function.") % _path(task))
    return names[0]


def _sentences(error: ValidationError) -> list[str]:
    if not hasattr(error, "error_dict"):
        return error.messages
    return [f"{name}: {text}" for name, texts in error.message_dict.items() for text in texts]


def _put_in_order(found: Found) -> None:
    prerequisites = {name: task.after for name, task in found.tasks.items()}
    while cycle := graph.find_cycle(prerequisites):
        for name in cycle[1:]:
            del prerequisites[name]
            found.invalid.append((name, _("It is part of a cycle: %s.") % " → ".join(cycle)))
    found.tasks = {name: found.tasks[name] for name in graph.in_order(prerequisites) if name in prerequisites}
