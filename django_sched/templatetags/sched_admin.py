"""For the admin's templates."""

from collections.abc import Iterable
from secrets import token_urlsafe
from typing import Any

import django
from django import template
from django.apps import apps
from django.http import QueryDict
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from django_sched.models import Hold, Node, Run, Task
from django_sched.models.database import utcnow
from django_sched.templatetags import display
from django_sched.templatetags.display import Links

LISTED = 100

register = template.Library()

register.filter(display.exact)
register.filter(display.moment)
register.filter(display.relative)
register.filter(display.outcome)
register.filter(display.why)
register.filter(display.badge)
register.filter(display.href)
register.filter(display.kind_of)
register.filter(display.run_tags)
register.filter(display.run_badge)
register.filter(display.duration)


@register.filter
def has_errors(fieldset: Any) -> bool:
    return any(line.errors() for line in fieldset)


@register.filter
def href_of(links: Links, obj: Task | Run) -> SafeString:
    return display.href(links.of(obj))


@register.filter
def link_to(links: Links, obj: Task | Run) -> SafeString:
    return display.link(links.of(obj), obj)


@register.simple_tag(takes_context=True)
def link_list(context: Any, objects: Iterable[Task | Run]) -> SafeString:
    return display.listing((link_to(context["links"], obj) for obj in objects), LISTED)


@register.simple_tag(takes_context=True)
def page_url(context: Any, obj: Task | Run, page: str) -> str:
    return str(context["links"].url(type(obj), page, obj.pk))


@register.simple_tag(takes_context=True)
def post_tokens(context: Any) -> SafeString:
    """The CSRF token, and the one by which `admin.base.atomic_post` knows a repeated POST."""
    field = '<input type="hidden" name="{}" value="{}">'
    return format_html(field * 2, "csrfmiddlewaretoken", context["csrf_token"], "_once", token_urlsafe(12))


@register.simple_tag
def clock() -> str:
    return display.exact(utcnow())


@register.inclusion_tag("django_sched/admin/parts/banner.html", takes_context=True)
def banner(context: Any) -> dict[str, Any]:
    """Why nothing will start. It needs only the request, so Django's own pages can have it too."""
    hold, request = Hold.objects.first(), context["request"]
    may_release = hold and request.user.has_perm("django_sched.hold_scheduler")
    return {
        "hold": hold,
        "release_url": may_release and Links(request.current_app, (), {}).url(Node, "release"),
        "alive": Node.objects.alive().filter(remote=False, stopping=False).exists(),
    }


@register.simple_tag
def page_numbers(changelist: Any) -> Any:
    return changelist.paginator.get_elided_page_range(changelist.page_num, on_each_side=2, on_ends=1)


@register.inclusion_tag("django_sched/admin/parts/menu.html")
def filter_menu(changelist: Any, spec: Any) -> dict[str, Any]:
    """A list filter as a menu. One with a template of its own is drawn by that template."""
    choices = list(spec.choices(changelist))
    chosen = [choice.get("display") for choice in choices[1:] if choice.get("selected")]
    context = {"title": spec.title, "choices": choices, "spec": spec, "chosen": chosen and chosen[0]}
    if spec.template != "admin/filter.html":
        context["content"] = render_to_string(spec.template, context)
    return context


@register.inclusion_tag("django_sched/admin/parts/breadcrumbs.html", takes_context=True)
def breadcrumbs(context: Any, last: Any = "") -> dict[str, Any]:
    opts, links = context["opts"], context["links"]
    app_url = reverse("admin:app_list", args=[opts.app_label], current_app=links.site)
    trail = [(links.home(), _("Home")), (app_url, opts.app_config.verbose_name)]
    plural = capfirst(opts.verbose_name_plural)
    if last:
        url, _mark, query = links.url(opts.model, "changelist").partition("?")
        filters = QueryDict(query).get("_changelist_filters")
        trail.append((f"{url}?{filters}" if filters else url, plural))
    as_list = django.VERSION >= (6, 1) or apps.is_installed("jazzmin")
    return {"trail": trail, "last": last or plural, "as_list": as_list}
