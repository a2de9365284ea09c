"""The loop: wait, then record, plan and claim in one transaction, then dispatch."""

import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from datetime import datetime

from django.db import Error as DatabaseError
from django.db import reset_queries
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.db import Stale, Store, WriteBatch
from django_sched.db.rows import RunRow
from django_sched.db.session import Session, Watchdog
from django_sched.engine.control import LoopControl
from django_sched.engine.events import Event
from django_sched.engine.heartbeat import Heartbeat
from django_sched.engine.isolation import Isolation
from django_sched.engine.planner import Planner
from django_sched.engine.recorder import Recorder
from django_sched.engine.runner import Changes, Runner
from django_sched.executors.pool import Pool
from django_sched.models.command import notify
from django_sched.models.database import utcnow
from django_sched.rules.states import Reason

logger = logging.getLogger("django_sched")

# In seconds:
BUSY_BEAT = 1.0
STANDBY_BEAT = 0.4
RETRY = 0.5

COMMANDS_PER_TURN = 500

Listener = Callable[[list[Event], list[RunRow]], None]
"""Is told of each committed turn: its events, and the runs to send to remote executors."""


def process_name() -> str:
    return f"{socket.gethostname()[:70]}:{os.getpid()}:{secrets.token_hex(3)}"


class Loop:
    """Schedulers, remote workers and the test helpers all take their turns here."""

    def __init__(
        self,
        store: Store,
        pools: Mapping[str, Pool],
        control: LoopControl,
        listener: Listener,
        *,
        remote: bool = False,
    ) -> None:
        self.store, self.control, self.listener, self.remote = store, control, listener, remote
        self.session = Session(store)
        self.heartbeat = Heartbeat(store)
        self.isolation = Isolation(store, utcnow())
        self.recorder = Recorder(store, self.isolation)
        self.runner = Runner(self.recorder, pools)
        self.leading = False
        """Whether this process holds the lease."""
        self.planner: Planner | None = None
        self.refused: dict[int, str] = {}
        """In a leader, the runs whose remote executor is unusable, each with the cause."""
        self.trouble = ""
        """What the last turn failed with."""
        self._commands_left = False

    def step(self, watchdog: Watchdog) -> None:
        """Wait until there is work, and take a turn."""
        try:
            with watchdog.watching():
                edited = self._wait() if self.session.is_connected else self._connect()
                sweep = time.monotonic() >= self.heartbeat.next_sweep
                self.turn(edited=edited, beat=sweep or time.monotonic() >= self._next_beat(), sweep=sweep)
        except Exception as error:
            self._recover(error, watchdog)

    def turn(self, *, edited: bool = True, beat: bool = False, sweep: bool = False) -> None:
        """`edited`: commands may be waiting. `beat`: show the state. `sweep`: look for unannounced edits."""
        beat |= self.leading and not self._may_lead()  # the next leader needs to know our jobs
        now, edited = utcnow(), edited or beat or self._commands_left
        self.runner.collect()
        self.runner.in_doubt |= sweep  # a turn that we gave up on may have reached the database late
        self.isolation.begin(now)
        sent: list[RunRow] = []
        routine = not edited and self._is_routine(now)
        try:
            with self.session.transaction(pipelined=routine and self.session.can_pipeline) as batch:
                if beat:
                    self._beat(now, sweep)
                self._hold_lease(batch, now)
                self._check_hold(now, edited=edited)
                changes = self.runner.record(batch, now)
                if self.leading:
                    self._tidy_up(batch, changes, edited=edited, sweep=sweep)
                else:
                    self._follow(changes, now)
                if planner := self.planner:
                    planner.learn(changes.completed, changes.runs, changes.tasks)
                    for decisions in () if routine else planner.plan(now, note=beat, sweep=sweep):
                        planner.apply(self.recorder.apply(batch, decisions, now))
                    sent = self.runner.claim(batch, planner.take(self.runner.free_workers(), now), now)
                if self.leading and not routine:
                    self.isolation.save()
                if edited:
                    self.runner.stop_unwanted()
                if beat:
                    self.runner.show_progress()
        except BaseException:
            self._forget()
            raise
        events, self.recorder.events = self.recorder.events + self.runner.dispatch(), []
        self._committed(sweep)
        self.listener(events, sent)

    def leave(self) -> None:
        """Give up the lease, and take this process off the list of those that are alive."""
        self.store.lease.release()
        self.store.lease.leave()

    # The parts of a turn.

    def _is_routine(self, now: datetime) -> bool:
        """Whether this turn only records successes and claims runs, which needs no reading."""
        if not self.planner or self.planner.has_work(now) or self.isolation.careful or self.refused:
            return False
        return self.runner.is_routine and self._may_lead()

    def _may_lead(self) -> bool:
        hands_over = self.heartbeat.has_sound_peer and self.runner.problem
        return bool(self.control.may_lead) and not (self.control.stopping or hands_over)

    def _hold_lease(self, batch: WriteBatch, now: datetime) -> None:
        """Keep, give up or try for the lease."""
        lease, careful = self.store.lease, self.isolation.careful
        if careful:
            self.session.check_tables()
        if not self._may_lead():
            if self.leading or careful:
                lease.release()
            self.leading = False
        elif self.leading and not careful:
            lease.renew(batch)
        elif not (self.leading and lease.keep()):
            self.leading, self.planner = lease.acquire(), None
            if self.leading:
                self.isolation.load()
                self.runner.in_doubt, self.refused = True, {}

    def _check_hold(self, now: datetime, *, edited: bool) -> None:
        """Have a planner exactly while this process leads and scheduling is not on hold."""
        if not self.leading:
            self.planner = None
        elif edited or self.isolation.careful or not self.planner:
            if not self.planner:
                self.control.before_planning()
            if self.store.tasks.is_held():
                self.planner = None
            elif not self.planner:
                local, by_clock = self.runner.pools.keys(), self.control.fires_schedules
                self.planner = Planner(self.store, self.isolation, local, by_clock=by_clock)

    def _tidy_up(self, batch: WriteBatch, changes: Changes, *, edited: bool, sweep: bool) -> None:
        """Take the commands, and end the runs that nobody else will. Both add to `changes`."""
        commands = self.store.tasks.take_commands(COMMANDS_PER_TURN) if edited else []
        self._commands_left = len(commands) == COMMANDS_PER_TURN
        changes.tasks.extend(command.task_id for command in commands if command.task_id)
        runs = changes.runs
        runs += [command.run_id for command in commands if command.run_id]
        if sweep:
            error = _(
                "The process that was running it stopped answering. The job may have run, in part or in full."
            )
            runs += self.recorder.end_stored(batch, self.heartbeat.abandoned_runs(), Reason.LOST, error)
        for error in set(self.refused.values()):
            run_ids = [run_id for run_id, cause in self.refused.items() if cause == error]
            runs += self.recorder.end_stored(batch, run_ids, Reason.BAD_ACTION, error)
        self.refused = {}

    def _follow(self, changes: Changes, now: datetime) -> None:
        """Without the lease: tell the leader what has ended."""
        self._commands_left = False
        self.isolation.dropped.clear()
        if any(changes):
            notify(runs=changes.completed + changes.runs, tasks=changes.tasks)

    def _beat(self, now: datetime, sweep: bool) -> None:
        problem = self.runner.problem
        self.heartbeat.beat(
            remote=self.remote,
            stopping=self.control.stopping,
            workers=self.runner.pools[conf.LOCAL_EXECUTOR].capacity,
            busy=len(self.runner.runs),
            backlog=self.planner.queue.ready.size if self.planner else 0,
            longest_wait=self.planner.queue.ready.longest_wait(now) if self.planner else 0,
            groups=self.runner.groups_of_jobs(),
            problem=problem.encode("ascii", "backslashreplace").decode(),
        )
        if (sweep or problem) and not self.remote:
            self.heartbeat.look_for_peers()
        if self.planner:
            for name, actions in self.planner.timetable.coming_actions().items():
                if name in self.runner.pools:
                    self.runner.pools[name].warm(actions)

    def _committed(self, sweep: bool) -> None:
        self.isolation.committed()
        if self.leading:
            self.store.lease.committed()
        if sweep:
            self.heartbeat.swept()
            reset_queries()
        if self.trouble:
            logger.info("The database answers again.")
            self.trouble = ""

    def _forget(self) -> None:
        """After a failed turn, trust nothing that it may have changed in memory."""
        self.isolation.failed()
        self.recorder.events, self.runner.in_doubt = [], True
        if self.planner:
            self.planner.forget(utcnow())

    # Between turns.

    def _connect(self) -> bool:
        self.session.connect(listen=not self.remote)
        self.heartbeat.reconnected()
        self.runner.in_doubt = True
        return True

    def _wait(self) -> bool:
        """Returns whether there may be commands."""
        if self.runner.in_doubt or self._commands_left:
            return True
        seconds, now = min(self._next_beat(), self.heartbeat.next_sweep) - time.monotonic(), utcnow()
        for at in (self.planner and self.planner.deadline(now), self.isolation.next_retry()):
            if at:
                seconds = min(seconds, (at - now).total_seconds())
        return self.session.wait(self.control.waker, seconds, poll=self.leading)

    def _next_beat(self) -> float:
        if not self.leading:
            return self.heartbeat.last_beat + STANDBY_BEAT
        busy = self.runner.executing or (self.planner and self.planner.queue.unnoted) or self.runner.problem
        return self.heartbeat.last_beat + BUSY_BEAT if busy else math.inf

    def _recover(self, error: Exception, watchdog: Watchdog) -> None:
        """Jobs and their timeouts go on meanwhile, and outcomes wait in the runner."""
        if isinstance(error, Stale) or not self.isolation.careful:
            with watchdog.watching():
                if self.session.is_usable:
                    return  # the next turn is careful, and finds the task at fault
        self._forget()
        self.session.close()
        if str(error) != self.trouble:
            self.trouble = str(error) or type(error).__name__
            if isinstance(error, DatabaseError):
                hint = (
                    " Has `migrate` been run?" if "django_sched_" in self.trouble.partition("\n")[0] else ""
                )
                logger.warning(
                    "The database failed, and will be tried again: %s%s", self.trouble.strip(), hint
                )
            else:
                logger.exception("The scheduler met an error, and will go on.")
        self.control.waker.wait(RETRY)
        self.runner.collect()
