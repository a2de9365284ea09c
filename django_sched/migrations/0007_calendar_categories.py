from typing import Any

from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor


def recount_positions(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """BYSETPOS now counts open days. The stored next times come from counting all days, as with no calendar.

    Saying so makes the scheduler move them as after an edit of the calendar, and so none runs twice.
    """
    model: Any = apps.get_model("django_sched", "Cursor")
    cursors = model._base_manager.using(schema_editor.connection.alias).filter(enabled=True)
    cursors.filter(schedule__icontains="BYSETPOS", closures__endswith=";skip").update(closures="")


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0006_alert_for_one_run"),
    ]

    operations = [
        migrations.AddField(
            model_name="calendar",
            name="categories",
            field=models.CharField(
                blank=True,
                db_default="",
                default="",
                help_text="More kinds of its holidays to close, such as bank.",
                max_length=200,
                verbose_name="categories",
            ),
        ),
        migrations.AlterField(
            model_name="calendar",
            name="closed",
            field=models.TextField(
                blank=True,
                help_text="On each line a date or a range, and its name if you like: 2027-12-24..2027-12-31 Winter break",
                verbose_name="also closed on",
            ),
        ),
        migrations.AlterField(
            model_name="calendar",
            name="country",
            field=models.CharField(
                blank=True,
                help_text="Its public holidays are closed. A code, such as DE or NYSE.",
                max_length=100,
                verbose_name="country or market",
            ),
        ),
        migrations.AlterField(
            model_name="calendar",
            name="open",
            field=models.TextField(
                blank=True,
                help_text="On each line a date or a range, and its name if you like: 2027-12-24..2027-12-31 Winter break",
                verbose_name="open even on",
            ),
        ),
        migrations.AlterField(
            model_name="calendar",
            name="weekdays",
            field=models.CharField(
                blank=True,
                help_text="Such as sun-thu,sat. Blank means the country's working days, or else mon-fri.",
                max_length=100,
                verbose_name="open weekdays",
            ),
        ),
        migrations.RunPython(recount_positions, migrations.RunPython.noop, hints={"model_name": "cursor"}),
    ]
