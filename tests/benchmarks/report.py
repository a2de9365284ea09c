"""Markdown tables and one chart. For each case, the median over the latest run that measured it."""

import json
import os
import platform
import re
import sqlite3
import statistics
import subprocess
import textwrap
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from xml.sax.saxutils import escape

import psutil

from tests.benchmarks.plan import DATABASES, NO_SCHEDULES, SCENARIOS, SYSTEMS, is_ours
from tests.servers import program

NAMES = {"postgresql": "PostgreSQL", "sqlite": "SQLite", "mariadb": "MariaDB", "mysql": "MySQL"}
NAMES["postgresql-2ms"] = "PostgreSQL, 2 ms away"
for key, system in SYSTEMS.items():
    NAMES |= {key: system.title, f"{key} baseline": f"{system.title} (baseline)"}


def name(key):
    return NAMES[key]


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def read(path):
    """{scenario: {(db, size, system): figures}}"""
    batches = defaultdict(lambda: defaultdict(list))
    for row in map(json.loads, path.read_text().splitlines()):
        system = f"{row['system']} baseline" if "checkout" in row else row["system"]
        batches[row["scenario"], row["db"], row["size"], system][row["batch"]].append(row["figures"])
    results = defaultdict(dict)
    for key in sorted(batches, key=lambda key: (DATABASES.index(key[1]), key[2], list(NAMES).index(key[3]))):
        rows = batches[key][max(batches[key])]
        # One dropped run in one repeat must not vanish in a median.
        combine = defaultdict(lambda: statistics.median, dropped=max, doubled=max)
        results[key[0]][key[1:]] = {label: combine[label](row[label] for row in rows) for label in rows[0]}
    return results


def table(cases):
    labels = list(dict.fromkeys(label for figures in cases.values() for label in figures))
    cells = [
        [number(figures[label]) if label in figures else "" for label in labels] for figures in cases.values()
    ]
    if len(labels) > 8:  # many figures of few cases read better downwards
        rows = [
            ["", *(f"{name(system)}: {size:,} on {name(db)}" for db, size, system in cases)],
            *zip(labels, *cells, strict=True),
        ]
    else:
        heads = [[name(system), name(db), f"{size:,}"] for db, size, system in cases]
        rows = [["System", "Database", "Size", *labels], *map(list.__add__, heads, cells)]
    rows.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def circumstances():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    memory = psutil.virtual_memory().total / 2**30
    postgresql = subprocess.check_output([program("postgres"), "--version"], text=True).split()[2]
    peers = {system.package: system for system in SYSTEMS.values() if system.package}.values()
    processor = model[1] if model else platform.machine()
    return [
        f"{os.cpu_count()} cores of {processor}, {memory:.0f} GiB, {platform.system()}",
        f"Python {platform.python_version()}, Django {version('Django')}, psycopg {version('psycopg')}, "
        f"PostgreSQL {postgresql}, SQLite {sqlite3.sqlite_version}",
        *textwrap.wrap(", ".join(f"{peer.title} {version(peer.package)}" for peer in peers), 120),
    ]


def chart(bursts):
    """Bars of runs a second. It brings its own background, so it reads the same on light and dark pages."""

    def text(x, y, words, attributes=""):
        return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'

    # Only the schedulers: a queue whose jobs are stored beforehand does other work.
    shown = [key for key, system in SYSTEMS.items() if system.does_less != NO_SCHEDULES]
    bursts = {key: figures for key, figures in bursts.items() if key[2] in shown}
    width, left, y = 760, 200, 30
    scale = (width - left - 70) / max(figures["runs/s"] for figures in bursts.values())
    parts = [
        text(20, y, "Runs a second, from the due instant until the history is written", 'font-size="17"')
    ]
    for group in dict.fromkeys(key[:2] for key in bursts):
        y += 34
        parts.append(text(20, y, f"{group[1]:,} tasks due at once, {name(group[0])}", 'font-weight="bold"'))
        rates = {key[2]: figures["runs/s"] for key, figures in bursts.items() if key[:2] == group}
        for system in sorted(rates, key=rates.get, reverse=True):
            y += 21
            bar, colour = rates[system] * scale, "#1a7f5a" if is_ours(system) else "#8c959f"
            parts += [
                text(left - 8, y, name(system), 'text-anchor="end"'),
                f'<rect x="{left}" y="{y - 12}" width="{bar:.1f}" height="15" fill="{colour}"/>',
                text(left + bar + 6, y, number(rates[system])),
            ]
    y += 14
    for line in circumstances():
        y += 16
        parts.append(text(20, y, line, 'font-size="11" fill="#57606a"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {y + 16}"',
            '  role="img" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
            "<title>Runs a second in a burst, by scheduler</title>",
            '<rect width="100%" height="100%" rx="8" fill="#f6f8fa"/>',
            *parts,
            "</svg>\n",
        ]
    )


def write(results_path, chart_path):
    if not results_path.exists():
        raise SystemExit(f"There are no results in {results_path} yet.")
    results = read(results_path)
    print(*(f"- {line}" for line in circumstances()), sep="\n")
    for key, scenario in SCENARIOS.items():
        if key in results:
            print(f"\n### {scenario.title} (`{key}`)\n\n{table(results[key])}")
            for peer in dict.fromkeys(system for *_, system in results[key]):
                if peer in SYSTEMS and SYSTEMS[peer].does_less:
                    print(f"\n{name(peer)} does less than we do. {SYSTEMS[peer].does_less}")
    if "burst" in results:
        chart_path.write_text(chart(results["burst"]))
        print(f"\n![Runs a second in a burst]({chart_path})")
