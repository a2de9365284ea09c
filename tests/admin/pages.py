"""Using the admin as a browser would."""

import html
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from html.parser import HTMLParser
from threading import Barrier
from unittest import mock
from urllib.parse import urljoin

from django.contrib.auth.models import Permission, User
from django.db import connections
from django.test import Client
from django.urls import reverse
from django.utils.html import strip_tags

from django_sched import api, testing
from django_sched.models import Declaration, Lease, Node
from django_sched.models.database import DatabaseTime, utcnow
from django_sched.models.declaration import edge_values, values_of

JOB = "tests.testapp.jobs.basic.nothing"


def add(name, schedule="@manual", **fields):
    return api.add(schedule, JOB, name=name, **fields)


def finished(task, error=None, output=""):
    """A run that the engine has taken from start to end. Its job raises `error`, if there is one."""

    def job():
        print(output, end="")
        if error:
            raise ValueError(error)

    with mock.patch(JOB, side_effect=job):
        return testing.run(task)


def url(name, *objects):
    return reverse(f"admin:django_sched_{name}", args=[each.pk for each in objects])


def without(tags, text):
    return re.sub(rf"<({tags})\b.*?</\1>", "", text, flags=re.DOTALL)


def words(response):
    """What a reader sees."""
    assert response.status_code == 200
    return " ".join(html.unescape(strip_tags(without("datalist", response.text))).split())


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


class Page(HTMLParser):
    """An open page, whose buttons send what a browser would."""

    def __init__(self, response):
        super().__init__()
        assert response.status_code == 200
        self.client, request = response.client, response.wsgi_request
        self.address, self.response = request.get_full_path(), response
        self.forms, self.buttons, self.links = [], {}, {}
        self._open = self._select = None
        self.feed(without("template|datalist", response.text))

    @cached_property
    def words(self):
        return words(self.response)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        if tag == "form":
            self.forms.append({})
        elif tag in ("button", "textarea") or (tag == "a" and "href" in attrs):
            self._open = tag, attrs, []
        elif tag == "select":
            self._select = attrs.get("name")
        elif tag == "option" and self._select and ("selected" in attrs or self._select not in self.forms[-1]):
            self.forms[-1][self._select] = attrs["value"]
        elif tag == "input" and "name" in attrs and self.forms:
            if attrs.get("type") != "checkbox":
                self.forms[-1][attrs["name"]] = attrs.get("value", "")
            elif "checked" in attrs:
                self.forms[-1][attrs["name"]] = "on"

    def handle_data(self, data):
        if self._open:
            self._open[2].append(data)

    def handle_endtag(self, tag):
        if tag == "select":
            self._select = None
        if self._open and self._open[0] == tag:
            (_tag, attrs, parts), self._open = self._open, None
            text = "".join(parts)
            if tag == "textarea":
                self.forms[-1][attrs["name"]] = text.removeprefix("\n").replace("\n", "\r\n")
            elif tag == "a":
                self.links[" ".join(text.split())] = attrs["href"]
            elif self.forms:
                self.buttons[attrs.get("aria-label", text.strip())] = attrs, self.forms[-1]

    def fields(self, button="Save"):
        return self.buttons[button][1]

    def press(self, button, typed=(), **more):
        """A value of None unticks a box."""
        attrs, fields = self.buttons[button]
        data = {**fields, **dict(typed), **more, attrs.get("name", "pressed"): attrs.get("value") or ""}
        data = {name: getattr(value, "pk", value) for name, value in data.items() if value is not None}
        return Page(self.client.post(attrs.get("formaction", self.address), data, follow=True))

    def follow(self, link):
        return Page(self.client.get(urljoin(self.address, self.links[link]), follow=True))


def visit(client, name, /, *objects, **query):
    return Page(client.get(url(name, *objects), query, follow=True))


def declare(task):
    defaults = {**values_of(task), "after": edge_values(task.dependencies.all())}
    return Declaration.objects.create(task=task, module="shop.jobs", defaults=defaults)


def at_once(*calls):
    """The results of calls that start together, each with a database connection of its own."""
    together = Barrier(len(calls))

    def run(call):
        together.wait()
        try:
            return call()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(run, calls))
