"""What a retry or a backfill is going to do. The scheduler's own functions say which runs pair."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from functools import cache
from itertools import groupby
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.utils.text import Truncator
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import limits
from django_sched.db import Store
from django_sched.db.dependencies import DependencyResolver
from django_sched.models import PrunedPeriod, Run, dependency
from django_sched.models.command import notify
from django_sched.models.database import batched, utcnow
from django_sched.rules import fan_out, graph, prerequisites
from django_sched.rules.pairing import Input
from django_sched.rules.rows import Ending, RunRow, RunSummary, TaskRow, WaitReason
from django_sched.rules.states import (
    CAUSED_BY_PREREQUISITE,
    NEVER_RAN,
    Needs,
    OnFailure,
    Reason,
    State,
    Trigger,
    WaitingFor,
)
from django_sched.rules.timing import INSTANT
from django_sched.vendors import to_json

LEFT_OUT_ON_PURPOSE = (Reason.PREREQUISITE_SKIPPED, Reason.NOTHING_FAILED)
INPUTS_ARE_OPEN = (WaitingFor.PREREQUISITE, WaitingFor.TIME, WaitingFor.TURN)
"""A run that waits for one of these has yet to choose its inputs."""
COUNTED_STEPS = 100
"""Counting the parts of a step takes a few queries."""
KEPT_FIELDS = (
    "trigger",
    "is_manual",
    "interval_start",
    "ignore_prerequisites",
    "own_kwargs",
    "own_args",
    "priority",
    "executor",
    "enqueued",
    "lock",
)
"""What a new attempt takes from the last."""


class Occurrence(NamedTuple):
    task_id: int
    at: datetime
    key: str = ""

    @classmethod
    def of(cls, run: Run) -> "Occurrence":
        return cls(run.task_id, run.scheduled_for, run.key)


class Lack(NamedTuple):
    """A run that lacks an input. It is either left out, or made and likely to fail."""

    task: str
    scheduled_for: datetime
    why: str
    left_out: bool


class Unknown(NamedTuple):
    """A time that has no run, but may have had one before history was pruned."""

    task: str
    scheduled_for: datetime


class Jobs(NamedTuple):
    """How many jobs a plan calls, retries aside."""

    known: int = 0
    open_steps: int = 0
    """The steps of fan-outs whose parts are not among those, as when their list is still to come."""


class Plan(list[Run]):
    """The runs of a retry or a backfill, with what stands in their way."""

    def __init__(self) -> None:
        self.lacking: list[Lack] = []
        self.pruned: list[Unknown] = []
        self.paused: list[str] = []
        """The names of the tasks that are left out because they are paused."""
        self.cancelled: list[str] = []
        """The names of the dependents whose runs are left out because they were cancelled."""
        self.blocked_by: list[int | None] = []
        """For each run that is made although it lacks an input, the id of the run that is in its way."""
        self.count_jobs: Callable[[], Jobs] = Jobs

    @property
    def warnings(self) -> list[str]:
        """A sentence for each task that lacks an input or history, and for the others that are left out."""
        sentences = []
        in_order = sorted(self.lacking, key=lambda lack: (lack.task, lack.left_out, lack.scheduled_for))
        for (task, left_out), group in groupby(in_order, lambda lack: (lack.task, lack.left_out)):
            lacks = list(group)
            if left_out:
                text = ngettext(
                    "%(count)d run of %(task)s is left out, because it lacks an input: %(why)s",
                    "%(count)d runs of %(task)s are left out, because they lack an input. The first: %(why)s",
                    len(lacks),
                )
            else:
                text = ngettext(
                    "%(count)d run of %(task)s lacks an input: %(why)s",
                    "%(count)d runs of %(task)s lack an input. The first: %(why)s",
                    len(lacks),
                )
            sentences.append(text % {"count": len(lacks), "task": task, "why": lacks[0].why})
        for task, count in Counter(each.task for each in self.pruned).items():
            text = ngettext(
                "%(count)d run of %(task)s is left out, because history was pruned and it may have run.",
                "%(count)d runs of %(task)s are left out, because history was pruned and they may have run.",
                count,
            )
            sentences.append(
                text % {"count": count, "task": task} + " " + _("Ask for a rerun to run anyway.")
            )
        if self.paused:
            names = Truncator(", ".join(self.paused)).chars(500)
            sentences.append(_("Paused, and so left out: %s.") % names)
        if self.cancelled:
            names = Truncator(", ".join(self.cancelled)).chars(500)
            sentences.append(_("Cancelled, and so left out: %s.") % names)
        return sentences


class PlanBuilder:
    """Chooses the runs to make, starting from some occurrences and going along the edges.

    A retry repeats only what its run held back. A backfill also fills the other gaps of the `@after` tasks.
    """

    def __init__(self, *, is_backfill: bool, upstream: bool, rerun: bool, by: str) -> None:
        self.is_backfill, self.upstream, self.rerun, self.by = is_backfill, upstream, rerun, by
        self.now = utcnow()
        self.resolver = DependencyResolver(Store(), self.now)
        self.graph = self.resolver.graph
        self._runs: dict[Occurrence, Run] = {}
        self._last: dict[Occurrence, Run] = {}
        """The last stored attempts that have been read."""
        self._reached = defaultdict[int, set[Occurrence]](set)
        """By task, the occurrences whose dependents are looked at."""
        self._starts: dict[tuple[int, datetime], datetime] = {}
        """By task and time, where the interval of a new run would start."""
        self._next_after = cache(self._read_next_after)
        self._lacking: list[Lack] = []
        self._blocked_by: list[int | None] = []
        self._paused: set[str] = set()
        self._cancelled: set[str] = set()
        self._pruned: dict[int, PrunedPeriod] = {}
        self._unknown: set[Unknown] = set()

    def add_times(self, task_id: int, times: list[datetime]) -> None:
        """Add a run for each of these times that needs one."""
        self._read([task_id], times[0], times[-1])
        occurrences = [Occurrence(task_id, at) for at in times]
        self._find_starts(occurrences)
        self._reached[task_id].update(occurrences)
        needed = [each for each in occurrences if self._needs_run(each, rerun=self.rerun)]
        for occurrence in needed:
            self._add(occurrence, rerun=self.rerun)
        self._check_inputs(needed, rerun=self.rerun)

    def add_attempt(self, last: Run) -> Run:
        """Add the attempt that follows this one."""
        self.resolver.load_prerequisites([last.task_id])
        self._last[occurrence := Occurrence.of(last)] = last
        self._reached[last.task_id].add(occurrence)
        run = self._add(occurrence, rerun=self.rerun)
        if last.part is None:
            self._check_inputs([occurrence], rerun=self.rerun)
        return run

    def add_downstream(self, task_id: int) -> None:
        """Add the runs of this task's dependents, however far, that belong with its runs."""
        edges, planned = dependency.downstream([task_id]), {task_id}
        if self.upstream and self.rerun:
            # The other paths from the repeated inputs to those dependents, or they would mix new with old.
            wanted = {pk for edge in dependency.upstream({edge[0] for edge in edges}) for pk in edge}
            for occurrence in self._runs:
                planned.add(occurrence.task_id)
                self._reached[occurrence.task_id].add(occurrence)
            edges = [edge for edge in dependency.downstream(planned) if edge[0] in wanted]
        self.resolver.load_prerequisites(needs := graph.of(edges))
        for level in graph.levels(needs):
            self._add_dependents([pk for pk in level if pk not in planned and pk in self.graph.tasks])

    def plan(self) -> Plan:
        plan = Plan()
        plan += sorted(self._runs.values(), key=lambda run: run.scheduled_for)
        plan.lacking, plan.paused = self._lacking, sorted(self._paused)
        plan.pruned, plan.cancelled = sorted(self._unknown), sorted(self._cancelled)
        plan.blocked_by, plan.count_jobs = self._blocked_by, self._count_jobs
        return plan

    def _count_jobs(self) -> Jobs:
        """The step of a fan-out calls no job, but makes a part for each item that needs one."""
        runs = {each: run for each, run in self._runs.items() if run.parts is None}
        steps = [
            each for each, run in runs.items() if self.graph.tasks[each.task_id].source and run.part is None
        ]
        parts = [count for step in steps[:COUNTED_STEPS] if (count := self._count_parts(step)) is not None]
        return Jobs(len(runs) - len(steps) + sum(parts), len(steps) - len(parts))

    def _count_parts(self, step: Occurrence) -> int | None:
        row, store = self._row(step), self.resolver.store.runs
        if not self._runs[step].ignore_prerequisites:
            [inputs] = self._inputs([step])
            source = [each for each in inputs if each.edge.prerequisite_id == row.task.source]
            if any(self._expected(step, each) != each for each in source):
                return None
            row.used = to_json([each.run.id for each in inputs if each.run])
        row.repeats_parts = self._runs[step].repeats_parts
        parts = fan_out.begin(row, store.sources_of([row]).get(row), store.of_steps([row])[row], self.now)
        return None if isinstance(parts, Ending) else len(parts)

    # Going downstream.

    def _add_dependents(self, task_ids: list[int]) -> None:
        candidates = [each for each in self._candidates(task_ids) if self._may_concern(each)]
        for occurrence, inputs in zip(candidates, self._inputs(candidates), strict=True):
            task = self.graph.tasks[occurrence.task_id]
            causes = [
                cause
                for each in inputs
                for cause in self._occurrences_for(occurrence, each)
                if cause in self._reached[cause.task_id]
            ]
            repeated = [cause for cause in causes if cause in self._runs]
            if causes and self._is_due_again(occurrence, repeated):
                self._add_dependent(occurrence, inputs)
                continue
            if causes and self.is_backfill and task.is_after:
                self._reached[task.id].add(occurrence)
            if repeated:
                self._note_left_alone(occurrence)

    def _add_dependent(self, occurrence: Occurrence, inputs: list[Input]) -> None:
        if not (task := self.graph.tasks[occurrence.task_id]).timing.enabled:
            self._paused.add(task.name)
            return
        if self._may_have_run(occurrence):
            return
        if self.upstream:
            self._check_inputs(self._add_prerequisites({occurrence: inputs}, rerun=False), rerun=False)
        if not self._lacks_input(occurrence, inputs, left_out=True):
            self._add(occurrence)
            self._reached[task.id].add(occurrence)

    def _note_left_alone(self, occurrence: Occurrence) -> None:
        """Say why a dependent does not follow its repeated input, where one would expect it to."""
        task, last = self.graph.tasks[occurrence.task_id], self._last.get(occurrence)
        if self.rerun and last and not last.has_ended and last.waiting_for not in INPUTS_ARE_OPEN:
            why = _("It is already under way with the earlier one. Retry it when it has ended.")
            self._lacking.append(Lack(task.name, occurrence.at, why, left_out=True))
        elif task.is_after and not task.timing.enabled and _never_ran(last):
            self._paused.add(task.name)
        elif last and last.reason == Reason.CANCELLED:
            self._cancelled.add(task.name)

    def _candidates(self, task_ids: list[int]) -> list[Occurrence]:
        """The occurrences of these tasks, stored or not, that are near enough in time to a reached one."""
        by_period = defaultdict(list)
        for task_id in task_ids:
            if period := self._period(task_id):
                by_period[period].append(task_id)
        found = set[Occurrence]()
        for (start, end), ids in by_period.items():
            found.update(self._read(ids, start, end))
            followers = [pk for pk in ids if self.graph.tasks[pk].is_after]
            for task_id, history in self.resolver.histories(followers, start, end).items():
                found.update(Occurrence(task_id, at) for at in history.between(start - INSTANT, end))
        self._find_starts(found)
        return sorted(found)

    def _period(self, task_id: int) -> tuple[datetime, datetime] | None:
        """The times between which a run of this task can use a reached occurrence of a prerequisite."""
        periods = []
        for edge in self.graph.edges[task_id]:
            if times := [each.at for each in self._reached[edge.prerequisite_id]]:
                end = self._next_after(edge.prerequisite_id, last := max(times))
                if edge.needs == Needs.ALL:
                    end = max(end, self._next_after(task_id, last - INSTANT))
                periods += [min(times), max(last, min(end, self.now))]
        return (min(periods), max(periods)) if periods else None

    def _read_next_after(self, task_id: int, at: datetime) -> datetime:
        """The task's next occurrence, or now if it has none."""
        history = self.resolver.histories([task_id], at, at).get(task_id)
        return (history and history.next_after(at)) or self.now

    def _may_concern(self, occurrence: Occurrence) -> bool:
        """Whether the inputs of this occurrence are worth reading."""
        task, last = self.graph.tasks[occurrence.task_id], self._last.get(occurrence)
        if not task.timing.covers(occurrence.at) or (last and last.ignore_prerequisites):
            return False
        if not last or self.rerun or (self.is_backfill and task.is_after) or self._is_handler(task):
            return True
        return last.reason in (*CAUSED_BY_PREREQUISITE, *LEFT_OUT_ON_PURPOSE, Reason.CANCELLED)

    def _occurrences_for(self, occurrence: Occurrence, each: Input) -> Iterator[Occurrence]:
        """The prerequisite's occurrences on which this input depends."""
        ran = each.run and each.run.reason not in NEVER_RAN
        if each.run and (ran or each.run.scheduled_for == each.at):
            yield Occurrence(each.run.task_id, each.run.scheduled_for, self._key_for(occurrence, each))
        # One that took its prerequisite's first run goes back to the run for its own time, once there is one.
        if each.at and (not ran or self._is_scheduled(occurrence)):
            yield Occurrence(each.edge.prerequisite_id, each.at)

    def _key_for(self, occurrence: Occurrence, each: Input) -> str:
        """The key of this input's run. An `@after` run has the key of the one-off run that it follows."""
        follows = self.graph.tasks[occurrence.task_id].is_after and each.run
        return occurrence.key if follows and each.at == occurrence.at else ""

    def _is_due_again(self, occurrence: Occurrence, repeated: list[Occurrence]) -> bool:
        """Whether a dependent gets a new run, given those of its inputs that do."""
        task, last = self.graph.tasks[occurrence.task_id], self._last.get(occurrence)
        if not last:  # unless its prerequisite never ran, it was added or resumed later
            return self.is_backfill or any(_never_ran(self._last.get(cause)) for cause in repeated)
        if not last.has_ended:
            return False
        if last.reason in CAUSED_BY_PREREQUISITE:
            return True
        if self.is_backfill and task.is_after and self._is_scheduled(occurrence) and _has_gap(last):
            return True
        has_run = last.reason not in (*NEVER_RAN, Reason.CANCELLED)
        follows_input = self.rerun or self._is_handler(task) or last.reason in LEFT_OUT_ON_PURPOSE
        return bool(repeated) and has_run and follows_input

    def _is_handler(self, task: TaskRow) -> bool:
        return any(edge.on_failure == OnFailure.ONLY for edge in self.graph.edges[task.id])

    def _is_scheduled(self, occurrence: Occurrence) -> bool:
        last = self._last.get(occurrence)
        is_extra = occurrence.key or (last and last.is_manual)
        return not is_extra and bool(self.graph.timeline(occurrence.task_id))

    # Going upstream.

    def _check_inputs(self, occurrences: list[Occurrence], *, rerun: bool) -> None:
        """Note which of these new runs lack an input. With `upstream`, first add the prerequisites' runs."""
        while occurrences := [each for each in occurrences if not self._runs[each].ignore_prerequisites]:
            inputs = dict(zip(occurrences, self._inputs(occurrences), strict=True))
            added = self._add_prerequisites(inputs, rerun=rerun) if self.upstream else []
            for occurrence, own in inputs.items():
                self._lacks_input(occurrence, own, left_out=False)
            occurrences = added

    def _add_prerequisites(self, inputs: dict[Occurrence, list[Input]], *, rerun: bool) -> list[Occurrence]:
        wanted = defaultdict[int, set[Occurrence]](set)
        for dependent, each in ((dependent, each) for dependent, own in inputs.items() for each in own):
            is_there = each.run and not _has_gap(each.run)
            if each.task and each.at and not (is_there and (not rerun or each.task.runs_once)):
                wanted[each.task.id].add(Occurrence(each.task.id, each.at, self._key_for(dependent, each)))
        self.resolver.load_prerequisites(wanted)
        added = []
        for task_id, own in wanted.items():
            task = self.graph.tasks[task_id]
            self._read([task_id], min(own).at, max(own).at)
            self._find_starts(own)
            for occurrence in sorted(own):
                if not self._needs_run(occurrence, rerun=rerun):
                    continue
                if task.timing.enabled:
                    self._add(occurrence, rerun=rerun)
                    added.append(occurrence)
                else:
                    self._paused.add(task.name)
        return added

    def _lacks_input(self, occurrence: Occurrence, inputs: list[Input], *, left_out: bool) -> bool:
        """Note it if the scheduler would fail this run even though the other new runs complete."""
        row = self._row(occurrence)
        verdict = prerequisites.judge(row, [self._expected(occurrence, each) for each in inputs], self.now)
        if isinstance(verdict, Ending) and verdict.state == State.FAILED:
            self._lacking.append(Lack(row.task.name, occurrence.at, verdict.error, left_out))
            if not left_out and isinstance(verdict.cause, WaitReason):
                self._blocked_by.append(verdict.cause.cause_run_id)
            return True
        return False

    def _expected(self, occurrence: Occurrence, each: Input) -> Input:
        """The input as it will be if the new runs complete."""
        for other in self._occurrences_for(occurrence, each):
            if run := self._runs.get(other):
                done = RunSummary(0, other.task_id, other.at, run.attempt, State.COMPLETED, by_hand=True)
                return each._replace(run=done)
        return each

    # Runs.

    def _read(self, task_ids: Collection[int], start: datetime, end: datetime) -> list[Occurrence]:
        """Read the last attempts of these tasks in a period, and return their occurrences."""
        runs = Run.objects.filter(scheduled_for__range=(start, end), part=None).order_by("attempt")
        identity = "task", "scheduled_for", "key", "attempt"
        runs = runs.only(*identity, "state", "reason", "due_at", "waiting_for", *KEPT_FIELDS)
        found = {Occurrence.of(run): run for ids in batched(task_ids) for run in runs.filter(task__in=ids)}
        self._last |= found
        self._pruned |= PrunedPeriod.objects.in_bulk(task_ids)  # afterwards, in case some are being pruned
        return list(found)

    def _find_starts(self, occurrences: Iterable[Occurrence]) -> None:
        self._starts |= self.resolver.interval_starts((each.task_id, each.at) for each in occurrences)

    def _needs_run(self, occurrence: Occurrence, *, rerun: bool) -> bool:
        if occurrence in self._runs or self._may_have_run(occurrence):
            return False
        last = self._last.get(occurrence)
        return not last or _has_gap(last) or (rerun and last.has_ended)

    def _may_have_run(self, occurrence: Occurrence) -> bool:
        """Note it if this occurrence must be left out because its history has been pruned."""
        (task_id, at, _key), period = occurrence, self._pruned.get(occurrence.task_id)
        if self.rerun or occurrence in self._last or not period:
            return False
        if is_unknown := period.overlaps(self._starts.get((task_id, at)), at):
            self._unknown.add(Unknown(self.graph.tasks[task_id].name, at))
        return is_unknown

    def _add(self, occurrence: Occurrence, *, rerun: bool = False) -> Run:
        if len(self._runs) >= limits.BACKFILL:
            raise too_many()
        run = self._runs[occurrence] = self._new_run(occurrence)
        run.repeats_parts = rerun and bool(self.graph.tasks[run.task_id].source)
        return run

    def _new_run(self, occurrence: Occurrence) -> Run:
        """With `due_at` set, the scheduler neither applies the overlap policy to it nor makes followers."""
        (task_id, at, key), last = occurrence, self._last.get(occurrence)
        run = Run(task_id=task_id, scheduled_for=at, key=key, due_at=self.now, requested_by=self.by)
        if last:
            run.attempt = last.attempt + 1
            for name in KEPT_FIELDS:
                setattr(run, name, getattr(last, name))
        run.interval_start = run.interval_start or self._starts.get((task_id, at))
        if not last or (self.is_backfill and self._is_scheduled(occurrence)):
            run.trigger = Trigger.BACKFILL.value
        return run

    def _row(self, occurrence: Occurrence) -> RunRow:
        run = self._runs.get(occurrence) or self._new_run(occurrence)
        task = self.graph.tasks[run.task_id]
        row = RunRow(task, run.scheduled_for, run.trigger, attempt=run.attempt, key=run.key)
        row.is_manual, row.interval_start = run.is_manual, run.interval_start
        return row

    def _inputs(self, occurrences: list[Occurrence]) -> list[list[Input]]:
        return self.resolver.inputs([self._row(each) for each in occurrences])


def _never_ran(run: Run | None) -> bool:
    return not run or run.reason in NEVER_RAN


def _has_gap(run: Run | RunSummary) -> bool:
    """Whether the run's work is still to be done. It is not if the run was skipped on purpose."""
    return run.state == State.FAILED or run.reason in NEVER_RAN


def too_many() -> ValidationError:
    return ValidationError(
        _("A backfill or a retry makes at most %d runs. Choose a shorter range, or fewer tasks.")
        % limits.BACKFILL
    )


def store(runs: list[Run]) -> None:
    """Store runs, but for those that the scheduler or another request has just made."""
    Run.objects.bulk_create(runs, 1_000, ignore_conflicts=True)
    notify(tasks={run.task_id for run in runs})
