"""Adding, editing and deleting tasks."""

import re
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from django.db import connections
from django.test.utils import CaptureQueriesContext

from django_sched import api
from django_sched.models import Command, Dependency, Run, Task
from django_sched.models.database import alias
from tests.admin.pages import (
    JOB,
    Page,
    add,
    at_once,
    declare,
    finished,
    form_data,
    part,
    staff,
    url,
    words,
)

pytestmark = pytest.mark.django_db


def edges():
    return set(Dependency.objects.values_list("task__name", "prerequisite__name"))


def row_errors(response):
    return response.context["adminform"].form.edges.errors


@pytest.mark.parametrize("blanks", [{}, {"retries": "", "retry_delay": "", "priority": "", "args": ""}])
def test_folded_fields_get_their_defaults(admin_client, blanks):
    assert admin_client.post(url("task_add"), form_data(**blanks)).status_code == 302
    typed, plain = Task.objects.get(), add("plain", "@daily")
    own = {"id", "name", "restarted_at", "deadline_since"}
    for field in {field.name for field in Task._meta.fields} - own:
        assert getattr(typed, field) == getattr(plain, field), field
    assert Command.objects.filter(task_id=typed.pk).exists()


def test_durations_and_prerequisites_are_typed_and_shown_as_text(admin_client):
    rows = [{"prerequisite": add("first"), "delay": "20 min", "on_failure": "skip"}, {"on_failure": "stop"}]
    admin_client.post(url("task_add"), form_data(rows=rows, timeout="90s"))
    edge = Dependency.objects.get()
    assert (edge.task.timeout, edge.delay, edge.on_failure) == (
        timedelta(seconds=90),
        timedelta(minutes=20),
        "skip",
    )
    page = admin_client.get(url("task_change", edge.task)).text
    assert 'value="1m30s"' in page
    assert "selected>first</option>" in page
    assert f'<option value="{JOB}" label="(*args, **kwargs)' in page


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("schedule", "*/90 * * * *", "90"),
        ("action", "os.system", "ALLOWED_ACTIONS"),
        ("timezone", "Europe/Pariss", "Europe/Paris"),
        ("args", '{"a": 1}', "JSON list"),
        ("kwargs", "{", "JSON"),
        ("timeout", "5", "no unit"),
        ("retry_delay", "soon", "not a duration"),
    ],
)
def test_a_bad_value_is_an_error_beside_its_field(admin_client, field, value, cause):
    response = admin_client.post(url("task_add"), form_data(**{field: value}))
    assert list(errors := response.context["adminform"].form.errors) == [field]
    assert cause in errors[field][0]
    assert not Task.objects.exists()


def test_a_cycle_is_named_beside_the_prerequisite_and_nothing_is_saved(admin_client):
    a, other = add("a"), add("other")
    c = add("c", after=[add("b", after=[a])])
    data = form_data(a, [{"prerequisite": other}, {"prerequisite": c}], description="changed")
    fine, cyclic = row_errors(admin_client.post(url("task_change", a), data))
    assert not fine
    assert cyclic["prerequisite"][0].count("→") == 3
    assert edges() == {("b", "a"), ("c", "b")}
    assert api.get_task(a).description == ""


def test_a_task_cannot_wait_for_itself_nor_twice_for_another(admin_client):
    a, b = add("a"), add("b")
    rows = [{"prerequisite": a}, {"prerequisite": b}, {"prerequisite": b}]
    errors = row_errors(admin_client.post(url("task_change", a), form_data(a, rows)))
    assert errors == [
        {"prerequisite": ["That would make a cycle: a → a."]},
        {},
        {"prerequisite": ["b is listed twice."]},
    ]


def test_rows_can_trade_places_and_replace_a_deleted_one(admin_client):
    a, b, c = add("a"), add("b"), add("c")
    task = add("task", after=[a, b, c])
    one, two, three = task.dependencies.order_by("pk")
    rows = [
        {"id": one, "prerequisite": b, "delay": "1s"},
        {"id": two, "prerequisite": a, "delay": "2s"},
        {"id": three, "prerequisite": c, "DELETE": "on"},
        {"prerequisite": c, "delay": "3s"},
    ]
    assert admin_client.post(url("task_change", task), form_data(task, rows)).status_code == 302
    assert {edge.prerequisite.name: edge.delay.seconds for edge in task.dependencies.all()} == {
        "b": 1,
        "a": 2,
        "c": 3,
    }


