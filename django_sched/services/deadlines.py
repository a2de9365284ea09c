"""Finds the occurrences that have not completed by their deadlines, and stores an alert that says why."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django.db.models import QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import conf, limits, schedules
from django_sched.db import Store
from django_sched.db.dependencies import DependencyResolver
from django_sched.models import Alert, DeadlineState, PrunedPeriod, Run, SetAside, Task, dependency
from django_sched.models.database import batched, utcnow
from django_sched.models.locks import brief_waits
from django_sched.rules import deadlines
from django_sched.rules.deadlines import Attempt, Deadline
from django_sched.rules.heap import IndexedHeap
from django_sched.rules.pairing import Input
from django_sched.rules.rows import RunRow
from django_sched.rules.states import CAUSED_BY_PREREQUISITE, UNFINISHED, OnFailure, Reason, State
from django_sched.rules.timing import INSTANT, is_ahead
from django_sched.services import alerts
from django_sched.services.base import Service, isolating, warn_once

logger = logging.getLogger("django_sched")

BATCH = 500
NEVER = datetime.max.replace(tzinfo=UTC)
RETRY_TASK = timedelta(seconds=5)
EARLY = 0.618
"""A task is first checked when this much of its time is up. A punctual one then costs nothing at the
deadline itself, which is often the very moment of the next burst."""
POLL = 60.0
"""Seconds between two looks for deadlines that were set without a command."""


class Late(NamedTuple):
    task: str
    scheduled_for: datetime
    deadline: datetime
    step: str
    """The name of the task at the root of the delay."""
    text: str
    details: str = ""
    """The message with which that step has snoozed. It can quote an exception, so only mail gets it."""


class DeadlineService(Service):
    """Sleeps until the next deadline. Only the leader watches them, and not during a hold."""

    failure = "Deadlines cannot be checked, and will be tried again."
    min_interval = 0.25  # so that deadlines which are close together share their queries

    def __init__(self, on_late: Callable[[], None]) -> None:
        super().__init__("deadlines")
        self._on_late, self._lock = on_late, threading.Lock()
        self._watch: Watch | None = None
        self._edited: set[int] = set()
        self._next_poll = 0.0

    def lead(self, leading: bool) -> None:
        """A new leader starts from the rows alone."""
        self._watch, self._next_poll = Watch() if leading else None, 0.0
        self.wake()

    def notice(self, edited: Collection[int]) -> None:
        if edited:
            with self._lock:
                self._edited.update(edited)
            self.wake()

    def step(self) -> float | None:
        if not (watch := self._watch) or self.stopping.is_set():
            return None
        if time.monotonic() >= self._next_poll or not watch.has_looked:
            watch.look_for_deadlines()
            self._next_poll = time.monotonic() + POLL
        with self._lock:
            edited, self._edited = self._edited, set()
        try:
            watch.take_edits(edited)
        except Exception:
            self.notice(edited)
            raise
        while watch.has_due() and watch is self._watch and not self.stopping.is_set():
            if watch.check_some():
                self._on_late()
        at = watch.next_times.first_key()
        return min((at - utcnow()).total_seconds() if at else POLL, self._next_poll - time.monotonic())


class Watch:
    """When each task that has a deadline must next be checked. A check too many does no harm."""

    def __init__(self) -> None:
        self.next_times = IndexedHeap[int, datetime]()
        self.has_looked = False
        self._texts: dict[int, str] = {}
        self._now = utcnow()

    def look_for_deadlines(self) -> None:
        texts, now = dict(_watched().values_list("pk", "deadline")), utcnow()
        known = {} if is_ahead(self._now, now) else self._texts  # the clock may have been set back
        for task_id, _text in texts.items() - known.items():
            self.next_times.put(task_id, now)
        self._texts, self._now, self.has_looked = texts, now, True

    def take_edits(self, task_ids: Collection[int]) -> None:
        """An edit can also move the occurrences of the tasks behind it."""
        for ids in batched(task_ids):
            self._texts |= _watched().filter(pk__in=ids).values_list("pk", "deadline")
        behind = [pk for pk, _other in dependency.downstream(task_ids)] if self._texts else []
        for task_id in self._texts.keys() & {*task_ids, *behind}:
            self.next_times.put(task_id, utcnow())

    def has_due(self) -> bool:
        at = self.next_times.first_key()
        return bool(at and at <= utcnow())

    def check_some(self) -> list[Late]:
        task_ids, found = list[int](), list[Late]()
        while len(task_ids) < BATCH and self.has_due():
            task_ids.append(self.next_times.pop())
        for task_id in task_ids:  # in case the check fails
            self.next_times.put(task_id, utcnow() + RETRY_TASK)

        def check(ids: list[int]) -> None:
            done = Check(ids, utcnow())
            found.extend(done.store())
            for task_id in ids:
                self.next_times.discard(task_id)
            for task_id, at in done.next_times.items():
                self.next_times.put(task_id, at)

        for task_id, error in isolating(check, task_ids).items():
            text = "The deadline of task %d cannot be checked, and will be tried again: %s"
            warn_once(text, task_id, str(error))
        for late in found:
            logger.error("Task %r is late. %s", late.task, late.text, extra={"task_name": late.task})
        return found


class Window(NamedTuple):
    """A task's occurrences after `start` are still to be judged. Up to `end`, the deadlines have passed."""

    deadline: Deadline
    zone: ZoneInfo
    start: datetime
    end: datetime


