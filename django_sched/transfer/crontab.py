"""Reads a crontab: its variables, and the lines that call `manage.py`."""

import os
import re
import shlex
import shutil
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from getopt import GetoptError, getopt
from pathlib import PurePosixPath
from posixpath import normpath
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from django_sched import limits, schedules
from django_sched.actions import COMMAND_PREFIX
from django_sched.rules.states import CatchUp, Overlap
from django_sched.text.durations import parse_duration
from django_sched.text.user_input import quoted
from django_sched.transfer.foreign import Draft, Source, in_code_hint

_VARIABLE_LINE = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*)")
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
        if variable := _VARIABLE_LINE.fullmatch(line):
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


def _call(command: str, variables: dict[str, str]) -> "Call":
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


# Finding the management command in a shell line.
#
# Every other part of the line is understood exactly, or recorded as lost. If a part may be the line's
# purpose, or may decide whether the command runs, the line is refused.

_PART = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|[^\s;&|<>()'"`\\]"""
_TOKEN = re.compile(
    rf"""\s*(?:\#.*|[()]|(?P<redirection>[\d&]?>[>&]?|\d?<)|(?P<operator>&&|\|[|&]?|[;&])
    |(?P<plain>[\w/.=-]++(?!\S))|(?P<word>(?:{_PART})++))""",
    re.VERBOSE,
)
_VARIABLE = r"\$\{(\w+)\}|\$([A-Za-z_]\w*)"
_PIECE = re.compile(rf"{_VARIABLE}|[\w/.=-]+|{_PART}")
_PIECE_IN_QUOTES = re.compile(rf'{_VARIABLE}|\\[$`"\\]|.')


@dataclass
class Word:
    text: str = ""
    computed: bool = False
    """Whether the shell would replace some of it with what only it can know."""


@dataclass
class Step:
    """One program with its arguments, and the operator before it."""

    operator: str
    words: list[Word] = field(default_factory=list)
    redirections: list[tuple[str, str]] = field(default_factory=list)


def steps(command: str, variables: Mapping[str, str]) -> list[Step]:
    """Splits a crontab's command as cron and then the shell would.

    `shlex` forgets what was quoted, and so cannot tell the argument ">" from a redirection.
    """
    found, redirection, position = [Step("")], "", 0
    while position < len(command.rstrip()):
        if not (token := _TOKEN.match(command, position)):
            raise ValidationError(_("A quote is not closed, or the line ends with a backslash."))
        position = token.end()
        if token["operator"]:
            found.append(Step(token["operator"]))
        elif word := token["plain"] or token["word"]:
            if "%" in word.replace(r"\%", ""):
                raise ValidationError(_(r"Cron ends the command at a %, unless it is written \%."))
            words = [Word(word)] if token["plain"] else _expand(word.replace(r"\%", "%"), variables)
            if redirection:
                found[-1].redirections.append((redirection, " ".join(each.text for each in words)))
            else:
                found[-1].words += words
        redirection = token["redirection"]
    return [step for step in found if step.words or step.redirections]


def _expand(typed: str, variables: Mapping[str, str]) -> list[Word]:
    words = [Word(computed=typed.startswith("~"))]
    for piece in _PIECE.finditer(typed):
        text, name = piece[0], piece[1] or piece[2]
        if name in variables:
            first, *others = (Word(part, "*" in part) for part in re.split(r"\s+", variables[name]))
            words[-1:] = Word(words[-1].text + first.text, words[-1].computed or first.computed), *others
        elif text.startswith('"'):
            for inner in _PIECE_IN_QUOTES.finditer(text[1:-1]):
                value = variables.get(inner[1] or inner[2])
                words[-1].text += inner[0].removeprefix("\\") or "\\" if value is None else value
                words[-1].computed |= value is None and inner[0][0] in "$`"
        elif text.startswith(("'", "\\")):
            words[-1].text += text[1:-1] if text[0] == "'" else text[1]
        else:
            words[-1].text += text
            words[-1].computed |= text[0] in "$`*?[{"
    return [word for word in words if word.text or "'" in typed or '"' in typed]


class Wrapper(NamedTuple):
    """A program that runs another program, with its options as its manual gives them."""

    short: str = ""
    """In getopt's notation: a colon follows an option that takes a value."""
    long: str = ""
    """Likewise, with an equals sign."""
    operands: int = 0
    """How many words come between the options and the program."""
    understood: str | None = None
    """The options that a task can do without or has a field for. None if the wrapper itself is lost."""


_SHELL = Wrapper("celuxo:", "login", understood="-c -e -u -x")
_CONTAINER = Wrapper("ditTe:u:w:", "detach interactive tty no-TTY rm no-deps env= user= workdir=", 1)
_COMPOSE = Wrapper("f:p:", "file= project-name= project-directory= env-file= profile=")
_FLOCK = "exclusive nonblocking nb close no-fork verbose timeout= wait= conflict-exit-code="
WRAPPERS = {
    **dict.fromkeys(["sh", "bash", "dash", "zsh"], _SHELL),
    **dict.fromkeys(["exec", "nohup", "run-one", "poetry run", "pdm run"], Wrapper(understood="")),
    **dict.fromkeys(["chronic", "cronic", "time", "pipenv run", "newrelic-admin run-program"], Wrapper()),
    **dict.fromkeys(["docker exec", "podman exec"], _CONTAINER),
    **dict.fromkeys(["docker compose", "docker-compose"], _COMPOSE),
    **{f"docker{gap}compose {verb}": _CONTAINER for gap in " -" for verb in ("exec", "run")},
    "python": Wrapper("BEIOsuW:X:m:", understood="-B -u -m"),
    "env": Wrapper("iu:C:", "ignore-environment unset= chdir=", understood=""),
    "uv run": Wrapper("q", "quiet frozen locked no-sync no-dev env-file= project= directory=", understood=""),
    "conda run": Wrapper("n:p:", "name= prefix= no-capture-output"),
    "flock": Wrapper("xenoFw:E:", _FLOCK, 1, understood="-x -e -n --exclusive --nonblocking --nb"),
    "setlock": Wrapper("nNxX", operands=1, understood="-n -N -x -X"),
    "timeout": Wrapper("vk:s:", "verbose foreground preserve-status kill-after= signal=", 1, understood=""),
    "nice": Wrapper("n:0123456789", "adjustment="),
    "ionice": Wrapper("tc:n:", "ignore class= classdata="),
    "sudo": Wrapper("EHinu:g:", "preserve-env set-home login non-interactive user= group="),
    "runuser": Wrapper("u:g:", "user= group="),
    "envdir": Wrapper(operands=1),
    "xvfb-run": Wrapper("an:s:e:", "auto-servernum server-num= server-args= error-file="),
    "cronitor exec": Wrapper("", "no-stdout", 1),
}


DJANGO = {"manage.py", "django-admin", "django-admin.py"}
SETUP = {"export", "source", ".", "set", "unset", "umask", "ulimit", "echo", "date"}
FILTERS = {"logger", "ts", "cat", "systemd-cat", "mail", "mailx", "grep", "egrep", "head", "tail", "tee"}
REPORTERS = {"curl", "wget", "echo", "printf", "date", "logger", "touch"}
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")

# Steps that only lead to the project and its Python, as the scheduler's own start does.
_NEEDLESS = re.compile(
    r"(cd|pushd|workon|conda activate) .*|(source|\.) (.*/)?activate|set -[eux]+|true|:|deactivate|popd"
)
_PYTHON = re.compile(r"(python|pypy)[\d.]*|\$\{?\w*PY\w*\}?")
_LOG = re.compile(r"/dev/.*|/proc/.*|.*[./_-]log([._-][^/a-z]*|\.\$[^/]*)?|.*\.err", re.IGNORECASE)
_PLAIN_FILE = re.compile(r"(.*/)?[^./]*(\.out|\.txt)?")


class UnknownProgram(ValidationError):
    """The line stops making sense at `program`."""

    def __init__(self, words: list[Word]) -> None:
        message = _("It runs %s, which is not a management command or a known way to start one.")
        super().__init__(message % quoted(_text(words)))
        self.program = words[0].text


@dataclass
class Call(Draft):
    words: list[str] = field(default_factory=list)
    """The command's name and arguments."""
    project: str = ""
    """The directory of its manage.py, if the line says."""
    lock: str = ""
    """The file that its first wrapper for locking takes."""
    _cd: list[Word] = field(default_factory=list)

    def read(self, command: str, variables: Mapping[str, str], depth: int = 0) -> None:
        for step in steps(command, variables):
            name = _name(step.words)
            if self.words:
                self._read_later_step(step)
            elif step.operator.startswith("|") and (step.operator, name) != ("||", "exit"):
                raise ValidationError(_("It depends on what comes before %s.") % quoted(_text(step.words)))
            elif _NEEDLESS.fullmatch(_text(step.words)) or step.operator == "||":
                self._cd = step.words if name in ("cd", "pushd") else self._cd
            elif name in SETUP or all(ASSIGNMENT.match(word.text) for word in step.words):
                self._lose(step.words)
            elif name == "sleep":
                message = _("It first waits, with %s. Use a later schedule, an interval or jitter instead.")
                raise ValidationError(message % quoted(_text(step.words)))
            elif (script := self._read_program(step.words)) is not None:
                if depth == 3:
                    raise UnknownProgram(step.words)
                self.read(script.replace("%", r"\%"), variables, depth + 1)
            self._read_redirections(step)

    def lost_to_store(self) -> list[str]:
        """Leaves out values and arguments, which may be passwords."""
        return [re.sub(r"^([^\s=>]+)[\s=].*", r"\1 …", part) for part in self.lost]

    def _lose(self, words: list[Word]) -> None:
        self.lost += [_text(words)] if words else []
        if _name(words) == "umask":
            self.notes.append(_("Its files get the scheduler's umask, and so may no longer be private."))
        elif _name(words) in ("export", "source", ".") or re.search(r"^\$\(|^\w+=|env", _text(words)):
            self.notes.append(_("It gets the scheduler's environment, not the one that the line sets up."))

    def _read_later_step(self, step: Step) -> None:
        name, text = _name(step.words), _text(step.words)
        if any(re.search(r"\b(manage\.py|django-admin|django)$|manage\.py ", w.text) for w in step.words):
            message = _("It goes on to run %s. Make a task of each command, and join them with @after.")
            raise ValidationError(message % quoted(text))
        if name == "exit" or _NEEDLESS.fullmatch(text):
            return
        if step.operator != "||" and name not in (FILTERS if "|" in step.operator else REPORTERS):
            raise ValidationError(_("It goes on to run %s, which may be its purpose.") % quoted(text))
        self._lose(step.words)
        if name == "tee":
            step.redirections += [(">", word.text) for word in step.words[1:] if word.text[:1] != "-"]

    def _read_redirections(self, step: Step) -> None:
        for operator, target in step.redirections:
            if target == "/dev/null" or (operator.endswith("&") and target.isdigit()):
                continue
            if operator.endswith("<"):
                raise ValidationError(_("It reads %s as its input.") % quoted(target))
            is_log = operator[0] == "2" or _LOG.fullmatch(target)
            like_a_log = ">>" in operator or re.search("/logs?/", target) or ("2>&", "1") in step.redirections
            if not (is_log or (like_a_log and _PLAIN_FILE.fullmatch(target))):
                message = _("It writes %s, which may be its purpose. Have the command write the file itself.")
                raise ValidationError(message % quoted(target))
            self.lost.append(f"{operator} {target}")
            self.notes.append(_("Its output is kept on the run."))
            if not is_log:
                message = _("Nothing will write %s. If that is more than a log, have the command write it.")
                self.notes.append(message % quoted(target))

    def _read_program(self, words: list[Word]) -> str | None:
        """Reads wrappers up to the management command. If one runs a script instead, returns the script."""
        rest, name = words, ""
        while rest and _name(rest) not in DJANGO:
            texts = [word.text for word in rest]
            if ASSIGNMENT.match(texts[0]) or (name == "env" and texts[0].startswith(("$(", "`"))):
                self._lose(rest[:1])
                rest = rest[1:]
                continue
            if _name(rest) in ("su", "runuser") and "-c" in texts[:-1]:
                self._lose(rest[: (at := texts.index("-c"))] + rest[at + 2 :])
                return texts[at + 1]
            name, options, rest = self._read_wrapper(rest)
            if name == "flock" and _name(rest) in ("-c", "--command"):
                options, rest = {"-c": ""}, rest[1:]
            if options.get("-c") == "" and len(rest) == 1:
                return rest[0].text
            if options.get("-m") == "django":
                rest = [Word("django-admin"), *rest]
            elif (
                options.get("-c") == "" or "-m" in options or (name == "python" and _name(rest) not in DJANGO)
            ):
                raise UnknownProgram(words)
        if not rest:
            raise UnknownProgram(words)
        project = PurePosixPath(rest[0].text).parent
        if _name(rest) == "manage.py" and (self._cd or project.name):
            self.project = normpath(PurePosixPath(_text(self._cd[-1:]), project))
        if (
            self._cd
            and _name(rest) == "manage.py"
            and project.name
            and project != PurePosixPath(self._cd[-1].text)
        ):
            self._lose(self._cd)
            self.notes.append(_("It runs in the scheduler's directory, so make any paths in it absolute."))
        self._read_arguments(rest[1:])
        return None

    def _read_wrapper(self, words: list[Word]) -> tuple[str, dict[str, str], list[Word]]:
        """The first wrapper's name and options, and the words after it."""
        name, rest = "python" if _PYTHON.fullmatch(_name(words)) else _name(words), words[1:]
        while True:  # once for the program, and once for each subcommand, as in "docker compose exec"
            wrapper = WRAPPERS.get(name, Wrapper())
            try:
                pairs, others = getopt([word.text for word in rest], wrapper.short, wrapper.long.split())
            except GetoptError:
                raise UnknownProgram(words) from None
            rest = rest[len(rest) - len(others) :]
            if f"{name} {_name(rest)}" not in WRAPPERS:
                break
            name, rest = f"{name} {_name(rest)}", rest[1:]
        if name not in WRAPPERS or len(rest) < wrapper.operands:
            raise UnknownProgram(words)
        options, operand, rest = dict(pairs), _text(rest[: wrapper.operands]), rest[wrapper.operands :]
        if name == "flock":  # not to wait at all is the same as -n
            pairs = [("-n", "") if _is_no_wait(*pair) else pair for pair in pairs]
            options = dict(pairs)
        if wrapper.understood is None:
            self._lose(words[: len(words) - len(rest)])
        elif lost := [
            f"{key} {value}".strip() for key, value in pairs if key not in wrapper.understood.split()
        ]:
            self._lose([*map(Word, [name, *lost])])
        if name == "setlock":  # the last of -n and -N counts
            options = dict([pair for pair in pairs if pair[0] in ("-n", "-N")][-1:])
        if name in ("flock", "setlock", "run-one"):
            self._read_lock(operand, {"-n": ""} if name == "run-one" else options)
        elif name == "timeout":
            self._read_timeout(operand)
        return name, options, rest

    def _read_lock(self, lock: str, options: dict[str, str]) -> None:
        gives_up = options.keys() & {"-n", "--nb", "--nonblocking"}
        self.fields.setdefault("overlap", (Overlap.SKIP if gives_up else Overlap.QUEUE).value)
        self.lost += [lock] if self.lock and lock else []  # a task has only one
        self.lock = self.lock or lock

    def _read_timeout(self, duration: str) -> None:
        if not re.fullmatch(r"\d*\.?\d+[smhd]?", duration):
            raise ValidationError(_("Its timeout, %s, is not a duration.") % quoted(duration))
        if limit := parse_duration(f"{duration}s" if duration[-1].isdigit() else duration):  # 0 means none
            self.fields["timeout"] = min(limit, self.fields.get("timeout", limit))

    def _read_arguments(self, words: list[Word]) -> None:
        remaining = iter(words)
        for word in remaining:
            if word.text.partition("=")[0] in ("--settings", "--pythonpath"):  # read only when Python starts
                self.lost.append(word.text if "=" in word.text else _text([word, next(remaining, Word())]))
            elif word.computed:
                raise ValidationError(_("Only the shell knows what %s stands for.") % quoted(word.text))
            elif "\ufffd" in word.text:
                raise ValidationError(_("The file is not UTF-8 text. Save it as UTF-8."))
            else:
                self.words.append(word.text)
        if not self.words:
            raise ValidationError(_("It names no command after manage.py."))


def _is_no_wait(option: str, value: str) -> bool:
    return option in ("-w", "--wait", "--timeout") and bool(re.fullmatch(r"0*\.?0+", value))


def _name(words: list[Word]) -> str:
    return words[0].text.rpartition("/")[2] if words else ""


def _text(words: list[Word]) -> str:
    return " ".join(word.text for word in words)
