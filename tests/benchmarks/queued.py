"""The job as a django.tasks task."""

from django_tasks import task

from tests.benchmarks import jobs


@task
def job(name, work):
    jobs.job(name, work)


@task
async def async_job(name, work):
    await jobs.async_job(name, work)
