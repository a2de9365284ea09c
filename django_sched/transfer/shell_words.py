"""A crontab's command, split as cron and then the shell would split it.

`shlex` forgets what was quoted, and so cannot tell the argument ">" from a redirection.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

_PART = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\([^()]*\)|`[^`]*`|[^\s;&|<>()'"`\\]"""
_TOKEN = re.compile(
    rf"""\s*(?:(?P<comment>\#.*)|(?P<redirection>[\d&]?>[>&]?|\d?<)|(?P<operator>&&|\|[|&]?|[;&()])
    |(?P<word>(?:{_PART})++))""",
    re.VERBOSE,
)
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Za-z_]\w*)")
_PIECE = re.compile(rf"{_VARIABLE.pattern}|{_PART}")
_PIECE_IN_QUOTES = re.compile(rf'{_VARIABLE.pattern}|\\[$`"\\]|.')


@dataclass
class Word:
    text: str = ""
    computed: bool = False
    """Whether the shell would replace some of it with what only it can know."""


@dataclass
class Step:
    """One program with its arguments."""

    after: str
    """The operator before it."""
    words: list[Word] = field(default_factory=list)
    redirections: list[tuple[str, str]] = field(default_factory=list)


def steps(command: str, variables: Mapping[str, str]) -> list[Step]:
    found, redirection, position = [Step("")], "", 0
    command = command.rstrip()
    while position < len(command):
        if not (token := _TOKEN.match(command, position)):
            raise ValidationError(_("A quote is not closed, or the line ends with a backslash."))
        position = token.end()
        if token["redirection"]:
            redirection = token["redirection"]
        elif token["operator"] and token["operator"] not in "()":
            found.append(Step(token["operator"]))
        elif word := token["word"]:
            if re.search(r"(?<!\\)%", word):
                raise ValidationError(_(r"Cron ends the command at a %, unless it is written \%."))
            words = _expand(word.replace(r"\%", "%"), variables)
            if redirection:
                found[-1].redirections.append((redirection, " ".join(each.text for each in words)))
                redirection = ""
            else:
                found[-1].words += words
    return [step for step in found if step.words]


def _expand(typed: str, variables: Mapping[str, str]) -> list[Word]:
    words = [Word(computed=typed.startswith("~"))]
    for piece in _PIECE.finditer(typed):
        text, name = piece[0], piece[1] or piece[2]
        if name in variables:
            first, *others = re.split(r"\s+", variables[name])
            words[-1].text += first
            words += map(Word, others)
        elif text.startswith('"'):
            _add_quoted(words[-1], text[1:-1], variables)
        elif text.startswith(("'", "\\")):
            words[-1].text += text[1:-1] if text[0] == "'" else text[1]
        else:
            words[-1].text += text
            words[-1].computed |= text[0] in "$`*?["
    return [word for word in words if word.text or "'" in typed or '"' in typed]


def _add_quoted(word: Word, inside: str, variables: Mapping[str, str]) -> None:
    for piece in _PIECE_IN_QUOTES.finditer(inside):
        text, name = piece[0], piece[1] or piece[2]
        if name in variables:
            word.text += variables[name]
        else:
            word.text += text[-1] if text[0] == "\\" else text
            word.computed |= text[0] in "$`"
