"""Whatever a job returns or prints can be stored."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import reduce

import pytest

from django_sched import limits
from django_sched.executors.messages import Output, result_json
from django_sched.models import Run, Task
from django_sched.text.results import ResultNotStored


def nested(depth):
    return reduce(lambda inner, _: [inner], range(depth), 0)


def stored(value):
    task = Task.objects.create(name="t", schedule="@manual", action="tests.testapp.jobs.pool.nothing")
    text = result_json(value, limits.RESULT_BYTES)
    assert len(text.encode()) <= limits.RESULT_BYTES
    Run.objects.create(task=task, scheduled_for=datetime.now(UTC), result=json.loads(text))
    return Run.objects.get().result


@pytest.mark.django_db(databases="__all__")
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"on": date(2027, 3, 1), "sum": Decimal("1.50")}, {"on": "2027-03-01", "sum": "1.50"}),
        ({"\0": "\ud800 😀"}, {"\ufffd": "\ufffd 😀"}),
        ("\\u0000 \\\0", "\\u0000 \\\ufffd"),
        (nested(30), nested(30)),
        ([[]] * 100, [[]] * 100),
        (False, False),
    ],
)
def test_results_are_kept(value, expected):
    assert stored(value) == expected


@pytest.mark.django_db(databases="__all__")
@pytest.mark.parametrize(
    ("value", "why"),
    [
        ({1, 2}, "not JSON"),
        ([float("nan")], "not JSON"),
        (10**5000, "not JSON"),
        ("é" * (limits.RESULT_BYTES // 2), "over 262144 bytes"),
        ("\ud800" * limits.RESULT_BYTES, "over 262144 bytes"),
        (nested(31), "nested"),
    ],
    ids=["set", "nan", "digits", "long", "long and invalid", "deep"],
)
def test_other_results_leave_a_note(value, why):
    with pytest.raises(ResultNotStored, match=why):
        stored(value)


@pytest.mark.parametrize("piece", [b"x", "€".encode(), b"\xff", b"\0"])
@pytest.mark.parametrize("count", [1000, 80_000, 100_000, limits.OUTPUT_BYTES, 1_000_000])
def test_output_is_cut_only_past_its_limit(piece, count):
    output = Output()
    output.add(piece * (count // 2))
    output.add(piece * (count // 2))
    whole = (piece * count).decode(errors="replace").replace("\0", "\ufffd")
    text = output.text()
    assert len(text.encode()) <= limits.OUTPUT_BYTES
    assert (text == whole) == (len(whole.encode()) <= limits.OUTPUT_BYTES) == ("[cut here" not in text)
