"""What Sentry and OpenTelemetry get from a real scheduler. Both SDKs write to files here."""

import json
from collections import Counter

import pytest

from tests.waiting import wait_for

SENTRY = """
    import json, sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration

    class ToFile(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            with open("sent", "a") as file:
                for item in envelope.items:
                    if item.type in ("event", "check_in", "span"):
                        payload = json.loads(item.get_bytes())
                        for each in payload.get("items", [payload]):
                            print(json.dumps({"kind": item.type, **each}), file=file, flush=True)

    sentry_sdk.init("http://key@127.0.0.1/1", transport=ToFile, traces_sampler=lambda _: 1, integrations=%s)
    SCHED["MIDDLEWARE"] = ["django_sched.tracing.sentry.check_ins"]
"""
OPENTELEMETRY = """
    from opentelemetry import trace
    from opentelemetry.instrumentation.sqlite3 import SQLite3Instrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    exporter = ConsoleSpanExporter(out=open("sent", "a"), formatter=lambda span: span.to_json(None) + "\\n")
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    trace.set_tracer_provider(provider)
    SQLite3Instrumentor().instrument()
"""
JOBS = """
    import asyncio, os, time
    from django.db import connection
    from django_sched import api

    def query():
        connection.cursor().execute("SELECT 42")
        return ["a", "b"]
    async def part(item): ...
    def fail(): raise KeyError("sku")
    def hang(): time.sleep(600)
    async def hang_async(): await asyncio.sleep(600)
    def crash(): os._exit(3)
    def skip(): raise api.Skip("Nothing new.")
    def snooze():
        if not api.current_run().snoozes:
            raise api.Snooze("10ms")
"""
COMMAND = """
    from django.core.management import BaseCommand

    class Command(BaseCommand):
        def handle(self, **options): ...
"""
START = """
import django
django.setup()
from datetime import UTC, datetime
from django_sched import api
from django_sched.models import Run

def add(name, action, schedule="@manual", **options):
    return api.add(schedule, action if ":" in action else f"store.jobs.{action}", name=name, **options)

add("source", "query")
add("parts", "part", "@after", after="source", for_each="source", executor="shared")
add("last", "manage:tidy", "@after", after="parts")
add("fails", "fail"), add("crashes", "crash"), add("skips", "skip"), add("snoozes", "snooze")
add("hangs", "hang", timeout="1s", on_timeout="store.jobs.query")
add("hangs too", "hang_async", timeout="1s", executor="shared")
for name in ["source", "fails", "crashes", "skips", "snoozes", "hangs", "hangs too"]:
    api.run_now(name)
for name in ["fail", "snooze"]:
    task = add(f"nightly-{name}", name, "30 2 * * mon-fri", timezone="Europe/Paris", timeout="20m")
    Run.objects.create(task=task, scheduled_for=datetime.now(UTC), due_at=datetime.now(UTC))
"""
WAIT = """
import django
django.setup()
from django_sched.models import Run
from tests.waiting import wait_for
wait_for(Run.objects.filter(task__name="last", state="completed").exists, timeout=60)
wait_for(lambda: not Run.objects.filter(state__in=["pending", "running"]).exists(), timeout=60)
"""
OUTCOMES = {
    ("source", "completed"): 1,
    ("parts", "completed"): 2,
    ("last", "completed"): 1,
    ("fails", "failed"): 1,
    ("skips", "skipped"): 1,
    ("snoozes", "snoozed"): 1,
    ("snoozes", "completed"): 1,
    ("hangs", "interrupted"): 1,
    ("hangs (on_timeout)", "completed"): 1,
    ("hangs too", "interrupted"): 1,
    ("nightly-fail", "failed"): 1,
    ("nightly-snooze", "snoozed"): 1,
    ("nightly-snooze", "completed"): 1,
}


def run_everything(project, settings):
    """What the SDK has sent when the scheduler has stopped. Only the scheduler has the SDK."""
    project.write({"store/jobs.py": JOBS, "store/management/commands/tidy.py": COMMAND})
    project.write({"traced.py": "    from config import *\n" + settings})
    project.python("manage.py", "migrate")
    project.python("-c", START)
    project.env["DJANGO_SETTINGS_MODULE"] = "traced"
    scheduler = project.runscheduler()
    project.env["DJANGO_SETTINGS_MODULE"] = "config"
    project.python("-c", WAIT)
    wait_for(lambda: "'hangs too' run" in (project.folder / "log").read_text())
    scheduler.terminate()
    assert scheduler.wait(30) == 0
    return [json.loads(line) for line in (project.folder / "sent").read_text().splitlines()]


