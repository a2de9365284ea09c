"""A fail-over to a replica that has forgotten the latest runs, and gives their ids out again."""

import subprocess

from django.db import connections

from django_sched import api
from django_sched.models import Run
from django_sched.models.database import alias
from tests.faults.conftest import on
from tests.faults.site import is_running
from tests.servers import HOST, PostgreSQL, program
from tests.testapp.jobs import journal
from tests.waiting import ended, wait_for


class Replica(PostgreSQL):
    def __init__(self, primary):
        super().__init__()
        self.primary = primary

    def prepare(self, stack):
        source = "-h", HOST, "-p", self.primary.port, "-U", "postgres"
        self._run("pg_basebackup", *source, "-D", "data", "-R", "-c", "fast", "--no-sync")

    def ask(self, sql):
        command = [program("psql"), "-XAtc", sql, self.url]
        return subprocess.check_output(command, text=True).strip()

    def fall_behind(self):
        self.ask("ALTER SYSTEM SET primary_conninfo = ''")
        self.ask("SELECT pg_reload_conf()")
        wait_for(lambda: self.ask("SELECT count(*) FROM pg_stat_wal_receiver") == "0")

    def promote(self):
        assert self.ask("SELECT pg_promote()") == "t"


def add(site, name):
    kwargs = {"until": str(site.folder / name), "value": name}
    return api.add("@manual", journal.answer, args=[site.journal], kwargs=kwargs, name=name, overlap="allow")


@on("postgresql")
def test_runs_that_get_the_ids_of_forgotten_ones_end_with_their_own_results(site):
    scheduler = site.start(workers=6, LEASE="2s")
    old, new, filler = add(site, "old"), add(site, "new"), site.add(overlap="allow")
    follower = api.add("@after", journal.input_from, args=["new"], after=[new], overlap="allow")
    with Replica(site.server) as replica:
        replica.fall_behind()
        for _ in range(40):  # PostgreSQL logs a sequence 32 values ahead
            api.run_now(filler)
        forgotten = [api.run_now(old) for _ in range(3)]
        starts = [wait_for(lambda run=run: site.noted("start", run))[0] for run in forgotten]

        scheduler.proxy.mute = True
        scheduler.proxy.silence()
        replica.promote()
        connections[alias()].close()
        connections[alias()].settings_dict["PORT"] = replica.port
        while api.run_now(filler).pk < forgotten[0].pk - 1:
            pass
        runs = [api.run_now(new) for _ in forgotten]
        assert [run.pk for run in runs] == [run.pk for run in forgotten]
        scheduler.proxy.server_port, scheduler.proxy.mute = replica.port, False

        wait_for(lambda: Run.objects.filter(task=new, state="running").count() == 3)
        site.open("old")
        wait_for(lambda: not any(is_running(each.pid) for each in starts) or new.runs.exclude(result=None))
        site.open("new")

        assert [(run.result, run.output) for run in map(ended, runs)] == [("new", "new\n")] * 3
        wait_for(lambda: follower.runs.filter(state="completed").count() == 3)
        assert {run.result for run in follower.runs.all()} == {"new"}
        assert not old.runs.exists()
