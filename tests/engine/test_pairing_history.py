"""Whatever happened to a pipeline, its runs pair as they do when nothing happens to it."""

from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.db import transaction
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from django_sched import api
from django_sched.models import Run
from django_sched.models.database import alias
from tests.world import START, new_world

DAY, HOUR = timedelta(days=1), timedelta(hours=1)
BEGIN = START + 63 * DAY  # New York's clocks go forward five days later
DISTURBED_UNTIL, END = BEGIN + 4 * DAY, BEGIN + 9 * DAY
ZONES = ["UTC", "America/New_York", "Asia/Kolkata"]

hours = st.integers(0, 23)
crons = st.sets(hours, min_size=1, max_size=2).map(lambda each: f"0 {','.join(map(str, each))} * * *")
clocks = st.one_of(
    st.fixed_dictionaries({"schedule": crons, "timezone": st.sampled_from(ZONES)}),
    st.fixed_dictionaries(
        {
            "schedule": st.sampled_from(["@every 9h", "@every 24h"]),
            "starts_at": hours.map(lambda hour: START + hour * HOUR),
        }
    ),
)


@st.composite
def graphs(draw):
    """The arguments of `World.add` for two roots and some dependents."""
    tasks = [{"name": name, **draw(clocks)} for name in "ab"]
    for name in "cde"[: draw(st.integers(1, 3))]:
        others = draw(st.sets(st.sampled_from([task["name"] for task in tasks]), min_size=1, max_size=3))
        after = [
            api.Wait(other, needs=draw(st.sampled_from(["latest", "latest", "all"])))
            for other in sorted(others)
        ]
        tasks.append({"name": name, "after": after, **draw(st.just({"schedule": "@after"}) | clocks)})
    return tasks


ACTIONS = [
    "run",
    "run all",
    "run at",
    "pause",
    "resume",
    "outage",
    "break",
    "mend",
    "retry",
    "rerun",
    "backfill",
]
disturbances = st.lists(
    st.tuples(st.sampled_from(ACTIONS), st.integers(0, 4), st.integers(1, 14)), min_size=3, max_size=8
)


@contextmanager
def pipeline(graph):
    with new_world() as world, transaction.atomic(alias()):
        world.set_clock(BEGIN)
        for task in graph:
            world.add(**task)
            world.instant[task["name"]] = ""
        yield world
        transaction.set_rollback(True, alias())


def disturb(world, action, name, wait):
    match action:
        case "run":
            api.run_now(name)
        case "run all":
            api.run_many(list(world.instant))
        case "run at":
            api.run_at(name, HOUR)
        case "pause":
            api.remove(name)
        case "resume":
            api.resume(name)
        case "outage":
            world.set_clock(min(world.now + 2 * wait * HOUR, DISTURBED_UNTIL))
            world.replace_scheduler()
        case "break" | "mend":
            world.instant[name] = "error" if action == "break" else ""
        case "retry" | "rerun" if runs := world.runs(name):
            api.retry(runs[wait % len(runs)], rerun=action == "rerun")
        case "backfill":
            api.backfill(name, world.now - 2 * DAY, world.now, upstream=wait % 2 == 0)


def advance_to(world, at):
    world.advance(max(at - world.now, timedelta(0)))


def pairs():
    """For each occurrence, the occurrences that its last attempt used, or None if that did not complete."""
    runs = {run.pk: run for run in Run.objects.select_related("task").order_by("attempt")}
    occurrence = {pk: (run.task.name, run.scheduled_for, run.key) for pk, run in runs.items()}
    return {
        occurrence[pk]: {occurrence[other] for other in run.used or ()} if run.state == "completed" else None
        for pk, run in runs.items()
    }


def since(found, start):
    return {occurrence: inputs for occurrence, inputs in found.items() if occurrence[1] >= start}


@pytest.mark.django_db
@settings(max_examples=10, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(graphs(), disturbances)
def test_later_days_and_backfilled_days_pair_as_in_an_undisturbed_run(graph, steps):
    with pipeline(graph) as world:
        advance_to(world, END)
        live = pairs()

    with pipeline(graph) as world:
        for action, number, wait in steps:
            # The odd seconds keep runs that a person starts apart from the fire times.
            advance_to(world, min(world.now + wait * HOUR + timedelta(seconds=7), DISTURBED_UNTIL))
            with suppress(ValidationError):
                disturb(world, action, graph[number % len(graph)]["name"], wait)
        world.instant = dict.fromkeys(world.instant, "")
        api.resume_all()
        advance_to(world, END)

        # Each dependent may still use a run of the day before, which may have failed.
        later = since(pairs(), DISTURBED_UNTIL + DAY)
        assert later.keys() == since(live, DISTURBED_UNTIL + DAY).keys()
        recovered = DISTURBED_UNTIL + len(graph) * DAY - DAY
        assert since(later, recovered) == since(live, recovered)

        expected = since(live, BEGIN + DAY)
        for task in graph:
            if task["schedule"] != "@after":
                api.backfill(task["name"], BEGIN - DAY, END, upstream=True)
                world.settle()
        mended = pairs()
        assert [occurrence for occurrence in expected if mended[occurrence] is None] == []

        # A run may have taken its prerequisite's first run, which only a rerun undoes.
        for root in "ab":
            api.backfill(root, BEGIN - len(graph) * DAY, END, upstream=True, rerun=True)
            world.settle()
        backfilled = pairs()

    for (name, at, key), inputs in expected.items():
        if inputs and all(other_at <= at for _name, other_at, _key in inputs):  # not a first run, waited for
            assert backfilled[name, at, key] == inputs
