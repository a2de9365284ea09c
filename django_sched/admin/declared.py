"""Tasks that are declared in code, and how they differ from it."""

import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from django.db.models import prefetch_related_objects
from django.utils.translation import gettext as _

from django_sched.admin.arguments import mask_arguments
from django_sched.admin.base import digest
from django_sched.admin.edges import describe_rows
from django_sched.models import Declaration, Task
from django_sched.models.declaration import edge_values, values_of


class Override(NamedTuple):
    name: str
    label: str
    in_code: str
    here: str

    @property
    def token(self) -> str:
        """Names the field together with the values that were shown, so that a reset acts only on those."""
        return f"{self.name}:{digest(self)}"


class Declared(NamedTuple):
    module: str
    retired: bool
    overrides: list[Override]

    @property
    def resettable(self) -> list[Override]:
        """A reset leaves `enabled` alone: only a request to resume a task resumes it."""
        return [each for each in self.overrides if each.name != "enabled"]


def declared(tasks: Collection[Task], sees_secrets: Callable[[Task], bool]) -> dict[int, Declared]:
    by_id = {task.pk: task for task in tasks}
    declarations = list(Declaration.objects.filter(pk__in=by_id))
    for declaration in declarations:
        declaration.task = by_id[declaration.pk]
    prefetch_related_objects([each.task for each in declarations], "dependencies")
    others = {edge["task"] for each in declarations for edge in each.defaults["after"]}
    others |= {edge.prerequisite_id for each in declarations for edge in each.task.dependencies.all()}
    names = dict(Task.objects.filter(pk__in=others).values_list("pk", "name"))
    return {
        each.pk: Declared(each.module, each.retired, _overrides(each, names, sees_secrets(each.task)))
        for each in declarations
    }


def _overrides(declaration: Declaration, names: dict[int, str], sees_secrets: bool) -> list[Override]:
    task, code, here, found = declaration.task, dict(declaration.defaults), values_of(declaration.task), []
    for side in () if sees_secrets else (code, here):
        side["args"], side["kwargs"] = mask_arguments(side["action"], side["args"], side["kwargs"])
    for name in declaration.overridden_fields(existing=names):
        if name == "after":
            sides = (code[name], edge_values(task.dependencies.all()))
            found.append(Override(name, _("prerequisites"), *(_edges(side, names) for side in sides)))
        else:
            field: Any = Task._meta.get_field(name)
            found.append(Override(name, str(field.verbose_name), _value(code[name]), _value(here[name])))
    return found


def _value(value: Any) -> str:
    if value in (None, ""):
        return _("(blank)")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _edges(edges: list[dict[str, Any]], names: dict[int, str]) -> str:
    rows = {str(edge["task"]): edge for edge in edges if edge["task"] in names}
    return describe_rows(rows, {key: names[int(key)] for key in rows})
