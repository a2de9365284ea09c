"""The form in which a task is added or edited."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from zoneinfo import available_timezones

from django import forms
from django.conf import settings
from django.contrib.admin import AdminSite
from django.core.exceptions import ValidationError
from django.forms.models import construct_instance
from django.utils import timezone
from django.utils.html import format_html, format_html_join
from django.utils.translation import gettext

from django_sched import actions, conf, schedules
from django_sched.admin.arguments import ArgumentsForm
from django_sched.admin.base import ConcurrentEdit
from django_sched.admin.edges import EdgeFormSet, describe_rows, rows_of
from django_sched.admin.editable import Change, Version, VersionedForm
from django_sched.admin.fields import (
    JSONField,
    NameField,
    SuggestingInput,
    TextField,
    date_and_time,
    in_words,
    options,
)
from django_sched.editing import checking, writer
from django_sched.models import Dependency, Task
from django_sched.models.database import read

DEFAULTED = ("catch_up", "retries", "retry_delay", "priority", "on_closed_day")
"""The folded-away fields that the model requires."""


def _actions() -> str:
    return format_html_join(
        "",
        '<option value="{0}" label="{1} {2}" data-signature="{1}" data-doc="{3}"></option>',
        ((each.path, each.signature, each.doc.partition("\n")[0], each.doc) for each in actions.discover()),
    )


@cache
def _zones() -> str:
    return options(sorted(available_timezones() - {"localtime"}))


class TaskForm(VersionedForm):
    """A task's fields, with a form for its `arguments` and a formset for its `edges`."""

    admin_site: AdminSite

    class Meta:
        field_classes = {
            "name": NameField,
            "group": NameField,
            "description": TextField,
            "args": JSONField,
            "kwargs": JSONField,
        }
        widgets = {
            "action": SuggestingInput(_actions),
            "on_timeout": SuggestingInput(_actions),
            "timezone": SuggestingInput(_zones),
            "group": SuggestingInput(lambda: options(sorted(conf.get().limited_groups))),
            "executor": SuggestingInput(lambda: options(conf.get().executors)),
            "schedule": forms.TextInput(
                {"class": "sched-code", "autocomplete": "off", "autocapitalize": "off"}
            ),
            "description": forms.Textarea({"rows": 3}),
            "args": forms.Textarea({"class": "sched-code", "rows": 2}),
            "kwargs": forms.Textarea({"class": "sched-code", "rows": 3}),
            "starts_at": date_and_time(),
            "ends_at": date_and_time(),
        }

    def add_parts(self) -> None:
        for name in self.fields.keys() & DEFAULTED:
            self.fields[name].required = False
        if "timezone" in self.fields:
            self.fields["timezone"].widget.attrs["placeholder"] = settings.TIME_ZONE
        for name in self.fields.keys() & {"starts_at", "ends_at"}:
            zone = timezone.get_current_timezone() if settings.USE_TZ else timezone.get_default_timezone()
            self.fields[name].help_text = format_html(gettext("In {zone}."), zone=zone)
        rows = self.stored.get("after", {})
        data = self.data if self.is_bound else None
        self.edges = EdgeFormSet(data, self.admin_site, rows, self.shown.get("after", {}))
        self.arguments = self._arguments_form()

    def _arguments_form(self) -> ArgumentsForm:
        """Bound to the fields that the page had, unless they are of another action and were left alone."""
        stored = self.initial.get("args") or [], self.initial.get("kwargs") or {}
        if not self.fields.keys() >= {"args", "kwargs"}:
            return ArgumentsForm("", *stored)
        action = self.data.get("action", self.initial.get("action", "")).strip()
        takes_item = self.edges.fans_out()
        try:
            args, kwargs = json.loads(self.data.get("_drawn_from", ""))
        except (ValueError, TypeError, RecursionError):
            args, kwargs = stored
        drawn = ArgumentsForm(self.data.get("_drawn_for", ""), args, kwargs, self.data, takes_item=takes_item)
        if self.is_bound and (drawn.path == action or drawn.has_changed()):
            return drawn
        return ArgumentsForm(action, args, kwargs, takes_item=takes_item)

    @property
    def media(self) -> Any:
        return super().media + self.edges.media

    def version_of(self, obj: Any) -> Version:
        edges = read(Dependency.objects.filter(task=obj.pk).order_by("pk"))
        return super().version_of(obj) | {"after": rows_of(edges)}

    def start_again(self) -> None:
        super().start_again()
        self._start_edges_again()
        self._start_arguments_again()

    def _start_edges_again(self) -> None:
        shown, stored, typed = self.shown["after"], self.stored["after"], self.edges.typed_rows()
        label, describe = gettext("Prerequisites"), partial(describe_rows, names=self.edges.names)
        for changes, rows in ((self.their_changes, stored), (self.own_changes, typed)):
            if rows != shown:
                changes.append(Change(label, describe(shown), describe(rows)))
        not_removed = {key: row for key, row in stored.items() if key in typed or key not in shown}
        changed = {key: row for key, row in typed.items() if row != shown.get(key)}
        self.edges = EdgeFormSet(None, self.admin_site, not_removed | changed)

    def _start_arguments_again(self) -> None:
        """Draw the fields from what the JSON boxes now hold, so that the two agree."""
        old, typed = self.arguments, self.arguments.typed()
        boxes = {name: self.initial.get(name) for name in ("args", "kwargs")}
        for name in boxes.keys() & self.fields.keys():
            with suppress(ValidationError):
                boxes[name] = self.fields[name].to_python(self.fields[name].prepare_value(boxes[name]))
        action, takes_item = str(self.initial.get("action", "")), self.edges.fans_out()
        self.arguments = ArgumentsForm(
            action, boxes["args"] or [], boxes["kwargs"] or {}, takes_item=takes_item
        )
        if typed and not self.arguments.fields:  # the action is mistyped
            self.arguments = ArgumentsForm(old.path, *old.drawn_from, takes_item=takes_item)
        self.arguments.initial = typed
        for name, value in typed.items():
            field = old.fields[name]
            self.own_changes.append(Change(name, in_words(field, field.initial), in_words(field, value)))

    def edges_changed(self) -> bool:
        return bool(self.edges.typed_rows() != self.stored.get("after", {}))

    def other_changes(self) -> list[str]:
        """For the history: what changed outside the task's own fields."""
        changed = {
            gettext("Arguments"): self.arguments.is_bound and self.arguments.has_changed(),
            gettext("Prerequisites"): self.edges_changed(),
        }
        return [label for label in changed if changed[label]]

    def clean(self) -> Any:
        for name in self.cleaned_data.keys() & DEFAULTED:
            if self.cleaned_data[name] in (None, ""):
                self.cleaned_data[name] = getattr(Task(), name)
        for name in self.cleaned_data.keys() & {"starts_at", "ends_at"}:
            if (at := self.cleaned_data[name]) and timezone.is_naive(at):
                self.cleaned_data[name] = at.replace(tzinfo=timezone.get_default_timezone())
        super().clean()
        self._clean_arguments()
        self.edges.refuse_cycles(self.instance)
        return self.cleaned_data

    def _post_clean(self) -> None:
        """Check the task with the page's prerequisites. Django's own step would use the stored ones."""
        task = construct_instance(self, self.instance)
        with_edges = partial(checking.check, task, self.edges.waits())
        for check in (with_edges, task.validate_constraints, task.validate_unique):
            try:
                check({field.name for field in task._meta.fields} - self.cleaned_data.keys())
            except ValidationError as error:
                errors = error.message_dict
                if (after := errors.pop("after", None)) and not self.edges.has_errors():
                    self.edges.non_form_errors().extend(after)
                self.add_error(None, ValidationError(errors))
        if self.edges.has_errors():
            self.add_error(None, gettext("Check the prerequisites."))

    def write(self, stored: Task, names: Iterable[str]) -> None:
        after = self.edges.waits() if self.edges_changed() else None
        try:
            writer.write([writer.Edit(stored, {name: getattr(self.instance, name) for name in names}, after)])
        except ValidationError as error:
            # Since the check, someone has taken the name or deleted a prerequisite.
            if isinstance(error, writer.Conflict) or "after" in getattr(error, "error_dict", ()):
                raise ConcurrentEdit from None
            raise

    def _clean_arguments(self) -> None:
        form, typed = self.arguments, self.cleaned_data
        args, kwargs = typed.get("args") or [], typed.get("kwargs") or {}
        has_json = typed.keys() >= {"args", "kwargs"} and isinstance(args, list) and isinstance(kwargs, dict)
        if form.is_valid() and has_json:
            complete = schedules.kind_of(typed.get("schedule", "")) != "manual"
            typed["args"], typed["kwargs"] = form.apply(args, kwargs, complete=complete)
        if form.errors:
            self.add_error(None, gettext("Check the arguments."))

    def full_clean(self) -> None:
        super().full_clean()
        if self.arguments.errors:  # the model would only say again that an argument is missing
            for name in {"args", "kwargs"} - {*self.changed_data}:
                self.errors.pop(name, None)
