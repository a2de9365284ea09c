"""A project that reports to Sentry, mails its admins and receives the signals, all into files."""

import json
import logging
import os
from pathlib import Path

import django
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

from django_sched import signals
from tests.settings import *  # noqa: F403

FOLDER = Path(os.environ["MONITORED_FOLDER"])

ADMINS = ["ops@example.com"]
if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "tests.monitored_settings.SlowBackend"}}
else:
    EMAIL_BACKEND = "tests.monitored_settings.SlowBackend"


def append(name, value):
    with (FOLDER / name).open("a") as file:
        file.write(json.dumps(value) + "\n")


class SlowBackend:
    """A mail server that answers only once the file `answer` exists."""

    def __init__(self, **options):
        pass

    def send_messages(self, messages):
        from tests.waiting import wait_for

        append("attempts", len(messages))
        wait_for((FOLDER / "answer").exists)
        for message in messages:
            append("bodies", message.body)
            append("mail", message.subject)
        return len(messages)


class FileTransport(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            append("sentry", event)


def record_signal(run, **kwargs):
    append("signals", [run.pk, run.state])


sentry_sdk.init(
    dsn="http://key@127.0.0.1/1",
    transport=FileTransport,
    integrations=[LoggingIntegration(event_level=logging.ERROR)],
    auto_enabling_integrations=False,
)
signals.run_started.connect(record_signal)
signals.run_finished.connect(record_signal)
