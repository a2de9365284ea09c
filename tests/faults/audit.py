"""Holds the stored runs against the jobs' own journal. Each check yields the violations that it finds."""

from collections import Counter, defaultdict

from django_sched.models import Run, Task
from django_sched.states import RETRYABLE

NO_START = ("overlap", "missed", "disabled", "prerequisite_failed", "prerequisite_missing", "wait_timeout")


class Audit:
    def __init__(self, entries):
        self.entries = entries
        self.runs = {run.pk: run for run in Run.objects.defer("output", "error", "result").order_by("pk")}
        self.tasks = Task.objects.in_bulk()
        self.starts = {entry.run_id: line for line, entry in enumerate(entries) if entry.event == "start"}
        self.ends = {entry.run_id: line for line, entry in enumerate(entries) if entry.event == "end"}

    def violations(self):
        checks = (self.doubled, self.misreported, self.unaccounted, self.misretried, self.stuck)
        found = {check.__name__: list(check())[:5] for check in (*checks, self.overlapped, self.premature)}
        return {name: examples for name, examples in found.items() if examples}

    def doubled(self):
        started = Counter(entry.attempt for entry in self.entries if entry.event == "start")
        stored = Counter((run.task_id, run.scheduled_for, run.attempt) for run in self.runs.values())
        return (key for key, count in (started + stored).items() if count > 1)

    def misreported(self):
        for pk in self.starts:
            if pk not in self.runs or not self.runs[pk].started_at or self.runs[pk].reason in NO_START:
                yield pk, "started, and its row does not say so"
        for pk, run in self.runs.items():
            if (run.state == "completed" or run.reason == "error") and pk not in self.ends:
                yield pk, "did not reach its end, and its row says that it did"

    def unaccounted(self):
        """The rows of an `@every` task cover each of its occurrences once, up to its end if it has one."""
        rows = defaultdict(list)
        for run in self.runs.values():
            if run.attempt == 1 and not run.by_hand:
                rows[run.task_id].append(run)
        for task in self.tasks.values():
            if interval := task.timing.parse().interval:
                starts_later = task.starts_at and task.starts_at > task.restarted_at
                expected = task.starts_at if starts_later else task.restarted_at + interval
                for run in sorted(rows[task.pk], key=lambda run: run.scheduled_for):
                    last = run.covers_until or run.scheduled_for
                    if (run.scheduled_for, last) != (expected, expected + (run.covers - 1) * interval):
                        yield task.name, expected, run.pk
                    expected = last + interval
                if task.ends_at and expected <= task.ends_at:
                    yield task.name, expected, None

    def misretried(self):
        """Every failure with a retry left has one, and nothing else does."""
        owed = {
            (run.task_id, run.scheduled_for, run.attempt + 1)
            for run in self.runs.values()
            if run.reason in RETRYABLE and run.attempt <= self.tasks[run.task_id].retries
        }
        made = {
            (run.task_id, run.scheduled_for, run.attempt) for run in self.runs.values() if run.attempt > 1
        }
        return owed ^ made

    def stuck(self):
        return ((pk, run.state) for pk, run in self.runs.items() if not run.has_ended)

    def overlapped(self):
        """A lost run is exempt: its owner may only have been frozen."""
        busy = {}
        for event, pk, *_ in self.entries:
            run = self.runs.get(pk)
            if (
                run
                and pk in self.ends
                and run.reason != "lost"
                and self.tasks[run.task_id].overlap != "allow"
            ):
                if event == "start" and (other := busy.get(run.task_id)):
                    yield pk, other
                busy[run.task_id] = pk if event == "start" else None

    def premature(self):
        for pk, line in self.starts.items():
            for used in (self.runs[pk].used or ()) if pk in self.runs else ():
                if self.runs[used].state != "completed" or self.ends.get(used, line) >= line:
                    yield pk, used
