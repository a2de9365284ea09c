"""Tasks outside a jobs module, so only code may enqueue them."""

import uuid
from importlib import import_module

import django

from django_sched import api

PACKAGE = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
task = import_module(PACKAGE).task
calls = []


@task
def echo(*args, **kwargs):
    calls.append(args)
    return args, kwargs


@task
async def double(n):
    return 2 * n


@task
def misbehave(how):
    if how == "skip":
        raise api.Skip("Nothing new.")
    if how == "snooze" and not api.current_run().snoozes:
        raise api.Snooze("1h")
    return {"uuid": uuid.uuid4(), "huge": "x" * 5_000_000, "snooze": "awake"}[how]


@task(takes_context=True)
def third_time(context):
    result = context.task_result
    calls.append((result.id, result.status, context.attempt, len(result.errors)))
    if context.attempt < 3:
        raise KeyError(context.attempt)
    return "lucky"


def plain(): ...


misnamed = task(plain)
