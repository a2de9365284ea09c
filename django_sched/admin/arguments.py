"""A job's arguments: a form field for each parameter, and their text with the secrets hidden."""

import json
import re
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from uuid import UUID

from django import forms
from django.core.exceptions import ValidationError
from django.utils.html import escape
from django.utils.text import Truncator
from django.utils.translation import gettext as _
from django.views.debug import SafeExceptionReporterFilter

from django_sched import actions
from django_sched.actions.kinds import COMMAND_PREFIX, EMPTY, Parameter
from django_sched.admin.editable import conflict_message
from django_sched.admin.fields import JSONField, TextField

SENT_AS_TEXT: dict[type, tuple[Callable[[str], object], str]] = {
    date: (date.fromisoformat, "2027-03-01"),
    datetime: (datetime.fromisoformat, "2027-03-01 09:00"),
    Decimal: (Decimal, "1234.50"),
    UUID: (UUID, "12345678-1234-5678-1234-567812345678"),
}
"""Arguments are stored as JSON, so the job gets each of these as text. Each has a parser and an example."""
LISTS, OBJECTS = (list, tuple, set, Sequence), (dict, Mapping)

SECRET_NAME = SafeExceptionReporterFilter.hidden_settings
MASK = SafeExceptionReporterFilter.cleansed_substitute
URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)")
ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=([^&\s]*)")


class ChoiceField(forms.ChoiceField):
    """One of some JSON values. The browser sends it as JSON."""

    def __init__(self, values: Sequence[Any], **kwargs: Any) -> None:
        self.values = {json.dumps(value): value for value in values}
        labels = {"true": _("Yes"), "false": _("No")}
        choices = [(key, labels.get(key, value)) for key, value in self.values.items()]
        super().__init__(choices=[("", "—"), *choices], **kwargs)

    def clean(self, value: Any) -> Any:
        return self.values.get(super().clean(value))


class ParsedField(forms.CharField):
    """Text that the job will be able to parse. It is not converted."""

    def __init__(self, parse: Callable[[str], object], example: str) -> None:
        super().__init__()
        self.parse, self.example = parse, example

    def validate(self, value: str) -> None:
        try:
            if value and self.has_changed(self.initial, value):
                self.parse(value)
        except (ValueError, ArithmeticError):
            raise ValidationError(_("Write it like this: %s") % self.example) from None


class JSONArgumentField(JSONField):
    """Blank means no argument, which differs from `[]`, `{}` and `null`."""

    def has_changed(self, initial: Any, data: Any) -> bool:
        is_blank = not (data or "").strip()
        if is_blank or initial is None:
            return is_blank != (initial is None)
        return super().has_changed(initial, data) or (not initial and self.to_python(data) != initial)


class ContainerField(JSONArgumentField):
    """A JSON list, or a JSON object."""

    def __init__(self, kind: type, example: str) -> None:
        super().__init__(widget=forms.TextInput({"class": "sched-code"}))
        self.kind, self.example = kind, example

    def validate(self, value: Any) -> None:
        if not (value is None or value == self.initial or isinstance(value, self.kind)):
            raise ValidationError(_("Write it like this: %s") % self.example)


class AnyField(JSONArgumentField):
    """For a parameter of unknown type: JSON if it reads as JSON, and otherwise text."""

    def to_python(self, value: Any) -> Any:
        try:
            return super().to_python(value)
        except ValidationError:
            if value.strip().startswith(("[", "{", '"')) or value.strip() in ("True", "False", "None"):
                raise
            return value.strip()


def _type_of(parameter: Parameter) -> Any:
    """The annotation without `| None`, or else the type of the default."""
    kind = parameter.annotation
    if get_origin(kind) is Annotated:
        kind = get_args(kind)[0]
    if get_origin(kind) in (Union, types.UnionType):
        others = [each for each in get_args(kind) if each is not types.NoneType]
        kind = others[0] if len(others) == 1 else Any
    return type(parameter.default) if kind is EMPTY and parameter.default is not EMPTY else kind


