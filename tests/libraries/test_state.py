"""What libraries keep in a process does not pass from one run to another."""

import re

import pytest

from tests.conftest import ROOT
from tests.servers import PostgreSQL


def test_forks_draw_different_random_numbers(project):
    jobs = """
        import random
        import numpy.random

        unseeded, seeded = numpy.random.default_rng(), numpy.random.default_rng(7)

        def draw(): return [numpy.random.random(), random.random(), unseeded.random(), seeded.random()]
        def draw_too(): return draw()
    """
    project.write({"store/jobs.py": jobs})
    project.in_pool("""
        same = [one == other for one, other in zip(result("draw"), result("draw_too"))]
        assert same == [False, False, False, True], same
    """)


@pytest.mark.parametrize("where", ["store/__init__.py", "store/jobs.py"])
def test_forks_reseed_a_generator_that_was_given_no_seed(project, where):
    jobs = """
        import store
        from django_sched import api

        def draw(): print(store.unseeded.random(), store.seeded.random())

        @api.scheduled("@manual", name="one")
        def one(): draw()

        @api.scheduled("@manual", name="two")
        def two(): draw()
    """
    project.write({"store/jobs.py": jobs})
    project.write(
        {where: "import random, store\nstore.unseeded, store.seeded = random.Random(), random.Random(7)"}
    )
    project.python("manage.py", "migrate")
    project.runscheduler()
    one, two = (
        re.findall(r"0\.\d{8,}", project.python("manage.py", "sched", "run", name, "--wait"))
        for name in ("one", "two")
    )
    assert (one[0] == two[0], one[1] == two[1]) == (False, True)


def test_each_run_has_a_sentry_scope_of_its_own(project):
    settings = """
        import json, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration

        def keep(event, hint):
            crumbs = [crumb["message"] for crumb in event["breadcrumbs"]["values"]]
            with open("events", "a") as file:
                trace = event["contexts"]["trace"]["trace_id"]
                del event["tags"]["django_sched.task"]
                print(json.dumps([trace, event.get("user"), event["tags"], crumbs]), file=file)

        errors = LoggingIntegration(event_level=40)
        sentry_sdk.init(before_send=keep, transport=Nowhere, integrations=[errors])
        sentry_sdk.set_tag("site", "shop")
    """
    transport = """
        from sentry_sdk.transport import Transport

        class Nowhere(Transport):
            def capture_envelope(self, envelope): ...
    """
    jobs = """
        import sentry_sdk

        def fail(user):
            if user:
                sentry_sdk.set_user({"id": user})
                sentry_sdk.set_tag("plan", "gold")
                sentry_sdk.add_breadcrumb(message="paid")
            raise ValueError(user)

        def fail_too(): fail(None)
    """
    project.write({"config.py": transport + settings, "store/jobs.py": jobs})
    project.in_pool("""
        run("fail", "ann"), run("fail", None), run("fail_too")
        events = [json.loads(line) for line in open("events")]
        assert len({event.pop(0) for event in events}) == 3
        assert events[0] == [{"id": "ann"}, {"site": "shop", "plan": "gold"}, ["paid"]], events
        assert events[1] == events[2] == [None, {"site": "shop"}, []], events
    """)


def test_no_run_inherits_a_tenant_and_middleware_sets_one(project):
    settings = """
        import environ

        DATABASES = {"default": environ.Env().db(engine="django_tenants.postgresql_backend")}
        DATABASES["default"]["CONN_MAX_AGE"] = 600
        DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
        SHARED_APPS = ["django_tenants", "django.contrib.contenttypes", "store", "django_sched"]
        TENANT_APPS = ["django.contrib.contenttypes"]
        INSTALLED_APPS = SHARED_APPS
        TENANT_MODEL, TENANT_DOMAIN_MODEL = "store.Client", "store.Domain"
        SCHED = {"ALLOWED_ACTIONS": ["manage:tenant_command"]}
        DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
    """
    models = """
        from django_tenants.models import DomainMixin, TenantMixin

        class Client(TenantMixin): ...
        class Domain(DomainMixin): ...
    """
    jobs = """
        from asgiref.sync import sync_to_async
        from django.db import connection
        from store.models import Client

        def schema(enter=None):
            if enter:
                connection.set_tenant(Client.objects.get_or_create(schema_name=enter)[0])
            with connection.cursor() as cursor:
                cursor.execute("SELECT current_schema()")
                return cursor.fetchone()[0]

        def schema_too(): return schema()
        async def schema_async(): return await sync_to_async(schema)()
    """
    command = """
        from django.core.management import BaseCommand
        from store.jobs import schema

        class Command(BaseCommand):
            def handle(self, **options): return schema()
    """
    files = {"store/models.py": models, "store/jobs.py": jobs, "store/management/commands/schema.py": command}
    project.write({"config.py": settings, **files})
    with PostgreSQL() as server:
        project.env["DATABASE_URL"] = server.url
        project.python("manage.py", "makemigrations", "store")
        project.python("manage.py", "migrate_schemas", "--shared")
        project.in_pool("""
            assert result("schema", "acme") == "acme"
            assert result("schema") == result("schema_too") == "public"
            assert run("manage:tenant_command", "schema", "--schema=acme").output.endswith("acme\\n")
            outcome = run("manage:tenant_command", "schema", kwargs='{"schema": "acme"}')
            assert outcome.output.endswith("acme\\n")
        """)

        documented = re.search(
            r"### A tenant.*?```python\n(.*?)```", (ROOT / "docs/jobs.md").read_text(), re.S
        )
        setting = 'SCHED["MIDDLEWARE"] = ["store.middleware.tenant"]'
        project.write({"store/middleware.py": documented[1], "config.py": setting})
        project.in_pool("""
            from django_sched import api
            from django_sched.models import Run

            def run_of(task, action):
                row = Run.objects.get_or_create(task=task, scheduled_for="2027-03-10T00:00Z")[0]
                return run(action, task_id=task.pk, run_id=row.pk)

            for number, (tags, schema) in enumerate([(["tenant:acme"], '"acme"'), ([], '"public"')]):
                task = api.add("@manual", "store.jobs.schema", name=f"task {number}", tags=tags)
                for action in ("schema", "schema_async", "manage:schema"):
                    outcome = run_of(task, action)
                    assert outcome.result == schema, outcome
            gone = api.add("@manual", "store.jobs.schema", tags=["tenant:gone"])
            assert "store.middleware.tenant raised DoesNotExist" in run_of(gone, "schema").error
        """)
