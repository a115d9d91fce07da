import pytest

from gradcheck_cli.results.catalog import ENTRIES
from gradcheck_cli.results.gate import Gate
from tests.report.samples import result, run_of


def code(*ops, fail_on=""):
    return Gate.parse([fail_on]).exit_code(run_of(*ops))


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.label)
def test_each_cause_beside_a_pass(entry):
    assert code(result(entry.label), result()) == {True: 1, None: 3, False: 0}[entry.defect]
    assert code(result(entry.label), result(), fail_on="any") == (entry.verdict not in ("pass", "skipped"))
    assert code(result(entry.label, expect=entry.label), result(), fail_on="any") == 0
    assert code(result(entry.label, expect=entry.verdict), result(), fail_on="any") == 0


@pytest.mark.parametrize(
    ("label", "fail_on", "expected"),
    [
        ("precision/kink", "precision", 1),
        ("precision/kink", " Error, PRECISION ,", 1),
        ("precision/kink", "precision/kink", 1),
        ("precision/kink", "precision/roundoff", 0),
        ("error/timeout", "error", 1),
        ("skipped", "skipped", 1),
        ("memory/crash", "precision", 1),
    ],
)
def test_fail_on_adds_to_the_defects(label, fail_on, expected):
    assert code(result(label), fail_on=fail_on) == expected


@pytest.mark.parametrize(
    ("label", "expect"),
    [("pass", "memory"), ("precision/kink", "precision/roundoff"), ("inconclusive", "pass")],
)
def test_an_unmet_expect_fails(label, expect):
    assert code(result(label, expect=expect)) == 1


def test_a_skipped_op_ignores_its_expect_but_cannot_pass_alone():
    skipped = result("skipped", expect="memory")
    assert (code(skipped, result()), code(skipped)) == (0, 3)


def test_a_defect_outranks_an_error_and_an_interrupt_outranks_both():
    ops = result("error/timeout"), result("memory/crash")
    assert code(*ops) == 1
    assert Gate().exit_code(run_of(*ops, interrupted=True)) == 130


def test_checking_nothing_passes_only_as_a_shard():
    assert (code(), Gate().exit_code(run_of(), is_shard=True)) == (3, 0)


def test_a_misspelt_verdict_gets_a_suggestion():
    with pytest.raises(ValueError, match="did you mean 'wrong-gradient'"):
        Gate.parse(["wrong_gradient"])
