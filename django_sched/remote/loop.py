"""The loop in a remote worker: for each message, it claims waiting runs one after another."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime

from django_sched import conf
from django_sched.db import Store, WriteBatch
from django_sched.db.session import Session
from django_sched.db.sql import SingleTripBatch
from django_sched.engine.control import LoopControl
from django_sched.engine.loop import Listener, Loop, process_name
from django_sched.engine.runner import Changes
from django_sched.executors.pool import Pool
from django_sched.models.command import notify
from django_sched.remote.outbox import SLICE
from django_sched.remote.waiting import WaitingRuns

QUICK_BEAT = 0.1
"""Seconds for which a worker with quick jobs puts off telling the leader, and trusts what it has read."""


class RemoteSession(Session):
    batch: WriteBatch

    @contextmanager
    def transaction(self, *, pipelined: bool = False) -> Iterator[WriteBatch]:
        """Even pipelined writes are part of an ordinary transaction, which first locks the run to claim."""
        with (
            super().transaction() as batch,
            super().transaction(pipelined=True) if pipelined else nullcontext(batch) as self.batch,
        ):
            if self.can_pipeline:  # or, in a small table, PostgreSQL reads every run to lock one
                self.sql.vendor.run(SingleTripBatch.INDEXED_PLANS)
            yield self.batch


class RemoteLoop(Loop):
    """It never leads. One transaction records a run and claims the next."""

    def __init__(self, pool: Pool, control: LoopControl, listener: Listener) -> None:
        super().__init__(Store(process_name()), {conf.LOCAL_EXECUTOR: pool}, control, listener, remote=True)
        self.session: RemoteSession = RemoteSession(self.store)
        self._waiting = WaitingRuns(self.isolation, None, "")
        self._is_new = False
        """Whether the message has yet to have a turn."""
        self._claim_until = -math.inf
        self._untold: set[int] = set()
        """The runs that have changed since the leader was last told."""
        self._tells = False

    def offer(self, run_id: int | None, executor: str) -> None:
        """Begin on a message."""
        self._waiting = WaitingRuns(self.isolation, run_id, executor)
        self._is_new, self._claim_until = True, time.monotonic() + SLICE

    @property
    def is_done(self) -> bool:
        """Whether the message needs no further turn."""
        return self.runner.is_idle and (self.control.stopping or not self._is_new)

    def _is_routine(self, now: datetime) -> bool:
        return self.runner.is_routine and not self.isolation.careful

    def _follow(self, changes: Changes, now: datetime) -> None:
        """Claim the next run. While one success follows another, the leader hears of them at each beat."""
        self.isolation.dropped.clear()
        claimed = self._claim(now)
        self._untold.update(changes.completed, changes.runs, claimed)
        self._tells |= bool(changes.runs or changes.tasks or not claimed)
        if self._tells and (self._untold or changes.tasks):
            notify(runs=self._untold, tasks=changes.tasks)

    def _claim(self, now: datetime) -> list[int]:
        if self.control.stopping or not (self._is_new or time.monotonic() < self._claim_until):
            return []
        runs, claimed = self._waiting.lock_each(now), []
        while self.runner.free_workers().total[conf.LOCAL_EXECUTOR] > 0 and (run := next(runs, None)):
            run.sent = False  # from here on it is like a local run
            self.runner.claim(self.session.batch, [run], now)
            claimed.append(run.id)
        return claimed

    def _beat(self, now: datetime, sweep: bool) -> None:
        super()._beat(now, sweep)
        self._tells = True
        self._waiting.forget_rows()

    def _committed(self, sweep: bool) -> None:
        super()._committed(sweep)
        if self._tells:
            self._untold = set()
        self._is_new = self._tells = False

    def _forget(self) -> None:
        super()._forget()
        self._waiting.forget_list()

    def _next_beat(self) -> float:
        if self._is_new:
            return 0
        is_claiming = self._untold or self.heartbeat.last_beat + QUICK_BEAT < self._claim_until
        return self.heartbeat.last_beat + QUICK_BEAT if is_claiming else super()._next_beat()
