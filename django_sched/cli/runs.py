"""runs, show, run, run-at, retry, failures, cancel, cancel-pending, wake and backfill."""

import json
import math
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from os.path import commonprefix
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management.base import CommandError
from django.db import connections, reset_queries
from django.db.models import QuerySet
from django.db.utils import InterfaceError, OperationalError
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import api, conf, limits
from django_sched.api.one_offs import checked_key
from django_sched.api.plans import Plan
from django_sched.api.reprocessing import grouped_failures, retry_failures, run_to_retry
from django_sched.cli.arguments import Subcommands, count, find_run, find_task, user
from django_sched.cli.console import Console, Exit, clock
from django_sched.cli.operations import no_scheduler, scheduler_is_alive, warn_if_held, warn_if_unattended
from django_sched.models import Calendar, Run, SetAside, Task
from django_sched.models.database import alias, utcnow, writing
from django_sched.rules.states import CAUSED_BY_PREREQUISITE, State
from django_sched.text.durations import describe_duration, format_duration, parse_duration
from django_sched.text.results import result_text
from django_sched.text.user_input import quoted

LISTED = (
    *("id", "task_id", "scheduled_for", "key", "attempt", "trigger", "state", "reason"),
    *("started_at", "finished_at", "duration", "covers", "part", "parts", "waiting_for"),
)
DETAILS = (
    "priority",
    "lock",
    "requested_by",
    "cancel_requested",
    "args",
    "kwargs",
    "item",
    "error",
    "output",
)

POLL_SECONDS = 0.2
LEASES_TO_WAIT = 3
"""How long to wait with no scheduler, or no database: a deploy may be under way."""
LANDMARK_LENGTH = 2_000


def declare(subcommands: Subcommands) -> None:
    task_help, run_help = _("A name or an id."), _("An id, as `sched runs` lists them.")
    kwargs_help = _('Keyword arguments to lay over the task\'s, such as {"region": "eu"}.')

    parser = subcommands.add("runs", list_runs, _("List runs, newest first."))
    parser.add_argument("task", nargs="?", help=task_help)
    parser.add_argument("--state", type=str.lower, choices=State.values)
    parser.add_argument("--limit", type=int, default=20, metavar="N", help=_("By default, 20."))
    parser.add_argument("--key", help=_("Only the one-off runs with this key."))
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--upcoming", action="store_true", help=_("The runs for a later time, soonest first."))
    which.add_argument("--parts-of", metavar="RUN", help=_("The parts of this step of a fan-out."))

    parser = subcommands.add("show", show, _("Show a run with its arguments, result, output and error."))
    parser.add_argument("run", help=run_help)

    parser = subcommands.add("run", run_now, _("Run a task now, also a paused one."))
    parser.add_argument("task", help=task_help)
    parser.add_argument("--ignore-prerequisites", action="store_true", help=_("Do not wait for them."))
    parser.add_argument("--kwargs", metavar="JSON", help=kwargs_help)
    _declare_waiting(parser)

    parser = subcommands.add("run-at", run_at, _("Run a task once, at a later time."))
    parser.add_argument("task", help=task_help)
    parser.add_argument("when", help=_("A date and time in the task's zone, or a duration such as 3d."))
    parser.add_argument("--kwargs", metavar="JSON", help=kwargs_help)
    parser.add_argument(
        "--args", dest="own_args", metavar="JSON", help=_("A list, in the place of the task's.")
    )
    parser.add_argument("--key", help=_("Replace the pending run with this key."))
    parser.add_argument("--no-replace", action="store_true", help=_("Keep that run instead."))
    parser.add_argument("--priority", type=int, metavar="N", help=_("In the place of the task's."))

    parser = subcommands.add("retry", retry, _("Make a new attempt at a run's occurrence."))
    parser.add_argument("run", help=run_help)
    parser.add_argument("--no-downstream", action="store_true", help=_("Leave what failed because of it."))
    _declare_repeating(parser)
    _declare_waiting(parser)

    parser = subcommands.add("failures", list_failures, _("List failed one-off runs by task and error."))
    parser.add_argument("task", nargs="?", help=task_help)
    parser.add_argument("--error", help=_("Only those with this error, as it is listed."))
    parser.add_argument("--retry", action="store_true", help=_("Retry them."))

    parser = subcommands.add("cancel", cancel, _("Stop a pending or running run."))
    parser.add_argument("run", help=run_help)

    parser = subcommands.add("cancel-pending", cancel_pending, _("Cancel a task's pending runs."))
    parser.add_argument("task", help=task_help)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--key", help=_("The one-off run with this key."))
    which.add_argument("--all", action="store_true", help=_("All of them."))

    parser = subcommands.add("wake", wake, _("End a run's snooze now."))
    parser.add_argument("run", help=run_help)
    parser.add_argument("--value", metavar="JSON", help=_("What the job is told, such as true or '\"yes\"'."))

    parser = subcommands.add("backfill", backfill, _("Run a task for past fire times."))
    parser.add_argument("task", help=task_help)
    parser.add_argument("start", help=_("A date, or a date and time, in the task's zone."))
    parser.add_argument("end", help=_("The same. It is included; a date, to its end."))
    parser.add_argument("--no-downstream", action="store_true", help=_("Leave out the tasks behind it."))
    _declare_repeating(parser)


