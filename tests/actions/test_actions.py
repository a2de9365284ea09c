import functools
import importlib
import importlib.util
import os
import signal
import subprocess
import sys
from textwrap import dedent

import pytest
from django.core.exceptions import ValidationError

from django_sched import actions, testing
from django_sched.actions import allowlist
from django_sched.executors.execute import execute
from tests.executors.pools import job

# The library that each version of Django goes with.
TASKS = "django.tasks" if importlib.util.find_spec("django.tasks") else "django_tasks"

COMMAND = """
    import argparse
    from django.core.management import BaseCommand

    class Command(BaseCommand):
        help = "Count the stock."

        def add_arguments(self, parser):
            parser.add_argument("region")
            parser.add_argument("--top", type=int, default=1)
            parser.add_argument("--to", type=argparse.FileType("w"))

        def handle(self, region, top, **options):
            return f"{region} {top}"
"""
FILES = {
    "store/__init__.py": "",
    "store/helpers.py": """
        import functools
        from os import getcwd

        def polite(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        def rude(function):
            return lambda *args: function(*args)

        def supplying(function):
            @functools.wraps(function)
            def wrapper(region):
                return function("client", region)
            return wrapper

        def tidy(): ...
        def _hidden(): ...
    """,
    "store/jobs/__init__.py": """
        import asyncio, functools, os, signal
        from os import system
        from django.core.management import call_command
        from store.helpers import polite, rude, supplying, tidy
        from store.jobs._inner import exported

        LIMIT = 3
        unwound = []
        wrapped_system = polite(system)
        hidden_system = rude(system)
        partial_command = functools.partial(call_command, "check")

        def report(region, top=3, *, self=None):
            '''Sum up a region.'''
            return region, top, self

        def keywords(*, day): ...
        def _private(): ...

        class Report: ...

        async def fetch(n):
            await asyncio.sleep(0)
            return n

        async def count_sessions():
            from django.contrib.sessions.models import Session
            return await Session.objects.acount()

        async def hang():
            asyncio.get_running_loop().call_soon(signal.setitimer, signal.ITIMER_VIRTUAL, 0.001)
            try:
                await asyncio.sleep(0)
                while True: ...
            finally:
                await asyncio.sleep(0)
                unwound.append(True)

        @polite
        async def decorated_fetch(n): return n

        @rude
        @rude
        def rudely(n): return n

        @supplying
        def supplied(client, region): return region

        @functools.cache
        def cached(n): return n

        def lines(): yield
        async def async_lines(): yield

        @polite
        def decorated_lines(): yield

        @rude
        def hidden_lines(): yield
    """,
    "store/jobs/_inner.py": "def exported(n): return n",
    "store/jobs/deep/__init__.py": "",
    "store/jobs/deep/down.py": "def dig(n): return n",
    "store/jobs/exits.py": "raise SystemExit('no key')",
    "store/jobs/needs.py": "import a_missing_library",
    "store/jobs/typo.py": "def (",
    "store/jobsite.py": "def build(): ...",
    "store/tasks.py": f"""
        from celery import Celery, shared_task
        from {TASKS} import task

        app = Celery(set_as_current=False)

        @shared_task
        def shared(n): return n

        @app.task(bind=True, autoretry_for=[KeyError])
        def bound(self, n): return self.request.args[0]

        @task
        def queued(n): return n

        @task(takes_context=True)
        async def with_context(context, n): return context.task_result.args[0] * context.attempt
    """,
    "store/management/commands/stock.py": COMMAND,
    "site_config/__init__.py": "",
    "site_config/cron.py": "def sweep(): ...",
    "jobs.py": "def loose(): ...",
    ".venv/lib/site-packages/vendor/__init__.py": "",
    ".venv/lib/site-packages/vendor/tasks.py": "def wipe(): ...",
    ".venv/lib/site-packages/vendor/management/commands/wipe.py": COMMAND,
    ".venv/src/checkout/edited/__init__.py": "",
    ".venv/src/checkout/edited/tasks.py": "def wipe(): ...",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    for name, source in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(dedent(source))
    yield root
    for name in [*sys.modules]:
        if name.partition(".")[0] in ("store", "site_config", "vendor", "edited"):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def project(root, settings, monkeypatch):
    """A project with its virtualenv inside its folder."""
    folders = [root, root / ".venv/lib/site-packages", root / ".venv/src/checkout"]
    monkeypatch.setattr(sys, "path", [*map(str, folders), *sys.path])
    monkeypatch.setattr(sys, "prefix", str(root / ".venv"))
    monkeypatch.setattr(allowlist, "_trusted", set())
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "site_config.settings.production")
    settings.INSTALLED_APPS = ["django.contrib.sessions", "django_sched", "store", "vendor", "edited"]
    settings.SCHED = {}


def refusal(path):
    with pytest.raises(ValidationError) as error:
        actions.resolve(path)
    [message] = error.value.messages
    return message


