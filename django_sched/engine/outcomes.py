"""What is stored of a job's outcome when there is more to say, or when the database refuses a part of it."""

import json
from collections.abc import Iterator
from itertools import product

from django.utils.translation import gettext as _

from django_sched.executors.messages import Outcome
from django_sched.text.durations import describe_duration
from django_sched.text.results import marker_text


def after_being_lost(outcome: Outcome) -> Outcome:
    text = _("It was given up as lost. Its process came back, and reported: %s")
    return outcome._replace(error=text % (outcome.error or _("the job completed.")))


def with_callback(timed_out: Outcome, callback: Outcome) -> Outcome:
    """The timed-out run, with what its `on_timeout` printed and how that ended."""
    details = {"path": callback.job.on_timeout, "time": describe_duration(callback.duration)}
    error, last_line = timed_out.error, _("--- The callback completed in %(time)s. ---")
    if callback.reason:
        last_line = _("--- The callback failed after %(time)s. ---")
        error += "\n\n" + _("The timeout callback %(path)s failed too:") % details + f" {callback.error}"
    parts = [
        timed_out.output,
        _("--- Timeout callback %(path)s ---") % details,
        callback.output,
        last_line % details,
    ]
    return timed_out._replace(error=error, output="".join(f"{part.rstrip()}\n" for part in parts if part))


def reduced(outcome: Outcome) -> Iterator[Outcome]:
    """Versions of an outcome that leave out more and more, for a database that refuses it."""
    error, output = escaped(outcome.error), escaped(outcome.output)
    refused = _("[not stored: the database refused it]")
    texts = [
        (outcome.error, outcome.output),
        (error, output),
        (error, output and refused),
        (error and refused, output),
        (error and refused, output and refused),
        ("", ""),
    ]
    results = [outcome.result]
    if outcome.result:
        note = json.dumps(marker_text(_("the database refused it")))
        results += [json.dumps(json.loads(outcome.result)), note]
    for (error, output), result in product(dict.fromkeys(texts), dict.fromkeys(results)):
        if (other := outcome._replace(error=error, output=output, result=result)) != outcome:
            yield other


def escaped(text: str) -> str:
    """The text in ASCII, which a database of any encoding accepts."""
    return text.encode("ascii", "backslashreplace").decode()
