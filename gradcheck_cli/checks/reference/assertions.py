"""The tolerances that fit a tensor's measured errors, and the line of code that applies them."""

from __future__ import annotations

from collections.abc import Sequence

from gradcheck_cli.checks.reference.data import Need
from gradcheck_cli.results.model import Tolerance
from gradcheck_cli.results.phrases import number, percent, round_up
from gradcheck_cli.rounding.tolerances import NEGLIGIBLE

_HEADROOM = 2.0  # the worst of many entries changes little from seed to seed
_CASTS = {"float32": ".float()", "float64": ".double()"}


def tightest_tolerance(needs: Sequence[Need]) -> Tolerance:
    """Returns the pair that allows the largest entry the least error, in the digits that are printed."""
    largest = max(need.largest for need in needs)
    # One number's error may be tiny on a few seeds by chance.
    floor = NEGLIGIBLE * min(needs[0].atols) * largest
    atols = {
        rtol: round_up(max(floor, _HEADROOM * max(need.atols[rtol] for need in needs)))
        for rtol in needs[0].atols
    }
    rtol = min(atols, key=lambda rtol: atols[rtol] + rtol * largest)
    return Tolerance(needs[0].name, float(number(rtol)), float(number(atols[rtol])))


def assertion(tolerance: Tolerance, tried: Need) -> str:
    """Returns the comparison that was tried, with its casts, as a user would write it."""
    if tried.name.startswith("output"):
        path = tried.name.partition(" ")[2]
        path = f"[{path}]" if path.isdigit() else path
        actual, expected = f"out{path}", f"out_ref{path}"
    elif (name := tried.name.removeprefix("gradient of ")).isidentifier():
        actual, expected = f"{name}.grad", f"{name}_ref.grad"
    else:
        actual, expected = f"grads[{name!r}]", f"grads_ref[{name!r}]"
    theirs, common = tried.dtypes
    cast = _CASTS.get(common, f".to(torch.{common})")
    options = f"rtol={number(tolerance.rtol)}, atol={number(tolerance.atol)}"
    catches = f"  # catches {percent(tolerance.detects)}" if tolerance.detects else ""
    return f"assert_close({actual}{cast}, {expected}{'' if theirs == common else cast}, {options}){catches}"
