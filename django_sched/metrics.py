"""Prometheus metrics, read from the database at each scrape, so that any web process can serve them."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import ImproperlyConfigured
from django.db import Error as DatabaseError
from django.db import transaction
from django.db.models import Case, Count, Exists, OuterRef, Q, QuerySet, Subquery, When
from django.http import HttpRequest, HttpResponse, HttpResponseForbidden
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from django_sched import conf, health, limits
from django_sched.models import Cursor, Run, Task
from django_sched.models.database import read_columns, utcnow
from django_sched.rules.states import UNFINISHED, State

try:
    from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest, registry
    from prometheus_client.core import GaugeMetricFamily
except ImportError as error:
    raise ImproperlyConfigured('Metrics need: pip install "django-runscheduler[prometheus]"') from error

RECENT = timedelta(hours=1)
PAST_AT = Q(schedule__istartswith="@at", cursor__next_at=None, cursor__last_at__isnull=False)


class Collector(registry.Collector):
    def describe(self) -> list[GaugeMetricFamily]:
        """Describe nothing. Without this method, registering the collector would query the database."""
        return []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = health.check()
        yield _gauge("healthy", "1 if the health check passes.", status.ok)
        try:
            yield from [*_totals(), *_by_task(), *_schedulers(status)]
        except DatabaseError:  # `healthy` is 0, and zeros for the rest would be untrue
            return


@login_not_required
@transaction.non_atomic_requests
@require_safe
@never_cache
def view(request: HttpRequest) -> HttpResponse:
    """Serve the metrics to a request that has the METRICS_TOKEN."""
    token = conf.get().metrics_token
    scheme, _space, given = request.headers.get("Authorization", "").partition(" ")
    if not (token and scheme.lower() == "bearer" and constant_time_compare(given.strip(), token)):
        text = 'Send SCHED["METRICS_TOKEN"] as "Authorization: Bearer TOKEN".\n'
        return HttpResponseForbidden(text, content_type="text/plain")
    own = CollectorRegistry()
    own.register(Collector())
    return HttpResponse(generate_latest(own), content_type=CONTENT_TYPE_LATEST)


def _gauge(name: str, text: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"django_sched_{name}", text, value)


def _family(name: str, text: str, labels: list[str], rows: Iterable[tuple[Any, ...]]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"django_sched_{name}", text, labels=labels)
    for *values, value in rows:
        if value is not None:
            family.add_metric([str(each) for each in values], value)
    return family


def _schedulers(status: health.Health) -> Iterator[GaugeMetricFamily]:
    yield _gauge("on_hold", "1 while scheduling is on hold.", bool(status.hold))
    yield _gauge("schedulers", "Live schedulers, standbys included.", status.schedulers)
    yield _gauge("workers", "The most jobs that the leader runs at once.", status.workers)
    yield _gauge("busy_workers", "Jobs that the leader is running.", status.busy_workers)
    yield _gauge("backlog", "Runs that lack only a worker, or room in their group.", status.backlog)
    yield _gauge("overdue_tasks", "Tasks that should have fired over a minute ago.", status.overdue_tasks)
    yield _gauge("overdue_seconds", "How late the most overdue task is.", status.overdue_seconds)
    yield _gauge(
        "longest_wait_seconds", "The longest current wait for a worker.", status.longest_wait_seconds
    )
    yield _gauge("set_aside_tasks", "Tasks whose rows cannot be read or written.", status.set_aside_tasks)
    yield _gauge(
        "schedulers_without_workers",
        "Schedulers that cannot start workers.",
        status.schedulers_without_workers,
    )
    yield _gauge("times_ahead", "Tasks, heartbeats and leases dated far in the future.", status.times_ahead)


def _totals() -> Iterator[GaugeMetricFamily]:
    enabled = dict(Task.objects.values_list("enabled").annotate(size=Count("*")))
    rows = [("enabled", enabled.get(True, 0)), ("paused", enabled.get(False, 0))]
    yield _family("tasks", "Tasks.", ["state"], rows)
    yield _gauge(
        "late_tasks", "Tasks that have missed their deadline.", health.late(Task.objects.all()).count()
    )
    omitted = max(0, _tasks_with_series().count() - limits.METRIC_TASKS)
    yield _gauge("tasks_omitted", "Tasks that have no series of their own, for lack of room.", omitted)

    rows = [(state, Run.objects.so_far().filter(state=state).count()) for state in UNFINISHED]
    yield _family("runs", "Runs whose time has come, and that have not ended.", ["state"], rows)
    recent = Run.objects.so_far().filter(scheduled_for__gte=utcnow() - RECENT)
    ended = (State.COMPLETED, State.FAILED, State.SKIPPED)
    rows = [(state, recent.filter(state=state).count()) for state in ended]
    yield _family("recent_runs", "Ended runs that were due in the last hour.", ["state"], rows)


def _tasks_with_series() -> QuerySet[Task]:
    """The enabled tasks, without the `@at` and `once` tasks that have completed."""
    completed = Exists(Run.objects.history().without_own_arguments().completed().filter(task=OuterRef("pk")))
    return Task.objects.filter(enabled=True).exclude(cursor__done=True).exclude(PAST_AT & completed)


def _readable(rows: QuerySet[Any], ids: Iterable[int], *columns: str) -> dict[int, Any]:
    found = read_columns(rows, list(ids), *columns)
    return {pk: row for pk, row in found if not isinstance(row, Exception)}


def _last_success() -> Case:
    """Each task's latest success, by id. Runs with their own arguments count as they do for its state."""
    runs = Run.objects.history().ended().filter(task=OuterRef("pk")).newest_first()
    plain = runs.without_own_arguments()
    of_plain, of_all = (Subquery(some.completed().values("pk")[:1]) for some in (plain, runs))
    return Case(When(Exists(plain), then=of_plain), default=of_all)


