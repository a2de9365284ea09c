"""Jobs of a site that has `AUTOCOMMIT` off."""

from django.contrib.auth.models import Group
from django.db import connection, transaction

from django_sched import api

STEPS = {
    "read": Group.objects.count,
    "write": lambda: Group.objects.create(name=f"group {Group.objects.count()}"),
    "driver write": lambda: connection.connection.cursor().execute(
        "INSERT INTO auth_group (name) VALUES ('a')"
    ),
    "enqueue": lambda: api.run_at(take, "1h"),
    "commit": transaction.commit,
    "raw commit": lambda: connection.cursor().execute("COMMIT"),
    "rollback": transaction.rollback,
}


def take(*steps):
    for step in steps:
        STEPS[step]()
