"""For the admin's templates."""

from datetime import timedelta
from typing import Any

import django
from django import template
from django.utils.safestring import SafeString

from django_sched import display
from django_sched.durations import describe_duration
from django_sched.models import Node, Run

register = template.Library()

register.filter(display.moment)
register.filter(display.relative)
register.filter(display.outcome)
register.filter(display.badge)


@register.filter
def run_badge(run: Run) -> SafeString:
    return display.badge(run.state, display.state_label(run))


@register.filter
def duration(value: timedelta | float | None) -> str:
    if value is None:
        return ""
    return describe_duration(value if isinstance(value, timedelta) else timedelta(seconds=value))


@register.simple_tag
def scheduler_is_alive() -> bool:
    return Node.objects.alive().filter(remote=False, stopping=False).exists()


@register.inclusion_tag("django_sched/admin/parts/breadcrumbs.html", takes_context=True)
def breadcrumbs(context: Any, last: Any = "") -> dict[str, Any]:
    return {"opts": context["opts"], "last": last, "as_list": django.VERSION >= (6, 1)}
