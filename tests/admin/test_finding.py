"""Lists, links and banners lead where they say, and say when they leave something out."""

from datetime import timedelta

import pytest
from django.contrib.admin import AdminSite
from django.urls import path, reverse
from django.utils import timezone

from django_sched import admin, api, health
from django_sched.admin import task_list
from django_sched.models import Calendar, Node, Run, Task
from tests.admin.pages import Page, add, finished, part, staff, url, visit, words

sites = {model: AdminSite(name=f"no-{model._meta.model_name}") for model in (Node, Run, Calendar, Task)}
for model, site in sites.items():
    admin.register(site)
    site.unregister(model)
urlpatterns = [path(f"{site.name}/", site.urls) for site in sites.values()]


def names(page):
    return [task.name for task in page.response.context["cl"].result_list]


def test_a_run_cancelled_while_it_waits_is_not_said_to_be_replaced(world, admin_client):
    world.add("next", "@after", after=world.add("root"))
    api.run_now("root")
    world.advance("2s")
    world.turn(beat=True)
    page = visit(admin_client, "run_change", api.cancel(world.runs("next")[0]))
    assert part(page.response, "sched-sentence") == "Cancelled before it started."


def test_the_banners_are_on_every_page(world, admin_client):
    world.instant["task"] = "error"
    failed = api.run_now(task := world.add("task", "@daily"))
    world.settle()
    api.hold(cause="Moving house.")
    pages = [url(f"task_{name}", task) for name in ("run", "pause", "delete", "history")]
    pages += [url("run_retry", failed), url("run_history", failed), url("run_cancel", api.run_now(task))]
    pages += [
        url("calendar_delete", calendar := api.add_calendar("Office")),
        url("calendar_history", calendar),
        *map(url, ("run_queue", "run_failures")),
        reverse("admin:app_list", args=["django_sched"]),
    ]
    Node.objects.all().delete()
    for page in pages:
        text = words(admin_client.get(page))
        assert "Moving house. Release the hold No scheduler is running" in text, page


def test_a_hold_is_told_truly_of_a_fan_out_and_of_the_runs_that_it_made_miss(world, admin_client):
    api.add(
        "@after", "tests.testapp.jobs.typed.upload", name="each", args=["x"], for_each=world.add("source")
    )
    world.add("hourly", "@hourly", catch_up="skip")
    world.instant["source"], world.results["source"] = "", lambda job: ["a"]
    api.run_now("source")
    world.settle()
    api.hold()
    world.advance("150m")
    sentence = part(admin_client.get(url("run_change", Run.objects.steps().get())), "sched-sentence")
    assert sentence.startswith("Its parts have begun.")
    assert "on hold" in sentence
    api.release()
    world.settle()
    assert "on hold" in part(admin_client.get(url("run_change", world.runs("hourly")[0])), "sched-sentence")


def test_the_filter_the_badge_and_the_health_check_agree_on_what_is_overdue(world, admin_client):
    for name in ("idle", "running", "edited", "bad action"):
        world.add(name, "@hourly")
    api.run_now("running")
    world.settle()
    world.outage("2h")
    world.add("edited", "@daily")
    world.add("unseen", "@every 1m")
    Task.objects.filter(name="bad action").update(action="tests.testapp.jobs.basic.gone")
    world.outage("10m")
    page = visit(admin_client, "task_changelist")
    size = health.check().overdue_tasks
    assert len(names(page.follow(f"{size} overdue"))) == page.words.count("! Overdue") == size == 4
    assert names(page.follow("1 broken")) == ["bad action"]


def test_the_next_run_may_be_a_one_off_run_a_retry_or_late_by_its_jitter(world, admin_client):
    world.add("a plain", "@every 3h")
    api.run_at(world.add("b one-off", "@every 9h"), timedelta(hours=2))
    api.run_now(world.add("c retry", retries=1, retry_delay="30m"))
    world.add("d jitter", "@at 2030-01-01 00:01", jitter="1000d")
    api.run_at(world.add("e paused", enabled=False), timedelta(minutes=5))
    world.instant["c retry"] = "error"
    world.advance("2m")
    page = visit(admin_client, "task_changelist").follow("Next run")
    assert [name[0] for name in names(page)] == list("cbade")
    shown = [task.status.next_at for task in page.response.context["cl"].result_list]
    waiting = [world.runs(name)[-1] for name in ("c retry", "b one-off", "d jitter")]
    assert [shown[0], shown[1], shown[3]] == [run.due_at or run.scheduled_for for run in waiting]


def test_the_timeline_has_the_one_off_runs_to_come(world, admin_client):
    task = world.add("remind")
    for number in range(150):
        api.run_at(task, timedelta(minutes=30), key=number)
    with timezone.override("UTC"):
        page = visit(admin_client, "task_timeline")
        chosen = page.follow("150 runs due in the 1 min from 00:30 UTC")
    assert [row["name"] for row in page.response.context["rows"]] == ["remind"]
    assert len(chosen.response.context["chosen"]["runs"]) == 50
    assert len(chosen.follow("More runs").follow("More runs").response.context["chosen"]["runs"]) == 50


