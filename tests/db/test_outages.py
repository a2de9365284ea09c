"""`--wait` while the database is away."""

import pytest
from django.db import OperationalError, connections

from django_sched import api
from django_sched.models import Run
from django_sched.models.database import alias, utcnow
from tests.commands import sched
from tests.testapp.jobs import basic


class Outage:
    """Fails the first three queries after a run has been committed. The run completes meanwhile."""

    def __init__(self):
        self.left = None

    def __call__(self, execute, sql, params, many, context):
        if sql.startswith("INSERT") and Run._meta.db_table in sql:
            context["connection"].on_commit(lambda: setattr(self, "left", 3))
        if not self.left:
            return execute(sql, params, many, context)
        self.left -= 1
        if not self.left:
            Run.objects.update(state="completed", finished_at=utcnow(), output="done\n")
        raise OperationalError("the server has gone away")


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_wait_outlasts_an_outage_that_begins_as_soon_as_the_run_is_stored():
    api.add("@manual", basic.nothing, name="a")
    with connections[alias()].execute_wrapper(outage := Outage()):
        result = sched("run", "a", "--wait")

    assert (result.code, result.out, outage.left) == (0, "done\n", 0)
    assert "The database failed: the server has gone away" in result.err
