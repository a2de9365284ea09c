"""`--profile`: sample the scheduler and its workers with py-spy, and print where each thread was."""

import re
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks.trial import FOLDER


@contextmanager
def profiled(trial):
    if not trial.options.profile:
        yield
        return
    stacks, pid = FOLDER / "profile.txt", trial.processes["main"].pid
    options = ["--subprocesses", "--threads", "--function", "--nonblocking", "--rate=250", "--format=raw"]
    command = [
        Path(sys.executable).with_name("py-spy"),
        "record",
        f"--pid={pid}",
        f"--output={stacks}",
        *options,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)
    summarize(stacks.read_text())
    print(f"\nThe stacks are in {stacks}")


def summarize(stacks):
    total, own, within = Counter(), defaultdict(Counter), defaultdict(Counter)
    for line in stacks.splitlines():
        stack, _, count = line.rpartition(" ")
        if not (found := re.fullmatch(r"(.*);thread \(\w+\):? ?([^;]*);(.*)", stack, re.DOTALL)):
            continue
        processes, thread, frames = found[1], found[2], found[3].split(";")
        thread = "child processes" if ";process " in processes else thread
        total[thread] += int(count)
        own[thread][frames[-1]] += int(count)
        within[thread].update(dict.fromkeys(frames, int(count)))
    for thread, samples in total.most_common():
        print(f"\n{thread}: {samples} samples\n  within    own")
        worst = {*dict(within[thread].most_common(30)), *dict(own[thread].most_common(15))}
        for frame in sorted(worst, key=within[thread].get, reverse=True):
            if within[thread][frame] * 200 > total.total():
                print(f"  {within[thread][frame]:6} {own[thread][frame]:6}  {frame}")
