"""Finds and writes tasks with their edges, for the API, declarations, imports and the admin.

A write locks only the tasks that it changes. It takes the graph's lock only to give an existing task a new
prerequisite: nothing can depend on a task that is not committed yet, so a new one cannot close a cycle.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from django.core.exceptions import ValidationError
from django.db import IntegrityError, connections, models
from django.db.models import Q, QuerySet
from django.utils.translation import gettext as _

from django_sched.actions import path_of
from django_sched.actions.kinds import function_of
from django_sched.editing.scheduled import TaskRef, Wait
from django_sched.models import Calendar, Dependency, Run, Task, dependency, locks
from django_sched.models.command import notify
from django_sched.models.database import alias, batched, read, upsert, utcnow, writing
from django_sched.models.dependency import EDGE_FIELDS
from django_sched.models.fields import StorageCheck
from django_sched.models.task import FIELDS
from django_sched.text.user_input import as_text, quoted

BATCH_ROWS = 1_000
BATCH_BYTES = 1_000_000
"""Well below MySQL's `max_allowed_packet`, even after escaping."""
LONG_FIELDS = [name for name, each in FIELDS.items() if isinstance(each, models.TextField | models.JSONField)]
NAMES_SHOWN = 20

Edges = dict[int, dict[int, Dependency]]
"""By task id, then by prerequisite id."""


class Conflict(ValidationError):
    """A concurrent transaction got in the way. Reading and writing again may succeed."""

    def __init__(self) -> None:
        super().__init__(_("Someone else has just added or deleted one of these tasks. Try again."))


@dataclass
class Edit:
    task: Task
    """As it is stored, or a new one that is not saved."""
    values: Mapping[str, Any] = field(default_factory=dict)
    """The checked values to give it."""
    after: Collection[Wait] | None = None
    """Checked prerequisites to replace its own, or None to keep them."""

    @cached_property
    def changed_fields(self) -> list[str]:
        """The fields to write. It is worked out once, before the task is given its new values."""
        return [
            name
            for name, value in self.values.items()
            if name in self.task.unreadable or not _same(self.task, name, value)
        ]


def _same(task: Task, name: str, theirs: Any) -> bool:
    if name == "calendar":  # by id, which needs no query
        return bool(task.calendar_id == (theirs and theirs.pk))
    ours = getattr(task, name)
    if ours and isinstance(ours, list | dict):  # in Python, [1] == [True]
        return json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True)
    return bool(ours == theirs)


def get_task(task: TaskRef) -> Task:
    """The stored task for a `Task`, an id, a name or a function. Raises `Task.DoesNotExist`."""
    return get_tasks([task])[0]


def get_tasks(tasks: Iterable[TaskRef] | TaskRef) -> list[Task]:
    """The same for several, or one, with a query for each batch."""
    several = tasks if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
    keys = [task_key(task) for task in several]
    found = find_tasks(keys)
    for key in keys:
        if key not in found:
            hint = _(
                "Declared tasks are stored by runscheduler, or in a test by testing.load_declarations()."
            )
            text = _("There is no task %r.") % (key,)
            raise Task.DoesNotExist(f"{text} {hint}" if isinstance(key, str) else text)
    return [found[key] for key in keys]


def find_tasks(keys: Collection[Any], among: QuerySet[Task] | None = None) -> dict[Any, Task]:
    """The tasks that have these ids or exact names, by id or name."""
    tasks, check = Task.objects.all() if among is None else among, StorageCheck()
    ids = {key for key in keys if isinstance(key, int) and 0 < key < 2**63}
    names = {key for key in keys if isinstance(key, str) and key and not check.problem(key)}
    return {
        getattr(task, column): task
        for column, values in (("pk", ids), ("name", names))
        for batch in batched(values)
        for task in read(tasks.filter(**{f"{column}__in": batch}))
    }


def task_key(task: Any) -> Any:
    """The id or name by which `find_tasks` finds a `Task`, an id, a name or a function."""
    if is_function(task):
        return _name_of_function(path_of(task))
    if isinstance(task, Task):
        return task.pk or task.name
    if task is None or (isinstance(task, int) and not isinstance(task, bool)):
        return task
    return (as_text(task) if isinstance(task, str) else str(task)).strip()