@pytest.mark.parametrize(
    "name",
    [
        *("jobs.fetch", "jobs.decorated_fetch", "jobs.rudely", "jobs.supplied", "jobs.cached"),
        *("jobs.exported", "jobs.deep.down.dig"),
        *("tasks.shared", "tasks.bound", "tasks.queued", "tasks.with_context"),
    ],
)
def test_every_kind_runs_to_its_end(name):
    action = actions.resolve(f"store.{name}")
    action.check_arguments([7], {})
    assert action.takes_argument
    assert action(7) == 7


def test_a_generator_that_a_decorator_hides_does_not_count_as_having_run():
    error = execute(job("", action="store.jobs.hidden_lines")).error
    assert "TypeError: hidden_lines is a generator" in error


def test_a_context_has_the_runs_attempt():
    with testing.FakeRun(attempt=3):
        assert actions.resolve("store.tasks.with_context")(7) == 21


def test_a_function_describes_itself():
    action = actions.resolve("store.jobs.report")
    assert (action.signature, action.doc) == ("(region, top=3, *, self=None)", "Sum up a region.")
    assert action("eu", self=1) == ("eu", 3, 1)
    assert actions.resolve("store.jobs.report") is action
    assert not actions.resolve("site_config.cron.sweep").takes_argument
    assert {actions.resolve(f"store.tasks.{name}").signature for name in ("bound", "with_context")} == {"(n)"}


def test_a_command_describes_itself_and_runs():
    action = actions.resolve("manage:stock")
    assert (action.signature, action.doc) == ("[--top TOP] [--to TO] region", "Count the stock.")
    assert action("eu", "--top", 2) == action("eu", top=2) == "eu 2"


@pytest.mark.django_db
def test_an_async_job_can_use_the_orm():
    assert actions.resolve("store.jobs.count_sessions")() == 0


def test_a_signal_can_interrupt_an_async_job():
    class Interrupted(BaseException):
        pass

    def interrupt(*args):
        raise Interrupted

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(Interrupted):
            actions.resolve("store.jobs.hang")()
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert sys.modules["store.jobs"].unwound == [True]


@pytest.mark.parametrize(
    "path",
    [
        *("os.system", "jobs.loose", "store.helpers.tidy", "store.jobsite.build"),
        *("store.jobs._private", "store.jobs._inner.exported"),
        *("store.jobs.system", "store.jobs.call_command", "store.jobs.tidy"),
        *("store.jobs.wrapped_system", "store.jobs.hidden_system", "store.jobs.partial_command"),
        *("vendor.tasks.wipe", "edited.tasks.wipe", "manage:wipe", "manage:flush"),
    ],
)
def test_a_refusal_prints_the_line_that_allows_it(path, settings):
    assert refusal(path).endswith(f'SCHED = {{"ALLOWED_ACTIONS": ["{path}"]}}')
    settings.SCHED = {"ALLOWED_ACTIONS": [path]}
    assert actions.resolve(path).path == path
    sys.modules.pop("jobs", None)
    settings.SCHED = {}
    assert "not allowed" in refusal(path)


@pytest.mark.parametrize("path", ["store.job.report", "stor.jobs.report"])
def test_a_misspelt_module_gets_a_suggestion(path):
    assert refusal(path).endswith('Did you mean "store.jobs.report"?')


def test_a_refused_path_is_not_imported():
    sys.modules.pop("vendor.tasks", None)
    assert "not allowed" in refusal("vendor.tasks.wipe")
    assert "vendor.tasks" not in sys.modules


def test_the_scheduler_is_not_an_own_app():
    assert allowlist.own_apps() == ["store"]


def test_the_src_folder_of_a_system_python_holds_projects(monkeypatch):
    monkeypatch.setattr(sys, "base_prefix", sys.prefix)
    assert allowlist.own_apps() == ["store", "edited"]


def test_an_installed_project_owns_its_top_level_package(monkeypatch):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "vendor.settings")
    assert allowlist.own_apps() == ["store", "vendor"]
    assert actions.resolve("manage:wipe").path == "manage:wipe"


@pytest.mark.parametrize("module", ["", "settings"])
def test_settings_outside_a_package_allow_only_the_apps(monkeypatch, module):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", module)
    assert allowlist.job_roots() == ["store.jobs", "store.tasks", "store.cron"]


def test_a_wildcard_allows_only_what_is_public_and_defined_there(settings):
    settings.SCHED = {"ALLOWED_ACTIONS": ["store.helpers.*"]}
    assert actions.resolve("store.helpers.tidy")() is None
    assert "defined elsewhere" in refusal("store.helpers.getcwd")
    assert "private" in refusal("store.helpers._hidden")
    assert "not a module" in refusal("store.helpers.functools.reduce")


