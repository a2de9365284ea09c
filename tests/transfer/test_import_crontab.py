from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched import api
from django_sched.models import Task
from django_sched.transfer.crontab import read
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
        f"0 2 * * * cd /srv || exit 1; {CLEAR}",
        f'0 2 * * * bash -ec "{CLEAR}"',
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
        (f"@daily {CLEAR} && rsync -a out/ backup:", "may be its purpose"),
        (f"@daily {CLEAR} && {CLEAR}", "@after"),
        (f"@daily {CLEAR} || {CLEAR}", "@after"),
        (f"@daily {CLEAR} > /var/log/exports/customers.csv", "may be its purpose"),
        (f"@daily {CLEAR} >> /srv/catalog.json", "may be its purpose"),
        (f"@daily {CLEAR} > feed.out", "may be its purpose"),
        (f"@daily {CLEAR} | tee db.json", "may be its purpose"),
        (f"@daily {CLEAR} | grep , > rows.csv", "may be its purpose"),
        (f"@daily (cd /srv; {CLEAR}) > db.json", "may be its purpose"),
        (f"@daily sh -c '{CLEAR}' > db.json", "may be its purpose"),
        (f"@daily echo {CLEAR}", "does not call manage.py"),
        (f"@daily printf {CLEAR}", '"printf python'),
        (f"@daily nice echo {CLEAR}", '"echo python'),
        (f"@daily only-on leader {CLEAR}", '"only-on leader python'),
        (f"@daily flock --shared /tmp/l {CLEAR}", '"flock --shared'),
        (f"@daily timeout soon {CLEAR}", "not a duration"),
        (f"@daily sleep 30; {CLEAR}", 'waits, with "sleep 30"'),
        (f"@daily cd /srv || {CLEAR}", "depends on what comes before"),
        (f"@daily echo yes | {CLEAR}", "depends on what comes before"),
        ("@daily python -m pdb manage.py check", "not a management command"),
        ("APP=a\n@daily APP=b; ./manage.py check $APP", "Only the shell knows"),
        ("@daily ./manage.py crontab run 5f3a # django-cronjobs for shop", "@api.scheduled"),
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
        (f"@daily {CLEAR} > /srv/logistics/stock.txt", "may be its purpose"),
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


@pytest.mark.parametrize(
    ("line", "overlap", "seconds"),
    [
        ("JOB", "allow", 0),
        ("timeout --kill-after 30 2h JOB", "allow", 7200),
        ("timeout --signal 9 3600 JOB", "allow", 3600),
        ("timeout -sKILL --kill=5 1.5m JOB", "allow", 90),
        ("timeout 0 JOB", "allow", 0),
        ("timeout 1m timeout 1h JOB", "allow", 60),
        ("flock -n /tmp/l timeout -k 5 2h JOB", "skip", 7200),
        ("flock /tmp/l nice -n 19 JOB", "queue", 0),
        ("flock -w 0 /tmp/l JOB", "skip", 0),
        ("flock --timeout 10 /tmp/l JOB", "queue", 0),
        ("flock -xn /tmp/l --command 'JOB'", "skip", 0),
        ("flock --nonblock /tmp/l -c 'cd /srv; JOB'", "skip", 0),
        ("setlock -n /tmp/l JOB", "skip", 0),
        ("setlock /tmp/l JOB", "queue", 0),
        ("setlock -n -N /tmp/l JOB", "queue", 0),
        ("run-one JOB", "skip", 0),
    ],
)
def test_locks_and_time_limits_become_policies(crontab, line, overlap, seconds):
    crontab(f"@daily {line}".replace("JOB", CLEAR))
    assert Task.objects.values_list("overlap", "timeout").get() == (overlap, timedelta(0, seconds) or None)


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("umask 077 && JOB", "no longer be private"),
        ("export $(cat .env | xargs) && JOB", "scheduler's environment"),
        ("env $(cat .env) JOB", "scheduler's environment"),
        ("uv run --env-file prod JOB", "scheduler's environment"),
        ("xvfb-run JOB", "Not carried over: `xvfb-run`"),
        ("cronitor exec d3x0 JOB", "Not carried over: `cronitor exec d3x0`"),
        ("deploy JOB", "Not carried over: `deploy`"),
        ("su - shop -c 'JOB'", "Not carried over: `su - shop`"),
        ("JOB 2>&1 | grep -v Warning", "Not carried over: `grep -v Warning`"),
        ("JOB && curl https://example.com/ping", "Not carried over: `curl https://example.com/ping`"),
        ("JOB || echo failed", "Not carried over: `echo failed`"),
        ("JOB >> job.out", "Not carried over: `>> job.out`"),
        ("JOB > /srv/www/sitemap.txt 2>&1", "Nothing will write"),
        ("cd /srv/exports && python /app/manage.py clearsessions", "Not carried over: `cd /srv/exports`"),
    ],
)
def test_what_is_lost_is_quoted(crontab, line, note):
    [(outcome, notes)] = crontab(f"@daily {line}".replace("JOB", CLEAR))
    assert outcome == "created"
    assert note in notes


