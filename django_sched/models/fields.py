"""Fields that behave alike on every database, and the check for values that it would refuse or change."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from django import forms
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import connections, models
from django.db.models import Index, Q
from django.db.models.lookups import IContains
from django.utils import timezone
from django.utils.text import format_lazy
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_sched.models.database import alias
from django_sched.text.durations import format_duration, parse_duration
from django_sched.vendors import vendor_of

if TYPE_CHECKING:
    DateTimeField = models.DateTimeField[Any, Any]
    DurationField = models.DurationField[Any, Any]
    CharField = models.CharField[str, str]
else:
    CharField, DateTimeField, DurationField = models.CharField, models.DateTimeField, models.DurationField

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class NameField(CharField):
    """Text that every database compares exactly, and that is stored without surrounding spaces."""

    def db_parameters(self, connection: Any) -> Any:
        return {**super().db_parameters(connection), "collation": vendor_of(connection).EXACT_COLLATION}

    def get_prep_value(self, value: Any) -> Any:
        return super().get_prep_value(value.strip() if isinstance(value, str) else value)


@NameField.register_lookup
class NameContains(IContains):
    """`icontains`, which MySQL would otherwise leave to the column's exact collation."""

    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        column, column_params = self.process_lhs(compiler, connection)
        pattern, pattern_params = self.process_rhs(compiler, connection)
        return f"UPPER({column}) LIKE UPPER({pattern})", (*column_params, *pattern_params)


class InstantField(DateTimeField):
    """Stored in UTC and read back aware, whatever `USE_TZ` says. A naive value is in `TIME_ZONE`."""

    def to_python(self, value: Any) -> datetime | None:
        instant: datetime | None = super().to_python(value)
        if instant is None:
            return None
        if timezone.is_naive(instant):
            instant = instant.replace(tzinfo=timezone.get_default_timezone())
        try:
            return instant.astimezone(UTC)
        except OverflowError:
            raise ValidationError(_("Check the year.")) from None

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        if not prepared:
            value = self.get_prep_value(value)
        if isinstance(value, datetime) and not connection.features.supports_timezones:
            value = value.replace(tzinfo=None)
        return connection.ops.adapt_datetimefield_value(value)

    def select_format(self, compiler: Any, sql: str, params: Any) -> tuple[str, Any]:
        # Without USE_TZ, PostgreSQL would answer in local time, which is ambiguous in a repeated hour.
        if not settings.USE_TZ and not compiler.query.subquery:
            sql = vendor_of(compiler.connection).IN_UTC.format(sql)
        return sql, params

    def from_db_value(self, value: datetime | None, expression: Any, connection: Any) -> datetime | None:
        if value is None:
            return None
        if value.tzinfo and connection.features.supports_timezones:
            return value.astimezone(UTC)
        return value.replace(tzinfo=UTC)


def one_of(choices: type[models.TextChoices]) -> dict[str, Any]:
    """A field's options, with a refusal that lists the choices."""
    refusal = format_lazy(gettext_lazy("%(value)r is not one of: {}."), ", ".join(choices.values))
    return {"choices": choices, "error_messages": {"invalid_choice": refusal}}


def _duration_or_none(value: Any) -> timedelta | None:
    return None if value is None or (isinstance(value, str) and not value.strip()) else parse_duration(value)


class TextDurationFormField(forms.Field):
    def prepare_value(self, value: Any) -> Any:
        return format_duration(value) if isinstance(value, timedelta) else value

    def to_python(self, value: Any) -> timedelta | None:
        return _duration_or_none(value)


class TextDurationField(DurationField):
    """A duration that is also accepted, and shown, as text such as `90s` or `20m`."""

    def to_python(self, value: Any) -> timedelta | None:
        return _duration_or_none(value)

    def get_prep_value(self, value: Any) -> Any:
        return self.to_python(value) if isinstance(value, str) else value

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        return super().get_db_prep_value(self.get_prep_value(value), connection, prepared)

    def value_to_string(self, obj: models.Model) -> str:
        value = self.to_python(self.value_from_object(obj))
        return "" if value is None else format_duration(value)

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        return super().formfield(*args, **{"form_class": TextDurationFormField, **kwargs})


def text_problem(text: str) -> str:
    """Why no database can store this text, or "". It makes no query."""
    if not (found := _NOT_TEXT.search(text)):
        return ""
    if found[0] == "\0":
        return _("Null characters are not allowed.")
    return _("%a is half of a surrogate pair, not a character.") % found[0]


class StorageCheck:
    """Asks the database about unusual values. Use one for a whole batch: it remembers the answers."""

    def __init__(self) -> None:
        self._vendor = vendor_of(connections[alias()])
        self._accepted: dict[bool, set[str]] = {False: set(), True: set()}  # in text, and in JSON

    def problem(self, value: Any) -> str:
        """Why a field's value would not be stored as it is, or ""."""
        if isinstance(value, str):
            return text_problem(value) or self._encoding_problem(value, in_json=False)
        if not (value and isinstance(value, list | dict)):
            return ""
        most = self._vendor.JSON_DEPTH
        numbers = []
        for depth, level in enumerate(_levels(value), 1):
            if depth > most:
                return _("This JSON is nested more than %d deep.") % most
            numbers += [item for item in level if isinstance(item, int | float)]
        if changed := self._vendor.changed_numbers(numbers):
            return _("The database would change the number %.40r. Pass it as a string.") % changed[0]
        return self._encoding_problem(json.dumps(value, ensure_ascii=False), in_json=True)

    def _encoding_problem(self, text: str, *, in_json: bool) -> str:
        if text.isascii():
            return ""
        unknown, accepts = (
            set(text) - self._accepted[in_json],
            partial(self._vendor.can_encode, in_json=in_json),
        )
        if unknown and not accepts("".join(unknown)):
            refused = next(each for each in sorted(unknown, reverse=True) if not accepts(each))
            return _("The database's encoding has no character U+%04X.") % ord(refused)
        self._accepted[in_json] |= unknown
        return ""


def _levels(value: Any) -> Iterator[list[Any]]:
    """The items of a list or dict, then those of the lists and dicts among them, and so on."""
    level = [value]
    while nested := [item for item in level if isinstance(item, list | dict)]:
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
        yield level


class SparseIndex(Index):
    """An index that needs only some `rows`. MySQL indexes them all, and would warn of a `condition`."""

    def __init__(self, *, fields: list[str], name: str, rows: Q) -> None:
        super().__init__(fields=fields, name=name)
        self.rows = rows

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        condition = self.rows if schema_editor.connection.features.supports_partial_indexes else None
        # Leave out a column that the condition fixes. PostgreSQL would not seek by it, nor by those after it.
        fixed = {lookup for lookup, _value in condition.deconstruct()[1]} if condition else ()
        fields = [name for name in self.fields if name not in fixed]
        index = Index(fields=fields, name=self.name, condition=condition)
        return index.create_sql(model, schema_editor, using, **kwargs)

    def deconstruct(self) -> Any:
        path, args, kwargs = super().deconstruct()
        return path, args, kwargs | {"rows": self.rows}
