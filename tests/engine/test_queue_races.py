"""The queue where it meets other things: a commit in mid-tick, a wrong clock, slow workers and fan-outs."""

from datetime import timedelta
from itertools import count
from unittest import mock

import pytest

from django_sched import api
from django_sched.db.sql import Sql
from django_sched.db.tasks import TaskStore
from django_sched.engine import backlog, occurrences
from django_sched.engine.runner import Runner
from django_sched.models import Node, Run, SetAside
from django_sched.models.command import notify
from django_sched.rules import fan_out
from tests.world import START

NOW = timedelta(0)


@pytest.mark.parametrize("how", ["key", "run"])
def test_a_run_that_is_cancelled_while_its_snooze_is_being_stored_does_not_come_back(world, how):
    run = api.run_at(world.add("a"), NOW, key="k")
    world.settle()
    api.cancel_pending("a", key="k") if how == "key" else api.cancel(run)
    # The tick's look at the row came just before that commit.
    looks = [lambda *_: None]
    real = Runner._refuse_snoozes
    with mock.patch.object(Runner, "_refuse_snoozes", lambda *args: (looks.pop() if looks else real)(*args)):
        world.finish("a", "snoozed")

    assert world.history("a") == ["0 cancelled k"]


def put_the_clock_right(world, how):
    world.set_clock(START + timedelta(seconds=1))
    if how == "restart":
        world.replace_scheduler()
    world.workers = 8
    world.settle(roll_back=how == "failed tick")
    world.advance("90s")


@pytest.fixture(params=["step", "failed tick", "restart"])
def how(request):
    return request.param


@pytest.mark.parametrize("reason", ["error", "snoozed"])
def test_a_delay_that_began_under_a_clock_that_was_ahead_lasts_as_long_as_was_asked(world, how, reason):
    api.run_at(world.add("a", retries=1, retry_delay="1m"), NOW, key="k")
    world.settle()
    world.set_clock(START + timedelta(days=30))
    world.finish("a", reason)
    put_the_clock_right(world, how)
    assert world.names_running() == ["a"]


def test_parts_that_were_made_under_a_clock_that_was_ahead_start(world, how):
    world.add("parts", "@after", for_each=(source := world.add("list")))
    world.results["list"] = lambda job: [1, 2]
    api.run_at(source, NOW)
    world.settle()
    world.set_clock(START + timedelta(hours=1))
    world.workers = 0
    world.finish("list")
    put_the_clock_right(world, how)
    assert world.names_running() == ["parts", "parts"]


def test_a_follower_whose_input_ended_under_a_clock_that_was_ahead_starts(world, how):
    world.add("follower", "@after", after=(first := world.add("first")))
    api.run_at(first, NOW)
    world.settle()
    world.finish("first", "snoozed")
    world.set_clock(START + timedelta(hours=1))
    world.settle()
    world.finish("first", "snoozed")
    world.advance("61s")
    world.workers = 0
    world.finish("first")
    put_the_clock_right(world, how)
    assert world.names_running() == ["follower"]


def test_the_parts_of_a_large_fan_out_are_not_all_read_again_while_some_are_unfinished(world, monkeypatch):
    monkeypatch.setattr(occurrences, "MANY_PARTS", 5)
    world.add("parts", "@after", for_each=(source := world.add("list")))
    world.instant["list"], world.results["list"], world.workers = "", lambda job: [*range(6)], 1
    api.run_at(source, NOW)
    world.settle()
    _step, *parts = world.runs("parts")

    with mock.patch.object(fan_out, "gather", wraps=fan_out.gather) as gather:
        world.settle(sweep=True)
        for part in parts[1:]:
            api.cancel(part)
        world.settle()
        assert not gather.called
    world.finish("parts")

    assert world.runs("parts")[0].reason == "part_failed"


def test_a_job_counts_for_its_rate_from_when_its_worker_begins_it(world, settings):
    settings.SCHED = {**settings.SCHED, "RATE_LIMITS": {"psp": "1/s"}}
    api.enqueue_many(world.add("a", group="psp"), [{}, {}])
    booted = START + timedelta(seconds=1.5)
    world.pool.seconds_running = lambda run_id: max((world.now - booted).total_seconds(), 0)

    world.advance("2400ms")
    assert len(world.starts) == 1
    world.advance("200ms")
    assert len(world.starts) == 2


