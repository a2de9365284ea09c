"""A run whose writes are rolled back does not complete."""

from unittest import mock

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from django_sched.models.database import alias
from tests.executors.pools import DrivenPool

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.mark.parametrize("ending", ["return", "exit"])
def test_a_command_that_leaves_a_transaction_open_fails(ending):
    with DrivenPool(1) as pool:
        outcome = pool.run("", ending, action="manage:forgets_to_commit")
    assert outcome.reason == "error"
    assert "its changes were rolled back" in outcome.error
    assert not Group.objects.exists()


def test_without_autocommit_a_job_fails_exactly_if_it_leaves_a_write():
    def fails(*steps):
        outcome = pool.run("", *steps, action="tests.testapp.jobs.by_hand.take")
        assert not outcome.reason or "its changes were rolled back" in outcome.error
        return bool(outcome.reason)

    with mock.patch.dict(connection.settings_dict, AUTOCOMMIT=False, CONN_MAX_AGE=600), DrivenPool(1) as pool:
        assert not fails("read")
        if connection.vendor != "sqlite":  # whose driver commits each write, whatever the setting
            assert fails("write")
            assert fails("write", "read")
            assert fails("write", "commit", "write", "read")
            assert fails("read", "driver write")
            assert not fails("enqueue", "commit")
            assert fails("enqueue") == (alias() == connection.alias)
            assert not fails("write", "raw commit")
            assert fails("write", "raw commit", "read") == (connection.vendor == "mysql")  # it cannot tell
        assert not fails("write", "commit")
        assert not fails("read")
        assert not fails("write", "rollback", "read", "read")
