"""Alerts through the real Apprise, to mocks of a webhook, Slack and PagerDuty on loopback."""

import json
import logging
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from apprise.plugins import pagerduty
from apprise.plugins.slack import NotifySlack
from django.views.debug import ExceptionReporter

from django_sched import api, conf, testing
from django_sched.checks import check_alert_urls, check_settings
from django_sched.models import Alert, Node, Task
from django_sched.models.database import DatabaseTime, utcnow
from django_sched.services import alerts, outbox
from django_sched.services.channels import channels
from tests.commands import sched
from tests.services.test_alerts import add_run, note
from tests.testapp.jobs import basic
from tests.waiting import ended, wait_for

SECRET = "s3cretT0ken"
SLACK = f"slack://T0000000/B0000000/{SECRET}"
PAGERDUTY = f"pagerduty://{SECRET}@apikey1234"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, name = self.server, self.path.split("/")[1]
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.tries.append(name)
        if name in server.hanging:
            server.released.wait()
        status = server.statuses.get(name, 200)
        if status == 200 and name not in server.hanging:
            server.taken.append((name, payload))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"ok")

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.tries, self.taken, self.statuses, self.hanging = [], [], {}, set()
        self.released = threading.Event()

    def hook(self, name):
        return f"json://127.0.0.1:{self.server_port}/{name}/{SECRET}"

    def got(self, name):
        return [payload for path, payload in self.taken if path == name]


@pytest.fixture
def server(db, monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(NotifySlack, "webhook_url", f"{address}/slack")
        monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, pagerduty.PagerDutyRegion.US, f"{address}/pager")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def use(settings):
    def use(*entries):
        settings.SCHED = {**settings.SCHED, "ALERT_URLS": list(entries)}

    settings.MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}  # Django 6.1
    return use


def add(name="nightly", **fields):
    return api.add("@manual", basic.fail, name=name, **fields)


def deliver():
    for channel in channels():
        outbox.deliver(channel)


def test_a_streak_reaches_each_channel_once_and_only_mail_has_the_error(server, use, mailoutbox):
    use(server.hook("hook"), SLACK, PAGERDUTY)
    task = add(alert_emails="a@example.com")
    for _failure in range(2):
        note(testing.run(task))
        deliver()
    note(add_run(task, "completed"))
    deliver()

    text = f"Failed: Run {task.runs.earliest('pk').pk} failed (error)."
    assert [(each["type"], each["title"], each["message"]) for each in server.got("hook")] == [
        ("failure", 'Task "nightly"', text),
        ("success", 'Task "nightly"', "Recovered: A run has completed again."),
    ]
    assert [each["attachments"][0]["text"][:7] for each in server.got("slack")] == ["Failed:", "Recover"]
    trigger, resolve = server.got("pager")
    assert (trigger["event_action"], resolve["event_action"]) == ("trigger", "resolve")
    assert trigger["dedup_key"] == resolve["dedup_key"]
    assert ["boom" in mail.body for mail in mailoutbox] == [True, False]
    assert "boom" not in str(server.taken)
    assert not Alert.objects.exists()


@pytest.mark.parametrize("kind", ["late", "run_failed"])
def test_a_single_alert_pages_by_itself_and_no_recovery_resolves_it(server, use, kind):
    use(PAGERDUTY)
    task = add()
    note(testing.run(task))
    deliver()
    note(add_run(task, "completed"))
    alerts.store([Alert(task=task, kind=kind, text="Why.", ongoing=None)])
    deliver()

    failure, recovery, single = server.got("pager")
    assert (recovery["event_action"], recovery["dedup_key"]) == ("resolve", failure["dedup_key"])
    assert (single["event_action"], single.get("dedup_key")) == ("trigger", None)


def test_djangos_error_reports_hide_the_urls(use):
    use(SLACK, {"URL": PAGERDUTY, "TAGS": ["a"]})
    report = ExceptionReporter(None, ValueError, ValueError(), None).get_traceback_text()
    assert "ALERT_URLS" in report
    assert SECRET not in report


