"""After a fail-over or a restore, the database gives out again the ids of the runs that it has forgotten.

Here the connection stays open through it, as it can behind a pooler.
"""

from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import transaction

from django_sched import api, signals
from django_sched.engine.tick import Agenda, Event
from django_sched.executors.messages import Snapshot
from django_sched.models import Run
from django_sched.models.command import notify
from django_sched.models.database import alias, utcnow
from django_sched.remote.receiver import WaitingRuns
from django_sched.rules.rows import RunRow
from django_sched.runtime.context import CurrentRun
from django_sched.services.reporting import report


@contextmanager
def forgotten():
    with transaction.atomic(alias()):
        yield
        transaction.set_rollback(True, alias())


def reuse(run_id, task, **fields):
    run = task.runs.create(pk=run_id, scheduled_for=utcnow(), trigger="manual", by_hand=True, **fields)
    notify(runs=[run_id])
    return run


@pytest.fixture
def tasks(world):
    made = world.add("old", timeout="1h", on_timeout="tests.testapp.jobs.basic.nothing"), world.add("new")
    world.results = {"old": lambda job: "old", "new": lambda job: "new"}
    world.settle()
    return made


@pytest.mark.parametrize("reason", ["", "error", "snoozed", "timeout", "cancelled"])
def test_the_outcome_of_a_forgotten_run_is_not_given_to_the_run_that_has_its_id(world, tasks, reason):
    with forgotten():
        run_id = api.run_now(tasks[0]).pk
        world.settle()
    job = world.running[run_id]
    run = reuse(run_id, tasks[1])
    world.pool.snapshots = lambda: [Snapshot(run_id, "old", 1, 2)] * (world.running.get(run_id) is job)

    for _ in range(3):
        world.turn(beat=True)
    assert (world.running, list(world.pool.stopped)) == ({run_id: job}, [run_id])
    world.pool.stopped.clear()
    world.instant = {"old": "", "new": ""}
    world.turn([(job, reason)])
    world.advance("10s")

    run.refresh_from_db()
    assert (run.state, run.result, run.output, run.progress_done) == ("completed", "new", "", None)
    assert (run.snoozes, Run.objects.count()) == (0, 1)


def test_a_forgotten_pending_run_does_not_start_under_the_id_of_another(world, tasks):
    world.workers = 0
    with forgotten():
        run_id = api.run_now(tasks[0]).pk
        world.settle()
    tasks[1].runs.create(pk=run_id, scheduled_for=utcnow(), due_at=utcnow())
    world.workers, world.instant = 1, {"old": "", "new": ""}

    world.settle()

    assert [job.task_name for job in world.starts] == ["new"]
    assert Run.objects.get().result == "new"


def test_a_run_whose_start_was_forgotten_starts_again_only_when_its_first_job_has_stopped(world, tasks):
    api.run_now(tasks[1])
    with forgotten():
        world.settle()

    for _ in range(3):
        world.turn(beat=True)
    assert (len(world.starts), len(world.pool.stopped)) == (1, 1)
    world.instant["new"] = ""
    world.advance("10s")

    assert (len(world.starts), world.history("new")) == (2, ["0 completed"])


def test_a_remote_worker_does_not_trust_a_row_that_it_read_before(world, tasks):
    def lock_next():
        return next(waiting.lock_each(tick))

    waiting, tick = WaitingRuns("default"), world.loop.tick(Agenda())
    for task in tasks:
        type(task).objects.filter(pk=task.pk).update(executor="default")
    with forgotten():
        for number in range(3):
            at = utcnow() - timedelta(seconds=number)
            run_id = tasks[0].runs.create(scheduled_for=at, sent_at=utcnow()).pk
        assert all(isinstance(lock_next(), RunRow) for _ in range(2))
    reuse(run_id, tasks[1], sent_at=utcnow())

    assert lock_next().task.name == "new"


@pytest.mark.parametrize("name", ["row", "task", "results", "interval", "last_success"])
def test_a_job_reads_nothing_of_the_run_that_has_its_id(world, tasks, name):
    run = reuse(1, tasks[1], state="running", started_at=utcnow())
    current = CurrentRun(run.pk, tasks[0].pk, "old", run.scheduled_for, 1)

    with pytest.raises(Run.DoesNotExist, match="no longer in the database"):
        getattr(current, name)


def test_no_signal_is_sent_for_the_run_that_has_the_id(world, tasks):
    run, heard = reuse(1, tasks[1]), []

    def listen(run, **kwargs):
        heard.append(run)

    signals.run_finished.connect(listen)
    report([Event(run.pk, task.pk, task.name, "completed") for task in tasks])
    signals.run_finished.disconnect(listen)

    assert heard == []
