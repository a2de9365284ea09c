"""Jobs of a site that has `AUTOCOMMIT` off."""

from django.contrib.auth.models import Group
from django.db import connection, transaction

STEPS = {
    "read": Group.objects.count,
    "write": lambda: Group.objects.create(name=f"group {Group.objects.count()}"),
    "commit": transaction.commit,
    "raw commit": lambda: connection.cursor().execute("COMMIT"),
    "rollback": transaction.rollback,
}


def take(*steps):
    for step in steps:
        STEPS[step]()
