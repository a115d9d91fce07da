"""Finds writes at duplicate indices that overwrite each other, as in `out[index] = values`.

Autograd gives each write the gradient of its element, also one that another write has replaced. A few such
entries are too few for finite differences to see. So what was written is read back: where different values
meet, all but one are missing, whichever thread came last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import largest
from gradcheck_cli.results.model import Size
from gradcheck_cli.scan.journal import WRONG_VALUE, finding_at
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.values import rounding_of
from gradcheck_cli.scan.step.replaying import Inputs, Outputs, Run
from gradcheck_cli.tape.entries import Call, Kind, Value, mapped
from gradcheck_cli.torch_internals import calls, graph

_WRITES_FOR_A_THREAD = 3000  # torch makes fewer on one thread of a CPU
_ADVICE = "Remove the duplicate indices, or add the values with index_add or accumulate=True."

# Each takes its op's arguments. It returns the entries of `target` that the op writes, and the values that it
# stores there, or None if it adds them up.


def _setitem(target: Tensor, key: Any, value: Any) -> tuple[Tensor, Any]:
    return target[key], value


def _index_put(target: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> tuple[Tensor, Any]:
    return torch.ops.aten.index(target, indices), None if accumulate else values


def _index_copy(target: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Tensor, Any]:
    return target.index_select(dim, index), source


def _scatter(
    target: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None, reduce: str | None = None
) -> tuple[Tensor, Any]:
    return target.gather(dim, index), None if reduce else src


def _put(target: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> tuple[Tensor, Any]:
    return target.take(index).reshape(source.shape), None if accumulate else source


_READERS: dict[str, Callable[..., tuple[Tensor, Any]]] = {
    reader.__name__.strip("_"): reader for reader in (_setitem, _index_put, _index_copy, _scatter, _put)
}


def read_back(scan: ScanContext, call: Call, inputs: Inputs, run: Run) -> Outputs:
    """Makes a call of a replay. Its backward will report any overwritten value that still gets a gradient."""
    outputs, reader = run(), _READERS.get(call.name.strip("_"))
    if not (
        reader and call.kind is Kind.PLAIN and call.has_grad and all(map(graph.is_plain, inputs.values()))
    ):
        return outputs
    args, kwargs = mapped((call.args, call.kwargs), Value, inputs.__getitem__)
    kwargs.pop("input", None)
    target = (outputs or args)[0]
    read = torch.no_grad()(lambda tensor: reader(tensor, *args[1:], **kwargs))
    stored, values = read(target)
    if not isinstance(values, Tensor) or not values.requires_grad or graph.shares_memory(values, target):
        return outputs
    values = values.detach().to(stored)
    lost = (stored - values).abs() > rounding_of([stored.dtype]).allowance * largest(values)
    # A write into a view gives its node to the view's base.
    base = target if (viewed := calls.base_of(target)) is None else viewed

    def on_cotangent(cotangent: Tensor) -> None:
        like_base = cotangent.new_empty_strided(base.shape, base.stride()).copy_(cotangent)
        offset = target.storage_offset() - base.storage_offset()
        given, _ = read(like_base.as_strided(target.shape, target.stride(), offset))
        if harmed := int((lost & (given != 0)).sum()):
            _report(scan, call, harmed, stored)

    if lost.any():
        base.register_hook(on_cotangent)
    return outputs


def _report(scan: ScanContext, call: Call, harmed: int, stored: Tensor) -> None:
    name = "An assignment at indices" if call.name == "__setitem__" else f"The call of {call.name}"
    summary = f"{name} writes different values to one element, and each of them gets its gradient."
    evidence = [f"Of {stored.numel():,} values, {harmed:,} are overwritten and still get a gradient."]
    label = WRONG_VALUE
    is_parallel = stored.is_cuda or (torch.get_num_threads() > 1 and stored.numel() > _WRITES_FOR_A_THREAD)
    if is_parallel and not torch.are_deterministic_algorithms_enabled():
        label = "nondeterminism", "race"
        evidence.append("On several threads torch lets any of them win, so the step need not repeat.")
    found = finding_at(scan.site(call.origin), label, summary, evidence, _ADVICE, call.name, Size(1.0))
    found.conditions["names"] = [call.name]
    scan.report(found)
