"""Form fields, widgets and a list filter that look and work alike under every admin theme."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import ValidationError
from django.forms.utils import to_current_timezone
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_sched.text.user_input import visible


class SuggestingInput(forms.TextInput):
    """A text box with a `<datalist>`, whose options are found only when it is drawn."""

    def __init__(self, draw_options: Callable[[], str]) -> None:
        super().__init__({"class": "sched-code", "autocomplete": "off", "spellcheck": "false"})
        self.draw_options = draw_options

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        box = super().render(name, value, {**(attrs or {}), "list": f"{name}_options"}, renderer)
        return format_html('{}<datalist id="{}_options">{}</datalist>', box, name, self.draw_options())


def options(values: Iterable[str]) -> str:
    return format_html_join("", '<option value="{}"></option>', ((value,) for value in values))


def date_and_time() -> forms.SplitDateTimeWidget:
    """The browser's own pickers, which work on a phone."""
    return forms.SplitDateTimeWidget(
        date_format="%Y-%m-%d",
        time_format="%H:%M:%S",
        date_attrs={"type": "date"},
        time_attrs={"type": "time", "step": "1"},
    )


class TextField(forms.CharField):
    """Text in which a line break is always LF. Browsers send CRLF."""

    def to_python(self, value: Any) -> Any:
        text = super().to_python(value)
        return text and re.sub(r"\r\n?", "\n", text)

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool(self.to_python(initial) != self.to_python(data))


class NameField(forms.CharField):
    """A name without the invisible characters that pasting brings. They would make it a lookalike."""

    def to_python(self, value: Any) -> Any:
        return visible(super().to_python(value) or "")

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool(self.to_python(initial) != self.to_python(data))


def in_words(field: forms.Field, value: Any) -> str:
    """A field's initial or typed value, as someone would read it out from the form."""
    if isinstance(field, forms.BooleanField):
        return _("Yes") if value else _("No")
    if isinstance(field, forms.ChoiceField):
        choices: Any = field.choices
        return next((str(label) for key, label in choices if str(key) == str(value or "")), str(value))
    shown = field.prepare_value(value)
    if isinstance(shown, datetime):
        shown = f"{to_current_timezone(shown):%Y-%m-%d %H:%M:%S}"
    text = " ".join(filter(None, shown)) if isinstance(shown, list) else str("" if shown is None else shown)
    return text.strip() or _("(blank)")


class Typed(str):
    """Input, to be shown again just as it was typed."""


class JSONField(forms.Field):
    """JSON, with an error that says what is wrong and where."""

    def __init__(self, *, encoder: Any = None, decoder: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def bound_data(self, data: Any, initial: Any) -> Any:
        return Typed(data or "")

    def prepare_value(self, value: Any) -> Any:
        return value if value is None or isinstance(value, Typed) else json.dumps(value, ensure_ascii=False)

    def to_python(self, value: Any) -> Any:
        if not (text := (value or "").strip()):
            return None
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValidationError(_why_not_json(text, error)) from None

    def has_changed(self, initial: Any, data: Any) -> bool:
        try:
            sides = [None if side in ([], {}) else side for side in (initial, self.to_python(data))]
        except ValidationError:
            return True
        return json.dumps(sides[0], sort_keys=True) != json.dumps(sides[1], sort_keys=True)


def _why_not_json(text: str, error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return _("This JSON is nested too deeply, or has a number that is too long.")
    before, rest = text[: error.pos].rstrip(), text[error.pos :].lstrip()
    where = _("line %(line)d, column %(column)d") % {"line": error.lineno, "column": error.colno}
    if re.match(r",\s*[]}]", rest) or (before.endswith(",") and rest.startswith(("]", "}"))):
        cause = _("Remove the comma before the closing bracket.")
    elif rest.startswith(("True", "False", "None")):
        cause = _("Write true, false and null, not True, False and None.")
    elif rest.startswith(tuple("'“”‘’")) or "double quotes" in error.msg:  # noqa: RUF001
        cause = _('Put names and text in straight double quotes: "eu".')
    else:
        cause = f"{error.msg.removesuffix(' at')}."
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if len(text) < 200:
            cause += " " + _("Did you mean %s?") % json.dumps(ast.literal_eval(text), ensure_ascii=False)
    return _("This is not JSON (%(where)s). %(cause)s") % {"where": where, "cause": cause}


class FormFilter(admin.ListFilter):
    """A filter whose values are typed into a small form. If they are not valid, nothing matches."""

    template = "django_sched/admin/parts/form_filter.html"
    form_class: type[forms.Form]

    def __init__(self, request: HttpRequest, params: Any, model: Any, model_admin: Any) -> None:
        super().__init__(request, params, model, model_admin)
        self.typed = {name: params.pop(name)[-1] for name in self.expected_parameters() if name in params}
        self.form: Any = self.form_class(self.typed, auto_id=False)

    def has_output(self) -> bool:
        return True

    def expected_parameters(self) -> Any:
        return list(self.form_class.base_fields)

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        return self.form.narrow(queryset) if self.form.is_valid() else queryset.none()

    def choices(self, changelist: Any) -> Iterator[Any]:
        yield {"others": [pair for pair in changelist.params.items() if pair[0] not in self.form.fields]}
        if any(self.typed.values()):
            errors = " ".join(text for texts in self.form.errors.values() for text in texts)
            yield {"selected": True, "display": errors or self.form.describe()}
