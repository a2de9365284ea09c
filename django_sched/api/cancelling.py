"""Cancelling runs."""

from django.db import transaction
from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_sched.api.runs import RunRef, check_by, get_run
from django_sched.engine.tick import Event
from django_sched.models import Run, Task, locks
from django_sched.models.command import notify
from django_sched.models.database import alias, batched, utcnow, writing
from django_sched.rules.rows import NO_WAIT_REASON
from django_sched.rules.states import UNFINISHED, Reason, State
from django_sched.rules.timing import READ_AHEAD
from django_sched.services.reporting import report


def cancel(run: RunRef, *, by: str = "") -> Run:
    """End a pending run now, or have a running one stopped. A run that has ended is left as it is."""
    run = get_run(run)
    cancel_runs(Run.objects.filter(pk=run.pk), by=by)
    run.refresh_from_db()
    return run


def cancel_runs(runs: QuerySet[Run], *, by: str = "", error: str = "") -> int:
    """Cancel these runs, and the parts of the steps among them. Returns how many this call changed."""
    check_by(by)
    with writing():
        unfinished = runs.filter(state__in=UNFINISHED, cancel_requested=False)
        ids = sorted(unfinished.values_list("pk", flat=True))
        return sum(_cancel(batch, by, error) for batch in batched(ids))


def _cancel(ids: list[int], by: str, error: str) -> int:
    unfinished = Run.objects.filter(pk__in=ids, finished_at=None, cancel_requested=False).order_by("pk")
    runs = list(locks.for_update(unfinished.only("task", "scheduled_for", "key", "state", "parts", "due_at")))
    pending, now = [run for run in runs if run.state == State.PENDING], utcnow()
    Run.objects.filter(pk__in=[run.pk for run in runs]).update(cancel_requested=True, cancelled_by=by)
    sentence = error or _("Cancelled before it started.")
    Run.objects.filter(pk__in=[run.pk for run in pending]).update(
        state=State.FAILED,
        reason=Reason.CANCELLED,
        error=sentence,
        finished_at=now,
        **NO_WAIT_REASON._asdict(),
    )
    notify(runs=[run.pk for run in runs if run.due_at or run.scheduled_for <= now + READ_AHEAD])
    _report_on_commit(pending, sentence)
    for step in runs:
        if step.parts:
            cancel_runs(step.part_runs(), by=by, error=error)
    return len(runs)


def _report_on_commit(runs: list[Run], error: str) -> None:
    names = dict(Task.objects.filter(pk__in={run.task_id for run in runs}).values_list("pk", "name"))
    ending = State.FAILED.value, Reason.CANCELLED.value, error
    events = [Event(run.pk, run.task_id, names.get(run.task_id, ""), *ending) for run in runs]
    transaction.on_commit(lambda: report(events), using=alias(), robust=True)
