"""The schedulers page: which one leads, how busy they are, and the hold."""

from typing import Any

from django import forms
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from django_sched import api, conf, health
from django_sched.admin.base import ReadOnlyAdmin, require
from django_sched.models import Hold, Run


class HoldForm(forms.Form):
    cause = forms.CharField(label=gettext_lazy("Why"), required=False, max_length=500)


class NodeAdmin(ReadOnlyAdmin):
    list_per_page = 200

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.route("hold/", "hold", self.hold_view),
            self.route("release/", "release", self.release_view),
        ]

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """The page has the button for the hold. Without `view_node` it has nothing else."""
        return super().has_view_permission(request, obj) or self.has_hold_permission(request)

    def hold_view(self, request: HttpRequest) -> HttpResponse:
        require(self.has_hold_permission(request))
        form = HoldForm(request.POST or None)
        if Hold.objects.filter(pk=Hold.MAINTENANCE).exists():
            self.message_warning(request, _("It was already on hold."))
        elif form.is_valid():
            hold = api.hold(by=request.user.get_username(), cause=form.cleaned_data["cause"])
            self.log_action(request, [hold], _("Put the scheduler on hold."))
        else:
            return self.confirm(request, [], "hold", title=_("Hold everything?"), button=_("Hold"), form=form)
        return self.redirect_to_list(request)

    def release_view(self, request: HttpRequest) -> HttpResponse:
        """Releases only the hold that the question showed."""
        require(self.has_hold_permission(request))
        if not (hold := Hold.objects.first()):
            self.message_warning(request, _("It was not on hold."))
        elif request.POST.get("since") == hold.since.isoformat():
            self.log_action(request, [hold], _("Released the hold."))
            api.release(by=request.user.get_username())
            self.message_success(request, _("Released the hold."))
        else:
            return self.confirm(
                request, [], "hold", title=_("Release the hold?"), button=_("Release"), hold=hold
            )
        return self.redirect_to_list(request)

    def get_role(self, node: Any) -> tuple[str, str]:
        """The kind of badge and its words."""
        if node.silence > conf.get().lease.total_seconds():
            return "failed", _("Silent")
        if node.remote:
            return "running", _("Executor's worker")
        if node.stopping:
            return "paused", _("Stopping")
        return ("completed", _("Leading")) if node.leads else ("idle", _("Standing by"))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        require(self.has_view_permission(request))
        everyone: Any = self.get_queryset(request)
        nodes = everyone.with_status().order_by("-leads", "remote", "-started_at")[: self.list_per_page]
        sees_nodes = super().has_view_permission(request)
        links = self.get_links(request)
        return self.render(
            request,
            "schedulers",
            title=_("Schedulers"),
            rows=sees_nodes and [(node, *self.get_role(node)) for node in nodes],
            health=sees_nodes and health.check(),
            hold=Hold.objects.first(),
            can_hold=self.has_hold_permission(request),
            running_url=links.list_url(Run, state__exact="running"),
            pending_url=links.list_url(Run, state__exact="pending"),
        )

    def change_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        require(self.has_view_permission(request) and request.method != "POST")
        return self.redirect_to_list(request)
