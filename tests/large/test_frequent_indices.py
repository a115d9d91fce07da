import runpy
import sys

import pytest
import torch

from gradcheck_cli.checks.explore.check import AdmitCase, ListCases
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.ops.variations import with_hard_values
from gradcheck_cli.plans.cases import CASE
from gradcheck_cli.results.model import label
from gradcheck_cli.session.investigation import investigate
from tests.in_process import ThisProcess
from tests.large import ops
from tests.large.conftest import OPS
from tests.repro.writing import scripts_for


def lookup(rows, count, width):
    return {"table": {"shape": [rows, width]}, "index": {"shape": [count], "dtype": "int64", "high": rows}}


def diagnosis(plan):
    return investigate(plan, ThisProcess(plan), "cpu")


def test_a_few_values_make_up_most_and_each_keeps_its_column():
    pairs = torch.stack([torch.arange(600), -torch.arange(600)], 1)
    drawn = with_hard_values(pairs, "frequent")
    counts = drawn[:, 0].bincount().sort(descending=True).values
    assert counts[0] > 290 and counts[:4].sum() > 470 and (counts > 0).sum() > 30
    assert torch.equal(drawn[:, 0], -drawn[:, 1])


@pytest.mark.parametrize(
    ("fault", "inputs", "keys"),
    [
        ("lost-update", lookup(200, 4, 1), {}),
        (
            "narrow-sum",
            lookup(4096, 1024, 16),
            {"dtypes": ["bfloat16"], "checks": ["reference"], "reference": f"{OPS}:lookup_plain"},
        ),
    ],
)
def test_frequent_indices_show_what_uniform_ones_hide(plan_of, fault, inputs, keys):
    assert diagnosis(plan_of("Lookup", fault, inputs, **keys)).verdict == "pass"
    for planted, expected in ((fault, "wrong-gradient/value"), (None, "pass")):
        assert label(diagnosis(plan_of("Lookup", planted, inputs, case="frequent:index", **keys))) == expected


NARROW = {"dtypes": ["bfloat16"], "checks": ["reference"], "reference": f"{OPS}:lookup_plain"}


def test_a_narrow_sum_is_convicted_on_the_users_own_repeated_indices(plan_of):
    result = diagnosis(plan_of("Lookup", "narrow-sum", lookup(2, 2048, 16), **NARROW))
    assert label(result) == "wrong-gradient/value"


def test_torchs_own_narrow_sum_is_named_and_neither_blamed_nor_cleared(plan_of):
    result = diagnosis(plan_of("torch_lookup", None, lookup(2, 2048, 16), **NARROW))
    assert result.verdict == "inconclusive" and "torch's own indexing" in result.findings[0].summary


def test_it_hides_no_fault_of_the_custom_code_beside_it(plan_of):
    keys = NARROW | {"reference": f"{OPS}:twice_plain"}
    result = diagnosis(plan_of("torch_lookup", "narrow-sum", lookup(2, 2048, 16), **keys))
    assert label(result) == "wrong-gradient/value"


def test_exploring_tries_them(plan_of):
    result = diagnosis(plan_of("Lookup", "lost-update", lookup(200, 4, 1), explore=True))
    assert result.defect and CASE in result.findings[0].params


@pytest.mark.parametrize(
    ("index", "is_valid"),
    [
        ({"shape": [4], "dtype": "int64", "high": 200}, True),
        ({"values": [3, 1, 3, 7], "dtype": "int64"}, True),
        ({"shape": [4], "dtype": "int64", "init": "randperm"}, False),
        ({"values": [0, 2, 2, 9], "dtype": "int64"}, False),
    ],
)
def test_distinct_or_sorted_indices_are_left_alone(plan_of, index, is_valid):
    plan = plan_of("Lookup", None, lookup(200, 4, 1) | {"index": index})
    request = AdmitCase(Point(1, "float64", 0, {CASE: "frequent:index"}))
    reply = ThisProcess(plan, isolated=True).ask(request)
    assert reply is None if is_valid else "distinct or sorted" in reply


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("count", "seed"), [(1200, 0), (256, 1), (128, 2)])
def test_a_narrow_sum_over_half_of_the_indices_is_convicted(plan_of, count, seed, dtype):
    keys = NARROW | {"case": "frequent:index", "seed": seed, "dtypes": [dtype]}
    for fault, expected in (("narrow-sum", "wrong-gradient/value"), (None, "pass")):
        assert label(diagnosis(plan_of("Lookup", fault, lookup(512, count, 16), **keys))) == expected


def test_too_few_indices_are_also_tried_at_a_larger_size(plan_of):
    plan = plan_of("Lookup", None, lookup(512, 24, 16), **NARROW)
    listed = ThisProcess(plan).ask(ListCases(Point(1, "bfloat16", 0, by_reference=True))).others
    (longer,) = (case for case in listed if case.resizes)
    assert longer.in_words().startswith(
        "the size 24 is changed to 264 and a few values make up most of index,"
    )
    for fault, expected in (("narrow-sum", "wrong-gradient/value"), (None, "pass")):
        plan = plan_of("Lookup", fault, lookup(512, 24, 16), case=str(longer), **NARROW)
        assert label(diagnosis(plan)) == expected


def test_its_script_draws_the_same_terms(plan_of, tmp_path, monkeypatch):
    plan = plan_of("Lookup", "narrow-sum", lookup(512, 24, 16), case="frequent:index,24=264", **NARROW)
    script = tmp_path / "show.py"
    script.write_text(scripts_for(plan, diagnosis(plan).findings[0], script)[0])
    monkeypatch.setitem(sys.modules, "ops", ops)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit, match="Reproduced"):
        runpy.run_path(str(script), run_name="__main__")


def test_equal_terms_hide_no_mixed_up_ones(plan_of):
    plan = plan_of("Lookup", "last-for-all", lookup(512, 64, 16), case="frequent:index", **NARROW)
    assert label(diagnosis(plan)) == "wrong-gradient/value"
