"""What a log cannot prove is not claimed."""

import pytest

from gradcheck_cli.explain import explain_text
from gradcheck_cli.results.model import label

ANOMALY = "RuntimeError: Function 'BmmBackward0' returned nan values in its 1th output."


def few_elements(difference):
    return (
        "assert_close(x.grad, plain)\nAssertionError: Tensor-likes are not close!\n"
        "Mismatched elements: 12 / 524288 (0.0%)\n"
        f"Greatest absolute difference: {difference} at index (17, 300) (up to 0.01 allowed)\n"
        "Greatest relative difference: 14.2 at index (17, 301) (up to 0.01 allowed)\n"
    )


def test_a_few_elements_far_off_may_be_a_race():
    (failure,) = explain_text(few_elements(1.7))
    assert (failure.verdict, failure.alternatives[0]) == ("inconclusive", "nondeterminism")
    assert explain_text(few_elements(0.013))[0].verdict == "precision"


@pytest.mark.parametrize("line", ["scaler.scale(loss).backward()", "self.loss_scaler.backward(loss.float())"])
def test_a_nan_under_a_gradient_scaler_may_be_normal(line):
    (failure,) = explain_text(f'File "train.py", line 80, in step\n  {line}\n{ANOMALY}')
    assert failure.verdict == "inconclusive" and "may be normal" in failure.evidence[1].claim


def test_a_nan_without_one_still_points_at_the_backward():
    (failure,) = explain_text(f'File "train.py", line 80, in step\n  loss.backward()\n{ANOMALY}')
    assert label(failure) == "wrong-gradient/non-finite"
