"""Adding, editing and deleting tasks."""

from django_sched.admin.base import SchedAdmin
from django_sched.admin.edges import DependencyInline
from django_sched.admin.forms import TaskForm


class TaskAdmin(SchedAdmin):
    form = TaskForm
    inlines = [DependencyInline]
    list_display = ["name", "schedule", "enabled"]
    search_fields = ["name", "action"]
    ordering = ["name"]
