from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models import Exists, OuterRef

import django_sched.models.fields
from django_sched.models.database import batched, utcnow


def upgrade_one_off_runs(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Each now speaks only for itself. One whose key has since been used again gives way to the newer."""
    runs, keys = (
        apps.get_model("django_sched", name)._base_manager.using(schema_editor.connection.alias)
        for name in ("Run", "RunKey")
    )
    one_offs = runs.filter(trigger="one_off")
    one_offs.filter(own_kwargs__isnull=True).update(own_kwargs={})
    same_key = keys.filter(task=OuterRef("task"), key=OuterRef("key"))
    older = one_offs.filter(
        Exists(same_key.exclude(scheduled_for=OuterRef("scheduled_for"))), finished_at=None
    )
    for ids in batched(list(older.filter(by_hand=False).values_list("pk", flat=True))):
        runs.filter(pk__in=ids).update(superseded=True)
        runs.filter(pk__in=ids, state="pending", parts=None).update(
            state="failed",
            reason="cancelled",
            error="Replaced by a newer run with the same key.",
            finished_at=utcnow(),
        )


class Migration(migrations.Migration):
    dependencies = [("django_sched", "0016_deadlines")]

    operations = [
        migrations.AddIndex(
            "run",
            models.Index(
                fields=["key", "task", "scheduled_for", "attempt"],
                name="sched_run_key",
                opclasses=["varchar_pattern_ops", "int8_ops", "timestamptz_ops", "int4_ops"],
            ),
        ),
        migrations.RunPython(upgrade_one_off_runs, migrations.RunPython.noop, hints={"model_name": "run"}),
        migrations.DeleteModel("RunKey"),
        migrations.CreateModel(
            "RunKey",
            [
                (
                    "name",
                    django_sched.models.fields.NameField(max_length=220, primary_key=True, serialize=False),
                ),
                ("used_at", django_sched.models.fields.InstantField()),
            ],
            options={"default_permissions": ()},
        ),
    ]
