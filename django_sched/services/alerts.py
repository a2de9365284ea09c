"""Works out from the rows where each task's streak of trouble starts and ends, for the outbox to send."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import copy
from datetime import datetime, timedelta
from itertools import product
from typing import Any

from django.db.models import Exists, Max, OuterRef, Q, QuerySet, Subquery
from django.utils.translation import gettext as _

from django_sched import conf
from django_sched.engine.tick import Event
from django_sched.models import Alert, AlertCandidate, Hold, Node, Run, Task
from django_sched.models.database import DatabaseTime, batched, utcnow
from django_sched.models.locks import brief_waits
from django_sched.models.run import RunQuerySet
from django_sched.rules.states import CAUSED_BY_PREREQUISITE, Reason, State
from django_sched.services import holds, outbox
from django_sched.services.base import Service, isolating, stop, warn_once
from django_sched.services.channels import channels
from django_sched.text.user_input import quoted

SKIPS = 3
"""How many occurrences one run must hold up to count as stuck."""
ERROR_CHARACTERS = 4_000
BATCH = 500
DESCRIBED = ("task", "key", "reason", "error", "cause_run_id")
CLOCK_SKEW = timedelta(minutes=1)
"""A time further ahead than this was written under a wrong clock."""
LOOK_BACK = timedelta(days=1)
"""How long before a failure a success may have been scheduled, for a routine check to find it."""

# In seconds:
POLL, REMOTE_POLL = 60.0, 15.0
"""How often to look for what other schedulers, and remote workers, have written."""
RETRY_TASK = 5.0


class AlertService(Service):
    """Stores alerts, and wakes the senders of the channels that have some."""

    failure = "Alerts cannot be stored, and will be tried again."
    min_interval = 1.0  # so that a burst costs no query per run

    def __init__(self) -> None:
        super().__init__("alerts")
        self._lock = threading.Lock()
        self._succeeded: set[int] = set()
        self._has_work = False
        self._failing_tasks: set[int] = set()
        self._next_poll = 0.0
        self.senders = [outbox.Sender(channel) for channel in channels()]

    def run(self) -> None:
        for sender in self.senders:
            sender.start()
        super().run()
        stop(*self.senders)  # after the last step, so that they send what it has found

    def notice(self, events: list[Event]) -> None:
        """Take the events as a hint to look now. What is sent depends on the rows alone."""
        succeeded = [event.task_id for event in events if event.state == State.COMPLETED]
        if conf.get().alerts and (succeeded or any(event.reason and event.is_trouble for event in events)):
            with self._lock:
                self._succeeded.update(succeeded)
                self._has_work = True
            self.wake()

    def check_all(self) -> None:
        self._next_poll = 0.0
        self.wake()

    def step(self) -> float | None:
        last = self.stopping.is_set()
        if not conf.get().alerts or (last and not self._has_work):
            return None
        holds.hold_if_copy()
        if Hold.objects.exists():
            return POLL
        self._update_streaks()
        left = Max("claimed_until") - DatabaseTime()
        claims = dict(outbox.unsent().values_list("channel").annotate(left=left))
        for sender in self.senders:
            if sender.channel.key in claims:
                sender.expect()
        # Their URLs have been taken out of the settings, unless another scheduler's settings are newer.
        unknown = claims.keys() - {sender.channel.key for sender in self.senders}
        if unknown and Node.objects.alive().filter(remote=False).count() <= 1:
            Alert.objects.filter(channel__in=unknown).delete()
        delays = [seconds for seconds in claims.values() if seconds > 0]  # a claim's sender may have died
        return min(self._next_poll - time.monotonic(), RETRY_TASK if self._failing_tasks else POLL, *delays)

    def _update_streaks(self) -> None:
        with self._lock:
            succeeded, self._succeeded, self._has_work = self._succeeded, set(), False
        if check_all := time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + (REMOTE_POLL if conf.get().remote_executors else POLL)
        try:
            errors = update(succeeded | self._failing_tasks, check_all=check_all)
        except Exception:
            self._next_poll, self._has_work = 0.0, True
            raise
        for task_id in errors.keys() & self._failing_tasks:  # the first failure may be only a moment's lock
            text = "The alerts of task %d cannot be stored, and will be tried again: %s"
            warn_once(text, task_id, str(errors[task_id]))
        self._failing_tasks = set(errors)


def update(succeeded: Collection[int] = (), *, check_all: bool = False) -> dict[int, Exception]:
    """Turn the candidates into alerts, and end the streaks of tasks that have recovered.

    `succeeded` names tasks to check for recovery. Returns the tasks whose rows could not be read or written.
    """
    errors: dict[int, Exception] = {}
    troubled = set(AlertCandidate.objects.values_list("task_id", flat=True).distinct())
    for ids in batched(sorted(troubled), BATCH):
        errors |= isolating(_record_trouble, ids)
    if succeeded or troubled or check_all:
        ongoing = set(Alert.objects.filter(ongoing=True).values_list("task", flat=True)) - errors.keys()
        hinted = ongoing.intersection(succeeded)
        for ids in batched(hinted, BATCH):
            errors |= isolating(lambda ids: _record_recovery(ids, whole_history=True), ids)
        for ids in batched((ongoing if check_all else ongoing & troubled) - hinted, BATCH):
            errors |= isolating(_record_recovery, ids)
    return errors


def store(alerts: Collection[Alert]) -> None:
    """Copy each alert to its task's channels, unless they have its streak. Only mail gets `details`."""
    rows, addressed = [], _channels_of({alert.task_id for alert in alerts})
    streaks = Alert.objects.filter(task__in=[each.task_id for each in alerts if each.ongoing], ongoing=True)
    told = set(streaks.values_list("task", "kind", "channel"))
    for alert in alerts:
        for key in addressed.get(alert.task_id, ()):
            if (alert.task_id, alert.kind, key) in told:
                continue
            row = copy(alert)
            row.channel = key
            if key == Alert.MAIL:
                row.text = f"{alert.text} {alert.details}".strip()
            rows.append(row)
    Alert.objects.bulk_create(rows, BATCH)


