"""A caller's long transaction holds up only the keys that it uses."""

from datetime import timedelta

from django.db import transaction

from django_sched import api
from django_sched.models.database import alias
from tests.faults.conftest import on
from tests.testapp.jobs import journal
from tests.waiting import wait_for

SECOND = timedelta(seconds=1)


@on("postgresql", "mariadb", "mysql")
def test_other_keys_run_while_a_transaction_replaces_one_that_comes_due(site):
    site.start()
    task = api.add("@manual", journal.charge, args=[site.journal], lock="customer:{customer}")

    def run_at(when, key):
        return api.run_at(task, when, key=key, kwargs={"customer": 7, "trouble": ""})

    old, others = run_at(2 * SECOND, "slow"), [run_at(2 * SECOND, key) for key in range(3)]
    with transaction.atomic(alias()):
        new = run_at(0 * SECOND, "slow")
        wait_for(lambda: all(site.noted("end", run) for run in others))

    wait_for(lambda: site.noted("end", new))
    assert not site.noted("start", old)
    assert site.finish() == {}
