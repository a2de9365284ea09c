import json
from datetime import timedelta

import pytest
from django.apps import apps
from django.db import OperationalError, connections
from prometheus_client.parser import text_string_to_metric_families

from django_sched import api, health, limits, metrics, testing
from django_sched.models import Cursor, Lease, Node, SetAside, Task
from django_sched.models.database import DatabaseTime, alias, utcnow
from tests.bad_rows import make_unreadable
from tests.testapp.jobs import basic


@pytest.fixture
def leader(db):
    Lease.objects.create(name=Lease.SCHEDULER, holder="one", expires=DatabaseTime() + 600)
    return Node.objects.create(id="one", started_at=utcnow(), seen=DatabaseTime() + 600, workers=1)


@pytest.fixture
def task(db):
    task = api.add("@yearly", basic.echo, name='a "quoted"\nname')
    testing.run(task)  # gives it a cursor
    return task


@pytest.fixture
def database_down(db):
    def refuse(*args):
        raise OperationalError("connection\n refused")

    with connections[alias()].execute_wrapper(refuse):
        yield


@pytest.fixture
def scrape(rf, settings):
    settings.SCHED = {"METRICS_TOKEN": "secret"}

    def scrape():
        response = metrics.view(rf.get("/", headers={"Authorization": "Bearer secret"}))
        return {
            (sample.name.removeprefix("django_sched_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(response.content.decode())
            for sample in family.samples
        }

    return scrape


def ago(minutes):
    return utcnow() - timedelta(minutes=minutes)


def test_health_needs_a_leader(leader):
    assert json.loads(json.dumps(health.check().as_dict()))["ok"] is True

    Lease.objects.update(expires=0)
    assert "No scheduler is leading" in health.check().problems[0]
    Node.objects.update(seen=0)
    assert health.check().problems == ["No scheduler is running."]


def test_a_leader_that_lets_a_task_go_overdue_is_not_healthy(leader, task):
    Cursor.objects.update(next_at=ago(0.5))
    assert health.check().ok

    Cursor.objects.update(next_at=ago(10))
    [problem] = health.check().problems
    assert problem.startswith("1 task is overdue by 10 min")

    Task.objects.update(enabled=False)
    assert health.check().ok


def test_a_run_may_wait_a_minute_for_a_worker(leader, scrape):
    Node.objects.update(longest_wait=59)
    assert health.check().ok

    Node.objects.update(longest_wait=120.5)
    assert health.check().problems == ["Runs have waited for a worker for up to 2 min."]
    assert scrape()["longest_wait_seconds",] == 120.5


def test_a_live_scheduler_that_cannot_start_workers_is_named(leader, scrape):
    problem = "Traceback (most recent call last):\n" + "  File ...\n" * 100 + "ImportError: no shop\n"
    Node.objects.create(id="two", started_at=utcnow(), seen=DatabaseTime(), problem=problem)
    Node.objects.create(id="dead", started_at=utcnow(), seen=0, problem=problem)

    assert health.check().problems == ["Scheduler two cannot start workers: ImportError: no shop"]
    assert scrape()["schedulers_without_workers",] == 1


def test_tasks_that_are_set_aside_are_named_up_to_a_limit(leader, scrape):
    tasks = api.add_many({"schedule": "@manual", "action": basic.echo, "name": f"t{n}"} for n in range(12))
    SetAside.objects.bulk_create(SetAside(task=task, cause="locked\n" * 999, since=ago(1)) for task in tasks)
    SetAside.objects.create(task_id=tasks[-1].pk + 1, cause="Its task is gone.", since=ago(2))

    problems = health.check().problems

    assert problems[0].startswith("Task 't0' is set aside: locked locked")
    assert problems[10:] == ["2 more tasks are set aside."]
    assert max(map(len, problems)) < 400
    assert scrape()["set_aside_tasks",] == 12


@pytest.mark.parametrize("change", [{"schedule": "nonsense"}, {"timezone": "Mars/Olympus"}])
def test_a_bad_schedule_is_logged_and_named_until_it_is_paused(world, caplog, change):
    world.add("a", "@hourly")
    world.settle()
    Task.objects.update(**change)
    world.advance("2h")

    assert caplog.text.count("Task 'a' cannot be scheduled") == 1
    assert [problem for problem in health.check().problems if problem.startswith("Task 'a' cannot be")]
    Task.objects.update(enabled=False)
    assert health.check().bad_schedules == 0


def test_a_hold_is_the_one_problem_while_it_lasts(leader, task, scrape):
    Cursor.objects.update(next_at=ago(10))
    task.runs.create(scheduled_for=ago(10), sent_at=ago(10))
    api.hold(by="ann", cause="Moving\nthe database.")

    [problem] = health.check().problems
    assert problem.endswith(", by ann. Moving the database.")
    assert json.loads(json.dumps(health.check().as_dict()))["hold"]["by"] == "ann"
    assert [scrape()[name,] for name in ("healthy", "on_hold", "overdue_tasks")] == [0, 1, 0]

    api.release()
    assert [scrape()[name,] for name in ("on_hold", "overdue_tasks")] == [0, 1]


def test_an_edit_under_a_clock_that_was_ahead_is_no_problem(leader, task):
    Task.objects.update(restarted_at=ago(-60))

    assert health.check().ok


def test_a_one_off_run_is_not_counted_before_its_time(leader, task, scrape):
    api.run_at(task, ago(-60))

    assert scrape()["runs", "pending"] == 0


@pytest.mark.parametrize(("model", "column"), [(Cursor, "last_at"), (Lease, "expires"), (Node, "seen")])
def test_a_time_far_ahead_of_the_clock_is_a_problem(leader, task, scrape, model, column):
    ahead = DatabaseTime() + 3_600 if model in (Lease, Node) else ago(-60)
    model.objects.update(**{column: ahead})

    [problem] = health.check().problems
    assert "far ahead of" in problem
    assert scrape()["times_ahead",] == 1


@pytest.mark.parametrize(
    "column", ["cursor.next_at", "cursor.last_at", "task.restarted_at", "node.started_at", "run.finished_at"]
)
def test_an_unreadable_time_breaks_neither_health_nor_metrics(leader, task, scrape, column):
    testing.run(api.add("@daily", basic.echo, name="sound"))
    table, name = column.split(".")
    make_unreadable(apps.get_model("django_sched", table).objects.earliest("pk"), name)

    assert health.check().leader == "one"
    assert scrape()["task_failing", "sound"] == 0


def test_a_message_that_nobody_takes_is_a_problem(leader, task):
    task.runs.create(scheduled_for=ago(10), sent_at=ago(10))

    assert "sent to an executor" in health.check().problems[0]


def test_a_database_that_is_down_is_a_problem(database_down, scrape):
    assert health.check().problems == ["The database cannot be read: connection refused"]
    assert scrape() == {("healthy",): 0}


def test_metrics(leader, task, scrape):
    success = task.runs.get()
    task.runs.create(scheduled_for=utcnow(), state="failed", reason="error", finished_at=utcnow())
    task.runs.create(scheduled_for=utcnow(), state="skipped", reason="overlap", finished_at=utcnow())
    api.run_now(task)

    values = scrape()

    assert values["healthy",] == values["tasks", "enabled"] == values["runs", "pending"] == 1
    assert values["recent_runs", "failed"] == values["task_failing", task.name] == 1
    assert values["task_last_success_timestamp_seconds", task.name] == success.finished_at.timestamp()
    assert values["task_next_run_timestamp_seconds", task.name] == task.next_run_at.timestamp()


def test_only_so_many_tasks_get_their_own_series(task, scrape, monkeypatch):
    monkeypatch.setattr(limits, "METRIC_TASKS", 1)
    testing.run(api.add("@daily", basic.echo))

    values = scrape()

    assert [key[1] for key in values if key[0] == "task_failing"] == [task.name]
    assert values["tasks_omitted",] == 1


def test_one_off_tasks_that_have_ended_displace_no_other(world, scrape, monkeypatch):
    for name, reason in [("at", ""), ("failed at", "error")]:
        world.add(name, "@at 2030-01-01 00:01")
        world.instant[name] = reason
    world.add("once", "* * * * *", once=True)
    world.add("regular", "* * * * *")
    world.instant |= {"once": "", "regular": ""}
    world.advance("2m")

    assert {key[1] for key in scrape() if key[0] == "task_failing"} == {"failed at", "regular"}
    monkeypatch.setattr(limits, "METRIC_TASKS", 1)
    assert {key[1] for key in scrape() if key[0] == "task_failing"} == {"regular"}


@pytest.mark.parametrize(
    ("token", "header"), [(None, ""), ("", "Bearer "), ("secret", ""), ("secret", "Bearer wröng")]
)
def test_metrics_are_not_public(rf, settings, token, header):
    settings.SCHED = {"METRICS_TOKEN": token}

    assert metrics.view(rf.get("/", headers={"Authorization": header})).status_code == 403
