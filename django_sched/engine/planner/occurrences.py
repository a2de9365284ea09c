"""Makes one step's new runs, as their overlap policies allow, with those that follow them `@after`."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from datetime import datetime

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import limits
from django_sched.db.pipelines import NEVER_RAN, Pipelines
from django_sched.db.rows import Ending, RunRow, TaskRow
from django_sched.engine.decisions import Decisions
from django_sched.engine.isolation import Isolation
from django_sched.engine.planner import policies
from django_sched.engine.planner.policies import Admission
from django_sched.engine.planner.run_queue import RunQueue
from django_sched.rules.states import Reason, State, Trigger
from django_sched.rules.timing import INSTANT, SkippedRange

RUNS_PER_STEP = 2_500
PIPELINE_BACKLOG, TOTAL_BACKLOG = 5_000, 30_000
"""With this many unfinished runs in its pipeline, or in all, a catch-up waits before it makes more."""


class Occurrences:
    def __init__(self, queue: RunQueue, pipelines: Pipelines, isolation: Isolation, now: datetime) -> None:
        self.queue, self.pipelines, self.isolation, self.now = queue, pipelines, isolation, now
        self.decisions = Decisions()
        self._unstored = defaultdict[int, list[RunRow]](list)
        """The runs of each task that this step has let in."""
        self._followed: set[tuple[int, datetime, str]] = set()
        self._newest: dict[int, datetime] = {}

    @property
    def is_full(self) -> bool:
        """Whether the rest should be left to the next turn."""
        return len(self.decisions.new) >= RUNS_PER_STEP

    def room_to_catch_up(self, task: TaskRow) -> int:
        """How many occurrences of this task may be made now."""
        pipeline = [task.id, *(self.pipelines.load_followers([task.id]) if task.has_dependents else ())]
        unfinished = sum(len(self.queue.runs_of(task_id)) for task_id in pipeline)
        room = min(PIPELINE_BACKLOG - unfinished, TOTAL_BACKLOG - len(self.queue.runs), RUNS_PER_STEP)
        return max(room // len(pipeline), 0 if unfinished else 1)

    def prepare(self, tasks: Iterable[TaskRow]) -> None:
        """Read what is needed to make the followers of these tasks' runs."""
        linked = {task.id: task for task in tasks if task.has_dependents or task.has_prerequisites}
        self.pipelines.tasks |= linked
        if followers := self.pipelines.load_followers(pk for pk in linked if linked[pk].has_dependents):
            self.isolation.read(followers, self.pipelines.load_prerequisites)

    def add(self, task: TaskRow, at: datetime, trigger: str) -> None:
        run = RunRow(task, at, trigger, policies.due_at(task.id, task.jitter, at))
        self.decisions.new.append(run)
        if self._let_in(run) and task.has_dependents:
            self._follow(run)

    def add_skipped(self, task: TaskRow, skipped: SkippedRange) -> None:
        if skipped.reason == Reason.DISABLED:
            error = ngettext(
                "%d occurrence passed while the task was paused.",
                "%d occurrences passed while the task was paused.",
                skipped.size,
            )
        else:
            error = ngettext(
                "%d occurrence passed while nothing was scheduling it.",
                "%d occurrences passed while nothing was scheduling them.",
                skipped.size,
            )
        self.decisions.new.append(run := RunRow(task, skipped.first, skipped=skipped))
        self.decisions.endings.append(Ending(run, State.SKIPPED, skipped.reason, error % skipped.size))

    def expect(self, stored: Iterable[RunRow]) -> None:
        """Make no follower twice of these runs, which a person started together with their prerequisites."""
        self._followed |= {(run.task.id, run.scheduled_for, run.key) for run in stored}

    def admit(self, run: RunRow) -> None:
        """Apply the overlap policy to a run that a person has stored, and make its followers."""
        run.due_at = run.scheduled_for if run.key else self.now
        self.decisions.admitted.append(run)
        if self._let_in(run) and run.task.has_dependents:
            self._follow(run)

    def make_up_for(self, task: TaskRow) -> None:
        """Give an `@after` task the occurrences that it did not get while it was set aside."""
        self.isolation.attempt(task.id, self._make_up_for, task)

    def _make_up_for(self, task: TaskRow) -> None:
        runs = self.pipelines.store.runs
        self.pipelines.load_prerequisites([task.id])
        self.prepare([task])
        last = runs.latest([task.id], self.now).get(task.id)
        since = max(
            task.timing.restarted_at, last.scheduled_for + INSTANT if last else task.timing.restarted_at
        )
        for other in runs.between(self.pipelines.pacemakers(task.id), since, self.now)[-limits.CATCH_UP :]:
            origin = self.pipelines.tasks.get(other.task_id)
            if origin and other.reason not in NEVER_RAN and len(self.decisions.new) < limits.UNFINISHED_RUNS:
                cause = RunRow(
                    origin, other.scheduled_for, Trigger.MANUAL if other.by_hand else Trigger.AFTER
                )
                if run := self._follower(task, cause, Trigger.CATCH_UP):
                    self._follow(run)

    def _let_in(self, run: RunRow) -> bool:
        """Apply the overlap policy. Returns whether the run may go ahead."""
        if run.key or run.own_kwargs:
            return True
        task_id = run.task.id
        known, unstored = self.queue.ahead(task_id), self._unstored[task_id]
        ahead: Collection[RunRow] = [*known, *unstored] if known and unstored else known or unstored
        admission = policies.admit(run, ahead) if ahead else Admission.JOIN
        if admission is Admission.SKIP:
            earlier = next(iter(ahead))
            error = _("The run scheduled for %s had not ended.") % earlier.scheduled_for.isoformat(
                " ", "seconds"
            )
            self.decisions.endings.append(Ending(run, State.SKIPPED, Reason.OVERLAP, error, earlier))
            return False
        if admission is Admission.REPLACE:
            replaced = {ending.run for ending in self.decisions.replaced} if unstored else ()
            steps = {other.step for other in ahead if other.parts}
            if steps:
                ahead = [
                    *ahead,
                    *(o for o in self.queue.runs_of(task_id) if o.part is not None and o.step in steps),
                ]
            self.decisions.replaced += [
                Ending(other, State.FAILED, Reason.CANCELLED, _("Replaced by a newer run."), run)
                for other in ahead
                if other not in replaced
            ]
        elif not ahead and run.trigger == Trigger.SCHEDULE:
            # Not from now, a moment later: a wait as long as the interval must end before the next run.
            run.waiting_since = run.due_at
        unstored.append(run)
        return True

    def _follow(self, first: RunRow) -> None:
        """Make the occurrences that this run gives to the `@after` tasks behind it, however far."""
        backlog = first.trigger == Trigger.CATCH_UP and policies.in_backlog(first)
        trigger = Trigger.ONE_OFF if first.key else Trigger.CATCH_UP if backlog else Trigger.AFTER
        causes = deque([first])
        while causes:
            cause = causes.popleft()
            self._followed.add((cause.task.id, cause.scheduled_for, cause.key))
            if not cause.key:
                self._newest[cause.task.id] = cause.scheduled_for
            for task_id in self.pipelines.followers.get(cause.task.id, ()):
                task = self.pipelines.tasks.get(task_id)
                if task and task_id in self.pipelines.edges and task_id not in self.isolation.set_aside:
                    causes += filter(
                        None, [self.isolation.compute(task_id, self._follower, task, cause, trigger)]
                    )

    def _follower(self, task: TaskRow, cause: RunRow, trigger: str) -> RunRow | None:
        """Give the task an occurrence if `cause` completes one. Returns it if others may follow it."""
        at = self._time_after(task, cause)
        if not at or not task.timing.covers(at) or task.is_done or (task.id, at, cause.key) in self._followed:
            return None
        if not (task.timing.enabled or task.has_dependents):
            return None
        self._followed.add((task.id, at, cause.key))
        run = RunRow(task, at, trigger, policies.due_at(task.id, task.jitter, at), key=cause.key)
        run.is_manual = cause.is_manual
        run.own_kwargs = "{}" if cause.own_kwargs else None  # so that it too speaks only for itself
        self.decisions.new.append(run)
        if task.timing.enabled:
            return run if self._let_in(run) else None
        # The tasks behind a paused step still get the occurrence, to run anyway or to say why not.
        self.decisions.endings.append(Ending(run, State.SKIPPED, Reason.DISABLED, _("The task was paused.")))
        return run

    def _time_after(self, task: TaskRow, cause: RunRow) -> datetime | None:
        """The time of the occurrence that `cause` gives to this `@after` task, if any."""
        at, pacemakers = cause.scheduled_for, self.pipelines.pacemakers(task.id)
        if cause.task.id not in pacemakers:
            return None
        if len(pacemakers) == 1:
            return at
        if cause.key:
            return at if all((pk, at, cause.key) in self._followed for pk in pacemakers) else None
        timeline, own = self.pipelines.timeline(task.id), self.pipelines.timeline(cause.task.id)
        if timeline and own and own.includes(at):
            return at if timeline.includes(at) else None
        # Apart from the schedules, a join runs when each prerequisite has a run that it has not seen.
        runs, until = self.pipelines.store.runs, max(at, self.now)
        stored = self.isolation.read(pacemakers, lambda ids: runs.latest_unskipped(ids, until).items())
        newest = {pk: run.scheduled_for for pk, run in stored} | {cause.task.id: at}
        times = {
            pk: max(filter(None, [newest.get(pk), self._newest.get(pk)]), default=None) for pk in pacemakers
        }
        seen = [
            run.scheduled_for
            for run in self.isolation.read([task.id], lambda ids: runs.latest(ids, until).values())
        ]
        seen += filter(None, [self._newest.get(task.id)])
        for pk, time in times.items():
            if not time or any(time <= last for last in seen):
                return None
            if timeline and (other := self.pipelines.timeline(pk)) and other.includes(time):
                return None
        return max(filter(None, times.values()))
