"""What the model admins share: routes, permissions, POSTs that act once, confirmations and history."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial, wraps
from hashlib import sha256
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from django.contrib import admin, messages
from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import IntegrityError, connections, models, transaction
from django.forms import Form
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from django_sched.models import Calendar, Node, Run, Submission, Task
from django_sched.models.cursor import forecast
from django_sched.models.database import read, utcnow, writing
from django_sched.templatetags.display import Links, brief, listing

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

View = Callable[..., HttpResponse]

SEARCH_LENGTH = 300
FILTER_LOOKUPS = ("exact", "id__exact", "isnull", "isempty", "gte", "lt")
"""What Django's own filters add to a field's name."""
ATTEMPTS = 3
REMEMBERED = timedelta(days=30)


class ConcurrentEdit(Exception):
    """A row changed between being checked and being written."""


def digest(*values: Any) -> str:
    """Stands for what a page showed, so that its POST can tell whether that still holds."""
    return sha256(ascii(values).encode()).hexdigest()


def atomic_post(view: View) -> View:
    """A POST that loses a race is run again, and sees what the winner wrote. A refusal becomes a message."""

    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        respond = partial(view, request, *args, **kwargs)
        if request.method != "POST":
            return respond()
        why = _("Someone else changed this at the same moment. Nothing was done; try again.")
        for attempt in range(1, ATTEMPTS + 1):
            try:
                return _once(request, respond)
            except ConcurrentEdit:
                continue
            except IntegrityError:
                if attempt == ATTEMPTS:
                    raise
            except ValidationError as error:
                why = " ".join(error.messages)
                break
        messages.error(request, why)
        return HttpResponseRedirect(request.get_full_path())

    return wrapper


def _once(request: HttpRequest, respond: Callable[[], HttpResponse]) -> HttpResponse:
    """Each page puts a new random `_once` in its forms, so an equal POST can only be a repeat."""
    with writing():
        if "_once" not in request.POST:
            return respond()
        user = str(request.user.pk)[:64]
        fields = sorted(pair for pair in request.POST.lists() if pair[0] != "csrfmiddlewaretoken")
        key = digest(user, request.path, fields)
        if earlier := Submission.objects.filter(key=key).first():
            messages.info(request, _("That was sent twice. It was carried out only once."))
            return HttpResponseRedirect(earlier.location)
        # A simultaneous repeat waits here for this row, and then fails on its key.
        submission = Submission.objects.create(key=key, user=user)
        response = respond()
        if isinstance(response, HttpResponseRedirect):
            submission.location = response.url
            submission.save()
            Submission.objects.filter(user=user, at__lt=utcnow() - REMEMBERED).delete()
        else:  # a question, or a form with errors
            submission.delete()
        return response


def require(allowed: bool) -> None:
    if not allowed:
        raise PermissionDenied


def is_confirmed(request: HttpRequest) -> bool:
    return "post" in request.POST


def selects_unseen_rows(request: HttpRequest) -> bool:
    """Whether an action is for all the rows of a filtered list, which the user has not been shown yet."""
    return request.POST.get("select_across", "0") != "0" and not is_confirmed(request)


class SchedAdmin(ModelAdmin):
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    list_per_page = 50
    change_list_template = "django_sched/admin/list.html"

    # Routes

    def get_extra_urls(self) -> list[URLPattern]:
        """The pages that Django's `ModelAdmin` does not have. Build each with `route`."""
        return []

    def get_urls(self) -> list[URLPattern]:
        urls = self.get_extra_urls() + super().get_urls()
        for url in urls:
            url.callback = self._explaining_404(url.callback)
            # ATOMIC_REQUESTS would read the session before `atomic_post`, and SQLite would refuse to write.
            for alias in connections:
                transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def _explaining_404(self, view: View) -> View:
        @wraps(view)
        def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            try:
                return view(request, *args, **kwargs)
            except Http404:
                response = self.render(request, "gone", title=_("Not found"), back=self.list_url(request))
                response.status_code = 404
                return response

        return wrapper

    def route(self, pattern: str, name: str, view: View) -> URLPattern:
        """A URL for staff only, named like the admin's own: `django_sched_<model>_<name>`."""
        name = f"{self.opts.app_label}_{self.opts.model_name}_{name}"
        return path(pattern, self.admin_site.admin_view(atomic_post(view)), name=name)

    def changeform_view(
        self, request: HttpRequest, object_id: Any = None, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        context = self.get_page_context(request) | (extra_context or {})
        return atomic_post(super().changeform_view)(request, object_id, form_url, context)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {"title": capfirst(self.opts.verbose_name_plural), **self.get_page_context(request)}
        return atomic_post(super().changelist_view)(request, context | (extra_context or {}))

    # Permissions and look-ups

    def has_run_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("django_sched.run_task")

    def has_pause_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("django_sched.pause_task")

    def has_cancel_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("django_sched.cancel_run")

    def has_hold_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("django_sched.hold_scheduler")

    def has_permission_on(self, request: HttpRequest, model: Any, verb: str, obj: Any = None) -> bool:
        """Asks another model's admin, which the site may have unregistered."""
        if not self.admin_site.is_registered(model):
            return False
        return bool(getattr(self.admin_site.get_model_admin(model), f"has_{verb}_permission")(request, obj))

    def get_object_or_404(self, request: HttpRequest, object_id: str) -> Any:
        if found := self.get_object(request, unquote(object_id)):
            return found
        raise Http404

    def get_viewable_object(self, request: HttpRequest, object_id: str) -> Any:
        found = self.get_object(request, unquote(object_id))
        require(self.has_view_or_change_permission(request, found))
        if not found:
            raise Http404
        return found

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Allow only the filters' look-ups. With `?kwargs__icontains=`, a viewer could guess a secret."""
        allowed = {"id"}
        for each in self.get_list_filter(request) if request else self.list_filter:
            spec: Any = each[0] if isinstance(each, tuple | list) else each
            if isinstance(spec, str):
                allowed |= {spec, *(f"{spec}__{ending}" for ending in FILTER_LOOKUPS)}
            else:
                allowed |= {
                    getattr(spec, "parameter_name", ""),
                    *getattr(spec, "form_class", Form).base_fields,
                }
        fields = {name for field in self.opts.get_fields() for name in (field.name, f"{field.name}_id")}
        return lookup in allowed or lookup.partition("__")[0] not in fields

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        if len(search_term) > SEARCH_LENGTH:  # each word adds to the query, and databases have limits
            return queryset.none(), False
        return self.search(request, queryset, search_term.replace("\0", "").strip())

    def search(self, request: HttpRequest, queryset: Any, text: str) -> tuple[Any, bool]:
        return super().get_search_results(request, queryset, text)

    # Actions

    def action_checkbox(self, obj: models.Model) -> Any:
        # Django's script for its own checkbox remembers the rows, but ours come and go.
        box = '<input type="checkbox" name="_selected_action" value="{}" aria-label="{}">'
        return format_html(box, obj.pk, _("Select %s") % obj)

    def response_action(self, request: HttpRequest, queryset: Any, *args: Any, **kwargs: Any) -> Any:
        """Acts on the rows that the user saw, whether or not they still match the list's filters."""
        if "shown" in request.POST:
            queryset = self.get_confirmed_rows(request)
        elif request.POST.get("select_across", "0") == "0":
            queryset = self.get_queryset(request)
        return super().response_action(request, queryset, *args, **kwargs)

    def get_confirmed_rows(self, request: HttpRequest) -> Any:
        ids = [int(pk) for pk in request.POST["shown"].split(",") if pk.isdecimal() and len(pk) < 19]
        return self.get_queryset(request).filter(pk__in=ids)

    def confirm(
        self, request: HttpRequest, rows: Collection[Any], template: str = "confirm", **context: Any
    ) -> TemplateResponse:
        """A page that asks before acting. Its answer repeats the request, for exactly these `rows`."""
        links = self.get_links(request)
        posted = [
            (name, request.POST[name]) for name in ("action", "_selected_action") if name in request.POST
        ]
        back = request.get_full_path() if posted else next(map(links.of, rows), "") or self.list_url(request)
        shown = ",".join(str(row.pk) for row in rows)
        return self.render(request, template, rows=rows, shown=shown, posted=posted, back=back, **context)

    def log_action(self, request: HttpRequest, objects: Iterable[models.Model], message: str) -> None:
        """Adds an entry to the history of each object, in one query."""
        entries: Any = LogEntry.objects
        entries.log_actions(request.user.pk, list(objects), CHANGE, message)

    # Responses

    def get_links(self, request: HttpRequest) -> Links:
        """Links to the pages that this user may open. Those of this model remember the list's filters."""
        everything = (Task, Run, Node, Calendar)
        viewable = {model for model in everything if self.has_permission_on(request, model, "view_or_change")}
        return Links(self.admin_site.name, viewable, {self.model: self.get_preserved_filters(request)})

    def get_page_context(self, request: HttpRequest) -> dict[str, Any]:
        context: dict[str, Any] = {"links": self.get_links(request)}
        if "X-Sched-Refresh" in request.headers:  # leave the messages for a page that will show them
            context["messages"] = ()
        return context

    def render(self, request: HttpRequest, template: str, **context: Any) -> TemplateResponse:
        request.current_app = self.admin_site.name
        shared = {
            **self.admin_site.each_context(request),
            **self.get_page_context(request),
            "opts": self.opts,
        }
        return TemplateResponse(request, f"django_sched/admin/{template}.html", shared | context)

    def redirect_to(self, request: HttpRequest, obj: Task | Run) -> HttpResponse:
        """To the object's page or, if the user may not open it, to the nearest page that they may."""
        links = self.get_links(request)
        task_url = links.task_url(obj.task_id) if isinstance(obj, Run) else ""
        return HttpResponseRedirect(links.of(obj) or task_url or links.home())

    def list_url(self, request: HttpRequest) -> str:
        links = self.get_links(request)
        return links.list_url(self.model) or links.home()

    def redirect_to_list(self, request: HttpRequest) -> HttpResponse:
        return HttpResponseRedirect(self.list_url(request))

    def redirect_to_plan(self, request: HttpRequest, form: Any) -> HttpResponse:
        """A plan is shown by a GET, so that the Back button can return to it."""
        if "counted" in request.POST:
            text = _("Nothing was made yet, because these are not the runs that were counted.")
            self.message_warning(request, text)
        query = {name: value for name, value in request.GET.items() if name not in form.fields}
        query |= {name: request.POST[name] for name in form.fields if name in request.POST}
        return HttpResponseRedirect(f"{request.path}?{urlencode(query | {'count': ''})}")

    @contextmanager
    def reporting_moves(self, request: HttpRequest, tasks: "models.QuerySet[Task]") -> Iterator[None]:
        """Says which of these tasks no longer have the run that was planned for them."""
        before = forecast(read(tasks.all()))
        yield
        links, moves = self.get_links(request), []
        positions = forecast(edited := read(tasks.filter(enabled=True).order_by("name")))
        for task in (task for task in edited if task.pk in before):
            old, new = before[task.pk].fires_at, positions[task.pk].fires_at
            if old and old != new:
                times = {"old": brief(old), "new": brief(new) if new else _("none")}
                moves.append(format_html(_("{task} (from {old} to {new})"), task=links.task(task), **times))
        if moves:
            self.message_warning(request, format_html(_("The next run has moved: {}."), listing(moves)))

    def message_success(self, request: HttpRequest, text: str) -> None:
        self.message_user(request, text, messages.SUCCESS)

    def message_warning(self, request: HttpRequest, text: str) -> None:
        self.message_user(request, text, messages.WARNING)

    def message_error(self, request: HttpRequest, *sentences: str) -> None:
        self.message_user(request, " ".join(sentences), messages.ERROR)


class ReadOnlyAdmin(SchedAdmin):
    """For the rows that the engine writes."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
