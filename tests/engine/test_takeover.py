"""What a new leader, or a corrected clock, must not lose."""

from datetime import timedelta

from django_sched import api
from django_sched.db import Store
from django_sched.engine.loop import Loop
from django_sched.engine.owner import Control
from django_sched.testing.driver import InlinePool


def test_the_job_of_a_deleted_task_keeps_its_place_in_its_group_through_a_takeover(world, settings):
    settings.SCHED = {"GROUP_LIMITS": {"mail": 1}}
    api.run_now(task := world.add("a", group="mail"))
    world.settle()
    api.run_now(world.add("b", group="mail"))
    task.delete()
    old = world.loop
    world.control.stopping = True
    world.turn()

    control = Control()
    new = world.loop = Loop(Store("new"), {"default": InlinePool()}, control)
    world.settle(sweep=True)
    assert world.names_running() == []

    world.loop = old
    world.turn([(job, "cancelled") for job in world.running.values()])
    world.loop = new
    world.settle()
    control.waker.close()
    assert world.names_running() == ["b"]


def test_a_snooze_made_while_the_clock_was_ahead_lasts_only_as_long_as_was_asked(world):
    true_time = world.now
    api.run_now(world.add("a"))
    world.settle()
    world.set_clock(true_time + timedelta(days=30))
    world.finish("a", "snoozed")

    world.set_clock(true_time)
    world.advance("59s")
    assert world.names_running() == []
    world.advance("2s")
    assert world.names_running() == ["a"]
