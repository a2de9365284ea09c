"""Reading another app's tables with plain SELECTs, so that the app need not be installed."""

from contextlib import suppress
from datetime import datetime, tzinfo
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.utils.translation import gettext as _

from django_sched.text.user_input import quoted

Row = dict[str, Any]


def rows(app: str, model: str, database: str | None, naive_zone: tzinfo) -> list[Row]:
    """A model's rows by id, with aware times. `naive_zone` is how the app reads them without USE_TZ."""
    if not database:
        database = DEFAULT_DB_ALIAS
        with suppress(LookupError):
            database = router.db_for_write(apps.get_model(app, model))
    if database not in connections:
        raise ValidationError(_("DATABASES has no entry %s.") % quoted(database))
    connection, table = connections[database], f"{app}_{model}"
    if table not in connection.introspection.table_names():
        raise ValidationError(
            _("The database %(database)s has no table %(table)s. --database names another.")
            % {"database": quoted(database), "table": table}
        )
    zone = connection.timezone if settings.USE_TZ else naive_zone

    def aware(value: Any) -> Any:
        return value.replace(tzinfo=value.tzinfo or zone) if isinstance(value, datetime) else value

    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)} ORDER BY id")
        columns = [column[0] for column in cursor.description]
        return [dict(zip(columns, map(aware, values), strict=True)) for values in cursor.fetchall()]
