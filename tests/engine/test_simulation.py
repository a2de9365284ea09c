"""Random graphs, edits, outcomes, outages and clock steps, against the promises."""

import os
from collections import Counter
from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.db import transaction
from django.test import override_settings
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from django_sched import api
from django_sched.models import Run, Task
from django_sched.models.database import alias
from tests.world import START, new_world

MINUTE = timedelta(minutes=1)
GROUP_LIMIT = 1
PERIODS = {"* * * * *": 1, "*/2 * * * *": 2, "*/5 * * * *": 5}

pick = st.integers(0, 1000)
crons = st.sampled_from(list(PERIODS))
policies = st.fixed_dictionaries(
    {
        "catch_up": st.sampled_from(["latest", "skip", "all"]),
        "retries": st.integers(0, 2),
        "priority": st.integers(0, 1),
        "jitter": st.sampled_from([None, "40s"]),
    }
)
tasks = st.fixed_dictionaries(
    {
        "schedule": crons | st.sampled_from(["@after", "@after", "@manual", "@every 90s"]),
        "overlap": st.sampled_from(["skip", "queue", "allow", "replace"]),
        "group": st.sampled_from(["", "limited"]),
        "policies": policies,
        "edges": st.lists(
            st.tuples(pick, st.sampled_from([None, "3m"]), st.sampled_from(["stop", "skip"])), max_size=3
        ),
    }
)
steps = st.one_of(
    st.tuples(st.just("advance"), st.integers(1, 150)),
    st.tuples(st.just("advance"), st.integers(50, 70)),
    st.tuples(st.just("finish"), pick, st.sampled_from(["", "error", "timeout"])),
    st.tuples(st.just("finish_all")),
    st.tuples(st.just("outage"), st.integers(1, 600)),
    st.tuples(st.just("jump"), st.integers(-200, 200)),
    st.tuples(st.sampled_from(["crash", "roll_back", "sweep"])),
    st.tuples(st.sampled_from(["toggle", "toggle_raw", "run_now", "cancel", "retry", "backfill"]), pick),
    st.tuples(st.just("reschedule"), pick, crons),
    st.tuples(st.just("edit"), pick, policies),
)