def _declare_repeating(parser: ArgumentParser) -> None:
    parser.add_argument("--upstream", action="store_true", help=_("Also make the inputs that are missing."))
    parser.add_argument("--rerun", action="store_true", help=_("Also repeat completed runs."))
    parser.add_argument("--dry-run", action="store_true", help=_("Only list the runs."))


def _declare_waiting(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--wait", action="store_true", help=_("Follow the output, and exit with the outcome.")
    )
    parser.add_argument(
        "--timeout", metavar="DURATION", help=_("Wait, but no longer than this, such as 10m.")
    )


def _rows(runs: list[Run], fields: tuple[str, ...] = LISTED) -> list[dict[str, Any]]:
    tasks = Task.objects.only("name").in_bulk({run.task_id for run in runs})
    return [
        {"task": str(tasks.get(run.task_id, ""))} | {name: getattr(run, name) for name in fields}
        for run in runs
    ]


def _table(console: Console, rows: list[dict[str, Any]]) -> None:
    if not rows:
        console.say(_("No runs."))
        return
    cells = [
        {
            _("id"): row["id"],
            _("task"): row["task"],
            _("scheduled for"): clock(row["scheduled_for"]),
            _("key"): row["key"],
            _("attempt"): row["attempt"],
            _("trigger"): row["trigger"],
            _("state"): row["state"],
            _("reason"): f"{row['reason']} ({row['covers']})" if row["covers"] > 1 else row["reason"],
            _("waiting for"): row["waiting_for"],
            _("parts"): row["parts"],
            _("took"): None if row["duration"] is None else describe_duration(row["duration"]),
        }
        for row in rows
    ]
    optional = (_("key"), _("waiting for"), _("parts"))
    unused = {name for name in optional if all(row[name] in (None, "") for row in cells)}
    headings = [name for name in cells[0] if name not in unused]
    console.table(headings, ([row[name] for name in headings] for row in cells))


def _details(run: Run) -> dict[str, Any]:
    [row] = _rows([run], LISTED + DETAILS)
    try:
        return row | {"result": run.result}
    except api.ResultNotStored as error:
        return row | {"result_not_stored": error.marker.text}


def list_runs(console: Console, options: Namespace) -> None:
    runs = _listed(options)
    if options.task is not None:
        runs = runs.filter(task=find_task(options.task))
    if options.state:
        runs = runs.filter(state=options.state)
    if options.key is not None:
        runs = runs.filter(key=checked_key(options.key))
    rows = _rows(list(runs.only(*LISTED)[: count(options.limit, "--limit", limits.LISTED_RUNS)]))
    console.answer(rows)
    _table(console, rows)


def _listed(options: Namespace) -> QuerySet[Run]:
    """Each order is that of an index."""
    if options.parts_of is not None:
        return find_run(options.parts_of).part_runs()
    if options.upcoming:
        return Run.objects.filter(state=State.PENDING, scheduled_for__gt=utcnow()).order_by("scheduled_for")
    runs = (Run.objects.so_far() if options.key is None else Run.objects).without_parts()
    return runs.order_by("-scheduled_for", "-pk") if options.task is None else runs.newest_first()


