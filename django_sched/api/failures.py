"""The one-off runs that have failed for good, and that nobody has retried. Each is work that was not done."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Left

from django_sched import limits
from django_sched.api.reprocessing import retry
from django_sched.models import Run, Task
from django_sched.models.database import batched
from django_sched.rules.states import Reason, State, Trigger


class Failures(NamedTuple):
    """The runs of one task that failed in one way."""

    task: Task
    error: str
    """The class of their exception or, if they had none, their reason."""
    run_ids: list[int]
    """Newest first."""
    latest: datetime
    example: str
    """How the newest one's error begins."""


def unhandled(runs: QuerySet[Run], error: str | None = None) -> QuerySet[Run]:
    failed = runs.filter(state=State.FAILED, trigger=Trigger.ONE_OFF, part=None, superseded=False)
    if error is not None:
        failed = failed.filter(Q(error_class=error) | Q(error_class="", reason=error))
    same = {name: OuterRef(name) for name in ("task", "scheduled_for", "key")}
    later = Run.objects.filter(**same, attempt__gt=OuterRef("attempt"))
    return failed.exclude(reason=Reason.CANCELLED).filter(~Exists(later))


def grouped(task_id: int | None = None, error: str | None = None) -> tuple[list[Failures], bool]:
    """The newest `limits.FAILURES` of them, largest group first, and whether there are more."""
    runs = unhandled(Run.objects.all() if task_id is None else Run.objects.filter(task=task_id), error)
    newest = runs.order_by("-scheduled_for").values_list("pk", "task", "error_class", "reason")
    rows = list(newest[: limits.FAILURES + 1])
    groups = defaultdict[tuple[int, str], list[int]](list)
    for pk, task, error_class, reason in rows[: limits.FAILURES]:
        groups[task, error_class or reason].append(pk)

    errors = {ids[0]: name for (_task, name), ids in groups.items()}
    light: Any = Run.objects.select_related("task").only("scheduled_for", "task__name")
    found = []
    for batch in batched(list(errors)):
        for run in light.annotate(start=Left("error", 300)).filter(pk__in=batch):
            name, example = errors[run.pk], run.start.partition("\n")[0]
            found.append(Failures(run.task, name, groups[run.task_id, name], run.scheduled_for, example))
    return sorted(found, key=lambda each: (-len(each.run_ids), each.task.name)), len(rows) > limits.FAILURES


def retry_all(run_ids: Iterable[int], *, by: str) -> list[Run]:
    """Retry those of these runs that nobody has retried meanwhile, oldest first, and return them."""
    retried = []
    for batch in batched(sorted(run_ids)):
        for run in (
            unhandled(Run.objects.filter(pk__in=batch))
            .select_related("task")
            .only("task__name")
            .order_by("pk")
        ):
            with suppress(ValidationError):  # someone else was quicker
                retry(run, by=by)
                retried.append(run)
    return retried
