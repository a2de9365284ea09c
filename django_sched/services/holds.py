"""Puts all scheduling on hold: when a person asks, or when the database is a copy of another site's.

In a copy, such as a production dump on staging, both the SECRET_KEY and the database's identity differ from
those that schedulers have recorded. A fail-over or a key rotation changes only one, which is recorded too.
"""

import logging
import math
import secrets
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db import connections, transaction
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _

from django_sched.models import Fingerprint, Hold
from django_sched.models.command import notify
from django_sched.models.database import DatabaseTime, alias, utcnow, writing
from django_sched.models.fields import StorageCheck
from django_sched.vendors import vendor_of

logger = logging.getLogger("django_sched")

FORGET_AFTER = timedelta(minutes=10)
"""How long a key or an identity still counts as this site's once no scheduler uses it."""
CHECK_EVERY = 60.0
"""Seconds. It must be well below `FORGET_AFTER`."""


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


def hold_if_copy() -> None:
    """Put a copy on hold. Any other database is only read."""
    if _is_copy() and not Hold.objects.filter(pk=Hold.COPY).exists():
        with writing():
            if Hold.COPY not in Hold.lock() and _is_copy():  # it may just have been released
                cause = _(
                    "This is a copy of another site's database: both SECRET_KEY and the database have"
                    " changed. Pause what must not run here before you release it."
                )
                Hold.objects.create(pk=Hold.COPY, by="runscheduler", cause=cause, since=utcnow())
                notify(tasks=[0])


def record() -> None:
    """Note this scheduler's key and database as the site's own, unless the database is a copy."""
    key, identity = _keys()[0], database_identity()
    with writing():
        rows = list(Fingerprint.objects.all())
        if _has_foreign(rows, identity):
            return
        for salt in {row.salt for row in rows} or {secrets.token_hex(16)}:
            own = {"salt": salt, "key_hash": _hash(salt, key), "database_hash": _hash(salt, identity)}
            if not Fingerprint.objects.filter(**own).update(seen=DatabaseTime()):
                Fingerprint.objects.create(**own, seen=DatabaseTime())
        known = Fingerprint.objects.filter(pk__in=[row.pk for row in rows])
        known.filter(seen__lt=DatabaseTime() - FORGET_AFTER.total_seconds()).delete()


def database_identity() -> str:
    return ascii(vendor_of(connections[alias()]).identity())


def _is_copy() -> bool:
    return _has_foreign(list(Fingerprint.objects.all()), database_identity())


def _has_foreign(rows: list[Fingerprint], identity: str) -> bool:
    """Whether the rows of some site have neither one of our keys nor our database's identity."""
    ours = {
        row.salt
        for row in rows
        if row.database_hash == _hash(row.salt, identity)
        or any(row.key_hash == _hash(row.salt, key) for key in _keys())
    }
    return any(row.salt not in ours for row in rows)


def _keys() -> list[str | bytes]:
    with suppress(ImproperlyConfigured):  # a project that signs nothing needs no key
        return [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    return [""]


def _hash(salt: str, secret: str | bytes) -> str:
    return salted_hmac(salt, "django_sched fingerprint", secret, algorithm="sha256").hexdigest()


class HoldWatcher:
    """Looks for a copied database from time to time, and logs when a hold begins and ends."""

    def __init__(self) -> None:
        self.next_check = -math.inf
        """When to look for a copy again, on the monotonic clock."""
        self._logged: list[str] = []

    def look(self) -> None:
        holds = _descriptions()
        # Also after a release, which may have adopted a copy.
        if time.monotonic() >= self.next_check or (self._logged and not holds):
            hold_if_copy()
            record()
            self.next_check, holds = time.monotonic() + CHECK_EVERY, _descriptions()
        if holds and holds != self._logged:
            logger.warning("%s", " ".join(holds))
        elif self._logged and not holds:
            logger.info("The hold has been released.")
        self._logged = holds


def _descriptions() -> list[str]:
    return [hold.describe() for hold in Hold.objects.all()]
