"""The queries behind `current_run()`, which a job makes from its worker."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from django.db.models import QuerySet

from django_sched.db import Store
from django_sched.db.pipelines import Pipelines
from django_sched.models import Dependency, Run, Task
from django_sched.models.database import batched, utcnow
from django_sched.models.latest import for_the_task
from django_sched.rules.states import Needs, State
from django_sched.text.results import ResultNotStored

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
        return Pipelines(Store(), utcnow()).interval(self.task_id, self.scheduled_for)

    def last_success(self) -> datetime | None:
        completed = Run.objects.filter(task=self.task_id, key="", state=State.COMPLETED)
        earlier = for_the_task(completed).filter(scheduled_for__lt=self.scheduled_for)
        return earlier.order_by("-scheduled_for").values_list("scheduled_for", flat=True).first()

    def prerequisites(self) -> dict[str, Ending | None]:
        """By task name. None for a prerequisite that has no run for this one."""
        edges = Dependency.objects.filter(task=self.task_id).order_by("pk")
        needs = dict(edges.values_list("prerequisite__name", "needs"))
        runs = defaultdict(list)
        for run in self._inputs(Run.objects.select_related("task").defer("output", "args", "kwargs", "used")):
            runs[run.task.name].append(run)
        return {name: _ending(runs[name], needs.get(name) == Needs.ALL) for name in [*needs, *runs]}

    def input_traces(self, limit: int) -> list[str]:
        """The `traceparent` of each prerequisite's run. For a fan-out, those of its parts."""
        traces: list[str] = []
        for run in self._inputs(Run.objects.only("task", "scheduled_for", "key", "parts", "trace")):
            if run.parts:
                traces += run.part_runs().exclude(trace="").values_list("trace", flat=True)[:limit]
            elif run.trace:
                traces.append(run.trace)
            if len(traces) >= limit:
                break
        return traces[:limit]

    def _inputs(self, runs: QuerySet[Run]) -> list[Run]:
        """The runs that this one used, oldest first."""
        used = Run.objects.filter(pk=self.run_id).values_list("used", flat=True).first() or []
        found = [run for batch in batched(used, 500) for run in runs.filter(pk__in=batch)]
        return sorted(found, key=lambda run: (run.scheduled_for, run.pk))


def _ending(runs: list[Run], needs_all: bool) -> Ending | None:
    """Several runs count as one that ended as the first to fail did, or else as the first not to complete."""
    if not runs:
        return None
    worst = min(runs, key=lambda run: (run.state != State.FAILED, run.state == State.COMPLETED))
    try:
        result = [_result(run) for run in runs] if needs_all else _result(runs[-1])
    except ResultNotStored as error:
        result = error
    return worst.state, worst.reason, result, worst.error


def _result(run: Run) -> Any:
    return run.result if run.parts is None else [part.result for part in run.part_runs().only("result")]
