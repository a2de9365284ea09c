"""`manage.py sched`, called in this process."""

import json
from io import StringIO
from typing import NamedTuple

from django.core.management import CommandError, call_command


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def sched(*args, **options):
    out, err = StringIO(), StringIO()
    try:
        call_command("sched", *args, stdout=out, stderr=err, **options)
    except CommandError as error:
        return Result(error.returncode, out.getvalue(), err.getvalue() + str(error))
    return Result(0, out.getvalue(), err.getvalue())


def imported(*args):
    """The outcome of each entry of an import, and its notes as one text."""
    items = sched("import", *args, "--json").json["items"]
    return [(item["outcome"], " ".join(item["notes"])) for item in items]
