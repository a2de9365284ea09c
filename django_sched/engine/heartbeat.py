"""When a process says that it is alive, and when it sweeps for what no command told it."""

import math
import time
from typing import Any

from django_sched import conf
from django_sched.db import Store

LONGEST_SWEEP = 2.5
"""Seconds between sweeps. Three cover every task, within the 10 s promised for edits that send no signal."""
LEASES_UNTIL_LOST = 3


class Heartbeat:
    """Times are on the monotonic clock."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.lease = conf.get().lease.total_seconds()
        self.has_peer = False
        """Whether another scheduler was alive at the last sweep."""
        self.has_sound_peer = False
        """Whether one of them could take over, and run jobs."""
        self.last_beat = self._last_sweep = -math.inf
        self._connected_since = -math.inf

    @property
    def next_sweep(self) -> float:
        return self._last_sweep + min(LONGEST_SWEEP, self.lease / 4)

    def reconnected(self) -> None:
        self._connected_since, self._last_sweep = time.monotonic(), -math.inf

    def beat(self, **status: Any) -> None:
        """`status` has fields of `Node`."""
        now = time.monotonic()
        if self.lease < now - self.last_beat < math.inf:  # we were frozen, and perhaps others were too
            self._connected_since = now
        self.store.lease.beat(**status)
        self.last_beat = now

    def look_for_peers(self) -> None:
        peers = self.store.lease.peers()
        self.has_peer = bool(peers)
        self.has_sound_peer = any(not (peer.problem or peer.stopping) for peer in peers)

    def swept(self) -> None:
        """Call at the end of a sweep, so that slow sweeps leave time for jobs."""
        self._last_sweep = time.monotonic()

    def abandoned_runs(self) -> list[int]:
        """The runs whose owners have gone silent. Silence counts only if we were connected all along."""
        now, silence = time.monotonic(), LEASES_UNTIL_LOST * self.lease
        if now - self._connected_since < silence or now - self.last_beat > self.lease:
            return []
        return self.store.runs.abandoned(silence)