def test_a_fan_out_that_is_paused_half_way_still_has_its_follower(world):
    parts = world.add("parts", "@after", for_each=(source := world.add("list")))
    world.add("gather", "@after", after=parts)
    world.instant, world.workers = {"list": "", "gather": ""}, 1
    world.results["list"] = lambda job: [1, 2]
    api.run_at(source, NOW, key="k")
    world.settle()

    api.remove(parts)
    world.instant["parts"] = ""
    world.advance("5m")
    api.resume(parts)
    world.advance("1s")

    assert world.history("gather") == ["0 completed k"]


def test_unfinished_fan_outs_leave_room_for_another_pipeline(world, settings, monkeypatch):
    settings.SCHED = {**settings.SCHED, "GROUP_LIMITS": {"slow": 1}}
    monkeypatch.setattr(backlog, "PAGE", 4)
    monkeypatch.setattr(occurrences, "TOTAL_BACKLOG", 30)
    world.add("parts", "@after", for_each=(source := world.add("list")), group="slow")
    world.add("second", "@after", after=(first := world.add("first")))
    world.instant, world.results["list"] = {"list": "", "first": ""}, lambda job: [*range(20)]
    api.enqueue_many(source, [{}] * 3)
    world.settle()

    api.run_at(first, NOW)
    world.settle()

    assert world.names_running() == ["parts", "second"]
    assert len(world.planner.queue.runs) < 15


def test_a_job_keeps_its_lock_at_a_takeover_while_its_task_is_set_aside(world, monkeypatch):
    first, second = world.add("first", lock="shared"), world.add("second", lock="shared")
    api.run_at(first, NOW)
    world.settle()
    world.settle(beat=True)
    SetAside.objects.create(task=first, cause="A bad value.", since=world.now)
    read = TaskStore.read

    def read_all_but_the_first(store, task_ids):
        if first.pk in task_ids:
            raise ValueError("A bad value.")
        return read(store, task_ids)

    monkeypatch.setattr(TaskStore, "read", read_all_but_the_first)
    api.run_at(second, NOW)
    old_leader = list(Node.objects.all())

    world.replace_scheduler()
    Node.objects.bulk_create(old_leader)  # it has only handed over
    world.advance("1s")

    assert [run.state for run in world.runs("first") + world.runs("second")] == ["running", "pending"]


def test_a_run_that_waits_for_its_key_does_not_hold_up_its_lock(world):
    task = world.add("a", lock="customer:{customer}", kwargs={"customer": 0})
    for key, customer in [("k", 2), ("holder", 1), ("k", 1), ("last", 1)]:
        api.run_at(task, NOW, key=key, kwargs={"customer": customer})
        world.advance("1s")

    world.settle([(job, "") for job in world.running.values() if job.key == "holder"])

    assert sorted(job.key for job in world.running.values()) == ["k", "last"]


@pytest.mark.parametrize("takeover", [False, True])
def test_a_lock_is_kept_whenever_in_a_tick_a_remote_worker_claims_its_run(world, settings, takeover):
    settings.SCHED = {"EXECUTORS": {"far": {"BACKEND": "celery"}}}
    far, near = world.add("far", executor="far", lock="shop"), world.add("near", lock="shop")
    select = Sql.select

    def select_and_claim(*args, **kwargs):
        if next(queries) == queries_before_claim:
            sent.update(state="running", owner="far", started_at=world.now)
        return select(*args, **kwargs)

    for queries_before_claim in count():
        sent, queries = Run.objects.filter(pk=api.run_at(far, NOW).pk), count()
        world.settle()
        waiting = api.run_at(near, NOW)
        world.settle()
        world.replace_scheduler() if takeover else notify(tasks=[far.pk])
        with mock.patch.object(Sql, "select", select_and_claim):
            world.settle()
        assert not world.running, queries_before_claim
        if next(queries) <= queries_before_claim:
            break
        api.cancel(waiting)
        sent.update(state="completed", finished_at=world.now)
        notify(runs=[sent.get().pk])
    assert queries_before_claim > 5
