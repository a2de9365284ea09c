"""Tasks that are declared in code, with `@api.scheduled`.

`find` imports the jobs modules and checks what they declare; it needs no database. `store` then brings the
tasks into line with that, except where a person has changed them.
"""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from types import EllipsisType
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db import DataError, IntegrityError, OperationalError, connections, transaction
from django.db.models import prefetch_related_objects
from django.utils.translation import gettext as _

from django_sched import actions, conf, schedules
from django_sched.actions import load_module
from django_sched.editing import writer
from django_sched.editing.checking import checked_edit, checked_waits, faults, given_name
from django_sched.editing.scheduled import TaskRef, Use, Wait, latest_use, uses
from django_sched.editing.writer import Conflict, Edit, find_tasks, get_calendar, get_task, write
from django_sched.models import Calendar, Declaration, Task, locks
from django_sched.models.database import UNREADABLE, alias, batched, read, writing
from django_sched.models.declaration import completed, edge_values, values_of
from django_sched.models.task import FIELDS, default_overlap
from django_sched.models.validation import parsed_schedule
from django_sched.rules import graph
from django_sched.text.user_input import sentences
from django_sched.vendors import vendor_of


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
    named = [(_name(use), use) for use in uses() if use.module in modules]
    hint = _("It is declared in %s, where no scheduler looks. Move it to a jobs module of one of your apps.")
    found.stray = [(_name(use), hint % use.module) for use in uses() if use.module not in modules]
    names_by_path, counts = defaultdict(list), Counter(name for name, _use in named)
    for name, use in named:
        names_by_path[_path(use.target)].append(name)
    for name, use in named:
        try:
            if counts[name] > 1:
                raise ValidationError(_("Another declaration has this name. Give each its own name=."))
            found.tasks[name] = _checked(name, use, names_by_path)
        except ValidationError as error:
            found.invalid += [(name, text) for text in sentences(error)]
    _put_in_order(found)
    return found


def name_for(function: Any) -> str:
    """The name of the task that runs a function: that of its `@manual` declaration, or else its path."""
    path = actions.path_of(function)
    names = [name for use, name in _manual_uses(path, latest_use()) if use.is_current]
    if len(names) > 1:
        text = _("%(path)s is declared more than once. Name the task to run: %(names)s.")
        raise ValidationError(text % {"path": path, "names": ", ".join(names)})
    return names[0] if names else path


@lru_cache(maxsize=4_096)
def _manual_uses(path: str, latest: Use | None) -> list[tuple[Use, str]]:
    own = [use for use in uses() if _path(use.target) == path]
    return [(use, _name(use)) for use in own if schedules.kind_of(str(use.fields["schedule"])) == "manual"]


def _modules() -> list[str]:
    """The jobs modules, and those that ALLOWED_ACTIONS names."""
    patterns = (re.fullmatch(r"([\w.]+)\.[^.]+", pattern) for pattern in conf.get().allowed_actions)
    return list(dict.fromkeys([*actions.job_modules(), *(match[1] for match in patterns if match)]))


def _path(target: Any) -> str:
    try:
        return actions.path_of(target)
    except ValidationError:  # `_checked` says why
        return repr(target)


def _name(use: Use) -> str:
    with suppress(ValidationError):  # `_checked` says why
        return given_name(use.fields) or _path(use.target)
    return repr(use.fields["name"])


def _checked(name: str, use: Use, names_by_path: dict[str, list[str]]) -> Declared:
    if not use.fields["schedule"]:
        raise ValidationError(_('Give a schedule, as in @api.scheduled("0 2 * * *").'))
    after, source = use.fields.get("after"), use.fields.get("for_each")
    waits = checked_waits([] if after in (None, "") else after)
    arguments = use.fields | {
        "name": given_name(use.fields) or name,
        "action": use.target,
        "after": [replace(wait, task=_prerequisite(wait.task, names_by_path)) for wait in waits],
        "for_each": None if source is None else _prerequisite(source, names_by_path),
        # An @at time is refused once it has passed, unless disabled. A declaration must stay valid then.
        "enabled": False,
    }
    edit = checked_edit(arguments, _always_open)
    edit.task.enabled = FIELDS["enabled"].to_python(use.fields.get("enabled", True))
    return Declared(use.module, values_of(edit.task), {str(wait.task): wait for wait in edit.after or ()})