# Each @ becomes a word that occurs once in the line.
BEFORE = ["", "umask @ && ", "export A=@; ", ". @ && ", "echo @; ", "@ @ && ", "ulimit -n @; ", "A=@; "]
WRAPPERS = [
    *(
        "@ ",
        "@ @ ",
        "A=@ ",
        "nice -n @ ",
        "nice --@ ",
        "sudo -u @ ",
        "env -u @ A=@ ",
        "flock @ ",
        "envdir @ ",
    ),
    *("flock -w @ @ ", "flock -E @ -n @ ", "timeout -s @ 5 ", "timeout @ ", "uv run --project @ "),
    *("docker compose -f @ exec -e @ @ ", "bash -o @ ", "setlock -n @ ", "cronitor exec @ "),
]
JOBS = ["./manage.py check @", "python -W @ manage.py check --settings @", "sh -c 'django-admin check @' @"]
AFTER = [" > @", " >> @.log", " 2> @", " < @", " | @", " | tee @.log", " && curl @", " || @ @", "; @", " & @"]


@settings(derandomize=True, deadline=None, database=None, max_examples=500)
@given(
    st.sampled_from(BEFORE),
    st.lists(st.sampled_from(WRAPPERS), max_size=2),
    st.sampled_from(JOBS),
    st.lists(st.sampled_from(AFTER), max_size=2),
)
def test_no_word_disappears(before, wrappers, job, after):
    shape = "".join([before, *wrappers, job, *after])
    words = [f"word{number}x" for number in range(shape.count("@"))]
    line = shape.replace("@", "{}").format(*words)
    [source] = read(f"@daily {line}".encode(), "")
    try:
        draft = source.translate()
    except ValidationError:
        assert line[:150] in source.label
    else:
        account = " ".join([*draft.fields["args"], *draft.lost, *draft.notes])
        assert [word for word in words if word not in account] == []


def test_values_that_may_be_secret_are_reported_and_not_stored(crontab):
    [(_outcome, notes)] = crontab(f"KEY=hush1\n@daily TOKEN=hush2 {CLEAR} && curl -u me:hush3 example.com")
    assert notes.count("hush") == 3
    assert "`KEY …`, `TOKEN …`, `curl …`" in Task.objects.get().description


def test_lines_for_another_settings_module_are_left_out(crontab, monkeypatch):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "shop.live")
    other, ours = crontab(f"@daily {CLEAR} --settings=shop.staging\n@daily {CLEAR} --settings shop.live")
    assert (other[0], ours[0]) == ("left_out", "created")
    assert "another settings module, shop.staging" in other[1]


def test_cron_tz_is_noted_where_it_differs_from_the_machines_zone(crontab):
    text = f"CRON_TZ=Asia/Tokyo\n@daily {CLEAR}"
    assert "ignore CRON_TZ" in crontab(text, "--timezone", "Europe/Paris", "--dry-run")[0][1]
    assert crontab(text, "--timezone", "Asia/Tokyo") == [("created", "")]


def test_mailto_becomes_alert_addresses(crontab):
    _daily, (_outcome, notes) = crontab(
        f"MAILTO=ops@example.com\n@daily {CLEAR}\nMAILTO=root\n@hourly {CLEAR}"
    )
    assert [task.alert_emails for task in Task.objects.order_by("pk")] == ["ops@example.com", ""]
    assert "`MAILTO=root`" in notes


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


@pytest.mark.parametrize(
    ("options", "is_lost"), [("-w 0", False), ("-w0", False), ("--timeout=0.0", False), ("-w 10", True)]
)
def test_a_lock_that_is_not_waited_for_is_carried_over(crontab, options, is_lost):
    crontab(f"@daily flock {options} /tmp/l {CLEAR}")
    assert ("Not carried over" in Task.objects.get().description) is is_lost


@pytest.mark.parametrize(
    ("second", "is_noted"),
    [
        ("cd /srv/blog && python manage.py", True),
        ("/srv/blog/manage.py", True),
        ("cd /srv/shop/ && ./manage.py", False),
        ("cd /srv && python shop/manage.py", False),
    ],
)
def test_lines_for_several_projects_say_so(crontab, second, is_noted):
    crontab(f"@daily cd /srv/shop && {CLEAR}\n@daily {second} check\n@daily cd /tmp && rm old")
    assert ["several projects" in task.description for task in Task.objects.all()] == [is_noted] * 2
