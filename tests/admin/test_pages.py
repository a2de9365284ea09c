"""What holds for every page: few queries, no lock, text that stays text, and any admin site."""

import re
from unittest import mock
from xml.etree import ElementTree

import pytest
from django.contrib.admin import AdminSite
from django.db import connections
from django.test.utils import CaptureQueriesContext
from django.urls import path

from django_sched import admin, api
from django_sched.models import Declaration, Dependency, Run, SetAside, Task
from django_sched.models import database as unreadable
from django_sched.models.database import alias, utcnow
from django_sched.models.declaration import values_of
from django_sched.testing.calling import call
from tests.admin.pages import JOB, add, form_data, scheduler, staff, url, visit, words

pytestmark = pytest.mark.django_db

MARKUP = """<img src=x onerror=alert(1)>"'</title></svg>{0}%s"""

ops = AdminSite(name="ops")
admin.register(ops)


class TeamTaskAdmin(admin.TaskAdmin):
    def get_queryset(self, request):
        return super().get_queryset(request).filter(group="team")

    def in_words(self, task):
        return task.schedule.upper()

    def run_tasks(self, request, tasks, **options):
        self.message_user(request, "The team was told.")
        return super().run_tasks(request, tasks, **options)


team = AdminSite(name="team")
admin.register(team, task_admin=TeamTaskAdmin)
urlpatterns = [path("team/", team.urls), path("ops/", ops.urls)]


def grow(world, hub, size, label="task"):
    """A chain of tasks that the hub waits for, each declared in code, overridden, and with runs.

    Returns a run of the hub that failed because they did.
    """
    start = Task.objects.count()
    names = [f"{label} {start + n}" for n in range(size)]
    entry = {"schedule": "@hourly", "action": JOB, "group": label, "description": label, "args": [label]}
    tasks = api.add_many({**entry, "name": name, "after": names[:n][-1:]} for n, name in enumerate(names))
    Dependency.objects.bulk_create(Dependency(task=hub, prerequisite=task) for task in tasks)
    Declaration.objects.bulk_create(
        Declaration(task=task, module=label, defaults={**values_of(task), "args": [label, 1], "after": []})
        for task in tasks
    )

    def end(tasks, error=None):
        def job(*args):
            print(label)
            if error:
                raise ValueError(error)
            return label

        for task in tasks:
            api.run_now(task, ignore_prerequisites=True, by=label)
        with mock.patch(JOB, side_effect=job):
            world.settle()
            while world.running:
                for run_id in list(world.running):
                    world.pool.finish(run_id, call)
                world.settle()
        world.advance("1s")

    world.replace_scheduler()
    end([hub, *tasks])
    end(tasks, f"{label}\n{label}")
    run = api.run_now(hub, by=label)
    world.settle()
    run = hub.runs.get(pk=run.pk)
    assert (run.reason, bool(run.used)) == ("prerequisite_failed", True)
    return run


def pages(run):
    task, tasks, runs = run.task, url("task_changelist"), url("run_changelist")
    return [
        *(f"{tasks}?{query}" for query in ("", "status=failing", "status=broken", "o=4&q=a")),
        *(f"{runs}?{query}" for query in ("", f"task={task.pk}", "reason=prerequisite_failed&q=hub")),
        *(url(f"task_{name}", task) for name in ("overview", "change", "backfill", "delete")),
        url("task_overview", Task.objects.latest("pk")),
        url("task_timeline"),
        url("run_change", run),
        *map(url, ("node_changelist", "run_queue")),
    ]


def queries_of(client, page):
    with CaptureQueriesContext(connections[alias()]) as queries:
        assert client.get(page).status_code == 200
    return [query["sql"] for query in queries]