def test_code_can_trust_one_function():
    actions.trust("store.helpers.tidy")
    assert actions.resolve("store.helpers.tidy")() is None
    assert "not allowed" in refusal("store.helpers.polite")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("store.jobs.os.system", "store.jobs.os is not a module"),
        ("store.jobs.report.__globals__", "private"),
        ("store.jobs.os", "not a function"),
        ("store.jobs.LIMIT", "not a function"),
        ("store.jobs.Report", "not a function"),
        ("store.jobs.lines", "generator"),
        ("store.jobs.async_lines", "generator"),
        ("store.jobs.decorated_lines", "generator"),
        ("store.jobs.reprot", 'Did you mean "store.jobs.report"?'),
        ("store.cron.sweep", "no module store.cron"),
        ("store.jobs.exits.run", "SystemExit: no key"),
        ("store.jobs.needs.run", "No module named 'a_missing_library'"),
        ("store.jobs.typo.run", "SyntaxError"),
        ("manage:stok", 'Did you mean "manage:stock"?'),
        ("manage:stock --top 2 'far east'", '"manage:stock" as the action, and ["--top", "2", "far east"]'),
        ("report", "dotted path"),
        ("store/jobs.py", "dotted path"),
        ("", "dotted path"),
    ],
)
def test_a_refusal_names_the_cause(path, words):
    assert words in refusal(path)


@pytest.mark.parametrize(
    ("path", "args", "kwargs", "field"),
    [
        ("store.jobs.report", [], {}, "args"),
        ("store.jobs.report", [1, 2, 3], {}, "args"),
        ("store.jobs.report", "eu", {}, "args"),
        ("store.jobs.report", ["eu"], [], "kwargs"),
        ("store.jobs.report", [], {"regoin": "eu"}, "kwargs"),
        ("store.jobs.report", ["eu"], {"region": "eu"}, "kwargs"),
        ("store.jobs.keywords", [], {}, "kwargs"),
        ("store.jobs.decorated_fetch", [], {}, "args"),
        ("store.tasks.bound", [1, 2], {}, "args"),
        ("manage:stock", [], {}, "args"),
        ("manage:stock", [], {"top": 2}, "args"),
        ("manage:stock", ["eu", "--top", "many"], {}, "args"),
        ("manage:stock", ["--help"], {}, "args"),
        ("manage:stock", ["eu"], {"tpo": 2}, "kwargs"),
    ],
)
def test_bad_arguments_name_their_field(path, args, kwargs, field):
    with pytest.raises(ValidationError) as error:
        actions.resolve(path).check_arguments(args, kwargs)
    assert error.value.code == field


def test_checking_a_command_has_no_effect(tmp_path, capsys):
    (output := tmp_path / "stock.csv").write_text("yesterday")
    actions.resolve("manage:stock").check_arguments(["eu", "--to", str(output)], {"top": 2})
    assert (output.read_text(), capsys.readouterr().out) == ("yesterday", "")


@pytest.mark.parametrize(
    "path",
    [
        "store.jobs.report",
        "store.jobs.cached",
        "store.tasks.shared",
        "store.tasks.bound",
        "store.tasks.queued",
    ],
)
def test_the_path_of_a_function_or_task(path):
    module, _, name = path.rpartition(".")
    assert actions.path_of(getattr(importlib.import_module(module), name)) == path


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        (' "store.jobs.report()"\u200b\n', "store.jobs.report"),
        ("store.jobs:report", "store.jobs.report"),
        ("Manage: stock", "manage:stock"),
        ("python manage.py stock", "manage:stock"),
    ],
)
def test_typed_paths(typed, path):
    assert actions.path_of(typed) == path


def test_what_a_worker_cannot_import_has_no_path():
    def nested(): ...

    script = {"__name__": "__main__"}
    exec("def job(): ...", script)
    for function in (
        nested,
        lambda: None,
        script["job"],
        functools.partial(print),
        Exception().add_note,
        None,
    ):
        with pytest.raises(ValidationError):
            actions.path_of(function)


def test_job_modules():
    submodules = [f"store.jobs.{name}" for name in ("deep", "deep.down", "exits", "needs", "typo")]
    assert actions.job_modules() == ["store.jobs", *submodules, "store.tasks", "site_config.cron"]


def test_discover_lists_what_may_run(settings):
    settings.SCHED = {"ALLOWED_ACTIONS": ["vendor.tasks.*", "store.helpers.tidy", "gone.*", "manage:wi*"]}
    paths = {action.path for action in actions.discover()}
    assert {path for path in paths if not path.startswith(("store.jobs.", "store.tasks."))} == {
        *("manage:clearsessions", "manage:stock", "manage:wipe"),
        *("site_config.cron.sweep", "store.helpers.tidy", "vendor.tasks.wipe"),
    }
    assert {"store.jobs.report", "store.jobs.deep.down.dig", "store.tasks.shared"} <= paths
    assert not {"store.jobs.system", "store.jobs.lines", "store.jobs.Report", "store.tasks.app"} & paths


def test_with_settings_configured_in_code_and_no_task_library_imported(root):
    script = """
        import sys, django
        from django.conf import settings
        settings.configure(INSTALLED_APPS=["django_sched", "store"])
        django.setup()
        from django_sched.actions import resolve
        print(resolve("store.jobs.fetch")(7), {"celery", "django_tasks"} & set(sys.modules))
    """
    env = {key: value for key, value in os.environ.items() if key != "DJANGO_SETTINGS_MODULE"}
    output = subprocess.check_output([sys.executable, "-c", dedent(script)], cwd=root, env=env, text=True)
    assert output == "7 set()\n"
