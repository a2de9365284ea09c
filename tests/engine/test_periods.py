"""Whatever people do to a pipeline, each period is worked on once, and with the right inputs.

Seeded stories are played on the real engine. The checks know nothing of schedules or of pairing. They go by
what jobs saw in `current_run()`, and by the runs that a user could have listed before they were pruned.
"""

import os
import random
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta
from itertools import combinations, pairwise
from typing import NamedTuple

import pytest
from django.core.exceptions import ValidationError
from django.db import transaction

from django_sched import api
from django_sched.models import Run
from django_sched.models.database import alias
from django_sched.services.pruning import prune
from django_sched.testing.calling import call
from tests.testapp.jobs.periods import calls, note
from tests.world import START, new_world

SEEDS = {*range(int(os.environ.get("STORIES", 6))), 84}
"""Set STORIES to play more. In story 84, a join catches up on occurrences that its other input missed."""
HOURS = 96
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
BEGIN = START + 65 * DAY + timedelta(seconds=7)  # a Thursday; New York's clocks go forward on the Sunday

# `clean` follows `load`, `total` needs all the runs of one of those two, and `report` follows `total`.
TASKS = ["load", "clean", "total", "report"]
LEADERS = {"clean": "load", "report": "total"}
JOINED = ["clean", "report"]
"""What `join` follows. The stories leave that task itself alone."""
SCHEDULES = {
    "load": ["0 */6 * * *", "0 */4 * * *", "30 2,14 * * *", "0 2 * * *", "@every 8h"],
    "total": ["0 0 * * *", "0 6 * * *", "0 0,12 * * *"],
}
ZONES = ["UTC", "America/New_York", "Asia/Kolkata"]
WEEKS = ["mon-sun", "mon-sat", "mon-fri"]


# The stories.


class Step(NamedTuple):
    """At this `hour` of the story, do `action` to `task`. The action takes its details from `number`."""

    hour: int
    action: str
    task: str
    number: int


EDITS = ["schedule", "zone", "calendar", "closed day"]
TROUBLES = {"pause": "resume", "hold": "release", "fail": "mend", "hang": "mend"}
"""Each with the action that ends it."""
OTHERS = ["outage", "run", "run with", "retry", "rerun", "backfill", "backfill again", "prune"]


def story(seed):
    """The options of the tasks, and the steps."""
    rng = random.Random(seed)
    options = {name: {"retries": rng.choice([0, 0, 1])} for name in TASKS}
    for name, schedules in SCHEDULES.items():
        options[name]["schedule"] = rng.choice(schedules)
        options[name]["catch_up"] = rng.choice(["latest", "all", "skip"])
        options[name]["overlap"] = rng.choice(["skip", "queue"])
    options["total"]["after"] = rng.choice(["load", "clean"])
    steps = []
    for action in rng.choices([*EDITS, *TROUBLES, *OTHERS, "schedule", "fail", "backfill", "prune"], k=14):
        task = rng.choice(list(SCHEDULES) if action in EDITS else ["load", *TASKS])
        steps.append(step := Step(rng.randint(1, HOURS), action, task, rng.randrange(60)))
        if action in TROUBLES:
            steps.append(step := step._replace(hour=step.hour + rng.randint(3, 15), action=TROUBLES[action]))
        if action == "fail":  # which is when people run a task by hand
            steps.append(step._replace(action=rng.choice(["run", "run with", "retry"])))
    return options, sorted(steps, key=lambda step: step.hour)


def pick(choices, number):
    return choices[number % len(choices)]


