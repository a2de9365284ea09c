"""What the code says about a task, kept beside the task so that a person's changes can be told apart."""

from collections.abc import Container, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Self

from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext_lazy as _

from django_sched.models.database import PrimaryQuerySet, read
from django_sched.models.dependency import EDGE_FIELDS, Dependency
from django_sched.models.task import FIELDS, Task
from django_sched.text.durations import format_duration


def values_of(task: Task) -> dict[str, Any]:
    """The fields that people edit, as JSON."""
    return {name: _value(task, name) for name in FIELDS}


def _value(task: Task, name: str) -> Any:
    if name == "calendar":
        return task.calendar.name if task.calendar else None
    try:
        return task.unreadable.get(name) or _plain(FIELDS[name].to_python(getattr(task, name)))
    except ValidationError:  # written with SQL
        return str(getattr(task, name))


def edge_values(edges: Mapping[int, Any] | Iterable[Dependency]) -> list[dict[str, Any]]:
    """Edges, or `Wait`s by prerequisite id, as JSON. They go by id, which a new name does not change."""
    by_id = edges if isinstance(edges, Mapping) else {edge.prerequisite_id: edge for edge in edges}
    return [
        {"task": pk, **{name: _plain(getattr(by_id[pk], name)) for name in EDGE_FIELDS}}
        for pk in sorted(by_id)
    ]


def completed(defaults: dict[str, Any]) -> dict[str, Any]:
    """An earlier release's `Declaration.defaults`, with the fields and edge options added since."""
    fields = {name: _plain(field.get_default()) for name, field in FIELDS.items() if name not in defaults}
    options = {name: _plain(field.get_default()) for name, field in EDGE_FIELDS.items()}
    return {**defaults, **fields, "after": [options | edge for edge in defaults["after"]]}


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return format_duration(value)
    return value.isoformat() if isinstance(value, datetime) else value


class Declaration(models.Model):
    task = models.OneToOneField(
        Task, models.CASCADE, primary_key=True, related_name="declaration", verbose_name=_("task")
    )
    module = models.CharField(_("declared in"), max_length=300)
    # `values_of` the task as declared, and under "after" its `edge_values`.
    defaults = models.JSONField(_("values in the code"))
    retired = models.BooleanField(_("retired"), default=False)
    paused_by_retirement = models.BooleanField(default=False)

    objects = PrimaryQuerySet["Declaration"].as_manager()

    class Meta:
        verbose_name = _("declaration")
        verbose_name_plural = _("declarations")
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.defaults["name"])

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        """Complete what an earlier release has stored, so that a new field needs no migration of its own."""
        declaration = super().from_db(*args, **kwargs)
        if "defaults" in vars(declaration):
            declaration.defaults = completed(declaration.defaults)
        return declaration

    def overridden_fields(self, existing: Container[int] | None = None) -> list[str]:
        """The task's fields that differ from the code's, and "after" if its prerequisites do."""
        values, declared = values_of(self.task), self.defaults
        if self.retired:
            del values["enabled"]
        names = [name for name, value in values.items() if value != declared[name]]
        edges = edge_values(stored := read(self.task.dependencies.all()))
        # An edge that went with its deleted prerequisite was not overridden.
        differ = edges != declared["after"] and edges != self.possible_edges(existing)
        if differ or any(edge.unreadable for edge in stored):
            names.append("after")
        return names

    def possible_edges(self, existing: Container[int] | None = None) -> list[dict[str, Any]]:
        """The declared edges whose prerequisites still exist. Passing the ids that do spares a query."""
        edges = self.defaults["after"]
        if existing is None:
            tasks = Task.objects.filter(pk__in=[edge["task"] for edge in edges])
            existing = set(tasks.values_list("pk", flat=True))
        return [edge for edge in edges if edge["task"] in existing]