def _channels_of(task_ids: Collection[int]) -> dict[int, list[str]]:
    """The keys of each task's channels. A task that has none is left out."""
    keys = defaultdict(list)
    for channel, ids in product(channels(), batched(task_ids)):
        for pk in channel.addressed(Task.objects.filter(pk__in=ids)).values_list("pk", flat=True):
            keys[pk].append(channel.key)
    return keys


def _record_trouble(task_ids: list[int]) -> None:
    candidates = AlertCandidate.objects.filter(task_id__in=task_ids).order_by("pk")
    while True:
        with brief_waits():  # the row locks keep two schedulers from taking the same runs
            run_ids = list(candidates.select_for_update().values_list("pk", flat=True)[:BATCH])
            runs = Run.objects.filter(pk__in=run_ids, task__in=list(_channels_of(task_ids)))
            store([*_failed(runs.without_own_arguments()), *_failed_alone(runs), *_stuck(runs)])
            AlertCandidate.objects.filter(pk__in=run_ids).delete()
        if len(run_ids) < BATCH:
            return


def _failed(runs: RunQuerySet) -> Iterator[Alert]:
    """Extend or end the streaks of these runs' tasks. Yields an alert for the channels that have none."""
    failures = defaultdict[int, list[tuple[datetime, int]]](list)
    for run in _final_failures(runs):
        failures[run.task].append((run.finished_at, run.id))
    extended, ended, new = [], [], dict(failures)
    streaks = _streaks(list(failures)).filter(kind=Alert.Kind.FAILED)
    first_success = Subquery(_successes().order_by("finished_at").values("finished_at")[:1])
    rows = streaks.values_list("pk", "task", "failed_at", first_success)
    for pk, task_id, failed_at, success in rows:  # one for each channel
        if later := [failure for failure in failures[task_id] if success and failure[0] >= success]:
            ended.append(pk)
            new[task_id] = later
        else:
            extended.append(Alert(pk=pk, failed_at=max(failed_at, failures[task_id][-1][0])))
    Alert.objects.bulk_update(extended, ["failed_at"])
    Alert.objects.filter(pk__in=ended).update(ongoing=None)
    for run in Run.objects.filter(pk__in=[theirs[0][1] for theirs in new.values()]).only(*DESCRIBED):
        yield _failure(run, kind=Alert.Kind.FAILED, failed_at=new[run.task_id][-1][0])


def _failed_alone(runs: RunQuerySet) -> Iterator[Alert]:
    """An alert for each run with arguments of its own. It is no part of its task's streak."""
    failed = [run.id for run in _final_failures(runs.with_own_arguments())]
    for run in Run.objects.filter(pk__in=failed).only(*DESCRIBED).order_by("pk"):
        yield _failure(run, kind=Alert.Kind.RUN_FAILED, ongoing=None)


def _failure(run: Run, **fields: Any) -> Alert:
    text = _("Run %(id)d failed (%(reason)s).") % {"id": run.pk, "reason": run.reason}
    if run.key:
        text += " " + _("Its key is %s.") % quoted(run.key)
    if run.reason in CAUSED_BY_PREREQUISITE and (root := Run.objects.root_cause(run.cause_run_id)):
        values = {"id": root.pk, "step": root.task.name, "reason": root.reason}
        text += " " + _('The cause is run %(id)d of "%(step)s" (%(reason)s).') % values
    alert = Alert(task_id=run.task_id, text=text, **fields)
    alert.details = _shortened(run.error.strip())
    return alert