class Site:
    """Plays a story, and remembers each run, also when it has been pruned."""

    def __init__(self, world, options):
        self.world, self.runs, self.manual_times, self.done = world, {}, set(), Counter()
        self.pruned_at = BEGIN
        calls.clear()
        world.set_clock(BEGIN)
        world.on_start = call
        api.add_calendar("office", weekdays="mon-sun")
        for name in TASKS:
            fields = {"schedule": "@after", "after": LEADERS.get(name), **options[name]}
            if name == "total":
                fields["after"] = [api.Wait(fields["after"], delay="2h", needs="all")]
            api.add(action=note, name=name, timezone="UTC", **fields)
            world.instant[name], world.results[name] = "", lambda job: job.run_id
        api.add("@after", note, name="join", timezone="UTC", after=JOINED)
        world.instant["join"] = ""

    def play(self, steps):
        for step in steps:
            # The odd seconds keep the runs that a person starts apart from the fire times.
            wait = max(BEGIN + step.hour * HOUR - self.world.now, timedelta(0))
            self.world.advance(wait + timedelta(seconds=1))
            with suppress(ValidationError):  # as when a paused task is backfilled
                self.do(*step[1:])
                self.done[step.action] += 1
        self.world.advance(DAY)
        for name in SCHEDULES:
            api.backfill(name, BEGIN, self.world.now)
            self.world.advance(HOUR / 6)
        self.remember()
        completed = [run for run in self.runs.values() if run.state == "completed"]
        self.done["runs backfilled"] = sum(run.trigger == "backfill" for run in completed)
        self.done["runs retried"] = sum(run.attempt > 1 and run.trigger != "backfill" for run in completed)

    def do(self, action, name, number):
        world = self.world
        match action:
            case "schedule":
                self.edit(name, schedule=pick(SCHEDULES[name], number))
            case "zone":
                self.edit(name, timezone=pick(ZONES, number))
            case "calendar":
                self.edit(name, calendar="office", on_closed_day=pick(["skip", "next", "previous"], number))
            case "closed day":
                day = world.now.date() + pick([-DAY, 0 * DAY, DAY, 2 * DAY], number)
                api.add_calendar("office", weekdays=pick(WEEKS, number), closed=[day])
                self.edit(name, calendar="office")
            case "pause":
                api.remove(name)
            case "resume":
                api.resume(name)
            case "hold":
                api.hold()
            case "release":
                api.release()
            case "fail" | "mend":
                world.instant[name] = "error" if action == "fail" else ""
            case "hang":
                world.instant.pop(name, None)
            case "outage":
                world.set_clock(world.now + number // 2 * HOUR)
                world.replace_scheduler()
            case "run" | "run with":
                run = api.run_now(name, {"customer": 7} if action == "run with" else None)
                self.manual_times.add(run.scheduled_for)
            case "retry":
                api.retry(self.recent(name, number, "failed", "skipped"), upstream=number % 2 == 1)
            case "rerun":
                api.retry(self.recent(name, number, "completed"), rerun=True, by="rerun")
            case "backfill":
                api.backfill(name, max(BEGIN, world.now - 4 * DAY), world.now, upstream=number % 2 == 1)
            case "backfill again":
                api.backfill(name, world.now - DAY, world.now, rerun=True, by="rerun")
            case "prune":
                self.remember()
                self.done["pruned runs"] += prune(world.now)
                self.pruned_at = world.now

    def edit(self, name, **fields):
        api.add(fields.pop("schedule", api.get_task(name).schedule), note, name=name, **fields)

    def recent(self, name, number, *states):
        runs = [run for run in self.world.runs(name) if run.state in states]
        if not runs:
            raise ValidationError("There is no such run.")
        return pick(runs[::-1][:3], number)

    def remember(self):
        self.runs |= Run.objects.select_related("task").in_bulk()

    def scheduled(self, name):
        """The task's runs in the order in which they were made, but for manual ones and their followers."""
        runs = [run for _pk, run in sorted(self.runs.items()) if run.task.name == name]
        return [run for run in runs if run.scheduled_for not in self.manual_times]


# The checks.


def show(run):
    seen = calls.get(run.pk)
    period = f" for {seen.start:%d %H:%M} to {seen.end:%d %H:%M}" if seen and seen.start else ""
    return f"{run.task.name} {run.scheduled_for:%d %H:%M} #{run.attempt} ({run.trigger}){period}"


def last_time(run):
    """One missed or disabled run can stand for a stretch of occurrences."""
    return run.covers_until or run.scheduled_for


def check_intervals_meet(site):
    for name in TASKS:
        runs, intervals = site.scheduled(name), {}
        for run in (run for run in runs if run.pk in calls):
            start, end = interval = calls[run.pk][:2]
            assert end == run.scheduled_for, show(run)
            assert intervals.setdefault(end, interval) == interval, f"{show(run)} changed its interval"
            if run.trigger == "backfill" or run.attempt > 1:
                continue
            # An occurrence of the leader that was missed leaves no run of the follower.
            before = [*runs, *site.scheduled(LEADERS.get(name))]
            # A stretch that was missed can be stored after the run that catches up.
            before = [each for each in before if each.pk < run.pk or each.reason == "missed"]
            ends = [last_time(each) for each in before if last_time(each) < end]
            if ends:
                assert start == max(ends), f"{show(run)} follows an occurrence at {max(ends)}"
                site.done["intervals met"] += 1


def check_a_backfill_leaves_no_gap(site):
    """Each story ends with one. Nobody can know what is missing from the time that was pruned."""
    for name in ["load", "clean"]:
        completed = {calls[run.pk][:2] for run in site.scheduled(name) if run.state == "completed"}
        known = sorted((start, end) for start, end in completed if end > site.pruned_at)
        for (_start, end), (start, _end) in pairwise(known):
            assert start == end, f"{name} has a run up to {end}, and the next from {start}"


def check_nothing_is_repeated(site):
    for name in [*TASKS, "join"]:
        runs = site.scheduled(name)
        asked = defaultdict(list)
        for run in runs:
            if run.requested_by == "rerun":
                asked[run.scheduled_for].append(run.pk)
        completed = [run for run in runs if run.state == "completed" and calls[run.pk].start]
        for first, second in combinations(completed, 2):
            one, other = calls[first.pk], calls[second.pk]
            if max(one.start, other.start) < min(one.end, other.end):
                # A rerun that fails is still owed, so its retry need not ask again.
                assert any(first.pk < pk <= second.pk for pk in asked[second.scheduled_for]), (
                    f"{show(second)} repeats {show(first)}"
                )
                site.done["periods rerun"] += 1


def check_inputs_cover_the_period(site):
    """The inputs are one unbroken stretch: that of the prerequisite's occurrences within the period."""
    for run in site.scheduled("total"):
        if run.state != "completed":
            continue
        start, end, _last_success, results, _customer = calls[run.pk]
        ((name, ids),) = results.items()
        inputs = [site.runs[pk] for pk in ids]
        story = f"{show(run)} used {[show(each) for each in inputs]}"
        assert all(each in site.scheduled(name) and each.state == "completed" for each in inputs), story
        periods = [calls[pk] for pk in ids]
        assert all(one.end == other.start for one, other in pairwise(periods)), story
        assert all(start < each.end <= end for each in periods), story
        assert not periods or not periods[0].start or periods[0].start <= start, story
        reached = periods[-1].end if periods else start
        earlier = [each for each in site.scheduled(name) + site.scheduled("load") if each.pk < run.pk]
        left_out = [show(each) for each in earlier if reached < each.scheduled_for <= end]
        assert not left_out, f"{story}, but not {left_out}"
        site.done["periods covered"] += 1


def check_the_join_takes_the_latest_inputs(site):
    for run in site.scheduled("join"):
        for name in JOINED if run.state == "completed" else ():
            used, others = site.runs[calls[run.pk].results[name]], site.scheduled(name)
            assert used in others and used.scheduled_for <= run.scheduled_for, (
                f"{show(run)} used {show(used)}"
            )
            newer = [each for each in others if used.scheduled_for < each.scheduled_for <= run.scheduled_for]
            assert not [show(each) for each in newer if each.pk < run.pk], f"{show(run)} used {show(used)}"
            site.done["inputs joined"] += 1


def check_own_arguments_speak_only_for_their_run(site):
    own = [run for run in site.runs.values() if run.kwargs]
    for run in own:
        assert run.reason != "overlap", show(run)
        moved = [
            show(each)
            for each in site.scheduled(run.task.name)
            if each.pk in calls and calls[each.pk].last_success == run.scheduled_for
        ]
        assert not moved, f"{show(run)} is the last success of {moved}"


CHECKS = [
    check_intervals_meet,
    check_a_backfill_leaves_no_gap,
    check_nothing_is_repeated,
    check_inputs_cover_the_period,
    check_the_join_takes_the_latest_inputs,
    check_own_arguments_speak_only_for_their_run,
]


def play(options, steps):
    with new_world() as world, transaction.atomic(alias()):
        site = Site(world, options)
        site.play(steps)
        transaction.set_rollback(True, alias())
    return site


@pytest.mark.django_db
def test_each_period_is_worked_on_once_and_with_the_right_inputs(settings):
    settings.SCHED = {**settings.SCHED, "KEEP_RUNS": "1d"}
    done = Counter()
    for seed in sorted(SEEDS):
        print("Seed", seed, *story(seed))
        site = play(*story(seed))
        for check in CHECKS:
            check(site)
        done += site.done

    assert done.keys() >= {*EDITS, *TROUBLES, *OTHERS}
    assert done["intervals met"] > 100 and done["periods covered"] > 20 and done["inputs joined"] > 20
    assert done["periods rerun"] and done["pruned runs"] and done["runs backfilled"] and done["runs retried"]
