"""Each library's own tasks, to be used as actions."""

from celery import shared_task

from django_sched.remote.django_tasks import library
from tests.remote.celery import app


@app.task(bind=True)
def bound(self, value):
    return [self.name, value]


@shared_task
def shared(value):
    return ["shared", value]


@library.task(backend="db", queue_name="jobs", takes_context=True)
def with_context(context, value):
    return [context.task_result.task.name, value]


@library.task(backend="db", queue_name="jobs")
async def asynchronous(value):
    return ["asynchronous", value]
