"""The admin in Chromium, under a strict CSP, against a real scheduler."""

import json
import re

from playwright.sync_api import expect

from django_sched import api
from django_sched.models import Run, Task
from tests.admin.pages import add, finished, url
from tests.waiting import wait_for

TWO_STEPS = "tests.testapp.jobs.watched.two_steps"
MARKUP = "<img src=x onerror=alert(1)></pre></svg><script>alert(2)</script>"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def choose_prerequisite(page, name):
    button(page, "Add a prerequisite").click()
    page.locator("#dependencies-0 .select2-selection").click()
    page.locator(".select2-search__field").fill(name[:4])
    page.get_by_role("option", name=name, exact=True).click()


def test_create_preview_run_watch_cancel_and_retry(page, runscheduler, tmp_path):
    page.goto(url("task_changelist"))
    expect(page.locator("#sched-banner")).to_contain_text("manage.py runscheduler")
    runscheduler()

    page.get_by_role("link", name="Add task").last.click()
    page.fill("#id_name", MARKUP)
    page.fill("#id_action", TWO_STEPS)
    expect(page.locator("#sched-action-help")).to_contain_text("two_steps(folder, text='step')")
    expect(page.locator("#sched-action-help")).to_contain_text("whenever it is told")
    page.fill("#id_schedule", "0 0 30 2 *")
    expect(page.locator("#sched-times .sched-problem")).to_be_visible()
    page.fill("#id_schedule", "30 2 29 2 *")
    page.fill("#id_timezone", "Asia/Tokyo")
    expect(page.locator("#sched-times li")).to_have_text([re.compile("-02-29 02:30:00 JST")] * 5)
    button(page, "Save").click()
    expect(page.locator(".field-folder .errorlist")).to_be_visible()
    page.get_by_label("folder").fill(str(tmp_path))
    page.get_by_label("text", exact=True).fill(MARKUP)
    button(page, "Save").click()
    expect(page.locator("#sched-banner")).to_be_hidden()
    add("next", "@after", after=[MARKUP])

    page.locator("#result_list").get_by_role("link", name=MARKUP, exact=True).click()
    button(page, "Run now").click()
    expect(page.locator("#sched-output")).to_have_text(f"{MARKUP} 1")
    expect(page.locator(".sched-progress")).to_have_text("1 / 3")
    (tmp_path / "1").touch()
    expect(page.locator("#sched-output")).to_have_text(f"{MARKUP} 1 {MARKUP} 2")
    expect(page.locator(".sched-progress progress")).to_have_js_property("value", 2)

    link(page, "Cancel run").click()
    button(page, "Yes, cancel it").click()
    expect(page.locator("#sched-sentence")).to_have_text("The run was cancelled.")
    wait_for(Run.objects.filter(task__name="next", reason="prerequisite_failed").exists)
    (tmp_path / "2").touch()
    link(page, "Run it anyway").click()
    button(page, "Start 2 runs").click()
    expect(page.locator("#sched-sentence")).to_contain_text("Completed in")
    expect(page.locator("#sched-ending pre")).to_have_text(json.dumps(MARKUP))
    wait_for(Run.objects.filter(task__name="next", attempt=2, state="completed").exists)
    page.locator(".sched-node", has_text="next").click()
    expect(page.locator("#sched-related")).to_contain_text("Attempt 2 (this one)")
    expect(page.locator("#content img")).to_have_count(0)


def test_a_task_typed_in_runs_by_itself_and_stops_when_disabled(page, runscheduler):
    runscheduler()
    page.goto(url("task_add"))
    page.fill("#id_name", "ticker")
    page.fill("#id_action", "tests.testapp.jobs.basic.echo")
    page.fill("#id_schedule", "@every 1s")
    button(page, "Save").click()
    expect(page.locator(".sched-strip .sched-completed").nth(1)).to_be_visible()
    page.get_by_role("link", name="Edit ticker").click()
    page.uncheck("#id_enabled")
    button(page, "Save").click()
    expect(page.locator("#result_list .field-status")).to_contain_text("Paused")
    wait_for(Task.objects.filter(cursor__enabled=False).exists)