def _choices(parameter: Parameter, kind: Any) -> list[Any]:
    values = list(
        get_args(kind) if get_origin(kind) is Literal else () if kind is list else parameter.choices
    )
    if kind is bool:
        values = [True, False]
    elif isinstance(kind, type) and issubclass(kind, Enum):
        values = list(kind)
    values = [value.value if isinstance(value, Enum) else value for value in values]
    return values if all(isinstance(value, str | int | float) for value in values) else []


def _field(parameter: Parameter, value: Any) -> forms.Field:
    """A value that is stored already decides too: a field must be able to show it."""
    kind, unset = _type_of(parameter), value is EMPTY
    initial, hint = None if unset else value, ""
    field: forms.Field
    if (choices := _choices(parameter, kind)) and (unset or json.dumps(value) in map(json.dumps, choices)):
        field, initial = ChoiceField(choices), None if unset else json.dumps(value)
    elif kind is int and (unset or type(value) is int):
        field = forms.IntegerField(widget=forms.TextInput({"inputmode": "numeric"}))
    elif kind is float and (unset or type(value) in (int, float)):
        field = forms.FloatField(widget=forms.TextInput({"inputmode": "decimal"}))
    elif isinstance(kind, type) and kind in SENT_AS_TEXT and (unset or isinstance(value, str)):
        field, hint = ParsedField(*SENT_AS_TEXT[kind]), _("The job gets this %s as text.") % kind.__name__
    elif kind in (str, Path) and (unset or isinstance(value, str)):
        lines = not unset and any(mark in value for mark in "\r\n")
        field = TextField(strip=False, widget=forms.Textarea({"rows": 3}) if lines else None)
        hint = "" if kind is str else _("The job gets this %s as text.") % kind.__name__
    elif (container := get_origin(kind) or kind) in LISTS + OBJECTS:
        field = ContainerField(list, '["a", 1]') if container in LISTS else ContainerField(dict, '{"a": 1}')
        hint = _("JSON, such as %s.") % field.example
    else:
        field, hint = (
            AnyField(),
            _('Text, a number, true, false or JSON. For digits as text, use quotes: "42".'),
        )
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    need = _("Required.") if default is EMPTY else _("Blank means %s.") % Truncator(repr(default)).chars(80)
    field.label, field.initial, field.required = parameter.name, initial, False
    field.help_text = escape(" ".join(filter(None, [parameter.help, hint, need])))
    return field