class Simulation:
    def __init__(self, world, graph, workers):
        self.world, self.tasks, self.latest = world, [], START
        self.periods = {}
        """Task id -> [(from when, minutes between occurrences)], for the cron tasks."""
        world.workers, world.on_start = workers, self.check_start
        for number, entry in enumerate(graph):
            waits = {self.tasks[n % number]: rest for n, *rest in entry["edges"]} if number else {}
            schedule = "@manual" if entry["schedule"] == "@after" and not waits else entry["schedule"]
            task = world.add(
                str(number),
                schedule,
                overlap=entry["overlap"],
                group=entry["group"],
                after=[api.Wait(other, *rest) for other, rest in waits.items()],
                **entry["policies"],
            )
            self.tasks.append(task)
            if schedule in PERIODS:
                self.periods[task.pk] = [(START, PERIODS[schedule])]
        world.settle()

    def play(self, name, *args):
        getattr(self, name)(*args)
        self.latest = max(self.latest, self.world.now)

    def task(self, n):
        return Task.objects.get(pk=self.tasks[n % len(self.tasks)].pk)

    def some_run(self, n, *states):
        runs = list(Run.objects.filter(state__in=states).order_by("task__name", "scheduled_for", "attempt"))
        return runs[n % len(runs)] if runs else None

    def advance(self, seconds):
        self.world.advance(f"{seconds}s")

    def finish(self, n, reason):
        if jobs := list(self.world.running.values()):
            self.world.settle([(jobs[n % len(jobs)], reason)])

    def finish_all(self):
        self.world.settle([(job, "") for job in self.world.running.values()])

    def outage(self, seconds):
        self.world.outage(f"{seconds}s")

    def jump(self, seconds):
        # Resumed before its schedule's edit, a task would rightly fire at times that `periods` leaves out.
        edits = [since for periods in self.periods.values() for since, _ in periods]
        self.world.set_clock(max(START, *edits, self.world.now + timedelta(seconds=seconds)))

    def crash(self):
        self.world.replace_scheduler()

    def roll_back(self):
        self.world.settle([(job, "error") for job in self.world.running.values()][:1], roll_back=True)

    def sweep(self):
        self.world.settle(sweep=True)

    def toggle(self, n):
        task = self.task(n)
        (api.remove if task.enabled else api.resume)(task)

    def toggle_raw(self, n):
        task = self.task(n)
        Task.objects.filter(pk=task.pk).update(enabled=not task.enabled)

    def run_now(self, n):
        self.world.set_clock(self.world.now + timedelta(milliseconds=7))  # never exactly a fire time
        api.run_now(self.task(n))

    def cancel(self, n):
        if run := self.some_run(n, "pending", "running"):
            api.cancel(run)

    def retry(self, n):
        if run := self.some_run(n, "failed"):
            try:
                api.retry(run)
            except ValidationError as error:
                assert "has not ended" in str(error) or "Ask for a rerun" in str(error)

    def backfill(self, n):
        if (task := self.task(n)).pk in self.periods and task.enabled:
            api.backfill(task, START - 4 * MINUTE, START)

    def reschedule(self, n, schedule):
        task = self.task(n)
        if task.pk in self.periods and self.world.now >= self.latest and schedule != task.schedule:
            self.world.add(task.name, schedule)
            self.periods[task.pk].append((self.world.now, PERIODS[schedule]))
            self.world.settle()

    def edit(self, n, fields):
        task = self.task(n)
        self.world.add(task.name, task.schedule, **fields)

    def check_start(self, job):
        run = Run.objects.select_related("task").get(pk=job.run_id)
        running = Run.objects.filter(state="running")
        assert run.state == "running"
        assert run.task.enabled or run.by_hand
        assert len(self.world.running) <= self.world.workers
        assert run.task.overlap == "allow" or running.filter(task=run.task).count() == 1
        assert running.filter(task__group="limited").count() <= GROUP_LIMIT
        for edge in () if run.ignore_prerequisites else run.task.dependencies.all():
            used = Run.objects.get(pk__in=run.used, task=edge.prerequisite)
            assert used.state == "completed" or (used.has_ended and edge.on_failure == "skip")
            # No success stands in for a later occurrence of the schedule that was due by then.
            passed_over = edge.prerequisite.runs.filter(
                scheduled_for__gt=used.scheduled_for,
                scheduled_for__lte=run.scheduled_for,
                trigger__in=["schedule", "catch_up"],
                pk__lt=run.pk,
            )
            assert not passed_over.exists()

    def wind_down(self):
        world = self.world
        world.set_clock(self.latest)
        for _ in range(3):
            world.settle(sweep=True)
        api.resume_all()
        world.settle()
        self.check_accounted_for()
        for task in Task.objects.exclude(schedule="@after"):
            world.add(task.name, "@manual")
        world.instant = {task.name: "" for task in self.tasks}
        world.advance("1h")
        for task in self.tasks:  # an @after task waits without limit for a prerequisite's first run
            api.run_now(task, ignore_prerequisites=True)
            world.advance("1h")
        assert not Run.objects.filter(state__in=["pending", "running"]).exists()
        assert not world.planner.queue.runs
        assert not Run.objects.filter(state__in=["failed", "skipped"], reason="").exists()
        starts = Counter((job.task_id, job.scheduled_for, job.attempt) for job in world.starts)
        assert set(starts.values()) <= {1}
        assert len(starts) == Run.objects.filter(started_at__isnull=False).count()

    def check_accounted_for(self):
        for task_id, periods in self.periods.items():
            ends = [since for since, _ in periods[1:]] + [self.latest]
            expected = [
                at
                for (since, minutes), until in zip(periods, ends, strict=True)
                for n in range(0, (until - START) // MINUTE + 1, minutes)
                if since < (at := START + n * MINUTE) <= until
            ]
            found = []
            for run in Run.objects.filter(task=task_id, attempt=1, trigger__in=["schedule", "catch_up"]):
                covered = [
                    at
                    for at in expected
                    if run.scheduled_for <= at <= (run.covers_until or run.scheduled_for)
                ]
                assert len(covered) == run.covers
                found += covered
            assert sorted(found) == expected


@pytest.mark.django_db
@pytest.mark.timeout(3600)
@override_settings(SCHED={"GROUP_LIMITS": {"limited": GROUP_LIMIT}})
@settings(
    max_examples=int(os.environ.get("SIMULATIONS", 40)),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink] if os.environ.get("SHRINK") else [Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(tasks, min_size=2, max_size=6), st.integers(1, 4), st.lists(steps, min_size=15, max_size=40))
def test_the_promises_hold(graph, workers, script):
    with transaction.atomic(alias()), new_world() as world:
        simulation = Simulation(world, graph, workers)
        for step in script:
            simulation.play(*step)
        simulation.wind_down()
        transaction.set_rollback(True, alias())
