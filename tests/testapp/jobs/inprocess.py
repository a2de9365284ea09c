"""Jobs for the tests of `django_sched.testing`."""

from django.contrib.auth.models import Group
from django.db import connection, transaction

from django_sched import api


def fetch():
    raise ConnectionError("tests replace this")


def uses_fetch():
    return fetch()


def describes_its_run():
    run = api.current_run()
    run.progress(1, 2)
    return [run.task_name, run.scheduled_for.isoformat(), run.attempt, run.results]


async def copies_groups():
    async for group in Group.objects.all():
        await Group.objects.acreate(name=f"copy of {group.name}")
    return api.current_run().results


def writes_and_fails():
    with transaction.atomic(durable=True):
        Group.objects.create(name="in a block")
        transaction.on_commit(lambda: Group.objects.create(name="on commit"))
    raise ValueError("afterwards")


def bad_sql():
    connection.cursor().execute("SELECT * FROM no_such_table")


def duplicate_rows():
    Group.objects.create(name="twice")
    Group.objects.create(name="twice")