def show(console: Console, options: Namespace) -> None:
    run = find_run(options.run)
    cause = SetAside.objects.filter(task=run.task_id).values_list("cause", flat=True).first() or ""
    parts = Counter(run.part_runs().values_list("state", flat=True)) if run.parts else {}
    row = _details(run)
    console.answer(row | {"set_aside": cause, "part_states": parts})
    _table(console, [row])
    if run.is_snoozed:
        console.say("", _("It has snoozed until %s.") % clock(run.due_at))
    if cause:
        console.say("", _("The scheduler has set this task aside, and will try it again: %s") % cause)
    if name := Calendar.objects.filter(tasks=run.task_id).values_list("name", flat=True).first():
        console.say("", _("Its task follows the calendar %s.") % name)
    if parts:
        states = ", ".join(f"{number} {state}" for state, number in sorted(parts.items()))
        text = _("Parts: %(states)s. `sched runs --parts-of %(id)d` lists them.")
        console.say("", text % {"states": states, "id": run.pk})
    texts = {
        _("Arguments"): _json_text(run.args or None),
        _("Keyword arguments"): _json_text(run.kwargs or None),
        _("Item"): _json_text(run.item),
        _("Result"): result_text(run.stored_result),
        _("Output"): run.output,
        _("Message") if run.snoozes and not run.has_ended else _("Error"): run.error,
    }
    for heading, text in texts.items():
        if text:
            console.stream(f"\n{heading}:\n{text.rstrip()}\n")


