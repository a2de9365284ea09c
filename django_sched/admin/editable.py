"""Editing that writes only what its user changed, however long the form was open."""

from collections.abc import Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from django import forms
from django.core import signing
from django.db import models
from django.http import HttpRequest
from django.utils.text import Truncator
from django.utils.translation import gettext as _

from django_sched.admin.base import ConcurrentEdit, SchedAdmin
from django_sched.models import database as unreadable
from django_sched.models import locks

if TYPE_CHECKING:
    ModelForm = forms.ModelForm[Any]
else:
    ModelForm = forms.ModelForm

Snapshot = dict[str, Any]
SALT = "django_sched.admin.editable"


def snapshot(obj: models.Model) -> Snapshot:
    """The values that people edit, as JSON."""
    return {
        field.name: None if field.value_from_object(obj) is None else deepcopy(field.value_to_string(obj))
        for field in obj._meta.fields
        if field.editable and not field.primary_key
    }


def conflict_message(theirs: Any) -> str:
    value = f"“{Truncator(str(theirs)).chars(200)}”" if theirs not in (None, "") else _("blank")
    return (
        _("Someone else has changed this to %s since you opened the form. Save again to use yours.") % value
    )


class MergingForm(ModelForm):
    """Compares three versions of each field: the one that the form showed, the typed one and the stored one.

    A field that was left alone keeps its stored value. One that both sides changed is an error, once.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.stored = self.take_snapshot(self.instance) if self.instance.pk else {}
        self.stored_initial = dict(self.initial)
        self.shown, self.is_expired = deepcopy(self.stored), False
        if self.stored and self.data.get("_shown"):
            try:
                self.shown |= signing.loads(self.data["_shown"], salt=SALT)
            except signing.BadSignature:  # SECRET_KEY has changed
                self.is_expired = True
        for field in self.instance._meta.fields:
            if field.name in self.shown:
                self.initial[field.name] = field.to_python(self.shown[field.name])
        for name, box in self.fields.items():
            # A one-line box cannot hold a line break, and losing one must not count as an edit.
            if isinstance(box.widget, forms.TextInput) and isinstance(text := self.initial.get(name), str):
                self.initial[name] = " ".join(text.splitlines()).strip()

    def take_snapshot(self, obj: Any) -> Snapshot:
        return snapshot(obj)

    def shown_token(self) -> str:
        return signing.dumps(self.shown, salt=SALT, compress=True)

    def clean(self) -> Any:
        if self.is_expired:
            self.add_error(
                None, _("This form is too old to tell what you changed. Check it, and save again.")
            )
        for name in self.fields.keys() & self.stored.keys():
            field, theirs = self.fields[name], self.stored_initial.get(name)
            if name not in self.changed_data:
                self.errors.pop(name, None)
                self.cleaned_data[name] = getattr(self.instance, name)
            elif self.stored[name] != self.shown[name] and field.has_changed(theirs, self[name].data):
                self.add_error(name, conflict_message(field.prepare_value(theirs)))
                self.shown[name] = self.stored[name]
        return super().clean()

    def changes(self) -> list[str]:
        """The keys of the snapshot that saving changes."""
        return [name for name, value in snapshot(self.instance).items() if value != self.stored[name]]

    def write(self, stored: Any, names: Iterable[str]) -> None:
        """Store a new object, or else these fields over the `stored` one, which is locked."""
        self.instance.save(update_fields=names if stored.pk else None)


class EditableAdmin(SchedAdmin):
    """For a model whose form is a `MergingForm`."""

    change_form_template = "django_sched/admin/form.html"

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        try:
            rows = self.get_queryset(request).filter(**{from_field or "pk": object_id})
        except (forms.ValidationError, ValueError):
            return None
        return next(iter(unreadable.read(rows)), None)

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if not change:
            form.write(obj, ())
            return
        changes = form.changes()
        row = locks.for_update(self.model.objects.filter(pk=obj.pk))
        if not (stored := next(iter(unreadable.read(row)), None)):
            raise ConcurrentEdit
        current = form.take_snapshot(stored)
        if any(current[name] != form.stored[name] for name in changes):
            raise ConcurrentEdit
        form.write(stored, {*snapshot(obj).keys() & changes, *getattr(obj, "unreadable", ())})
