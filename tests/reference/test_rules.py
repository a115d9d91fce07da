import pytest

from gradcheck_cli.checks.in_place.check import FindInPlaceWork
from gradcheck_cli.isolation.messages import Assignment, Point
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.report.wording import headline
from gradcheck_cli.results.model import label
from gradcheck_cli.workers import worker


@pytest.mark.parametrize(
    ("target", "plain", "fault", "rule"),
    [
        ("Norm", "norm_plain", "in-place", "overwrites-cotangent"),
        ("Norm", "norm_plain", "second-differs", "single-backward"),
        ("Loss", "loss_plain", None, "overwrites-input"),
    ],
)
def test_in_place_work_is_a_defect_until_it_is_allowed(diagnosis, target, plain, fault, rule):
    result = diagnosis(target, plain, fault, (4, 8))
    assert result.defect and [found.rule for found in result.findings] == [rule]
    assert "gradient" in result.checked
    allowed = diagnosis(target, plain, fault, (4, 8), allow=[rule])
    assert allowed.verdict == "pass" and [found.rule for found in allowed.allowed] == [rule]


def test_a_race_with_few_outcomes_is_not_taken_for_a_second_backward_that_differs(plan_of):
    state = WorkerState(Assignment(plan_of("Norm", None, "loses-updates", (4, 8)).source, "cpu"))
    request = FindInPlaceWork(Point(1, "float32", 0))
    assert not any(worker.answer(state, request).findings for _ in range(200))


def test_allow_hides_no_wrong_value_and_no_other_rule(diagnosis):
    result = diagnosis("Norm", "norm_plain", "in-place-wrong", allow=["in-place"])
    assert label(result) == "wrong-gradient/value" and result.allowed
    assert diagnosis("Norm", "norm_plain", "in-place", (4, 8), allow=["overwrites-input"]).defect


def test_a_frozen_input_is_tried_on_an_op_that_works_in_place(diagnosis):
    result = diagnosis("Norm", "norm_plain", "frozen", (4, 8))
    assert label(result) == "wrong-gradient/contract" and result.findings[0].input == "w"


@pytest.mark.parametrize(("target", "fault"), [("Norm", "refuses-second"), ("declared_in_place", None)])
def test_a_trial_that_fails_only_through_a_refusal_does_not_stand_in_the_way(diagnosis, target, fault):
    keys = {"dtypes": ["float32"], "eps": 1e-2, "atol": 1e-2, "rtol": 1e-2}
    result = diagnosis(target, None, fault, (2, 3), **keys)
    assert result.verdict == "pass" and not result.allowed
    assert all(t.outcome == "exception" and "fresh copies" in t.detail for t in result.trials)


@pytest.mark.parametrize(
    ("target", "shape"), [("Through", (2, 3)), ("Reversal", (2, 3)), ("Through", (600, 128))]
)
def test_a_surrogate_gradient_has_a_rule_of_its_own(diagnosis, target, shape):
    assert diagnosis(target, shape=shape, repeats=1).findings[0].rule == "surrogate"


def test_an_allowed_surrogate_leaves_the_other_inputs_checked(diagnosis):
    result = diagnosis("Through", shape=(2, 3), allow=["surrogate"])
    assert result.verdict == "pass" and headline(result) == "no finding beyond those allowed"
    wrong = diagnosis("Through", None, "scaled", (2, 3), allow=["surrogate"])
    assert (label(wrong), wrong.findings[0].input, wrong.findings[0].rule) == (
        "wrong-gradient/value",
        "w",
        None,
    )


def test_a_wrong_gradient_of_a_smooth_forward_is_no_surrogate(diagnosis):
    assert diagnosis("norm_detached", shape=(2, 3), allow=["surrogate"], repeats=1).defect


def test_a_declared_surrogate_is_held_to_the_reference(diagnosis):
    assert diagnosis("Through", "through_plain", surrogate=True).verdict == "pass"
    assert diagnosis("Through", "through_plain", "scaled", surrogate=True).findings[0].input == "w"
    assert diagnosis("Through", "through_plain", shape=(2, 3)).findings[0].rule == "surrogate"
