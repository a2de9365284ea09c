from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from django import forms
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models
from django.db.models.lookups import IContains
from django.utils import timezone
from django.utils.text import format_lazy
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_sched.text.durations import format_duration, parse_duration

if TYPE_CHECKING:
    DateTimeField = models.DateTimeField[Any, Any]
    DurationField = models.DurationField[Any, Any]
    CharField = models.CharField[str, str]
else:
    CharField, DateTimeField, DurationField = models.CharField, models.DateTimeField, models.DurationField


class NameField(CharField):
    """Text that every database compares exactly, and that is stored without surrounding spaces.

    By default MySQL ignores case, accents and trailing spaces.
    """

    def db_parameters(self, connection: Any) -> Any:
        collation = "utf8mb4_bin" if connection.vendor == "mysql" else None
        return {**super().db_parameters(connection), "collation": collation}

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
        if compiler.connection.vendor == "postgresql" and not settings.USE_TZ and not compiler.query.subquery:
            sql = f"({sql} AT TIME ZONE 'UTC')"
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
