"""Each rule for the printed numbers, on a log that it alone decides."""

import pytest

from gradcheck_cli.explain import explain_text
from gradcheck_cli.results.model import label

VALUES = [0.4137, 0.7291, 1.3573, 0.9319, 1.1873, 0.6151, 1.7717, 0.8243]


def mismatch(numerical, analytical, dtype="float64", eps=1e-6, more=""):
    suffix = ", dtype=torch.float64" if dtype == "float64" else ""
    sides = [str(side).replace("Ellipsis", "...") for side in (numerical, analytical)]
    return (
        f"x = torch.randn(8, dtype=torch.{dtype})\ngradcheck(op, x, eps={eps})\n"
        "GradcheckError: Jacobian mismatch for output 0 with respect to input 0,\n"
        f"numerical:tensor({sides[0]}{suffix})\nanalytical:tensor({sides[1]}{suffix})\n{more}"
    )


def row(*changes, elided=False):
    """Returns VALUES as a Jacobian of one row, with these added to its first entries."""
    added = [*changes, *[0] * (len(VALUES) - len(changes))]
    entries = [round(value + change, 4) for value, change in zip(VALUES, added, strict=True)]
    return [[*entries[:4], ..., *entries[4:]] if elided else entries]


def bounded(error, bound):
    return f"assertLess(compute_gradient_error(op, x), tol)\nAssertionError: {error} not less than {bound}"


SQUARE = [[0.4137, 0.7291], [1.3573, 0.9319]]
CASES = {
    "transposed in float32": (
        mismatch(SQUARE, [[0.4137, 1.3573], [0.7291, 0.9319]], "float32"),
        "wrong-gradient/value",
        "in different places",
    ),
    "totals agree": (mismatch(SQUARE, [[0.8855, 0.8305], [0.8855, 0.8305]]), "inconclusive", "total agrees"),
    "all agree": (mismatch(row(), row()), "precision", "tolerance is tighter"),
    "those shown agree": (mismatch(row(elided=True), row(elided=True)), "inconclusive", "bug at a border"),
    "a hidden jump": (
        mismatch(row(elided=True), row(elided=True), more="per-element difference (slow mode) is: 500000.0"),
        "inconclusive",
        "hidden one is off",
    ),
    "small errors": (mismatch(row(), row(0.004, -0.006)), "inconclusive", "approximate backward"),
    "small errors, long step": (
        mismatch(row(), row(0.004, -0.006), eps=0.01),
        "precision/truncation",
        "curved",
    ),
    "one far off": (mismatch(row(), row(0.9)), "inconclusive", "may lie on a kink"),
    "one far off, long step": (mismatch(row(), row(0.9), "float32", 1e-3), "precision/kink", "rest agree"),
    "one forgotten, long step": (mismatch(row(), row(-0.4137), "float32", 1e-3), "inconclusive", "how noisy"),
    "many far off": (mismatch(row(), row(0.9, -0.5, 0.7, 0.4)), "wrong-gradient/value", "does not explain"),
    "a flat forward, long step": (
        mismatch([[0.0] * len(VALUES)], row(), "float32", 1e-3),
        "inconclusive",
        "ignores the step",
    ),
    "a narrow miss": (bounded(0.0023, 0.001), "precision", "narrow miss"),
    "a wide miss": (bounded(0.43, 0.001), "inconclusive", "One figure"),
    "a miss that is not finite": (bounded("nan", 0.001), "inconclusive", "on which side"),
}


@pytest.mark.parametrize(("log", "verdict", "reason"), CASES.values(), ids=CASES)
def test_the_numbers_decide(log, verdict, reason):
    (failure,) = explain_text(log)
    assert label(failure) == verdict
    assert any(reason in clue.claim for clue in failure.evidence)
