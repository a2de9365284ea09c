import sys

from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class SchedConfig(AppConfig):
    name = "django_sched"
    verbose_name = _("Scheduler")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from django_sched import checks  # noqa: F401
        from django_sched.runtime import middleware  # noqa: F401

        if "celery" in sys.modules:  # as in any Celery worker, which thus knows our task unasked
            from django_sched.remote import celery  # noqa: F401
