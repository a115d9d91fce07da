import itertools

from gradcheck_cli.plans.plan import ParamRange
from gradcheck_cli.session.search import Shrinker, choices, edges


def test_edges_hold_the_ends_the_primes_and_one_past_a_power_of_two():
    assert {1, 90, 33, 65, 7, 31} <= set(edges(ParamRange(1, 90)))
    assert edges(ParamRange(4, 4)) == [4]


def test_choices_are_distinct_and_end_with_the_space():
    drawn = [
        tuple(choice.values()) for choice in choices({"a": ParamRange(1, 5), "b": ParamRange(0, 2)}, seed=0)
    ]
    assert sorted(drawn) == list(itertools.product(range(1, 6), range(3)))


def test_shrinking_finds_both_boundaries():
    shrinker = Shrinker(
        {"cols": ParamRange(1, 90), "pad": ParamRange(0, 9)}, lambda p: p["cols"] > 32 and p["pad"] < 4, 200
    )
    smallest = shrinker.shrink({"cols": 77, "pad": 3})
    assert smallest == {"cols": 33, "pad": 0}
    assert shrinker.boundary(smallest) == ["fails from cols=33", "passes from pad=4"]


def test_sizes_that_constrain_each_other_shrink_together():
    def test(params):
        return True if params["size"] == params["kernel"] else None

    shrinker = Shrinker({"size": ParamRange(1, 9), "kernel": ParamRange(1, 9)}, test, 200)
    assert shrinker.shrink({"size": 5, "kernel": 5}) == {"size": 1, "kernel": 1}


def test_shrinking_keeps_to_its_budget():
    tried = []
    Shrinker({"n": ParamRange(1, 10**6)}, lambda params: tried.append(params) or False, 5).shrink(
        {"n": 10**6}
    )
    assert len(tried) == 5


def test_a_wrong_gradient_is_found_from_a_range_and_shrunk(examine, plan_of):
    plan = plan_of("sine_off_past", ["cols"], kwargs={"limit": 32}, params={"cols": {"min": 1, "max": 90}})
    found = examine(plan).findings[0]
    assert (found.cause, found.params, found.boundary) == ("value", {"cols": 33}, ["fails from cols=33"])
