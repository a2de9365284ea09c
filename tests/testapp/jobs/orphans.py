"""A job whose program outlives its parent."""

import subprocess

import psutil


def leave_a_daemon():
    subprocess.run(["setsid", "--fork", "sleep", "600"], check=True)
    return {"the first process": psutil.Process(1).cmdline()[2]}
