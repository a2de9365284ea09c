from django_sched.remote.django_tasks import library
from tests.testapp.jobs import remote


@library.task(backend="ours", takes_context=True)
def where(context):
    return [remote.where()["worker"], context.attempt]
