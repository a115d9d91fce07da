"""The assertions with which tests compare a kernel with a reference."""

from __future__ import annotations

from gradcheck_cli.explain.failure import Guess
from gradcheck_cli.explain.kernel_tests.bounds import FAILED_BOUND, read_bound
from gradcheck_cli.explain.kernel_tests.shares import read_assertion
from gradcheck_cli.explain.kernel_tests.subject import ABOUT_A_GRADIENT
from gradcheck_cli.explain.kernel_tests.tally import read_allclose
from gradcheck_cli.explain.signatures.signature import Signature

NOT_CLOSE = "not equal to tolerance"

_SUMMARY = "A gradient is not close to the one that the test expects."
_NO_FIGURES = Guess(
    "inconclusive", None, "low",
    "Without its figures, a mismatch fits a wrong backward as well as it fits rounding.",
    ("precision", "wrong-gradient", "nondeterminism"),
)  # fmt: skip

# Found by its figures, which have no fixed words.
TABLE = Signature("jacobian-mismatch", _SUMMARY, (), _NO_FIGURES, vague=True, against_reference=True)

SIGNATURES = (
    TABLE,
    Signature(
        "jacobian-mismatch", _SUMMARY,
        (
            NOT_CLOSE,
            "tensor-likes are not (?:close|equal)",
            "scalars are not (?:close|equal)",
            "tensors failed to compare as equal",
            "arrays are not (?:almost )?equal",
            r"number of mismatched elements: \d",
        ),
        _NO_FIGURES,
        bodies=(r"mismatched elements: \d", r"greatest absolute difference: [\dni]"),
        needs=rf"{ABOUT_A_GRADIENT}|mismatched elements: \d|absolute difference: [\dni]"
        "|location mismatch",
        reader=read_allclose,
        interpreter=read_assertion,
        vague=True,
        against_reference=True,
    ),
    Signature(
        "jacobian-mismatch", _SUMMARY, (FAILED_BOUND,), _NO_FIGURES,
        needs=r"assert [^<]{0,120}?(?:\.abs\(\)|err(?!or:)|diff)[^<]{0,120} <=? |<= \(+[\d.]+ \* [\d.e-]+\)",
        interpreter=read_bound,
        vague=True,
        against_reference=True,
    ),
    Signature(
        "jacobian-mismatch", _SUMMARY,
        (r"allclose of (?:type|torch)\S{0,40} object[^>]{0,40}>\(",), _NO_FIGURES,
        needs=ABOUT_A_GRADIENT + r"|\bd[qkvxw]\b|_d[qkvxw]\b",
        interpreter=read_assertion,
        vague=True,
        against_reference=True,
    ),
    Signature(
        "backward-contract", "A gradient has another shape, dtype or device than the reference's.",
        (r"the values for attribute '(?:shape|dtype|device|layout)' do not match",),
        Guess(
            "error", "exception", "low",
            "The assertion stopped before it compared any values.", ("wrong-gradient",),
            "Convert the reference's result to the op's dtype and device. If the shapes differ, sum each "
            "gradient over its broadcast dimensions.",
        ),
        needs=ABOUT_A_GRADIENT,
        vague=True,
    ),
)  # fmt: skip
