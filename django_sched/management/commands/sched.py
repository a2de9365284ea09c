from argparse import ArgumentParser, Namespace
from typing import Any, NoReturn

from django.core.exceptions import ImproperlyConfigured, ObjectDoesNotExist, ValidationError
from django.core.management.base import BaseCommand, CommandError
from django.db import Error as DatabaseError
from django.db import OperationalError, ProgrammingError
from django.utils.translation import gettext as _

from django_sched.cli import import_export, operations, runs, tasks
from django_sched.cli.arguments import Subcommands
from django_sched.cli.console import Console, Exit, printable


class Command(BaseCommand):
    help = "Lists, runs, pauses, checks, exports and imports scheduled tasks."
    # A probe calls `sched health` often, and an unrelated error must not stand in the way of `sched pause`.
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        subcommands = Subcommands(parser)
        for module in (tasks, runs, operations, import_export):
            module.declare(subcommands)

    def handle(self, *args: Any, **options: Any) -> None:
        console = Console(self.stdout, self.stderr, as_json=options["json"], quiet=not options["verbosity"])

        def fail(message: str, code: int, cause: BaseException) -> NoReturn:
            if console.as_json and not console.has_answered:
                console.answer({"error": message})
            raise CommandError(printable(message, lines=True), returncode=code) from cause

        try:
            options["handler"](console, Namespace(**options))
        except CommandError as error:
            fail(str(error), error.returncode, error)
        except ValidationError as error:
            fail("\n".join(error.messages), Exit.MISTAKE, error)
        except (ObjectDoesNotExist, ImproperlyConfigured) as error:
            fail(str(error), Exit.MISTAKE, error)
        except DatabaseError as error:
            message = _("The database failed: %s") % str(error).strip()
            if isinstance(error, OperationalError | ProgrammingError) and "django_sched_" in message:
                message += "\n" + _("Has `migrate` been run?")
            fail(message, Exit.DATABASE, error)
        except KeyboardInterrupt as error:
            fail(_("Interrupted."), Exit.INTERRUPTED, error)
