"""A task's prerequisites, as rows of its form. They are merged with other people's edits, like its fields."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib.admin import AdminSite
from django.contrib.admin.widgets import AutocompleteSelect
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.admin.editable import snapshot
from django_sched.editing.scheduled import Wait
from django_sched.models import Dependency, Task, dependency
from django_sched.models import database as unreadable
from django_sched.models.dependency import EDGE_FIELDS

if TYPE_CHECKING:
    FormSet = forms.BaseFormSet[Any]
else:
    FormSet = forms.BaseFormSet

Edges = dict[str, dict[str, Any]]
"""The options of each prerequisite, by its id, as JSON."""


def edges_of(task: Task) -> Edges:
    edges = unreadable.read(Dependency.objects.filter(task=task.pk).order_by("pk"))
    return {str(edge.prerequisite_id): _options(edge) for edge in edges}


def _options(edge: Dependency) -> dict[str, Any]:
    return {name: value for name, value in snapshot(edge).items() if name in EDGE_FIELDS}


def _values(options: dict[str, Any]) -> dict[str, Any]:
    return {name: EDGE_FIELDS[name].to_python(value) for name, value in options.items()}


def merge(shown: Edges, typed: Edges, stored: Edges) -> tuple[Edges, list[str]]:
    """The stored edges with the user's changes, and the ids of those that both sides changed differently."""
    merged, conflicts = dict(stored), []
    for key in shown | typed:
        before, ours, theirs = shown.get(key), typed.get(key), stored.get(key)
        if ours in (before, theirs):
            continue
        if theirs != before:
            conflicts.append(key)
        elif ours is None:
            del merged[key]
        else:
            merged[key] = ours
    return merged, conflicts


class PrerequisiteSelect(AutocompleteSelect):
    """Is given its tasks' names. Django's own would make a query for each row."""

    names: dict[str, str] = {}

    def optgroups(self, name: str, value: Any, attr: Any = None) -> Any:
        known = [key for key in value if key in self.names]
        return [(None, [self.create_option(name, key, self.names[key], True, 0) for key in known], 0)]


class EdgeForm(forms.Form):
    def __init__(self, *args: Any, site: AdminSite, names: dict[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.names = names
        widget = PrerequisiteSelect(Dependency._meta.get_field("prerequisite"), site)
        widget.names = names
        self.fields["prerequisite"] = forms.CharField(label=_("Prerequisite"), widget=widget, required=False)
        for name, field in forms.fields_for_model(Dependency, list(EDGE_FIELDS)).items():
            field.required = False
            self.fields[name] = field

    def clean(self) -> None:
        if self.errors or (key := self.cleaned_data["prerequisite"]) in self.names:
            return
        if key and key != self.initial.get("prerequisite"):
            self.add_error("prerequisite", _("That task has been deleted."))
        elif not key and self.cleaned_data["delay"]:
            self.add_error("prerequisite", _("Choose a task."))

    def options(self) -> dict[str, Any]:
        return _options(
            Dependency(**{name: value for name in EDGE_FIELDS if (value := self.cleaned_data[name])})
        )


class BaseEdgeFormSet(FormSet):
    """Rows are matched with stored edges by their prerequisite, so they need no ids."""

    def __init__(self, data: Any, site: AdminSite, shown: Edges, stored: Edges) -> None:
        initial = [{"prerequisite": key, **_values(options)} for key, options in shown.items()]
        super().__init__(data, prefix="dependencies", initial=initial)
        self.site, self.shown, self.stored, self.merged = site, shown, stored, stored

    @cached_property
    def names(self) -> dict[str, str]:
        typed = [value for name, value in self.data.items() if name.endswith("-prerequisite")]
        ids = [int(key) for key in [*self.shown, *typed] if key.isdecimal() and len(key) < 19]
        return {str(pk): name for pk, name in Task.objects.filter(pk__in=ids).values_list("pk", "name")}

    def get_form_kwargs(self, index: int | None) -> dict[str, Any]:
        return {"site": self.site, "names": self.names}

    def is_changed(self) -> bool:
        return self.merged != self.stored

    def waits(self) -> list[Wait]:
        return [Wait(int(key), **_values(options)) for key, options in self.merged.items()]

    def fans_out(self) -> bool:
        """Whether the rows, as they are on the page, make the task a fan-out."""
        return any(form["for_each"].value() and not form["DELETE"].value() for form in self.forms)

    def check(self, task: Task) -> None:
        """Merges the rows with the stored edges, and adds an error for each conflict or cycle."""
        if not self.is_valid():
            return
        rows: dict[str, EdgeForm] = {}
        for form in self.forms:
            if (key := form.cleaned_data.get("prerequisite")) and not form.cleaned_data.get("DELETE"):
                if key in rows:
                    form.add_error("prerequisite", _("%s is listed twice.") % self.names.get(key, key))
                rows.setdefault(key, form)
        typed = {key: form.options() for key, form in rows.items()}
        self.merged, conflicts = merge(self.shown, typed, self.stored)
        self._report(conflicts)
        if task.pk and self._cycle(task, self.merged):
            for key in self.merged.keys() - self.stored.keys():
                if error := self._cycle(task, [key]):
                    rows[key].add_error("prerequisite", error)

    def has_errors(self) -> bool:
        return any(self.errors) or bool(self.non_form_errors())

    def _report(self, conflicts: Iterable[str]) -> None:
        for key in conflicts:
            if theirs := self.stored.get(key):
                self.shown[key] = theirs
                text = _("Someone else has set %(name)s to “%(options)s”. Save again to use yours.")
            else:
                del self.shown[key]
                text = _("Someone else has removed the prerequisite %(name)s. Save again to put it back.")
            options = ", ".join(filter(None, (theirs or {}).values()))
            self.non_form_errors().append(text % {"name": self.names.get(key, key), "options": options})

    def _cycle(self, task: Task, keys: Collection[str]) -> ValidationError | None:
        try:
            if not self.stored.keys() >= set(keys):  # only a new prerequisite is worth the lock
                dependency.lock_and_check({task.pk: [int(key) for key in keys]})
        except ValidationError as error:
            return error
        return None


EdgeFormSet: Any = forms.formset_factory(
    EdgeForm, BaseEdgeFormSet, extra=0, can_delete=True, max_num=limits.PREREQUISITES
)