@pytest.mark.parametrize("integrations", ["[]", "[LoggingIntegration(event_level=40)]"])
def test_sentry_gets_a_span_for_each_run_and_an_issue_for_each_failure(project, integrations):
    sent = run_everything(project, SENTRY % integrations)
    spans, events, check_ins = (
        [each for each in sent if each["kind"] == kind] for kind in ("span", "event", "check_in")
    )

    roots = [span for span in spans if span["is_segment"]]
    outcomes = [
        (span["name"], span["attributes"].get("django_sched.outcome", {}).get("value")) for span in roots
    ]
    assert Counter(outcomes) == OUTCOMES
    assert len({span["trace_id"] for span in roots}) == len(roots)
    failed = {span["name"] for span in roots if span["status"] == "error"}
    assert failed == {"fails", "nightly-fail", "hangs", "hangs too"}
    by_name = {span["name"]: span for span in roots}
    assert by_name["source"]["span_id"] in [s["parent_span_id"] for s in spans if s["name"] == "SELECT 42"]

    by_task = {event["tags"]["django_sched.task"]: event for event in events}
    assert len(events) == len(by_task) == 5
    assert by_task["fails"]["exception"]["values"][0]["type"] == "KeyError"
    assert by_task["fails"]["contexts"]["trace"]["trace_id"] == by_name["fails"]["trace_id"]
    for name, reason in [("hangs", "timeout"), ("hangs too", "timeout"), ("crashes", "crashed")]:
        assert by_task[name]["fingerprint"] == ["django_sched", name, reason]
        assert by_task[name]["message"] == f'Task "{name}" failed ({reason})'

    assert len({each["check_in_id"] for each in check_ins}) == 2
    assert {(each["monitor_slug"], each["status"]) for each in check_ins} == {
        *[("nightly-fail", "in_progress"), ("nightly-fail", "error")],
        *[("nightly-snooze", "in_progress"), ("nightly-snooze", "ok")],
    }
    assert check_ins[0]["monitor_config"] == {
        "schedule": {"type": "crontab", "value": "30 2 * * 1-5"},
        "timezone": "Europe/Paris",
        "checkin_margin": 5,
        "max_runtime": 21,
    }


@pytest.mark.parametrize(
    "middleware", [[], ["contextlib.nullcontext"]], ids=["shared loop", "shared threads"]
)
def test_opentelemetry_gets_a_span_for_each_run_linked_to_its_prerequisites(project, middleware):
    spans = run_everything(project, f'{OPENTELEMETRY}    SCHED["MIDDLEWARE"] = {middleware}')
    roots = [span for span in spans if not span["parent_id"]]

    def ids(name):
        return {span["context"]["span_id"] for span in roots if span["name"] == name}

    def links(name):
        return [{link["context"]["span_id"] for link in s["links"]} for s in roots if s["name"] == name]

    assert (
        Counter((span["name"], span["attributes"].get("django_sched.outcome")) for span in roots) == OUTCOMES
    )
    failed = {span["name"] for span in roots if span["status"]["status_code"] == "ERROR"}
    assert failed == {"fails", "nightly-fail", "hangs", "hangs too"}
    kinds = {span["name"]: span["attributes"].get("error.type") for span in roots}
    assert {name for name, kind in kinds.items() if kind} == failed
    assert (kinds["fails"], kinds["hangs"]) == ("KeyError", "django_sched.runtime.context.Interrupted")
    assert ids("source") <= {span["parent_id"] for span in spans if span["name"] == "SELECT"}
    assert links("parts") == [ids("source")] * 2
    assert links("last") == [ids("parts")]


FLUSHED = """
    import threading
    from opentelemetry import _logs, metrics, trace
    from opentelemetry.sdk._logs import LoggerProvider
    from opentelemetry.sdk._logs.export import BatchLogRecordProcessor, ConsoleLogRecordExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    class Hung(SpanExporter):
        def export(self, spans): threading.Event().wait()

    def hang_spans():
        trace.set_tracer_provider(spans := TracerProvider(shutdown_on_exit=False))
        spans.add_span_processor(BatchSpanProcessor(Hung()))

    reader = PeriodicExportingMetricReader(ConsoleMetricExporter(out=open("metrics", "a")))
    metrics.set_meter_provider(MeterProvider([reader], shutdown_on_exit=False))
    _logs.set_logger_provider(logs := LoggerProvider(shutdown_on_exit=False))
    to_file = ConsoleLogRecordExporter(out=open("logs", "a"))
    logs.add_log_record_processor(BatchLogRecordProcessor(to_file, schedule_delay_millis=600_000))
    SCHED["KILL_GRACE"] = "3s"
"""
COUNTING = """
    import time
    from opentelemetry import _logs, metrics

    def count():
        metrics.get_meter("store").create_counter("orders_seen").add(1)
        _logs.get_logger("store").emit(body="halfway there")
        time.sleep(600)
"""


@pytest.mark.parametrize("spans", ["", "hang_spans()"], ids=["no spans", "an exporter that hangs"])
def test_a_timeout_sends_metrics_and_logs_and_waits_for_no_exporter(project, spans):
    project.write({"config.py": f"{FLUSHED}    {spans}\n", "store/jobs.py": COUNTING})
    script = """
        outcome = run("count", timeout=1)
        assert outcome.reason == "timeout" and "time.sleep(600)" in outcome.error, outcome
    """
    project.in_pool(script)
    assert "orders_seen" in (project.folder / "metrics").read_text()
    assert "halfway there" in (project.folder / "logs").read_text()
