"""A task's tags are a list in its own row. `Tag` indexes them, which not every database can do for JSON."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_sched import limits
from django_sched.models.database import Internal, batched, read_columns, task_model
from django_sched.models.fields import NameField
from django_sched.text.user_input import quoted, trim


def clean_tags(typed: Any) -> list[str]:
    """The sorted, distinct tags of a list, or of text with commas between them."""
    if isinstance(typed, str):
        typed = [part for part in typed.replace("\n", ",").split(",") if trim(part)]
    if isinstance(typed, dict | bytes) or not isinstance(typed, Iterable | None):
        raise ValidationError(_('Tags are a list of text, such as ["tenant:42"].'))
    tags = sorted({_clean_tag(tag) for tag in typed or ()})
    if len(tags) > limits.TAGS:
        raise ValidationError(_("A task can have at most %d tags.") % limits.TAGS)
    return tags


def _clean_tag(typed: Any) -> str:
    if not isinstance(typed, str):
        raise ValidationError(_('The tag %s is not text, such as "tenant:42".') % quoted(typed))
    tag = trim(str(typed))
    if not 0 < len(tag) <= limits.TAG_LENGTH:
        message = _("The tag %(tag)s must have from 1 to %(most)d characters.")
        raise ValidationError(message % {"tag": quoted(tag), "most": limits.TAG_LENGTH})
    if "," in tag:
        raise ValidationError(_("The tag %s has a comma.") % quoted(tag))
    if hidden := [ord(letter) for letter in tag if not letter.isprintable()]:
        message = _("The tag %(tag)s has the invisible character U+%(code)04X.")
        raise ValidationError(message % {"tag": quoted(tag), "code": hidden[0]})
    return tag


class TagsFormField(forms.Field):
    def prepare_value(self, value: Any) -> Any:
        return ", ".join(map(str, value)) if isinstance(value, list) else value

    def to_python(self, value: Any) -> list[str]:
        return clean_tags(value)


class TagsField(models.JSONField):
    """A list of tags, which forms show as text with commas."""

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        options = {"form_class": TagsFormField, "show_hidden_initial": False, **kwargs}
        return models.Field.formfield(self, *args, **options)


class Tag(Internal):
    """One tag of one task. Only `index_tags` writes these rows."""

    pk = models.CompositePrimaryKey("name", "task")
    name = NameField(gettext_lazy("name"), max_length=limits.TAG_LENGTH)
    task = models.ForeignKey("django_sched.Task", models.CASCADE, related_name="tag_rows")


def index_tags(task_ids: Iterable[int], using: str) -> None:
    """Make the `Tag` rows of these tasks match their tags. Call it in the transaction that wrote them."""
    for ids in batched(task_ids):
        rows = []
        for pk, values in read_columns(task_model().objects.using(using), ids, "tags"):
            with suppress(ValidationError):  # stored without validation; `sched check` reports it
                tags = [] if isinstance(values, Exception) else clean_tags(values[0])
                rows += [Tag(name=tag, task_id=pk) for tag in tags]
        Tag.objects.using(using).filter(task__in=ids).delete()
        Tag.objects.using(using).bulk_create(rows, batch_size=5_000)
