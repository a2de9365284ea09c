from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

import django_sched.models.fields

BATCH = 500


def mark_manual_runs(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """The runs that followed a manual run have its time."""
    runs = apps.get_model("django_sched", "Run")._base_manager.using(schema_editor.connection.alias)
    times = list(runs.filter(trigger="manual").values_list("scheduled_for", flat=True).distinct())
    for first in range(0, len(times), BATCH):
        together = runs.filter(scheduled_for__in=times[first : first + BATCH])
        together.filter(trigger__in=["manual", "after"]).update(is_manual=True)


def reset_followers(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """An `@after` task's next interval starts at `last_at`, which until now was left over from a schedule."""
    cursors = apps.get_model("django_sched", "Cursor")._base_manager.using(schema_editor.connection.alias)
    cursors.filter(schedule__iexact="@after").update(last_at=None)


class Migration(migrations.Migration):
    dependencies = [("django_sched", "0003_count_used_retries")]

    operations = [
        migrations.AddField("run", "is_manual", models.BooleanField(db_default=False, default=False)),
        migrations.AddField(
            "run", "interval_start", django_sched.models.fields.InstantField(blank=True, null=True)
        ),
        migrations.RunPython(mark_manual_runs, migrations.RunPython.noop, hints={"model_name": "run"}),
        migrations.RunPython(reset_followers, migrations.RunPython.noop, hints={"model_name": "cursor"}),
    ]