class Check:
    """One look at some tasks. It goes by the schedules, so it also finds an occurrence that has no run."""

    def __init__(self, task_ids: list[int], now: datetime) -> None:
        self.now, self.resolver = now, DependencyResolver(Store(), now)
        self.graph = self.resolver.graph
        self.next_times: dict[int, datetime] = {}
        self._root = cache(self._find_root)
        states = DeadlineState.objects.in_bulk(task_ids)
        self._judged = {pk: state.judged_until for pk, state in states.items()}
        self._late_for = {pk: state.late_for for pk, state in states.items()}
        self._windows = self._read_windows(task_ids)
        self._due: dict[int, datetime] = {}
        """Each task's last occurrence that is judged now."""
        self._late = defaultdict[int, list[datetime]](list)
        self._pruned: dict[int, PrunedPeriod] = {}
        for ids, start in self._by_age():
            self._judge_all(ids, start)

    def store(self) -> list[Late]:
        """Store the alerts with how far each task has been judged, so that none is lost or repeated."""
        if not self._due:
            return []
        reports = {task_id: self._report(task_id, times) for task_id, times in self._late.items()}
        with brief_waits():
            rows = DeadlineState.objects.filter(pk__in=self._due)
            judged = dict(rows.select_for_update().values_list("pk", "judged_until"))
            if judged != {pk: at for pk, at in self._judged.items() if pk in self._due}:
                raise RuntimeError("Another scheduler has just checked it.")
            rows.delete()
            DeadlineState.objects.bulk_create(
                DeadlineState(task_id=pk, judged_until=at, late_for=self._late_for.get(pk))
                for pk, at in self._due.items()
            )
            if conf.get().alerts:
                alerts.store([_alert(pk, late) for pk, late in reports.items()])
        return list(reports.values())

    # Which occurrences are late.

    def _read_windows(self, task_ids: list[int]) -> dict[int, Window]:
        tasks = _watched().filter(pk__in=task_ids)
        rows = list(tasks.values_list("pk", "deadline", "deadline_since", "timezone"))
        self.resolver.load_prerequisites(row[0] for row in rows)
        windows = {}
        for task_id, text, since, own_zone in rows:
            timeline, deadline = self.graph.timeline(task_id), deadlines.parse(text)
            zone = timeline.zone if timeline and not own_zone else schedules.get_zone(own_zone)
            end = deadline.passed(self.now, zone)
            starts = [since and deadline.passed(since, zone), self._judged.get(task_id)]
            start = max((at for at in starts if at and not is_ahead(at, self.now)), default=end)
            windows[task_id] = Window(deadline, zone, start, end)
        return windows

    def _by_age(self) -> Iterable[tuple[list[int], datetime]]:
        """Groups of tasks that can share queries, with none reading much more history than it needs."""
        groups = defaultdict(list)
        for task_id, window in self._windows.items():
            groups[int((self.now - window.start).total_seconds()).bit_length()].append(task_id)
        return [(ids, min(self._windows[pk].start for pk in ids)) for ids in groups.values()]

    def _judge_all(self, task_ids: list[int], start: datetime) -> None:
        histories = self.resolver.histories(task_ids, start, self.now)
        runs = Run.objects.occurrences().filter(
            task__in=task_ids, scheduled_for__gt=start, scheduled_for__lte=self.now
        )
        attempts = {pk: defaultdict[datetime, list[Attempt]](list) for pk in task_ids}
        for pk, at, *rest in runs.order_by("attempt").values_list("task", "scheduled_for", *Attempt._fields):
            attempts[pk][at].append(Attempt(*rest))
        self._pruned |= PrunedPeriod.objects.in_bulk(task_ids)  # afterwards, in case some are being pruned
        for pk in task_ids:
            since = self._windows[pk].start
            if history := histories.get(pk):
                self._judge(pk, history.between(since, NEVER), attempts[pk])
            else:  # it has only manual runs, and may get another at any moment
                times = sorted(at for at in attempts[pk] if at > since)
                self._judge(pk, [*times, self.now + INSTANT], attempts[pk])

    def _judge(
        self, task_id: int, times: Iterable[datetime], attempts: Mapping[datetime, list[Attempt]]
    ) -> None:
        """Go through the occurrences, up to the first that is still open. That one decides the next check."""
        window = self._windows[task_id]
        for count, at in enumerate(times):
            deadline, own = window.deadline.of(at, window.zone), attempts.get(at, [])
            is_met = deadlines.is_met(deadline, own)
            if (at > window.end and not is_met) or count >= limits.BACKFILL:
                early = at + (deadline - at) * EARLY
                self.next_times[task_id] = early if early > self.now else deadline
                return
            self._due[task_id] = at
            if not is_met and (own or self._is_owed(task_id, at)):
                self._late[task_id].append(at)
                self._late_for[task_id] = at
            elif any(attempt.state == State.COMPLETED for attempt in own):
                self._late_for[task_id] = None

    def _is_owed(self, task_id: int, at: datetime) -> bool:
        """Whether a time that has no run should have one: the task was there, not paused and not done."""
        task, head = self.graph.tasks[task_id], self.graph.tasks[self.graph.head(task_id)]
        is_pruned = task_id in self._pruned and self._pruned[task_id].overlaps(None, at)
        return at > task.timing.restarted_at and not (task.is_done or head.is_done or is_pruned)

    # Why.

    def _report(self, task_id: int, times: list[datetime]) -> Late:
        window, at, name = self._windows[task_id], times[-1], self.graph.tasks[task_id].name
        deadline = window.deadline.of(at, window.zone)
        step_id, step_at, run = self._root(task_id, at)
        step = self.graph.tasks[step_id].name
        text = _("The run for %(at)s had not completed by %(deadline)s.") % {
            "at": _shown(at, window.zone),
            "deadline": _shown(deadline, window.zone),
        }
        text += " " + self._why(step_id, run) % {"step": f'"{step}"', "at": _shown(step_at, window.zone)}
        if more := len(times) - 1:
            text += (
                " " + ngettext("%d earlier run was late too.", "%d earlier runs were late too.", more) % more
            )
        return Late(name, at, deadline, step, text, run.error if run and run.is_snoozed else "")

    def _find_root(self, task_id: int, at: datetime) -> tuple[int, datetime, Run | None]:
        """Go upstream, by the engine's own pairing, to the first step that nothing else holds back."""
        runs, seen = Run.objects.occurrences().defer("output", "result", "args", "kwargs", "used"), set()
        while True:
            seen.add(task_id)
            task, run = (
                self.graph.tasks[task_id],
                runs.filter(task=task_id, scheduled_for=at).order_by("attempt").last(),
            )
            if run:
                is_held = run.reason in (*CAUSED_BY_PREREQUISITE, Reason.PREREQUISITE_SKIPPED) or (
                    run.state == State.PENDING and run.parts is None and not run.ignore_prerequisites
                )
            else:
                is_held = task.is_after and task.timing.enabled
            if not (is_held and task.has_prerequisites):
                return task_id, at, run
            row = RunRow(task, at, is_manual=bool(run and run.is_manual))
            row.interval_start = run.interval_start if run else None
            cause = next(filter(_holds_back, self.resolver.inputs([row])[0]), None)
            if not (cause and cause.task) or cause.task.id in seen:
                return task_id, at, run
            task_id, at = cause.task.id, cause.run.scheduled_for if cause.run else cause.at or at

    def _why(self, task_id: int, run: Run | None) -> str:
        """A sentence with room for `step` and `at`. It has nothing that a job raised, returned or printed."""
        if not self.graph.tasks[task_id].timing.enabled and not (run and run.started_at):
            return _("%(step)s is paused.")
        if not (run and run.has_ended) and SetAside.objects.filter(pk=task_id).exists():
            return _("%(step)s is set aside, because its rows cannot be read or written.")
        if not run:
            return _("%(step)s has no run for %(at)s.")
        return _("Run %(id)d of %%(step)s %(what)s.") % {"id": run.pk, "what": _predicate(run)}


