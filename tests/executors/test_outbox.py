"""How many messages a remote executor is sent."""

from itertools import pairwise

import pytest

from django_sched.remote.publisher import PREFETCHED, QUEUED, SLICE, Outbox

LEASE = 10
TICK = 0.01


class Executor:
    """A queue, and workers whose jobs all take `seconds`."""

    def __init__(self, workers=0, seconds=TICK):
        self.outbox, self.seconds = Outbox(LEASE), seconds
        self.now, self.waiting, self.queued, self.sent_at = 0.0, 0, 0, []
        self.workers, self.busy = workers, []
        """For each busy worker, when its job ends and when its slice does."""

    def add(self, runs):
        self.waiting += runs
        self.outbox.add(runs, self.now)
        return self

    def advance(self, seconds):
        for _ in range(round(seconds / TICK)):
            self._publish()
            self._work()
            self.now += TICK
        return self

    def _publish(self):
        if self.now >= self.outbox.next_review:
            self.outbox.review(self.now, self.waiting, len(self.busy))
        while self.outbox.due:
            self.outbox.sent(self.now)
            self.queued += 1
            self.sent_at.append(self.now)

    def _work(self):
        slices = [until for ends, until in self.busy if ends <= self.now < until]
        self.busy = [(ends, until) for ends, until in self.busy if ends > self.now]
        taken = min(self.queued, self.workers - len(self.busy) - len(slices))
        self.queued -= taken
        started = (slices + [self.now + SLICE] * taken)[: self.waiting]
        self.waiting -= len(started)
        self.busy += [(self.now + self.seconds, until) for until in started]


def test_each_run_of_a_trickle_gets_one_message_at_once():
    executor = Executor(workers=1)
    for _ in range(50):
        assert executor.add(1).advance(TICK).waiting == 0
        executor.advance(0.07)

    assert len(executor.sent_at) == 50


def test_a_burst_of_quick_jobs_takes_few_messages_and_never_pauses():
    executor = Executor(workers=2, seconds=TICK / 2).add(2_000).advance(10.1)

    assert executor.waiting == 0
    assert len(executor.sent_at) < 400


def test_many_free_workers_are_soon_all_busy():
    assert len(Executor(workers=500, seconds=60).add(1_000).advance(0.5).busy) == 500


def test_a_long_backlog_keeps_the_queue_short():
    executor = Executor(workers=10, seconds=2).add(10_000).advance(200)

    assert executor.waiting <= 9_010
    assert executor.queued <= 2 * (QUEUED + 10 * (1 + PREFETCHED))


def test_there_are_more_messages_than_busy_workers_can_prefetch():
    executor = Executor(workers=8, seconds=60).add(8).advance(1).add(1).advance(1)

    assert executor.queued > 8 * PREFETCHED


def test_without_workers_one_message_is_sent_again_less_and_less_often():
    executor = Executor().add(1_000).advance(3_000)

    waits = [later - earlier for earlier, later in pairwise(executor.sent_at[QUEUED + PREFETCHED - 1 :])]
    assert waits == pytest.approx([30, 60, 120, 240, 480, 960, 960], abs=1.1)


@pytest.mark.parametrize("seconds", [TICK, 60])
def test_workers_find_every_run_after_the_broker_has_lost_its_messages(seconds):
    executor = Executor(seconds=seconds).add(12).advance(5)
    executor.queued, executor.workers = 0, 12

    assert executor.advance(3 * LEASE).waiting == 0


def test_runs_that_an_earlier_leader_left_get_messages_at_once():
    executor = Executor(workers=3, seconds=60)
    executor.waiting = 3

    assert executor.advance(TICK).waiting == 0
