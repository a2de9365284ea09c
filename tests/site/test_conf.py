from dataclasses import fields
from datetime import timedelta

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db.utils import ConnectionHandler

from django_sched import conf
from django_sched.vendors import missing_sqlite_options

SAFE = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL;"}


def messages(code):
    return [each for each in checks.run_checks(tags=["django_sched"]) if each.id == f"django_sched.{code}"]


def test_every_setting_has_a_reader():
    assert {field.name.upper() for field in fields(conf.Settings)} == set(conf.READERS)


def test_no_setting_is_needed(settings):
    del settings.SCHED
    assert conf.read({}) == (conf.Settings(), [])
    assert messages("E001") == []


def test_settings_are_typed_and_follow_changes(settings):
    settings.SCHED = {"WORKERS": "3", "LEASE": "1m", "KEEP_RUNS": None, "GROUP_LIMITS": {"mail": 2}}
    assert conf.get() == conf.Settings(
        workers=3, lease=timedelta(minutes=1), keep_runs=None, group_limits={"mail": 2}
    )
    settings.SCHED = {"KILL_GRACE": timedelta(0)}
    assert conf.get() == conf.Settings(kill_grace=timedelta(0))


@pytest.mark.parametrize(
    ("sched", "words"),
    [
        ([], "must be a dict"),
        ({"workers": 2}, "Did you mean WORKERS?"),
        ({"WORKERS": 0}, 'SCHED["WORKERS"]: Use a whole number'),
        ({"WORKERS": True}, "whole number"),
        ({"KILL_GRACE": 5}, '"5s"'),
        ({"MIN_INTERVAL": "0"}, "above zero"),
        ({"LEASE": "10ms"}, "at least 1s"),
        ({"ALLOWED_ACTIONS": "shop.*"}, "list of patterns"),
        ({"GROUP_LIMITS": {"mail": -1}}, "whole number"),
        ({"EXECUTORS": {"far": "celery"}}, "Use a dict"),
        ({"EXECUTORS": {"many": {"BACKEND": "shared", "WORKERS": 2}}}, "Choose from: CONCURRENCY, THREADS"),
        ({"EXECUTORS": {"many": {"BACKEND": "shared", "THREADS": 0}}}, '"many", THREADS: Use a whole number'),
        ({"EXECUTORS": {"many": {"BACKEND": "shared", "CONCURRENCY": 10**9}}}, "at most 100000"),
        ({"EXECUTORS": {"default": {"BACKEND": "process"}}}, "Choose another name"),
        ({"START_METHOD": "fork"}, "forkserver"),
    ],
)
def test_a_bad_setting_is_an_error(settings, sched, words):
    settings.SCHED = sched
    [error] = messages("E001")
    assert error.is_serious()
    assert words in error.msg
    with pytest.raises(ImproperlyConfigured):
        conf.get()


class JobsRouter:
    def db_for_write(self, model, **hints):
        return "jobs" if model._meta.app_label == "django_sched" else None


@pytest.mark.parametrize(
    ("database", "warns"),
    [
        ({}, True),
        ({"OPTIONS": SAFE}, False),
        ({"NAME": ":memory:"}, False),
        ({"ENGINE": "django.db.backends.dummy"}, False),
    ],
)
def test_the_apps_own_sqlite_file_is_checked(settings, monkeypatch, tmp_path, database, warns):
    stock = {"ENGINE": "django.db.backends.sqlite3", "NAME": tmp_path / "db.sqlite3"}
    connections = ConnectionHandler({"default": stock, "jobs": stock | database})
    monkeypatch.setattr("django_sched.checks.connections", connections)
    settings.DATABASE_ROUTERS = [JobsRouter()]
    hints = [" ".join(warning.hint.split()) for warning in messages("W001")]
    assert hints == warns * [
        'Add to DATABASES["jobs"]["OPTIONS"]: '
        '"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL;",'
    ]


def test_only_the_missing_options_are_asked_for():
    assert missing_sqlite_options({**SAFE, "init_command": "pragma main.journal_mode = 'wal'"}) == []
    assert missing_sqlite_options(
        {"transaction_mode": "immediate", "init_command": "PRAGMA cache_size=9"}
    ) == ['"init_command": "PRAGMA journal_mode=WAL;PRAGMA cache_size=9",']