def test_queries_do_not_grow_with_the_rows_and_none_writes(world, admin_client):
    hub = add("hub", "@daily")
    grow(world, hub, 1)
    run = grow(world, hub, 2)
    scheduler()
    few = [queries_of(admin_client, page) for page in pages(run)]
    run = grow(world, hub, 12)
    scheduler()
    scheduler("spare", leads=False)
    many = {page: queries_of(admin_client, page) for page in pages(run)}
    for before, (page, after) in zip(few, many.items(), strict=True):
        assert len(after) <= len(before) <= 45, page
        assert not [sql for sql in after if sql.startswith(("UPDATE", "INSERT"))], page


def test_lists_neither_count_runs_nor_read_their_large_columns(world, admin_client):
    grow(world, add("hub"), 2)
    for page in (url("task_changelist"), url("run_changelist")):
        of_runs = [sql for sql in queries_of(admin_client, page) if "django_sched_run" in sql]
        assert of_runs
        assert not [
            sql
            for sql in of_runs
            if re.search(r"COUNT\(\*\) AS \S+ FROM .django_sched_run|\b(output|error|result)\b", sql)
        ]


def test_paging_reaches_every_run_once_also_among_ties(world, admin_client, monkeypatch):
    monkeypatch.setattr(admin.RunAdmin, "list_per_page", 3)
    grow(world, add("hub"), 4)
    seen, query = [], ""
    while query is not None:
        page = admin_client.get(url("run_changelist") + query).context["cl"]
        seen, query = seen + page.result_list, page.older_url
    newer = []
    while page.newer_url:
        page = admin_client.get(url("run_changelist") + page.newer_url).context["cl"]
        newer.append(page.result_list)
    assert newer == [seen[6:9], seen[3:6], seen[:3]]
    assert seen == list(Run.objects.order_by("-scheduled_for", "-pk"))
    assert admin_client.get(url("run_changelist"), {"q": f"#{seen[4].pk}"}).context["cl"].result_list == [
        seen[4]
    ]


def test_what_users_wrote_stays_text_and_drawings_survive_a_locale(world, admin_client, settings):
    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = "de", True
    hub = add(f"hub {MARKUP}", "@daily")
    run = grow(world, hub, 9, MARKUP)
    scheduler(MARKUP)
    for response in [
        *map(admin_client.get, pages(run)),
        admin_client.get(url("task_preview"), {"schedule": MARKUP}),
        admin_client.get(url("task_timeline"), {"q": MARKUP}),
        admin_client.post(url("task_pause", Task.objects.latest("pk"))),
    ]:
        assert "<img src=x" not in response.text
        assert not re.search(r"<style|<script>| style=\"", response.text)
        for drawing in re.findall(
            r"<svg [^>]*role=.*?</svg>", response.text.replace(" data-arrows", ""), re.DOTALL
        ):
            for element in ElementTree.fromstring(drawing).iter():
                assert "," not in element.get("x", "") + element.get("width", "")
    assert words(admin_client.get(url("run_change", run))).count(MARKUP) > 5


@pytest.mark.urls(__name__)
def test_a_custom_site_links_only_to_itself(world, admin_client):
    run = grow(world, add("hub", "@daily"), 2)
    for page in pages(run):
        response = admin_client.get(page)
        assert response.status_code == 200
        assert 'href="/admin/' not in response.text
    assert admin_client.post(url("task_run", run.task)).url.startswith("/ops/")


