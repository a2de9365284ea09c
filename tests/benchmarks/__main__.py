"""Measures django_sched beside other schedulers, on private servers. Run it on an otherwise idle machine.

run                                                     everything, then the report
run burst --systems ours --size 10000 --db sqlite       one case
run burst --systems ours --baseline ../old-checkout     beside another version of ours
run report                                              tables and chart from the results so far
"""

import argparse
import compileall
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import product
from pathlib import Path

import psycopg
import redis

from tests import servers
from tests.benchmarks import report
from tests.benchmarks.plan import DATABASES, SCENARIOS, SYSTEMS, is_ours, runs_on

RESULTS = Path(tempfile.gettempdir(), f"django-sched-benchmarks-{os.getuid()}", "results.jsonl")
ROOT = Path(__file__).parents[2]
running = ExitStack()


def parse_arguments():
    listing = "".join(
        f"\n  {name:15}{each.title}{' (only if named)' * each.optional}" for name, each in SCENARIOS.items()
    )
    parser = argparse.ArgumentParser(
        "run",
        description=__doc__,
        epilog=f"scenarios:{listing}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO")
    parser.add_argument(
        "--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, metavar="NAME", help=", ".join(SYSTEMS)
    )
    parser.add_argument("--baseline", type=Path, help="a checkout to measure wherever this one is measured")
    parser.add_argument("--size", nargs="+", type=int, help="instead of each scenario's own sizes")
    parser.add_argument("--db", nargs="+", choices=DATABASES, help="instead of each scenario's own databases")
    parser.add_argument("--repeat", type=int, default=1, help="the report shows the median")
    parser.add_argument("--cap", type=float, default=30, help="seconds that a burst may take (30)")
    parser.add_argument("--profile", action="store_true", help="sample with py-spy; nothing is recorded")
    parser.add_argument("--results", type=Path, default=RESULTS, help=f"added to by each run ({RESULTS})")
    parser.add_argument("--chart", type=Path, help="where the report draws it (beside the results)")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - {*SCENARIOS, "report"}:
        parser.error(f"no scenario {', '.join(unknown)}; there are {', '.join(SCENARIOS)}")
    arguments.scenarios = arguments.scenarios or [
        *(n for n, s in SCENARIOS.items() if not s.optional),
        "report",
    ]
    return arguments


def cases(arguments):
    for name in filter(SCENARIOS.get, arguments.scenarios):
        each = SCENARIOS[name]
        for db, size, system in product(
            arguments.db or each.databases, arguments.size or each.sizes, each.systems
        ):
            if system in arguments.systems and runs_on(system, name, db):
                case = {"scenario": name, "db": db, "size": size, "system": system}
                yield case
                if arguments.baseline and is_ours(system):
                    yield case | {"checkout": "baseline"}


@cache
def copy_of_package(checkout):
    """A folder with only its `django_sched`, so that the benchmark's own code still comes from here."""
    folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
    shutil.copytree(checkout / "django_sched", folder / "django_sched")
    compileall.compile_dir(folder, quiet=1)
    return folder


@cache
def server(name):
    return running.enter_context(servers.SERVERS[name]())


@contextmanager
def empty_database(db, folder):
    if db == "sqlite":
        yield f"sqlite:///{folder}/db.sqlite3"
    elif db in ("mariadb", "mysql"):
        with servers.SERVERS[db]() as started:
            yield started.url
    elif db == "postgresql-2ms":
        near, far = server("postgresql").port, servers.free_port()
        proxy = subprocess.Popen([sys.executable, "-m", "tests.benchmarks.slow_network", str(far), str(near)])
        try:
            with empty_database("postgresql", folder) as url:
                yield url.replace(f":{near}/", f":{far}/")
        finally:
            proxy.kill()
    else:
        with psycopg.connect(server(db).url, autocommit=True) as admin:
            admin.execute("CREATE DATABASE trial")
            yield f"{server(db).url.rpartition('/')[0]}/trial"
            admin.execute("DROP DATABASE trial WITH (FORCE)")


def measure(case, arguments):
    """In a process, a folder and a database of its own. Returns the figures, or None if it failed."""
    folder = Path(tempfile.mkdtemp(prefix=f"{case['scenario']}-", dir=arguments.results.parent)).resolve()
    (folder / "starts").touch()
    sources = [copy_of_package(arguments.baseline), ROOT] if "checkout" in case else [ROOT]
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, sources)),
        "DJANGO_SETTINGS_MODULE": "tests.benchmarks.settings",
        "BENCH_FOLDER": str(folder),
        "BENCH_SYSTEM": case["system"],
        "BENCH_SCENARIO": case["scenario"],
    }
    if "celery" in case["system"]:
        env["REDIS_URL"] = server("redis").url
        redis.Redis.from_url(env["REDIS_URL"]).flushall()
    options = json.dumps({**case, "cap": arguments.cap, "profile": arguments.profile})
    with empty_database(case["db"], folder) as env["DATABASE_URL"]:
        command = [sys.executable, "-m", "tests.benchmarks.process", "measure", options]
        with subprocess.Popen(command, env=env, cwd=folder) as process:
            try:
                failed = process.wait()
            finally:
                process.terminate()
    if failed:
        print(f"The logs are in {folder}", file=sys.stderr)
        return None
    figures = json.loads((folder / "figures.json").read_text())
    if not arguments.profile:
        shutil.rmtree(folder)
    return figures


def main():
    arguments, batch, failures = parse_arguments(), time.time(), 0
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the servers are stopped
    compileall.compile_dir(ROOT / "django_sched", quiet=1)  # as pip did for the peers
    with running:
        for case in [*cases(arguments)] * arguments.repeat:  # in rounds, as the machine's speed drifts
            began = time.time()
            figures = measure(case, arguments)
            failures += not figures
            text = "; ".join(f"{label} {report.number(value)}" for label, value in (figures or {}).items())
            print(*case.values(), f"({time.time() - began:.0f} s):", text or "FAILED", file=sys.stderr)
            if figures and not arguments.profile:
                with arguments.results.open("a") as results:
                    print(json.dumps({**case, "batch": batch, "figures": figures}), file=results)
    if "report" in arguments.scenarios:
        report.write(arguments.results, arguments.chart or arguments.results.with_name("performance.svg"))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