def _always_open(calendar: Calendar | str) -> Calendar:
    """Stands in for a calendar, which is only looked up when the declaration is stored."""
    return Calendar(name=str(calendar).strip(), weekdays="mon-sun")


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


def _put_in_order(found: Found) -> None:
    prerequisites = {name: task.after for name, task in found.tasks.items()}
    while cycle := graph.find_cycle(prerequisites):
        for name in cycle[1:]:
            del prerequisites[name]
            found.invalid.append((name, _("It is part of a cycle: %s.") % " → ".join(cycle)))
    found.tasks = {name: found.tasks[name] for name in graph.in_order(prerequisites) if name in prerequisites}


# Storing

Stored = dict[str, Declaration]
"""By the name in the code."""


class Locked(str):
    """A problem that passes: another transaction was in the way, so storing again may succeed."""


def store(found: Found) -> list[str]:
    """Store the declarations, and return a sentence for each problem. Nothing unchanged is written.

    It waits only briefly for a lock. That task's sentence is then a `Locked`, and the others are stored.
    """
    text = _("%(name)s was not stored: %(cause)s")
    problems = [
        type(cause)(text % {"name": name, "cause": cause}) for name, cause in _store_all(found).items()
    ]
    text = _("%(name)s is overridden in a way that no longer fits. Edit or reset it. %(cause)s")
    return problems + [
        text % {"name": each.task.name, "cause": cause}
        for each in _read().values()
        if not each.retired and each.overridden_fields()
        for cause in _faults(each.task).values()
    ]


def declared_task(name: str) -> Task | None:
    """The task that the code declares by this name. If no scheduler has stored it yet, this does."""
    if declaration := Declaration.objects.filter(defaults__name=name).first():
        return get_task(declaration.task_id)
    found = find()
    if faults := [text for other, text in found.invalid + found.stray if other == name]:
        raise ValidationError(f"{name}: {faults[0]}")
    if name not in found.tasks:
        return None
    needed = set(graph.reach({other: each.after for other, each in found.tasks.items()}, [name]))
    with writing():
        locks.acquire("release")  # as a scheduler does when it stores them all
        stored = _read()
        for other in [other for other in found.tasks if other in needed and other not in stored]:
            _store(found.tasks[other], stored)
    return stored[name].task


@contextmanager
def rehearsed(found: Found) -> Iterator[dict[str, str]]:
    """Store the declarations, yield the cause of each refusal by name, and then roll back."""
    with writing():
        yield _store_all(found)
        transaction.set_rollback(True, alias())


def reset(task: TaskRef, fields: Collection[str] | EllipsisType = ...) -> list[str]:
    """Give a declared task the code's values again: all, or those of `fields`. Returns those that changed.

    A paused task is resumed only if `fields` names "enabled".
    """
    if fields is None:
        raise ValidationError(_("The fields are None. To reset all of them, leave them out."))
    if fields is not ... and (unknown := set(fields) - {*FIELDS, "after"}):
        raise ValidationError(_("A task has no field %s.") % ", ".join(sorted(unknown)))
    with writing():
        stored = get_task(task)
        if not (declaration := getattr(stored, "declaration", None)):
            raise ValidationError(_("%s is not declared in code.") % stored.name)
        names = [name for name in declaration.overridden_fields() if fields is ... or name in fields]
        if fields is ... and not stored.enabled and "enabled" in names:
            names.remove("enabled")
        values = {**declaration.defaults, "after": declaration.possible_edges()}
        before = _faults(stored)
        _write(stored, {name: values[name] for name in names})
        if new := [cause for name, cause in _faults(get_task(stored)).items() if name not in before]:
            message = _("Nothing was reset, because the task could no longer run. Reset more of it at once.")
            raise ValidationError([message, *new])
    if isinstance(task, Task):
        task.refresh_from_db()
    return names