def _json_text(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def run_now(console: Console, options: Namespace) -> None:
    task, kwargs, ignore = find_task(options.task), _kwargs(options), options.ignore_prerequisites
    if not kwargs and (failed := run_to_retry(task)):
        text = _(
            "The run for %(at)s did not complete, and an extra run does not take its place. "
            "To mend its dependents: manage.py sched retry %(id)d"
        )
        console.remark(text % {"at": clock(failed.scheduled_for), "id": failed.pk})
    _start(console, options, lambda: api.run_now(task, kwargs, ignore_prerequisites=ignore, by=user()))


def run_at(console: Console, options: Namespace) -> None:
    task, kwargs = find_task(options.task), _kwargs(options)
    args = _json(options.own_args, """--args '["eu", 10]'""")
    given = {"key": options.key, "priority": options.priority, "replace": not options.no_replace}
    run = api.run_at(task, options.when, args=args, kwargs=kwargs, **given, by=user())
    console.answer(_details(run))
    values = {"id": run.pk, "task": task, "at": clock(run.scheduled_for)}
    console.say(_("Queued run %(id)d of %(task)s for %(at)s.") % values)
    if not task.enabled:
        console.remark(_("The task is paused, and the run waits until it is resumed."))
    warn_if_unattended(console)


def _kwargs(options: Namespace) -> Any:
    return _json(options.kwargs, """--kwargs '{"region": "eu"}'""")


def _json(typed: str | None, example: str) -> Any:
    try:
        return None if typed is None else json.loads(typed)
    except (ValueError, RecursionError) as error:
        text = _("%(typed)s is not JSON: %(error)s. Write %(example)s.")
        raise ValidationError(text % {"typed": quoted(typed), "error": error, "example": example}) from None


def retry(console: Console, options: Namespace) -> None:
    run, reach = find_run(options.run), _reach(options)
    plan = api.plan_retry(run, **reach)
    if options.dry_run:
        _show_plan(console, plan, dry_run=True)
    else:
        for warning in plan.warnings:
            console.remark(warning)
        if run.reason in CAUSED_BY_PREREQUISITE and plan.blocked_by and not options.upstream:
            raise CommandError(_way_round(plan), returncode=Exit.FAILED)
        _start(console, options, lambda: api.retry(run, **reach, by=user()))


def _way_round(plan: Plan) -> str:
    if not (root := Run.objects.root_cause(plan.blocked_by[0])):
        return _("It would fail again, so nothing was queued. To make its inputs too, add --upstream.")
    text = _("It would fail again, so nothing was queued. Retry run %(id)d of %(task)s, or add --upstream.")
    return text % {"id": root.pk, "task": root.task}


def list_failures(console: Console, options: Namespace) -> None:
    groups, has_more = grouped_failures(
        None if options.task is None else find_task(options.task).pk, options.error
    )
    if options.retry:
        size = len(retry_failures([pk for group in groups for pk in group.run_ids], by=user()))
        console.answer({"retried": size})
        console.say(ngettext("Retried %d run.", "Retried %d runs.", size) % size)
        warn_if_unattended(console)
    else:
        console.answer([group._asdict() | {"task": group.task.name} for group in groups])
        rows = [
            [each.task.name, len(each.run_ids), each.error, clock(each.latest), each.example]
            for each in groups
        ]
        if rows:
            console.table([_("task"), _("runs"), _("error"), _("newest"), _("example")], rows)
        else:
            console.say(_("No runs."))
    if has_more:
        console.remark(_("These were only the newest %d.") % limits.FAILURES)


def _reach(options: Namespace) -> dict[str, bool]:
    return {"downstream": not options.no_downstream, "upstream": options.upstream, "rerun": options.rerun}


def _start(console: Console, options: Namespace, make_run: Callable[[], Run]) -> None:
    timeout = None if options.timeout is None else parse_duration(options.timeout)
    waits = options.wait or timeout is not None
    if waits and connections[alias()].in_atomic_block:
        raise ValidationError(_("A scheduler cannot see a run that is waited for inside a transaction."))
    with writing():  # one transaction, so that an outage cannot end the command once the run is stored
        run = make_run()
        queued = _("Queued run %(id)d of %(task)s.") % {"id": run.pk, "task": api.get_task(run.task_id)}
    if not waits:
        console.answer(_details(run))
        console.say(queued)
        warn_if_unattended(console)
        return
    console.remark(queued)
    run, gave_up = _follow(console, run, timeout)
    console.answer(_details(run))
    if gave_up:
        state = _("Run %(id)d is still %(state)s.") % {"id": run.pk, "state": run.state}
        raise CommandError(f"{gave_up} {state}", returncode=Exit.GAVE_UP)
    if run.state != State.COMPLETED:
        raise CommandError(_outcome(run), returncode=Exit.FAILED)
    console.remark(_outcome(run))


def cancel(console: Console, options: Namespace) -> None:
    run = api.cancel(find_run(options.run), by=user())
    console.answer(_details(run))
    if not run.cancel_requested:
        message = _("Run %(id)d had already ended: %(state)s.") % {"id": run.pk, "state": run.state}
        raise CommandError(message, returncode=Exit.FAILED)
    console.say((_("Run %d is cancelled.") if run.has_ended else _("Run %d is being stopped.")) % run.pk)


def cancel_pending(console: Console, options: Namespace) -> None:
    number = api.cancel_pending(find_task(options.task), ... if options.all else options.key, by=user())
    console.answer({"cancelled": number})
    if options.key is not None and not number:
        raise CommandError(_("No pending run has the key %s.") % quoted(options.key), returncode=Exit.FAILED)
    console.say(ngettext("Cancelled %d run.", "Cancelled %d runs.", number) % number)


def wake(console: Console, options: Namespace) -> None:
    run = find_run(options.run).attempts().latest("attempt")
    value = _json(options.value, """true or false in lower case, and text as --value '"yes"'""")
    console.answer({"woken": (woken := api.wake(run, value, by=user()))})
    if not woken:
        raise CommandError(_("Run %d has ended, or has been woken already.") % run.pk, returncode=Exit.FAILED)
    early = _("Run %d has not snoozed. Its job will get this wake when it is next called.")
    console.say((_("Woke run %d.") if run.is_snoozed else early) % run.pk)
    warn_if_unattended(console)


def backfill(console: Console, options: Namespace) -> None:
    task, start, end = find_task(options.task), options.start, options.end
    plan = api.backfill(task, start, end, **_reach(options), dry_run=options.dry_run, by=user())
    _show_plan(console, plan, dry_run=options.dry_run)


def _show_plan(console: Console, plan: Plan, *, dry_run: bool) -> None:
    rows, size = _rows(plan), len(plan)
    console.answer(rows)
    if not plan and plan.warnings:
        console.say(_("No runs."))
    elif not plan:
        console.say(_("Nothing to do: no past fire time in that range lacks a run."))
    elif dry_run:
        _table(console, rows)
        console.say(ngettext("Would queue %d run.", "Would queue %d runs.", size) % size)
    else:
        _table(console, rows)
        console.say(ngettext("Queued %d run.", "Queued %d runs.", size) % size)
        warn_if_unattended(console)
    for warning in plan.warnings:
        console.remark(warning)


# `--wait`: following an occurrence through its attempts.


def _outcome(run: Run) -> str:
    values = {"id": run.pk, "state": run.state, "reason": run.reason}
    if run.state != State.COMPLETED:
        return _("Run %(id)d %(state)s (%(reason)s).") % values
    text = _("Run %(id)d completed in %(time)s.") % (
        values | {"time": describe_duration(run.duration or timedelta())}
    )
    return (
        text if run.stored_result is None else text + " " + _("Result: %s") % result_text(run.stored_result)
    )


def unseen(shown: str, output: str) -> str:
    """What is new in a job's output. Past its limit, the stored text loses its middle."""
    if output.startswith(shown):
        return output[len(shown) :]
    same = len(commonprefix([shown, output]))  # noqa: RUF071
    landmark = shown[-LANDMARK_LENGTH:]
    found = output.rfind(landmark, same)
    return output[same:] if found < 0 else output[found + len(landmark) :]


class _Follower:
    def __init__(self, console: Console, run: Run) -> None:
        self.console, self.run = console, run
        self._shown = ""

    def catch_up(self) -> None:
        # One query, and a retry is written with its failure: an ended attempt with none after it is the last.
        attempts = self.run.attempts().filter(attempt__gte=self.run.attempt)
        if not attempts:  # asked for by task and time, because a fail-over can give its id to another run
            raise Run.DoesNotExist(_("Run %d has been deleted.") % self.run.pk)
        for run in attempts:
            if run.pk != self.run.pk:
                self.console.remark(_outcome(self.run) + " " + _("Attempt %d follows.") % run.attempt)
                self._shown = ""
            self.run = run
            self._show()

    def _show(self) -> None:
        run = self.run
        output = run.output if run.has_ended else run.output.rstrip("\ufffd")  # it may be half a character
        self.console.stream(unseen(self._shown, output))
        self._shown = output
        if run.has_ended:
            self.console.stream("\n" if output and not output.endswith("\n") else "")
            self.console.stream(run.error and run.error.rstrip() + "\n")


def _follow(console: Console, run: Run, timeout: timedelta | None) -> tuple[Run, str]:
    """The last attempt and, if it has not ended, why the wait did."""
    follower, longest_wait = _Follower(console, run), LEASES_TO_WAIT * conf.get().lease
    deadline = math.inf if timeout is None else time.monotonic() + timeout.total_seconds()
    trouble_since = None
    with suppress(OperationalError, InterfaceError):  # the loop reports an outage, and waits for its end
        warn_if_held(console)
    while True:
        try:
            follower.catch_up()
            if follower.run.has_ended:
                return follower.run, ""
            trouble = "" if scheduler_is_alive(follower.run.owner) else no_scheduler()
        except (OperationalError, InterfaceError) as error:
            connections[alias()].close()
            trouble = _("The database failed: %s") % str(error).strip()
        now = time.monotonic()
        if not trouble:
            trouble_since = None
        elif trouble_since is None:
            trouble_since = now
            console.remark(trouble + " " + _("Waiting up to %s.") % format_duration(longest_wait))
        elif now - trouble_since > longest_wait.total_seconds():
            return follower.run, trouble
        if now >= deadline:
            return follower.run, _("The time to wait is up.")
        reset_queries()
        time.sleep(POLL_SECONDS)
