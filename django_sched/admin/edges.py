"""A task's prerequisites, as rows of its form."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib.admin import AdminSite
from django.contrib.admin.widgets import AutocompleteSelect
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.editing.scheduled import Wait
from django_sched.editing.writer import options_of
from django_sched.models import Dependency, Task, dependency
from django_sched.models.dependency import EDGE_FIELDS
from django_sched.text.durations import format_duration

if TYPE_CHECKING:
    FormSet = forms.BaseFormSet[Any]
else:
    FormSet = forms.BaseFormSet

DEFAULTS = options_of(Wait(0))

Rows = dict[str, dict[str, Any]]
"""The options of each prerequisite as the form shows them, by its id."""


def rows_of(edges: Iterable[Dependency]) -> Rows:
    return {str(edge.prerequisite_id): _shown(options_of(edge)) for edge in edges}


def _shown(options: dict[str, Any]) -> dict[str, Any]:
    delay = options["delay"] or None
    return options | {"delay": format_duration(delay) if isinstance(delay, timedelta) else delay}


def describe_rows(rows: Rows, names: Mapping[str, str]) -> str:
    """Such as "extract (give up waiting after: 2h); load"."""

    def words(name: str, value: Any) -> str:
        field = EDGE_FIELDS[name]
        label, choices = str(field.verbose_name), dict(field.choices or ())
        return label if value is True else f"{label}: {choices.get(value, value)}"

    described = []
    for key, row in rows.items():
        options = [words(name, row[name]) for name in EDGE_FIELDS if row[name] != DEFAULTS[name]]
        name = names.get(key, _("a deleted task"))
        described.append(f"{name} ({', '.join(options)})" if options else name)
    return "; ".join(described) or _("(none)")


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

    def clean_delay(self) -> Any:
        if (delay := self.cleaned_data["delay"]) == timedelta(0):
            raise ValidationError(_("Use a limit above zero, such as 1s, or leave it blank."))
        return delay

    def clean(self) -> None:
        key = self.cleaned_data.get("prerequisite")
        if key and key not in self.names:
            self.add_error("prerequisite", _("That task has been deleted."))
        elif not key and self.row() != DEFAULTS:
            self.add_error("prerequisite", _("Choose a task."))

    def row(self) -> dict[str, Any]:
        """Its options. One that is not valid is given as it was typed."""
        typed = {name: self.cleaned_data.get(name, self[name].data) for name in EDGE_FIELDS}
        return _shown({name: value or DEFAULTS[name] for name, value in typed.items()})


class BaseEdgeFormSet(FormSet):
    """Rows are matched with stored edges by their prerequisite, so they need no ids."""

    def __init__(self, data: Any, site: AdminSite, rows: Rows, others: Iterable[str] = ()) -> None:
        """`rows` are what an unbound one shows. `others` are further ids whose `names` are wanted."""
        initial = [{"prerequisite": key, **row} for key, row in rows.items()]
        super().__init__(data, prefix="dependencies", initial=None if data is not None else initial)
        self.site, self.rows = site, rows
        typed = [value for name, value in self.data.items() if name.endswith("-prerequisite")]
        ids = [int(key) for key in [*rows, *others, *typed] if key.isdecimal() and len(key) < 19]
        self.names = {str(pk): name for pk, name in Task.objects.filter(pk__in=ids).values_list("pk", "name")}

    def get_form_kwargs(self, index: int | None) -> dict[str, Any]:
        return {"site": self.site, "names": self.names, "empty_permitted": False}

    @cached_property
    def kept(self) -> dict[str, EdgeForm]:
        """The bound forms that name a task and are not to be deleted, by its id."""
        kept: dict[str, EdgeForm] = {}
        for form in self.forms:
            form.is_valid()
            key = (form["prerequisite"].data or "").strip()
            if key and not form.cleaned_data.get("DELETE") and kept.setdefault(key, form) is not form:
                form.add_error("prerequisite", _("%s is listed twice.") % self.names.get(key, key))
        return kept

    def typed_rows(self) -> Rows:
        return {key: form.row() for key, form in self.kept.items()}

    def waits(self) -> list[Wait]:
        """The typed prerequisites, with the options that are valid."""
        return [
            Wait(int(key), **{name: value for name in EDGE_FIELDS if (value := form.cleaned_data.get(name))})
            for key, form in self.kept.items()
            if key in self.names
        ]

    def fans_out(self) -> bool:
        """Whether the rows, as they are on the page, make the task a fan-out."""
        return any(form["for_each"].value() and not form["DELETE"].value() for form in self.forms)

    def refuse_cycles(self, task: Task) -> None:
        """Only a new prerequisite of a stored task can close one, so no other is worth the graph's lock."""
        for key in (self.kept.keys() & self.names.keys()) - self.rows.keys() if task.pk else ():
            try:
                dependency.lock_and_check({task.pk: [int(key)]})
            except ValidationError as error:
                self.kept[key].add_error("prerequisite", error)

    def has_errors(self) -> bool:
        return any(self.errors) or bool(self.non_form_errors())


EdgeFormSet: Any = forms.formset_factory(
    EdgeForm, BaseEdgeFormSet, extra=0, can_delete=True, max_num=limits.PREREQUISITES
)
