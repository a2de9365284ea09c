from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0013_queue_runs_in_lanes"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="alert",
            name="sched_alert_once",
        ),
        migrations.AddField(
            model_name="alert",
            name="channel",
            field=models.CharField(blank=True, db_default="", default="", max_length=16),
        ),
        migrations.AlterField(
            model_name="alert",
            name="kind",
            field=models.CharField(
                choices=[
                    ("failed", "Failed"),
                    ("stuck", "Stuck"),
                    ("run_failed", "One run failed"),
                    ("late", "Late"),
                ],
                max_length=10,
            ),
        ),
        migrations.AddConstraint(
            model_name="alert",
            constraint=models.UniqueConstraint(
                fields=("task", "kind", "channel", "ongoing"), name="sched_alert_once"
            ),
        ),
    ]
