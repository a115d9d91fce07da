"""Where terms cancel, a sum's rounding is as large as its terms, and not as small as its result."""

from __future__ import annotations

from dataclasses import replace

from gradcheck_cli.formats import Format
from gradcheck_cli.messages import Spread
from gradcheck_cli.numerics.calls import CallResults, CallRunner, nudged
from gradcheck_cli.ops.tensors import as_real, gap, largest, signed
from gradcheck_cli.ops.under_test import OpUnderTest

_UNMOVED = 64  # units of rounding


def _change(rounding: Format) -> float:
    return max(2**-5, 16 * rounding.eps)


def _terms_of_a_zero_gradient(op: OpUnderTest, index: int, rounding: Format) -> float:
    """Their natural size, if the forward ignores this input, as a normalisation does a bias. Otherwise 0."""
    before, tensors = op.forward(op.fresh_tensors()), op.fresh_tensors()
    values = as_real(tensors[index].detach())
    unit = max(largest(values), 1.0)  # or a tiny input would seem to be ignored
    values += (8 * _change(rounding) * unit * signed(values, 5).abs()).to(values.dtype)
    after = op.forward(tensors)
    pairs = [(before[k].detach(), after[k]) for k in op.differentiable(before) if before[k].numel()]
    size = max((largest(a) for a, _ in pairs), default=0.0)
    moved = any(float(gap(a, b).max()) > min(_UNMOVED * rounding.eps, 0.02) * size for a, b in pairs)
    return 0.0 if moved else size / unit


def cancelled_terms(runner: CallRunner, position: int) -> float:
    """For the result at this position of a call."""
    op, outputs = runner.op, len(runner.kept)
    if position >= outputs:
        return _terms_of_a_zero_gradient(op, op.checked[position - outputs], runner.format)
    if op.first:  # its outputs are gradients too
        return _terms_of_a_zero_gradient(op.first, op.first.checked[position], runner.format)
    return 0.0


def with_cancellation(
    runner: CallRunner, first: CallResults, spreads: list[Spread | None]
) -> list[Spread | None]:
    """The spreads, each measured against its terms. These show when each is changed a little."""
    change, weighed = _change(runner.format), list(spreads)
    cotangents = [u * (1 + change * signed(u, 5).to(u.dtype)) for u in runner.cotangents]
    try:
        changed = runner.call(nudged(runner.op.flat.tensors, change, 5), cotangents)
        for position, (spread, response) in enumerate(
            zip(spreads, runner.spreads(first, changed), strict=True)
        ):
            if spread:
                shown = response.size if response and 8 * spread.size < response.size < float("inf") else 0.0
                terms = max(shown / change, cancelled_terms(runner, position))
                weighed[position] = replace(spread, magnitude=max(spread.magnitude, terms))
    except Exception as error:
        runner.op.carry_on_after(error)
    return weighed
