from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0004_store_origin_and_interval"),
    ]

    operations = [
        migrations.AddField(
            model_name="lease",
            name="commits",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="node",
            name="groups",
            field=models.JSONField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="snoozed_for",
            field=models.DurationField(blank=True, null=True),
        ),
    ]
