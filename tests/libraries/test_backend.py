"""The `django.tasks` back end under a real scheduler, with nothing set up but its one setting."""

TASKS = """
    import os, time
    from django_tasks import task
    from django_sched import api

    @api.scheduled("@manual", timeout="1s")
    @task
    def hang(): time.sleep(600)

    @task
    def crash(): os._exit(3)
"""
LIBRARY = """
    import threading
    from django.db import connection
    from django.dispatch import receiver
    from django_tasks import signals, task

    @task(takes_context=True)
    async def _where(context, fails):
        assert not fails
        return context.task_result.id

    @receiver(signals.task_finished)
    def note(task_result, **kwargs):
        connection.cursor().execute("SELECT 1")
        with open("finished", "a") as file:
            print(task_result.id, task_result.status, file=file)
"""
SITE = """
import django
django.setup()
from library import _where
from store.tasks import crash, hang
from tests.waiting import wait_for

queues = [_where, _where.using(queue_name="shared")]
results = [each.enqueue(fails) for each in queues for fails in (0, 1)]
stopped = [hang.enqueue(), crash.enqueue()]
for result in results + stopped:
    wait_for(lambda: result.refresh() or result.is_finished, timeout=60)

assert [result.return_value for result in results[::2]] == [result.id for result in results[::2]]
kinds = [result.errors[0].exception_class.__name__ for result in results[1::2] + stopped]
assert kinds == ["AssertionError", "AssertionError", "TimeoutError", "RunFailed"], kinds
assert sorted(open("finished")) == sorted(f"{result.id} {result.status}\\n" for result in results)
"""


def test_tasks_run_on_either_executor_and_their_ends_can_be_read(project):
    setting = 'TASKS = {"default": {"BACKEND": "django_sched.backend.SchedBackend"}}\n'
    project.write({"config.py": setting, "store/tasks.py": TASKS, "library.py": LIBRARY})
    project.python("manage.py", "migrate")
    project.runscheduler()
    project.python("-c", SITE)
