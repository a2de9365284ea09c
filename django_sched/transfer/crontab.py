"""Reads a crontab: its variables, and the lines that call `manage.py`."""

import os
import re
import shlex
import shutil
from collections import Counter
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import limits, schedules
from django_sched.actions import COMMAND_PREFIX
from django_sched.rules.states import CatchUp, Overlap
from django_sched.text.user_input import quoted
from django_sched.transfer.foreign import Draft, Source, in_code_hint
from django_sched.transfer.shell import Call, UnknownProgram

_VARIABLE = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*)")
_ENTRY = re.compile(r"(@\w+|[\d*?]\S*(?:\s+\S+){4})\s+(.+)")
_SETTINGS = re.compile(r"(?:--settings[=\s]|DJANGO_SETTINGS_MODULE\s*=)[\s\"']*([\w.${}]+)")
# These are for cron and the shell, not for the job.
_CRON_VARIABLES = {"CRON_TZ", "HOME", "LOGNAME", "MAILFROM", "MAILTO", "PATH", "SHELL"}
_is_program = lru_cache(maxsize=256)(shutil.which)


class _WholeFile(NamedTuple):
    """The settings modules, project directories and lock files that a crontab's lines name."""

    modules: set[str]
    projects: set[str]
    locks: Counter[str]


def read(data: bytes, timezone: str) -> list[Source]:
    text = data.decode("utf-8-sig", "replace")
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise ValidationError(_("Line %d has a NUL byte. Save the file as UTF-8 text.") % number)
    timezone = timezone and schedules.get_zone(timezone).key
    variables: dict[str, str] = {}
    sources, whole = [], _WholeFile(set(), set(), Counter())
    for number, typed in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = typed.strip().lstrip("\ufeff")
        if not line or line.startswith("#"):
            continue
        if len(line) > limits.CRONTAB_LINE:
            message = _("Line %(number)d has more than %(limit)d characters.")
            raise ValidationError(message % {"number": number, "limit": limits.CRONTAB_LINE})
        whole.modules.update(_SETTINGS.findall(line))
        if variable := _VARIABLE.fullmatch(line):
            name, value = variable.groups()
            variables = {**variables, name: value[1:-1] if re.fullmatch(r"'.*'|\".*\"", value) else value}
            if len(variables) > limits.CRONTAB_VARIABLES:
                raise ValidationError(
                    _("A crontab can have at most %d variables.") % limits.CRONTAB_VARIABLES
                )
        else:
            label = _("line %(number)d: %(line)s") % {"number": number, "line": " ".join(line.split())[:200]}
            sources.append(Source(label, partial(_translate, line, variables, timezone, whole)))
            with suppress(ValidationError):  # `_translate` reports it
                if entry := _ENTRY.fullmatch(line):
                    call = _call(entry[2], variables)
                    whole.projects.update([call.project] if call.project else [])
                    whole.locks[call.lock] += 1
    return sources


def _translate(line: str, variables: dict[str, str], timezone: str, whole: _WholeFile) -> Draft:
    if not (entry := _ENTRY.fullmatch(line)):
        raise ValidationError(_("This is not a comment, a variable, or a schedule followed by a command."))
    timing, command = entry.groups()
    if timing.lower() == "@reboot":
        raise ValidationError(_("There is no schedule for a machine's start."))
    zone = variables.get("CRON_TZ") or timezone
    schedule = schedules.parse(timing, zone)
    if schedule.kind != "cron":
        raise ValidationError(_("%s is not a schedule.") % quoted(timing))
    call = _call(command, variables)
    if call.words[:2] == ["crontab", "run"]:
        raise ValidationError([_("django-crontab wrote it, for an entry of CRONJOBS."), in_code_hint()])
    call.lost[:0] = [f"{name}={value}" for name, value in variables.items() if name not in _CRON_VARIABLES]
    module = ["", *_SETTINGS.findall(" ".join(call.lost))][-1]
    if module and module != os.environ.get("DJANGO_SETTINGS_MODULE"):
        call.notes.append(_("It is for another settings module, %s.") % module)
        if len(whole.modules) > 1:
            raise ValidationError([call.notes[-1], _("Import the file with each module in turn.")])
    if call.project and len(whole.projects) > 1:
        message = _("The file is for several projects. Resume this task only if %s is this one.")
        call.notes.append(message % call.project)
    if call.lock and whole.locks[call.lock] > 1:
        call.fields["lock"] = call.lock.replace("{", "(").replace("}", ")")[-limits.LOCK_LENGTH :]
        if call.fields["overlap"] == Overlap.SKIP:
            call.notes.append(_("It now waits while another task has the lock %s.") % call.lock)
    elif call.lock:
        call.notes.append(_("The lock %s now keeps it apart from its own runs only.") % call.lock)
    if "@" in (addresses := variables.get("MAILTO", "")):
        call.fields["alert_emails"] = addresses
        call.notes.append(_("MAILTO is now told of its failures, and is not sent its output."))
    elif addresses:
        call.lost.append(f"MAILTO={addresses}")
    if zone != timezone and schedule.zone != schedules.get_zone(timezone):
        call.notes.append(_("Its zone is CRON_TZ, %s. Debian's and Ubuntu's cron ignore CRON_TZ.") % zone)
    if "TZ" in variables and not zone:
        call.notes.append(
            _("TZ does not move cron's times. If they are in that zone, give it as --timezone.")
        )
    call.tiebreak = f"{schedule.text} {zone}".strip()
    call.fields |= {
        "name": shlex.join(call.words),
        "action": COMMAND_PREFIX + call.words[0],
        "args": call.words[1:],
        "schedule": schedule.text,
        "timezone": zone,
        "catch_up": CatchUp.SKIP.value,
    }
    return call


def _call(command: str, variables: dict[str, str]) -> Call:
    set_in_line = set(re.findall(r"(?<![\w-])(\w+)=", command))
    known = {name: value for name, value in variables.items() if name not in set_in_line}
    try:
        (call := Call()).read(command, known)
    except UnknownProgram as error:
        # /etc/crontab and /etc/cron.d have a user's name before the command, and nothing says so.
        user = re.fullmatch(r"([a-z_][\w.-]*)\s+(?!manage\.py|-)(.+)", command)
        if not user or user[1] != error.program or (_is_program(user[1]) and not user[2].startswith("cd ")):
            raise
        try:
            (call := Call(lost=[user[1]])).read(user[2], known)
        except UnknownProgram as second:
            raise (error if user[2].startswith(second.program) else second) from None
        call.notes.append(
            _("%s is a user or a wrapper. The job runs as the scheduler's user.") % quoted(user[1])
        )
    if not call.words:
        raise ValidationError(_("It does not call manage.py."))
    return call
