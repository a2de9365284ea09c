"""Which occurrences a task has had, given its stored runs and its schedule. Pure."""

from bisect import bisect_right
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from django_sched.rules.states import UNFINISHED, State
from django_sched.rules.timelines import Timeline
from django_sched.rules.timing import ScheduleState


class RunSummary(NamedTuple):
    """What a dependent needs to know of a prerequisite's run."""

    id: int
    task_id: int
    scheduled_for: datetime
    attempt: int
    state: str
    reason: str = ""
    by_hand: bool = False
    covers_until: datetime | None = None
    interval_start: datetime | None = None
    is_manual: bool = False
    has_own_kwargs: bool = False

    @property
    def may_fail(self) -> bool:
        """Whether it has failed, or still can."""
        return self.state in (State.FAILED, *UNFINISHED)


class History(Timeline):
    """A task's occurrences: its scheduled runs, and its fire times where no run's interval holds them.

    Say that a task ran daily at 02:00, and was made hourly on Monday at 14:30. Its next run, at 15:00, stands
    for the time since 02:00. So its occurrences on Monday are 02:00, 15:00, 16:00 and so on. 03:00 is none,
    although the schedule now has it: no dependent waits for it, and no backfill makes it.

    The answers hold only for the period whose runs are given, with the nearest run on each side.
    """

    def __init__(
        self, timeline: Timeline, runs: Iterable[RunSummary], position: ScheduleState | None
    ) -> None:
        self.timeline, self.zone = timeline, timeline.zone
        starts: dict[datetime, datetime | None] = {}
        """Where the interval starts that ends at each time."""
        edges: list[datetime | None] = []
        if position and position.last_at and position.next_at:  # the coming run has its interval already
            starts[position.next_at] = position.last_at
        for run in runs:
            if not run.is_manual:
                starts[run.scheduled_for] = run.interval_start
                edges.append(run.covers_until)
        # Time that has no run, such as a pause, ends with an occurrence, so that a backfill can fill it all.
        others = [at for at in [*edges, *starts.values()] if at and at not in starts and timeline.latest(at)]
        self._starts = dict.fromkeys(others) | starts
        self._ends = sorted(self._starts)

    def latest(self, at: datetime) -> datetime | None:
        before, after = self._around(at)
        planned = self.timeline.latest(min(at, self._starts[after] or at) if after else at)
        return max(filter(None, [before, planned]), default=None)

    def next_after(self, at: datetime) -> datetime | None:
        after, planned = self._around(at)[1], self.timeline.next_after(at)
        if after and planned and planned <= (self._starts[after] or after):
            return planned
        return after or planned

    def _around(self, at: datetime) -> tuple[datetime | None, datetime | None]:
        """The last known occurrence at or before this time, and the first after it."""
        index = bisect_right(self._ends, at)
        return self._ends[index - 1] if index else None, next(iter(self._ends[index : index + 1]), None)
