"""Fan-outs, one-off runs and snoozes, through the real loop. Histories are in minutes since the start."""

import json
from datetime import timedelta

import pytest

from django_sched import api, limits
from django_sched.api import Wait
from django_sched.engine import backlog
from django_sched.models import AlertCandidate, Run, Task
from tests.world import START

MINUTE = timedelta(minutes=1)


@pytest.fixture
def fan_out(world):
    source = world.add("source", "@hourly")
    step = world.add("step", "@after", after=Wait(source, for_each=True), args=["extra"])
    world.add("total", "@after", after=step)
    world.instant = {"source": "", "step": "", "total": ""}
    world.results["source"] = lambda job: ["a", None, {"c": 1}]
    return step


def test_parts_run_side_by_side_each_with_its_item_and_a_dependent_waits_for_all(world, fan_out):
    del world.instant["step"]
    world.advance("1h")
    assert [json.loads(job.args) for job in world.running.values()] == [
        ["a", "extra"],
        [None, "extra"],
        [{"c": 1}, "extra"],
    ]
    for _ in range(3):
        assert world.history("total") == ["60 pending"]
        world.finish("step")
    assert world.history("step") == [
        "60 completed",
        "60 completed [0]",
        "60 completed [1]",
        "60 completed [2]",
    ]
    assert world.history("total") == ["60 completed"]
    assert [part.args[0] for part in world.runs("step")[0].part_runs()] == ["a", None, {"c": 1}]
    assert world.starts[0].is_source


@pytest.mark.parametrize(
    ("result", "error"),
    [
        ([], ""),
        (None, 'Its source returned "null", which is not a list.'),
        ({"a": 1}, 'Its source returned "{"a":1}", which is not a list.'),
        ([0] * (limits.PARTS + 1), "Its source returned 10001 items, and the limit is 10000."),
    ],
)
def test_an_empty_list_is_a_success_and_anything_unusable_says_why(world, fan_out, result, error):
    world.results["source"] = lambda job: result
    world.advance("1h")
    assert [(run.reason, run.error) for run in world.runs("step")] == [("bad_list" if error else "", error)]
    assert world.history("total") == ["60 prerequisite_failed" if error else "60 completed"]


def test_a_part_is_retried_alone_also_across_a_takeover(world, fan_out):
    world.add("step", "@after", retries=1)
    world.instant["step"] = lambda job: {("[0]", 1): "error", ("[2]", 1): "skipped_by_job"}.get(
        (job.key, job.attempt), ""
    )
    world.advance("1h")
    world.replace_scheduler()
    world.advance("1m")
    assert world.history("step") == [
        "60 completed",
        "60 error [0]",
        "60 completed [0] #2",
        "60 completed [1]",
        "60 skipped_by_job [2]",
    ]
    assert world.history("total") == ["60 completed"]


def test_a_failed_part_fails_the_step_and_a_retry_of_the_step_repeats_only_that_part(world, fan_out):
    world.instant["step"] = lambda job: "error" if (job.key, job.attempt) == ("[1]", 1) else ""
    world.advance("1h")
    step, _first, failed, _last = world.runs("step")
    assert (step.reason, step.cause_run_id) == ("part_failed", failed.pk)
    assert not AlertCandidate.objects.filter(pk=failed.pk).exists()

    world.starts.clear()
    api.retry(step)
    world.settle()
    assert [(job.task_name, job.key) for job in world.starts] == [("step", "[1]"), ("total", "")]


def test_a_fan_out_can_be_the_source_of_another(world, fan_out):
    world.add("second", "@after", after=Wait(fan_out, for_each=True))
    world.results["step"], world.instant["second"] = lambda job: job.key, ""
    world.advance("1h")
    assert [part.item for part in world.runs("second")[0].part_runs()] == ["[0]", "[1]", "[2]"]


@pytest.mark.parametrize(("overlap", "first"), [("queue", "60 pending"), ("replace", "60 cancelled")])
def test_a_step_with_its_parts_is_one_run_to_the_overlap_policy(world, fan_out, overlap, first):
    world.add("step", "@after", overlap=overlap)
    del world.instant["step"]
    world.advance("2h")
    assert world.history("step")[0] == first
    assert {job.scheduled_for.hour for job in world.running.values()} == {1 if overlap == "queue" else 2}


def one_off(task, minutes, key, **kwargs):
    run = Run(
        task=task, scheduled_for=START + minutes * MINUTE, trigger="one_off", key=key, own_kwargs=kwargs
    )
    run.join_lane()
    run.save()


def test_one_off_runs_displace_neither_each_other_nor_the_schedule(world):
    task = world.add("a", "2 0 * * *", overlap="replace", kwargs={"x": 1, "y": 1})
    one_off(task, 1, "p", y=2), one_off(task, 1, "q"), one_off(task, 500, "r")
    world.advance("3m")
    assert world.history("a") == ["1 running p", "1 running q", "2 running", "500 pending r"]
    assert [json.loads(job.kwargs)["y"] for job in world.starts] == [2, 1, 1]
    assert len(world.planner.queue.runs) == 3

    world.add("a", "2 0 * * *", kwargs={"x": 5})
    world.advance("9h")
    assert [run.kwargs for run in world.runs("a")] == [
        {"x": 1, "y": 2},
        {"x": 1, "y": 1},
        {"x": 1, "y": 1},
        {"x": 5},
    ]
    assert world.runs("a")[3].started_at - world.runs("a")[3].scheduled_for < timedelta(seconds=1)