def _by_task() -> Iterator[GaugeMetricFamily]:
    # An `@at` task that failed comes last, so that however many there are, they displace no other.
    chosen = _tasks_with_series().order_by(Case(When(PAST_AT, then=1), default=0), "pk")
    ids = list(chosen.values_list("pk", flat=True)[: limits.METRIC_TASKS])
    tasks = (
        Task.objects.filter(pk__in=ids)
        .order_by("pk")
        .values_list("pk", "name", health.last_outcome("pk"), _last_success())
    )
    next_at = _readable(Cursor.objects.filter(next_at__isnull=False), ids, "next_at")
    wanted = {pk for task in tasks for pk in task[2:] if pk}
    runs = _readable(Run.objects.all(), wanted, "state", "finished_at", "duration")
    last = [(name, *runs[run_id]) for _, name, run_id, _ in tasks if run_id in runs]
    successes = [(name, *runs[run_id]) for _, name, _, run_id in tasks if run_id in runs]
    watched = Task.objects.filter(pk__in=ids).exclude(deadline="").order_by("pk")
    late = set(health.late(watched).values_list("pk", flat=True))
    series: dict[tuple[str, str], list[tuple[str, Any]]] = {
        ("task_failing", "1 if the task's latest ended run failed."): [
            (name, state == State.FAILED) for name, state, _, _ in last
        ],
        ("task_late", "1 if the task has missed its deadline, and has not completed since."): [
            (name, pk in late) for pk, name in watched.values_list("pk", "name")
        ],
        ("task_last_duration_seconds", "How long the task's latest ended run took."): [
            (name, duration.total_seconds()) for name, _, _, duration in last if duration is not None
        ],
        ("task_last_success_timestamp_seconds", "When the task last completed."): [
            (name, finished_at.timestamp()) for name, _, finished_at, _ in successes if finished_at
        ],
        ("task_next_run_timestamp_seconds", "When the task next fires."): [
            (name, at.timestamp()) for pk, name, _, _ in tasks for at in next_at.get(pk, ()) if at
        ],
    }
    for (name, text), rows in series.items():
        yield _family(name, text, ["task"], rows)
