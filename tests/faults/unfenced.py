"""Settings for a scheduler that never finds out that it has lost the lease."""

from django.db.backends.signals import connection_created
from django.dispatch import receiver

from tests.settings import *  # noqa: F403


@receiver(connection_created)
def remove_the_fence(**kwargs):
    from django_sched.db.lease import LeaseStore

    LeaseStore.renew = lambda self, batch: self.keep()
    if (keep := LeaseStore.keep).__name__ == "keep":
        LeaseStore.keep = lambda self: keep(self) or True
