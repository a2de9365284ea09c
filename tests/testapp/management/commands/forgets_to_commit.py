"""A command that leaves its write uncommitted. `run_from_argv` then closes the connection."""

import sys

from django.core.management import BaseCommand

from tests.testapp.jobs.isolation import make_group


class Command(BaseCommand):
    def add_arguments(self, parser):
        parser.add_argument("ending", choices=["return", "exit"])

    def handle(self, ending, **options):
        make_group("lost", begin=True)
        if ending == "exit":
            sys.exit(0)
