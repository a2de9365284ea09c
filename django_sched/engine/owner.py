"""What every process that owns runs does, a scheduler and a remote worker alike: wait, tick, and recover."""

import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from django.db import Error as DatabaseError
from django.db import reset_queries

from django_sched import conf
from django_sched.db import Stale, Store
from django_sched.db.session import Session, Watchdog
from django_sched.engine.runner import Runner
from django_sched.engine.tick import Agenda, Quarantine, Tick
from django_sched.executors.pool import Pool
from django_sched.executors.wire import Waker
from django_sched.models.database import utcnow

logger = logging.getLogger("django_sched")

# In seconds:
RETRY = 0.5
LONGEST_SWEEP = 2.5
"""Between sweeps. Three cover every task, within the 10 s promised for edits that send no signal."""


def process_name() -> str:
    return f"{socket.gethostname()[:70]}:{os.getpid()}:{secrets.token_hex(3)}"


class Control:
    """How other threads tell an owner to stop, or whether it may lead."""

    def __init__(self, *, may_lead: bool | None = True) -> None:
        self.waker = Waker()
        self.stopping = False
        self.interrupt_at = math.inf
        """When to stop the jobs that are still running, on the monotonic clock."""
        self.may_lead = may_lead
        """None until the declared tasks are stored; False while newer code is running."""

    def permit(self, may_lead: bool) -> None:
        self.may_lead = may_lead
        self.waker.wake()

    def stop(self, grace: float) -> None:
        self.interrupt_at = min(self.interrupt_at, time.monotonic() + grace)
        self.stopping = True
        self.waker.wake()


class Owner:
    """A process's connection, heartbeat and runner. Times in seconds are on the monotonic clock."""

    def __init__(self, store: Store, pools: Mapping[str, Pool], control: Control, *, remote: bool) -> None:
        self._store, self._control, self._remote = store, control, remote
        self._lease = conf.get().lease.total_seconds()
        self.session = Session(store)
        self.runner = Runner(pools)
        self.trouble = ""
        """Why the connection was last given up. The next commit clears it."""
        self._quarantine = Quarantine(store, utcnow())
        self._has_failed = False
        self._recoveries = 0
        """How many failures `recover` has seen since the last commit."""
        self._last_beat = self._last_sweep = self._connected_since = -math.inf

    def wait(
        self,
        beat_every: float,
        deadline: datetime | None = None,
        *,
        poll: bool = False,
        at_most: float = math.inf,
    ) -> Agenda | None:
        """Sleep until a job ends, an edit arrives or a time comes. Without `poll`, edits may be missed.

        Returns None if no tick is needed: `at_most` seconds have passed, or runs were announced.
        """
        if not self.session.is_connected:
            self.session.connect(listen=not self._remote)
            self._connected_since, self._last_sweep = time.monotonic(), -math.inf
        next_sweep = self._last_sweep + min(LONGEST_SWEEP, self._lease / 4)
        next_beat = min(next_sweep, self._last_beat + beat_every) if beat_every < math.inf else next_sweep
        seconds = next_beat - time.monotonic()
        for at in filter(None, [deadline, self.next_retry()]):
            seconds = min(seconds, (at - utcnow()).total_seconds())
        until = time.monotonic() + seconds
        woken, edits = (
            (True, True)
            if self._has_failed
            else self.session.wait(self._control.waker, min(seconds, at_most), poll=poll)
        )
        now = time.monotonic()
        if not (woken or edits or now >= until):
            return None
        return Agenda(edits or now >= next_beat, beat=now >= next_beat, sweep=now >= next_sweep)

    def next_retry(self) -> datetime | None:
        """When a task that is set aside gets its next try."""
        return self._quarantine.next_retry()

    @contextmanager
    def tick(self, agenda: Agenda, now: datetime, *, only_claims: bool = False) -> Iterator[Tick]:
        """One transaction. The jobs that it claims start after its commit.

        `only_claims` says that the caller has nothing to plan. If the runner too has only successes to
        record, the tick is routine, and PostgreSQL gets its writes in one round trip.
        """
        self.runner.collect()
        quarantine = self._quarantine.for_tick(now, after_failure=self._has_failed)
        if self._has_failed or agenda.sweep:  # a tick that we gave up on may have reached the database late
            self.runner.doubt()
        is_routine = only_claims and self.runner.is_routine and not (any(agenda) or quarantine.in_savepoints)
        # A remote worker has to lock a run before it claims it. A leader knows which are free.
        transaction = self.session.transaction(
            single_trip=is_routine, reads=self._remote, nowait=quarantine.in_savepoints
        )
        try:
            with transaction as batch:
                yield (tick := Tick(self._store, batch, quarantine, agenda, now, is_routine))
                if agenda.edits:
                    self.runner.stop_unwanted(tick)
                if agenda.beat:
                    self.runner.show_progress(tick)
        except BaseException:
            self._has_failed = True
            raise
        self.runner.dispatch(tick)
        self._quarantine, self._has_failed, self._recoveries = quarantine, False, 0
        quarantine.log()
        if agenda.sweep:
            self._last_sweep = time.monotonic()  # counted from its end, so slow sweeps leave time for jobs
            reset_queries()
        if self.trouble:
            logger.info("The database answers again.")
            self.trouble = ""

    def beat(self, **status: Any) -> None:
        """Say that this process is alive. `status` has further fields of `Node`."""
        now = time.monotonic()
        if self._lease < now - self._last_beat < math.inf:  # we were frozen, and perhaps others were too
            self._connected_since = now
        status |= self.runner.status()
        self._store.lease.beat(remote=self._remote, stopping=self._control.stopping, **status)
        self._last_beat = now

    def has_been_connected(self, seconds: float) -> bool:
        """Whether we had the database, and were awake, all this time. Only then does silence count."""
        now = time.monotonic()
        return now - self._connected_since >= seconds and now - self._last_beat <= self._lease

    def recover(self, error: Exception, watchdog: Watchdog) -> None:
        """Call when a step has raised. Jobs and timeouts go on, and outcomes wait in the runner."""
        self._has_failed, self._recoveries = True, self._recoveries + 1
        if isinstance(error, Stale) or self._recoveries == 1:
            with watchdog.watching():
                if self.session.is_usable:
                    return  # the next tick uses savepoints, and finds the task at fault
        self.session.close()
        if str(error) != self.trouble:
            self.trouble = str(error) or type(error).__name__
            _log_failure(error)
        self._control.waker.wait(RETRY)
        self.runner.collect()


def _log_failure(error: Exception) -> None:
    if not isinstance(error, DatabaseError):
        logger.error("The scheduler met an error, and will go on.", exc_info=error)
        return
    text = str(error).strip() or type(error).__name__
    hint = " (Has `migrate` been run?)" if "django_sched_" in text.partition("\n")[0] else ""
    logger.warning("The database failed, and will be tried again: %s%s", text, hint)
