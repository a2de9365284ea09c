"""The task's own fields, and the range of a backfill."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any
from zoneinfo import available_timezones

from django import forms
from django.conf import settings
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_sched import actions, conf
from django_sched.models import Task

if TYPE_CHECKING:
    ModelForm = forms.ModelForm[Task]
else:
    ModelForm = forms.ModelForm

DEFAULTED = ("catch_up", "retries", "retry_delay", "priority")
"""The folded-away fields that the model requires."""


class SuggestingInput(forms.TextInput):
    """A text box with a `<datalist>`, whose options are found only when it is drawn."""

    def __init__(self, options: Callable[[], str]) -> None:
        super().__init__({"class": "vTextField sched-code", "autocomplete": "off", "spellcheck": "false"})
        self.options = options

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        box = super().render(name, value, {**(attrs or {}), "list": f"{name}_options"}, renderer)
        return format_html('{}<datalist id="{}_options">{}</datalist>', box, name, self.options())


def _options(values: Iterable[str]) -> str:
    return format_html_join("", '<option value="{}"></option>', ((value,) for value in values))


def _actions() -> str:
    return format_html_join(
        "",
        '<option value="{0}" label="{1} {2}" data-signature="{1}" data-doc="{3}"></option>',
        ((each.path, each.signature, each.doc.partition("\n")[0], each.doc) for each in actions.discover()),
    )


@cache
def _zones() -> str:
    return _options(sorted(available_timezones() - {"localtime"}))


class TaskForm(ModelForm):
    class Meta:
        widgets = {
            "action": SuggestingInput(_actions),
            "on_timeout": SuggestingInput(_actions),
            "timezone": SuggestingInput(_zones),
            "group": SuggestingInput(lambda: _options(conf.get().group_limits)),
            "executor": SuggestingInput(lambda: _options(conf.get().executors)),
            "schedule": forms.TextInput({"class": "vTextField sched-code", "autocomplete": "off"}),
            "description": forms.Textarea({"class": "vLargeTextField", "rows": 2}),
            "args": forms.Textarea({"class": "vLargeTextField sched-code", "rows": 2}),
            "kwargs": forms.Textarea({"class": "vLargeTextField sched-code", "rows": 3}),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in self.fields.keys() & DEFAULTED:
            self.fields[name].required = False
        for name in self.fields.keys() & {"args", "kwargs"}:
            self.fields[name].error_messages["invalid"] = _(
                "This is not JSON, which needs double quotes around text."
            )
        if "timezone" in self.fields:
            self.fields["timezone"].widget.attrs["placeholder"] = settings.TIME_ZONE
        for name in self.fields.keys() & {"starts_at", "ends_at"}:
            zone = timezone.get_current_timezone() if settings.USE_TZ else timezone.get_default_timezone()
            self.fields[name].help_text = format_html(gettext("In {zone}."), zone=zone)
            if self.initial.get(name) and not settings.USE_TZ:  # the model's are aware even then
                self.initial[name] = timezone.make_naive(self.initial[name], zone)

    def clean(self) -> dict[str, Any] | None:
        for name in self.cleaned_data.keys() & DEFAULTED:
            if self.cleaned_data[name] in (None, ""):
                self.cleaned_data[name] = getattr(Task(), name)
        return super().clean()


class BackfillForm(forms.Form):
    start = forms.DateField(label=_("First day"), widget=forms.DateInput({"type": "date"}, "%Y-%m-%d"))
    end = forms.DateField(label=_("Last day"), widget=forms.DateInput({"type": "date"}, "%Y-%m-%d"))
    downstream = forms.BooleanField(
        label=_("Also the @after tasks that follow it"), required=False, initial=True
    )
