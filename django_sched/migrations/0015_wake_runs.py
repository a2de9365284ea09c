from django.db import migrations, models

import django_sched.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0014_alert_channels"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="wakes",
            field=models.JSONField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="woken_call",
            field=models.IntegerField(blank=True, null=True),
        ),
        migrations.AddIndex(
            model_name="run",
            index=django_sched.models.fields.SparseIndex(
                fields=["finished_at"], name="sched_run_ended", rows=models.Q(("finished_at__isnull", False))
            ),
        ),
    ]
