"""The `sched export` and `sched import` commands."""

import sys
from argparse import Namespace
from collections import Counter
from functools import partial
from pathlib import Path

from django.core.exceptions import ValidationError
from django.core.management.base import CommandError
from django.utils.translation import gettext as _

from django_sched import limits
from django_sched.cli.arguments import Subcommands, add_filters, filtered, find_task
from django_sched.cli.console import Console, Exit
from django_sched.transfer import celery_beat, crontab, django_q, document, foreign, storing
from django_sched.transfer.storing import Entry, Item, Outcome

TABLES = {"celery-beat": celery_beat.read, "django-q": django_q.read}
FOREIGN = ("crontab", *TABLES)
SOURCES_OF_OPTION = {
    "allow_broken": ("json",),
    "timezone": ("crontab",),
    "database": tuple(TABLES),
    "group": FOREIGN,
    "update": FOREIGN,
    "strict": FOREIGN,
}


def declare(subcommands: Subcommands) -> None:
    parser = subcommands.add("export", export, _("Print tasks and their prerequisites as JSON."))
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=_("By default, all."))
    add_filters(parser)

    parser = subcommands.add("import", import_tasks, _("Import an export, or another scheduler's tasks."))
    parser.add_argument("source", choices=["json", *FOREIGN])
    parser.add_argument("file", nargs="?", help=_("For json and crontab. - is standard input."))
    parser.add_argument("--dry-run", action="store_true", help=_("Say what would happen, and store nothing."))
    parser.add_argument(
        "--allow-broken", action="store_true", help=_("json: store tasks that cannot run here.")
    )
    parser.add_argument(
        "--timezone", metavar="ZONE", help=_("crontab: its machine's zone, if not TIME_ZONE.")
    )
    parser.add_argument("--database", metavar="ALIAS", help=_("celery-beat, django-q: where the tables are."))
    parser.add_argument("--group", help=_("Not json: put the tasks that the source runs in this group."))
    parser.add_argument("--update", action="store_true", help=_("Not json: overwrite tasks that differ."))
    parser.add_argument(
        "--strict", action="store_true", help=_("Not json: store nothing if any is left out.")
    )


def export(console: Console, options: Namespace) -> None:
    tasks = filtered(options)
    if options.tasks:
        tasks = tasks.filter(pk__in=[find_task(name).pk for name in options.tasks])
    console.write(document.export(tasks, partial(console.progress, _("Exporting"))))


def import_tasks(console: Console, options: Namespace) -> None:
    _check_options(options)
    progress = partial(console.progress, _("Checking"))
    if options.source == "json":
        entries, calendars = document.read(_read(options.file), progress, options.allow_broken)
        left_out = list[Item]()
    else:
        entries, left_out = _foreign_entries(console, options)
        calendars = []
    refused = bool(left_out) and (options.strict or not entries)
    items = left_out + storing.store(
        entries,
        calendars,
        overwrite=options.source == "json" or options.update,
        dry_run=options.dry_run or refused,
        progress=partial(console.progress, _("Storing, in thousands")),
    )
    _report(console, items, stored=not (options.dry_run or refused), verbose=options.verbosity > 1)
    if not items and options.source in FOREIGN:
        console.say(foreign.in_code_hint())
    if refused:
        raise CommandError(_("Nothing was imported, because entries were left out."), returncode=Exit.FAILED)
    if (
        options.source in FOREIGN
        and not options.dry_run
        and any(item.outcome == Outcome.CREATED for item in items)
    ):
        console.say(_("The new tasks are paused. Stop the old scheduler, then use `sched resume`."))


def _check_options(options: Namespace) -> None:
    if (options.file is None) != (options.source in TABLES):
        message = (
            _("%s takes no file.") if options.source in TABLES else _("Name the %s file, or - to pipe it in.")
        )
        raise ValidationError(message % options.source)
    for name, sources in SOURCES_OF_OPTION.items():
        if getattr(options, name) and options.source not in sources:
            raise ValidationError(
                _("--%(option)s is only for: %(sources)s.")
                % {"option": name.replace("_", "-"), "sources": ", ".join(sources)}
            )


def _foreign_entries(console: Console, options: Namespace) -> tuple[list[Entry], list[Item]]:
    if options.source == "crontab":
        drafts = crontab.read(_read(options.file), options.timezone or "")
    else:
        drafts = TABLES[options.source](options.database)
    return foreign.entries(console.progress(_("Checking"), drafts), options.group)


def _read(name: str) -> bytes:
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) if name == "-" else Path(name).open("rb") as file:
            data = file.read(limits.IMPORT_BYTES + 1)
    except OSError as error:
        raise ValidationError(
            _("Cannot read %(name)s: %(cause)s.") % {"name": name, "cause": error.strerror}
        ) from None
    if len(data) > limits.IMPORT_BYTES:
        raise ValidationError(_("A file to import can have at most %d MB.") % (limits.IMPORT_BYTES // 2**20))
    return data


def _report(console: Console, items: list[Item], *, stored: bool, verbose: bool) -> None:
    counts = Counter(item.outcome for item in items)
    if console.as_json:
        totals = {outcome.value: counts[outcome] for outcome in Outcome}
        console.answer({"stored": stored, "counts": totals, "items": [item._asdict() for item in items]})
        return
    labels = {outcome: str(outcome.label) for outcome in Outcome}
    lines = []
    for item in sorted(items, key=lambda item: item.outcome == Outcome.LEFT_OUT):
        if verbose or item.outcome != Outcome.UNCHANGED:
            schedule = f"  [{item.schedule}]" if item.schedule else ""
            lines += [
                f"{labels[item.outcome]:<10}{item.name}{schedule}",
                *(f"{'':12}{note}" for note in item.notes),
            ]
    summary = ", ".join(f"{counts[outcome]} {labels[outcome]}" for outcome in Outcome if counts[outcome])
    console.say(*lines, f"{summary}." if summary else _("There is nothing to import."))
    if not stored:
        console.say(_("Nothing was stored."))
