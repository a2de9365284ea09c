"""Which version of the code is in charge while several run side by side.

The newest version that has a live scheduler is: its declarations are stored, and only its schedulers may
lead, because the others may lack its functions. When it has gone, the newest of the rest takes over, which
is how a rollback takes effect.
"""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from django.db import Error as DatabaseError

from django_sched import conf
from django_sched.declarations import Found, Locked, find, store
from django_sched.models import CodeVersion, Node, locks
from django_sched.models.database import writing
from django_sched.services.base import Service
from django_sched.services.holds import CHECK_EVERY, HoldWatcher

logger = logging.getLogger("django_sched")

POLL = 1.0
EAGER_POLL = 0.05


class Peer(NamedTuple):
    version: int | None
    sound: bool | None
    stored: bool | None
    silence: float
    leads: bool

    @property
    def rank(self) -> tuple[bool, int]:
        """One machine that cannot import a module must not take charge of those that can."""
        return bool(self.sound), self.version or 0


class VersionCoordinator(Service):
    """Stores this scheduler's declarations when it is their turn, and tells `permit` whether it may lead."""

    failure = "Declared tasks cannot be stored yet, and will be tried again."
    stop_timeout = 1.0

    def __init__(self, node: str, permit: Callable[[bool], None]) -> None:
        super().__init__("code versions")
        self._node, self._permit = node, permit
        self._lease = conf.get().lease.total_seconds()
        self._poll = min(POLL, self._lease / 4)
        self._found: Found | None = None
        self._has_stored = False
        self._problems: list[str] = []
        self._superseded_until = self._known_to_all_at = -math.inf
        self._last_check = time.monotonic()
        self._may_lead: bool | None = None
        self._hold = HoldWatcher()

    @property
    def is_sound(self) -> bool:
        """Whether every jobs module has been imported, and every declaration is valid."""
        return self._found is not None and not self._found.problems

    def check_for_copy(self) -> None:
        self._hold.next_check = -math.inf
        self.wake()

    def should_log(self, error: Exception) -> bool:
        return self._may_lead is None or super().should_log(error)

    def step(self) -> float | None:
        if self.stopping.is_set():
            return None
        with self.watchdog.watching():
            self._hold.look()  # first, so that a copy is on hold before anything is stored or permitted
        try:
            with self.watchdog.watching():
                may_lead = self._decide(peers := _peers())
        except DatabaseError:
            raise
        except Exception:
            self._tell(True)  # the tasks that are stored must still run
            raise
        if may_lead is None:
            return EAGER_POLL if self._may_lead is None else self._poll
        self._tell(may_lead)
        return CHECK_EVERY if may_lead and self._has_stored and len(peers) == 1 else self._poll

    def _decide(self, peers: dict[str, Peer]) -> bool | None:
        """Whether this scheduler may lead, or None if it is too soon to say."""
        if not (me := peers.get(self._node)):
            return None
        if not (self._found and me.version):
            self._register()
            return self._decide(_peers())
        if self._is_superseded(me, peers):
            return False
        if not me.stored:
            # Older code stands aside first, or it would start new tasks whose functions it lacks.
            others = [peer for peer in peers.values() if peer.version != me.version]
            if any(peer.leads or time.monotonic() < self._known_to_all_at for peer in others):
                return None
        # Also if this version is already stored: a task may have been deleted since, or a name freed.
        if not (me.stored and self._has_stored):
            with writing():
                locks.acquire("release")
                if self._is_superseded(me, _peers()):
                    return False
                problems = store(self._found)
                CodeVersion.objects.filter(stored=True).update(stored=False)
                CodeVersion.objects.filter(pk=me.version).update(stored=True)
            self._note(problems)
        return True

    def _register(self) -> None:
        # Jobs modules are imported only once the database answers, because they may query it.
        if not self._found:
            self._found = find()
            for problem in self._found.problems:
                logger.error("Declared tasks are left as they are: %s", problem)
        version, _new = CodeVersion.objects.get_or_create(
            digest=self._found.digest, defaults={"sound": not self._found.problems}
        )
        Node.objects.filter(pk=self._node).update(code_version=version)
        self._known_to_all_at = time.monotonic() + 1.5 * self._poll

    def _is_superseded(self, me: Peer, peers: dict[str, Peer]) -> bool:
        """Whether newer code runs, or did within a lease: its restart must not be taken for a rollback."""
        now = time.monotonic()
        if self._may_lead is False and now - self._last_check > self._lease / 2:
            self._superseded_until = now + self._lease  # we were away, and may have missed its heartbeats
        self._last_check = now
        if silences := [peer.silence for peer in peers.values() if peer.rank > me.rank]:
            self._superseded_until = now - min(silences) + self._lease
        return bool(silences) or now < self._superseded_until

    def _note(self, problems: list[str]) -> None:
        """Log the new problems. A task that a transaction has locked is tried again at each poll."""
        for problem in problems:
            if problem not in self._problems:
                logger.log(logging.WARNING if isinstance(problem, Locked) else logging.ERROR, "%s", problem)
        self._problems = problems
        self._has_stored = not any(isinstance(problem, Locked) for problem in problems)

    def _tell(self, may_lead: bool) -> None:
        if may_lead != self._may_lead and not self.stopping.is_set():
            if not may_lead:
                logger.info("Another scheduler has newer declarations; this one stands by while that runs.")
            self._may_lead = may_lead
            self._permit(may_lead)


def _peers() -> dict[str, Peer]:
    columns = ["pk", "code_version", "code_version__sound", "code_version__stored", "silence", "leads"]
    nodes = Node.objects.alive().filter(remote=False, stopping=False)
    return {row[0]: Peer(*row[1:]) for row in nodes.values_list(*columns)}
