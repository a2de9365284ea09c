"""The table and the column keep their names, so that an older scheduler can go on during a deploy."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_sched", "0009_fill_intervals")]

    operations = [
        migrations.AlterModelTable("release", "django_sched_release"),
        migrations.RenameModel("Release", "CodeVersion"),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameField("node", "release", "code_version"),
                migrations.AlterField(
                    "node",
                    "code_version",
                    models.ForeignKey(
                        db_column="release_id",
                        db_constraint=False,
                        editable=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="django_sched.codeversion",
                    ),
                ),
            ]
        ),
        migrations.AlterModelOptions(
            "hold",
            {
                "default_permissions": (),
                "ordering": ["pk"],
                "permissions": [("hold_scheduler", "Can hold and release the scheduler")],
            },
        ),
    ]
