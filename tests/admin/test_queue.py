"""The queue's page, failed one-off runs, waking, and finding one customer's runs."""

import pytest

from django_sched import api, limits, testing
from django_sched.admin import queue
from django_sched.models import Run
from tests.admin.pages import add, scheduler, staff, url, visit
from tests.commands import sched

JOBS = "tests.testapp.jobs.waking"


@pytest.fixture
def clock(db):
    with testing.Clock() as clock:
        yield clock


@pytest.fixture
def failed(clock):
    """Three runs that failed in one way, one in another, one that was cancelled and one that completed."""
    task = api.add("@manual", f"{JOBS}.charge", name="charge")
    for number, amount in enumerate(["x", "y", "z", None, "5"]):
        api.run_at(task, "1s", kwargs={"amount": amount}, key=f"order {number}")
    api.cancel(api.run_at(task, "1s", key="order 9"))
    clock.advance("1m")
    return task


def listed(client, **query):
    return {run.key for run in client.get(url("run_changelist"), query).context["cl"].result_list}


def loads(client):
    return {row["task"].name: row for row in client.get(url("run_queue")).context["rows"]}


@pytest.mark.parametrize("page", [500, 3])
def test_the_queue_counts_each_tasks_runs(admin_client, monkeypatch, transactional_db, page):
    monkeypatch.setattr(queue, "PAGE", page)
    for name, due, later in [("few", 1, 1), ("many", 7, 2), ("later", 0, 4)]:
        task = add(name)
        with testing.Clock("2020-01-01"):
            for when in ["1s"] * due + ["2100-01-01"] * later:
                api.run_at(task, when)
    api.run_now("few")
    rows = loads(admin_client)
    counts = {name: (row["load"].due, row["load"].waiting) for name, row in rows.items()}
    assert counts == {"few": (2, 1), "many": (7, 2), "later": (0, 4)}
    assert (rows["many"]["held_by"], rows["later"]["held_by"]) == (["No scheduler"], [])
    scheduler()
    assert "No free worker" in visit(admin_client, "run_queue").words


def test_runs_that_wait_for_a_lock_are_counted_and_break_no_page(world, admin_client):
    task = world.add("sync", lock="shop")
    for _count in range(3):
        api.run_at(task, "1s")
    world.advance("1m")
    scheduler()
    row = loads(admin_client)["sync"]
    assert (row["load"].running, row["load"].due, row["held_by"]) == (1, 2, ["Locks"])
    assert "sync" in visit(admin_client, "task_changelist").links


@pytest.mark.parametrize("page", [200, 2])
def test_runs_that_wait_for_a_shared_lock_count_for_their_own_tasks(world, admin_client, monkeypatch, page):
    monkeypatch.setattr(queue, "PAGE", page)
    for name, lock, size in [
        ("holds", "shop", 1),
        ("sync", "shop", 1),
        ("mail", "shop", 3),
        ("pay", "till", 2),
    ]:
        task = world.add(name, lock=lock)
        for _count in range(size):
            api.run_at(task, "1s")
        world.advance("1m")
    assert set(Run.objects.filter(state="pending").values_list("lane", flat=True)) == {
        "lock:shop",
        "lock:till",
    }
    scheduler()
    due = {name: (row["load"].due, row["held_by"]) for name, row in loads(admin_client).items()}
    assert due == {"holds": (0, []), "sync": (1, ["Locks"]), "mail": (3, ["Locks"]), "pay": (1, ["Locks"])}
    tasks = visit(admin_client, "task_changelist")
    assert "Waiting longest: sync, due 3 min ago" in tasks.links
    waiting = {task.name for task in tasks.response.context["cl"].result_list if task.status.next_at}
    assert waiting == {"sync", "mail", "pay"}
    monkeypatch.setattr(queue, "LOCK_PAGES", 0)
    assert "Waiting longest: sync" in visit(admin_client, "task_changelist").words


def test_a_count_that_stops_says_so(admin_client, monkeypatch):
    monkeypatch.setattr(queue, "PAGE", 2)
    monkeypatch.setattr(queue, "COUNTED", 3)
    task = add("many")
    for _count in range(5):
        api.run_at(task, "3d")
    assert "Waiting3+" in visit(admin_client, "run_queue").words


def test_the_queue_charts_the_last_hour(admin_client, failed, clock):
    assert "1 completed, 4 failed" in visit(admin_client, "run_queue").words
    clock.advance("1h")
    assert "none has ended in the last hour" in visit(admin_client, "run_queue").words


