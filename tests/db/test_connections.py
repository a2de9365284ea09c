"""What the app assumes of drivers and servers, where their versions differ."""

from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
from django.db import OperationalError, connections, transaction

from django_sched import api
from django_sched.db import Store
from django_sched.db.session import Session
from django_sched.executors.wire import Waker
from django_sched.models import Run, Task
from django_sched.models.database import alias, utcnow, writing
from tests.editing.test_concurrent_edits import HAS_ROW_LOCKS, add, together

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def test_the_driver_is_left_no_notification_to_keep():
    """Beside calling its handlers, psycopg 3.2.4 to 3.2.9 keeps every notification for ever."""
    session, handled = Session(Store()), []
    session.connect(listen=True)
    try:
        driver = connections[alias()].connection
        if hasattr(driver, "add_notify_handler"):
            driver.add_notify_handler(handled.append)
        add("edited")
        assert session.wait(Waker(), 30, poll=True)
        assert not handled
        assert not getattr(driver, "_notifies_backlog", None)
    finally:
        session.close()


@pytest.fixture
def snapshot_isolation():
    """REPEATABLE READ in the settings, and on MariaDB with the default of 11.8."""
    connection = connections[alias()]
    level = {"mysql": "repeatable read", "postgresql": 3}.get(connection.vendor)
    connection.close()
    with mock.patch.dict(connection.settings_dict["OPTIONS"], {"isolation_level": level} if level else {}):
        connection.ensure_connection()
    if connection.vendor == "mysql" and connection.mysql_is_mariadb:
        connection.cursor().execute("SET innodb_snapshot_isolation = ON")
    yield
    connection.close()


def after_unseen_edit(edit):
    """In this transaction, read, let another connection make an edit, and make a second one."""
    Run.objects.exists()
    if HAS_ROW_LOCKS:
        together(partial(edit, 1))
    edit(2)


@pytest.mark.parametrize(
    "edit",
    [
        lambda n: add("a", priority=n),
        lambda n: api.remove("a") if n == 2 else add("a", priority=1),
        lambda n: api.run_at("a", utcnow().replace(year=2090 + n), key="same"),
        lambda n: add("b" if n == 1 else "c", after="a"),
        lambda n: api.add_calendar("office", closed=[f"2030-01-0{n}"]),
        lambda n: (api.hold if n == 1 else api.release)(),
        lambda n: Task.objects.filter(name="a").update(priority=n) if n == 1 else api.get_task("a").save(),
    ],
    ids=["add", "remove", "run_at", "edge", "calendar", "hold", "save"],
)
def test_our_own_transactions_are_not_failed_by_an_edit_that_comes_between(snapshot_isolation, edit):
    api.add_calendar("office")
    add("a", calendar="office"), add("b"), add("c")
    with writing():
        after_unseen_edit(edit)


def test_a_callers_transaction_is_not_rolled_back_in_silence(snapshot_isolation):
    add("a")
    refused = True
    with suppress(OperationalError), transaction.atomic(alias()):
        add("earlier")
        after_unseen_edit(lambda n: api.add_many([entry(name="a", priority=n), entry()]))
        refused = False
    assert Task.objects.filter(name="earlier").exists() != refused
    assert api.get_task("a").priority == (1 if refused else 2)


def entry(**fields):
    return {"schedule": "@daily", "action": "tests.testapp.jobs.basic.nothing", **fields}
