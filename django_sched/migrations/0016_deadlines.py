import django.db.models.deletion
from django.db import migrations, models

import django_sched.models.database
import django_sched.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0015_wake_runs"),
    ]

    operations = [
        migrations.CreateModel(
            name="DeadlineState",
            fields=[
                (
                    "task",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="deadline_state",
                        serialize=False,
                        to="django_sched.task",
                    ),
                ),
                ("judged_until", django_sched.models.fields.InstantField()),
                ("late_for", django_sched.models.fields.InstantField(null=True)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AddField(
            model_name="task",
            name="deadline",
            field=models.CharField(
                blank=True,
                db_default="",
                default="",
                help_text="Alert if a run has not completed in time: 4h after it was due, or by 06:00.",
                max_length=50,
                verbose_name="deadline",
            ),
        ),
        migrations.AddField(
            model_name="task",
            name="deadline_since",
            field=django_sched.models.fields.InstantField(
                default=django_sched.models.database.utcnow, editable=False, null=True
            ),
        ),
    ]
