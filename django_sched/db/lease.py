"""The right to schedule, and the heartbeat. Both go by the database's clock."""

from typing import Any

from django.db.models import Q

from django_sched import conf
from django_sched.db.sql import Sql, WriteBatch
from django_sched.models import Lease, Node
from django_sched.models.database import DatabaseTime, pks, utcnow

RENEW = """UPDATE {lease} SET expires = {now} + %s, commits = %s
    WHERE name = %s AND holder = %s AND commits >= %s"""
AHEAD_SECONDS = 30
"""A lease that lasts this much longer than it could was written by a clock that has been set back since."""


class LeaseStore:
    def __init__(self, sql: Sql, owner: str) -> None:
        self.sql, self.owner = sql, owner
        self.seconds = conf.get().lease.total_seconds()
        self.started_at = utcnow()
        self._commits = 0

    def renew(self, batch: WriteBatch) -> None:
        """The fence: the batch fails unless we hold the lease, and nobody can take it until the commit.

        It fails too if the database has forgotten our last commit, as after a fail-over or a restore. The ids
        that the leader remembers may then belong to other rows.
        """
        batch.update_one("renew", RENEW, self._renewal())

    def keep(self) -> bool:
        """Renew the lease, and return whether we still held it."""
        return self.sql.execute(RENEW, self._renewal()) == 1

    def committed(self) -> None:
        """Call after each transaction in which the lease was taken or renewed."""
        self._commits += 1

    def acquire(self) -> bool:
        """Take the lease if it is ours, has expired, or was written by a clock that was ahead."""
        now = DatabaseTime()
        vacant = Q(holder=self.owner) | Q(expires__lt=now) | Q(expires__gt=now + self.seconds + AHEAD_SECONDS)
        lease = Lease.objects.filter(name=Lease.SCHEDULER)
        # Read first, so that a standby does not wait for the row that the leader locks in every tick.
        if lease.exclude(vacant).exists():
            return False
        if not lease.exists():
            Lease.objects.bulk_create([Lease(name=Lease.SCHEDULER)], ignore_conflicts=True)
        if not lease.select_for_update(skip_locked=self.sql.can_skip_locked).values_list("pk"):
            return False  # its holder is in the middle of a tick
        ours = {"holder": self.owner, "expires": now + self.seconds, "commits": self._commits + 1}
        return bool(lease.filter(vacant).update(**ours))

    def release(self) -> None:
        Lease.objects.filter(name=Lease.SCHEDULER, holder=self.owner).update(holder="", expires=0)

    def beat(self, **status: Any) -> None:
        """Say that this process is alive. The arguments are fields of `Node`."""
        if self.sql.locked(Node, [self.owner]):  # the beat is left out, and jobs go on
            return
        if not Node.objects.filter(pk=self.owner).update(seen=DatabaseTime(), **status):
            Node.objects.create(id=self.owner, started_at=self.started_at, seen=DatabaseTime(), **status)

    def places_of_jobs(self) -> dict[int, tuple[str, str]]:
        """By run id, the group and lock of each limited job that a live process had at its last beat."""
        reported = Node.objects.alive().values_list("groups", flat=True)
        return {int(pk): (group, lock) for jobs in reported for pk, (group, lock) in (jobs or {}).items()}

    def peers(self) -> list[Any]:
        """The other live schedulers. Also mends heartbeats that were written by a clock that was ahead."""
        others = Node.objects.alive().exclude(pk=self.owner)
        if ahead := pks(others.filter(seen__gt=DatabaseTime() + self.seconds)):
            Node.objects.filter(pk__in=ahead).update(seen=DatabaseTime())
        return list(others.filter(remote=False).values_list("stopping", "problem", named=True))

    def leave(self) -> None:
        Node.objects.filter(pk=self.owner).delete()

    def _renewal(self) -> list[Any]:
        return [self.seconds, self._commits + 1, Lease.SCHEDULER, self.owner, self._commits]
