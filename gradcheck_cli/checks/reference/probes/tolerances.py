"""Makes the test that a user would: assert_close against the reference, with normal cotangents."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.checks.calibration import PLANTED_ERRORS
from gradcheck_cli.checks.reference.data import Need, Needs, TryTolerances
from gradcheck_cli.checks.reference.probes.pair import OpAndReference
from gradcheck_cli.numerics.closeness import atols_that_catch
from gradcheck_cli.numerics.rounding import widened
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.tensors import OTHER_DRAW, dtype_name, is_inexact, largest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.results.phrases import round_up
from gradcheck_cli.rounding.formats import FLOAT32, format_of, widest_dtype

_MOST_PLANTED = 4096
_RTOL_UNITS = (0.5, 2, 8)  # of the rounding of the tensor's own dtype


def _expected(pair: OpAndReference, cotangents: list[Tensor]) -> tuple[str, list[Tensor]]:
    """Returns the reference's results in the next wider dtype, or in the op's if it takes no other."""
    own, narrow = pair.point.dtype, format_of(pair.point.dtype).is_narrow

    def wider(tensor: Tensor) -> Tensor:
        is_narrow = tensor.is_floating_point() and format_of(str(tensor.dtype)).is_narrow
        cast = (tensor.float() if is_narrow else tensor) if narrow else widened(tensor)
        return cast.detach().requires_grad_(tensor.requires_grad)

    try:
        results = pair.plain.results(list(map(wider, pair.tensors)), cotangents)
    except Exception as error:
        pair.worker.survivable(error)
        return own, pair.plain.results(pair.tensors, cotangents)
    return FLOAT32.name if narrow else widest_dtype(own), results


def need_of(name: str, own: Tensor, expected: Tensor, tried: tuple[float, float] | None = None) -> Need:
    """Measures one tensor's errors, and runs assert_close at the rtol and atol that are `tried`."""
    # The reference may return a narrow tensor whatever it is given.
    common = torch.promote_types(*(torch.float32 if t.itemsize < 4 else t.dtype for t in (own, expected)))
    rounding, dtypes = format_of(str(own.dtype)), (dtype_name(expected.dtype), dtype_name(common))
    actual, expected = own.detach().to(common), expected.detach().to(common)
    errors, sizes = (actual - expected).abs(), expected.abs()
    unit = rounding.eps if rounding.is_narrow else rounding.typical_error
    rtols = [round_up(units * unit) for units in _RTOL_UNITS]
    atols = {rtol: largest((errors - rtol * sizes).clamp_(min=0)) for rtol in rtols}
    need = Need(name, rounding, largest(sizes), atols, dtypes)
    if tried is None:
        return need
    try:
        torch.testing.assert_close(actual, expected, rtol=tried[0], atol=tried[1])
    except AssertionError:
        return need
    # A relative error shows first in the largest entries.
    top = sizes.flatten().topk(min(_MOST_PLANTED, sizes.numel()), sorted=False).indices
    limits = atols_that_catch(actual.flatten()[top], expected.flatten()[top], tried[0], PLANTED_ERRORS)
    caught = (error for error, limit in zip(PLANTED_ERRORS, limits.tolist(), strict=True) if limit > tried[1])
    return replace(need, passed=True, detects=next(caught, None))


def _normal_like(tensor: Tensor) -> Tensor:
    return torch.randn_like(tensor if tensor.itemsize > 1 else tensor.float()).to(tensor.dtype)


def try_tolerances(worker: WorkerState, request: TryTolerances) -> Needs:
    pair = OpAndReference(worker, worker.op_at(request.point), request.point)
    seed_generators((request.point.seed * 1009 + OTHER_DRAW) % 2**63)
    cotangents = [_normal_like(u) for u in pair.cotangents]
    own, (dtype, expected) = pair.own_results(pair.tensors, cotangents), _expected(pair, cotangents)
    rows = zip(pair.labels, own, expected, strict=True)
    needs = [
        need_of(name, a, b, request.tolerances.get(name))
        for (name, _), a, b in rows
        if is_inexact(a) and a.numel()
    ]
    return Needs(dtype, tuple(needs))