def test_tags_choose_the_tasks(server, use):
    use({"URL": server.hook("some"), "TAGS": ["a", "b"]}, server.hook("all"))
    note(*(testing.run(add(name, tags=list(name))) for name in ("ab", "b", "c")))
    deliver()
    assert [each["title"] for each in server.got("some")] == ['Task "ab"', 'Task "b"']
    assert len(server.got("all")) == 3


def test_a_name_or_a_key_cannot_mention_a_channel(server, use):
    use(server.hook("hook"), SLACK, SLACK + "?format=markdown", SLACK + "?blocks=yes")
    task, words = add("<!channel> @everyone <at>all</at>"), "<@U123> @here"
    alerts.store([Alert(task=task, kind="late", text=words, ongoing=None)])
    deliver()
    assert len(server.taken) == 4
    assert not set("<>@") & set(json.dumps(server.taken))
    assert all("everyone" in str(payload) for payload in server.taken)


def test_many_failures_make_one_message_that_the_service_can_take(server, use):
    use(server.hook("hook"), PAGERDUTY)
    note(*(add_run(add(f"{number:x<200}"), "failed", "error") for number in range(30)))
    deliver()
    [summary], [page] = server.got("hook"), server.got("pager")
    assert (summary["title"], "And 10 more." in summary["message"]) == ("Scheduled tasks: 30 failed", True)
    assert page["payload"]["summary"].startswith("Scheduled tasks: 30 failed")
    assert len(page["payload"]["summary"]) <= 1024


def test_a_refusal_loses_nothing_repeats_nothing_and_shows_no_secret(server, use, caplog):
    use(server.hook("hook"), SLACK)
    caplog.set_level(logging.DEBUG)
    server.statuses["slack"] = 500
    note(testing.run(add()))
    deliver()
    assert "ALERT_URLS[1] (slack)" in caplog.text
    assert "error=500" in caplog.text
    assert SECRET not in caplog.text + str(list(Alert.objects.values())) + repr(conf.get())

    server.statuses.clear()
    use(server.hook("hook"), SLACK.replace(SECRET, "newToken"))
    deliver()
    assert (len(server.got("hook")), len(server.got("slack"))) == (1, 1)


def test_the_alerts_of_a_url_that_was_taken_out_are_dropped(server, use):
    use(server.hook("hook"), SLACK)
    note(testing.run(add()))
    use(SLACK)
    alerts.AlertService().step()
    deliver()
    assert (Alert.objects.count(), server.tries) == (1, ["slack"])


def test_a_scheduler_with_older_settings_leaves_a_new_urls_alerts_to_its_peer(server, use):
    use(server.hook("hook"))
    note(testing.run(add()))
    for name in ("old", "new"):
        Node.objects.create(pk=name, started_at=utcnow(), seen=DatabaseTime())
    use()
    alerts.AlertService().step()
    assert Alert.objects.count() == 1


def test_a_url_that_is_added_during_a_streak_hears_of_its_next_failure(server, use, mailoutbox):
    task = add(alert_emails="a@example.com")
    note(testing.run(task))
    use(server.hook("hook"))
    for _failure in range(2):
        note(testing.run(task))
        deliver()
    assert (len(server.got("hook")), len(mailoutbox)) == (1, 1)


def test_a_late_alert_does_not_wait_for_the_gap_but_its_retry_does(server, use, monkeypatch):
    monkeypatch.setattr(outbox, "SHORTEST_GAP", 300)
    use(server.hook("hook"))
    sender, task = outbox.Sender(channels()[1]), add()

    def tries_after(*kinds):
        alerts.store([Alert(task=task, kind=kind, text="Why.", ongoing=None) for kind in kinds])
        sender.expect()
        sender.step()
        return len(server.tries)

    assert [tries_after("run_failed"), tries_after("run_failed"), tries_after("late")] == [1, 1, 2]
    assert server.got("hook")[1]["message"] == "Run failed: Why.\nLate: Why."
    server.statuses["hook"] = 500
    assert [tries_after("late"), tries_after()] == [3, 3]


