from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("django_sched", "0010_rename_release_to_code_version")]

    operations = [
        migrations.RemoveField(model_name="task", name="closures"),
        migrations.RenameField(model_name="cursor", old_name="closures", new_name="closed_days"),
    ]
