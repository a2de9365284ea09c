"""Makes one step's new runs, as their overlap policies allow, with their followers and their parts."""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from datetime import datetime

from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import limits
from django_sched.db.dependencies import DependencyResolver
from django_sched.db.tasks import Move
from django_sched.engine.recorder import Decisions
from django_sched.engine.run_queue import RunQueue
from django_sched.engine.tick import Quarantine
from django_sched.rules import fan_out, pairing, policies
from django_sched.rules.policies import Admission
from django_sched.rules.rows import Ending, RunRow, TaskRow
from django_sched.rules.states import NEVER_RAN, Reason, State, Trigger
from django_sched.rules.timing import INSTANT, SkippedRange

RUNS_PER_STEP = 2_500
MANY_PARTS = 200
"""The parts of a larger step are only counted until all have ended, because each sweep looks at it."""
PIPELINE_BACKLOG, TOTAL_BACKLOG = 5_000, 30_000
"""With this many unfinished runs in its pipeline, or in all, a catch-up waits before it makes more."""


class Occurrences:
    def __init__(
        self, queue: RunQueue, resolver: DependencyResolver, quarantine: Quarantine, now: datetime
    ) -> None:
        self.queue, self.resolver, self.quarantine, self.now = queue, resolver, quarantine, now
        self.graph, self.runs = resolver.graph, resolver.store.runs
        self.decisions = Decisions()
        self._unstored = defaultdict[int, list[RunRow]](list)
        """The runs of each task that this step has let in."""
        self._followed: set[tuple[int, datetime, str]] = set()
        """The task, time and key of each run that needs no further cause."""
        self._newest: dict[int, RunRow] = {}
        """Each task's latest run in this step, which a join cannot yet find in the database."""
        self._reached: dict[int, list[datetime]] = {}
        """Each task's occurrences in this step that lie past its cursor, with or without a run, in order."""
        self._unsure: list[RunRow] = []
        """The runs into whose intervals a backfill under an earlier schedule may reach."""

    @property
    def is_full(self) -> bool:
        """Whether the rest should be left to the next tick."""
        return len(self.decisions.new) >= RUNS_PER_STEP

    def room_to_catch_up(self, task: TaskRow) -> int:
        """How many occurrences of this task may be made now."""
        pipeline = [task.id, *(self.resolver.load_followers([task.id]) if task.has_dependents else ())]
        unfinished = sum(len(self.queue.runs_of(task_id)) for task_id in pipeline)
        room = min(PIPELINE_BACKLOG - unfinished, TOTAL_BACKLOG - len(self.queue.runs), RUNS_PER_STEP)
        return max(room // len(pipeline), 0 if unfinished else 1)

    def prepare(self, tasks: Iterable[TaskRow]) -> None:
        """Read what is needed to make the followers of these tasks' runs."""
        linked = {task.id: task for task in tasks if task.has_dependents or task.has_prerequisites}
        self.graph.tasks |= linked
        if followers := self.resolver.load_followers(pk for pk in linked if linked[pk].has_dependents):
            self.quarantine.read(followers, self.resolver.load_prerequisites)

    def finish(self) -> Decisions:
        """The decisions, with the moves of the followers' cursors. Their next intervals start there."""
        self._start_after_backfills()
        for task_id, times in self._reached.items():
            if (task := self.graph.tasks.get(task_id)) and task.is_after and task.position:
                self.decisions.moves.append(
                    Move(task, task.position._replace(next_at=None, last_at=times[-1]))
                )
        return self.decisions

    def add(self, task: TaskRow, at: datetime, trigger: str) -> None:
        run = RunRow(task, at, trigger, policies.due_at(task.id, task.jitter, at))
        self._start_interval(run)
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
                "%d occurrence passed while scheduling was down or on hold.",
                "%d occurrences passed while scheduling was down or on hold.",
                skipped.size,
            )
        self.decisions.new.append(run := RunRow(task, skipped.first, skipped=skipped))
        self.decisions.endings.append(Ending(run, State.SKIPPED, skipped.reason, error % skipped.size))
        self.prepare([task])
        self._start_interval(run)
        self._pass_over(task, skipped.first, skipped.last)

    def started_together(self, stored: Iterable[RunRow]) -> None:
        """Make no follower twice of these runs, which a person started together with their prerequisites."""
        self._followed |= {(run.task.id, run.scheduled_for, run.key) for run in stored}

    def admit(self, run: RunRow) -> None:
        """Apply the overlap policy to a run that a person has stored, and make its followers."""
        run.due_at = run.scheduled_for if run.key else self.now
        self.decisions.admitted.append(run)
        if self._let_in(run) and run.task.has_dependents:
            self._follow(run)

    def fan_out(self, steps: list[RunRow]) -> list[RunRow]:
        """Give steps their parts, or end those whose parts have all ended. Returns those left for later."""
        by_task = defaultdict(list)
        for step in steps:
            by_task[step.task.id].append(step)
        left: list[RunRow] = []
        for task_id, own in by_task.items():
            self.quarantine.attempt(task_id, self._fan_out, own, left)
        return left

    def _fan_out(self, steps: list[RunRow], left: list[RunRow]) -> None:
        for step in (large := [step for step in steps if (step.parts or 0) > MANY_PARTS]):
            step.open_parts = self.runs.count_open_parts(step)
        if not (steps := [step for step in steps if not (step.open_parts and step in large)]):
            return
        attempts = self.runs.of_steps(steps)
        sources = self.runs.sources_of([step for step in steps if step.parts is None])
        for step in steps:
            if step.parts is not None:
                self.decisions.endings += filter(None, [fan_out.gather(step, attempts[step])])
            elif self.is_full:
                left.append(step)
            elif isinstance(
                parts := fan_out.begin(step, sources.get(step), attempts[step], self.now), Ending
            ):
                self.decisions.endings.append(parts)
            else:
                step.lane, step.open_parts = "", len(parts)
                self.decisions.fanned_out.append(step)
                self.decisions.new += parts

    def with_parts(self, runs: Iterable[RunRow]) -> list[RunRow]:
        """These runs of one task, and the unfinished parts of the steps among them, in memory or not."""
        known = {run.id or -number: run for number, run in enumerate(runs)}
        if steps := [run for run in known.values() if run.parts]:
            task = steps[0].task
            ids = [
                row.id for rows in self.runs.of_steps(steps).values() for row in rows if row.part is not None
            ]
            known |= {
                run.id: self.queue.runs.get(run.id, run) for run in self.runs.read(ids, {task.id: task})
            }
        return list(known.values())

    def make_up_for(self, task: TaskRow) -> None:
        """Give an `@after` task the occurrences that it did not get while it was set aside."""
        self.quarantine.attempt(task.id, self._make_up_for, task)

    def _make_up_for(self, task: TaskRow) -> None:
        self.resolver.load_prerequisites([task.id])
        self.prepare([task])
        since = task.timing.restarted_at
        if last := self.runs.latest([task.id], self.now).get(task.id):
            since = max(since, last.scheduled_for + INSTANT)
        for other in self.runs.between(self.graph.pacemakers(task.id), since, self.now)[-limits.CATCH_UP :]:
            origin, at = self.graph.tasks.get(other.task_id), other.scheduled_for
            if not origin or len(self.decisions.new) >= limits.UNFINISHED_RUNS:
                continue
            if other.reason not in NEVER_RAN:
                cause = RunRow(origin, at, is_manual=other.is_manual, interval_start=other.interval_start)
                cause.own_kwargs = "{}" if other.has_own_kwargs else None
                if run := self._follower(task, cause, Trigger.CATCH_UP):
                    self._follow(run)
            elif not other.is_manual:
                self._pass_over(origin, at, other.covers_until or at)

    # Intervals.

    def _start_interval(self, run: RunRow, cause: RunRow | None = None) -> None:
        task, at = run.task, run.scheduled_for
        last_at = task.position.last_at if task.position else None
        # Take the one before this run. A join's other input may already have missed later ones.
        if earlier := bisect_left(times := self._reached.get(task.id, ()), at):
            last_at = times[earlier - 1]
        run.interval_start = (
            last_at if last_at and last_at < at else pairing.first_start(self.graph, run, cause)
        )
        if cause or not last_at or last_at <= task.timing.restarted_at:
            self._unsure.append(run)
        self._reach(task, at)

    def _start_after_backfills(self) -> None:
        """A backfill does not move the cursor. After an edit, the next interval must not overlap its runs."""
        if not (since := min(filter(None, (run.interval_start for run in self._unsure)), default=None)):
            return
        task_ids, stored = {run.task.id for run in self._unsure}, defaultdict(list)
        period = since + INSTANT, max(run.scheduled_for for run in self._unsure)
        for other in self.quarantine.read(task_ids, lambda ids: self.runs.between(ids, *period)):
            if not other.is_manual:
                stored[other.task_id].append(other.scheduled_for)
        for run in self._unsure if stored else ():
            for at in stored[run.task.id]:
                if run.interval_start and run.interval_start < at < run.scheduled_for:
                    run.interval_start = at

    def _pass_over(self, task: TaskRow, first: datetime, last: datetime) -> None:
        """These occurrences give the followers no runs, so their next intervals start after them."""
        self._reach(task, last)
        for task_id, at in self.graph.passed_over(task.id, first, last).items():
            self._reach(self.graph.tasks[task_id], at)

    def _reach(self, task: TaskRow, at: datetime) -> None:
        last_at = task.position and task.position.last_at
        if not last_at or at > last_at:
            insort(self._reached.setdefault(task.id, []), at)

    # Overlap.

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
            self.decisions.replaced += [
                Ending(other, State.FAILED, Reason.CANCELLED, _("Replaced by a newer run."), run)
                for other in self.with_parts(other for other in ahead if other not in replaced)
            ]
        elif not ahead and run.trigger == Trigger.SCHEDULE:
            # Count the wait from the due time. Counted from now, a wait as long as the interval would
            # overlap the next run.
            run.waiting_since = run.due_at
        unstored.append(run)
        return True

    # Followers.

    def _follow(self, first: RunRow) -> None:
        """Make the occurrences that this run gives to the `@after` tasks behind it, however far."""
        backlog = first.trigger == Trigger.CATCH_UP and policies.in_backlog(first)
        trigger = Trigger.ONE_OFF if first.key else Trigger.CATCH_UP if backlog else Trigger.AFTER
        causes = deque([first])
        while causes:
            cause = causes.popleft()
            self._followed.add((cause.task.id, cause.scheduled_for, cause.key))
            if not cause.key:
                self._newest[cause.task.id] = cause
            for task in self.graph.followers_of(cause.task.id):
                if run := self.quarantine.compute(task.id, self._follower, task, cause, trigger):
                    causes.append(run)

    def _follower(self, task: TaskRow, cause: RunRow, trigger: str) -> RunRow | None:
        """Give the task an occurrence if `cause` completes one. Returns it if others may follow it."""
        at = self._time_after(task, cause)
        if not at or (task.id, at, cause.key) in self._followed:
            return None
        self._followed.add((task.id, at, cause.key))
        run = RunRow(task, at, trigger, policies.due_at(task.id, task.jitter, at), key=cause.key)
        run.priority = cause.priority
        run.own_kwargs = "{}" if cause.own_kwargs else None  # so that it too speaks only for itself
        is_join = len(self.graph.pacemakers(task.id)) > 1
        run.is_manual = cause.is_manual or (is_join and not (cause.key or self.graph.timeline(task.id)))
        if run.is_extra:
            return run if self._add_follower(run) else None
        self._start_interval(run, cause)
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
        at, pacemakers = cause.scheduled_for, self.graph.pacemakers(task.id)
        if len(pacemakers) == 1:
            return at
        if cause.key:
            return at if all((pk, at, cause.key) in self._followed for pk in pacemakers) else None
        timeline = self.graph.timeline(task.id)
        if timeline and not cause.is_manual:
            return at if timeline.includes(at) else None
        until = max(at, self.now)
        stored = self.quarantine.read(pacemakers, lambda ids: self.runs.latest_unskipped(ids, until).values())
        stored += self.quarantine.read([task.id], lambda ids: self.runs.latest(ids, until).values())
        unstored = [self._newest[pk] for pk in [*pacemakers, task.id] if pk in self._newest]
        others = [run for run in stored if run.task_id != cause.task.id]
        return pairing.extra_join_time(
            self.graph, task.id, others + [run.summary() for run in [*unstored, cause]]
        )