def is_function(task: object) -> bool:
    return not isinstance(task, str | Task) and callable(function_of(task))


def _name_of_function(path: str) -> str:
    """The name of the one task that runs it. With no such task, the name that one would get."""
    names = Task.objects.filter(action=path).order_by("pk").values_list("name", flat=True)[:NAMES_SHOWN]
    if len(names) > 1:
        text = _("Several tasks run %(path)s. Name one of them: %(names)s.")
        raise ValidationError(text % {"path": path, "names": ", ".join(names)})
    return names[0] if names else path


def get_calendar(calendar: Any) -> Calendar:
    """The stored calendar for a `Calendar` or a name."""
    name, saved = str(calendar).strip(), isinstance(calendar, Calendar) and calendar.pk
    rows = Calendar.objects.filter(pk=saved) if saved else Calendar.objects.filter(name=name)
    if not StorageCheck().problem(name) and (found := rows.first()):
        return found
    near = get_close_matches(name, Calendar.objects.values_list("name", flat=True), 1)
    hint = _("Did you mean %s?") % quoted(near[0]) if near else _("Add it in the admin or with add_calendar.")
    raise ValidationError({"calendar": _("There is no calendar %s.") % quoted(name) + " " + hint})


def stored_waits(task_ids: Collection[int]) -> dict[int, list[Wait]]:
    """The prerequisites of each of these tasks, which the waits name by id."""
    edges = _stored_edges(task_ids, Dependency.objects.all())
    return {pk: [Wait(other, **options_of(edge)) for other, edge in own.items()] for pk, own in edges.items()}


def options_of(edge: Wait | Dependency) -> dict[str, Any]:
    return {name: getattr(edge, name) for name in EDGE_FIELDS}


def write(
    edits: Collection[Edit], *, bulk: bool = False, progress: Callable[[list[Any]], Iterable[Any]] = iter
) -> None:
    """Store what the edits change, all or nothing. Prerequisites may name new tasks among them.

    `bulk` is much faster for many tasks, but sends no `post_save`.
    """
    new = [edit.task for edit in edits if not edit.task.pk]
    changed = {edit.task.pk: edit for edit in edits if edit.changed_fields and edit.task.pk}
    _apply(edits)
    with writing():
        _insert(new, bulk, progress)
        new_ids = {task.pk for task in new}
        try:
            wanted = _wanted_edges(edits)
            stored = _stored_edges(wanted.keys() - new_ids, Dependency.objects.all())
            rewired = {pk for pk, edges in stored.items() if not _same_edges(edges, wanted[pk])}
            if any(wanted[pk].keys() - stored[pk].keys() for pk in rewired):
                dependency.lock_graph()  # before any task's lock, so that all writers take them in one order
            _lock_tasks(changed.keys() | rewired)
            _rewire({pk: edges for pk, edges in wanted.items() if pk in rewired or pk in new_ids}, rewired)
        except Conflict:
            raise
        except ValidationError as error:
            raise ValidationError({"after": error.messages}) from None
        _update(changed.values(), bulk, progress)
        notify(tasks=sorted(new_ids | changed.keys() | rewired if bulk else rewired - changed.keys()))


def _apply(edits: Iterable[Edit]) -> None:
    """Give the tasks their new values in memory, and refuse those that the database cannot store."""
    check, now = StorageCheck(), utcnow()
    for edit in edits:
        task, names = edit.task, edit.changed_fields
        before = copy(task) if task.pk and names else None
        if "schedule" in names and "overlap" in edit.values and "overlap" not in names:
            names.append("overlap")  # it was asked for, so it must not follow the new schedule
        for name in names:
            setattr(task, name, edit.values[name])
        if problems := task.storage_problems(check, names if task.pk else FIELDS):
            label = quoted(task.name)
            raise ValidationError({name: f"{label}: {name}: {text}" for name, text in problems.items()})
        if before:
            names += task.follow_edit(before, names)
        elif not task.pk:
            task.restarted_at = now