def test_odd_addresses_are_answered_calmly(admin_client):
    task, huge = add("task"), "9" * 30
    odd = [
        *(
            f"{url('run_changelist')}?{query}"
            for query in (
                "before=x",
                "before=_1",
                f"q=%23{huge}",
                "task=x",
                "q=%00",
                "after=x",
                "since=x",
                "since=0001-01-01",
                "name=%00",
                f"task={huge}",
            )
        ),
        *(
            f"{url('task_changelist')}?{query}"
            for query in ("status=x", "group=%00", "p=99", "q=" + "a+" * 1200, "o=-4.x", "o=99")
        ),
        *(f"{url('task_changelist')}{tail}/overview/" for tail in ("x", huge)),
        f"{url('run_changelist')}{huge}/change/",
        *(f"{url('task_changelist')}?{query}" for query in ("tag=%00", "tag=,", "_popup=1", "calendar=x")),
        f"{url('task_preview')}?schedule=@daily&calendar={huge}&on_closed_day=x&jitter=x&typed=",
        f"{url('task_preview')}?schedule=@after&after={task.pk}:x:y:z&calendar=x",
        f"{url('task_arguments')}?action=%00&item=1",
        f"{url('calendar_change', api.add_calendar('Office'))}?year={huge}",
        f"{url('task_timeline')}?at=x&hours=x&p=-1&q=%00",
        f"{url('task_preview')}?schedule=@daily&after=x&after={huge}:&after={task.pk}:soon&starts_at_0=x",
        f"{url('task_preview')}?schedule=@every+36500d&starts_at_0=9999-12-31&starts_at_1=23:59&after={task.pk}",
        f"{url('task_preview')}?schedule=@daily&task={task.pk}&after={task.pk}&timezone=%00",
    ]
    assert {admin_client.get(page).status_code for page in odd} <= {200, 302, 404}


@pytest.mark.urls(__name__)
def test_a_subclass_replaces_columns_and_behaviour(admin_client):
    ours, theirs = add("ours", "@daily", group="team"), add("theirs")
    assert "@DAILY" in words(admin_client.get("/team/django_sched/task/"))
    assert "team was told" in words(admin_client.post(f"/team/django_sched/task/{ours.pk}/run/", follow=True))
    assert admin_client.post(f"/team/django_sched/task/{theirs.pk}/run/").status_code == 404


def test_a_task_that_is_set_aside_shows_its_cause(admin_client):
    add("fine")
    SetAside.objects.create(task=(task := add("stuck")), cause="Its row is locked.", since=utcnow())
    listed = words(admin_client.get(url("task_changelist"), {"status": "set_aside"}))
    assert "Set asideIts row is locked." in listed
    assert "fine" not in listed
    assert re.search(
        "Set aside since .*: Its row is locked", words(admin_client.get(url("task_overview", task)))
    )


def test_an_unreadable_value_takes_no_page_down(world, admin_client):
    run = grow(world, hub := add("hub", "@daily"), 2)
    connection = connections[alias()]
    value = {"postgresql": "infinity", "sqlite": "2030-13-45 00:00:00", "mysql": "0000-01-01"}[
        connection.vendor
    ]
    with connection.cursor() as cursor:
        cursor.execute("UPDATE django_sched_task SET ends_at = %s WHERE id = %s", [value, hub.pk])
    assert {admin_client.get(page).status_code for page in pages(run)} == {200}
    visit(admin_client, "task_change", hub).press("Save", {"ends_at_0": "", "ends_at_1": ""})
    assert Task.objects.get(pk=hub.pk).ends_at is None


def test_text_in_a_column_of_numbers_is_unreadable():
    task = unreadable.without_text_in_numbers(Task(retries="abc", priority=3))
    assert (task.retries, task.priority, list(task.unreadable)) == (0, 3, ["retries"])


def test_the_schedulers_page_shows_a_problem_and_the_longest_wait(admin_client):
    scheduler(problem="No module named shop.", backlog=2, longest_wait=90)
    page = words(admin_client.get(url("node_changelist")))
    assert "longest wait 1 min 30 s" in page
    assert "It cannot start workers: No module named shop." in page


def test_only_a_post_that_changes_edges_takes_the_graph_lock(admin_client):
    task, other = add("task"), add("other")

    def locks(address, data=None):
        with CaptureQueriesContext(connections[alias()]) as queries:
            assert admin_client.post(address, data).status_code == 302
        return any("'graph'" in query["sql"] for query in queries)

    assert not locks(url("task_change", task), form_data(task, description="new"))
    assert not any(locks(url(f"task_{name}", task)) for name in ("run", "pause", "resume"))
    assert locks(url("task_change", task), form_data(task, [{"prerequisite": other}]))


