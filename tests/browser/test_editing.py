"""Two people edit one task, with Back and reload. No edit is lost, and no typing without a question."""

import pytest
from playwright.sync_api import expect

from django_sched import api
from tests.admin.pages import add, url
from tests.browser.test_journeys import button, choose_prerequisite

REPORT = "tests.testapp.jobs.typed.report"


@pytest.fixture
def other_page(page, live_server, open_page):
    return open_page(live_server.url)


def save(page):
    button(page, "Save").click()
    expect(page.locator(".messagelist")).to_contain_text("changed successfully")


def unfold(page, title):
    page.locator("summary", has_text=title).click()


def pause_and_set_a_timeout(page, task):
    page.goto(url("task_change", task))
    page.uncheck("#id_enabled")
    unfold(page, "Timeout")
    page.fill("#id_timeout", "5m")
    save(page)


@pytest.mark.parametrize("way_back", ["go_back", "reload"])
def test_back_and_reload_bring_no_old_values_over_a_newer_version(page, other_page, way_back):
    page.goto(url("task_change", task := add("task", "@daily")))
    unfold(page, "Timeout")
    page.fill("#id_timeout", "1m")
    page.uncheck("#id_enabled")
    page.check("#id_enabled")
    if way_back == "go_back":
        save(page)
    else:
        page.once("dialog", lambda question: question.accept())
    pause_and_set_a_timeout(other_page, task)

    getattr(page, way_back)()

    expect(page.locator("#id_timeout")).to_have_value("5m")
    expect(page.locator("#id_enabled")).not_to_be_checked()
    page.fill("#id_schedule", "@hourly")
    save(page)
    task.refresh_from_db()
    assert (task.schedule, task.timeout.seconds, task.enabled) == ("@hourly", 300, False)


def test_a_conflict_lists_both_sides_and_the_next_save_stores_the_screen(page, other_page):
    task = api.add("@daily", REPORT, name="task", args=["eu"], kwargs={"days": 20})
    page.goto(url("task_change", task))
    unfold(page, "Arguments as JSON")
    page.fill("#id_kwargs", '{"days": 30}')
    other_page.goto(url("task_change", task))
    other_page.get_by_label("days", exact=True).fill("5")
    other_page.uncheck("#id_enabled")
    save(other_page)

    button(page, "Save").click()

    expect(page.locator("#sched-conflict li")).to_have_count(3)
    expect(page.locator("#sched-conflict")).to_contain_text("Enabled: Yes → No")
    expect(page.get_by_label("days", exact=True)).to_have_value("30")
    expect(page.locator("#id_enabled")).not_to_be_checked()
    page.once("dialog", lambda question: question.accept())
    page.reload()  # it sends the old form again
    expect(page.locator("#sched-conflict")).to_be_visible()
    assert api.get_task(task).kwargs == {"days": 5}
    save(page)
    task.refresh_from_db()
    assert (task.kwargs, task.enabled) == ({"days": 30}, False)


def test_a_typed_argument_outlasts_refused_saves_and_new_fields(page):
    add("source")
    page.goto(url("task_change", task := api.add("@daily", REPORT, name="task", kwargs={"region": "eu"})))
    page.get_by_label("days", exact=True).fill("3")
    page.fill("#id_action", f"{REPORT}x")
    for _attempt in range(2):
        with page.expect_response(lambda response: "/arguments/" in response.url), page.expect_navigation():
            button(page, "Save").click()
        expect(page.locator(".field-action .errorlist")).to_be_visible()

    page.fill("#id_action", REPORT)
    choose_prerequisite(page, "source")
    page.check("#id_dependencies-0-for_each")
    expect(page.get_by_label("region", exact=True)).to_have_count(0)
    expect(page.get_by_label("days", exact=True)).to_have_value("3")
    page.uncheck("#id_dependencies-0-for_each")
    expect(page.get_by_label("region", exact=True)).to_have_count(1)
    save(page)
    assert api.get_task(task).kwargs == {"region": "eu", "days": 3}


@pytest.mark.parametrize("kind", ["calendar", "task"])
def test_a_link_asks_before_it_drops_typing(page, kind):
    edited = api.add_calendar("office") if kind == "calendar" else add("task", "@daily", after=[add("first")])
    page.goto(url(f"{kind}_change", edited))
    page.click("#id_name")
    page.fill("#id_name", "renamed")
    page.once("dialog", lambda question: question.dismiss())

    with page.expect_event("dialog") as question:
        page.locator("[rel=next], #sched-pairings a").click(no_wait_after=True)

    assert question.value.type == "beforeunload"
    expect(page.locator("#id_name")).to_have_value("renamed")


def test_the_next_times_follow_an_edit_of_the_calendar_in_its_pop_up(page):
    calendar = api.add_calendar("office", weekdays="mon")
    with page.expect_response(lambda response: "/preview/" in response.url):
        page.goto(url("task_change", add("task", "@daily", calendar=calendar)))
    expect(page.locator("#sched-times li").first).to_contain_text("Mon")
    unfold(page, "Calendar")
    with page.expect_popup() as popup:
        page.click("#change_id_calendar")
    popup.value.fill("#id_weekdays", "tue")
    button(popup.value, "Save").click(no_wait_after=True)

    expect(page.locator("#sched-times li").first).to_contain_text("Tue")
