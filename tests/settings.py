"""Settings for the suite and for the processes that it starts. The environment picks the variant."""

import os
import sys
import tempfile
from pathlib import Path

import environ

env = environ.Env()

BASE_DIR = Path(__file__).resolve().parent
sys.path.append(str(BASE_DIR.parent / "example_project"))  # the examples in the docs use its shop

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "tests.urls"
STATIC_URL = "/static/"
TIME_ZONE = env.str("TIME_ZONE", "UTC")
USE_TZ = env.bool("USE_TZ", True)
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_sched",
    "tests.testapp",
    "shop",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]


def database(alias):
    config = env.db("DATABASE_URL", default="sqlite://:memory:")
    # A file, because other processes must see it; named by process, so that two suites can run at once.
    name = f"test_sched_{alias}_{os.getpid()}"
    options = {**config.get("OPTIONS", {}), **env.json("DATABASE_OPTIONS", {})}
    if "sqlite" in config["ENGINE"]:
        name = str(Path(tempfile.gettempdir(), f"{name}.sqlite3"))
    if "DATABASE_URL" not in env:
        options.setdefault("init_command", "PRAGMA synchronous=OFF")  # it need not survive a power cut
    return {**config, "OPTIONS": options, "TEST": {"NAME": name}}


DATABASES = {"default": database("default")}
if env.bool("OTHER_ALIAS", False):
    DATABASES["jobs"] = database("jobs")
    DATABASE_ROUTERS = ["tests.routers.JobsRouter"]
for alias, name in env.json("DATABASE_NAMES", {}).items():
    DATABASES[alias]["NAME"] = name

SCHED = {"MIN_INTERVAL": "50ms", "KILL_GRACE": "500ms", **env.json("SCHED", {})}
