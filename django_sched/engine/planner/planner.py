"""The leader's decisions: edits are applied, occurrences made, prerequisites judged, and runs chosen."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta
from itertools import islice

from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.db import Store
from django_sched.db.pipelines import Pipelines
from django_sched.db.rows import Ending, Phase, RunRow
from django_sched.db.sql import to_json
from django_sched.engine.decisions import Decisions
from django_sched.engine.isolation import Isolation
from django_sched.engine.planner import fan_out, prerequisites
from django_sched.engine.planner.edits import Edits
from django_sched.engine.planner.groups import Groups
from django_sched.engine.planner.occurrences import RUNS_PER_STEP, Occurrences
from django_sched.engine.planner.one_offs import OneOffs
from django_sched.engine.planner.reader import Reader
from django_sched.engine.planner.ready import FreeWorkers
from django_sched.engine.planner.run_queue import RunQueue
from django_sched.engine.planner.timetable import Timetable
from django_sched.rules.states import Reason, State

# What one turn does at most, which keeps it short however much is due.
JUDGED_PER_STEP = 500
FANNED_OUT_PER_STEP = 100
NOTED_PER_STEP = 2_000
RECHECKED_PER_SWEEP = 500

FULL_CHECK = timedelta(minutes=1)
"""How often to look for pending runs that no command has named."""
BLINK = timedelta(seconds=1)
"""A shorter break in scheduling does not make an occurrence a catch-up."""


class Planner:
    """Use it inside a transaction that holds the lease. If that does not commit, call `forget`.

    In each turn: `learn` what has changed; store and `apply` each step of `plan`; `take` the runs to start.
    """

    def __init__(self, store: Store, isolation: Isolation, local: Collection[str], *, by_clock: bool) -> None:
        """`local` names the executors that run jobs here. Without `by_clock`, nothing comes due."""
        self.store, self.isolation, self.now = store, isolation, isolation.now
        remote = conf.get().remote_executors.keys() - local
        self.queue = RunQueue(Groups(conf.get().group_limits), {*local, *remote})
        self.timetable = Timetable(store, isolation, self.now)
        self.reader = Reader(store, isolation, self.queue, self.timetable)
        self.one_offs = OneOffs(self.reader)
        self.edits = Edits(self.reader, self.one_offs, remote)
        self.pipelines = self._new_pipelines()
        self._by_clock = by_clock
        self._blind_since: datetime | None = self.now
        self._next_full_check: datetime | None = None
        jobs = store.lease.groups_of_jobs() if conf.get().group_limits else {}
        deadline = self.now + conf.get().kill_grace + conf.get().lease
        for run_id in jobs.keys() - store.runs.status(jobs).keys():
            self.queue.groups.keep_place(run_id, jobs[run_id], deadline)

    def learn(self, completed: Iterable[int], runs: Iterable[int], tasks: Iterable[int]) -> None:
        """Take note of runs that have completed, and of other runs and tasks that have changed."""
        now = self.isolation.now
        for run_id in completed:
            self.queue.end(run_id, now, completed=True)
        self.reader.add_runs(runs)
        self.reader.add_tasks(tasks)

    def plan(self, now: datetime, *, note: bool, sweep: bool) -> Iterator[Decisions]:
        """The steps of a turn. Each must be stored, and passed to `apply`, before the next is asked for."""
        self._begin(now, sweep)
        if self.reader or self.isolation.retried or self.timetable.has_unread(now):
            rows = self.reader.read(now)
            self._drop_faulty()
            if rows.edited:
                self.pipelines = self._new_pipelines()
            self.edits.apply(rows, new := self._occurrences())
            yield new.decisions
            self.edits.align(rows.tasks.values(), new := self._occurrences())
            yield new.decisions
        yield from self._judge()  # first, so that a run which gives up now is no overlap for the next
        if self.timetable.has_due(now):
            self.timetable.fire(new := self._occurrences())
            yield new.decisions
        if self.one_offs.has_due(now):
            self.one_offs.admit_due(new := self._occurrences())
            yield new.decisions
        yield from self._judge()
        if self.queue.steps:
            yield self._fan_out()
        if note:
            yield Decisions(noted=self.queue.changed_notes(NOTED_PER_STEP))

    def apply(self, stored: Decisions) -> None:
        """Bring what is in memory into line with decisions that have been stored."""
        self._drop_faulty()
        self.pipelines.move(stored.moves)
        replaced = [e for e in stored.replaced if isinstance(e.cause, RunRow) and e.cause.id]
        ended = {e.run for e in stored.endings} | {e.run for e in replaced if e.run.state == State.PENDING}
        for run in ended:
            self.queue.end(run.id, self.now)
        done = [e.run for e in stored.endings if e.state == State.COMPLETED and e.run.is_last_if_completed]
        self.reader.add_tasks(run.task.id for run in done)
        self.queue.invalidate(stored.fanned_out)  # a step may have got no new part
        for run in stored.new + stored.admitted:
            if not run.id or self.reader.has_not_loaded(run.task.id):  # with no id, it existed already
                self.reader.add_tasks([run.task.id], edited=False)
            elif run in ended:
                self.queue.run_added(run.task.id)
            else:
                self.queue.add(run, self.now)

    def take(self, free_workers: FreeWorkers, now: datetime) -> list[RunRow]:
        """The runs to start, best first."""
        self.queue.advance(now)
        return self.queue.take(free_workers)

    def has_work(self, now: datetime) -> bool:
        """Whether `plan` has anything to do."""
        if self._blind_since or self.reader or self.isolation.dropped or now < self.now:
            return True
        at = self.next_time(now)
        return bool(at and at <= now) or self.queue.has_work or self._must_look_ahead(now)

    def next_time(self, now: datetime) -> datetime | None:
        """The earliest time that anything in memory is waiting for."""
        times = self.timetable.next_time(now), self.one_offs.next_time(now), self.queue.timers.first_key()
        return min(filter(None, times), default=None)

    def deadline(self, now: datetime) -> datetime | None:
        """When there is next something to do, unless an outcome or an edit comes first."""
        if self.has_work(now) or self.queue.ready.has_more_to_send:
            return now
        return min(filter(None, [self.timetable.next_look_ahead, self.next_time(now)]), default=None)

    def forget(self, now: datetime, *, everything: bool = False) -> None:
        """Drop what is in memory, for the next turn to read again. With `everything`, it sweeps all tasks."""
        self._blind_since = self._blind_since or now
        if everything:
            self._next_full_check = None
        waiting = (run for run in self.queue.runs.values() if run.phase is Phase.WAITING)
        self.edits.waits |= {run.id: run.waiting_since for run in waiting if run.waiting_since}
        for part in (self.queue, self.timetable, self.one_offs):
            part.clear()
        self.reader.start_again()

    def _begin(self, now: datetime, sweep: bool) -> None:
        """Find the rows that this turn should read."""
        if now < self.now - BLINK:  # the clock was set back
            self.forget(now, everything=True)
            self.edits.waits, self.timetable.watching_since = {}, now
        self.now = now
        self._drop_faulty()
        if self._blind_since:
            self._reload(now - self._blind_since)
        if sweep or self._must_look_ahead(now):
            self.pipelines = self._new_pipelines()
            if self._by_clock:
                before = self.timetable.look_ahead(now)
                self.one_offs.look_ahead(before, now)
        if sweep:
            self._sweep()

    def _must_look_ahead(self, now: datetime) -> bool:
        return self._by_clock and (self.timetable.next_look_ahead or now) <= now

    def _reload(self, blind_for: timedelta) -> None:
        # Time in which no prerequisite could start does not count against the runs that wait for one.
        self.edits.waits = {run_id: since + blind_for for run_id, since in self.edits.waits.items()}
        if blind_for > BLINK:
            self.timetable.watching_since = self.now
        if not self._next_full_check:
            self.reader.find_all_edits(self.now)
        self.reader.find_unfinished(self.now)
        self.pipelines = self._new_pipelines()
        self._blind_since, self._next_full_check = None, self.now + FULL_CHECK

    def _sweep(self) -> None:
        """Have some tasks and runs read again, in case they were changed without a command."""
        self.reader.find_some_edits()
        for task_id in self.queue.rotate(RECHECKED_PER_SWEEP):
            self.reader.add_tasks([task_id], edited=False)
            self.queue.invalidate(islice(self.queue.runs_of(task_id), 100))
        self.queue.groups.expire(self.now)
        if self._next_full_check and self._next_full_check <= self.now:
            self._next_full_check = self.now + FULL_CHECK
            self.reader.find_unfinished(self.now)
            self.one_offs.look_ahead(None, self.now)

    def _drop_faulty(self) -> None:
        """Forget the tasks that were set aside, or whose writes missed. The latter are read again."""
        if dropped := self.isolation.dropped:
            for task_id in dropped:
                self.edits.drop(task_id)
            self.reader.add_tasks(dropped - self.isolation.set_aside.keys())
            self.pipelines = self._new_pipelines()
            dropped.clear()

    def _new_pipelines(self) -> Pipelines:
        return Pipelines(self.store, self.now, self.reader.read_tasks, self.isolation.set_aside)

    def _occurrences(self) -> Occurrences:
        return Occurrences(self.queue, self.pipelines, self.isolation, self.now)

    def _judge(self) -> Iterator[Decisions]:
        """Settle the waiting runs whose prerequisites may have changed."""
        self.queue.advance(self.now)
        endings, by_task = [], defaultdict(list)
        for run in self.queue.unrunnable.values():
            error = _('SCHED["EXECUTORS"] has no entry %r.') % run.task.executor
            endings.append(Ending(run, State.FAILED, Reason.BAD_ACTION, error))
        for run in islice(self.queue.unjudged.values(), JUDGED_PER_STEP):
            by_task[run.task.id].append(run)

        def judge(task_ids: list[int]) -> Iterator[tuple[RunRow, Ending | prerequisites.Waiting]]:
            runs = [run for task_id in task_ids for run in by_task[task_id]]
            for run, inputs in zip(runs, self.pipelines.inputs(runs), strict=True):
                run.used = to_json([each.run.id for each in inputs if each.run])
                yield run, prerequisites.judge(run, inputs, self.now)

        for run, verdict in self.isolation.read(by_task, lambda task_ids: list(judge(task_ids))):
            if isinstance(verdict, Ending):
                endings.append(verdict)
            else:
                self.queue.wait(run, verdict, self.now)
        if endings or self.isolation.dropped:
            yield Decisions(endings=endings)

    def _fan_out(self) -> Decisions:
        decisions = Decisions()
        for step in list(islice(self.queue.steps.values(), FANNED_OUT_PER_STEP)):
            if len(decisions.new) < RUNS_PER_STEP:
                del self.queue.steps[step.id]
                self.isolation.attempt(step.task.id, fan_out.advance, self.store, step, decisions, self.now)
        return decisions
