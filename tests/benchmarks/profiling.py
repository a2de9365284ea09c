"""`--profile`: sample the scheduler's own process with py-spy, and print where each thread was."""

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
    options = ["--threads", "--function", "--nonblocking", "--rate=200", "--format=raw"]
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
        thread, *frames = stack.split(";")
        total[thread] += int(count)
        own[thread].update(dict.fromkeys(frames[-1:], int(count)))
        within[thread].update(dict.fromkeys(frames, int(count)))
    for thread, samples in total.most_common():
        print(f"\n{thread}: {samples} samples\n  within    own")
        innermost = dict(own[thread].most_common(15))
        for frame, count in within[thread].most_common():
            if ("(django_sched/" in frame or frame in innermost) and count * 100 > total.total():
                print(f"  {count:6} {own[thread][frame]:6}  {frame}")
