import json
from datetime import timedelta

import pytest
from django.db import OperationalError, connections
from prometheus_client.parser import text_string_to_metric_families

from django_sched import api, health, limits, metrics, testing
from django_sched.models import Cursor, Lease, Node, Task
from django_sched.models.database import DatabaseTime, alias, utcnow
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


def test_long_jobs_are_a_problem_only_if_they_keep_others_waiting(leader, task):
    task.runs.create(scheduled_for=ago(20), state="running", owner="one", started_at=ago(20))
    task.runs.create(scheduled_for=ago(10), due_at=ago(10))
    assert health.check().ok  # it waits for something else

    Node.objects.update(backlog=1)
    assert "every worker has been busy" in health.check().problems[0]
    Node.objects.update(workers=2)
    assert health.check().ok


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


@pytest.mark.parametrize(
    ("token", "header"), [(None, ""), ("", "Bearer "), ("secret", ""), ("secret", "Bearer wröng")]
)
def test_metrics_are_not_public(rf, settings, token, header):
    settings.SCHED = {"METRICS_TOKEN": token}

    assert metrics.view(rf.get("/", headers={"Authorization": header})).status_code == 403
