from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand

from django_sched import cli


class Command(BaseCommand):
    help = "Lists, runs, pauses, checks, exports and imports scheduled tasks."
    # A probe calls `sched health` often, and an unrelated error must not stand in the way of `sched pause`.
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        cli.add_subcommands(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        cli.execute(self.stdout, self.stderr, options)
