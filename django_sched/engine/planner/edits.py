"""Makes the cursors, the timetable and the queue agree with rows that have just been read."""

from collections.abc import Container, Iterable
from datetime import datetime

from django.utils.translation import gettext as _

from django_sched import conf, schedules
from django_sched.db.rows import Ending, RunRow, TaskRow
from django_sched.db.tasks import Move
from django_sched.engine.planner import policies
from django_sched.engine.planner.occurrences import Occurrences
from django_sched.engine.planner.one_offs import OneOffs
from django_sched.engine.planner.reader import Reader, Rows
from django_sched.engine.planner.run_queue import order_to_add
from django_sched.rules import timing
from django_sched.rules.states import Reason, State, Trigger
from django_sched.rules.timing import Position, SkippedRange


class Edits:
    """What must be stored goes into `new.decisions`. `remote` names the executors to which runs are sent."""

    def __init__(self, reader: Reader, one_offs: OneOffs, remote: Container[str]) -> None:
        self.reader, self.one_offs, self.remote = reader, one_offs, remote
        self.queue, self.timetable, self.isolation = reader.queue, reader.timetable, reader.isolation
        self.waits: dict[int, datetime] = {}
        """Since when runs have waited for their prerequisites, kept while the queue is read again."""

    def apply(self, rows: Rows, new: Occurrences) -> None:
        for run_id, completed in rows.ended.items():
            self.queue.end(run_id, new.now, completed=completed)
        if rows.deleted:
            self._forget_deleted(rows.deleted, new)
        tasks = {}
        for task in rows.tasks.values():
            if current := self.isolation.compute(task.id, self._reposition, task, new):
                tasks[task.id] = current
        runs = [run for run in sorted(rows.runs, key=order_to_add) if run.task.id in tasks]
        self._admit([run for run in runs if not self._adopt(run, tasks[run.task.id], new)], new)
        for task_id in rows.edited:
            self.queue.task_edited(task_id)
        for task in tasks.values():
            if not task.timing.enabled or task.is_done:
                self._skip_pending(task, new)
            elif task.is_after and task.id in self.isolation.retried:
                new.make_up_for(task)

    def align(self, tasks: Iterable[TaskRow], new: Occurrences) -> None:
        """Keep the `@every` tasks among these, and those behind them, in step with their prerequisites."""
        linked = (task for task in tasks if task.has_dependents or task.has_prerequisites)
        level = found = {task.id for task in linked if schedules.kind_of(task.timing.schedule) == "every"}
        if not found:
            return
        store = self.reader.store.tasks
        while level := {task_id for task_id, _other in store.dependents(level, "every")} - found:
            found = found | level
        edges = [
            (edge.task_id, edge.prerequisite_id) for edge in self.isolation.read(found, store.edges_into)
        ]
        rows = {task.id: task for task in self.reader.read_tasks({pk for edge in edges for pk in edge})}
        # A task whose own edit is still to be applied is aligned then.
        positions = {pk: t.position for pk, t in rows.items() if t.position and t.position.timing == t.timing}
        for task_id, (position, skipped) in timing.align(positions, edges, new.now).items():
            self._move(rows[task_id], position, skipped, new)

    def drop(self, task_id: int) -> None:
        self.timetable.discard(task_id)
        for run in list(self.queue.runs_of(task_id)):
            self.queue.remove(run)

    def _forget_deleted(self, task_ids: list[int], new: Occurrences) -> None:
        for task_id in task_ids:
            self.drop(task_id)
        self.queue.groups.tasks_deleted(set(task_ids), new.now + conf.get().kill_grace + conf.get().lease)
        new.decisions.deleted += task_ids

    def _reposition(self, task: TaskRow, new: Occurrences) -> TaskRow:
        is_back = task.id in self.isolation.retried or (task.position and not task.position.timing.enabled)
        if is_back and task.timing.enabled:
            self.one_offs.expect([task.id], new.now)
        return self._move(task, *timing.reposition(task.position, task.timing, new.now), new)

    def _move(
        self, task: TaskRow, position: Position, skipped: SkippedRange | None, new: Occurrences
    ) -> TaskRow:
        if skipped:
            new.add_skipped(task, skipped)
        if position != task.position:
            new.decisions.moves.append(Move(task, position))
            task = task.at(position)
        self.timetable.put(task)
        self.queue.update(task, new.now)
        return task

    def _adopt(self, run: RunRow, task: TaskRow, new: Occurrences) -> bool:
        """Put a stored run in the queue. Returns False for one that has yet to be admitted."""
        run.task, is_pending = task, run.state == State.PENDING
        if is_pending and run.sent and task.executor not in self.remote:
            run.sent = False  # its message will start nothing
            new.decisions.unsent.append(run)
        corrected = policies.corrected_due_at(run, new.now) if is_pending else None
        run.due_at = corrected or run.due_at
        if known := self.queue.runs.get(run.id):
            if (known.state, known.sent, known.due_at) == (run.state, run.sent, run.due_at):
                return True
            self.queue.remove(known)
        self.queue.groups.leave(run.id)
        if corrected:
            new.decisions.admitted.append(run)
        elif run.due_at or not is_pending:
            run.waiting_since = self.waits.pop(run.id, None)
            self.queue.add(run, new.now)
        return bool(run.due_at) or not is_pending

    def _admit(self, runs: list[RunRow], new: Occurrences) -> None:
        """Let in the runs that people have stored."""
        manual = sorted((run for run in runs if run.trigger != Trigger.ONE_OFF), key=lambda run: run.id)
        new.prepare(run.task for run in manual)
        new.expect(manual)
        for run in manual:
            if new.is_full:
                self.reader.add_runs([run.id])
            else:
                new.admit(run)
        for run in runs:
            if run.trigger == Trigger.ONE_OFF:
                self.one_offs.expect([run.task.id], run.scheduled_for)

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
                self.queue.groups.leave(run.id)
