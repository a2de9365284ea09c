"""The services of one scheduler, as its loop sees them."""

from collections.abc import Callable

from django_sched.engine.tick import Tick
from django_sched.services.alerts import AlertService
from django_sched.services.base import stop
from django_sched.services.code_versions import VersionCoordinator
from django_sched.services.deadlines import DeadlineService
from django_sched.services.pruning import Pruner
from django_sched.services.reporting import Reporter


class Services:
    """Only `stop` ever waits. `permit` is told whether this scheduler may lead."""

    def __init__(self, node: str, permit: Callable[[bool], None]) -> None:
        self._reporter = Reporter()
        self._alerts = AlertService()
        self._deadlines = DeadlineService(self._alerts.check_all)
        self._pruner = Pruner()
        self._versions = VersionCoordinator(node, permit)
        self._status = (False, False)

    def start(self) -> None:
        self._reporter.start()
        for service in (self._alerts, self._deadlines, self._pruner, self._versions):
            service.start()

    @property
    def is_sound(self) -> bool:
        return self._versions.is_sound

    def committed(self, tick: Tick, *, leading: bool, held: bool) -> None:
        """Call after each tick's commit. Only a leader knows whether scheduling is `held`."""
        self._reporter.report(tick.events)
        self._alerts.notice(tick.events)
        self._deadlines.notice(tick.edited_tasks)
        if (leading, held) != self._status:
            self._status, self._pruner.leading = (leading, held), leading and not held
            self._deadlines.lead(leading and not held)
            if leading:  # take up what the last leader left, or what has waited for the release
                self._alerts.check_all()
                self._pruner.wake()
                self._versions.wake()

    def database_failed(self) -> None:
        """Call when the loop has lost the database. Another one may answer in its place."""
        self._versions.check_for_copy()

    def peer_seen(self) -> None:
        """Call when another scheduler is alive. One that is alone does not poll for newer code."""
        self._versions.wake()

    def stop(self) -> None:
        stop(self._alerts, self._deadlines, self._pruner, self._versions)
        self._reporter.stop()