def _insert(tasks: list[Task], bulk: bool, progress: Callable[[list[Any]], Iterable[Any]]) -> None:
    try:
        for batch in progress(list(_batches(tasks))):
            if bulk:
                Task.objects.bulk_create(batch)
            else:
                for task in batch:
                    task.save()
    except IntegrityError as error:
        raise Conflict from error


def _update(edits: Iterable[Edit], bulk: bool, progress: Callable[[list[Any]], Iterable[Any]]) -> None:
    by_fields = defaultdict(list)
    for edit in edits:
        if bulk:
            by_fields[tuple(edit.changed_fields)].append(edit.task)
        else:
            edit.task.save(update_fields=edit.changed_fields)
    batches = [(names, batch) for names, tasks in by_fields.items() for batch in _batches(tasks)]
    for names, batch in progress(batches):  # an upsert of locked rows is many times faster than `bulk_update`
        upsert(Task.objects.all(), batch, "pk", names)


def _batches(tasks: list[Task]) -> Iterator[list[Task]]:
    """Split tasks into lists that fit in one statement."""
    batch, size = list[Task](), 0
    for task in tasks:
        batch.append(task)
        size += len(ascii([getattr(task, name) for name in LONG_FIELDS]))
        if size > BATCH_BYTES or len(batch) == BATCH_ROWS or task is tasks[-1]:
            yield batch
            batch, size = [], 0


def _lock_tasks(ids: Collection[int]) -> None:
    for batch in batched(sorted(ids)):
        locked = locks.for_update(Task.objects.filter(pk__in=batch).order_by("pk"))
        if len(locked.values_list("pk")) < len(batch):
            raise Conflict


def _wanted_edges(edits: Collection[Edit]) -> Edges:
    keys = {task_key(wait.task) for edit in edits for wait in edit.after or ()}
    found, edges = find_tasks(keys, Task.objects.only("name")), Edges()
    for edit in edits:
        if edit.after is None:
            continue
        dependency.check_size(len(edit.after))  # an import stores tasks that break the other rules
        own = edges[edit.task.pk] = {}
        for wait in edit.after:
            if not (prerequisite := found.get(task_key(wait.task))):
                names = {"other": task_key(wait.task), "task": quoted(edit.task.name)}
                raise ValidationError(_("There is no task %(other)r for %(task)s to wait for.") % names)
            if prerequisite.pk in own:
                raise ValidationError(_("%s is listed twice.") % prerequisite.name)
            own[prerequisite.pk] = Dependency(
                task_id=edit.task.pk, prerequisite_id=prerequisite.pk, **options_of(wait)
            )
    return edges


def _stored_edges(task_ids: Collection[int], among: QuerySet[Dependency]) -> Edges:
    edges: Edges = {pk: {} for pk in task_ids}
    for ids in batched(task_ids):
        for edge in read(among.filter(task__in=ids)):
            edges[edge.task_id][edge.prerequisite_id] = edge
    return edges


def _differs(stored: Dependency, wanted: Dependency) -> bool:
    return bool(stored.unreadable) or options_of(stored) != options_of(wanted)


def _same_edges(stored: Mapping[int, Dependency], wanted: Mapping[int, Dependency]) -> bool:
    return stored.keys() == wanted.keys() and not any(_differs(stored[pk], wanted[pk]) for pk in stored)


def _rewire(wanted: Edges, existing: Collection[int]) -> None:
    """Replace the edges of new tasks, and of `existing` ones that are locked."""
    stored = _stored_edges(existing, locks.committed(Dependency.objects.all()))  # they may have just changed
    if any(wanted[pk].keys() - edges.keys() for pk, edges in stored.items()):
        dependency.lock_and_check(wanted)
    else:
        dependency.refuse_cycle({pk: own for pk, own in wanted.items() if pk not in stored})
    added = {(pk, other): edge for pk, own in wanted.items() for other, edge in own.items()}
    removed, altered = [], []
    for old in (edge for own in stored.values() for edge in own.values()):
        if not (edge := added.pop((old.task_id, old.prerequisite_id), None)):
            removed.append(old.pk)
        elif _differs(old, edge):
            edge.pk = old.pk
            altered.append(edge)
    for ids in batched(removed):
        Dependency.objects.filter(pk__in=ids).only("task").delete()
    Dependency.objects.bulk_update(altered, list(EDGE_FIELDS), BATCH_ROWS)
    for ids in batched(sorted({other for _pk, other in added})):  # one may be in the course of being deleted
        if len(locks.shared(Task.objects.filter(pk__in=ids).only("pk"))) < len(ids):
            raise Conflict
    Dependency.objects.bulk_create(added.values(), BATCH_ROWS)