class ArgumentsForm(forms.Form):
    """Shows some arguments by name. `apply` lays the fields that were changed over a set of arguments."""

    prefix = "argument"

    def __init__(
        self,
        path: str,
        args: Any,
        kwargs: Any,
        data: Any = None,
        *,
        takes_item: bool = False,
        seen: Mapping[str, Any] | None = None,
    ) -> None:
        """With `takes_item`, the first parameter gets the item of a fan-out, and so has no field.

        `seen` has the stored values that a conflict has shown to the user since.
        """
        super().__init__(data)
        self.path, self.parameters = path.strip(), list[Parameter]()
        self.is_command = self.path.startswith(COMMAND_PREFIX)
        with suppress(ValidationError):
            if isinstance(args, list) and isinstance(kwargs, dict):
                self.parameters = list(actions.resolve(self.path).parameters)
        if takes_item and self.parameters and self.parameters[0].positional:
            del self.parameters[0]
        self.positional = [each for each in self.parameters if each.positional]
        self.takes_rest = self.is_command and any(each.annotation is list for each in self.positional)
        """Whether a command's last positional takes all the remaining arguments."""
        if self.is_command and self.parameters and not self._can_place(args):
            self.parameters = self.positional = []
        self.shown = self.by_name(args, kwargs) if self.parameters else {}
        for name, value in (seen or {}).items():
            self.shown[name] = EMPTY if value is None else value
        for each in self.parameters:
            self.fields[each.name] = _field(each, self.shown.get(each.name, EMPTY))

    def _can_place(self, args: list[Any]) -> bool:
        """Whether it is plain which parameter of a command each of these arguments is for."""
        has_options = any(str(value).startswith("-") for value in args)
        return not has_options and all(each.annotation is not list for each in self.positional[:-1])

    def by_name(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        if self.takes_rest and len(args) >= (size := len(self.positional)):
            args = [*args[: size - 1], args[size - 1 :]]
        return dict(zip((each.name for each in self.positional), args, strict=False)) | kwargs

    def check_against(self, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Adds an error to each changed field whose stored value has changed too. Returns those values."""
        stored, conflicts = self.by_name(args, kwargs), {}
        for name in self.changed_data:
            shown = None if self.shown.get(name) is EMPTY else self.shown.get(name)
            if stored.get(name) not in (shown, self.cleaned_data.get(name)):
                conflicts[name] = stored.get(name)
                self.add_error(name, conflict_message(conflicts[name]))
        return conflicts

    def overrides(self) -> dict[str, Any]:
        """The changed fields as keyword arguments. A field that was emptied gives its parameter's default."""
        found = {}
        for each in self.parameters if self.is_valid() else ():
            if each.name in self.changed_data:
                found[each.name] = self.cleaned_data[each.name] if self[each.name].data else each.default
                if found[each.name] is EMPTY:
                    self.add_error(each.name, _("This field is required."))
        return found

    def apply(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """An argument that was positional stays so if it can. A blank field takes its argument away."""
        values = self.by_name(args, kwargs)
        for name in self.changed_data:
            values[name] = self.cleaned_data[name]
            if not self[name].data:
                del values[name]
        for each in self.parameters:
            if each.default is EMPTY and each.name not in values:
                self.add_error(each.name, _("This field is required."))
        if not self.changed_data:
            return args, kwargs
        placed: list[Any] = []
        for place, each in enumerate(self.positional):
            if each.name in values and len(placed) == place and (place < len(args) or not each.keyword):
                placed.append(values.pop(each.name))
            elif each.name in values and not each.keyword:
                self.add_error(each.name, _("Fill in the fields before this one too."))
        if self.takes_rest and len(placed) == len(self.positional) and isinstance(placed[-1], list):
            return [*placed[:-1], *placed[-1]], values
        return placed + args[len(self.positional) :], values


def describe(path: str, args: Any, kwargs: Any, *, masked: bool) -> str:
    """The arguments as they would be written in a call."""
    if masked:
        args, kwargs = mask_arguments(path, args, kwargs)
    if not (isinstance(args, list) and isinstance(kwargs, dict)):  # written with raw SQL
        return json.dumps([args, kwargs], ensure_ascii=False)
    named = [*(("", value) for value in args), *((f"{name}=", value) for name, value in kwargs.items())]
    return ", ".join(label + json.dumps(value, ensure_ascii=False) for label, value in named)


def mask_arguments(path: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Masks what has a name that Django's error reports would hide, however that name is given."""
    names: list[str] = []
    with suppress(ValidationError):
        names = [each.name for each in actions.resolve(path).parameters if each.positional]
    return (_mask_list(args, names) if isinstance(args, list) else mask(args)), mask(kwargs)


def mask(value: Any, name: str = "") -> Any:
    if SECRET_NAME.search(name):
        return MASK
    if isinstance(value, Mapping):
        return {key: mask(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return _mask_list(value)
    if not isinstance(value, str):
        return value
    if (option := value.partition("="))[1] and value.startswith("-") and SECRET_NAME.search(option[0]):
        return f"{option[0]}={MASK}"
    value = URL_PASSWORD.sub(rf"\g<1>{MASK}", value)
    return ASSIGNMENT.sub(
        lambda found: f"{found[1]}={MASK if SECRET_NAME.search(found[1]) else found[2]}", value
    )


def _mask_list(values: list[Any], names: Sequence[str] = ()) -> list[Any]:
    """An item is named by its parameter, or by the option before it, as in `--token abc`."""
    masked, option = [], ""
    for place, value in enumerate(values):
        masked.append(mask(value, f"{option} {names[place] if place < len(names) else ''}"))
        option = value if isinstance(value, str) and value.startswith("-") and "=" not in value else ""
    return masked
