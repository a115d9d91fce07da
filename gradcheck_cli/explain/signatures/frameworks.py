"""The gradient checkers of other frameworks, and plain assertions about a gradient."""

from __future__ import annotations

from functools import partial

from gradcheck_cli.explain import checkers
from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.explain.kernel_tests.subject import ABOUT_A_GRADIENT
from gradcheck_cli.explain.kernel_tests.tally import read_allclose
from gradcheck_cli.explain.signatures.gradcheck import NOT_REENTRANT, UNDECIDED
from gradcheck_cli.explain.signatures.kernel_tests import NOT_CLOSE
from gradcheck_cli.explain.signatures.signature import Signature

_GRADIENT_NAME = r"(?:(?<!auto)(?<!requires_)grad(?!_fn|check)|\bd[qkvxwb](?![a-z]))"
_DIFFERS = r"(?:(?:not|n't) (?:match|close|equal)|mismatch|diff|allclose=false|wrong|incorrect)"


def _checker(name: str) -> str:
    return f"{name}'s checker found that the gradient and the finite differences disagree."


CHECKERS = (
    Signature(
        "jacobian-mismatch", _checker("Caffe2"), (r"idx, grad, grad_estimate\] are",), UNDECIDED,
        traces=("gradient check failed for input",),
        reader=checkers.read_caffe2,
    ),
    Signature(
        "jacobian-mismatch", _checker("Caffe"),
        ("difference between computed_gradient and estimated_gradient",), UNDECIDED,
        traces=("computed_gradient evaluates to", r"test_gradient_check_util\.hpp:\d{1,4}: failure"),
        reader=checkers.read_caffe,
        in_runs=True,
    ),
    Signature(
        "jacobian-mismatch", _checker("Chainer"), (r"check_backward failed \(eps=\d",), UNDECIDED,
        traces=(
            r"gradients \(numeric\): (?!\{)",
            r"gx_numeric = array\(",
            r"check_double_backward failed \(eps=\d",
            "backward is not implemented correctly",
            "numerical error in (?:double )?backward",
        ),
        reader=checkers.read_chainer,
    ),
    Signature(
        "jacobian-mismatch", _checker("MXNet"), ("exceeds tolerance rtol=\\d",), UNDECIDED,
        needs=r"numeric_grad|numerical_|backward_|_backward",
        reader=checkers.read_mxnet,
    ),
    Signature(
        "jacobian-mismatch", _checker("Paddle"), (r"max gradient diff (?!%)",), UNDECIDED,
        traces=(r"gradient check on (?!%)\w{0,10}place", "gradient is not close to numeric gradient"),
        reader=checkers.read_paddle,
    ),
    Signature(
        "not-reentrant", "JAX's checker got another forward result under differentiation.",
        (rf"{NOT_CLOSE}(?= rtol=\S{{1,30}} atol=\S{{1,30}} (?:jvp|vjp) primal)",),
        Guess(
            "inconclusive", None, "low",
            "The custom rule's forward is not the function itself, or the function is not repeatable.",
            ("wrong-gradient", "nondeterminism", "precision"),
        ),
    ),
    Signature(
        "jacobian-mismatch", _checker("JAX"), (rf"{NOT_CLOSE}(?!.{{1,70}} (?:jvp|vjp) primal)",), UNDECIDED,
        needs=r"check_grads\b|check_[jv][vj]p|cotangent projection|jvp[a-z ]{0,30} tangent",
        reader=partial(read_allclose, oriented=True),
    ),
    Signature(
        "jacobian-mismatch", "The gradient's error is above the test's bound.",
        (r"not less than (?:or equal to )?[\d.]",), UNDECIDED,
        needs=ABOUT_A_GRADIENT,
        reader=checkers.read_bound,
        vague=True,
    ),
)  # fmt: skip

ASSERTIONS = (
    Signature(
        "not-reentrant", "A test found that a gradient changes from run to run.",
        (r"assertionerror: [^:]{0,100}?(?:non-?|not )(?:determinis|reproducib)",),
        NOT_REENTRANT.guess,
        needs=ABOUT_A_GRADIENT,
        vague=True,
    ),
    Signature(
        "jacobian-mismatch", "A gradient check failed.",
        (
            "gradient check(?:ing)? failed",
            "failed (?:the )?grad(?:ient)? check",
            "gradient mismatch",
            rf"assertionerror: (?=[^:]{{0,60}}?{_GRADIENT_NAME})[^:]{{0,100}}?{_DIFFERS}",
            r"gradienterror: ",
            r"abs\. error, rel\. error exceeded",
        ),
        UNDECIDED,
        vague=True,
    ),
)  # fmt: skip
