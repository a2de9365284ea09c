from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0005_survive_failovers_and_wrong_clocks"),
    ]

    operations = [
        migrations.AlterField(
            model_name="alert",
            name="kind",
            field=models.CharField(
                choices=[("failed", "Failed"), ("stuck", "Stuck"), ("run_failed", "One run failed")],
                max_length=10,
            ),
        ),
    ]