def test_one_off_runs_wait_while_their_task_is_paused(world):
    task, world.workers = world.add("a"), 0
    one_off(task, 1, "taken up"), one_off(task, 3, "not yet")
    world.advance("2m")
    api.remove(task)
    world.workers, world.instant["a"] = 1, ""
    world.advance("10m")
    assert world.history("a") == ["1 pending taken up", "3 pending not yet"]
    api.resume(task)
    world.settle()
    assert world.history("a") == ["1 completed taken up", "3 completed not yet"]


def test_a_pile_of_due_one_off_runs_is_read_a_page_at_a_time_and_holds_up_no_other_task(world, monkeypatch):
    monkeypatch.setattr(backlog, "PAGE", 10)
    pile, world.workers = world.add("pile"), 0
    for number in range(100):
        one_off(pile, 1, str(number))
    one_off(world.add("other"), 2, "x")
    world.outage("5m")
    world.settle()
    assert len(world.planner.queue.runs) <= 31
    assert "x" in [run.key for run in world.planner.queue.runs.values()]

    world.workers, world.instant = 8, {"pile": "", "other": ""}
    world.settle()
    assert Run.objects.filter(state="completed").count() == 101


def test_each_one_off_run_takes_its_own_way_through_the_pipeline(world, fan_out):
    source = api.get_task("source")
    one_off(source, 1, "p"), one_off(source, 1, "q")
    world.results["source"] = lambda job: [job.key]
    world.advance("2m")
    assert [(run.key, run.item) for run in world.runs("step")] == [
        ("p", None),
        ("p[0]", "p"),
        ("q", None),
        ("q[0]", "q"),
    ]
    assert world.history("total") == ["1 completed p", "1 completed q"]


def test_a_snoozed_run_holds_no_worker_uses_no_retry_and_keeps_its_dependents_waiting(world):
    world.add("b", "@after", after=world.add("a", "@hourly", retries=1))
    answers = iter(["snoozed", "snoozed", "error", ""])
    world.instant = {"a": lambda job: next(answers), "b": ""}
    world.advance("61m30s")
    assert (world.history("a"), world.history("b"), world.running) == (["60 pending"], ["60 pending"], {})
    assert (world.runs("a")[0].snoozes, world.runs("a")[0].waiting_for) == (2, "time")
    world.advance("2m")
    assert (world.history("a"), world.history("b")) == (["60 error", "60 completed #2"], ["60 completed"])


def test_snoozing_ends_at_the_limit_or_with_a_cancel(world, monkeypatch):
    monkeypatch.setattr(limits, "SNOOZES", 2)
    api.run_now(world.add("a"))
    cancelled = api.run_now(world.add("b"))
    world.instant["a"] = "snoozed"
    world.advance("5m")
    api.cancel(cancelled)
    world.turn([(job, "snoozed") for job in world.running.values()])
    assert (world.history("a"), world.history("b")) == (["0 snooze_limit"], ["0 cancelled"])
    assert [job.task_name for job in world.starts].count("a") == 3


def test_a_step_that_fails_as_it_is_made_settles_its_follower(world, fan_out):
    world.add("source", "@every 10m")
    world.advance("19m59s")
    Task.objects.filter(name="source").update(ends_at=world.now)
    world.set_clock(START + 20 * MINUTE)
    world.settle(sweep=True)
    world.advance("1m")
    assert not Run.objects.filter(finished_at=None).exists()


def test_a_one_off_run_that_is_stored_together_with_an_edit_of_its_task_starts(world):
    world.settle()
    api.run_at(world.add("a"), timedelta(seconds=1), key="k")
    world.advance("2s")
    assert world.names_running() == ["a"]


@pytest.mark.parametrize(
    ("again", "parts"),
    [
        (lambda world: api.retry(world.runs("step")[0]), 1),
        (lambda world: api.retry(world.runs("step")[0], rerun=True), 3),
        (lambda world: api.backfill("step", world.now - MINUTE, world.now), 1),
        (lambda world: api.backfill("step", world.now - MINUTE, world.now, rerun=True), 3),
        (lambda world: api.retry(world.runs("rates")[0], rerun=True), 3),
    ],
)
def test_completed_parts_are_repeated_for_a_rerun_or_a_new_input(world, fan_out, again, parts):
    world.add("step", "@after", after=["source", world.add("rates", "@hourly")])
    world.instant |= {"rates": "", "step": lambda job: "error" if job.key == "[1]" else ""}
    world.advance("61m")
    world.instant["step"] = ""

    again(world)
    world.settle()

    assert sum(run.attempt == 2 and run.part is not None for run in world.runs("step")) == parts


def test_a_rerun_says_that_a_fan_out_under_way_keeps_its_list(world, fan_out):
    del world.instant["step"]
    world.advance("1h")
    [warning] = api.plan_retry(world.runs("source")[0], rerun=True).warnings
    assert "already under way" in warning
