"""A run with arguments of its own speaks only for itself."""

import json

import pytest

from django_sched import api, health, metrics
from django_sched.db.details import RunDetails
from django_sched.models import Task
from django_sched.services import alerts, channels, outbox, pruning
from tests.commands import sched
from tests.services.test_pruning import LATER
from tests.world import START


def last_success(run):
    return RunDetails(run.pk, run.task_id, run.scheduled_for).last_success()


def gauges(name):
    [family] = [each for each in metrics.Collector().collect() if each.name == f"django_sched_{name}"]
    return {sample.labels["task"]: sample.value for sample in family.samples}


@pytest.fixture
def subjects(settings, mailoutbox):
    settings.ADMINS = ["ops@example.com"]
    settings.MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}

    def subjects():
        mailoutbox.clear()
        alerts.update(check_all=True)
        outbox.deliver(channels.Mail())
        return [each.subject.removeprefix("[Django] ") for each in mailoutbox]

    return subjects


def test_it_moves_no_last_success(world):
    world.add("report", "@after", after=world.add("load", "@hourly"))
    world.instant = {"load": "", "report": ""}
    world.advance("110m")
    api.run_now("load", {"customer": 7})
    world.advance("10m")

    for name in ("load", "report"):
        assert world.history(name) == ["60 completed", "110 completed", "120 completed"]
        assert last_success(world.runs(name)[-1]) == START.replace(hour=1)


@pytest.mark.parametrize("overlap", ["skip", "queue", "replace"])
def test_each_waits_its_turn_and_so_do_its_followers(world, overlap):
    world.add("mail", "@after", after=world.add("bill", overlap=overlap), overlap=overlap)
    for customer in (1, 2, 3):
        api.run_now("bill", {"customer": customer})
    world.advance("1s")

    for name in ["bill"] * 3 + ["mail"] * 3:
        assert world.names_running().count(name) == 1
        world.finish(name)

    calls = [json.loads(job.kwargs) for job in world.starts]
    assert [call for call in calls if call] == [{"customer": 1}, {"customer": 2}, {"customer": 3}]
    assert [run.state for run in world.runs("mail")] == ["completed"] * 3


@pytest.mark.parametrize("overlap", ["skip", "replace"])
def test_an_occurrence_waits_behind_it(world, overlap):
    api.run_now(world.add("bill", "@hourly", overlap=overlap), {"customer": 1})
    world.advance("1h")

    assert world.history("bill") == ["0 running", "60 pending"]


def test_empty_arguments_are_not_its_own(world):
    world.add("bill")
    for _ in range(2):
        api.run_now("bill", {})
    world.settle()

    assert [run.reason or run.state for run in world.runs("bill")] == ["running", "overlap"]


def test_it_does_not_finish_a_once_task(world):
    world.instant["launch"] = ""
    api.run_now(world.add("launch", "@hourly", once=True), {"rehearsal": True})
    world.advance("2h")

    assert world.history("launch") == ["0 completed", "60 completed"]


@pytest.mark.parametrize("start", [api.run_now, lambda task, kwargs: api.run_at(task, "1m", kwargs=kwargs)])
def test_its_success_ends_no_failure(world, subjects, start):
    task = world.add("sync", "@daily", kwargs={"region": "us"})
    world.add("report", "@after", after=task)
    world.instant = {"sync": lambda job: "error" if "us" in job.kwargs else "", "report": ""}
    world.advance("25h")
    assert subjects() == ["Scheduled tasks: 2 failed"]

    start(task, {"region": "eu"})
    world.advance("1h")
    assert world.runs("report")[-1].state == "completed"
    pruning.prune(LATER)

    assert subjects() == []
    assert [each.state for each in Task.objects.all()] == ["failed", "failed"]
    assert health.failing(Task.objects.all()).count() == 2
    assert [row["state"] for row in sched("list", "--json").json] == ["failed", "failed"]
    assert gauges("task_failing") == {"sync": 1, "report": 1}
    assert gauges("task_last_success_timestamp_seconds") == {}


def test_its_failure_is_mailed_alone_and_hides_no_other(world, subjects):
    task = world.add("sync", "@hourly")
    world.instant["sync"] = ""
    world.advance("61m")
    world.instant["sync"] = "error"
    api.run_now(task, {"region": "eu"})
    world.advance("1m")

    assert (subjects(), task.state) == (['Task "sync": run failed'], "completed")
    world.advance("1h")
    assert (subjects(), task.state) == (['Task "sync": failed'], "failed")


def test_a_task_with_no_other_runs_has_the_state_of_the_latest(world):
    task = world.add("bill")
    world.instant["bill"] = "error"
    api.run_now(task, {"customer": 1})
    world.settle()

    assert task.state == "failed"
    assert gauges("task_failing") == {"bill": 1}


def test_each_failed_key_is_reported_and_another_keys_success_is_no_recovery(world, subjects, mailoutbox):
    world.instant["remind"] = lambda job: "" if job.key == "order 4" else "error"
    task = world.add("remind")
    for order in range(1, 5):
        api.run_at(task, f"{order}m", key=f"order {order}")
    world.advance("5m")

    assert subjects() == ['Task "remind": run failed']
    assert [f"order {order}" in mailoutbox[0].body for order in range(1, 5)] == [True, True, True, False]
    assert subjects() == []