def _alert(task_id: int, late: Late) -> Alert:
    alert = Alert(task_id=task_id, kind=Alert.Kind.LATE, text=late.text, ongoing=None)
    alert.details = late.details[: alerts.ERROR_CHARACTERS]
    return alert


def _watched() -> QuerySet[Task]:
    return Task.objects.filter(enabled=True).exclude(deadline="")


def _holds_back(each: Input) -> bool:
    if not each.run:
        return not each.is_empty
    is_needed = each.edge.on_failure == OnFailure.STOP
    return each.run.state in UNFINISHED or (is_needed and each.run.state != State.COMPLETED)


def _predicate(run: Run) -> str:
    if run.state == State.RUNNING:
        return _("is still running")
    if run.state == State.COMPLETED:
        return _("has completed since")
    if run.has_ended:
        text = _("failed: %s") if run.state == State.FAILED else _("was skipped: %s")
        return text % run.get_reason_display().lower()
    if run.snoozes and run.due_at and run.due_at > utcnow():
        return _("has snoozed")
    if run.attempt > 1 and run.due_at and run.due_at > utcnow():
        return _("waits to be retried")
    return _("waits for %s") % (run.get_waiting_for_display().lower() or _("a free worker"))


def _shown(at: datetime, zone: ZoneInfo) -> str:
    return at.astimezone(zone).isoformat(" ", "seconds")
