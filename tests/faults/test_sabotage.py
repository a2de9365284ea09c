"""The checks can fail: without each guard, a scenario that otherwise passes goes red."""

import pytest
from django.db import connections

from django_sched.models import Run
from django_sched.models.database import alias
from tests.faults.conftest import on
from tests.faults.test_database import break_the_commit_of_a_failure
from tests.faults.test_processes import freeze_the_leader_and_bring_it_back


@on("postgresql")
def test_without_the_fence_a_deposed_leader_starts_runs(site):
    with pytest.raises(AssertionError, match="a scheduler without the lease started a run"):
        freeze_the_leader_and_bring_it_back(site, env={"DJANGO_SETTINGS_MODULE": "tests.faults.unfenced"})


@on("postgresql")
def test_without_the_unique_key_a_lost_answer_doubles_a_retry(site):
    [key] = Run._meta.constraints
    with connections[alias()].schema_editor() as editor:
        editor.remove_constraint(Run, key)
    try:
        break_the_commit_of_a_failure(site, site.start(), stored=True)

        assert "doubled" in site.finish()
    finally:
        Run.objects.all().delete()
        with connections[alias()].schema_editor() as editor:
            editor.add_constraint(Run, key)