def test_an_after_task_needs_a_prerequisite(admin_client):
    assert "needs a prerequisite" in words(admin_client.post(url("task_add"), form_data(schedule="@After")))
    task = add("task", "@after", after=[first := add("first")])
    rows = [{"id": task.dependencies.get(), "prerequisite": first, "DELETE": "on"}]
    assert "needs a prerequisite" in words(admin_client.post(url("task_change", task), form_data(task, rows)))
    assert edges() == {("task", "first")}


def test_the_task_permissions_cover_its_prerequisites():
    staff("add_task").post(url("task_add"), form_data(rows=[{"prerequisite": add("first")}]))
    assert edges() == {("new", "first")}


@pytest.mark.parametrize("use_tz", [True, False])
def test_saving_a_form_as_shown_moves_no_time(admin_client, settings, use_tz):
    settings.TIME_ZONE = "Asia/Tokyo"
    task = add("task", starts_at=datetime(2040, 1, 1, tzinfo=UTC))
    form = admin_client.get(url("task_change", task)).context["adminform"].form
    settings.USE_TZ = use_tz
    shown = type(form)(instance=task)["starts_at"]
    assert 'value="09:00:00"' in str(shown)
    typed = type(form)(form_data(task, starts_at_0="2040-01-01", starts_at_1="09:00"), instance=task)
    assert typed.save(commit=False).starts_at == datetime(2040, 1, 1, tzinfo=UTC)


def test_disabling_in_the_form_names_the_tasks_that_suffer(admin_client):
    add("report", "@daily", after=[task := add("task")])
    typed = admin_client.get(url("task_preview"), {"task": task.pk, "typed": ""})
    assert part(typed, "sched-impact").endswith("during the pause: report")
    saved = admin_client.post(url("task_change", task), form_data(task, enabled=None), follow=True)
    assert "these fail: report" in words(saved)


def test_deleting_needs_no_permission_on_runs_and_never_reads_them():
    task, client = add("task", retries=3), staff("view_task", "delete_task")
    assert finished(task, "Oops").attempt == 4
    with CaptureQueriesContext(connections[alias()]) as queries:
        assert "deletes all its runs" in words(client.get(url("task_delete", task)))
        client.post(url("task_delete", task), {"post": "yes"})
    assert not [query for query in queries if re.search(r"django_sched_run.\..output", query["sql"])]
    assert not Run.objects.exists()


def test_deleting_names_every_dependent_and_offers_ways_on(world, admin_client):
    second = add("second", after=[first := add("first")])
    declare(add("third", after=[second]))
    api.run_now(first)
    world.settle()
    question = Page(admin_client.post(url("task_delete", first), {"post": "yes"}))
    assert "directly or not: second, third" in question.words
    assert "Running now, and will be stopped: first" in question.words
    assert re.search("it comes back, enabled.*: third", question.words)
    assert question.links["Edit second, which depends on first"] == url("task_change", second)
    add("late", after=[first])
    again = question.press("Delete 3 tasks")
    assert Task.objects.count() == 4
    again.press("Delete 4 tasks")
    assert not Task.objects.exists()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("atomic_requests", [False, True])
def test_of_two_edits_that_close_a_cycle_at_once_one_is_refused(monkeypatch, atomic_requests):
    for each in connections:
        monkeypatch.setitem(connections.settings[each], "ATOMIC_REQUESTS", atomic_requests)
    clients = [staff("change_task"), staff("change_task")]
    for number in range(3):
        pair = [add(f"a{number}"), add(f"b{number}")]
        saves = [
            partial(client.post, url("task_change", task), form_data(task, [{"prerequisite": other}]))
            for client, task, other in zip(clients, pair, pair[::-1], strict=True)
        ]
        saved, refused = sorted(at_once(*saves), key=lambda response: -response.status_code)
        assert saved.status_code == 302
        assert "That would make a cycle" in words(refused)
