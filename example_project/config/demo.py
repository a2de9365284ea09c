"""What `./demo` runs in its virtualenv: the site in a thread, and `runscheduler` until Ctrl-C."""

import os
import secrets
import threading
from pathlib import Path

import django
from django.contrib.auth import get_user_model
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.management import call_command
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application

ENV_FILE = Path(__file__).resolve().parent.parent / ".env"
USERNAME = "demo"


def configure():
    # The demo makes a superuser, so it must not stray into the database of another project in this shell.
    if os.environ.pop("DATABASE_URL", None):
        print(f"Ignoring this shell's DATABASE_URL. To use it for the demo, put it in {ENV_FILE}.")
    ENV_FILE.touch(mode=0o600)
    if "SECRET_KEY=" not in (text := ENV_FILE.read_text()):
        ENV_FILE.write_text(f"SECRET_KEY={secrets.token_urlsafe(50)}\n{text}")
    os.environ["DJANGO_SETTINGS_MODULE"] = "config.settings"
    django.setup()


def new_password():
    password = secrets.token_hex(8)
    user, _ = get_user_model().objects.get_or_create(username=USERNAME, is_staff=True, is_superuser=True)
    user.set_password(password)
    user.save()
    return password


def serve():
    """Start the site on loopback, and return its port."""
    try:
        server = ThreadedWSGIServer(("127.0.0.1", 8000), WSGIRequestHandler)
    except OSError:
        server = ThreadedWSGIServer(("127.0.0.1", 0), WSGIRequestHandler)
    server.set_app(StaticFilesHandler(get_wsgi_application()))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def start_jobs():
    """So that there is something to see before the first fire time."""
    from django_sched import api

    for task in api.list_tasks():
        if task.name in ("extract", "take inventory", "sync supplier", "print labels", "import prices"):
            api.run_now(task)


def main():
    configure()
    from shop.seed import seed

    call_command("migrate", verbosity=0)
    seed()
    start_jobs()
    site = f"http://127.0.0.1:{serve()}"
    print(f"\n  Shop:     {site}/order/")
    print(f"  Admin:    {site}/admin/django_sched/task/")
    print(f"  Username: {USERNAME}\n  Password: {new_password()}")
    print("\nTwo of the shop's jobs fail on purpose.")
    print("Ctrl-C lets running jobs finish; a second one stops them.\n")
    call_command("runscheduler")


if __name__ == "__main__":
    main()
