import pytest

from gradcheck_cli.plans.options import IN_PLACE, PlanOptions, read_rules


def test_a_name_keeps_its_case_and_punctuation():
    read = read_rules(["Stop_Gradient:QKV, surrogate", "surrogate:test.py::test_norm[2,3]"])
    assert read == ("surrogate", "stop-gradient:QKV", "surrogate:test.py::test_norm[2,3]")
    assert read_rules("in-place:x") == tuple(f"{rule}:x" for rule in IN_PLACE)
    options = PlanOptions.read([*read, "in-place", "in-place:x"])
    assert PlanOptions.read(options.flags()[1]) == options


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("surrogate:", "names nothing"),
        ("stopgradient:x", "did you mean 'stop-gradient'"),
        ([{"surrogate": "x"}], "no space after a colon"),
    ],
)
def test_a_bad_entry_is_named(given, complaint):
    with pytest.raises(ValueError, match=complaint):
        read_rules(given)
