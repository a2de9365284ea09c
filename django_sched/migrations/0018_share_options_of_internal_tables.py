from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("django_sched", "0017_find_runs_by_key"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="alertcandidate",
            options={"base_manager_name": "objects", "default_permissions": ()},
        ),
        migrations.AlterModelOptions(
            name="command",
            options={"base_manager_name": "objects", "default_permissions": ()},
        ),
        migrations.AlterModelOptions(
            name="fingerprint",
            options={"base_manager_name": "objects", "default_permissions": ()},
        ),
        migrations.AlterModelOptions(
            name="lease",
            options={"base_manager_name": "objects", "default_permissions": ()},
        ),
        migrations.AlterModelOptions(
            name="prunedperiod",
            options={"base_manager_name": "objects", "default_permissions": ()},
        ),
        migrations.AlterModelOptions(
            name="runkey",
            options={"base_manager_name": "objects", "default_permissions": ()},
        ),
        migrations.AlterModelOptions(
            name="start",
            options={"base_manager_name": "objects", "default_permissions": ()},
        ),
    ]
