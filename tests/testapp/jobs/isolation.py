"""Jobs that change their process, and report what they found in it."""

import os
import signal

from django.contrib.auth.models import Group, Permission
from django.db import connection, transaction
from django.db.models import IntegerField
from django.db.models.functions import Pi


def change_process():
    os.environ["LEFT_BEHIND"] = "yes"
    os.umask(0o777)
    return os.getpid()


def read_process():
    return [os.getpid(), os.environ.get("LEFT_BEHIND"), os.umask(0o22) == 0o777]


def alarm_and_directory():
    found = [os.getpid(), signal.alarm(600), os.getcwd()]
    os.chdir("/")
    return found


def make_group(name, begin=False):
    if begin:
        connection.cursor().execute("BEGIN")
    Group.objects.create(name=name)


def commit_by_hand(commits_its_read):
    transaction.set_autocommit(False)
    make_group("committed")
    transaction.commit()
    count = Group.objects.count()
    if commits_its_read:
        transaction.commit()
    return count


def session():
    """In one of Django's own functions, because a connection that has run raw SQL is not kept."""
    function = {"postgresql": "pg_backend_pid()", "mysql": "CONNECTION_ID()", "sqlite": "0"}[
        connection.vendor
    ]
    ids = Permission.objects.values_list(Pi(template=function, output_field=IntegerField()), flat=True)
    return [os.getpid(), ids[0]]


def connect():
    Group.objects.exists()
    return os.getpid()


def connect_too():
    return connect()
