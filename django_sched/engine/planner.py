"""The leader's decisions: edits are applied, occurrences made, prerequisites judged, and runs chosen."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import islice

from django.utils.translation import gettext as _

from django_sched import conf, schedules
from django_sched.db.dependencies import DependencyResolver
from django_sched.db.sql import to_json
from django_sched.db.tasks import Move
from django_sched.engine import recorder
from django_sched.engine.due import DueHeap, OneOffs
from django_sched.engine.occurrences import Occurrences
from django_sched.engine.reader import Reader, Rows
from django_sched.engine.recorder import Decisions
from django_sched.engine.run_queue import FreeWorkers, Groups, RunQueue, order_to_add
from django_sched.engine.tick import Tick
from django_sched.rules import policies, prerequisites, timing
from django_sched.rules.rows import Ending, RunRow, TaskRow
from django_sched.rules.states import Reason, State, Trigger
from django_sched.rules.timing import ScheduleState, SkippedRange

# What one tick does at most, which keeps it short however much is due.
JUDGED_PER_STEP = 500
FANNED_OUT_PER_STEP = 100
NOTED_PER_STEP = 2_000
RECHECKED_PER_SWEEP = 500

HORIZON = timedelta(seconds=5)
"""How far ahead it reads what will come due."""
LEAD = timedelta(seconds=2)
"""The horizon is moved on when it is this near."""
FULL_CHECK = timedelta(minutes=1)
"""How often to look for pending runs that no command has named."""
BLINK = timedelta(seconds=1)
"""A shorter break in scheduling does not make an occurrence a catch-up."""


class Planner:
    """Use it inside a tick that holds the lease. If that does not commit, call `restart`.

    In each tick: `note_changes`, `plan`, `take` the runs to start, and `drop_stale_tasks`. It reads no clock.
    """

    def __init__(self, tick: Tick, local: Collection[str], *, by_clock: bool) -> None:
        """`local` names the executors that run jobs here. Without `by_clock`, nothing comes due."""
        self._by_clock, self._now = by_clock, tick.now
        self._remote = conf.get().remote_executors.keys() - local
        self._executors = {*local, *self._remote}
        self._resolver = _resolver(tick)
        # These outlast a restart, because the rows do not hold them.
        self._groups = Groups(conf.get().group_limits)
        self._waits: dict[int, datetime] = {}
        """Since when runs have waited for their prerequisites."""
        self._catching_up: set[int] = set()
        self._watching_since = tick.now
        self._blind_since: datetime | None = tick.now
        """Since when its memory has been empty."""
        self._empty_memory()
        jobs = tick.store.lease.groups_of_jobs() if conf.get().group_limits else {}
        for run_id in jobs.keys() - tick.store.runs.status(jobs).keys():
            self._groups.keep_place(run_id, jobs[run_id], _stopped_by(tick.now))

    def restart(self, now: datetime) -> None:
        """Drop what was read from the rows, for the next tick to read again."""
        self._blind_since = self._blind_since or now
        self._waits |= self.queue.waits()
        self._empty_memory()

    def _empty_memory(self) -> None:
        self.queue = RunQueue(self._groups, self._executors)
        self._due, self._one_offs = DueHeap(self._catching_up), OneOffs(self.queue)
        self._reader = Reader(self.queue, self._due)
        self._horizon = self._next_full_check = self._now

    # Between ticks.

    def has_work(self, now: datetime) -> bool:
        """Whether `plan` has anything to do."""
        if self._blind_since or self._reader.has_work or self.queue.has_work or now < self._now:
            return True
        at = self.next_time(now)
        return bool(at and at <= now) or (self._by_clock and self._horizon - LEAD <= now)

    def next_time(self, now: datetime) -> datetime | None:
        """The earliest time that anything in memory is waiting for."""
        times = self._due.next_time(now), self._one_offs.next_time(now), self.queue.next_time()
        return min(filter(None, times), default=None)

    def deadline(self, now: datetime) -> datetime:
        """When there is next something to do, unless an outcome or an edit comes first."""
        if self.has_work(now) or self.queue.has_more_to_send:
            return now
        return min(self._horizon - LEAD, self.next_time(now) or self._horizon)

    def coming_actions(self) -> dict[str, Counter[str]]:
        return self._due.coming_actions()

    # A tick.

    def note_changes(self, tick: Tick) -> None:
        for run_id in tick.completed_runs:
            self.queue.end(run_id, tick.now, completed=True)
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
        self._judge(tick)  # first, so that a run which gives up now is no overlap for the next
        if self._due.has_due(tick.now):
            with self._step(tick) as new:
                self._due.fire(tick, new, self._watching_since)
        if self._one_offs.has_due(tick.now):
            with self._step(tick) as new:
                self._one_offs.admit_due(tick, new)
        self._judge(tick)
        self._fan_out(tick)
        if tick.agenda.beat:
            self._store(tick, Decisions(noted=self.queue.changed_waits(NOTED_PER_STEP)))

    def take(self, free_workers: FreeWorkers, now: datetime) -> list[RunRow]:
        """The runs to start, best first."""
        self.queue.advance(now)
        return self.queue.take(free_workers)

    def drop_stale_tasks(self, tick: Tick) -> None:
        """Forget the tasks that were set aside, or whose writes missed. The latter are read again."""
        if task_ids := tick.quarantine.take_stale():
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
            self.queue.end(run.id, tick.now)
        done = [e.run for e in endings if e.state == State.COMPLETED and e.run.is_last_if_completed]
        self._reader.add_tasks(run.task.id for run in done)
        self.queue.invalidate(stored.fanned_out)  # a step may have got no new part
        for run in stored.new + stored.admitted:
            if not run.id or self._reader.has_not_loaded(run.task.id):  # with no id, it existed already
                self._reader.add_tasks([run.task.id], edited=False)
            elif run in ended:
                self.queue.run_added(run.task.id)
            else:
                self.queue.add(run, tick.now)

    # Finding what has changed.

    def _find_rows_to_read(self, tick: Tick) -> None:
        now = tick.now
        if now < self._now - BLINK:  # the clock was set back
            self._now = self._watching_since = self._blind_since = now
            self._waits = {}
            self._empty_memory()
        self._now = now
        self.drop_stale_tasks(tick)
        if self._blind_since:
            self._read_everything(tick, blind_for=now - self._blind_since)
        if self._by_clock and (tick.agenda.sweep or self._horizon - LEAD <= now):
            self._horizon = max(now + HORIZON, self._horizon)
            self._due.look_ahead(tick, self._horizon)
            self._one_offs.look_ahead(tick, self._horizon)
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

    def _sweep(self, tick: Tick) -> None:
        """Have some tasks and runs read again, in case they were changed without a command."""
        self._reader.find_some_edits(tick)
        for task_id in self.queue.rotate(RECHECKED_PER_SWEEP):
            self._reader.add_tasks([task_id], edited=False)
            self.queue.invalidate(islice(self.queue.runs_of(task_id), 100))
        self._groups.expire(tick.now)
        if self._next_full_check <= tick.now:
            self._next_full_check = tick.now + FULL_CHECK
            self._reader.find_unfinished(tick)
            self._one_offs.look_ahead(tick, self._horizon, from_start=True)

    # Making the cursors, the heap and the queue agree with rows that have just been read.

    def _take_in(self, tick: Tick, rows: Rows, new: Occurrences) -> None:
        self.queue.mark_running(rows.claimed)
        for run_id, completed in rows.ended.items():
            self.queue.end(run_id, tick.now, completed=completed)
        if rows.deleted:
            self._drop(rows.deleted)
            self._groups.tasks_deleted(set(rows.deleted), _stopped_by(tick.now))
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
        was_paused = task.position and not task.position.timing.enabled
        if task.timing.enabled and (was_paused or task.id in tick.quarantine.retried):
            self._one_offs.check_at([task.id], tick.now)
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
        if is_pending and run.sent and task.executor not in self._remote:
            run.sent = False  # its message will start nothing
            new.decisions.unsent.append(run)
        corrected = policies.corrected_due_at(run, new.now) if is_pending else None
        run.due_at = corrected or run.due_at
        if known := self.queue.runs.get(run.id):
            if (known.state, known.sent, known.due_at) == (run.state, run.sent, run.due_at):
                return True
            self.queue.remove(known)
        self._groups.leave(run.id)
        if corrected:
            new.decisions.admitted.append(run)
        elif run.due_at or not is_pending:
            run.waiting_since = self._waits.pop(run.id, None)
            self.queue.add(run, new.now)
        return bool(run.due_at) or not is_pending

    def _admit(self, runs: list[RunRow], new: Occurrences) -> None:
        """Let in the runs that people have stored."""
        manual = sorted((run for run in runs if run.trigger != Trigger.ONE_OFF), key=lambda run: run.id)
        new.prepare(run.task for run in manual)
        new.started_together(manual)
        for run in manual:
            if new.is_full:
                self._reader.add_runs([run.id])
            else:
                new.admit(run)
        for run in runs:
            if run.trigger == Trigger.ONE_OFF:
                self._one_offs.check_at([run.task.id], run.scheduled_for)

    def _skip_pending(self, task: TaskRow, new: Occurrences) -> None:
        """Skip the pending runs of a task that is paused or done. One-off runs are left to wait."""
        error = _("The task runs once, and has completed.") if task.is_done else _("The task was paused.")
        for run in list(self.queue.runs_of(task.id)):
            if run.state != State.PENDING or run.by_hand:
                continue
            if run.trigger != Trigger.ONE_OFF:
                new.decisions.endings.append(Ending(run, State.SKIPPED, Reason.DISABLED, error))
            elif not task.timing.enabled:
                self.queue.remove(run)
                self._groups.leave(run.id)

    # Moving runs on.

    def _judge(self, tick: Tick) -> None:
        """Settle the waiting runs whose prerequisites may have changed."""
        self.queue.advance(tick.now)
        endings, by_task = [], defaultdict(list)
        for run in self.queue.unrunnable():
            error = _('SCHED["EXECUTORS"] has no entry %r.') % run.task.executor
            endings.append(Ending(run, State.FAILED, Reason.BAD_ACTION, error))
        for run in self.queue.unjudged(JUDGED_PER_STEP):
            by_task[run.task.id].append(run)

        def judge(task_ids: list[int]) -> Iterator[tuple[RunRow, Ending | prerequisites.Waiting]]:
            runs = [run for task_id in task_ids for run in by_task[task_id]]
            for run, inputs in zip(runs, self._resolver.inputs(runs), strict=True):
                run.used = to_json([each.run.id for each in inputs if each.run])
                yield run, prerequisites.judge(run, inputs, tick.now)

        for run, verdict in tick.quarantine.read(by_task, lambda task_ids: list(judge(task_ids))):
            if isinstance(verdict, Ending):
                endings.append(verdict)
            else:
                self.queue.wait(run, verdict, tick.now)
        if by_task or endings:
            self._store(tick, Decisions(endings=endings))

    def _fan_out(self, tick: Tick) -> None:
        with self._step(tick) as new:
            for _count in range(FANNED_OUT_PER_STEP):
                if new.is_full or not (step := self.queue.take_step()):
                    break
                tick.quarantine.attempt(step.task.id, new.fan_out, step)


def _resolver(tick: Tick) -> DependencyResolver:
    return DependencyResolver(tick.store, tick.now, tick.read_tasks, tick.quarantine.set_aside)


def _stopped_by(now: datetime) -> datetime:
    """When the job of a task that is deleted now will have been stopped, if its owner is alive."""
    return now + conf.get().kill_grace + conf.get().lease
