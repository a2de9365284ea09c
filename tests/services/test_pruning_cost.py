"""Listing the tasks to prune does not read every run. The database's own counters say how much it read."""

from datetime import timedelta

import pytest
from django.db import connections, transaction

from django_sched.models import Run, Task
from django_sched.models.database import alias
from django_sched.services import pruning
from tests.world import JOB, START

TASKS, RUNS_EACH = 40, 200


def work_of(call):
    """Its result, and the rows or index entries that it read. On SQLite, tens of steps stand for those."""
    connection = connections[alias()]
    steps = []

    def count():
        if connection.vendor == "sqlite":
            return len(steps)
        with connection.cursor() as cursor:
            if connection.vendor == "mysql":
                cursor.execute("SHOW SESSION STATUS LIKE 'Handler_read%'")
            else:
                cursor.execute(
                    "SELECT pg_stat_get_xact_tuples_returned(oid) FROM pg_class WHERE relname ~ 'sched_'"
                )
            return sum(int(row[-1]) for row in cursor.fetchall())

    if connection.vendor == "sqlite":
        connection.connection.set_progress_handler(lambda: steps.append(1), 10)
    try:
        before = count()
        return call(), count() - before
    finally:
        if connection.vendor == "sqlite":
            connection.connection.set_progress_handler(None, 0)


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_the_work_grows_with_the_tasks_and_not_with_their_runs():
    Task.objects.bulk_create(Task(name=f"{n}", schedule="@manual", action=JOB) for n in range(TASKS))
    task_ids = sorted(Task.objects.values_list("pk", flat=True))
    times = [START + timedelta(minutes=n) for n in range(RUNS_EACH)]
    Run.objects.bulk_create((Run(task_id=pk, scheduled_for=at) for pk in task_ids for at in times), 500)
    connection = connections[alias()]
    connection.cursor().execute(f"ANALYZE {'TABLE' * (connection.vendor == 'mysql')} {Run._meta.db_table}")

    with transaction.atomic(alias()):  # PostgreSQL counts within a transaction
        listed, work = work_of(lambda: list(pruning._tasks_with_runs()))

    assert listed == task_ids
    assert 0 < work < 10 * TASKS
