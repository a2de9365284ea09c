"""The audit finds each kind of violation in a history that is made to have it."""

from datetime import UTC, datetime, timedelta

import pytest

from django_sched.models import Run, Task
from tests.faults.audit import Audit
from tests.faults.soak.load import Probe
from tests.testapp.jobs.journal import Entry

SECOND = timedelta(seconds=1)
AT = datetime(2027, 1, 1, tzinfo=UTC)
IN_TURN = "start 1, end 1, start 2, end 2"


@pytest.mark.parametrize(
    ("found", "journal", "second_run"),
    [
        (set(), IN_TURN, {}),
        ({"doubled"}, f"{IN_TURN}, start 2, end 2", {}),
        ({"misreported"}, "start 1, end 1", {}),
        ({"misreported"}, IN_TURN, {"state": "skipped", "reason": "overlap"}),
        ({"unaccounted"}, IN_TURN, {"scheduled_for": AT + 2 * SECOND}),
        ({"unaccounted"}, IN_TURN, {"by_hand": True}),
        ({"misretried"}, IN_TURN, {"state": "failed", "reason": "lost"}),
        ({"stuck"}, IN_TURN, {"state": "running"}),
        ({"overlapped"}, "start 1, start 2, end 1, end 2", {}),
        (set(), "start 1, end 1, start 2, snooze 2, start 2, end 2", {"snoozes": 1}),
        ({"doubled"}, f"{IN_TURN}, start 2, snooze 2, start 2, end 2", {"snoozes": 1}),
        ({"misreported"}, IN_TURN, {"snoozes": 1}),
        (set(), "start 1, end 1", {"parts": 0}),
        ({"misreported"}, "start 1, end 1", {"parts": 2}),
        ({"premature"}, "start 2, end 2, start 1, end 1", {"used": [1]}),
    ],
)
def test_the_audit(db, found, journal, second_run):
    task = Task.objects.create(
        schedule="@every 1s", restarted_at=AT - SECOND, ends_at=AT + SECOND, retries=1, action="a.b"
    )
    for pk, fields in [(1, {"scheduled_for": AT}), (2, {"scheduled_for": AT + SECOND} | second_run)]:
        Run.objects.create(pk=pk, task=task, started_at=AT, **{"state": "completed"} | fields)

    assert set(Audit(entries(task, journal)).violations()) == found


@pytest.mark.parametrize(
    ("found", "journal", "runs"),
    [
        (set(), "start 1, start 2, end 1, end 2", [{"key": "a"}, {"key": "b"}]),
        ({"overlapped"}, "start 1, start 2, end 1, end 2", [{"key": "a"}, {"key": "a"}]),
        ({"overlapped"}, "start 1, start 2, end 1, end 2", [{"key": key, "lock": "l"} for key in "ab"]),
        ({"outdated"}, "start 2, end 2, start 1, end 1", [{"key": "a"}, {"key": "a"}]),
        ({"cut_short"}, "start 1", [{"key": "a", "state": "failed", "reason": "cancelled"}]),
        ({"too_fast"}, f"{IN_TURN}, start 3, end 3", [{"key": key} for key in "abc"]),
    ],
)
def test_the_audit_of_the_queue(db, settings, found, journal, runs):
    settings.SCHED = {"RATE_LIMITS": {"psp": "2/m"}}
    task = Task.objects.create(schedule="@manual", group="psp", action="a.b")
    for pk, fields in enumerate(runs, 1):
        fields = {"state": "completed", "trigger": "one_off", "scheduled_for": AT + pk * SECOND} | fields
        Run.objects.create(pk=pk, task=task, started_at=AT, **fields)

    assert set(Audit(entries(task, journal)).violations()) == found


def entries(task, journal):
    return [Entry(event, int(pk), f"{task.pk}/{pk}", 0) for event, pk in map(str.split, journal.split(","))]


def test_the_probe_counts_a_missed_occurrence_as_delayed_unless_an_outage_explains_it(db):
    task, due = Task.objects.create(schedule="@every 1s", action="a.b"), datetime(2020, 1, 1, tzinfo=UTC)
    Run.objects.create(task=task, scheduled_for=due, state="skipped", reason="missed", covers=5)
    Run.objects.create(task=task, scheduled_for=due + 5 * SECOND, started_at=due + 6 * SECOND)

    assert Probe(task).delays([]) == {due: 6 * SECOND, due + 5 * SECOND: SECOND}
    assert Probe(task).delays([(due + SECOND, due + 2 * SECOND)]) == {due + 5 * SECOND: SECOND}
