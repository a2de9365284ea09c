"""Adding, editing and deleting tasks."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest
from django.db import connections
from django.test.utils import CaptureQueriesContext

from django_sched import api
from django_sched.models import Command, Dependency, Run, Task
from django_sched.models.database import alias, utcnow
from tests.integration.admin_pages import JOB, add, form_data, part, staff, url, words

pytestmark = pytest.mark.django_db


def edges():
    return set(Dependency.objects.values_list("task__name", "prerequisite__name"))


def row_errors(response):
    return response.context["inline_admin_formsets"][0].formset.errors


@pytest.mark.parametrize("blanks", [{}, {"retries": "", "retry_delay": "", "priority": "", "args": ""}])
def test_folded_fields_get_their_defaults(admin_client, blanks):
    assert admin_client.post(url("task_add"), form_data(**blanks)).status_code == 302
    typed, plain = Task.objects.get(), add("plain", "@daily")
    for field in {field.name for field in Task._meta.fields} - {"id", "name", "restarted_at"}:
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


def test_a_form_whose_edge_was_deleted_meanwhile_says_so(admin_client):
    task = add("task", after=[first := add("first")])
    data = form_data(task, [{"id": task.dependencies.get(), "prerequisite": first}])
    task.dependencies.all().delete()
    assert "Reload the page" in words(admin_client.post(url("task_change", task), data))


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
    typed = admin_client.get(url("task_preview"), {"task": task.pk, "pausing": ""})
    assert part(typed, "sched-impact").endswith("during the pause: report")
    saved = admin_client.post(url("task_change", task), form_data(task, enabled=None), follow=True)
    assert "these fail: report" in words(saved)


def test_deleting_needs_no_permission_on_runs_and_never_reads_them():
    task, client, now = add("task"), staff("view_task", "delete_task"), utcnow()
    Run.objects.bulk_create(Run(task=task, scheduled_for=now, attempt=n + 1) for n in range(20))
    with CaptureQueriesContext(connections[alias()]) as queries:
        assert "task, with all its runs" in words(client.get(url("task_delete", task)))
        client.post(url("task_delete", task), {"post": "yes"})
    assert [query["sql"].split()[0] for query in queries if "django_sched_run" in query["sql"]] == ["DELETE"]
    assert not Run.objects.exists()


def test_a_needed_task_is_deleted_only_with_its_dependents(admin_client):
    second = add("second", after=[first := add("first")])
    assert "second, which depends on first" in words(
        admin_client.post(url("task_delete", first), {"post": "yes"})
    )
    both = {"action": "delete_selected", "_selected_action": [first.pk, second.pk], "post": "yes"}
    admin_client.post(url("task_changelist"), both)
    assert not Task.objects.exists()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("atomic_requests", [False, True])
def test_of_two_edits_that_close_a_cycle_at_once_one_is_refused(monkeypatch, atomic_requests):
    for each in connections:
        monkeypatch.setitem(connections.settings[each], "ATOMIC_REQUESTS", atomic_requests)
    clients, together = [staff("change_task"), staff("change_task")], Barrier(2)

    def save(client, task, prerequisite):
        together.wait()
        try:
            return client.post(url("task_change", task), form_data(task, [{"prerequisite": prerequisite}]))
        finally:
            connections.close_all()

    with ThreadPoolExecutor(2) as threads:
        for number in range(3):
            pair = [add(f"a{number}"), add(f"b{number}")]
            saved, refused = sorted(
                threads.map(save, clients, pair, pair[::-1]), key=lambda r: -r.status_code
            )
            assert saved.status_code == 302
            assert "That would make a cycle" in words(refused)
