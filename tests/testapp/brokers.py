"""A `django.tasks` back end whose queue a test can read, and Celery apps that must be refused."""

import threading
from importlib import import_module

import django
from celery import Celery

TASKS = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"


class ListBackend(import_module(f"{TASKS}.backends.base").BaseTaskBackend):
    """On the queue "stuck", it waits for `released`."""

    messages = []
    released = threading.Event()

    def enqueue(self, task, args, kwargs):
        if task.queue_name == "stuck":
            self.released.wait()
        else:
            self.messages.append((task.module_path, args, kwargs))


class InheritedBackend(import_module(f"{TASKS}.backends.immediate").ImmediateBackend):
    pass


usable = Celery(set_as_current=False, fixups=[], broker="filesystem://")
in_memory = Celery(set_as_current=False, fixups=[], broker="memory://")
eager = Celery(set_as_current=False, fixups=[], broker="filesystem://")
eager.conf.task_always_eager = True
