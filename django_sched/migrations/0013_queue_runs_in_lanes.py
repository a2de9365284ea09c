from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.models.functions import Cast, Concat

import django_sched.models.fields


def fill_lanes(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """The one-off runs that wait for their time."""
    runs = apps.get_model("django_sched", "Run")._base_manager.using(schema_editor.connection.alias)
    waiting = runs.filter(state="pending", trigger="one_off", by_hand=False, due_at=None)
    lane = Concat(Cast("task_id", models.CharField(max_length=20)), models.Value(":::1"))
    waiting.update(lane=lane, ready_at=models.F("scheduled_for"))


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0012_add_task_lock"),
    ]

    operations = [
        migrations.CreateModel(
            name="Start",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("group", django_sched.models.fields.NameField(max_length=100)),
                ("at", django_sched.models.fields.InstantField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="run",
            name="enqueued",
            field=models.JSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="error_class",
            field=models.CharField(blank=True, db_default="", default="", max_length=200),
        ),
        migrations.AddField(
            model_name="run",
            name="executor",
            field=models.CharField(
                blank=True, db_default="", default="", max_length=100, verbose_name="executor"
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="lane",
            field=django_sched.models.fields.NameField(blank=True, db_default="", default="", max_length=220),
        ),
        migrations.AddField(
            model_name="run",
            name="lock",
            field=django_sched.models.fields.NameField(
                blank=True, db_default="", default="", max_length=200, verbose_name="lock"
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="own_args",
            field=models.JSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="priority",
            field=models.IntegerField(blank=True, null=True, verbose_name="priority"),
        ),
        migrations.AddField(
            model_name="run",
            name="ready_at",
            field=django_sched.models.fields.InstantField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="superseded",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AlterField(
            model_name="run",
            name="waiting_for",
            field=models.CharField(
                blank=True,
                choices=[
                    ("turn", "An earlier run of its task"),
                    ("time", "Its start time"),
                    ("prerequisite", "A prerequisite"),
                    ("group", "Room in its group"),
                    ("parts", "Its parts"),
                    ("lock", "Its lock"),
                    ("rate", "Its group's rate limit"),
                ],
                db_default="",
                default="",
                max_length=15,
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=django_sched.models.fields.SparseIndex(
                fields=["state", "lane", "ready_at", "id"],
                name="sched_run_lane",
                rows=models.Q(("state", "pending")),
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=django_sched.models.fields.SparseIndex(
                fields=["lock", "state", "ready_at", "id"],
                name="sched_run_lock",
                rows=models.Q(("lock__gt", "")),
            ),
        ),
        migrations.RunPython(fill_lanes, migrations.RunPython.noop),
    ]
