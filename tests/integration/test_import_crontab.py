from datetime import timedelta

import pytest

from django_sched import api
from django_sched.models import Task
from tests.commands import imported, sched

pytestmark = pytest.mark.django_db

CLEAR = "python manage.py clearsessions"


@pytest.fixture
def crontab(tmp_path, settings):
    settings.SCHED = {"ALLOWED_ACTIONS": ["manage:check"]}

    def write(text, *options):
        (tmp_path / "crontab").write_bytes(text if isinstance(text, bytes) else text.encode())
        return imported("crontab", tmp_path / "crontab", *options)

    return write


@pytest.mark.parametrize(
    "text",
    [
        f"0 2 * * * {CLEAR}",
        f"\ufeff# m h\r\n\r\nPATH = /bin\r\n  00\t02 *\t* *\t{CLEAR}  # 100% needed; it's true\r\n",
        f"# caf\xe9\n0 2 * * * {CLEAR}".encode("latin-1"),
        f"0\xa02 * * *\xa0{CLEAR}\r",
        f"0 2 * * * www-data cd /srv/shop && {CLEAR} >> /var/log/shop.log 2>&1",
        f"0 2 * * * root {CLEAR} &>/dev/null </dev/null || true",
        f"0 2 * * * (cd '/srv/my shop'; . venv/bin/activate; {CLEAR}) > /logs/$(date +\\%F).log",
        "0 2 * * * $HOME/venv/bin/python3.12 -W ignore -u ~/shop/manage.py clearsessions 2>&1 | logger",
        "0 2 * * * /srv/shop/manage.py clearsessions --settings shop.settings",
        "0 2 * * * DJANGO_SETTINGS_MODULE=shop.settings django-admin clearsessions",
        "0 2 * * * python -m django clearsessions",
        'MANAGE="/venv/bin/python /srv/manage.py"\n0 2 * * * ${MANAGE} clearsessions',
        f'0 2 * * * /bin/bash -lc "source venv/bin/activate && {CLEAR}"',
        "0 2 * * * nice -n 10 uv run manage.py clearsessions",
        f"0 2 * * * docker compose exec -T web {CLEAR}",
    ],
)
def test_a_crontab_as_people_keep_it_imports_like_a_clean_one(crontab, text):
    assert [outcome for outcome, _notes in crontab(text)] == ["created"]
    fields = ("name", "schedule", "timezone", "action", "args", "catch_up", "enabled")
    expected = ("clearsessions", "0 2 * * *", "", "manage:clearsessions", [], "skip", False)
    assert Task.objects.values_list(*fields).get() == expected


def test_arguments_are_split_as_the_shell_would(crontab):
    crontab(r"""X=a b""" + "\n" + r"""@daily ./manage.py check "$X" $X '$X' ">" a\ b 5\% "\"" a#b ''""")
    assert Task.objects.get().args == ["a b", "a", "b", "$X", ">", "a b", "5%", '"', "a#b", ""]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("@daily /usr/bin/pg_dump shop", "not a management command"),
        ("@daily root cp manage.py clearsessions", "not a management command"),
        ("@daily cat manage.py clearsessions", "not a management command"),
        (f"@daily ssh other {CLEAR}", "not a management command"),
        (f"@daily test -e /tmp/on && {CLEAR}", "not a management command"),
        (f"@daily {CLEAR} && curl example.com", "goes on to run"),
        (f"@daily {CLEAR} | gzip > x.gz", "goes on to run"),
        (f"@daily {CLEAR} < answers", "as its input"),
        ("@daily ./manage.py check $(date +\\%F)", "Only the shell knows"),
        ("@daily ./manage.py check *.csv", "Only the shell knows"),
        ('@daily ./manage.py check "$UNSET"', "Only the shell knows"),
        ("@daily ./manage.py check 5%", "ends the command at a %"),
        ("@daily ./manage.py check 'open", "not closed"),
        ("@daily ./manage.py flush", "ALLOWED_ACTIONS"),
        ("@daily ./manage.py clearsessions --nonesuch", "do not fit"),
        (f"@reboot {CLEAR}", "machine's start"),
        (f"61 * * * * {CLEAR}", "minute field"),
        (f"0 2 * * {CLEAR}", "weekday field"),
        (f"0 0 2 * * * {CLEAR}", "not a management command"),
        (f"CRON_TZ=Mars\n@daily {CLEAR}", "not a time zone"),
        ("Nightly jobs", "not a comment"),
    ],
)
def test_what_no_task_would_mean_is_listed(crontab, line, cause):
    [(outcome, notes)] = crontab(line)
    assert (outcome, Task.objects.count()) == ("left_out", 0)
    assert cause in notes


def test_a_zone_holds_for_the_lines_after_it(crontab):
    crontab(
        f"@daily {CLEAR}\nCRON_TZ=Asia/Tokyo\n@daily {CLEAR}\nCRON_TZ=\n@hourly {CLEAR}", "--timezone", "utc"
    )
    assert [task.timezone for task in Task.objects.order_by("pk")] == ["UTC", "Asia/Tokyo", "UTC"]


def test_locks_and_time_limits_become_policies(crontab):
    crontab(
        f"@daily flock -n /tmp/l timeout -k 5 2h {CLEAR}\n@hourly flock /tmp/l -c '{CLEAR}'\n@weekly {CLEAR}"
    )
    policies = list(Task.objects.order_by("pk").values_list("overlap", "timeout"))
    assert policies == [("skip", timedelta(hours=2)), ("queue", None), ("allow", None)]


def test_repeating_neither_duplicates_nor_pauses_again(crontab):
    crontab(f"@daily {CLEAR}", "--group", "cron")
    sched("resume", "--group", "cron")
    assert crontab(f"@daily {CLEAR}") == [("unchanged", "")]
    assert crontab(f"@weekly {CLEAR}")[0][0] == "kept"
    assert crontab(f"@weekly {CLEAR}", "--update") == [("updated", "Changed: schedule.")]
    assert crontab(f"@hourly {CLEAR}\n@weekly {CLEAR}") == [("created", ""), ("unchanged", "")]
    Task.objects.filter(enabled=True).update(name="renamed")
    assert crontab(f"@weekly {CLEAR}\n@hourly {CLEAR}") == [("unchanged", ""), ("unchanged", "")]
    assert [(task.name, task.schedule) for task in api.list_tasks()] == [("renamed", "@weekly")]


def test_dry_and_strict_imports_store_nothing(crontab, tmp_path):
    crontab(f"@daily {CLEAR}\n@daily backup.sh", "--dry-run")
    assert sched("import", "crontab", tmp_path / "crontab", "--strict").code == 1
    assert not Task.objects.exists()
    assert sched("import", "crontab", tmp_path / "crontab").code == 0
    assert Task.objects.count() == 1