def test_failures_are_grouped_and_retried_together(admin_client, failed, clock):
    page = visit(admin_client, "run_failures")
    groups = [group for group, _query in page.response.context["rows"]]
    assert [(group.error, len(group.run_ids)) for group in groups] == [
        ("builtins.ValueError", 3),
        ("builtins.TypeError", 1),
    ]
    assert listed(admin_client, task=failed.pk, error="builtins.TypeError") == {"order 3"}

    question = visit(admin_client, "run_retry_failures", task=failed.pk, error="builtins.ValueError")
    assert "Retry 3 runs?" in question.words
    api.retry(groups[0].run_ids[0])  # by someone else
    api.run_at(failed, "1s", kwargs={"amount": "new"})  # which the question did not show
    after = question.press("Yes, retry")
    assert "Retried 2 runs." in after.words
    assert "ValueError" not in after.words
    assert sorted(run.kwargs["amount"] for run in clock.advance("1m")) == ["new", "x", "y", "z"]


def test_retrying_failures_needs_run_task(failed):
    viewer = staff("view_run")
    assert "Retry" not in visit(viewer, "run_failures").links
    assert viewer.post(url("run_retry_failures"), {"shown": failed.runs.first().pk}).status_code == 403
    assert staff("view_task").get(url("run_queue")).status_code == 403


def test_sched_lists_and_retries_failures(failed, monkeypatch):
    assert [len(group["run_ids"]) for group in sched("failures", "--json").json] == [3, 1]
    assert "invalid literal" in sched("failures", "charge").out
    monkeypatch.setattr(limits, "FAILURES", 2)
    result = sched("failures", "--error", "builtins.ValueError", "--retry")
    assert ("Retried 2 runs." in result.out, "only the newest 2" in result.err) == (True, True)
    assert Run.objects.filter(attempt=2).count() == 2


def test_cancelled_runs_are_not_listed_as_failed(admin_client, failed):
    assert listed(admin_client, state__exact="failed") == {f"order {number}" for number in range(4)}
    assert listed(admin_client, state__exact="cancelled", q="order") == {"order 9"}


def test_the_list_marks_a_failure_that_was_mended(admin_client, clock):
    api.run_now(api.add("@manual", f"{JOBS}.fail_once", retries=1, retry_delay="1m"))
    clock.advance()
    assert "Retried: see attempt 2" in visit(admin_client, "run_changelist", state__exact="failed").words
    clock.advance("5m")
    assert "Mended by attempt 2" in visit(admin_client, "run_changelist", state__exact="failed").words


def test_one_customers_runs_are_found(admin_client, clock):
    charge = api.add("@manual", f"{JOBS}.charge", name="charge", lock="payer:{amount}")
    first = api.run_at(charge, "1s", kwargs={"amount": 7}, key="customer 7/invoice 1")
    api.run_at(charge, "1s", kwargs={"amount": 70}, key="customer 70/invoice 1")
    api.run_at(add("remind"), "3d", key="customer 7/reminder")
    api.run_at(add("report", tags=["tenant:7"]), "1s", key="monthly")
    clock.advance("1m")
    assert listed(admin_client, q="customer 7/") == {"customer 7/invoice 1", "customer 7/reminder"}
    assert listed(admin_client, q="payer:7") == listed(admin_client, q=first.pk) == {first.key}
    assert listed(admin_client, q="tenant:7") == {"monthly"}
    assert listed(admin_client, q="remind") == listed(admin_client, q="9" * 30) == set()
    tasks = admin_client.get(url("task_changelist"), {"q": "tenant:7"}).context["cl"].result_list
    assert [task.name for task in tasks] == ["report"]


def test_a_snoozed_run_is_woken_with_a_value(admin_client, clock):
    run = api.run_now(api.add("@manual", f"{JOBS}.wait"))
    clock.advance()
    question, stale = (visit(admin_client, "run_change", run).follow("Wake") for _count in range(2))
    assert "Waiting for a yes." in question.words
    assert "This is not JSON" in question.press("Wake", value="yes").words
    assert "Wake" not in question.press("Wake", value="false").links
    assert "someone else had woken it" in stale.press("Wake", value="true").words
    assert [each.result for each in clock.advance()] == [[False, "admin"]]
    assert staff("view_run").get(url("run_wake", run)).status_code == 403


def test_sched_wakes_a_run(clock):
    run = api.run_now(api.add("@manual", f"{JOBS}.wait"))
    clock.advance()
    assert "is not JSON" in sched("wake", run.pk, "--value", "yes").err
    assert [sched("wake", run.pk, "--value", '"yes"').code for _count in range(2)] == [0, 1]
    assert clock.advance()[0].result[0] == "yes"
