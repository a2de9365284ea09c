"""list, pause, resume, delete and next."""

from argparse import Namespace
from itertools import islice
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import F, QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import api, health, limits, schedules
from django_sched.api.tasks import preview
from django_sched.cli.arguments import Subcommands, add_filters, count, filtered, find_task
from django_sched.cli.console import Console, clock
from django_sched.editing.writer import refuse_dependents
from django_sched.models import Run, Task
from django_sched.models.cursor import forecast
from django_sched.models.database import read, utcnow
from django_sched.models.fields import StorageCheck
from django_sched.models.task import TIMING_FIELDS
from django_sched.rules.states import State
from django_sched.text.user_input import moment

LISTED = ("id", "name", "schedule", "timezone", "action", "group", "tags", "on_closed_day", "enabled")


def declare(subcommands: Subcommands) -> None:
    parser = subcommands.add("list", list_tasks, _("List the tasks, soonest first."))
    parser.add_argument("text", nargs="?", default="", help=_("Only names that contain this."))
    add_filters(parser)
    parser.add_argument("--state", type=str.lower, choices=[*State.values[:-1], "paused", "late"])

    pausing = subcommands.add("pause", pause, _("Pause tasks. Running jobs finish."))
    resuming = subcommands.add("resume", resume, _("Resume tasks. Their schedules restart from now."))
    deleting = subcommands.add("delete", delete, _("Delete tasks with their runs. Running jobs are stopped."))
    for parser in (pausing, resuming, deleting):
        parser.add_argument("tasks", nargs="*", metavar="TASK", help=_("A name or an id."))
        add_filters(parser)
    for parser in (pausing, resuming):
        parser.add_argument("--all", action="store_true", help=_("Every task."))
    resuming.add_argument("--force", action="store_true", help=_("Also those that were paused separately."))
    deleting.add_argument("--dry-run", action="store_true", help=_("List the tasks, and delete nothing."))

    parser = subcommands.add("next", next_times, _("Show when a schedule would fire."))
    parser.add_argument("schedule", nargs="+", help=_('In quotes, such as "0 2 * * *".'))
    parser.add_argument("--timezone", default="", metavar="ZONE", help=_("By default, TIME_ZONE."))
    parser.add_argument("--calendar", metavar="NAME", help=_("Fire only on its open days."))
    parser.add_argument(
        "--on-closed-day", type=str.lower, choices=schedules.OnClosedDay.values, default="skip"
    )
    parser.add_argument("--after", metavar="TIME", help=_("By default, now."))
    parser.add_argument("--count", type=int, default=5, metavar="N", help=_("By default, 5."))


def list_tasks(console: Console, options: Namespace) -> None:
    chosen = filtered(options)
    chosen = (
        chosen.none() if StorageCheck().problem(options.text) else chosen.filter(name__icontains=options.text)
    )
    tasks: list[Any] = read(
        chosen.only(*LISTED, *TIMING_FIELDS)
        .annotate(retired=F("declaration__retired"), set_aside_for=F("set_aside__cause"))
        .annotate(calendar_name=F("calendar__name"))
        .annotate(last_state=Run.objects.latest_outcome("state"))
    )
    positions, late = forecast(tasks), set(health.late(chosen).values_list("pk", flat=True))
    rows: list[dict[str, Any]] = [
        {name: getattr(task, name) for name in LISTED}
        | {
            "calendar": task.calendar_name,
            "state": task.last_state or State.PENDING.value,
            "next_run_at": positions[task.pk].fires_at,
            "problem": positions[task.pk].problem or task.set_aside_for or "",
            "late": task.pk in late,
            "retired": bool(task.retired),
        }
        for task in tasks
    ]
    if options.state:
        rows = [
            row
            for row in rows
            if options.state in (row["state"], row["enabled"] or "paused", row["late"] and "late")
        ]
    rows.sort(key=lambda row: (not row["enabled"], not row["next_run_at"], row["next_run_at"], row["name"]))
    console.answer(rows)
    if not rows:
        console.say(_("No tasks."))
        return
    console.table(
        [_("id"), _("name"), _("schedule"), _("next run"), _("state"), _("action")],
        (
            [
                row["id"],
                row["name"],
                _schedule(row),
                _next_run(row),
                _("%s, late") % row["state"] if row["late"] else row["state"],
                row["action"],
            ]
            for row in rows
        ),
    )
    if any(row["problem"] for row in rows):
        console.remark(_("`sched check --all` says what is broken."))