def delete(tasks: QuerySet[Task]) -> int:
    """Delete tasks with their runs, unless other tasks depend on them. Returns how many."""
    with writing(), connections[alias()].cursor() as cursor:
        ids: list[int] = []
        for batch in batched(tasks.order_by("pk").values_list("pk", flat=True)):
            # The full lock, which also waits for those who are adding an edge to one of them.
            locked = Task.objects.filter(pk__in=batch).order_by("pk").select_for_update()
            ids += locked.values_list("pk", flat=True)
        refuse_dependents(set(ids))
        for batch in batched(ids):
            Dependency.objects.filter(task__in=batch).only("task").delete()
        for batch in batched(ids):
            # Not the ORM, which loads every run if the site has a `post_delete` receiver for all models.
            marks = ", ".join(["%s"] * len(batch))
            cursor.execute(f"DELETE FROM {Run._meta.db_table} WHERE task_id IN ({marks})", batch)
            Task.objects.filter(pk__in=batch).only("name").delete()
    return len(ids)


def refuse_dependents(ids: set[int]) -> None:
    """Raise if a task that is not among these depends on one of them."""
    edges = Dependency.objects.values_list("task", flat=True)
    others = {pk for batch in batched(ids) for pk in edges.filter(prerequisite__in=batch)} - ids
    if others:
        shown = Task.objects.filter(pk__in=sorted(others)[:NAMES_SHOWN]).order_by("name")
        names = ", ".join(map(quoted, shown.values_list("name", flat=True)))
        if len(others) > NAMES_SHOWN:
            names += " " + _("and %d more") % (len(others) - NAMES_SHOWN)
        message = _("Nothing was deleted, because of dependents: %s. Change or delete those first.")
        raise ValidationError(message % names)


# Pausing and resuming tasks, so that resuming many undoes only the matching pause.
#
# `Task.paused_with` holds the scope of the pausing request: `BY_NAME`, `ALL_TASKS`, or a group and tags.
# A task that two requests have paused is marked `stays_paused`. Only its own scope or its name resumes it.

BY_NAME = "name"
ALL_TASKS = "all"


def pause(tasks: QuerySet[Task], scope: str) -> int:
    """Returns how many were running."""
    with writing():
        paused = tasks.filter(enabled=False).exclude(paused_with=scope)
        if scope == BY_NAME:
            _set(paused.exclude(paused_with=""), stays_paused=True)
            _set(paused, paused_with=scope)
        else:
            _set(paused.filter(stays_paused=False), stays_paused=True)
            _set(paused.filter(paused_with=ALL_TASKS), paused_with=scope)
        ids = _set(tasks.filter(enabled=True), enabled=False, paused_with=scope, stays_paused=False)
        notify(tasks=ids)
    return len(ids)


def resume(tasks: QuerySet[Task], scope: str) -> int:
    """Returns how many were resumed."""
    if scope != BY_NAME:
        tasks = tasks.filter(Q(stays_paused=False) | Q(paused_with=scope))
    with writing():
        ids = _set(tasks.filter(enabled=False), enabled=True, restarted_at=utcnow())
        notify(tasks=ids)
    return len(ids)


def _set(tasks: QuerySet[Task], **values: Any) -> list[int]:
    ids = list(tasks.order_by("pk").values_list("pk", flat=True))
    for batch in batched(ids):
        Task.objects.filter(pk__in=batch).update(**values)
    return ids
