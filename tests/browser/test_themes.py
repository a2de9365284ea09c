"""Under django-unfold and django-jazzmin. A theme patches the admin, so each has its own server."""

import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from django_sched.models import Run, Task
from tests.admin.pages import add, url
from tests.browser.test_journeys import button, choose_prerequisite
from tests.conftest import ROOT
from tests.servers import free_port
from tests.waiting import wait_for


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(params=["unfold", "jazzmin"])
def site(request, process_env):
    port = free_port()
    env = {**process_env, "DJANGO_SETTINGS_MODULE": "tests.browser.themed_settings", "THEME": request.param}
    command = [sys.executable, ROOT / "tests" / "manage.py", "runserver", "--noreload", f"127.0.0.1:{port}"]
    with subprocess.Popen(command, env=env) as server:
        try:
            wait_for(lambda: is_listening(port), timeout=60)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_adding_running_and_reading(site, open_page):
    add("first")
    page = open_page(site)
    page.goto(url("task_add"))
    expect(page.locator("link[href*=unfold], link[href*=jazzmin]").first).to_be_attached()
    expect(page.locator("#id_name")).to_have_css("border-top-width", "1px")
    page.fill("#id_name", "report")
    page.fill("#id_action", "tests.testapp.jobs.typed.report")
    page.fill("#id_schedule", "@daily")
    page.get_by_label("region").select_option("us")
    choose_prerequisite(page, "first")
    button(page, "Save").click()

    page.get_by_label("Select report").check()
    page.get_by_label("Action", exact=True).select_option("run_now")
    button(page, "Go").click()
    expect(page.get_by_text("Queued 1 run")).to_be_visible()
    task = Task.objects.get(name="report", dependencies__prerequisite__name="first")
    assert task.kwargs == {"region": "us"}

    page.set_viewport_size({"width": 390, "height": 800})
    lists = [url(name) for name in ("task_timeline", "run_queue", "run_failures")]
    for address in (*lists, url("run_change", Run.objects.get()), url("task_overview", task)):
        assert page.goto(address).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    overview, edit = (page.locator(".sched-tabs a").nth(place).bounding_box() for place in (0, 1))
    assert edit["x"] >= overview["x"] + overview["width"]
    expect(page.locator(".sched-tabs a").first).to_have_css("padding-left", "9px")
    page.locator(".sched-tabs a", has_text="History").click()
    expect(page.get_by_text("Ran now.")).to_be_visible()
