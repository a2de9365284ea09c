"""Editing that saves what is on the screen, and only if the row has not changed since it was drawn."""

from collections.abc import Iterable
from copy import deepcopy
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from django import forms
from django.conf import settings
from django.core import signing
from django.db import models
from django.http import HttpRequest, QueryDict
from django.utils import timezone

from django_sched.admin.base import ConcurrentEdit, SchedAdmin
from django_sched.admin.fields import in_words
from django_sched.models import locks
from django_sched.models.database import read

if TYPE_CHECKING:
    ModelForm = forms.ModelForm[Any]
else:
    ModelForm = forms.ModelForm

Version = dict[str, Any]
"""The values that people edit, as JSON."""
SALT = "django_sched.admin.editable"


class Change(NamedTuple):
    """In the form's own words."""

    label: str
    before: str
    after: str


class VersionedForm(ModelForm):
    """Its page carries the version that it was drawn from.

    If the row has changed since, nothing is saved. The form is drawn again from the stored row, with the
    user's own changes typed into it, and lists `their_changes` and `own_changes`.
    """

    is_stale = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stored = self.shown = self.version_of(self.instance) if self.instance.pk else {}
        if self.stored and (token := self.data.get("_shown")):
            try:
                self.shown = self.stored | signing.loads(token, salt=SALT)
                self.is_stale = self.shown != self.stored
            except signing.BadSignature:  # SECRET_KEY has changed, so it may be of any version
                self.is_stale = True
        for field in self.fields.values():
            field.show_hidden_initial = False  # "changed" means changed from the stored version
        self.initial.update(self._initial(self.stored))
        self.their_changes, self.own_changes = list[Change](), list[Change]()
        self.add_parts()
        if self.is_stale:
            self.start_again()

    def add_parts(self) -> None:
        """Adjust the fields, and make the forms that are drawn inside this one."""

    def version_of(self, obj: Any) -> Version:
        return {
            field.name: None if field.value_from_object(obj) is None else deepcopy(field.value_to_string(obj))
            for field in obj._meta.fields
            if field.editable and not field.primary_key
        }

    def version_token(self) -> str:
        return signing.dumps(self.stored, salt=SALT, compress=True)

    def _initial(self, version: Version) -> dict[str, Any]:
        fields = (field for field in self.instance._meta.fields if field.name in version.keys() & self.fields)
        return {field.name: self.as_shown(field, field.to_python(version[field.name])) for field in fields}

    def as_shown(self, field: "models.Field[Any, Any]", value: Any) -> Any:
        """The value as its widget holds it. What a widget cannot hold must not count as an edit."""
        if isinstance(value, str) and isinstance(self.fields[field.name].widget, forms.TextInput):
            return " ".join(value.splitlines()).strip()
        if isinstance(value, datetime):
            return (value if settings.USE_TZ else timezone.make_naive(value)).replace(microsecond=0)
        return value

    def start_again(self) -> None:
        """Turn this into an unbound form of the stored row, in which the user's changes are typed."""
        for name, shown in self._initial(self.shown).items():
            field, stored = self.fields[name], self.initial[name]
            typed = field.widget.value_from_datadict(self.data, self.files, self.add_prefix(name))
            before = in_words(field, shown)
            if self.stored[name] != self.shown[name]:
                self.their_changes.append(Change(str(field.label), before, in_words(field, stored)))
            if field.has_changed(shown, typed):
                self.initial[name] = field.bound_data(typed, shown)
                self.own_changes.append(Change(str(field.label), before, in_words(field, self.initial[name])))
        self.is_bound, self.data = False, QueryDict()

    def clean(self) -> Any:
        for name in (self.fields.keys() & self.stored.keys()) - {*self.changed_data}:
            self.errors.pop(name, None)
            self.cleaned_data[name] = getattr(self.instance, name)  # a widget may show less than is stored
        return super().clean()

    def write(self, stored: Any, names: Iterable[str]) -> None:
        """Store a new object, or else these fields over the `stored` one, which is locked."""
        self.instance.save(update_fields=names if stored.pk else None)


class EditableAdmin(SchedAdmin):
    """For a model whose form is a `VersionedForm`."""

    change_form_template = "django_sched/admin/form.html"

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        try:
            rows = self.get_queryset(request).filter(**{from_field or "pk": object_id})
        except (forms.ValidationError, ValueError):
            return None
        return next(iter(read(rows)), None)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if not change:
            form.write(obj, ())
            return
        stored = next(iter(read(locks.for_update(self.model.objects.filter(pk=obj.pk)))), None)
        if not stored or form.version_of(stored) != form.stored:
            raise ConcurrentEdit
        changed = {name for name, value in form.version_of(obj).items() if value != form.stored[name]}
        form.write(stored, {*changed, *getattr(obj, "unreadable", ())})
