from django_sched.rules import graph

DIAMOND = graph.of([("d", "b"), ("d", "c"), ("b", "a"), ("c", "a")])
CYCLE = {"x": ["y", "a"], "y": ["x"], "behind": ["x"]}


def test_tasks_come_after_their_prerequisites():
    assert graph.levels(DIAMOND) == [["a"], ["b", "c"], ["d"]]
    assert graph.in_order(DIAMOND) == ["a", "b", "c", "d"]
    assert graph.find_cycle(DIAMOND) == []


def test_the_nearest_prerequisites_are_reached_first():
    assert graph.reach(DIAMOND, ["d"]) == ["d", "b", "c", "a"]
    assert graph.reach(CYCLE, ["y"]) == ["y", "x", "a"]


def test_a_cycle_holds_up_only_the_tasks_in_it_and_behind_it():
    assert graph.in_order(DIAMOND | CYCLE) == ["a", "b", "c", "d"]
    assert graph.find_cycle(DIAMOND | CYCLE) == ["x", "y", "x"]
