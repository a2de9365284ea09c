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
from django_sched.admin.fields import JSONField, TextField, Typed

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
ALSO_SECRET = re.compile(r"pwd|bearer|credential|cookie|://[^/\s]{1,2000}@", re.IGNORECASE)
"""What Django's pattern lacks, and a URL with a user in it."""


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
    """Its initial value is text. Blank means no argument, which differs from `[]`, `{}` and `null`."""

    def has_changed(self, initial: Any, data: Any) -> bool:
        def meaning(text: Any) -> str:
            return json.dumps(self.to_python(text), sort_keys=True) if (text or "").strip() else ""

        try:
            return meaning(initial) != meaning(data)
        except ValidationError:
            return True


class ContainerField(JSONArgumentField):
    """A JSON list, or a JSON object."""

    def __init__(self, kind: type, example: str) -> None:
        super().__init__(widget=forms.TextInput({"class": "sched-code"}))
        self.kind, self.example = kind, example

    def validate(self, value: Any) -> None:
        if not (value is None or isinstance(value, self.kind)):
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


def _default(parameter: Parameter) -> Any:
    """The parameter's default, as it would be typed and stored."""
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    return str(default) if isinstance(default, (*SENT_AS_TEXT, Path)) else default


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
    elif (get_origin(kind) or kind) in LISTS and (unset or isinstance(value, list)):
        field, hint = ContainerField(list, '["a", 1]'), _("JSON, such as %s.") % '["a", 1]'
    elif (get_origin(kind) or kind) in OBJECTS and (unset or isinstance(value, dict)):
        field, hint = ContainerField(dict, '{"a": 1}'), _("JSON, such as %s.") % '{"a": 1}'
    else:
        field, hint = (
            AnyField(),
            _('Text, a number, true, false or JSON. For digits as text, use quotes: "42".'),
        )
    if isinstance(field, JSONField) and not unset:
        initial = Typed(json.dumps(value, ensure_ascii=False))
    default = _default(parameter)
    need = _("Required.") if default is EMPTY else _("Blank means %s.") % Truncator(repr(default)).chars(80)
    field.label, field.initial, field.required = parameter.name, initial, False
    field.help_text = escape(" ".join(filter(None, [parameter.help, hint, need])))
    return field


class ArgumentsForm(forms.Form):
    """Shows some arguments by name. `apply` lays the fields that were changed over a set of arguments."""

    prefix = "argument"
    is_known = False
    """Whether the action was found."""

    def __init__(
        self, path: str, args: Any, kwargs: Any, data: Any = None, *, takes_item: bool = False
    ) -> None:
        """With `takes_item`, the first parameter gets the item of a fan-out, and so has no field."""
        super().__init__(data)
        self.path, self.parameters = path.strip(), list[Parameter]()
        self.drawn_from = args, kwargs
        self.is_command = self.path.startswith(COMMAND_PREFIX)
        with suppress(ValidationError):
            if isinstance(args, list) and isinstance(kwargs, dict):
                self.parameters, self.is_known = list(actions.resolve(self.path).parameters), True
        if takes_item and self.parameters and self.parameters[0].positional:
            del self.parameters[0]
        self.positional = [each for each in self.parameters if each.positional]
        self.takes_rest = self.is_command and any(each.annotation is list for each in self.positional)
        """Whether a command's last positional takes all the remaining arguments."""
        if self.is_command and self.parameters and not self._can_place(args):
            self.parameters = self.positional = []
        self.shown = self.by_name(args, kwargs) if self.parameters else {}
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

    def drawn_from_json(self) -> str:
        return json.dumps(self.drawn_from)

    def typed(self) -> dict[str, Any]:
        """What its user has typed over the values that the fields were drawn with."""
        if not self.is_bound:
            return dict(self.initial)
        return {name: Typed(self[name].data or "") for name in self.changed_data}

    def overrides(self) -> dict[str, Any]:
        """The changed fields as keyword arguments. A field that was emptied gives its parameter's default."""
        found = {}
        for each in self.parameters if self.is_valid() else ():
            if each.name in self.changed_data:
                found[each.name] = self.cleaned_data[each.name] if self[each.name].data else _default(each)
                if found[each.name] is EMPTY:
                    self.add_error(each.name, _("This field is required."))
        return found

    def apply(
        self, args: list[Any], kwargs: dict[str, Any], *, complete: bool
    ) -> tuple[list[Any], dict[str, Any]]:
        """An argument that was positional stays so if it can. A blank field takes its argument away.

        Unless they must be `complete`, required arguments may be left to each run.
        """
        values = self.by_name(args, kwargs)
        for name in self.changed_data:
            in_json, typed = values.pop(name, EMPTY), self.cleaned_data[name] if self[name].data else EMPTY
            if in_json not in (self.shown.get(name, EMPTY), typed):
                self.add_error(
                    name, _("You have also changed it under “Arguments as JSON”. Keep one of the two.")
                )
            if typed is not EMPTY:
                values[name] = typed
        for each in self.parameters if complete else ():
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
    """Masks what Django's error reports would hide, however its name is given."""
    names: list[str] = []
    with suppress(ValidationError):
        names = [each.name for each in actions.resolve(path).parameters if each.positional]
    return (_mask_list(args, names) if isinstance(args, list) else mask(args)), mask(kwargs)


def mask(value: Any, name: str = "") -> Any:
    """Masks a whole value if its name, or anything in its text, looks secret."""
    text = f"{name} {value}" if isinstance(value, str) else name
    if SECRET_NAME.search(text) or ALSO_SECRET.search(text):
        return MASK
    if isinstance(value, Mapping):
        return {key: mask(item, str(key)) for key, item in value.items()}
    return _mask_list(value) if isinstance(value, list) else value


def _mask_list(values: list[Any], names: Sequence[str] = ()) -> list[Any]:
    """An item is named by its parameter, or by the option before it, as in `--token abc`."""
    masked, option = [], ""
    for place, value in enumerate(values):
        masked.append(mask(value, f"{option} {names[place] if place < len(names) else ''}"))
        option = value if isinstance(value, str) and value.startswith("-") and "=" not in value else ""
    return masked
