"""Keys, replace, cancel, snooze, retry, locks and takeovers in random order, against a simple model.

The real API and loop run on a simulated clock. Calls pile up between two ticks, so the scheduler often acts
on rows that have changed since it read them.
"""

import json
import os
import random
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

import pytest
from django.db import transaction

from django_sched import api
from django_sched.engine import backlog
from django_sched.models import Run
from django_sched.models.database import alias
from tests.world import new_world

SEEDS = range(int(os.environ.get("STORIES", 3)))
"""Set STORIES to play more."""
STEPS = 130
SECOND = timedelta(seconds=1)
SNOOZE, RETRY_DELAY = 60 * SECOND, 10 * SECOND
TASKS = {"charge": (2, True), "refund": (0, True), "remind": (1, False)}
"""Each task's retries, and whether it takes its customer's lock."""


@dataclass
class Call:
    """One call of `run_at`, through all its attempts."""

    number: int
    task: str
    key: str | None
    lock: int | None
    ready_at: datetime
    leeway: timedelta = timedelta(0)
    """How much later it may come due. Retries are spread out."""
    state: str = "waiting"
    failures: int = 0
    superseded: bool = False

    def was_due_before(self, at):
        return self.ready_at + self.leeway + SECOND / 2 < at

    def excludes(self, other):
        same_key = self.key and (self.task, self.key) == (other.task, other.key)
        return bool(same_key or (self.lock and self.lock == other.lock))


class Model:
    """What the manual promises, with no database and no scheduler."""

    def __init__(self):
        self.calls, self.seen = [], Counter()

    def those(self, state, task=None, key=None):
        calls = [call for call in self.calls if call.state == state]
        return [call for call in calls if (call.task, call.key) == (task, key)] if key else calls

    def supersede(self, task, key):
        """Returns how many waiting calls that cancelled."""
        for call in self.those("running", task, key):
            call.superseded = True
        for call in (waiting := self.those("waiting", task, key)):
            call.state = "cancelled"
            self.seen["retry replaced" if call.failures else "replaced"] += 1
        return len(waiting)

    def startable(self, now):
        running = self.those("running")
        due = [call for call in self.those("waiting") if call.ready_at <= now]
        for call in due:
            for other in filter(call.excludes, running):
                self.seen[
                    "waited for a lock" if call.lock and call.lock == other.lock else "waited for a key"
                ] += 1
        return [call for call in due if not any(map(call.excludes, running))]

    def end(self, call, reason, now):
        self.seen[f"{reason or 'completed'}{', superseded' if call.superseded else ''}"] += 1
        if reason == "snoozed" and not call.superseded:
            call.state, call.ready_at, call.leeway = "waiting", now + SNOOZE, 0 * SECOND
        elif reason in ("error", "lost") and not call.superseded and call.failures < TASKS[call.task][0]:
            delay = RETRY_DELAY * 2**call.failures
            call.state, call.ready_at, call.leeway = "waiting", now + delay, delay / 4
            call.failures += 1
        else:
            call.state = "failed" if reason else "completed"


