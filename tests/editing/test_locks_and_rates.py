"""A task's `lock` and the `RATE_LIMITS` setting, as they are typed."""

import pytest
from django.core.exceptions import ValidationError

from django_sched import actions, api, conf
from django_sched.models import Task
from django_sched.rules import locks
from tests.commands import sched

CHARGE = "tests.testapp.jobs.billing.charge"


@pytest.mark.parametrize(
    ("typed", "rate"), [("5/s", (5, 1)), ("100/m", (100, 60)), (" 10 / 2s", (10, 2)), ("3/hour", (3, 3600))]
)
def test_a_rate_is_a_count_and_a_period(typed, rate):
    assert conf.read({"RATE_LIMITS": {"psp": typed}})[0].rate_limits == {"psp": rate}


@pytest.mark.parametrize("typed", [5, "5", "0/s", "-1/s", "1.5/s", "5/0s", "5/", "5/2", "5/x", "s/5", None])
def test_a_bad_rate_fails_the_system_check(typed):
    [problem] = conf.read({"RATE_LIMITS": {"psp": typed}})[1]
    assert problem.startswith('SCHED["RATE_LIMITS"]: ')


@pytest.mark.parametrize(
    ("schedule", "lock", "cause"),
    [
        *(
            ("@manual", lock, "Braces hold")
            for lock in ["{", "a}", "{}", "{0}", "{{key}}", "{customer_id.__class__}", "{customer_id!r:>99}"]
        ),
        ("@manual", "customer_id", "write {customer_id}"),
        ("@manual", "{customer}", "has no parameter customer"),
        ("@daily", "{currency}", "needs currency among the task's keyword arguments"),
    ],
)
def test_a_bad_lock_is_refused(db, schedule, lock, cause):
    with pytest.raises(ValidationError) as refusal:
        api.add(schedule, CHARGE, kwargs={"customer_id": 1}, lock=lock)
    assert cause in refusal.value.message_dict["lock"][0]
    assert not Task.objects.exists()


def test_a_lock_may_name_the_key_a_stored_argument_or_the_item(db):
    source = api.add("@daily", CHARGE, kwargs={"customer_id": 1}, lock=" {customer_id}:{key} ")
    parts = api.add("@after", CHARGE, for_each=source, lock="customer:{customer_id}")
    assert source.lock == "{customer_id}:{key}"
    assert locks.fill(parts.lock, {}, "[0]", item=7) == "customer:7"


def test_one_value_gives_one_text_however_it_is_passed():
    charge = actions.resolve(CHARGE)
    calls = [([7], {}), (["7", "EUR"], {}), ([], {"customer_id": 7, "currency": "EUR"})]
    texts = {locks.fill("{customer_id} {currency}", charge.named_arguments(*call), "") for call in calls}
    assert texts == {"7 EUR"}
    with pytest.raises(ValidationError, match="needs a value for customer_id"):
        locks.fill("{customer_id}", {}, "")


def test_values_stay_text_and_stay_apart():
    values = ["{key}", "", "a\0", "a\n.", "\ud800", "x" * 300, "x" * 301, None, [1]]
    texts = [locks.fill("{value}", {"value": value}, "the key") for value in values]
    assert texts[0] == "{key}"
    assert len(set(texts)) == len(values)
    assert all(0 < len(text) <= 200 and text.isprintable() for text in texts)


def test_crontab_lines_that_share_a_lock_file_share_a_lock(db, tmp_path):
    lines = [
        "0 1 * * * flock '/tmp/{db}.lock' ./manage.py clearsessions",
        "0 2 * * * flock -n '/tmp/{db}.lock' ./manage.py clearsessions -v0",
        "0 3 * * * flock -n /tmp/own.lock ./manage.py clearsessions -v2",
        "0 4 * * * run-one ./manage.py clearsessions -v3",
        "0 5 * * * run-one ./manage.py clearsessions -v1",
    ]
    (path := tmp_path / "crontab").write_text("\n".join(lines))
    assert sched("import", "crontab", str(path)).code == 0
    stored = Task.objects.order_by("schedule")
    assert [task.lock for task in stored] == ["/tmp/(db).lock", "/tmp/(db).lock", "", "", ""]
    assert "waits while another task has the lock" in stored[1].description


def test_a_misspelt_group_is_named_with_the_setting_that_limits_it(db, settings, caplog):
    settings.SCHED = {**settings.SCHED, "RATE_LIMITS": {"payments": "5/s"}}
    api.add("@manual", CHARGE, group="paymnets")
    assert 'SCHED["RATE_LIMITS"] has no limit' in caplog.text