def _schedule(row: dict[str, Any]) -> str:
    details = [row["timezone"]] if row["timezone"] else []
    if row["calendar"]:
        details.append(f"{row['calendar']}: {row['on_closed_day']}")
    return f"{row['schedule']} ({', '.join(details)})" if details else str(row["schedule"])


def _next_run(row: dict[str, Any]) -> str:
    if row["problem"]:
        return _("broken")
    if row["enabled"]:
        return clock(row["next_run_at"])
    return _("retired") if row["retired"] else _("paused")


def pause(console: Console, options: Namespace) -> None:
    tasks = _selected(options)
    changed = api.remove_all(tasks) if options.tasks else api.remove_all(**_scope(options))
    _report_unchanged(console, tasks, changed, 0)
    console.say(ngettext("Paused %d task.", "Paused %d tasks.", changed) % changed)


def resume(console: Console, options: Namespace) -> None:
    tasks = _selected(options)
    if options.tasks or options.force:
        changed = api.resume_all(tasks, retired=bool(options.tasks))
    else:
        changed = api.resume_all(**_scope(options))
    left = tasks.filter(enabled=False).exclude(declaration__retired=True).count()
    _report_unchanged(console, tasks, changed, left)
    console.say(ngettext("Resumed %d task.", "Resumed %d tasks.", changed) % changed)


def delete(console: Console, options: Namespace) -> None:
    tasks = _selected(options)
    rows = sorted(tasks.values_list("name", "declaration__retired"))
    if options.dry_run:
        refuse_dependents(set(tasks.values_list("pk", flat=True)))
    else:
        api.delete(tasks)
    names, size = [name for name, _retired in rows], len(rows)
    console.answer({"deleted": not options.dry_run, "tasks": names})
    if options.dry_run:
        console.say(*names, ngettext("Would delete %d task.", "Would delete %d tasks.", size) % size)
    else:
        console.say(*names, ngettext("Deleted %d task.", "Deleted %d tasks.", size) % size)
    for name in (name for name, retired in rows if retired is False):
        console.remark(_("%s is declared in code, so the next scheduler to start adds it again.") % name)


def _selected(options: Namespace) -> QuerySet[Task]:
    by_filter = options.group is not None or options.tag is not None
    if bool(options.tasks) + by_filter + getattr(options, "all", False) != 1:
        if "all" in options:
            raise ValidationError(_("Give one of these: the tasks' names, --group or --tag, or --all."))
        raise ValidationError(_("Give one of these: the tasks' names, or --group or --tag."))
    if options.tasks:
        return Task.objects.filter(pk__in=[find_task(name).pk for name in options.tasks])
    return filtered(options)


def _scope(options: Namespace) -> dict[str, Any]:
    return {"group": options.group or ..., "tag": ",".join(options.tag) if options.tag else ...}


def _report_unchanged(console: Console, tasks: QuerySet[Task], changed: int, left_paused: int) -> None:
    unchanged = tasks.count() - changed
    console.answer({"changed": changed, "unchanged": unchanged})
    if others := unchanged - left_paused:
        console.say(ngettext("%d task needed no change.", "%d tasks needed no change.", others) % others)
    if left_paused:
        message = ngettext(
            "%d task was paused separately, and stays paused. Name it, or add --force.",
            "%d tasks were paused separately, and stay paused. Name them, or add --force.",
            left_paused,
        )
        console.say(message % left_paused)


def next_times(console: Console, options: Namespace) -> None:
    schedules.get_zone(options.timezone)
    try:
        schedule = preview(
            " ".join(options.schedule), options.timezone, options.calendar, options.on_closed_day
        )
    except ValidationError as error:
        if len(options.schedule) == 1:
            raise
        hint = _("Put the schedule in quotes, or the shell replaces each * with file names.")
        raise ValidationError([error, hint]) from None
    after = moment(options.after or utcnow(), schedule.zone)
    times = list(islice(schedule.times_after(after), count(options.count, "--count", limits.BACKFILL)))
    local = [at.astimezone(schedule.zone) for at in times]
    description, zone = schedule.describe(), schedule.zone.key
    console.answer({"schedule": schedule.text, "description": description, "timezone": zone, "times": local})
    console.say(f"{description} ({zone})", *(f"{at:%a} {clock(at, schedule.zone)}" for at in local))
    if not times:
        console.say(_("It has no fire time to come."))