def listed(client, model, **query):
    return client.get(url(f"{model}_changelist"), query).context["cl"].result_list


def test_sorting_by_next_run_puts_tasks_without_one_last(world, admin_client):
    world.add("a manual")
    world.add("b paused", "@every 1m", enabled=False)
    world.add("c later", "@every 3h")
    world.add("d edited", "@every 9h")
    world.settle()
    world.add("d edited", "@every 2h")
    world.add("e unseen", "@every 1h")
    page = visit(admin_client, "task_changelist")
    for choice, order in (("Next run", "edcab"), ("Next run, reversed", "cdeab")):
        tasks = page.follow(choice).response.context["cl"].result_list
        assert "".join(task.name[0] for task in tasks) == order
    world.settle()
    for column, order in (("4", "edcab"), ("-4", "cdeab")):
        assert "".join(task.name[0] for task in listed(admin_client, "task", o=column)) == order


def test_runs_are_filtered_by_days_and_by_exact_task(world, admin_client, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    task, other = (world.add(name, "30 23 * * *", timezone="Asia/Tokyo") for name in ("load", "load 2"))
    runs = api.backfill(task, "2026-03-01", "2026-03-03")[::-1]
    api.backfill(other, "2026-04-01", "2026-04-01")
    assert listed(admin_client, "run", since="2026-03-02", until="2026-03-03") == runs[:2]
    assert listed(admin_client, "run", until="2026-03-01", since="") == runs[2:]
    assert listed(admin_client, "run", name="load") == listed(admin_client, "run", q='"load"') == runs
    assert "There is no such task" in visit(admin_client, "run_changelist", name="loa").words
    assert (
        "end is before the start"
        in visit(admin_client, "run_changelist", since="2026-03-02", until="2026-03-01").words
    )


def test_the_way_back_keeps_the_filters_and_survives_an_emptied_page(admin_client, monkeypatch):
    monkeypatch.setattr(admin.TaskAdmin, "list_per_page", 1)
    add("a", enabled=False)
    task = add("b", enabled=False)
    page = visit(admin_client, "task_changelist", status="paused", p=2)
    resumed = page.follow("b").follow("Edit").follow("Overview").press("Resume")
    assert f'href="{url("task_changelist")}?status=paused&amp;p=2"' in resumed.response.text
    api.remove(task)
    back = page.press("Go", action="resume", _selected_action=task)
    assert (back.address, "a" in back.links) == (page.address, True)


def test_what_needs_attention_is_counted_and_linked(world, admin_client):
    world.add("fine")
    world.instant["bad"] = "error"
    api.run_now(world.add("bad"))
    world.settle()
    world.workers = 0
    waiting = api.run_now(world.add("slow"))
    world.advance("5m")
    SetAside.objects.create(task=add("stuck"), cause="Locked.", since=utcnow())
    page = visit(admin_client, "task_changelist")
    assert page.follow("Waiting longest: slow, due 5 min ago").response.context["cl"].result_list == [waiting]
    for link, name in (("1 failing", "bad"), ("1 set aside", "stuck")):
        assert [task.name for task in page.follow(link).response.context["cl"].result_list] == [name]


@pytest.mark.parametrize("permission", ["view_task", "view_run"])
def test_no_link_leads_to_a_page_that_the_user_may_not_open(world, permission):
    run, client = grow(world, add("hub", "@daily"), 2), staff(permission)
    responses = [response for page in pages(run) if (response := client.get(page)).status_code == 200]
    links = {
        link for each in responses for link in re.findall(r'href="(/admin/django_sched/[^"]*)', each.text)
    }
    assert len(links) > 5
    assert [link for link in links if client.get(link).status_code == 403] == []


def test_a_refresh_leaves_messages_for_the_next_page(admin_client):
    admin_client.post(url("task_pause", add("task")))
    admin_client.get(url("task_changelist"), headers={"X-Sched-Refresh": "1"})
    assert "Paused 1 task" in words(admin_client.get(url("task_changelist")))