def _faults(task: Task) -> dict[str, str]:
    return faults(task, read(task.dependencies.all()))


def _read() -> Stored:
    declarations = Declaration.objects.in_bulk()
    tasks = find_tasks(declarations)
    with suppress(*UNREADABLE):  # each task's edges are then read on their own
        prefetch_related_objects(list(tasks.values()), "dependencies")
    prefetch_related_objects([task for task in tasks.values() if task.calendar_id], "calendar")
    for pk, task in tasks.items():
        declarations[pk].task = task
    return {declarations[pk].defaults["name"]: declarations[pk] for pk in tasks}


def _gone(found: Found, stored: Stored) -> Stored:
    """The declarations that the code no longer has. One that is broken, or whose module is, has not gone."""
    named = {*found.tasks, *dict(found.invalid)}
    unknown = tuple(f"{module}." for module in found.unimportable)
    return {
        name: declaration
        for name, declaration in stored.items()
        if not (declaration.retired or name in named or f"{declaration.module}.".startswith(unknown))
    }


def _store_all(found: Found) -> dict[str, str]:
    """Store each change in a savepoint of its own. Returns the cause of each refusal, by name."""
    stored = _read()
    steps = {name: partial(_retire, declaration) for name, declaration in _gone(found, stored).items()}
    steps |= {name: partial(_store, declared, stored) for name, declared in found.tasks.items()}
    return {name: cause for name, step in steps.items() if (cause := _refusal(step))}


def _refusal(step: Callable[[], None]) -> str:
    try:
        step()
    except (OperationalError, IntegrityError, Conflict) as error:
        detail = str(error.__cause__ or error).partition("\n")[0]
        return Locked(_("Another transaction is changing it or its prerequisites (%s).") % detail)
    except ValidationError as error:
        return " ".join(error.messages)
    except DataError as error:
        return str(error)
    return ""


@contextmanager
def _changing(declaration: Declaration | None) -> Iterator[Task]:
    """A savepoint with brief lock waits. Yields a new task, or the declared one locked."""
    with locks.brief_waits():
        task = Task()
        if declaration:
            if not (locked := find_tasks([declaration.pk], locks.for_update(Task.objects.all()))):
                raise Conflict
            task = declaration.task = locked[declaration.pk]
        yield task
        # Otherwise the commit would wait for a prerequisite's lock.
        vendor_of(connections[alias()]).check_constraints()


def _retire(declaration: Declaration) -> None:
    with _changing(declaration) as task:
        declaration.retired, declaration.paused_by_retirement = True, task.enabled
        declaration.save()
        _write(task, {"enabled": False})


def _store(declared: Declared, stored: Stored) -> None:
    edges = {_task_id(name, stored): wait for name, wait in declared.after.items()}
    defaults = {**declared.values, "after": edge_values(edges)}
    declaration, values = stored.get(defaults["name"]) or _adopted(declared), dict(defaults)
    unchanged = declaration and (declaration.module, declaration.defaults) == (declared.module, defaults)
    if declaration and unchanged and not declaration.retired:
        return
    with _changing(declaration) as task:
        if declaration:
            for name in declaration.overridden_fields():
                del values[name]
            if "enabled" not in values and not (task.enabled or task.paused_with or declaration.retired):
                # Record that a person paused it, which would no longer show if the code came to agree.
                writer.pause(Task.objects.filter(pk=task.pk), writer.BY_NAME)
            if declaration.retired:  # it comes back as it was, unless only the code has changed `enabled`
                enabled = task.enabled or declaration.paused_by_retirement
                values["enabled"] = (
                    values["enabled"] if enabled == declaration.defaults["enabled"] else enabled
                )
            if task.paused_with and not task.enabled:
                values.pop("enabled", None)
        _write(task, values)
        declaration = Declaration(task=task, module=declared.module, defaults=defaults)
        declaration.save()
    stored[defaults["name"]] = declaration


