"""Two schedulers on one database. tests/faults has the slower and rarer faults."""

from django_sched import api
from django_sched.models import Node, Run
from tests.testapp.jobs import journal
from tests.waiting import ended, wait_for


def leads(process):
    return f":{process.pid}:" in str(Node.objects.leader())


def test_a_standby_takes_over_from_a_stopping_leader_without_overlapping_its_job(runscheduler, tmp_path):
    record, go = str(tmp_path / "journal"), tmp_path / "go"
    old = runscheduler(LEASE="1h")  # so that only a hand-over can move the lease
    task = api.add("@every 100ms", journal.work, args=[record], kwargs={"until": str(go)})
    [start] = wait_for(lambda: journal.read(record))
    new = runscheduler(LEASE="1h")
    assert "standing by" in new.log

    old.terminate()
    wait_for(lambda: leads(new) and "skipped (overlap)" in new.log)
    assert journal.read(record) == [start]
    go.touch()

    assert old.wait(30) == 0
    assert Run.objects.get(pk=start.run_id).state == "completed"
    wait_for(task.runs.filter(state="completed", owner__contains=f":{new.pid}:").exists)


def test_a_standby_takes_over_from_a_killed_leader_and_retries_its_run(runscheduler, tmp_path):
    record, go = str(tmp_path / "journal"), tmp_path / "go"
    old = runscheduler(LEASE="1s")
    task = api.add("@manual", journal.work, args=[record, 0, str(go)], retries=1, retry_delay="10ms")
    run = api.run_now(task)
    wait_for(lambda: journal.read(record))
    runscheduler(LEASE="1s")

    old.kill()
    assert ended(run).reason == "lost"
    go.touch()

    retry = ended(task.runs.get(attempt=2))
    assert retry.state == "completed"
    assert [entry[:2] for entry in journal.read(record)] == [
        ("start", run.pk),
        ("start", retry.pk),
        ("end", retry.pk),
    ]