def test_choosing_a_prerequisite_shows_its_pairing_and_a_pause_its_victims(page):
    extract, report = add("extract", "5 2 * * *"), add("report", "0 2 * * *")
    page.goto(url("task_change", report))
    choose_prerequisite(page, "extract")
    expect(page.locator("#sched-pairings")).to_contain_text("It is due 5 min after this task")
    page.fill("#id_schedule", "5 2 * * *")
    page.fill("#id_dependencies-0-delay", "20m")
    expect(page.locator("#sched-pairings")).to_contain_text(re.compile("same instant.*after 20 min"))
    button(page, "Save").click()
    expect(page.locator(".messagelist")).to_contain_text("changed successfully")

    page.goto(url("task_change", extract))
    page.uncheck("#id_enabled")
    expect(page.locator("#sched-impact")).to_contain_text("report")
    page.once("dialog", lambda question: question.dismiss())
    button(page, "Pause").click()
    expect(page.locator("#id_enabled")).not_to_be_checked()
    page.once("dialog", lambda question: question.accept())
    button(page, "Pause").click()
    button(page, "Pause anyway").click()
    expect(page.locator("#sched-status")).to_contain_text("Paused")


def test_a_backfill_is_counted_then_run(page, runscheduler):
    runscheduler()
    page.goto(url("task_backfill", add("task", "@daily")))
    page.get_by_label("First day").fill("2024-02-28")
    page.get_by_label("Last day").fill("2024-03-01")
    button(page, "Count the runs").click()
    button(page, "Start 3 runs").click()
    expect(page.locator("#sched-runs .sched-completed")).to_have_count(3)


def tab_to(page, target):
    for _ in range(80):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


def test_everything_works_from_the_keyboard(page):
    task = add("first")
    second = add("second", "@after", after=[task])
    runs = [finished(task, "Oops") for _ in range(3)][::-1]

    page.goto(url("task_changelist"))
    strip = page.locator(".sched-strip a")
    tab_to(page, strip.last)
    page.keyboard.press("ArrowLeft")
    finished(task)
    expect(strip.last).to_have_class("sched-completed")
    expect(strip.nth(1)).to_be_focused()
    page.keyboard.press("Enter")
    page.wait_for_url(f"**{url('run_change', runs[1])}")

    tab_to(page, page.locator(".sched-node[aria-current]"))
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**{url('task_overview', second)}")

    tab_to(page, button(page, "Run now"))
    page.keyboard.press("Enter")
    expect(page.locator("#sched-sentence")).to_contain_text("no scheduler is running")
    tab_to(page, link(page, "Cancel run"))
    page.keyboard.press("Enter")
    page.wait_for_url("**/cancel/")
    tab_to(page, button(page, "Yes, cancel it"))
    page.keyboard.press("Space")
    expect(page.locator("#sched-sentence")).to_contain_text("before it started")


def test_no_page_is_wider_than_a_phone(page):
    task = add("long" * 50, "@hourly", description=MARKUP * 5)
    run = api.run_now(add(MARKUP, "@after", after=[task]))
    page.set_viewport_size({"width": 375, "height": 700})
    for address in [
        *map(url, ("task_changelist", "task_add", "task_timeline", "run_changelist", "node_changelist")),
        *(url(f"task_{name}", task) for name in ("overview", "change", "backfill", "run_with", "delete")),
        url("task_change", run.task),
        url("run_change", run),
        url("calendar_change", api.add_calendar("Office")),
        *map(url, ("run_queue", "run_failures")),
    ]:
        assert page.goto(address).ok
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, address


def test_on_a_phone_each_value_of_a_calendar_is_under_its_heading(page):
    api.add_calendar("The office in Munich", weekdays="mon-sat", country="DE", subdivision="BY")
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(url("calendar_changelist"))
    for name in ("name", "weekdays", "country", "subdivision", "used_by"):
        heading, value = (page.locator(f"#result_list .{kind}-{name}") for kind in ("column", "field"))
        expect(heading).to_be_visible()
        assert heading.bounding_box()["x"] == value.bounding_box()["x"]
        assert value.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
