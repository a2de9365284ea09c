"""Using the admin as a browser would."""

import html
import re

from django.contrib.auth.models import Permission, User
from django.test import Client
from django.urls import reverse
from django.utils.html import strip_tags

from django_sched import api
from django_sched.models import Lease, Node
from django_sched.models.database import DatabaseTime, utcnow

JOB = "tests.testapp.jobs.basic.nothing"


def add(name, schedule="@manual", **fields):
    return api.add(schedule, JOB, name=name, **fields)


def url(name, *objects):
    return reverse(f"admin:django_sched_{name}", args=[each.pk for each in objects])


def words(response):
    """What a reader sees."""
    assert response.status_code == 200
    return " ".join(html.unescape(strip_tags(response.text)).split())


def part(response, element_id):
    """The words of a `div` with no `div` inside."""
    found = re.search(rf'<div id="{element_id}".*?</div>', response.text, re.DOTALL)
    return " ".join(html.unescape(strip_tags(found[0])).split())


def staff(*permissions):
    user = User.objects.create(username=f"staff{User.objects.count()}", is_staff=True)
    user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
    client = Client()
    client.force_login(user)
    return client


def form_data(task=None, rows=(), **fields):
    """`rows` are the inline's, those of stored edges first."""
    data = {"name": "new", "action": JOB, "schedule": "@daily", "enabled": "on"}
    if task:
        data |= {"name": task.name, "schedule": task.schedule}
    data["dependencies-TOTAL_FORMS"] = len(rows)
    data["dependencies-INITIAL_FORMS"] = sum("id" in row for row in rows)
    for number, row in enumerate(rows):
        data |= {f"dependencies-{number}-{name}": getattr(value, "pk", value) for name, value in row.items()}
    return {name: value for name, value in (data | fields).items() if value is not None}


def scheduler(name="leader", *, leads=True, silence=0, **fields):
    """The rows that a running scheduler keeps."""
    Node.objects.create(
        id=name, started_at=utcnow(), seen=DatabaseTime() - silence, **{"workers": 8} | fields
    )
    if leads:
        Lease.objects.update_or_create(name=Lease.SCHEDULER, defaults={"holder": name, "expires": 1e12})
