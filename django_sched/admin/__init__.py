"""The admin pages. Importing this registers them on the default site."""

from django.contrib import admin

from django_sched.admin.runs import RunAdmin
from django_sched.admin.schedulers import NodeAdmin
from django_sched.admin.tasks import TaskAdmin
from django_sched.models import Node, Run, Task

__all__ = ["NodeAdmin", "RunAdmin", "TaskAdmin", "register"]


def register(site: admin.AdminSite) -> None:
    """Add tasks, runs and schedulers to a site. Their pages link to each other, so they go together."""
    site.register(Task, TaskAdmin)
    site.register(Run, RunAdmin)
    site.register(Node, NodeAdmin)


register(admin.site)
