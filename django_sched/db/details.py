"""The queries behind `current_run()`, which a job makes from its worker."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from django.db.models import QuerySet
from django.utils.translation import gettext as _

from django_sched.db import Store
from django_sched.db.dependencies import DependencyResolver
from django_sched.models import Dependency, Run, Task
from django_sched.models.database import batched, utcnow
from django_sched.rules.states import Needs, State
from django_sched.text.results import Marker, ResultNotStored, marker_text

T = TypeVar("T")

Ending = tuple[str, str, Any, str]
"""A state, a reason, a result and an error. For a result that was not stored, the exception to raise."""


class RunDetails(NamedTuple):
    run_id: int
    task_id: int
    scheduled_for: datetime

    def checked(self, query: "Callable[[RunDetails], T]", key: str, attempt: int) -> T:
        """Make a query, and raise if the run has gone. A fail-over may have given its id to another run."""
        answer = query(self)
        same = Run.objects.filter(
            task=self.task_id, scheduled_for=self.scheduled_for, key=key, attempt=attempt
        )
        if not same.filter(pk=self.run_id).exists():
            raise Run.DoesNotExist(f"Run {self.run_id} is no longer in the database.")
        return answer

    def run(self) -> Run:
        return Run.objects.get(pk=self.run_id)

    def task(self) -> Task:
        return Task.objects.get(pk=self.task_id)

    def interval(self) -> tuple[datetime | None, datetime]:
        if start := Run.objects.filter(pk=self.run_id).values_list("interval_start", flat=True).first():
            return start, self.scheduled_for
        return DependencyResolver(Store(), utcnow()).interval(self.task_id, self.scheduled_for)

    def last_success(self) -> datetime | None:
        completed = Run.objects.without_own_arguments().completed()
        earlier = completed.filter(task=self.task_id, scheduled_for__lt=self.scheduled_for)
        return earlier.order_by("-scheduled_for").values_list("scheduled_for", flat=True).first()

    def woken(self, call: int) -> tuple[Any, str] | None:
        """The value and the name of the wake for this call of the job."""
        wakes = Run.objects.values_list("wakes", flat=True).get(pk=self.run_id) or ()
        return next(((wake["value"], wake["by"]) for wake in wakes if wake["call"] == call), None)

    def prerequisites(self) -> dict[str, Ending | None]:
        """By task name. None for a prerequisite that has no run for this one."""
        edges = Dependency.objects.filter(task=self.task_id).order_by("pk")
        used, runs = self._used(), defaultdict(list)
        found = _runs(used, Run.objects.select_related("task").defer("output", "args", "kwargs", "used"))
        for run in found:
            runs[run.task.name].append(run)
        # A list from which runs were pruned would have its results in the wrong places.
        is_whole = used is not None and len(found) == len(used)
        needs = dict(edges.values_list("prerequisite__name", "needs"))
        endings: dict[str, Ending | None] = {}
        for name in [*needs, *runs]:
            needs_all = needs.get(name) == Needs.ALL
            is_known = is_whole if needs_all else bool(runs[name])
            endings[name] = _ending(runs[name], needs_all) if is_known else None
        return endings

    def input_traces(self, limit: int) -> list[str]:
        """The `traceparent` of each prerequisite's run. For a fan-out, those of its parts."""
        traces: list[str] = []
        for run in _runs(self._used(), Run.objects.only("task", "scheduled_for", "key", "parts", "trace")):
            if run.parts:
                traces += run.part_runs().exclude(trace="").values_list("trace", flat=True)[:limit]
            elif run.trace:
                traces.append(run.trace)
            if len(traces) >= limit:
                break
        return traces[:limit]

    def _used(self) -> list[int] | None:
        """The ids of this run's inputs, oldest first. A skipped stretch is there for each occurrence."""
        return Run.objects.filter(pk=self.run_id).values_list("used", flat=True).first()


def _runs(ids: list[int] | None, runs: QuerySet[Run]) -> list[Run]:
    found = {run.pk: run for batch in batched(ids or [], 500) for run in runs.filter(pk__in=batch)}
    return [found[pk] for pk in ids or [] if pk in found]


def _ending(runs: list[Run], needs_all: bool) -> Ending:
    """Several runs count as one that ended as the first to fail did, or else as the first not to complete."""
    if not runs:
        return State.COMPLETED.value, "", [], ""
    worst = min(runs, key=lambda run: (run.state != State.FAILED, run.state == State.COMPLETED))
    try:
        result = [_result(run) for run in runs] if needs_all else _result(runs[-1])
    except ResultNotStored as error:
        result = error
    return worst.state, worst.reason, result, worst.error


def _result(run: Run) -> Any:
    if run.parts is None:
        return run.result
    results = [part.result for part in run.part_runs().only("result")]
    if len(results) < run.parts and run.state == State.COMPLETED:
        raise ResultNotStored(run.pk, Marker(marker_text(_("some of its parts have been deleted"))))
    return results