@pytest.mark.django_db(transaction=True)
def test_a_url_that_hangs_or_refuses_delays_no_other_and_no_job(server, runscheduler):
    server.hanging.add("hangs")
    server.statuses["refuses"] = 500
    urls = [server.hook("hangs") + "?rto=600", server.hook("refuses"), server.hook("works")]
    first, second = add("first"), add("second")
    scheduler = runscheduler(ALERT_URLS=urls)

    ended(api.run_now(first))
    wait_for(lambda: {"hangs", "refuses"} <= set(server.tries) and server.got("works"))
    assert ended(api.run_now(second)).state == "failed"
    wait_for(lambda: len(server.got("works")) == 2)
    assert server.tries.count("hangs") == 1

    server.statuses["hangs"] = 500
    server.released.set()
    wait_for(lambda: "ALERT_URLS[0]" in scheduler.log)
    server.hanging.clear()
    server.statuses.clear()
    wait_for(lambda: Alert.objects.filter(mailed=True).count() == 6)
    for name in ("hangs", "refuses", "works"):
        assert sorted(each["title"] for each in server.got(name)) == ['Task "first"', 'Task "second"']
    assert SECRET not in scheduler.log


@pytest.mark.django_db(transaction=True)
def test_a_real_scheduler_tells_a_url_of_a_missed_deadline(server, runscheduler):
    runscheduler(ALERT_URLS=[server.hook("hook")])
    api.run_now(api.add("@manual", basic.hang, name="slow", deadline="1s"))
    wait_for(lambda: server.got("hook") and not Alert.objects.exists())
    [late] = server.got("hook")
    assert re.fullmatch(r'Late: The run for .* Run \d+ of "slow" .*', late["message"])


@pytest.mark.parametrize(
    "value",
    [
        SLACK,
        [""],
        [None],
        [{"url": SLACK}],
        [{SLACK: ["a"]}],
        [{"URL": SLACK, "TAGS": []}],
        [{"URL": SLACK, "TAGS": None}],
        [{"URL": SLACK, "TAGS": "billing"}],
        [f"slak://{SECRET}"],
        [f"slack://{SECRET}"],
        [f"https://example.com/{SECRET}"],
        [SECRET],
    ],
)
def test_check_reports_a_bad_entry_without_printing_it(settings, caplog, value):
    caplog.set_level(logging.DEBUG)
    settings.SCHED = {"ALERT_URLS": value}
    [error] = check_settings() + check_alert_urls()
    assert "ALERT_URLS" in error.msg
    assert SECRET.lower() not in (str(error) + caplog.text).lower()


def test_check_sends_nothing_and_names_a_missing_extra(server, use, monkeypatch):
    use(server.hook("hook"), f"https://hooks.slack.com/services/T0000000/B0000000/{SECRET}")
    assert (check_alert_urls(), server.tries) == ([], [])
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert "[alerts]" in check_alert_urls()[0].msg


def test_sched_sends_a_test(server, use, settings, mailoutbox):
    assert sched("test-alert").code == 1
    settings.ADMINS = ["ops@example.com"]
    use(server.hook("hook"), {"URL": SLACK, "TAGS": ["a"]})
    server.statuses["slack"] = 403
    result = sched("test-alert")
    assert (result.code, result.out.count(": sent"), "403" in result.out) == (1, 2, True)
    assert SECRET not in result.out + result.err

    assert sched("test-alert", add(alert_emails="a@example.com").name).code == 0
    assert [mail.to for mail in mailoutbox] == [["ops@example.com"], ["a@example.com"]]
    assert server.got("hook")[1]["message"].startswith("Test: ")
    assert (Alert.objects.count(), Task.objects.count()) == (0, 1)


@pytest.mark.django_db(transaction=True)
def test_sentry_is_told_of_a_refusal_but_not_of_the_url(server, runscheduler, tmp_path):
    server.statuses["refuses"] = 500
    env = {"DJANGO_SETTINGS_MODULE": "tests.monitored_settings", "MONITORED_FOLDER": str(tmp_path)}
    runscheduler(env=env, ALERT_URLS=[server.hook("refuses")])
    api.run_now(add())
    events = tmp_path / "sentry"
    wait_for(lambda: events.exists() and events.read_text().count("Could not send") > 1)
    assert SECRET not in events.read_text()
