import io
import logging
import re
import threading
from datetime import timedelta

import pytest

from django_sched import api, signals
from django_sched.engine.tick import Event
from django_sched.executors.messages import Job, Outcome
from django_sched.models.database import utcnow
from django_sched.services import reporting
from django_sched.services.reporting import ConsoleHandler, Reporter, logger
from tests.testapp.jobs import basic
from tests.waiting import wait_for


@pytest.fixture
def reporter(caplog):
    caplog.set_level(logging.INFO, logger.name)
    reporter, handlers = Reporter(), list(logger.handlers)
    reporter.start()
    yield reporter
    reporter.stop()
    logger.handlers = handlers


@pytest.fixture
def unblock(reporter):
    """The log is blocked until this event is set."""
    unblock, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: unblock.wait(30)
    logger.addHandler(handler)
    yield unblock
    unblock.set()


def completed(run_id, output=""):
    job = Job(utcnow(), None, run_id, 1, "a", 1, "job", "[]", "{}", "")
    outcome = Outcome(job, "", utcnow(), timedelta(seconds=2), output=output)
    return Event(run_id, 1, "a", "completed", outcome=outcome)


@pytest.mark.parametrize(("limit", "size"), [("MAX_QUEUED", 3), ("MAX_QUEUED_CHARACTERS", 5_000)])
def test_a_blocked_log_drops_what_does_not_fit_and_says_so(
    reporter, unblock, caplog, monkeypatch, limit, size
):
    monkeypatch.setattr(reporting, limit, size)
    for run_id in range(10):
        reporter.report([completed(run_id, "x" * 50_000)])
    unblock.set()
    reporter.stop()

    assert [record.run_id for record in caplog.records if hasattr(record, "run_id")] == [0, 1, 2]
    assert "7 log records were dropped" in caplog.text


def test_the_schedulers_threads_do_not_wait_for_a_blocked_log(reporter, unblock, caplog):
    thread = threading.Thread(target=logger.warning, args=["Hello."], name="django_sched loop")
    thread.start()
    thread.join(10)
    assert not thread.is_alive()

    unblock.set()
    reporter.stop()
    assert [(record.message, record.threadName) for record in caplog.records] == [("Hello.", thread.name)]


def test_a_blocked_receiver_does_not_hold_up_the_log(transactional_db, reporter, caplog, monkeypatch):
    monkeypatch.setattr(reporting, "MAX_QUEUED", 2)
    run, unblock = api.cancel(api.run_now(api.add("@manual", basic.nothing))), threading.Event()
    reporter.flush()
    caplog.clear()

    def receiver(**kwargs):
        unblock.wait(30)

    signals.run_finished.connect(receiver)
    for count in range(1, 6):
        reporter.report([completed(run.pk)._replace(task_id=run.task_id)])
        wait_for(lambda count=count: len(caplog.records) == count)
    unblock.set()
    wait_for(lambda: "were dropped" in caplog.text)
    signals.run_finished.disconnect(receiver)

    assert "3 signals were dropped" in caplog.text


def test_each_record_has_its_own_attributes(reporter, caplog):
    reporting.report([completed(1), Event(2, 1, "b", "running"), Event(3, 1, "c", "failed", "lost", "Gone.")])
    reporter.flush()

    assert [(r.levelname, r.message, r.task_name, hasattr(r, "duration")) for r in caplog.records] == [
        ("INFO", "'a' run 1 completed in 2 s", "a", True),
        ("INFO", "'b' run 2 started", "b", False),
        ("ERROR", "'c' run 3 failed (lost): Gone.", "c", False),
    ]


def test_a_projects_record_factory_sees_every_record(reporter):
    seen = []
    logging.setLogRecordFactory(lambda *args: seen.append(args) or logging.LogRecord(*args))
    try:
        reporting.report([completed(1), completed(2)])
    finally:
        logging.setLogRecordFactory(logging.LogRecord)

    assert len(seen) == 2


def test_the_console_escapes_what_its_encoding_lacks(reporter):
    written = io.BytesIO()
    logger.addHandler(ConsoleHandler(stream := io.TextIOWrapper(written, "ascii")))

    reporter.report([completed(1, "é"), completed(2)])

    wait_for(lambda: b"run 2" in written.getvalue())
    text = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} ", "", written.getvalue().decode(stream.encoding))
    assert text == "INFO 'a' run 1 completed in 2 s\n  | \\xe9\nINFO 'a' run 2 completed in 2 s\n"
