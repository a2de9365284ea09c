"""Bring the tasks into line with the code, except where a person has changed them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from types import EllipsisType
from typing import Any

from django.core.exceptions import ValidationError
from django.db import DataError, IntegrityError, OperationalError, connections, transaction
from django.db.models import prefetch_related_objects
from django.utils.translation import gettext as _

from django_sched.declarations.finding import Declared, Found
from django_sched.editing.scheduled import TaskRef, Wait
from django_sched.editing.writer import (
    Conflict,
    Edit,
    checked_waits,
    find_tasks,
    get_calendar,
    get_task,
    write,
)
from django_sched.models import Declaration, Task, locks, pauses
from django_sched.models.database import UNREADABLE, alias, read, writing
from django_sched.models.declaration import completed, edge_values
from django_sched.models.task import FIELDS
from django_sched.models.validation import faults, parsed_schedule

Stored = dict[str, Declaration]
"""By the name in the code."""


class Locked(str):
    """A problem that passes: another transaction was in the way, so storing again may succeed."""


def store(found: Found) -> list[str]:
    """Store the declarations, and return a sentence for each problem. Nothing unchanged is written.

    It waits only briefly for a lock. That task's sentence is then a `Locked`, and the others are stored.
    """
    stored, problems = _read(), []
    if not _is_stored(found, stored):
        text = _("%(name)s was not stored: %(cause)s")
        problems = [
            type(cause)(text % {"name": name, "cause": cause}) for name, cause in _store_all(found).items()
        ]
        stored = _read()
    text = _("%(name)s is overridden in a way that no longer fits. Edit or reset it. %(cause)s")
    return problems + [
        text % {"name": each.task.name, "cause": cause}
        for each in stored.values()
        if not each.retired and each.overridden_fields()
        for cause in faults(each.task, read(each.task.dependencies.all())).values()
    ]


@contextmanager
def rehearsed(found: Found) -> Iterator[dict[str, str]]:
    """Store the declarations, yield the cause of each refusal by name, and then roll back."""
    with writing():
        yield {} if _is_stored(found, _read()) else _store_all(found)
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
        _write(stored, {name: values[name] for name in names})
    if isinstance(task, Task):
        task.refresh_from_db()
    return names


def _read() -> Stored:
    declarations = Declaration.objects.in_bulk()
    tasks = find_tasks(declarations)
    with suppress(*UNREADABLE):  # each task's edges are then read on their own
        prefetch_related_objects(list(tasks.values()), "dependencies")
    prefetch_related_objects([task for task in tasks.values() if task.calendar_id], "calendar")
    for pk, task in tasks.items():
        declarations[pk].task = task
    return {declarations[pk].defaults["name"]: declarations[pk] for pk in tasks}


def _is_stored(found: Found, stored: Stored) -> bool:
    try:
        return not _gone(found, stored) and all(
            _matches(declared, stored) for declared in found.tasks.values()
        )
    except ValidationError:
        return False


def _matches(declared: Declared, stored: Stored) -> bool:
    declaration = stored.get(declared.values["name"])
    if not declaration or declaration.retired:
        return False
    return (declaration.module, declaration.defaults) == (declared.module, _defaults(declared, stored))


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
    with writing():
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
        if (connection := connections[alias()]).vendor == "postgresql":
            connection.check_constraints()  # or the commit would wait for a prerequisite's lock


def _retire(declaration: Declaration) -> None:
    with _changing(declaration) as task:
        declaration.retired, declaration.paused_by_retirement = True, task.enabled
        declaration.save()
        _write(task, {"enabled": False})


def _store(declared: Declared, stored: Stored) -> None:
    if _matches(declared, stored):
        return
    defaults = _defaults(declared, stored)
    declaration, values = stored.get(defaults["name"]), dict(defaults)
    with _changing(declaration) as task:
        if declaration:
            declaration.defaults = completed(declaration.defaults)  # old code may have run since `migrate`
            for name in declaration.overridden_fields():
                del values[name]
            if "enabled" not in values and not (task.enabled or task.paused_with or declaration.retired):
                # Note that a person paused it, which would no longer show if the code came to agree.
                pauses.pause(Task.objects.filter(pk=task.pk), pauses.NAME)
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


def _defaults(declared: Declared, stored: Stored) -> dict[str, Any]:
    edges = {_task_id(name, stored): wait for name, wait in declared.after.items()}
    return {**declared.values, "after": edge_values(edges)}


def _task_id(name: str, stored: Stored) -> int:
    declaration = stored.get(name)
    return declaration.task_id if declaration and not declaration.retired else _named(name).pk


def _named(name: str) -> Task:
    try:
        return get_task(name)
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
