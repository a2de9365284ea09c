"""Exporting and importing declarations with their tasks.

Without its declaration, a task would arrive as one made by hand, and its name would block the declared one.
"""

from collections.abc import Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched.models import Declaration, Task
from django_sched.models.database import batched
from django_sched.models.declaration import completed

Record = dict[str, Any]
TYPES = {"module": str, "defaults": dict, "retired": bool, "paused_by_retirement": bool}


def records() -> dict[int, Record]:
    """By task id, with prerequisites by name."""
    found: dict[int, Any] = {row.pop("task"): row for row in Declaration.objects.values("task", *TYPES)}
    ids = {edge["task"] for record in found.values() for edge in record["defaults"]["after"]}
    names = Task.objects.values_list("pk", "name")
    name_of = {pk: name for batch in batched(ids) for pk, name in names.filter(pk__in=batch)}
    return {pk: _rekeyed(record, name_of) for pk, record in found.items()}


def checked(record: Any) -> Record:
    def fits(value: Any, types: Mapping[str, Any]) -> bool:
        return isinstance(value, dict) and all(isinstance(value.get(key), types[key]) for key in types)

    if not (
        fits(record, TYPES)
        and fits(record["defaults"], {"name": str, "after": list})
        and all(fits(edge, {"task": str, "on_failure": str}) for edge in record["defaults"]["after"])
    ):
        raise ValidationError(_('"declared" is not as `sched export` wrote it.'))
    return {key: record[key] for key in TYPES} | {"defaults": completed(record["defaults"])}


def store(by_name: Mapping[str, Record]) -> None:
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
