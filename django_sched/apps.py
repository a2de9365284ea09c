import re
import sys
from typing import Any

from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _
from django.views.debug import get_default_exception_reporter_filter


class SchedConfig(AppConfig):
    name = "django_sched"
    verbose_name = _("Scheduler")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        from django_sched import checks  # noqa: F401
        from django_sched.runtime import middleware  # noqa: F401

        if "celery" in sys.modules:  # as in any Celery worker, which thus knows our task unasked
            from django_sched.remote import celery  # noqa: F401

        # Django's error mails and pages list the settings, and hide only those whose names look secret.
        reports: Any = get_default_exception_reporter_filter()
        if hidden := getattr(reports, "hidden_settings", None):
            reports.hidden_settings = re.compile(f"{hidden.pattern}|^ALERT_URLS$", hidden.flags)
