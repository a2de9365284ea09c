"""A scheduler's loop: wait; then record, plan and claim in one transaction; then start the jobs."""

import math
import time
from collections.abc import Callable, Mapping
from datetime import datetime

from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.db import Store
from django_sched.db.session import POLL, Watchdog
from django_sched.engine import recorder
from django_sched.engine.owner import Control, Owner
from django_sched.engine.planner import Planner
from django_sched.engine.ready import Rates
from django_sched.engine.tick import Agenda, Tick
from django_sched.executors.pool import Pool
from django_sched.models.command import notify
from django_sched.models.database import utcnow
from django_sched.rules.states import Reason

# Seconds between heartbeats. An idle leader beats only when it sweeps.
BUSY_BEAT = 1.0
STANDBY_BEAT = 0.4

LISTENING_SURVEY = 2.0
"""Seconds between surveys of the lanes, where sites can announce their runs."""
SURVEY_SHARE = 0.05
"""Surveys take at most this share of the time. Many lanes, or rows that await a vacuum, make them slow."""

COMMANDS_PER_TICK = 500
LEASES_UNTIL_LOST = 3


class Loop:
    """Schedulers and the test helpers take their ticks here.

    `before_planning` is called in the transaction in which a leader is about to begin. It may make a hold.
    Without `by_clock`, nothing comes due: only what a person starts is run.
    """

    def __init__(
        self,
        store: Store,
        pools: Mapping[str, Pool],
        control: Control,
        *,
        before_planning: Callable[[], object] = lambda: None,
        by_clock: bool = True,
    ) -> None:
        self._store, self._control, self._local = store, control, pools.keys()
        self._before_planning, self._by_clock = before_planning, by_clock
        self.owner = Owner(store, pools, control, remote=False)
        self.runner = self.owner.runner
        self.leading = False
        """Whether this process holds the lease."""
        self.planner: Planner | None = None
        """There is one exactly while this process leads and scheduling is not on hold."""
        self._has_sound_peer = False
        """Whether another scheduler could take over, and run jobs."""
        self._has_more_commands = False
        self._next_survey = -math.inf
        self._refused: dict[int, str] = {}

    def step(self, watchdog: Watchdog) -> Tick | None:
        """Wait until there is work, and take a tick. Returns it if one was committed."""
        try:
            with watchdog.watching():
                agenda = self.owner.wait(
                    self._beat_every(), self._deadline(), poll=self.leading, at_most=self._until_next_look()
                )
                self.look(survey=time.monotonic() >= self._next_survey)
                if agenda is None and not (self.planner and self.planner.has_work(utcnow())):
                    return None
                return self.tick(agenda or Agenda(edits=False))
        except Exception as error:
            self._restart_planner()
            self.owner.recover(error, watchdog)
            return None

    def look(self, *, survey: bool) -> None:
        """Before a tick, find waiting runs for it. A `survey` also finds those that nobody has announced."""
        announced, began = self.owner.session.take_announced(), time.monotonic()
        if self.planner:
            self.planner.look(utcnow(), announced, survey=survey)
        if survey:
            pause = LISTENING_SURVEY if self.owner.session.listens else POLL
            self._next_survey = began + max(pause, (time.monotonic() - began) / SURVEY_SHARE)

    def tick(self, agenda: Agenda) -> Tick:
        now = utcnow()
        if self._has_more_commands:
            agenda = agenda._replace(edits=True)
        try:
            with self.owner.tick(agenda, now, only_claims=self._only_claims(now)) as tick:
                if agenda.beat:
                    self._beat(tick)
                self._hold_lease(tick)
                self._check_hold(tick)
                self.runner.record(tick)
                if self.leading:
                    self._lead(tick)
                else:
                    notify(runs=tick.completed_runs + tick.changed_runs, tasks=tick.changed_tasks)
        except BaseException:
            self._restart_planner()
            raise
        if self.leading:
            self._store.lease.committed()
        return tick

    def refuse(self, causes: Mapping[int, str]) -> None:
        """Have the next tick fail these runs, whose remote executor is unusable."""
        self._refused |= causes

    def leave(self) -> None:
        """Give up the lease, and take this process off the list of those that are alive."""
        self._store.lease.release()
        self._store.lease.leave()

    # The steps of a tick.

    def _beat(self, tick: Tick) -> None:
        backlog, longest_wait = self.planner.queue.backlog(tick.now) if self.planner else (0, 0)
        self.owner.beat(backlog=backlog, longest_wait=longest_wait)
        if tick.agenda.sweep or self.runner.problem:
            peers = self._store.lease.peers()
            tick.saw_peer = bool(peers)
            self._has_sound_peer = any(not (peer.problem or peer.stopping) for peer in peers)
        if self.planner:
            self.runner.warm(self.planner.coming_actions())

    def _hold_lease(self, tick: Tick) -> None:
        """Keep, give up or try for the lease."""
        lease, in_savepoints = self._store.lease, tick.quarantine.in_savepoints
        if in_savepoints:
            self.owner.session.check_tables()
        if not self._may_lead():
            if self.leading or in_savepoints:  # a tick that got no answer may have taken it
                self.owner.beat()  # the next leader needs to know our jobs
                lease.release()
            self._set_leading(False)
        elif self.leading and not in_savepoints:
            lease.renew(tick.batch)
        elif not (self.leading and lease.keep()):
            self._set_leading(lease.acquire())
            if self.leading:
                tick.quarantine.load()
                self.runner.doubt()  # the database may have forgotten some of our commits

    def _check_hold(self, tick: Tick) -> None:
        if not self.leading or (self.planner and not (tick.agenda.edits or tick.quarantine.in_savepoints)):
            return
        if not self.planner:
            self._before_planning()
        if self._store.tasks.is_held():
            self.planner = None
        elif not self.planner:
            rates = Rates(conf.get().rate_limits, self.runner.seconds_running)
            self.planner = Planner(tick, self._local, rates, by_clock=self._by_clock)

    def _lead(self, tick: Tick) -> None:
        if tick.quarantine.after_failure:
            tick.quarantine.load()
        self._take_commands(tick)
        self._end_orphans(tick)
        if planner := self.planner:
            planner.note_changes(tick)
            if not tick.is_routine:
                planner.plan(tick)
            self.runner.claim(tick, planner.take(self.runner.free_workers(), tick.now))
            planner.drop_stale_tasks(tick)
        if not tick.is_routine:
            tick.quarantine.save()

    def _take_commands(self, tick: Tick) -> None:
        commands = self._store.tasks.take_commands(COMMANDS_PER_TICK) if tick.agenda.edits else []
        self._has_more_commands = len(commands) == COMMANDS_PER_TICK
        tick.changed_tasks += [command.task_id for command in commands if command.task_id]
        tick.changed_runs += [command.run_id for command in commands if command.run_id]

    def _end_orphans(self, tick: Tick) -> None:
        """End the runs that nobody else will: their owner has gone silent, or their executor is unusable."""
        if tick.agenda.sweep:
            silence = LEASES_UNTIL_LOST * conf.get().lease.total_seconds()
            abandoned = self._store.runs.abandoned(silence) if self.owner.has_been_connected(silence) else []
            error = _(
                "The process that was running it stopped answering. The job may have run, in part or in full."
            )
            recorder.fail_stored(tick, abandoned, Reason.LOST, error)
        refused, self._refused = self._refused, {}
        for error in set(refused.values()):
            run_ids = [run_id for run_id, cause in refused.items() if cause == error]
            recorder.fail_stored(tick, run_ids, Reason.BAD_ACTION, error)

    # Its state.

    def _may_lead(self) -> bool:
        hands_over = self._has_sound_peer and self.runner.problem
        return bool(self._control.may_lead) and not (self._control.stopping or hands_over)

    def _set_leading(self, leading: bool) -> None:
        """Nothing that an earlier lead left in memory still holds."""
        self.leading, self.planner, self._refused, self._has_more_commands = leading, None, {}, False

    def _restart_planner(self) -> None:
        """The planner changes its memory as it goes, so after a failure it reads everything again."""
        if self.planner:
            self.planner.restart(utcnow())

    def _only_claims(self, now: datetime) -> bool:
        if not self.planner or self.planner.has_work(now) or self._refused:
            return False
        return self._may_lead()

    def _deadline(self) -> datetime | None:
        now = utcnow()
        if self._has_more_commands:
            return now
        return self.planner.deadline(now) if self.planner else None

    def _until_next_look(self) -> float:
        if not self.planner:
            return math.inf
        now = utcnow()
        at = self.planner.next_look(now)
        return min(self._next_survey - time.monotonic(), (at - now).total_seconds() if at else math.inf)

    def _beat_every(self) -> float:
        if not self.leading:
            return STANDBY_BEAT
        has_news = self.planner and self.planner.queue.has_unshown_waits
        return BUSY_BEAT if self.runner.jobs or self.runner.problem or has_news else math.inf
