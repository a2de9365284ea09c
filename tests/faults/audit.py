"""Compares the stored runs with the jobs' own journal. Each check yields the violations that it finds."""

import time
from collections import Counter, defaultdict
from datetime import timedelta

from django_sched import conf
from django_sched.models import Run, Task
from django_sched.models.database import utcnow
from django_sched.rules.states import RETRYABLE

NO_START = ("overlap", "missed", "disabled", "prerequisite_failed", "prerequisite_missing", "wait_timeout")
START_SPREAD = 1.5
"""Seconds by which a busy machine can delay one job's first line more than another's."""


def identity(run, attempts_later=0):
    return run.task_id, run.scheduled_for, run.key, run.attempt + attempts_later


class Audit:
    """`deleted` has the ids of deleted tasks, and `clock_steps` the periods in which the clock was wrong."""

    def __init__(self, entries, deleted=(), clock_steps=()):
        self.all_entries, self.clock_steps = entries, clock_steps
        self.entries = entries = [entry for entry in entries if entry.task_id not in deleted]
        self.runs = {run.pk: run for run in Run.objects.defer("output", "error", "result").order_by("pk")}
        completed = (run for run in self.runs.values() if run.state == "completed")
        self.completed = {(run.task_id, run.scheduled_for, run.key): run.pk for run in completed}
        self.tasks = Task.objects.in_bulk()
        self.starts = {entry.run_id: line for line, entry in enumerate(entries) if entry.event == "start"}
        self.ends = {entry.run_id: line for line, entry in enumerate(entries) if entry.event == "end"}

    def violations(self):
        checks = (self.doubled, self.misreported, self.unaccounted, self.misretried, self.stuck)
        checks += (self.overlapped, self.premature, self.outdated, self.cut_short, self.too_fast)
        found = {check.__name__: list(check())[:5] for check in checks}
        return {name: examples for name, examples in found.items() if examples}

    def doubled(self):
        """An attempt has one row, and starts once, and once more for each snooze."""
        starts = [entry for entry in self.entries if entry.event == "start"]
        snoozes = {
            entry.attempt: self.runs[entry.run_id].snoozes for entry in starts if entry.run_id in self.runs
        }
        started = Counter(entry.attempt for entry in self.all_entries if entry.event == "start")
        stored = Counter(identity(run) for run in self.runs.values())
        return (key for key, count in (started + stored).items() if count > 1 + snoozes.get(key, 0))

    def misreported(self):
        snoozes = Counter(entry.run_id for entry in self.entries if entry.event == "snooze")
        for pk in self.starts:
            run = self.runs.get(pk)
            if not run and self.clock_steps and snoozes[pk] and pk not in self.ends:
                continue  # it was pending when the clock went back, and is made again at its real time
            if not run or not (run.started_at or run.snoozes) or run.reason in NO_START:
                yield pk, "started, and its row does not say so"
        for pk, run in self.runs.items():
            if run.parts is not None:
                if run.state == "completed" and len(self._completed_parts(run)) != run.parts:
                    yield pk, "has parts that did not complete, and its row says that they did"
            elif (run.state == "completed" or run.reason == "error") and pk not in self.ends:
                yield pk, "did not reach its end, and its row says that it did"
            elif run.state == "completed" and run.snoozes != snoozes[pk]:
                yield pk, "did not snooze as often as its row says"

    def _completed_parts(self, step):
        keys = ((step.task_id, step.scheduled_for, f"{step.key}[{part}]") for part in range(step.parts))
        return [self.completed[key] for key in keys if key in self.completed]

    def unaccounted(self):
        """The rows of an `@every` task cover each of its occurrences once, up to its end if it has one.

        Across a step of the clock the rows need not join up, and those left in the future do not count.
        """
        rows = defaultdict(list)
        for run in self.runs.values():
            if run.attempt == 1 and not run.by_hand and not run.key and not self._is_left_ahead(run):
                rows[run.task_id].append(run)
        for task in self.tasks.values():
            if interval := task.timing.parse().interval:
                expected = task.restarted_at + interval
                if task.starts_at:  # it sets the phase, even if it had passed
                    expected = max(task.starts_at, expected - (expected - task.starts_at) % interval)
                for run in sorted(rows[task.pk], key=lambda run: run.scheduled_for):
                    last = run.covers_until or run.scheduled_for
                    if any(begin <= run.scheduled_for <= end for begin, end in self.clock_steps):
                        expected = run.scheduled_for
                    if (run.scheduled_for, last) != (expected, expected + (run.covers - 1) * interval):
                        yield task.name, expected, run.pk
                    expected = last + interval
                if task.ends_at and expected <= task.ends_at:
                    yield task.name, expected, None

    def misretried(self):
        """Every failure with a retry left has one, and nothing else does."""
        owed = {
            identity(run, attempts_later=1)
            for run in self.runs.values()
            if run.reason in RETRYABLE
            and run.attempt <= self.tasks[run.task_id].retries
            and not (run.superseded or run.cancel_requested)
        }
        made = {identity(run) for run in self.runs.values() if run.attempt > 1}
        return owed ^ made

    def stuck(self):
        """An occurrence that was made while the clock was ahead may wait for its real time."""
        for pk, run in self.runs.items():
            if not run.has_ended and not (run.state == "pending" and self._is_left_ahead(run)):
                row = Run.objects.filter(pk=pk).values().first() or {}
                yield self.tasks[run.task_id].name, {name: str(value) for name, value in row.items() if value}

    def _is_left_ahead(self, run):
        return bool(self.clock_steps) and run.scheduled_for > utcnow()

    def overlapped(self):
        """No two jobs share a turn, a key or a lock. A lost run is exempt: its owner may have been frozen."""
        busy = {}
        for event, pk, *_ in self.entries:
            if (run := self.runs.get(pk)) and pk in self.ends and run.reason != "lost":
                takes_turns = run.key or self.tasks[run.task_id].overlap != "allow"
                for place in filter(None, [takes_turns and (run.task_id, run.key), run.lock]):
                    if event == "start" and (other := busy.get(place)) not in (None, pk):
                        yield pk, other, place
                    busy[place] = pk if event == "start" else None

    def outdated(self):
        """Once a call with some key has started, no earlier call with that key does."""
        calls = {identity(run)[:3]: pk for pk, run in self.runs.items() if run.attempt == 1}
        newest = {}
        for run in (run for _at, run in self._started() if run.trigger == "one_off"):
            if (call := calls[identity(run)[:3]]) < newest.setdefault((run.task_id, run.key), call):
                yield run.pk, run.key
            newest[run.task_id, run.key] = call

    def cut_short(self):
        """Neither replacing nor cancelling a key stops a job that has started."""
        last = {entry.run_id: entry.event for entry in self.entries}
        for pk, run in self.runs.items():
            if run.trigger == "one_off" and run.reason == "cancelled" and last.get(pk) == "start":
                yield pk, run.key

    def too_fast(self):
        """No window holds more starts than its rate allows, unless the clock was stepped in it."""
        booted = time.time() - time.monotonic()
        steps = [(begin.timestamp() - booted, end.timestamp() - booted) for begin, end in self.clock_steps]
        for group, rate in conf.get().rate_limits.items():
            times = sorted(at for at, run in self._started() if self.tasks[run.task_id].group == group)
            for first, last in zip(times, times[rate.starts :], strict=False):
                is_stepped = any(first <= end and begin <= last for begin, end in steps)
                if last - first < rate.seconds - START_SPREAD and not is_stepped:
                    yield group, utcnow() - timedelta(seconds=time.monotonic() - first), last - first

    def _started(self):
        """The time and run of each start, but for the lost runs."""
        starts = [(entry.at, self.runs.get(entry.run_id)) for entry in self.entries if entry.event == "start"]
        return [(at, run) for at, run in starts if run and run.reason != "lost"]

    def premature(self):
        for pk, line in self.starts.items():
            for used in (self.runs[pk].used or ()) if pk in self.runs else ():
                source = self.runs[used]
                jobs = [used] if source.parts is None else self._completed_parts(source)
                if source.state != "completed" or any(self.ends.get(job, line) >= line for job in jobs):
                    yield pk, used
