"""Which runs a dependent uses, through the real loop. Histories are in minutes since the start."""

from datetime import timedelta

import pytest

from django_sched import api, limits
from django_sched.api import Wait
from django_sched.models import Run
from tests.world import START

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def inputs(world, name):
    """For each completed run, its time and those of the runs that it used, in hours since the start."""
    return [
        [
            (each.scheduled_for - START) / HOUR
            for each in [run, *Run.objects.filter(pk__in=run.used).order_by("scheduled_for")]
        ]
        for run in world.runs(name)
        if run.state == "completed"
    ]


@pytest.fixture
def join(world):
    world.add("join", "@after", after=[world.add("orders", "0 2 * * *"), world.add("rates", "0 3 * * *")])
    world.instant = dict.fromkeys(["orders", "rates", "join"], "")


@pytest.mark.parametrize("name", ["orders", "rates", "join"])
def test_a_manual_run_does_not_shift_a_join(world, join, name):
    world.advance("10h")
    api.run_now(name)
    world.advance("2d")
    assert [each for each in inputs(world, "join") if each[0] != 10] == [
        [3, 2, 3],
        [27, 26, 27],
        [51, 50, 51],
    ]


def test_a_join_runs_when_all_its_inputs_have_been_run_by_hand(world, join):
    for name in ("orders", "rates"):
        world.advance("10h")
        api.run_now(name)
    world.advance("8h")
    assert inputs(world, "join") == [[3, 2, 3], [20, 10, 20], [27, 26, 27]]


def test_a_join_that_lacks_an_input_names_the_time_and_is_in_step_the_next_day(world):
    world.advance("2h30m")
    world.add("join", "@after", after=[world.add("orders", "0 2 * * *"), world.add("rates", "0 3 * * *")])
    world.instant = dict.fromkeys(["orders", "rates", "join"], "")
    world.advance("25h")
    first = world.runs("join")[0]
    assert (first.reason, first.error) == (
        "prerequisite_missing",
        "orders has no run for 2030-01-01 02:00:00+00:00.",
    )
    assert first.cause_task_id == api.get_task("orders").pk
    assert inputs(world, "join") == [[27, 26, 27]]


def test_needs_all_waits_for_every_occurrence_since_the_previous_run(world):
    hourly = world.add("load", "@hourly")
    world.add("report", "0 */4 * * *", after=Wait(hourly, needs="all"))
    world.instant = {"load": lambda job: "error" if job.scheduled_for.hour == 6 else "", "report": ""}
    world.advance("12h")
    assert world.history("report") == ["240 completed", "480 prerequisite_failed", "720 completed"]
    assert inputs(world, "report") == [[4, 1, 2, 3, 4], [12, 9, 10, 11, 12]]


def test_needs_all_names_the_first_gap_and_has_a_limit(world, monkeypatch):
    world.add("report", "0 */4 * * *", after=Wait(world.add("load", "@hourly"), needs="all"))
    world.instant = {"load": "", "report": ""}
    world.advance("1h")
    world.outage("2h30m")
    world.advance("1h")
    monkeypatch.setattr(limits, "INPUTS", 3)
    world.advance("4h")
    assert [run.error for run in world.runs("report")] == [
        "load has no run for 2030-01-01 02:00:00+00:00.",
        "It needs more than 3 runs of load, which is the limit.",
    ]


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("", "", "nothing_failed"),
        ("skipped_by_job", "", "nothing_failed"),
        ("", "error", "completed"),
        ("bad_action", "timeout", "completed"),
    ],
)
def test_a_failure_handler_runs_only_if_a_prerequisite_failed(world, a, b, result):
    waits = [Wait(world.add(name, "@hourly"), on_failure="only") for name in "ab"]
    world.add("next", "@after", after=world.add("handler", "@after", after=waits))
    world.instant = {"a": a, "b": b, "handler": "", "next": ""}
    world.advance("1h")
    assert world.history("handler") == [f"60 {result}"]
    assert world.history("next") == ["60 completed" if result == "completed" else "60 prerequisite_skipped"]


@pytest.mark.parametrize("paused", [False, True])
def test_a_skip_or_a_paused_step_skips_what_is_behind_it_unless_that_runs_anyway(world, paused):
    middle = world.add("middle", "@after", after=world.add("root", "@hourly"), enabled=not paused)
    world.add("last", "@after", after=world.add("next", "@after", after=middle))
    world.add("cleanup", "@after", after=Wait(middle, on_failure="skip"))
    world.instant = {"root": "", "middle": "skipped_by_job", "cleanup": ""}
    world.advance("1h")
    assert [world.history(name) for name in ("middle", "next", "last", "cleanup")] == [
        ["60 disabled" if paused else "60 skipped_by_job"],
        ["60 prerequisite_skipped"],
        ["60 prerequisite_skipped"],
        ["60 completed"],
    ]
    assert "failed" not in {event.state for event in world.events}


def test_a_retry_that_is_only_waiting_holds_up_neither_later_hours_nor_their_followers(world):
    root = world.add("a", "@hourly", retries=10, retry_delay="4h")
    world.add("c", "@after", after=world.add("b", "@after", after=root))
    world.instant = {
        "a": lambda job: "error" if (job.scheduled_for.hour, job.attempt) == (1, 1) else "",
        "b": "",
        "c": "",
    }
    world.advance("4h")
    assert world.history("c") == ["60 pending", "120 completed", "180 completed", "240 completed"]
    world.advance("2h30m")
    assert inputs(world, "c") == [[hour, hour] for hour in range(1, 7)]


def test_a_follower_added_just_before_its_prerequisite_fires_gets_that_occurrence(world):
    root = world.add("a", "@hourly")
    world.advance("59m59s")
    world.add("b", "@after", after=root)
    world.advance("1s")
    assert world.history("b") == ["60 pending"]


def test_rows_say_what_their_runs_wait_for(world, settings):
    settings.SCHED = {"GROUP_LIMITS": {"one": 1}}
    a = world.add("a", "* * * * *", overlap="queue", group="one", priority=1)
    world.add("b", "2 * * * *", after=Wait(a, "5m"))
    world.add("c", "2 * * * *", group="one")
    world.add("d", "2 * * * *", jitter="3000d")
    world.advance("3m")
    world.settle(beat=True)

    running, queued, skipped = world.runs("a")
    [[b], [c], [d]] = map(world.runs, "bcd")
    assert [run.waiting_for for run in (running, queued, b, c, d)] == [
        "",
        "turn",
        "prerequisite",
        "group",
        "time",
    ]
    assert [run.cause_run_id for run in (queued, skipped, b)] == [running.pk, running.pk, queued.pk]
    assert b.waiting_until == START + timedelta(minutes=7)
