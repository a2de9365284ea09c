"""What the three model admins share: locking, permissions, history and pages of their own."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import connections, models, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.views.decorators.http import require_POST, require_safe

from django_sched.display import Links
from django_sched.models import Run, Task, graph

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

View = Callable[..., HttpResponse]


def require(allowed: bool) -> None:
    if not allowed:
        raise PermissionDenied


def locked(view: View) -> View:
    """A POST is one transaction, which takes its locks before it reads. Other requests take none."""

    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        if request.method != "POST":
            return view(request, *args, **kwargs)
        with graph.editing():
            return view(request, *args, **kwargs)

    return wrapper


class SchedAdmin(ModelAdmin):
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    list_per_page = 50

    @property
    def links(self) -> Links:
        return Links(self.admin_site.name)

    def own_urls(self) -> list[URLPattern]:
        return []

    def get_urls(self) -> list[URLPattern]:
        urls = self.own_urls() + super().get_urls()
        for url in urls:
            # ATOMIC_REQUESTS would read the session before `locked`, and SQLite would then refuse to write.
            for alias in connections:
                transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def route(self, pattern: str, name: str, view: View) -> URLPattern:
        name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        return path(pattern, self.admin_site.admin_view(view), name=name)

    def page_route(self, pattern: str, name: str, view: View) -> URLPattern:
        return self.route(pattern, name, require_safe(view))

    def button_route(self, pattern: str, name: str, view: View) -> URLPattern:
        return self.route(pattern, name, require_POST(locked(view)))

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return locked(super().changeform_view)(request, *args, **kwargs)

    def changelist_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return locked(super().changelist_view)(request, *args, **kwargs)

    def delete_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        return locked(super().delete_view)(request, *args, **kwargs)

    def has_run_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("django_sched.run_task")

    def has_pause_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("django_sched.pause_task")

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("django_sched.cancel_run")

    def find(self, request: HttpRequest, object_id: str) -> Any:
        if found := self.get_object(request, unquote(object_id)):
            return found
        raise Http404

    def find_to_view(self, request: HttpRequest, object_id: str) -> Any:
        found = self.get_object(request, unquote(object_id))
        require(self.has_view_or_change_permission(request, found))
        if not found:
            raise Http404
        return found

    def record(self, request: HttpRequest, objects: Iterable[models.Model], what: str) -> None:
        """Add an entry to the history of each object."""
        entries: Any = LogEntry.objects
        entries.log_actions(request.user.pk, list(objects), CHANGE, what)

    def show_task(self, task: Task) -> HttpResponse:
        return HttpResponseRedirect(self.links.task_url(task.pk))

    def show_run(self, request: HttpRequest, run: Run) -> HttpResponse:
        if self.admin_site.get_model_admin(Run).has_view_permission(request, run):
            return HttpResponseRedirect(self.links.run_url(run.pk))
        return self.show_task(run.task)

    def refuse(self, request: HttpRequest, error: ValidationError) -> None:
        self.message_user(request, " ".join(error.messages), messages.ERROR)

    def render(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        shared = {**self.admin_site.each_context(request), "opts": self.opts}
        return TemplateResponse(request, f"django_sched/admin/{template}.html", shared | context)


class ReadOnlyAdmin(SchedAdmin):
    """For the rows that the engine writes."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
