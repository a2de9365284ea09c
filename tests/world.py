"""The real loop, planner and store on a simulated clock, with jobs that end when and how a test says."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from unittest import mock

import time_machine

from django_sched import api
from django_sched.db import Stale, Store
from django_sched.engine.loop import Loop
from django_sched.engine.owner import Control
from django_sched.engine.tick import Agenda, Quarantine
from django_sched.executors.messages import Outcome
from django_sched.models import Lease, Node, Run
from django_sched.testing.driver import InlinePool, next_event
from django_sched.text.durations import parse_duration

START = datetime(2030, 1, 1, tzinfo=UTC)
JOB = "tests.testapp.jobs.basic.nothing"


class World:
    def __init__(self, traveller):
        self.traveller, self.now = traveller, START
        self.workers = 8
        self.starts, self.events, self.messages = [], [], []
        self.instant = {}
        """Task name -> the reason with which its jobs end as soon as they start, or a function for it."""
        self.results = {}
        """Task name -> a function that gives a job's result."""
        self.on_start = lambda job: None
        self.control, self.generation = Control(), 0
        self.replace_scheduler()

    @property
    def planner(self):
        return self.loop.planner

    @property
    def store(self):
        return self.loop._store

    @property
    def pool(self):
        return self.loop.runner._pools["default"]

    @property
    def running(self):
        return self.pool.jobs

    def add(self, name, schedule="@manual", **fields):
        return api.add(schedule, JOB, name=name, **{"timezone": "UTC", **fields})

    def replace_scheduler(self):
        """As after `kill -9`: the jobs die, and the next scheduler knows only what is stored."""
        self.generation += 1
        Lease.objects.update(expires=0)
        Node.objects.all().delete()
        store = Store(f"scheduler {self.generation}")
        self.loop = Loop(store, {"default": InlinePool()}, self.control)

    def committed(self, tick):
        self.events += tick.events
        self.messages += [(run.executor or run.task.executor, run.id) for run in tick.sent]
        for job in [self.running[event.run_id] for event in tick.events if event.state == "running"]:
            self.starts.append(job)
            self.on_start(job)

    def set_clock(self, at):
        self.now = at
        self.traveller.move_to(at)

    def outage(self, duration):
        self.set_clock(self.now + parse_duration(duration))
        self.loop.leading = False

    def turn(self, ends=(), *, sweep=False, beat=False, roll_back=False):
        for job, reason in ends:
            self.pool.finish(job.run_id, lambda job, reason=reason: self.outcome(job, reason))
        self.pool.capacity = self.workers
        if roll_back:
            with mock.patch.object(Quarantine, "save", side_effect=Stale):
                self.try_turn()
        if not self.try_turn(sweep=sweep, beat=sweep or beat):  # the next tick uses savepoints
            self.tick(sweep=sweep, beat=sweep or beat)

    def reason_for(self, job):
        reason = self.instant[job.task_name]
        return reason(job) if callable(reason) else reason

    def outcome(self, job, reason):
        result = json.dumps(self.results[job.task_name](job)) if job.task_name in self.results else None
        return Outcome(job, reason, self.now, timedelta(0), reason, result, snooze=60)

    def tick(self, **options):
        self.loop.look(survey=True)
        self.committed(self.loop.tick(Agenda(**options)))

    def try_turn(self, **options):
        try:
            self.tick(**options)
        except Stale:
            return False
        return True

    def settle(self, ends=(), **options):
        """Take turns until nothing more can happen at this instant."""
        for _ in range(10_000):
            self.turn(ends, **options)
            options, stopped = {}, self.pool.stopped
            ends = [
                (job, stopped.pop(job.run_id, None) or self.reason_for(job))
                for job in self.running.values()
                if job.run_id in stopped or job.task_name in self.instant
            ]
            if (
                not ends
                and next_event(self.loop, self.now) > self.now
                and not self.store.tasks.has_commands()
            ):
                return
        raise AssertionError("the planner never comes to rest")

    def advance(self, duration):
        """Let time pass, waking a moment after each deadline, as the loop does."""
        end = self.now + parse_duration(duration)
        self.settle()
        while self.now < end:
            times = [end, next_event(self.loop, self.now), self.loop.owner.next_retry() or end]
            self.set_clock(min(times) + timedelta(microseconds=10))
            self.settle()
        self.set_clock(end)

    def finish(self, name, reason=""):
        self.settle([next((job, reason) for job in self.running.values() if job.task_name == name)])

    def names_running(self):
        return sorted(job.task_name for job in self.running.values())

    def history(self, name):
        """Each run as "minutes since the start, its reason or state", with "#attempt" and "xcovered"."""
        return [
            f"{(run.scheduled_for - START) / timedelta(minutes=1):.4g} {run.reason or run.state}"
            + (f" {run.key}" if run.key else "")
            + (f" #{run.attempt}" if run.attempt > 1 else "")
            + (f" x{run.covers}" if run.covers > 1 else "")
            for run in self.runs(name)
        ]

    def runs(self, name):
        return list(Run.objects.filter(task__name=name).order_by("scheduled_for", "key", "attempt"))


@contextmanager
def new_world():
    with time_machine.travel(START, tick=False) as traveller:
        world = World(traveller)
        yield world
        world.control.waker.close()
