from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_sched.admin import charts
from django_sched.admin.charts import shorten
from django_sched.admin.graph import MOST_NODES, Edge, Pipeline, impact_of_pausing
from django_sched.api import Wait

dags = st.sets(st.tuples(st.integers(0, 14), st.integers(1, 8)).map(lambda pair: (pair[0], sum(pair))))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(dags)
def test_boxes_stay_inside_the_picture_and_apart(edges):
    plan = charts.arrange(sorted({0, *(node for edge in edges for node in edge)}), edges)
    assert plan.paths.keys() == edges
    for x, y in plan.corners.values():
        assert 0 <= x <= plan.width - charts.WIDTH
        assert 0 <= y <= plan.height - charts.HEIGHT
    for (x1, y1), (x2, y2) in combinations(plan.corners.values(), 2):
        assert abs(x1 - x2) > charts.WIDTH or abs(y1 - y2) > charts.HEIGHT


@pytest.mark.parametrize("edges", [[(n, n + 1) for n in range(49)], [(0, n) for n in range(1, 50)]])
def test_a_chain_and_a_fan_of_fifty_fit_the_width_of_a_screen(edges):
    assert charts.arrange(range(50), edges).width <= charts.ROOM


def test_crossed_edges_are_untangled():
    corners = charts.arrange([0, 1, 2, 3], [(0, 3), (1, 2)]).corners
    assert (corners[0][1], corners[1][1]) == (corners[3][1], corners[2][1])


def test_a_cycle_written_behind_the_models_back_is_still_drawn():
    assert charts.arrange([0, 1], [(0, 1), (1, 0)]).corners.keys() == {0, 1}


def test_a_huge_pipeline_keeps_the_nearest_tasks_and_counts_the_rest():
    pipeline = Pipeline(1000, [Edge(n + 1, n) for n in range(1999)])
    assert (pipeline.size, len(pipeline.shown)) == (2000, MOST_NODES)
    assert pipeline.shown >= set(range(970, 1030))
    assert dict(pipeline.cut) == {min(pipeline.shown): 1, max(pipeline.shown): 1}


def test_a_pause_fails_dependents_until_a_skip_edge_and_idles_after_tasks(world):
    paused = world.add("1", "@daily")
    world.add("2", "@daily", after=Wait("1", on_failure="skip"))
    world.add("3", "@after", after="2")
    world.add("4", "@daily", after=Wait("2", on_failure="skip"))
    world.add("6", "@after", after=world.add("5", "@after", after="1"))
    world.add("7", "@daily", after="1", enabled=False)
    impact = impact_of_pausing([paused.pk])
    assert tuple({int(task.name) for task in group} for group in impact[1:]) == ({2, 3}, {5, 6})


def test_long_names_keep_both_ends():
    assert shorten("shop.jobs.report_for_region 12", 21) == "shop.jobs.…_region 12"
    assert shorten("毎" * 20, 21) == "毎" * 5 + "…" + "毎" * 5