class Story:
    """Takes each step with both the engine and the model, and compares them."""

    def __init__(self, world, seed):
        self.world, self.model, self.random = world, Model(), random.Random(seed)
        self.choose = self.random.choice
        world.workers, world.on_start = [8, 2, 1][seed % 3], self.check_start
        for name, (retries, locks) in TASKS.items():
            lock = "customer:{customer}" if locks else ""
            world.add(name, kwargs={"customer": 0}, retries=retries, retry_delay=RETRY_DELAY, lock=lock)

    def play(self):
        weights = {self.enqueue: 6, self.finish: 9, self.wait: 4, self.cancel: 1, self.take_over: 1}
        for step in self.random.choices([*weights], [*weights.values()], k=STEPS):
            step()
            self.check_rows()

    # The steps.

    def enqueue(self):
        self.run_at(
            self.choose([*TASKS]), self.choose(["x", "x", "y", None]), self.choose([True, True, False])
        )
        if self.choose([True, False]):
            self.wait([1])

    def finish(self):
        if jobs := sorted(self.world.running.values(), key=lambda job: self.call_of(job).number):
            job, reason = self.choose(jobs), self.choose(["", "error", "error", "snoozed"])
            self.meddle(call := self.call_of(job))
            self.model.end(call, reason, self.world.now)
            self.settle([(job, reason)], roll_back=self.choose([True, False, False]))
            self.meddle(call)

    def wait(self, seconds=(1, 5, 12, 65)):
        self.world.advance(self.choose(seconds) * SECOND)
        self.settle()

    def cancel(self):
        if waiting := self.model.those("waiting"):
            call = self.choose(waiting)
            api.cancel(Run.objects.get(state="pending", own_kwargs__number=call.number))
            call.state = "cancelled"

    def take_over(self):
        for call in self.model.those("running"):
            self.meddle(call)
        for call in self.model.those("running"):
            self.model.end(call, "lost", self.world.now)
        self.world.replace_scheduler()
        self.settle(sweep=True)

    def meddle(self, call):
        """What someone may do with a key just before or after its run ends."""
        how = self.choose([None, None, None, None, "replace", "keep", "cancel"]) if call.key else None
        if how == "cancel":
            assert api.cancel_pending(call.task, key=call.key) == self.model.supersede(call.task, call.key)
        elif how:
            self.run_at(call.task, call.key, replace=how == "replace")
            if self.choose([True, False]):
                self.settle()

    def run_at(self, task, key, replace):
        number, waiting = len(self.model.calls), key and self.model.those("waiting", task, key)
        customer, delay = self.choose([1, 1, 2]), self.choose([0, 0, 0, 3, 30]) * SECOND
        run = api.run_at(
            task, delay, key=key, kwargs={"customer": customer, "number": number}, replace=replace
        )
        if waiting and not replace:
            assert run.own_kwargs["number"] == waiting[0].number
            self.model.seen["kept"] += 1
            return
        assert run.own_kwargs["number"] == number
        if key:
            self.model.supersede(task, key)
        lock = customer if TASKS[task][1] else None
        self.model.calls.append(Call(number, task, key, lock, self.world.now + delay))

    # The checks.

    def call_of(self, job):
        return self.model.calls[json.loads(job.kwargs)["number"]]

    def check_start(self, job):
        call, startable = self.call_of(job), self.model.startable(self.world.now)
        assert call in startable
        rivals = [other for other in startable if call.lock and other.lock == call.lock]
        assert not [other for other in rivals if other.was_due_before(call.ready_at)], f"{call} went first"
        call.state = "running"

    def settle(self, ends=(), **options):
        self.world.settle(ends, **options)
        if len(self.world.running) < self.world.workers:
            late = [
                call for call in self.model.startable(self.world.now) if call.was_due_before(self.world.now)
            ]
            assert not late, "a worker is idle"

    def check_rows(self):
        stored = {"pending": [], "running": [], "completed": []}
        for state, kwargs in Run.objects.filter(state__in=stored).values_list("state", "own_kwargs"):
            stored[state].append(kwargs["number"])
        assert [sorted(numbers) for numbers in stored.values()] == [
            [call.number for call in self.model.those(state)] for state in ("waiting", "running", "completed")
        ]


@pytest.mark.django_db
def test_the_queue_does_what_the_model_does(monkeypatch):
    seen = Counter()
    for seed in SEEDS:
        print("Seed", seed)
        monkeypatch.setattr(backlog, "PAGE", 6 if seed % 2 else 500)
        with new_world() as world, transaction.atomic(alias()):
            story = Story(world, seed)
            story.play()
            transaction.set_rollback(True, alias())
        seen += story.model.seen

    endings = ["completed", "error", "snoozed", "lost"]
    others = ["kept", "replaced", "retry replaced", "waited for a lock", "waited for a key"]
    assert {*endings, *(f"{each}, superseded" for each in endings), *others} - seen.keys() == set()
