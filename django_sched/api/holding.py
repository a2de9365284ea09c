"""Puts all scheduling on hold, and releases it."""

import logging
from functools import partial

from django.core.exceptions import ValidationError
from django.db import transaction

from django_sched.models import Fingerprint, Hold
from django_sched.models.command import notify
from django_sched.models.database import alias, utcnow, writing
from django_sched.models.fields import StorageCheck

logger = logging.getLogger("django_sched")


def hold(*, by: str = "", cause: str = "") -> Hold:
    """Let running jobs finish, and start or mail nothing else. A hold that exists is returned unchanged."""
    new = Hold(by=by, cause=cause, since=utcnow())
    new.clean_fields()
    for name in ("by", "cause"):
        if problem := StorageCheck().problem(getattr(new, name)):
            raise ValidationError({name: problem})
    with writing():
        if existing := Hold.lock().get(Hold.MAINTENANCE):
            return existing
        new.save()
        notify(tasks=[0])
    return new


def release(*, by: str = "") -> Hold | None:
    """End the hold that `hold` made, or else the one on a copy, which makes the copy this site's.

    Returns the hold that it ended, if there was one.
    """
    with writing():
        holds = Hold.lock()
        if ended := holds.get(Hold.MAINTENANCE) or holds.get(Hold.COPY):
            Hold.objects.filter(pk=ended.pk).delete()
            if ended.is_copy:
                Fingerprint.objects.all().delete()
            notify(tasks=[0])
            if by:
                transaction.on_commit(partial(logger.info, "%r has released the hold.", by), alias())
    return ended