def test_the_timeline_says_when_it_stops_counting_a_join(world, admin_client, monkeypatch):
    monkeypatch.setattr("django_sched.admin.timeline.MOST_JOINED", 10)
    world.add("join", "@after", after=[world.add("a", "* * * * *"), world.add("b", "* * * * *")])
    assert "lower bound" in visit(admin_client, "task_timeline").words


def test_a_bar_lists_the_runs_that_it_counted_with_the_busiest_task_first(world, admin_client):
    world.add("a jittered", "10 0 * * *", jitter="1000d")
    world.add("b single", "10 0 * * *")
    world.add("later", "20 0 * * *")
    pile = world.add("c pile")
    for number in range(3):
        api.run_at(pile, timedelta(minutes=10), key=number)
    world.advance("11m")
    with timezone.override("UTC"):
        page = visit(admin_client, "task_timeline").follow("4 runs due in the 1 min from 00:10 UTC")
        assert [row["name"] for row in page.response.context["rows"]] == ["c pile", "b single"]
        assert len(page.response.context["chosen"]["runs"]) == 4
        assert "1 run due in the 1 min from 00:20" in (later := page.follow("Next bar")).words
        assert later.follow("Previous bar").address == page.address


def test_what_is_cut_short_says_so(world, admin_client, monkeypatch):
    monkeypatch.setattr(task_list, "GROUPS", 2)
    for name, group in [("a", "a"), ("b", "b"), ("c", "beyond")]:
        world.add(name, group=group, tags=list("1234567"))
    page = visit(admin_client, "task_changelist")
    assert names(visit(admin_client, "task_changelist", q="beyond")) == ["c"]
    assert "There are more groups. Search for one." in page.words
    assert "5 and 2 more" in page.words


def test_a_task_names_its_calendar_and_the_list_shows_that_filter(world, admin_client):
    task = world.add("task", "@daily", calendar=api.add_calendar("Office"))
    world.add("other")
    used = visit(admin_client, "task_overview", task).follow("Office").follow("Used by 1 task")
    assert (names(used), "Calendar: Office" in used.words) == (["task"], True)
    viewer = visit(staff("view_task"), "task_overview", task)
    assert ("Office" in viewer.words, "Office" in viewer.links) == (True, False)


def test_a_link_to_a_sorted_list_sorts_alike_for_a_viewer(world, admin_client):
    world.add("a", "@every 2h")
    world.add("b", "@every 1h")
    address = visit(admin_client, "task_changelist").follow("Next run").address
    assert names(page := Page(staff("view_task").get(address))) == ["b", "a"]
    assert page.follow("a").address.startswith(url("task_overview", api.get_task("a")))


def test_whoever_may_hold_finds_the_hold_but_does_not_see_the_schedulers(world):
    world.settle(beat=True)
    page = Page(staff("hold_scheduler").get(reverse("admin:index"))).follow("Schedulers")
    assert "scheduler 1" not in page.words
    assert "On hold since" in page.follow("Hold everything").press("Hold").words


def test_a_page_that_has_gone_says_so_and_leads_back(world, admin_client):
    run = api.run_now(task := world.add("task"))
    pages = [
        url("run_change", run),
        url("run_retry", run),
        url("task_overview", task),
        url("task_pause", task),
    ]
    of_django = [url("task_change", task), url("task_history", task), url("run_history", run)]
    api.delete(task)
    for page in of_django:
        assert "Perhaps it was deleted?" in words(admin_client.get(page, follow=True))
    for page in pages:
        for response in (admin_client.get(page), admin_client.post(pages[1])):
            assert response.status_code == 404
            assert "no longer exists" in response.text
            assert 'id="sched-page"' in response.text


@pytest.mark.urls(__name__)
@pytest.mark.parametrize("model", sites)
def test_the_other_pages_work_when_one_model_is_unregistered(world, admin_client, model):
    run = api.run_now(task := world.add("task", "@daily", calendar=(calendar := api.add_calendar("Office"))))
    api.hold()
    pages = {
        Task: ["", "timeline/", f"{task.pk}/overview/", f"{task.pk}/change/"],
        Run: ["", f"{run.pk}/change/"],
        Node: [""],
        Calendar: ["", f"{calendar.pk}/change/"],
    }
    for other in pages.keys() - {model}:
        for page in pages[other]:
            address = f"/{sites[model].name}/django_sched/{other._meta.model_name}/{page}"
            assert admin_client.get(address).status_code == 200, address


def test_a_progress_bar_is_shown_as_a_terminal_would_leave_it(admin_client):
    run = finished(add("task"), output="start\r\n 10%\r 50%\r\x1b[2K\x1b[32m100%\x1b[0m\r\n\x1b[?25hdone\r")
    assert admin_client.get(url("run_change", run)).context["output"] == "start\n100%\ndone"
