"""Holding and releasing, and which changes make a database a copy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.exceptions import ValidationError
from django.db import connections

from django_sched import api
from django_sched.models import Fingerprint, Hold
from django_sched.services import holds
from tests.commands import sched
from tests.testapp.jobs import basic


def test_nothing_starts_until_the_release_and_a_paused_task_stays_paused(world):
    task = world.add("a", "2 * * * *")
    world.add("paused", "2 * * * *", enabled=False)
    world.settle()
    api.hold()
    api.run_now(task)
    world.advance("3m")
    assert not world.starts

    api.release()
    world.instant["a"] = ""
    world.settle()
    assert {job.task_name for job in world.starts} == {"a"}


def test_the_first_hold_stands_and_one_release_ends_it(db):
    api.hold(by="ann", cause="Backup")

    assert sched("hold", "--cause", "Upgrade").out.endswith(", by ann. Backup\n")
    assert sched("release", "--json").json["released"]["by"] == "ann"
    assert sched("release") == (0, "Scheduling was not on hold.\n", "")


@pytest.mark.parametrize("options", [(), ("--wait", "--timeout", "1ms")])
def test_whoever_starts_a_run_is_told_of_the_hold(transactional_db, options):
    api.add("@manual", basic.nothing, name="a")
    api.hold(cause="Backup")
    assert "Backup" in sched("run", "a", *options).err


def test_people_who_hold_and_release_at_once_agree(transactional_db):
    def at_once(call):
        def one(name):
            try:
                return call(by=name)
            finally:
                connections.close_all()

        with ThreadPoolExecutor() as threads:
            return [hold.by for hold in threads.map(one, "abcd") if hold]

    assert at_once(api.hold) == [Hold.objects.get().by] * 4
    assert len(at_once(api.release)) == 1


@pytest.mark.parametrize("values", [{"by": "x" * 255}, {"cause": "\0"}])
def test_bad_text_holds_nothing(db, values):
    with pytest.raises(ValidationError):
        api.hold(**values)
    assert not Hold.objects.exists()


@pytest.fixture
def is_held(db, settings, monkeypatch):
    """Checks as a scheduler with this key and database does. Further keys are its fallbacks."""

    def is_held(key, database, *fallbacks):
        settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = key, fallbacks
        monkeypatch.setattr(holds, "database_identity", lambda: database)
        holds.hold_if_copy()
        holds.record()
        return Hold.objects.exists()

    assert not is_held("old", "primary")
    return is_held


@pytest.mark.parametrize(
    "schedulers",
    [
        ["old replica", "new replica"],
        ["new primary", "new replica"],
        ["new replica old"],
        ["new primary", "old primary", "new replica", "old replica"],
        ["new primary", "old replica", "new replica"],
    ],
    ids=", then ".join,
)
def test_one_change_at_a_time_makes_no_copy(is_held, schedulers):
    assert not any(is_held(*scheduler.split()) for scheduler in schedulers)


def test_a_key_that_production_has_given_up_does_not_hide_a_copy(is_held):
    Fingerprint.objects.update(seen=0)
    assert not is_held("new", "primary", "old")

    assert is_held("old", "laptop")


def test_a_release_adopts_a_copy(is_held):
    assert is_held("staging", "copy")
    assert api.release().is_copy

    assert not is_held("staging", "copy")
    assert is_held("old", "primary")


@pytest.mark.parametrize("steps", ["hold start release", "start hold release", "hold release start"])
def test_a_deploy_that_holds_and_releases_does_not_adopt_a_copy(is_held, steps):
    actions = {"hold": api.hold, "release": api.release, "start": lambda: is_held("staging", "copy")}
    for step in steps.split():
        actions[step]()

    assert Hold.objects.get().is_copy
    assert is_held("staging", "copy")


def test_a_release_that_leaves_a_copy_on_hold_says_so(is_held):
    api.hold(by="ann")
    assert is_held("staging", "copy")

    assert "a copy of another site's database" in sched("health").out
    assert "a copy of another site's database" in sched("release").err
    assert "this site's own" in sched("release").out
    assert not is_held("staging", "copy")


def test_a_project_without_a_key_is_not_held(is_held):
    assert not is_held("", "primary")
