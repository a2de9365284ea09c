"""The leader's decisions: edits are applied, occurrences made, prerequisites judged, and runs chosen."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from django.utils.translation import gettext as _

from django_sched import conf, schedules
from django_sched.db.dependencies import DependencyResolver
from django_sched.db.runs import WaitingRows
from django_sched.db.sql import instant
from django_sched.db.tasks import Move
from django_sched.engine import recorder
from django_sched.engine.backlog import Backlog
from django_sched.engine.due import DueHeap
from django_sched.engine.occurrences import Occurrences
from django_sched.engine.reader import Reader, Rows
from django_sched.engine.ready import FreeWorkers, Places, Rates
from django_sched.engine.recorder import Decisions
from django_sched.engine.run_queue import RunQueue, order_to_add
from django_sched.engine.tick import Tick
from django_sched.rules import policies, prerequisites, timing
from django_sched.rules.rows import LOCK_LANE, Ending, RunRow, RunSummary, TaskRow, WaitReason
from django_sched.rules.states import Reason, State, WaitingFor
from django_sched.rules.timing import ScheduleState, SkippedRange
from django_sched.vendors import to_json

# What one tick does at most, which keeps it short however much is due.
JUDGED_PER_STEP = 500
FANNED_OUT_AT_ONCE = (1, 4, 16, 64, 256)
"""Steps are read in growing batches, because one of them may fill the tick."""
LOCKS_PER_STEP = 1_000
PASSED_OVER_PER_LOCK = 20
NOTED_PER_STEP = 2_000
RECHECKED_PER_SWEEP = 500

HORIZON = timedelta(seconds=5)
"""How far ahead it reads what will come due."""
LEAD = timedelta(seconds=2)
"""The horizon is moved on when it is this near."""
FULL_CHECK = timedelta(minutes=1)
"""How often to look for pending runs that no command has named."""
SHORTEST_SHELF, LONGEST_SHELF = timedelta(minutes=1), timedelta(hours=6)
"""When a follower that is only a row is looked at again, in case the end of its input went unnoticed."""
BLINK = timedelta(seconds=1)
"""A shorter break in scheduling does not make an occurrence a catch-up."""


class Planner:
    """Use it inside a tick that holds the lease. If that does not commit, call `restart`.

    In each tick: `note_changes`, `plan`, `take` the runs to start, and `drop_stale_tasks`. It reads no clock.
    """

    def __init__(self, tick: Tick, local: Collection[str], rates: Rates, *, by_clock: bool) -> None:
        """`local` names the executors that run jobs here. Without `by_clock`, nothing comes due."""
        self._by_clock, self._now = by_clock, tick.now
        self._remote = conf.get().remote_executors.keys() - local
        self._executors = {*local, *self._remote}
        self._resolver, self._rows = _resolver(tick), WaitingRows(tick.store.sql)
        self._set_aside: Container[int] = ()
        # These outlast a restart, because the rows do not hold them.
        self._places = Places(conf.get().group_limits, rates)
        self._took_over_at: datetime | None = None
        self._waits: dict[int, datetime] = {}
        """Since when runs have waited for their prerequisites."""
        self._catching_up: set[int] = set()
        self._watching_since = tick.now
        self._blind_since: datetime | None = tick.now
        """Since when its memory has been empty."""
        self._empty_memory()
        jobs = tick.store.lease.places_of_jobs()
        ended = {pk for pk, row in tick.store.runs.status(jobs).items() if row.state != State.RUNNING}
        for run_id in jobs.keys() - ended:  # their tasks may be deleted or set aside, and so not be read
            self._places.keep_place(run_id, *jobs[run_id], _stopped_by(tick.now))

    def restart(self, now: datetime) -> None:
        """Drop what was read from the rows, for the next tick to read again."""
        self._blind_since = self._blind_since or now
        self._waits |= self.queue.waits()
        if self._took_over_at == self._now:  # that may be the tick that failed
            self._took_over_at = None
        self._empty_memory()

    def _empty_memory(self) -> None:
        self.queue = RunQueue(self._places, self._executors)
        self._due, self._backlog = DueHeap(self._catching_up), Backlog(self._rows, self.queue)
        self._reader = Reader(self.queue, self._due)
        self._horizon = self._next_full_check = self._now
        self._ended_inputs: list[int] = []
        """Runs that have just ended, and whose followers may be only rows."""
        self._fetched_locks: set[str] = set()

    # Between ticks.

    def has_work(self, now: datetime) -> bool:
        """Whether `plan` has anything to do."""
        if self._blind_since or self._reader.has_work or self.queue.has_work or self._ended_inputs:
            return True
        if now < self._now:  # the clock was set back
            return True
        at = self.next_time(now)
        return bool(at and at <= now) or (self._by_clock and self._horizon - LEAD <= now)

    def next_time(self, now: datetime) -> datetime | None:
        """The earliest time that anything in memory is waiting for."""
        times = self._due.next_time(now), self.queue.next_time()
        return min(filter(None, times), default=None)

    def deadline(self, now: datetime) -> datetime:
        """When there is next something to do, unless an outcome or an edit comes first."""
        if self.has_work(now) or self.queue.has_more_to_send:
            return now
        return min(self._horizon - LEAD, self.next_time(now) or self._horizon)

    def next_look(self, now: datetime) -> datetime | None:
        return now if self._by_clock and self._backlog.needs_survey else self._backlog.next_time()

    def look(self, now: datetime, announced: Iterable[tuple[str, datetime]], *, survey: bool) -> None:
        """Find runs that wait as only rows and may start. This only reads, so it needs no tick."""
        self._backlog.announced(announced, now)
        if self._by_clock and (survey or self._backlog.needs_survey):
            self._backlog.survey()
        for task_id, run_ids in self._backlog.look(now, self._set_aside).items():
            self._reader.add_found(task_id, run_ids)

    def coming_actions(self) -> dict[str, Counter[str]]:
        return self._due.coming_actions()

    # A tick.

    def note_changes(self, tick: Tick) -> None:
        self._set_aside = tick.quarantine.set_aside
        for event in tick.events if self._places.rates.limits else ():
            if event.outcome:  # a job starts a little after its claim, or much later if a worker had to boot
                self._places.started(event.run_id, min(event.outcome.started_at, tick.now))
        for run_id in tick.completed_runs:
            self._end(run_id, tick.now, completed=True)
        self._reader.add_runs(tick.changed_runs)
        self._reader.add_tasks(tick.changed_tasks)

    def plan(self, tick: Tick) -> None:
        """Each step is stored before the next, which may read what it wrote."""
        self._resolver = _resolver(tick)
        self._find_rows_to_read(tick)
        if self._reader.has_work or tick.quarantine.retried or self._due.has_unread(tick.now):
            rows = self._reader.read(tick)
            self.drop_stale_tasks(tick)
            with self._step(tick) as new:
                self._take_in(tick, rows, new)
            with self._step(tick) as new:
                self._align(tick, rows.tasks.values(), new)
        if not self._took_over_at:
            self._take_over(tick)
        self._judge(tick)  # first, so that a run which gives up now is no overlap for the next
        if self._due.has_due(tick.now):
            with self._step(tick) as new:
                self._due.fire(tick, new, self._watching_since)
        self._judge(tick)
        self._fan_out(tick)
        self._settle_locks(tick)
        self._recall_followers(tick)
        if tick.agenda.beat:
            self._store(tick, Decisions(noted=self.queue.changed_waits(NOTED_PER_STEP)))

    def take(self, free_workers: FreeWorkers, now: datetime) -> list[RunRow]:
        """The runs to start, best first."""
        self.queue.advance(now)
        return self.queue.take(free_workers, now)

    def drop_stale_tasks(self, tick: Tick) -> None:
        """Forget the tasks that were set aside, or whose writes missed. The latter are read again."""
        for run_id in tick.quarantine.take_stale_runs():
            self.queue.let_go(run_id, tick.now)
        if task_ids := tick.quarantine.take_stale():
            self._backlog.needs_survey = True
            self._drop(task_ids)
            self._reader.add_tasks(task_ids - tick.quarantine.set_aside.keys())
            self._resolver = _resolver(tick)

    # Storing a step.

    @contextmanager
    def _step(self, tick: Tick) -> Iterator[Occurrences]:
        yield (new := Occurrences(self.queue, self._resolver, tick.quarantine, tick.now))
        self._store(tick, new.finish())

    def _store(self, tick: Tick, decisions: Decisions) -> None:
        """Store decisions, and bring the queue into line with those that could be stored."""
        stored = recorder.apply(tick, decisions)
        self.drop_stale_tasks(tick)
        known = self._resolver.graph.tasks
        known |= {task.id: known[task.id].at(position) for task, position in stored.moves if task.id in known}
        endings = stored.stored_endings()
        ended = {ending.run for ending in endings}
        for run in ended:
            self._end(run.id, tick.now)
        done = [e.run for e in endings if e.state == State.COMPLETED and e.run.is_last_if_completed]
        self._reader.add_tasks(run.task.id for run in done)
        self.queue.invalidate(step for step in stored.fanned_out if not step.open_parts)
        for run in stored.shelved:
            self._rewind(run)
        for run in stored.new + stored.admitted:
            if not run.id or (not run.key and self._reader.has_not_loaded(run.task.id)):
                self._reader.add_tasks([run.task.id], edited=False)  # with no id, it existed already
            elif run in ended:
                self.queue.run_added(run.task.id)
            elif run.part is not None or (run.lane and run.ready_at and run.ready_at > tick.now):
                self._rewind(run)
            else:
                self.queue.add(run, tick.now)

    def _end(self, run_id: int, now: datetime, *, completed: bool = False) -> None:
        if not (run := self.queue.runs.get(run_id)) or run.may_have_followers_in_rows:
            self._ended_inputs.append(run_id)
        self.queue.end(run_id, now, completed=completed)

    def _rewind(self, run: RunRow) -> None:
        self._backlog.rewind(run.lane, run.ready_at or run.scheduled_for)

    # Finding what has changed.

    def _find_rows_to_read(self, tick: Tick) -> None:
        now = tick.now
        if now < self._now - BLINK:  # the clock was set back
            self._now = self._watching_since = self._blind_since = now
            self._waits, self._took_over_at = {}, None
            self._places.rates.clear()
            self._empty_memory()
        self._now = now
        self.drop_stale_tasks(tick)
        if self._blind_since:
            self._read_everything(tick, blind_for=now - self._blind_since)
        if self._by_clock and (tick.agenda.sweep or self._horizon - LEAD <= now):
            self._horizon = max(now + HORIZON, self._horizon)
            self._due.look_ahead(tick, self._horizon)
        if tick.agenda.sweep:
            self._sweep(tick)

    def _read_everything(self, tick: Tick, blind_for: timedelta) -> None:
        # Time in which no prerequisite could start does not count against the runs that wait for one.
        self._waits = {run_id: since + blind_for for run_id, since in self._waits.items()}
        if blind_for > BLINK:
            self._watching_since = tick.now
        self._reader.find_all_edits(tick)
        self._reader.find_unfinished(tick)
        self._blind_since, self._next_full_check = None, tick.now + FULL_CHECK

    def _take_over(self, tick: Tick) -> None:
        """Once the started runs are in memory, take account of what earlier leaders and clocks have left."""
        self._took_over_at = tick.now
        for start in self._rows.recent_starts(tick.now):
            self._places.rates.started(start.group, (-start.pk, 0), min(start.at, tick.now) + BLINK / 10)
        self._rows.correct_delays(tick.now)
        self._backlog.needs_survey = True

    def _sweep(self, tick: Tick) -> None:
        """Have some tasks and runs read again, in case they were changed without a command."""
        self._reader.find_some_edits(tick)
        for task_id in self.queue.rotate(RECHECKED_PER_SWEEP):
            self._reader.add_tasks([task_id], edited=False)
            self.queue.invalidate(islice(self.queue.runs_of(task_id), 100))
        for run_id in self._places.overdue(tick.now):
            self.queue.let_go(run_id, tick.now)
        self._rows.delete_old_starts(tick.now)
        if self._next_full_check <= tick.now:
            self._next_full_check = tick.now + FULL_CHECK
            self._reader.find_unfinished(tick)

    # Making the cursors, the heap and the queue agree with rows that have just been read.

    def _take_in(self, tick: Tick, rows: Rows, new: Occurrences) -> None:
        self.queue.mark_running(rows.claimed, tick.now)
        for row in rows.in_lanes:
            self.queue.let_go(row.id, tick.now)
            self._backlog.rewind(row.lane, instant(row.ready_at) or tick.now)
        for run_id, completed in rows.ended.items():
            self._end(run_id, tick.now, completed=completed)
        if rows.deleted:
            self._drop(rows.deleted)
            self._places.tasks_deleted(set(rows.deleted), tick.now, _stopped_by(tick.now))
            for run_id in self._places.overdue(tick.now):
                self.queue.let_go(run_id, tick.now)
            new.decisions.deleted += rows.deleted
        tasks = {}
        for task in rows.tasks.values():
            if current := tick.quarantine.compute(task.id, self._reposition, tick, task, new):
                tasks[task.id] = current
        runs = [run for run in sorted(rows.runs, key=order_to_add) if run.task.id in tasks]
        self._admit([run for run in runs if not self._adopt(run, tasks[run.task.id], new)], new)
        tick.edited_tasks |= rows.edited
        for task_id in rows.edited:
            self.queue.task_edited(task_id)
        for task in tasks.values():
            if not task.timing.enabled or task.is_done:
                self._skip_pending(task, new)
            elif task.is_after and task.id in tick.quarantine.retried:
                new.make_up_for(task)

    def _align(self, tick: Tick, tasks: Iterable[TaskRow], new: Occurrences) -> None:
        """Keep the `@every` tasks among these, and those behind them, in step with their prerequisites."""
        linked = (task for task in tasks if task.has_dependents or task.has_prerequisites)
        level = found = {task.id for task in linked if schedules.kind_of(task.timing.schedule) == "every"}
        if not found:
            return
        store = tick.store.tasks
        while level := {task_id for task_id, _other in store.dependents(level, "every")} - found:
            found = found | level
        edges = [
            (edge.task_id, edge.prerequisite_id) for edge in tick.quarantine.read(found, store.edges_into)
        ]
        rows = {task.id: task for task in tick.read_tasks({pk for edge in edges for pk in edge})}
        # A task whose own edit is still to be applied is aligned then.
        positions = {pk: t.position for pk, t in rows.items() if t.position and t.position.timing == t.timing}
        for task_id, (position, skipped) in timing.align(positions, edges, tick.now).items():
            self._move(rows[task_id], position, skipped, new)

    def _drop(self, task_ids: Iterable[int]) -> None:
        for task_id in task_ids:
            self._due.discard(task_id)
            for run in list(self.queue.runs_of(task_id)):
                self.queue.remove(run)

    def _reposition(self, tick: Tick, task: TaskRow, new: Occurrences) -> TaskRow:
        if task.timing.enabled:
            self._backlog.resume(task.id)
        self._backlog.needs_survey |= task.id in tick.quarantine.retried
        return self._move(task, *timing.reposition(task.position, task.timing, tick.now), new)

    def _move(
        self, task: TaskRow, position: ScheduleState, skipped: SkippedRange | None, new: Occurrences
    ) -> TaskRow:
        if skipped:
            new.add_skipped(task, skipped)
        if position != task.position:
            new.decisions.moves.append(Move(task, position))
            task = task.at(position)
        self._due.put(task)
        self.queue.update(task, new.now)
        return task

    def _adopt(self, run: RunRow, task: TaskRow, new: Occurrences) -> bool:
        """Put a stored run in the queue. Returns False for one that has yet to be admitted."""
        run.task, is_pending = task, run.state == State.PENDING
        is_paused = is_pending and run.waits_if_paused and not task.timing.enabled
        if is_pending and run.sent and (is_paused or (run.executor or task.executor) not in self._remote):
            run.sent = False  # its message will start nothing
            new.decisions.unsent.append(run)
        if is_pending and run.key and not run.sent and run.parts is None:
            ready_at = (run.lane and run.ready_at) or run.due_at or run.scheduled_for
            if is_paused:
                self._backlog.pause(task.id)
            if is_paused or ready_at > new.now:
                self._shelve(run, run.own_lane, ready_at, run.wait_reason, new.decisions)
                return True
        if run.key and not (run.due_at or task.has_dependents):
            run.due_at = run.scheduled_for  # with no followers to make, its claim can store that
        corrected = policies.corrected_due_at(run, new.now) if is_pending else None
        run.due_at = corrected or run.due_at
        if known := self.queue.runs.get(run.id):
            if (known.state, known.sent, known.due_at) == (run.state, run.sent, run.due_at):
                return True
            self.queue.remove(known)
        self.queue.let_go(run.id, new.now)
        if corrected:
            new.decisions.admitted.append(run)
        elif run.due_at or not is_pending:
            run.waiting_since = self._waits.pop(run.id, None)
            self.queue.add(run, new.now)
        return bool(run.due_at) or not is_pending

    def _admit(self, runs: list[RunRow], new: Occurrences) -> None:
        """Let in the runs that people have stored."""
        new.prepare(run.task for run in runs)
        new.started_together(runs)
        for run in sorted(runs, key=lambda run: run.id):
            if not new.is_full:
                new.admit(run)
            elif run.lane:
                self._reader.add_found(run.task.id, [run.id])
            else:
                self._reader.add_runs([run.id])

    def _skip_pending(self, task: TaskRow, new: Occurrences) -> None:
        """Skip the pending runs of a task that is paused or done. One-off runs are left to wait."""
        error = _("The task runs once, and has completed.") if task.is_done else _("The task was paused.")
        runs = [run for run in self.queue.runs_of(task.id) if not (run.by_hand or run.waits_if_paused)]
        for run in new.with_parts(runs):
            if run.state == State.PENDING:
                new.decisions.endings.append(Ending(run, State.SKIPPED, Reason.DISABLED, error))

    def _shelve(self, run: RunRow, lane: str, at: datetime, why: WaitReason, decisions: Decisions) -> None:
        """Have a pending run wait as only a row."""
        self.queue.let_go(run.id, self._now)
        if (run.lane, run.ready_at, run.wait_reason) == (lane, at, why):
            self._rewind(run)
        else:
            run.lane, run.ready_at, run.wait_reason = lane, at, why
            decisions.shelved.append(run)

    # Moving runs on.

    def _judge(self, tick: Tick) -> None:
        """Settle the waiting runs whose prerequisites may have changed."""
        self.queue.advance(tick.now)
        for run in self.queue.take_surplus():
            self._rewind(run)
        decisions, by_task = Decisions(), defaultdict(list)
        for run, error in self.queue.unrunnable().items():
            decisions.endings.append(Ending(run, State.FAILED, Reason.BAD_ACTION, error))
        for run in self.queue.unjudged(JUDGED_PER_STEP):
            by_task[run.task.id].append(run)

        def judge(task_ids: list[int]) -> Iterator[tuple[RunRow, Ending | prerequisites.Waiting]]:
            runs = [run for task_id in task_ids for run in by_task[task_id]]
            for run, inputs in zip(runs, self._resolver.inputs(runs), strict=True):
                run.used = to_json([each.run.id for each in inputs if each.run])
                yield run, prerequisites.judge(run, inputs, tick.now)

        for run, verdict in tick.quarantine.read(by_task, lambda task_ids: list(judge(task_ids))):
            if isinstance(verdict, Ending):
                decisions.endings.append(verdict)
            elif other := self._input_in_rows(run, verdict):
                waited = min(max(tick.now - run.scheduled_for, SHORTEST_SHELF), LONGEST_SHELF)
                at = min(tick.now + waited, verdict.until or tick.now + waited)
                why = WaitReason(WaitingFor.PREREQUISITE.value, verdict.until, other.task_id, other.id)
                self._shelve(run, run.own_lane, at, why, decisions)
            else:
                self.queue.wait(run, verdict, tick.now)
        if by_task or decisions:
            self._store(tick, decisions)

    def _input_in_rows(self, run: RunRow, waiting: prerequisites.Waiting) -> RunSummary | None:
        """A run with this one's key that it waits for, and that is itself only a row."""
        others = (each.run for each in waiting.inputs if each.run and each.run.key)
        return next((other for other in others if other.id not in self.queue.runs), None)

    def _fan_out(self, tick: Tick) -> None:
        with self._step(tick) as new:
            for size in FANNED_OUT_AT_ONCE:
                if not new.is_full and (steps := self.queue.take_steps(size)):
                    self.queue.invalidate(new.fan_out(steps))

    def _settle_locks(self, tick: Tick) -> None:
        """Give each free lock to the oldest run that wants it, and have the others wait as only rows.

        That run may be only a row itself. It is then read first, and the lock is given in the next tick.
        """
        if not (locks := self.queue.take_unsettled_locks(LOCKS_PER_STEP)):
            return
        free = [lock for lock in locks if not (self.queue.holder_of(lock) or lock in self._fetched_locks)]
        firsts, passed_over = dict[str, Any](), list(tick.quarantine.held_runs)
        for _count in range(PASSED_OVER_PER_LOCK):
            firsts |= (found := self._rows.first_for_locks(free, tick.now, passed_over))
            free = [lock for lock, run in found.items() if self.queue.is_not_ready_for(lock, run.id)]
            passed_over += [found[lock].id for lock in free]
        self._fetched_locks.difference_update(locks)
        decisions = Decisions()
        for lock in locks:
            if (first := firsts.get(lock)) and first.id not in self.queue.runs:
                self._reader.add_found(first.task_id, [first.id])
                self._fetched_locks.add(lock)
                self.queue.check_lock(lock)
                continue
            for run in self.queue.settle_lock(lock, tick.now):
                if run.key:
                    self._backlog.crowded(run.own_lane)
                    at, why = run.ready_at or run.due_at or tick.now, WaitReason(WaitingFor.LOCK.value)
                    self._shelve(run, LOCK_LANE + lock, at, why, decisions)
        self._store(tick, decisions)

    def _recall_followers(self, tick: Tick) -> None:
        """The followers of the runs that have just ended need wait as rows no longer."""
        run_ids, self._ended_inputs = self._ended_inputs, []
        for lane in self._rows.recall_followers(run_ids, tick.now):
            self._backlog.rewind(lane, tick.now)


def _resolver(tick: Tick) -> DependencyResolver:
    return DependencyResolver(tick.store, tick.now, tick.read_tasks, tick.quarantine.set_aside)


def _stopped_by(now: datetime) -> datetime:
    """When the job of a task that is deleted now will have been stopped, if its owner is alive."""
    return now + conf.get().kill_grace + conf.get().lease
