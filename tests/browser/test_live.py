"""An open page stays true, or says that it is not; and a click acts once."""

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from django_sched import api
from django_sched.admin import TaskAdmin
from django_sched.models import Node, Run
from django_sched.models.database import utcnow
from tests.admin.pages import add, finished, scheduler, url
from tests.browser.test_journeys import button, link
from tests.world import new_world


def refresh(page):
    """Spares the wait for the next refresh: a page also refreshes when its tab comes to the front."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def fail(task):
    return finished(task, "Oops")


@pytest.fixture
def world(transactional_db):
    """Its clock stands at the real time, at which the browser was logged in."""
    now = utcnow()
    with new_world() as world:
        world.set_clock(now)
        yield world


def test_rows_come_and_go_and_the_focus_stays(page):
    a, b, c = add("a"), add("b"), add("c")
    scheduler()
    page.goto(url("task_changelist") + "?status=failing")
    expect(page.locator(".sched-empty")).to_be_visible()
    fail(b), fail(c)
    Node.objects.all().delete()
    expect(page.locator("#sched-banner")).to_contain_text("No scheduler is running")
    page.get_by_role("link", name="c", exact=True).focus()
    fail(a)
    finished(b)
    refresh(page)
    expect(page.locator(".field-title")).to_have_text(["a", "c"])
    expect(page.get_by_role("link", name="c", exact=True)).to_be_focused()


def test_rows_that_change_between_ticking_and_go_stay_selected(page, monkeypatch):
    monkeypatch.setattr(TaskAdmin, "list_per_page", 2)
    for hours, name in enumerate("abc", 1):
        add(name, f"@every {hours}h")

    def reorder_and_refresh(name):
        add(name, "@every 9h")
        api.release()
        api.hold(cause=f"After the edit of {name}.")
        refresh(page)
        expect(page.locator("#sched-banner")).to_contain_text(f"After the edit of {name}.")

    page.goto(url("task_changelist") + "?o=4")
    page.get_by_label("Select a", exact=True).check()
    page.get_by_label("Action", exact=True).select_option("run_now")
    reorder_and_refresh("a")
    expect(page.get_by_text("The list holds still")).to_be_visible()
    button(page, "Go").click()
    expect(page.locator(".field-title")).to_have_text(["b", "c"])
    assert Run.objects.get().task.name == "a"

    page.get_by_label("Select all").check()
    page.get_by_label("All 3, on every page").check()
    page.get_by_label("Action", exact=True).select_option("pause")
    reorder_and_refresh("b")
    button(page, "Go").click()
    expect(page.get_by_role("heading", name="Pause 3 tasks?")).to_be_visible()


def test_a_page_that_cannot_refresh_says_since_when_and_recovers(page):
    task = add("task", "@daily")
    page.goto(url("task_change", task))
    expect(page.locator("#sched-times li")).to_have_count(5)
    page.route("**/admin/**", lambda route: route.abort())
    page.fill("#id_schedule", "@hourly")
    refresh(page)
    expect(page.locator("#sched-stale")).to_contain_text(f"Not updated since {utcnow():%Y}-")
    expect(page.get_by_text("The site does not answer. This page")).to_be_visible()
    expect(page.locator("#sched-preview-failed")).to_be_visible()
    expect(page.locator("#sched-times")).to_be_hidden()
    page.unroute("**/admin/**")
    expect(page.locator("#sched-times")).to_contain_text("hour", use_inner_text=True)
    refresh(page)
    expect(page.locator("#sched-stale")).to_be_hidden()
    Session.objects.all().delete()
    refresh(page)
    expect(page.get_by_text("You have been logged out.", exact=False).first).to_be_visible()
    expect(page.locator("#id_schedule")).to_have_value("@hourly")


def test_the_page_of_an_ended_run_follows_its_pipeline(page, world):
    add("second", "@after", after=[add("first")])
    run = api.run_now("first")
    world.settle()
    world.finish("first")
    page.goto(url("run_change", run))
    world.finish("second")
    Run.objects.filter(pk=run.pk).update(output="A late word.")
    expect(page.locator(".sched-node.sched-completed")).to_have_count(2)
    expect(page.locator("#sched-output")).to_have_text("A late word.")


def test_output_opens_at_its_end_and_follows_without_dropping_a_selection(page, world):
    lines = "".join(f"line {number}\n" for number in range(300))
    run = api.run_now(add("task"))
    world.settle()
    Run.objects.update(output=lines)
    page.goto(url("run_change", run))
    output = page.locator("#sched-output")
    output.evaluate("box => getSelection().setBaseAndExtent(box.firstChild, 0, box.firstChild, 6)")
    Run.objects.update(output=f"{lines}{lines}the end")
    expect(output).to_contain_text("the end")
    assert output.evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight") < 8
    assert page.evaluate("getSelection().toString()") == "line 0"


def test_a_double_click_acts_once_and_presses_nothing_on_the_next_page(page):
    page.goto(url("task_overview", task := add("task")))
    button(page, "Run now").dblclick(delay=100)
    expect(link(page, "Cancel run")).to_be_visible()
    assert Run.objects.get().state == "pending"
    page.goto(url("task_overview", task))
    button(page, "Pause").dblclick(delay=100)
    expect(button(page, "Resume")).to_be_visible()
    assert not api.get_task(task).enabled


def test_select_all_works_while_the_page_is_still_loading(page):
    add("task")
    held = []
    page.route("**/live.js", lambda route: held.append(route))
    page.goto(url("task_changelist"), wait_until="commit")
    expect(page.get_by_label("Select task")).to_be_visible()
    page.get_by_label("Select all").check()
    assert page.get_by_label("Select task").is_checked()
    held[0].continue_()


def test_a_phone_is_enough_to_find_read_retry_and_pause(page):
    add("fine", "@every 1h")
    fail(add("bad", "@every 2h"))
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(url("task_changelist"))
    page.locator("summary", has_text="Sort").click()
    page.get_by_role("link", name="Next run", exact=True).click()
    expect(page.locator(".field-title")).to_have_text(["fine", "bad"])
    expect(page.locator("summary", has_text="Status")).to_be_in_viewport()
    page.locator("summary", has_text="Status").click()
    page.get_by_role("link", name="Failing", exact=True).click()
    page.get_by_label("Select all").check()
    page.get_by_label("Action", exact=True).select_option("pause")
    button(page, "Go").click()
    expect(page.locator(".field-status")).to_contain_text("Paused")
    page.locator(".field-last_result a").click()
    expect(page.locator(".sched-traceback")).to_contain_text("ValueError: Oops")
    button(page, "Retry").click()
    expect(page.locator("#sched-related")).to_contain_text("Attempt 2 (this one)")
    assert [task.name for task in api.list_tasks()] == ["fine"]