def _final_failures(runs: RunQuerySet) -> list[Any]:
    """Those of these runs that failed and have no retry, oldest first. A retry is stored with its failure."""
    columns = ("task", "scheduled_for", "key", "attempt")
    oldest_first = runs.without_parts().filter(state=State.FAILED).order_by("finished_at", "pk")
    failed = list(oldest_first.values_list(*columns, "finished_at", "id", named=True))
    # No subquery: for each run, PostgreSQL may read all the runs of its instant.
    near = {f"{name}__in": {getattr(run, name) for run in failed} for name in ("task", "scheduled_for")}
    retries = Run.objects.filter(**near, attempt__gt=1).order_by("attempt").values_list(*columns)
    last = {(task_id, at, key): attempt for task_id, at, key, attempt in retries}
    return [run for run in failed if run.attempt >= last.get((run.task, run.scheduled_for, run.key), 1)]


def _stuck(runs: RunQuerySet) -> Iterator[Alert]:
    """Yields an alert for each of these runs' tasks that has just become stuck."""
    if not (task_ids := set(runs.filter(reason=Reason.OVERLAP).values_list("task", flat=True))):
        return
    streaks = _streaks(task_ids).filter(kind=Alert.Kind.STUCK)
    _end(streaks.filter(Exists(_successes())))
    task_ids -= set(streaks.values_list("task", flat=True))
    skips = Run.objects.filter(
        task=OuterRef("task"), scheduled_for__gt=OuterRef("scheduled_for"), reason=Reason.OVERLAP
    )
    enough = Subquery(skips.so_far().values("pk")[SKIPS - 1 : SKIPS])
    blockers = Run.objects.occurrences().so_far().unfinished().filter(task__in=task_ids).alias(skip=enough)
    newest_first = blockers.filter(Q(skip__isnull=False)).order_by("-scheduled_for")
    oldest = {row[0]: row for row in newest_first.values_list("task", "pk", "scheduled_for", "started_at")}
    text = _("At least %(skips)d occurrences were skipped, because run %(id)d, due at %(at)s, has not ended.")
    for task_id, run_id, at, started_at in oldest.values():
        details = {"skips": SKIPS, "id": run_id, "at": at.isoformat(" ", "seconds")}
        yield Alert(
            task_id=task_id, kind=Alert.Kind.STUCK, text=text % details, failed_at=started_at or utcnow()
        )


def _record_recovery(task_ids: list[int], *, whole_history: bool = False) -> None:
    with brief_waits():
        recovered = _streaks(task_ids).filter(Exists(_successes(whole_history=whole_history)))
        # A failure that is still a candidate may be later than the success.
        _end(recovered.exclude(task__in=AlertCandidate.objects.values("task_id")))


def _end(streaks: QuerySet[Alert]) -> None:
    Alert.objects.filter(pk__in=list(streaks.values_list("pk", flat=True))).update(ongoing=None)


def _streaks(task_ids: Collection[int]) -> QuerySet[Alert]:
    """The tasks' ongoing alerts. A `failed_at` that is missing, or lies in the future, is corrected first."""
    streaks, now = Alert.objects.filter(task__in=task_ids, ongoing=True), utcnow()
    trouble = Run.objects.filter(Q(state=State.FAILED) | Q(reason=Reason.OVERLAP), task=OuterRef("task"))
    latest = Subquery(trouble.history().newest_first().values("finished_at")[:1])
    for pk, at in streaks.filter(failed_at=None).values_list("pk", latest):
        Alert.objects.filter(pk=pk).update(failed_at=at or now)
    ahead = streaks.filter(failed_at__gt=now + CLOCK_SKEW).values_list("pk", flat=True)
    Alert.objects.filter(pk__in=list(ahead)).update(failed_at=now)
    return streaks


def _successes(*, whole_history: bool = False) -> RunQuerySet:
    """A subquery for the runs that completed after an alert's latest failure. Parts do not count."""
    runs = Run.objects.history().without_own_arguments().completed().filter(task=OuterRef("task"))
    runs = runs.filter(finished_at__gt=OuterRef("failed_at"), finished_at__lte=utcnow() + CLOCK_SKEW)
    return runs if whole_history else runs.filter(scheduled_for__gte=OuterRef("failed_at") - LOOK_BACK)


def _shortened(error: str) -> str:
    half = ERROR_CHARACTERS // 2
    return error if len(error) <= ERROR_CHARACTERS else f"{error[:half]}\n[...]\n{error[-half:]}"