def _adopted(declared: Declared) -> Declaration | None:
    """If `run_at` has made a task for this function, a declaration for it. What people changed stays."""
    path = declared.values["action"]
    made = Task.objects.filter(name=path, action=path, schedule="@manual", declaration=None)
    if declared.values["name"] != path or not (task := made.first()):
        return None
    original = Task(name=path, action=path, schedule="@manual", overlap=default_overlap("@manual"))
    return Declaration(task=task, defaults=values_of(original) | {"after": []})


def _task_id(name: str, stored: Stored) -> int:
    if (declaration := stored.get(name)) and not declaration.retired:
        return declaration.task_id
    try:
        return get_task(name).pk
    except Task.DoesNotExist as error:
        raise ValidationError(str(error)) from None


def _write(task: Task, values: dict[str, Any]) -> None:
    """Write values that are in the form of `Declaration.defaults`."""
    if values.get("name", task.name) != task.name and find_tasks([values["name"]]):
        raise ValidationError(_("Another task is named %r. Rename or delete it.") % values["name"])
    fields = {name: _field_value(name, values[name]) for name in FIELDS if name in values}
    trial = copy(task)
    for name, value in fields.items():
        setattr(trial, name, value)
    if trial.calendar_id and fields.keys() & {"calendar", "schedule"}:  # the system checks could not see it
        parsed_schedule(trial)
    after = checked_waits([Wait(**edge) for edge in values["after"]]) if "after" in values else None
    write([Edit(task, fields, after)])


def _field_value(name: str, value: Any) -> Any:
    return get_calendar(value) if name == "calendar" and value else FIELDS[name].to_python(value)


# Exporting and importing. Without its declaration, a task would arrive as one made by hand, and its name
# would block the declared one.

Record = dict[str, Any]
RECORD_TYPES = {"module": str, "defaults": dict, "retired": bool, "paused_by_retirement": bool}


def export_records() -> dict[int, Record]:
    """By task id, with prerequisites by name."""
    found = {row.pk: {key: getattr(row, key) for key in RECORD_TYPES} for row in Declaration.objects.all()}
    ids = {edge["task"] for record in found.values() for edge in record["defaults"]["after"]}
    names = Task.objects.values_list("pk", "name")
    name_of = {pk: name for batch in batched(ids) for pk, name in names.filter(pk__in=batch)}
    return {pk: _rekeyed(record, name_of) for pk, record in found.items()}


def checked_record(record: Any) -> Record:
    def fits(value: Any, types: Mapping[str, Any]) -> bool:
        return isinstance(value, dict) and all(isinstance(value.get(key), types[key]) for key in types)

    if not (
        fits(record, RECORD_TYPES)
        and fits(record["defaults"], {"name": str, "after": list})
        and all(fits(edge, {"task": str, "on_failure": str}) for edge in record["defaults"]["after"])
    ):
        raise ValidationError(_('"declared" is not as `sched export` wrote it.'))
    return {key: record[key] for key in RECORD_TYPES} | {"defaults": completed(record["defaults"])}


def import_records(by_name: Mapping[str, Record]) -> None:
    """Store the declarations of new tasks. One that this database already has is left as it is."""
    if not by_name:
        return
    ids = dict(Task.objects.values_list("name", "pk"))
    taken = {defaults["name"] for defaults in Declaration.objects.values_list("defaults", flat=True)}
    for name, record in by_name.items():
        if record["defaults"]["name"] not in taken:
            declaration = Declaration(task_id=ids[name], **_rekeyed(record, ids))
            declaration.defaults["after"].sort(key=lambda edge: edge["task"])
            declaration.save(force_insert=True)


def _rekeyed(record: Record, keys: Mapping[Any, Any]) -> Record:
    after = [
        edge | {"task": keys[edge["task"]]} for edge in record["defaults"]["after"] if edge["task"] in keys
    ]
    return record | {"defaults": record["defaults"] | {"after": after}}
