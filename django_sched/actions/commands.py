"""Management commands as actions. Every use of argparse's private names is in this module."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser, call_command
from django.utils.translation import gettext as _

from django_sched.actions.kinds import COMMAND_PREFIX, EMPTY, Action, Parameter
from django_sched.text.user_input import without_colour


class Command(Action):
    takes_argument = False

    def __init__(self, path: str, command_class: type[BaseCommand]) -> None:
        self._class = command_class
        self._name = path.removeprefix(COMMAND_PREFIX)
        self._reads_argv = command_class.run_from_argv is not BaseCommand.run_from_argv
        self._parse_only = _without_effects(command_class)
        self._parser = self._parse_only.create_parser("", self._name)
        self.path = path
        self.doc = str(command_class.help)

    @cached_property
    def _own_arguments(self) -> list[argparse.Action]:
        """The parser's arguments, without the options that every command has."""
        common = {each.dest for each in BaseCommand().create_parser("", self._name)._actions}
        return [each for each in self._parser._actions if each.dest not in common]

    @cached_property
    def signature(self) -> str:  # type: ignore[override]
        formatter = argparse.HelpFormatter(prog="")
        formatter.add_usage(None, self._own_arguments, [], prefix="")
        return " ".join(without_colour(formatter.format_help()).split())  # coloured from Python 3.14

    @cached_property
    def parameters(self) -> list[Parameter]:
        return _parameters(self._own_arguments)

    def _fault(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, str] | None:
        try:
            if self._reads_argv:  # only the command knows what it accepts
                self._options_as_words(kwargs)
            else:
                call_command(self._parse_only, *args, **kwargs)
        except TypeError as error:
            return "kwargs", str(error)
        except SystemExit:
            return "args", _("the command would only print its help or version")
        except Exception as error:  # not only CommandError: an option's type can be any function
            return "args", str(error).removeprefix("Error: ")
        return None

    def start(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_command(self._name, *args, **kwargs)

    def run_in_own_process(self, /, *args: Any, **kwargs: Any) -> Any:
        """Enter the command as `manage.py` does, but for the system checks, which the scheduler has run."""
        sys.argv = [sys.argv[0], self._name, *_words(args)]
        if kwargs and not self._reads_argv:  # only call_command can pass values that are not text
            return self(*args, **kwargs)
        sys.argv += self._options_as_words(kwargs)
        command, result = self._class(), None
        execute = command.execute

        def execute_and_keep_result(*args: Any, **options: Any) -> Any:
            nonlocal result
            result = execute(*args, **{**options, "skip_checks": True, **kwargs})
            return result

        command.execute = execute_and_keep_result  # type: ignore[method-assign]
        try:
            command.run_from_argv(sys.argv[:])
        except SystemExit as ending:
            if isinstance(ending.__context__, CommandError):  # it says more than the exit code
                raise ending.__context__ from None
            raise
        return result

    def _options_as_words(self, options: Mapping[str, Any]) -> list[str]:
        """The command line for options that are named as `call_command` names them."""
        words: list[str] = []
        for name, value in options.items():
            option = next((each for each in _arguments(self._parser) if name in _names(each)), None)
            if option is None:
                if name not in (*self._class.base_stealth_options, *self._class.stealth_options):
                    raise TypeError(_("the command has no option %r") % name)
            elif option.nargs == 0:
                words += option.option_strings[:1] if value != option.default else []
            elif option.nargs is None and isinstance(value, list):  # an option that is repeated
                words += _words([[*option.option_strings[:1], item] for item in value])
            elif value is not None:
                words += _words([*option.option_strings[:1], value])
        return words


def _parameters(options: Iterable[argparse.Action]) -> list[Parameter]:
    """Empty for a command with subcommands, whose parameters depend on the one that is chosen."""
    options = list(options)
    if any(each.nargs == argparse.PARSER for each in options):
        return []
    return list({each.dest: _of_option(each) for each in options if each.help != argparse.SUPPRESS}.values())


def _of_option(option: argparse.Action) -> Parameter:
    kind: Any = option.type if option.type in (int, float) else str
    if option.nargs == 0:
        kind = (
            bool
            if isinstance(option.const, bool) or isinstance(option, argparse.BooleanOptionalAction)
            else Any
        )
    elif (
        option.nargs not in (None, "?")
        or isinstance(option.default, list)
        or "Append" in type(option).__name__
    ):
        kind = list
    named = bool(option.option_strings)
    return Parameter(
        option.dest,
        kind,
        EMPTY if option.required and option.nargs not in ("*", argparse.REMAINDER) else option.default,
        list(option.choices or ()),
        re.sub(r"%\((\w+)\)s", lambda found: str(getattr(option, found[1], "")), str(option.help or "")),
        positional=not named,
        keyword=named,
    )


def _words(values: Sequence[Any]) -> list[str]:
    return [str(item) for each in values for item in (each if isinstance(each, list | tuple) else [each])]


def _names(argument: argparse.Action) -> list[str]:
    return [argument.dest, *(flag.lstrip("-").replace("-", "_") for flag in argument.option_strings)]


def _arguments(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    """The arguments of a parser and of its subcommands."""
    for argument in parser._actions:
        yield argument
        if isinstance(argument, argparse._SubParsersAction):
            for subparser in argument.choices.values():
                yield from _arguments(subparser)


def _without_effects(command_class: Any) -> BaseCommand:
    """The command, parsing its arguments and doing nothing with them."""

    class ParseOnly(command_class):  # type: ignore[misc]
        __module__ = command_class.__module__

        def create_parser(self, *args: Any, **kwargs: Any) -> CommandParser:
            return self.cached_parser

        @cached_property
        def cached_parser(self) -> CommandParser:
            parser: CommandParser = super().create_parser("", self.__module__.rpartition(".")[2])
            for argument in _arguments(parser):
                # argparse opens such an argument, and so empties an output file, while it parses.
                if isinstance(argument.type, argparse.FileType) or argument.type is open:
                    argument.type = str
            return parser

        def execute(self, /, *args: Any, **options: Any) -> None:
            pass

    return ParseOnly()
