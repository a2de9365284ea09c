"""Makes one step's new runs, as their overlap policies allow, with those that follow them `@after`."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from datetime import datetime

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import limits
from django_sched.db.pipelines import NEVER_RAN, Pipelines
from django_sched.db.runs import SCHEDULED_RUN
from django_sched.db.tasks import Move
from django_sched.engine import policies
from django_sched.engine.policies import Admission
from django_sched.engine.recorder import Decisions
from django_sched.engine.run_queue import RunQueue
from django_sched.engine.tick import Quarantine
from django_sched.rules import timelines
from django_sched.rules.history import RunSummary
from django_sched.rules.rows import Ending, RunRow, TaskRow
from django_sched.rules.states import Reason, State, Trigger
from django_sched.rules.timing import INSTANT, SkippedRange

RUNS_PER_STEP = 2_500
PIPELINE_BACKLOG, TOTAL_BACKLOG = 5_000, 30_000
"""With this many unfinished runs in its pipeline, or in all, a catch-up waits before it makes more."""


class Occurrences:
    def __init__(self, queue: RunQueue, pipelines: Pipelines, quarantine: Quarantine, now: datetime) -> None:
        self.queue, self.pipelines, self.quarantine, self.now = queue, pipelines, quarantine, now
        self.decisions = Decisions()
        self._unstored = defaultdict[int, list[RunRow]](list)
        """The runs of each task that this step has let in."""
        self._prepared: set[int] = set()
        self._followed: set[tuple[int, datetime, str]] = set()
        self._newest: dict[int, RunSummary] = {}
        self._reached: dict[int, datetime] = {}
        """For each task, the last occurrence that this step has accounted for."""
        self._stored_until: dict[int, datetime] = {}
        """For some tasks, where the interval of their latest stored run ends."""
        self._moves: dict[int, int] = {}
        """For each follower, its place in `decisions.moves`."""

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
        """Read what is needed to make these tasks' runs, and their followers."""
        tasks = [task for task in tasks if task.id not in self._prepared]
        self._prepared.update(task.id for task in tasks)
        linked = {task.id: task for task in tasks if task.has_dependents or task.has_prerequisites}
        self.pipelines.tasks |= linked
        if followers := self.pipelines.load_followers(pk for pk in linked if linked[pk].has_dependents):
            self.quarantine.read(followers, self.pipelines.load_prerequisites)
        # Since an edit, a backfill may have gone further than the cursor knows.
        if unsure := followers | {task.id for task in tasks if _is_first_since_edit(task)}:
            runs = self.pipelines.store.runs
            for run in self.quarantine.read(
                unsure, lambda ids: runs.latest(ids, self.now, SCHEDULED_RUN).values()
            ):
                self._stored_until[run.task_id] = run.covers_until or run.scheduled_for

    def add(self, task: TaskRow, at: datetime, trigger: str) -> None:
        run = RunRow(task, at, trigger, policies.due_at(task.id, task.jitter, at))
        run.interval_start = self._interval_start(task, at)
        self._reached[task.id] = at
        self.decisions.new.append(run)
        if not self._let_in(run):
            self._pass_over(task, at, at)
        elif task.has_dependents:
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
        self.prepare([task])
        run.interval_start = self._interval_start(task, skipped.first)
        self._reached[task.id] = skipped.last
        self._pass_over(task, skipped.first, skipped.last)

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
        self.quarantine.attempt(task.id, self._make_up_for, task)

    def _make_up_for(self, task: TaskRow) -> None:
        runs = self.pipelines.store.runs
        self.pipelines.load_prerequisites([task.id])
        self.prepare([task])
        last = runs.latest([task.id], self.now).get(task.id)
        since = max(
            task.timing.restarted_at, last.scheduled_for + INSTANT if last else task.timing.restarted_at
        )
        for other in runs.between(self.pipelines.pacemakers(task.id), since, self.now)[-limits.CATCH_UP :]:
            origin, at = self.pipelines.tasks.get(other.task_id), other.scheduled_for
            if not origin or len(self.decisions.new) >= limits.UNFINISHED_RUNS:
                continue
            if other.reason not in NEVER_RAN:
                cause = RunRow(origin, at, is_manual=other.is_manual, interval_start=other.interval_start)
                cause.own_kwargs = "{}" if other.has_own_kwargs else None
                if run := self._follower(task, cause, Trigger.CATCH_UP):
                    self._follow(run)
            elif not other.is_manual:
                self._pass_over(origin, at, other.covers_until or at)

    def _interval_start(self, task: TaskRow, at: datetime, cause: RunRow | None = None) -> datetime | None:
        """The end of the task's previous occurrence. For its first, the fire time before that."""
        earlier = [self._reached.get(task.id), task.position and task.position.last_at]
        if not (start := max((time for time in earlier if time and time < at), default=None)):
            if not cause:
                start = timelines.previous_fire_time((task.position or task).timing.parse(), at)
            elif len(self.pipelines.pacemakers(task.id)) == 1:
                start = cause.interval_start
            else:
                start = self.pipelines.previous_fire_time(task.id, at)
        stored = self._stored_until.get(task.id)
        return stored if start and stored and start < stored < at else start

    def _pass_over(self, task: TaskRow, first: datetime, last: datetime) -> None:
        """These occurrences give the followers no runs, so their next intervals start after them."""
        causes = deque([(task.id, last)])
        while causes:
            cause_id, last = causes.popleft()
            for follower in self._followers(cause_id):
                pacemakers, until = self.pipelines.pacemakers(follower.id), last
                if len(pacemakers) > 1:
                    timeline = self.pipelines.timeline(follower.id)
                    until = (timeline and timeline.latest(last)) or first - INSTANT
                if cause_id in pacemakers and until >= first and self._reach(follower, until):
                    causes.append((follower.id, until))

    def _reach(self, follower: TaskRow, at: datetime) -> bool:
        """Move a follower's cursor on to this occurrence. Returns False if it was there already."""
        position = follower.position
        if at <= (self._reached.get(follower.id) or (position and position.last_at) or at - INSTANT):
            return False
        self._reached[follower.id] = at
        if position:
            moves, move = self.decisions.moves, Move(follower, position._replace(next_at=None, last_at=at))
            index = self._moves.setdefault(follower.id, len(moves))
            moves[index : index + 1] = [move]
        return True

    def _followers(self, task_id: int) -> list[TaskRow]:
        """The `@after` tasks directly behind this one, but for those that are set aside."""
        known = [pk for pk in self.pipelines.followers.get(task_id, ()) if pk in self.pipelines.edges]
        tasks = self.pipelines.tasks
        return [tasks[pk] for pk in known if pk in tasks and pk not in self.quarantine.set_aside]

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
                self._newest[cause.task.id] = _summary(cause)
            for task in self._followers(cause.task.id):
                if run := self.quarantine.compute(task.id, self._follower, task, cause, trigger):
                    causes.append(run)

    def _follower(self, task: TaskRow, cause: RunRow, trigger: str) -> RunRow | None:
        """Give the task an occurrence if `cause` completes one. Returns it if others may follow it."""
        at = self._time_after(task, cause)
        if not at or (task.id, at, cause.key) in self._followed:
            return None
        self._followed.add((task.id, at, cause.key))
        run = RunRow(task, at, trigger, policies.due_at(task.id, task.jitter, at), key=cause.key)
        run.own_kwargs = "{}" if cause.own_kwargs else None  # so that it too speaks only for itself
        is_join = len(self.pipelines.pacemakers(task.id)) > 1
        run.is_manual = cause.is_manual or (is_join and not (cause.key or self.pipelines.timeline(task.id)))
        if run.is_manual or run.key:
            return run if self._add_follower(run) else None
        run.interval_start = self._interval_start(task, at, cause)
        self._reach(task, at)
        if self._add_follower(run):
            return run
        self._pass_over(task, at, at)
        return None

    def _add_follower(self, run: RunRow) -> bool:
        """Add the run, if its task takes it. Returns whether others may follow it."""
        task = run.task
        if task.is_done or not task.timing.covers(run.scheduled_for):
            return False
        if not (task.timing.enabled or task.has_dependents):
            return False
        self.decisions.new.append(run)
        if task.timing.enabled:
            return self._let_in(run)
        # The tasks behind a paused step still get the occurrence, to run anyway or to say why not.
        self.decisions.endings.append(Ending(run, State.SKIPPED, Reason.DISABLED, _("The task was paused.")))
        return True

    def _time_after(self, task: TaskRow, cause: RunRow) -> datetime | None:
        """The time of the occurrence that `cause` gives to this `@after` task, if any."""
        at, pacemakers = cause.scheduled_for, self.pipelines.pacemakers(task.id)
        if cause.task.id not in pacemakers:
            return None
        if len(pacemakers) == 1:
            return at
        if cause.key:
            return at if all((pk, at, cause.key) in self._followed for pk in pacemakers) else None
        timeline = self.pipelines.timeline(task.id)
        if timeline and not cause.is_manual:
            return at if timeline.includes(at) else None
        # Apart from the schedules, a join runs when each prerequisite has a run that it has not seen.
        runs, until = self.pipelines.store.runs, max(at, self.now)
        known = self.quarantine.read(pacemakers, lambda ids: runs.latest_unskipped(ids, until).values())
        known += self.quarantine.read([task.id], lambda ids: runs.latest(ids, until).values())
        known = [run for run in known if run.task_id != cause.task.id]
        known += [self._newest[pk] for pk in [*pacemakers, task.id] if pk in self._newest]
        newest = {
            run.task_id: run for run in sorted([*known, _summary(cause)], key=lambda run: run.scheduled_for)
        }
        own, inputs = newest.pop(task.id, None), newest.values()
        at = max(run.scheduled_for for run in inputs)
        if len(inputs) < len(pacemakers) or any(
            own and run.scheduled_for <= own.scheduled_for for run in inputs
        ):
            return None
        are_manual = all(
            run.is_manual and (run.scheduled_for == at or not run.has_own_kwargs) for run in inputs
        )
        return at if are_manual or not timeline else None


def _summary(run: RunRow) -> RunSummary:
    identity = run.id, run.task.id, run.scheduled_for, run.attempt
    return RunSummary(*identity, run.state, is_manual=run.is_manual, has_own_kwargs=bool(run.own_kwargs))


def _is_first_since_edit(task: TaskRow) -> bool:
    """Whether the task's coming occurrence is its first since it was made, or its timing was changed."""
    if not (task.position and task.position.next_at):
        return False
    return not task.position.last_at or task.position.last_at <= task.position.timing.restarted_at
