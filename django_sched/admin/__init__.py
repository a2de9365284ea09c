"""The admin pages. Importing this registers them on the default site."""

from django.contrib import admin

from django_sched.admin.tasks import TaskAdmin
from django_sched.models import Task

__all__ = ["TaskAdmin", "register"]


def register(site: admin.AdminSite) -> None:
    """Add tasks, runs and schedulers to a site. Their pages link to each other, so they go together."""
    site.register(Task, TaskAdmin)


register(admin.site)
