"""Runs the code of an earlier release, taken from git, to make what its users would have stored."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.faults.conftest import servers, site  # noqa: F401

pytest.register_assert_rewrite("tests.upgrade.admin_checks")

COMMITS = {"0.1.0": "2fc5e34", "0.2.0": "5ab0dce"}
SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.upgrade.settings"}


def use_old_release(release, url, folder):
    """Run `populate.py` with the code of that release, on an empty database."""
    commit, code = COMMITS[release], folder / "release"
    archive = subprocess.run(["git", "archive", commit, "django_sched"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"These tests need commit {commit}. In a shallow clone, run `git fetch --unshallow`. "
            f"Git said: {archive.stderr.decode()}",
            pytrace=False,
        )
    code.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=code, check=True)
    env = {**os.environ, **SETTINGS, "DATABASE_URL": url, "OTHER_ALIAS": "0", "SCHED": '{"LEASE": "1s"}'}
    env |= {"PYTHONPATH": f"{code}{os.pathsep}{ROOT}", "MAIL_FOLDER": str(folder / "old-mail")}
    subprocess.run([sys.executable, "-m", "tests.upgrade.populate", release], cwd=folder, env=env, check=True)
