from django.db import migrations, models

import django_sched.models.fields


class Migration(migrations.Migration):
    dependencies = [("django_sched", "0018_share_options_of_internal_tables")]

    operations = [
        migrations.AddIndex(
            "run",
            django_sched.models.fields.SparseIndex(
                fields=["task", "finished_at"],
                name="sched_run_task_ended",
                rows=models.Q(finished_at__isnull=False),
            ),
        ),
        migrations.AddIndex(
            "run",
            django_sched.models.fields.SparseIndex(
                fields=["reason", "scheduled_for"], name="sched_run_reason", rows=models.Q(reason__gt="")
            ),
        ),
    ]
