from django.db import models

from django_sched.models.database import PrimaryQuerySet


class Release(models.Model):
    """One version of all the declarations. The ids tell in which order the versions first appeared."""

    digest = models.CharField(max_length=64, unique=True)
    # Every jobs module could be imported, and every declaration was valid.
    sound = models.BooleanField()
    # The tasks were last brought into line with this one.
    stored = models.BooleanField(default=False)

    objects = PrimaryQuerySet["Release"].as_manager()

    class Meta:
        base_manager_name = "objects"
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest
