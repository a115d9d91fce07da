"""The messages of torch's gradcheck and gradgradcheck, from 0.4 on."""

from __future__ import annotations

from gradcheck_cli.explain.checkers import read_torch
from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.explain.signatures.signature import Signature, breach

UNDECIDED = Guess(
    "inconclusive", None, "low",
    "A mismatch alone fits a wrong backward as well as a step or tolerance that does not suit the op.",
    ("precision", "wrong-gradient", "nondeterminism"),
)  # fmt: skip

_INDICES = r"(?: for output (?P<output>\d{1,6})(?: with respect to input (?P<input>\d{1,6}))?)?"

MISMATCH = Signature(
    "jacobian-mismatch", "The backward and the finite differences disagree.",
    (rf"jacobian mismatch(?! for output [%{{]){_INDICES}", r"for output no\. (?P<output>\d{1,6}),"),
    UNDECIDED,
    traces=(
        r"numerical: ?(?:tensor\(|\( ?(?:[-\d]|tensor|columns))",
        r"analytical: ?tensor\(",
        r"mismatch for output (?P<output>\d{1,6}) with respect to input (?P<input>\d{1,6})",
        r"jacobian mismatch for output [%{]",
        r"jacobians in slow mode: numerical",
        r"per-element difference \(slow mode\) is: [\dni]",
        r"fast gradcheck failed but element-wise",
        r"raise gradcheckerror\( ?_get",
        r"_gradcheck raise gradcheckerror\(",
        r"in (?:gradcheck|checkifnumericalanalyticareclose) 'numerical:%s",
    ),
    reader=read_torch,
)  # fmt: skip

FORWARD_MISMATCH = Signature(
    "jacobian-mismatch", "The forward-mode derivative and the finite differences disagree.",
    (rf"jacobian computed with forward mode mismatch{_INDICES}",),
    UNDECIDED,
    reader=read_torch,
    mode="forward",
)  # fmt: skip

NOT_REENTRANT = Signature(
    "not-reentrant", "Two runs of the backward on the same input gave different results.",
    ("backward(?: for the imaginary part)? is not re-?entrant",),
    Guess(
        "nondeterminism", None, "low",
        "Harmless atomic additions, a race, kept state and unwritten memory all give this same message.",
        ("memory", "wrong-gradient"),
    ),
    traces=(
        "grad_output multiple times gives different values",
        r"tolerance for nondeterminism was \d",
        r"return not_reentrant_error\(",
        r"_check_analytical_jacobian_attributes raise gradcheckerror\((?! ?['\"][ga])",
        "if your op relies on non-deterministic operations",
    ),
)  # fmt: skip

SIGNATURES = (
    MISMATCH,
    FORWARD_MISMATCH,
    NOT_REENTRANT,
    Signature(
        "jacobian-mismatch", "The output changes with the input, yet it does not require a gradient.",
        ("numerical gradient for function expected to be zero",),
        Guess(
            "wrong-gradient", "contract", "medium",
            "No output is attached to the graph, so autograd takes the gradient for zero.",
            ("error", "nondeterminism"),
            "Look for detach(), .data, .item(), NumPy, no_grad, or a kernel called outside an "
            "autograd.Function.",
        ),
    ),
    Signature(
        "backward-contract", "A grad_output of zeros gave a gradient that is not zero.",
        ("backward not multiplied by grad_output",),
        Guess(
            "wrong-gradient", "contract", "medium",
            "A backward is linear in grad_output. This one ignores it, adds to it, makes 0 * inf, or "
            "returns unwritten memory.",
            ("memory", "error"),
            "Multiply each returned gradient by grad_output, and start accumulators from zeros.",
        ),
    ),
    Signature(
        "backward-contract", "The op mishandles an undefined gradient.",
        (
            "expected backward function to handle undefined output grads",
            "expected all input grads to be undefined or zero",
            "mismatch in tangent values for output with index",
        ),
        Guess(
            "wrong-gradient", "contract", "medium",
            "Autograd may pass None for a gradient that is zero. The Jacobians are compared before this "
            "test, so the values were right.",
            ("error",),
            "Return None or zeros when grad_output is None, or leave ctx.set_materialize_grads on.",
        ),
        # gradcheck words only a RuntimeError; arithmetic on None raises a TypeError straight through it.
        traces=("in check_undefined_grad_support",),
    ),
    breach(
        "The gradient has another size, dtype, device or layout than its input.",
        "Each gradient must match its input in all four.",
        "Build each gradient like its input, as torch.zeros_like does.",
        "gradient has dtype mismatch(?<!ad gradient has dtype mismatch)",
        "analytical gradient has incorrect size",
        "grad is incorrect (?:type|device|size|layout)",
        " tensor, but has incorrect (?:sparse|dense)_dim",
        "grad is sparse tensor, but has incorrect",
    ),
    Signature(
        "backward-contract", "The derivative cannot run under vmap.",
        ("while computing batched gradients, got",),
        Guess(
            "error", "exception", "medium",
            "Only the test of batched gradients raised; it follows the comparison of the Jacobians.",
            ("wrong-gradient",),
            "Keep .item(), NumPy and in-place writes out of the backward, or pass check_batched_grad=False "
            "if the op need not work under vmap.",
        ),
        mode="vmap",
    ),
    Signature(
        "backward-contract", "The derivative gives other values under vmap than in a loop.",
        (
            r"for output (?P<output>\d{1,6}) and input (?P<input>\d{1,6}): gradcheck (?:or gradgradcheck )?"
            "failed while testing batched",
        ),
        Guess(
            "wrong-gradient", "contract", "low",
            "Batching must not change a gradient, though in low precision rounding alone can.",
            ("precision", "error"),
            "Pass check_batched_grad=False if the op need not work under vmap.",
        ),
        traces=("failed while testing batched gradient computation",),
        mode="vmap",
    ),
)  # fmt: skip
