"""Where terms cancel, a sum's rounding is as large as its terms, and not as small as its result."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.isolation.messages import Spread
from gradcheck_cli.numerics.calls import CallResults, CallRunner
from gradcheck_cli.numerics.rerounding import nudged
from gradcheck_cli.ops.tensors import OTHER_DRAW, as_real, largest, largest_gap, random_signed
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.rounding.formats import Format
from gradcheck_cli.rounding.tolerances import MANY, NEGLIGIBLE, noise_bound

_LEAST_CHANGE = 2**-5  # relative; it moves the terms of a sum apart without leaving their scale
_LEAST_ULPS = 16  # so that in a narrow format the change stands clear of rounding
_MOST_UNMOVED = 0.02  # of an output; in 16 bits, many units of rounding would cover any change


def _change(rounding: Format) -> float:
    return max(_LEAST_CHANGE, _LEAST_ULPS * rounding.eps)


def _terms_of_a_zero_gradient(op: OpUnderTest, index: int, rounding: Format) -> float:
    """Returns the size of the terms that cancel in an input's gradient, or 0 if the forward depends on it.

    A normalisation ignores a bias before it, and that gradient is then nothing but the rounding of its terms.
    """
    before, tensors = op.forward(op.fresh_tensors()), op.fresh_tensors()
    values = as_real(tensors[index].detach())
    unit = max(largest(values), 1.0)  # or a tiny input would seem to be ignored
    values += (_change(rounding) / NEGLIGIBLE * unit * random_signed(values, OTHER_DRAW).abs()).to(
        values.dtype
    )
    after = op.forward(tensors)
    pairs = [(before[k].detach(), after[k]) for k in op.differentiable(before) if before[k].numel()]
    size = max((largest(a) for a, _ in pairs), default=0.0)
    moved = any(largest_gap(a, b) > min(MANY * rounding.eps, _MOST_UNMOVED) * size for a, b in pairs)
    return 0.0 if moved else size / unit


def cancelled_terms(runner: CallRunner, position: int) -> float:
    """Returns the size of the terms that cancel in the result at this position of a call, or 0."""
    op, outputs = runner.op, len(runner.kept)
    if position >= outputs:
        return _terms_of_a_zero_gradient(op, op.checked[position - outputs], runner.format)
    if op.first:  # its outputs are gradients too
        return _terms_of_a_zero_gradient(op.first, op.first.checked[position], runner.format)
    return 0.0


def with_cancellation(
    runner: CallRunner, first: CallResults, spreads: list[Spread | None]
) -> list[Spread | None]:
    """Returns the spreads, each measured against its terms, which show when each is changed a little."""
    change, weighed = _change(runner.format), list(spreads)
    cotangents = [u * (1 + change * random_signed(u, OTHER_DRAW).to(u.dtype)) for u in runner.cotangents]
    try:
        changed = runner.call(nudged(runner.op.flat.tensors, change, OTHER_DRAW), cotangents)
        for position, (spread, response) in enumerate(
            zip(spreads, runner.spreads(first, changed), strict=True)
        ):
            if spread:
                shown = (
                    response.size
                    if response and noise_bound(spread.size) < response.size < float("inf")
                    else 0.0
                )
                terms = max(shown / change, cancelled_terms(runner, position))
                weighed[position] = replace(spread, magnitude=max(spread.magnitude, terms))
    except Exception as error:
        runner.op.carry_on_after(error)
    return weighed
