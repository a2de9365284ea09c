"""Celery: the task that its workers run, and how it is sent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from celery import Celery, shared_task
from celery.app.utils import find_app
from django.core.exceptions import ImproperlyConfigured
from django.utils.translation import gettext as _

TASK_NAME = "django_sched.run"
# For Redis and for AMQP. Without them, a broker that vanishes mid-message is waited for indefinitely.
TIMEOUTS = {"socket_connect_timeout": 10, "socket_timeout": 30, "read_timeout": 30, "write_timeout": 30}


@shared_task(name=TASK_NAME, ignore_result=True)  # type: ignore[untyped-decorator]
def run(run_id: int) -> None:
    from django_sched.remote.receiver import receive  # web processes import this module too

    receive(run_id)


class CeleryBackend:
    def __init__(self, app: str = "", queue: str | None = None) -> None:
        # Celery's "current app" belongs to one thread. In any other it is a blank app, aimed at localhost.
        if not app:
            raise ImproperlyConfigured(_('Set "APP" to what follows `celery -A`, such as "mysite".'))
        self.app, self.queue = find_app(app, imp=import_module), queue
        if not isinstance(self.app, Celery):
            raise ImproperlyConfigured(_("%s is not a Celery app.") % app)
        if self.app.conf.task_always_eager:
            raise ImproperlyConfigured(
                _("Celery's task_always_eager is on, so no worker would run the jobs.")
            )
        if self.app.connection_for_write().transport_cls == "memory":
            raise ImproperlyConfigured(_("Celery's broker is in memory, where no worker can reach it."))

    @contextmanager
    def connect(self) -> Iterator[Callable[[int], object]]:
        options = {**TIMEOUTS, **self.app.conf.broker_transport_options}
        with self.app.connection_for_write(transport_options=options) as connection:
            # Once for each address of a broker that has several. The caller does the waiting.
            connection.ensure_connection(max_retries=len(connection.alt), interval_start=0, interval_step=0)
            yield lambda run_id: self.app.send_task(
                TASK_NAME, [run_id], queue=self.queue, connection=connection, ignore_result=True, retry=False
            )
