"""The ended runs that may call for an alert. They are stored with the ending, so a kill loses none."""

from collections.abc import Iterable

from django_sched import conf
from django_sched.engine.events import Event
from django_sched.models import AlertCandidate
from django_sched.rules.states import Reason, State


def is_trouble(event: Event) -> bool:
    return event.reason == Reason.OVERLAP or (
        event.state == State.FAILED and event.reason != Reason.CANCELLED
    )


def enqueue(events: Iterable[Event]) -> None:
    """Call inside the transaction that ends the runs. It is safe to repeat, and successes cost no query."""
    rows = [
        AlertCandidate(event.run_id, event.task_id) for event in events if event.reason and is_trouble(event)
    ]
    if rows and conf.get().alerts:
        AlertCandidate.objects.bulk_create(rows, 5_000, ignore_conflicts=True)
