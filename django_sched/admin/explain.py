"""Puts into a sentence what the engine recorded about a run: how it ended, or what it waits for."""

from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from django_sched import api, conf
from django_sched.admin import history
from django_sched.models import Hold, Node, Run, SetAside, Task
from django_sched.models.database import UNREADABLE, utcnow
from django_sched.rules.states import CAUSED_BY_PREREQUISITE, State, Trigger, WaitingFor
from django_sched.templatetags.display import (
    Links,
    brief,
    link,
    listing,
    moment,
    outcome,
    relative,
    state_label,
)
from django_sched.text.durations import describe_duration
from django_sched.text.user_input import as_on_a_terminal


def split_error(run: Run) -> tuple[str, str]:
    """The sentence that an error starts with, and the rest: a traceback, mostly."""
    sentence, _newline, rest = as_on_a_terminal(run.error).partition("\n")
    return sentence, rest.strip("\n")


def used_runs(run: Run) -> list[Run]:
    return list(history.named().filter(pk__in=run.used or ()).order_by("task__name", "-scheduled_for"))


def explain(run: Run, links: Links) -> SafeString:
    if run.state == State.PENDING:
        return _why_pending(run, links)
    if run.state == State.RUNNING:
        if run.cancel_requested:
            return escape(_("It has been cancelled, and is being stopped."))
        return format_html(_("Started {when}, and still running."), when=relative(run.started_at or utcnow()))
    if run.state == State.COMPLETED:
        if run.parts is not None:
            return escape(
                ngettext("Completed, with %d part.", "Completed, with %d parts.", run.parts) % run.parts
            )
        if run.duration is None:
            return escape(_("Completed."))
        return format_html(_("Completed in {time}."), time=describe_duration(run.duration))
    cause = _cause(run)
    sentence = split_error(run)[0] or outcome(run)
    if target := _link_to_cause(run, cause, links):
        return format_html(_("{sentence} See {cause}."), sentence=sentence, cause=target)
    return escape(sentence)


def _cause(run: Run) -> Run | None:
    return history.named("cause_run_id").filter(pk=run.cause_run_id).first() if run.cause_run_id else None


def obstacle(run: Run) -> tuple[bool, Run | None]:
    """Whether a retry of this run would lack an input, and the run upstream where that trouble begins.

    The engine judges the run's inputs as they are now. There is no such run if the input has none at all.
    """
    if run.reason not in CAUSED_BY_PREREQUISITE:
        return False, None
    try:
        blocked_by = api.plan_retry(run, downstream=False).blocked_by
    except (ValidationError, *UNREADABLE):  # it has been retried meanwhile, or a task cannot be read
        return False, None
    return bool(blocked_by), Run.objects.root_cause(next(iter(blocked_by), None))


def _link_to_cause(run: Run, cause: Run | None, links: Links) -> SafeString | None:
    if cause and cause.part is not None:
        return links.run(cause, _("part %d") % cause.part)
    if cause:
        is_own = cause.task_id == run.task_id
        return links.run(
            cause, _("the run of %s") % brief(cause.scheduled_for) if is_own else cause.task.name
        )
    task = Task.objects.only("name").filter(pk=run.cause_task_id).first() if run.cause_task_id else None
    return links.task(task) if task else None


def _why_pending(run: Run, links: Links) -> SafeString:
    task = run.task
    if run.sent_at:
        text = _("Sent to the executor {name} {when}; none of its workers has taken it yet.")
        return format_html(text, name=task.executor, when=relative(run.sent_at))
    if run.scheduled_for > utcnow():
        return format_html(
            _("It is due {when}."), when=moment(run.scheduled_for, relative(run.scheduled_for))
        )
    if run.parts and Hold.objects.exists():
        return escape(_("Its parts have begun. No more of them start while the scheduler is on hold."))
    if Hold.objects.exists():
        return escape(_("Not started, because the scheduler is on hold."))
    if not (leader := Node.objects.leader()):
        schedulers = link(links.list_url(Node), _("no scheduler is running"))
        return format_html(_("Not started, because {cause}."), cause=schedulers)
    if set_aside := SetAside.objects.filter(task=task).first():
        return format_html(_("Not started, because its task is set aside: {cause}"), cause=set_aside.cause)
    if run.parts:
        return escape(_("Its parts are running."))
    if run.snoozes and run.due_at and run.due_at > utcnow():
        text = ngettext(
            "Snoozed {count} time. It is called again {when}. {why}",
            "Snoozed {count} times. It is called again {when}. {why}",
            run.snoozes,
        )
        return format_html(
            text, count=run.snoozes, when=moment(run.due_at, relative(run.due_at)), why=run.error
        )
    if run.trigger == Trigger.ONE_OFF and not task.enabled:
        return escape(_("It waits while its task is paused."))
    if run.waiting_for:
        return _waiting_for(run, links)
    if task.executor in ("", conf.LOCAL_EXECUTOR) and leader.busy >= leader.workers:
        busy_runs = link(links.list_url(Run, state__exact="running"), _("busy"))
        text = _("Waiting for a free worker: {count} of {count} are {busy}.")
        return format_html(text, count=leader.workers, busy=busy_runs)
    return escape(_("About to start."))


def _waiting_for(run: Run, links: Links) -> SafeString:
    cause = _cause(run)
    if run.waiting_for == WaitingFor.TURN and cause:
        earlier = links.run(cause, brief(cause.scheduled_for))
        return format_html(_("Waiting its turn behind the run of {earlier}."), earlier=earlier)
    if run.waiting_for == WaitingFor.TIME and run.due_at:
        is_retry = run.attempt > 1
        text = (
            _("Starts {when}, after its retry delay.") if is_retry else _("Starts {when}, delayed by jitter.")
        )
        return format_html(text, when=moment(run.due_at, relative(run.due_at)))
    if run.waiting_for == WaitingFor.PREREQUISITE and (name := _link_to_cause(run, cause, links)):
        state = state_label(cause).lower() if cause else _("no run yet")
        sentence = format_html(_("Waiting for {name} ({state})."), name=name, state=state)
        if until := run.waiting_until:
            return format_html(_("{} It gives up {}."), sentence, moment(until, relative(until)))
        return sentence
    if run.waiting_for == WaitingFor.GROUP:
        started = Q(state=State.RUNNING) | Q(state=State.PENDING, sent_at__isnull=False)
        busy = history.named().filter(started, task__group=run.task.group)[:100]
        text = _("Waiting for room in the group {group}, which is taken by {runs}.")
        return format_html(text, group=run.task.group, runs=listing(links.run(r, r.task.name) for r in busy))
    return format_html(_("Waiting for: {}."), run.get_waiting_for_display().lower())
