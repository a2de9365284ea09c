"""Finds the runs that wait as only rows, a page at a time, so that memory is flat however many wait.

Each pending run with a key is in a lane (`rules.rows.lane_name`), and an index orders it by `ready_at`.
The backlog keeps a place in each lane, and reads on from there when that time has come and the lane's runs in
memory are few. Rows commit out of order, so a place is set back whenever a row may lie before it: when a site
announces a run, when the engine stores one, and when a survey finds a lane's first row.
"""

from collections import deque
from collections.abc import Container, Iterable
from datetime import datetime, timedelta

from django_sched.db.runs import WaitingRows
from django_sched.engine.run_queue import RunQueue
from django_sched.models.command import COVERED, QUIET
from django_sched.rules.heap import IndexedHeap
from django_sched.rules.rows import LOCK_LANE, read_lane

PAGE = 500
MOST_IN_ALL = 20_000
"""The lanes' pages shrink so that about this many runs are in memory, but each lane keeps a few."""
FOUND_PER_LOOK, LANES_PER_LOOK = 2_500, 50
NEWEST = 50
LOOK_AGAIN = QUIET + timedelta(milliseconds=5)


class Backlog:
    def __init__(self, rows: WaitingRows, queue: RunQueue) -> None:
        self._rows, self._queue = rows, queue
        self._places: dict[str, tuple[datetime, int]] = {}
        """For each lane that may have unread rows, the `ready_at` and id after which they come."""
        self._times = IndexedHeap[str, datetime]()
        """The lanes among those that are not known to be full."""
        self._again = deque[tuple[datetime, str, datetime]]()
        self._paused: set[int] = set()
        self._crowded: set[str] = set()
        self.needs_survey = True

    # Setting places back.

    def rewind(self, lane: str, at: datetime) -> None:
        """The lane has a row at this time."""
        if lane.startswith(LOCK_LANE):
            self._queue.check_lock(lane.removeprefix(LOCK_LANE))
        else:
            place = self._places[lane] = min((at, 0), self._places.get(lane, (at, 0)))
            self._times.put(lane, place[0])

    def announced(self, runs: Iterable[tuple[str, datetime]], now: datetime) -> None:
        """A site has committed these. It says nothing of those that follow in the next moment."""
        for lane, at in runs:
            self.rewind(lane, at - COVERED)
            self._again.append((now + LOOK_AGAIN, lane, at - COVERED))

    def survey(self) -> None:
        self.needs_survey = False
        for lane, at in self._rows.lanes():
            self.rewind(lane, at)

    def pause(self, task_id: int) -> None:
        self._paused.add(task_id)

    def resume(self, task_id: int) -> None:
        if task_id in self._paused:
            self._paused.remove(task_id)
            self.needs_survey = True

    def crowded(self, lane: str) -> None:
        """Its runs are finding their locks taken. A million of them must not hide a new run from us."""
        self._crowded.add(lane)

    # Reading on.

    def next_time(self) -> datetime | None:
        for lane in self._queue.take_shortened_lanes():
            if lane in self._places and self._has_room(lane):
                self._times.put(lane, self._places[lane][0])
        again = self._again[0][0] if self._again else None
        return min(filter(None, [self._times.first_key(), again]), default=None)

    def look(self, now: datetime, set_aside: Container[int]) -> dict[int, list[int]]:
        """By task, the ids of some runs that are due and not in memory."""
        while self._again and self._again[0][0] <= now:
            self.rewind(*self._again.popleft()[1:])
        found: dict[int, list[int]] = {}
        self.next_time()
        for _count in range(LANES_PER_LOOK):
            at = self._times.first_key()
            if not at or at > now or sum(map(len, found.values())) >= FOUND_PER_LOOK:
                break
            task_id, waits_if_paused = read_lane(lane := self._times.pop())
            if task_id in set_aside or (waits_if_paused and task_id in self._paused):
                del self._places[lane]  # the survey finds it again
            elif self._has_room(lane):
                found.setdefault(task_id, []).extend(self._read_page(lane, now))
        return {task_id: run_ids for task_id, run_ids in found.items() if run_ids}

    def _read_page(self, lane: str, now: datetime) -> list[int]:
        page = self._page()
        rows = self._rows.after(lane, *self._places.pop(lane), page)
        run_ids = [run_id for at, run_id in rows if at <= now]
        if later := rows[len(run_ids) :]:
            self.rewind(lane, later[0][0])
        elif len(rows) == page:
            self._places[lane] = rows[-1]
            self._queue.lane_shortened(lane)  # to be looked at again once this page is in memory
            if lane in self._crowded:
                run_ids += self._rows.newest(lane, now, NEWEST)
        self._crowded.discard(lane)
        return [run_id for run_id in dict.fromkeys(run_ids) if run_id not in self._queue.runs]

    def _page(self) -> int:
        return min(max(MOST_IN_ALL // (self._queue.lanes + 1), 2), PAGE)

    def _has_room(self, lane: str) -> bool:
        if lane in self._crowded and len(self._queue.runs) > MOST_IN_ALL:
            return False  # each run that it passes over may bring in an older one with the same lock
        return self._queue.waiting_in(lane) <= self._page() // 2
