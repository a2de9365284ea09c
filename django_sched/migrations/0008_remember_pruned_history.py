import django.db.models.deletion
from django.apps.registry import Apps
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Max, Min

import django_sched.models.fields


def assume_pruned(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Take the time from each task's creation to the oldest run that a scheduler made of it as pruned.

    No creation time is stored, but no task is older than its table. Backfills and retries do not count as the
    oldest run, because they outlast the runs around them.
    """
    connection = schema_editor.connection
    tasks, runs, periods = (
        apps.get_model("django_sched", name)._base_manager.using(connection.alias)
        for name in ("Task", "Run", "PrunedPeriod")
    )
    applied = MigrationRecorder(connection).migration_qs.filter(app="django_sched")
    installed = django_sched.models.fields.InstantField().to_python(
        applied.aggregate(at=Min("applied"))["at"]
    )
    occurrences = runs.filter(key="", is_manual=False).values_list("task")
    made = occurrences.filter(attempt=1).exclude(trigger="backfill")
    oldest_made = dict(made.annotate(Min("scheduled_for")))
    spans = occurrences.annotate(Min("scheduled_for"), Max("scheduled_for"))
    restarted = dict(tasks.values_list("pk", "restarted_at"))
    new = [
        periods.model(
            task_id=task_id,
            start=min(installed or first, restarted[task_id], first),
            end=oldest_made.get(task_id, last),
        )
        for task_id, first, last in spans
        if task_id in restarted
    ]
    periods.bulk_create(new, 500)


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0007_calendar_categories"),
    ]

    operations = [
        migrations.CreateModel(
            name="PrunedPeriod",
            fields=[
                (
                    "task",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="django_sched.task",
                    ),
                ),
                ("start", django_sched.models.fields.InstantField()),
                ("end", django_sched.models.fields.InstantField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.RunPython(assume_pruned, migrations.RunPython.noop, hints={"model_name": "prunedperiod"}),
    ]
