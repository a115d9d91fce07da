"""Names the node at which NaN or infinity begins, with the values that went into it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real, dtype_name, largest
from gradcheck_cli.results.model import Finding, Size, Verdict
from gradcheck_cli.results.phrases import number
from gradcheck_cli.scan.journal import Site, finding_at
from gradcheck_cli.scan.live.context import ScanContext, quietly
from gradcheck_cli.scan.live.nodes import edges_of, forward_again, readable_saved
from gradcheck_cli.scan.live.samples import call_of
from gradcheck_cli.scan.live.sites import named_parameters
from gradcheck_cli.scan.live.values import is_finite
from gradcheck_cli.tape.entries import tensors_in
from gradcheck_cli.torch_internals import graph
from gradcheck_cli.torch_internals.saved_tensors import saved_by

_TINY = 2.0**-14  # the largest entry of a cotangent that no finite slope in float16 can make overflow
_RESULTS = ("result", "output")  # how the names of saved outputs begin
_FORWARD_ADVICE = (
    "Keep the input inside the op's domain and its result inside the dtype's range: clamp, add an epsilon, "
    "subtract the maximum before exp, and leave no row wholly masked."
)
BACKWARD_ADVICE = (
    "Keep the input away from the value where the slope is infinite, with a clamp or a small epsilon. "
    "With torch.where, make the input of the branch not taken safe as well."
)
_OVERFLOW_ADVICE = (
    "Clip or rescale the gradient, use a wider dtype here, or let a GradScaler skip such steps."
)


@dataclass
class NanSource:
    finding: Finding
    op: str | None = None  # the key of the custom op at fault
    is_in_checkpoint: bool = False  # whose backward will run the forward again, and so show the line
    may_be_skipped: bool = False  # it is an overflow, which a scaler may keep from the parameters


@quietly()
def source_of_loss(scan: ScanContext, loss: Tensor, updated_at: Site) -> NanSource:
    """Returns the earliest node that is known to give such a value, and that no finite result follows.

    Nothing was measured in the forward, so the evidence is what each node saved. An op that can make NaN
    from finite numbers saves its input or its result.
    """
    suspects, seen = [], set()
    pending: list[tuple[Any, Tensor | None]] = [(loss.grad_fn, loss)]  # with the node's result, if known
    while pending:
        node, result = pending.pop()
        if node is None or (node, result is None) in seen:
            continue
        seen.add((node, result is None))
        if graph.is_leaf(node) and not is_finite(node.variable):
            return source_in_parameter(scan, node.variable, updated_at)
        inputs, own_result = _inputs_and_result(node)
        result, call = own_result if result is None else result, call_of(node)
        is_opaque = graph.is_compiled(node) or graph.is_checkpoint(graph.function_of(node))
        if not is_finite(result) or is_opaque or (call and call.non_finite):
            suspects.append((node, result, inputs))
        if call.non_finite if call else result is None or not is_finite(result):
            bad = {tensor.grad_fn: tensor for tensor in tensors_in(inputs) if not is_finite(tensor)}
            pending += [(edge, bad.get(edge)) for edge in edges_of(node)]
    return _source_in_forward(scan, *min(suspects, key=lambda suspect: graph.position_of(suspect[0])))


def _inputs_and_result(node: Any) -> tuple[dict[str, Any], Tensor | None]:
    """Returns the arguments that one of torch's own nodes saved, and its result if that can be known."""
    saved: dict[str, Any] = {}
    with suppress(RuntimeError):  # an earlier backward has freed them
        saved = saved_by(node)
    if results := tensors_in([saved.pop(key) for key in list(saved) if key.startswith(_RESULTS)][:1]):
        return saved, results[0]
    result = next(iter(tensors_in(forward_again(node, saved))), None)
    # A finite result proves nothing where a stand-in took an input's place.
    has_all = sum(each.requires_grad for each in tensors_in(saved)) >= sum(map(bool, edges_of(node)))
    return saved, result if has_all or not is_finite(result) else None


def _source_in_forward(
    scan: ScanContext, node: Any, result: Tensor | None, inputs: dict[str, Any]
) -> NanSource:
    name, call = _name_of(node), call_of(node)
    summary = f"NaN or infinity begins in the forward of {name}, and reaches the loss."
    evidence = [] if result is None else _first_bad_entry(result, "Its result", inputs)
    if call and call.non_finite:
        evidence = [f"It was given {', '.join(call.non_finite)}."]
    elif any(not is_finite(tensor) and not tensor.requires_grad for tensor in tensors_in(inputs)):
        summary = f"NaN or infinity enters at {name}, in data or a value computed without gradients."
    elif not tensors_in(inputs) and graph.is_built_in(node):
        evidence.append("Either a sum or a cast up to here overflows, or a constant operand is not finite.")
    source = _source_at(scan, node, "wrong-output", summary, evidence, _FORWARD_ADVICE)
    # A scaler's own product may overflow a float16 loss, which it then skips like any other overflow.
    is_half_loss = result is not None and result.dtype == torch.float16 and result.dim() == 0
    return replace(source, may_be_skipped=is_half_loss and name == "Mul")


def source_in_parameter(scan: ScanContext, leaf: Tensor, updated_at: Site) -> NanSource:
    """Blames a leaf that is itself not finite. `updated_at` is the latest optimizer step."""
    names = (name for name, parameter in named_parameters([id(leaf)]) if parameter is leaf)
    name = next(names, "A tensor that requires grad")
    if updated_at.line:
        summary = f"{name} is not finite after an update, though its backward was finite."
        advice = "Look at the learning rate, and at an eps that is too small for the parameter's dtype."
    else:
        summary, advice = f"{name} is not finite before any optimizer step.", "Look at how it is set."
    site = replace(updated_at, module=name.rpartition(".")[0] or None, step=updated_at.step or scan.step)
    evidence = _first_bad_entry(leaf, "Its entry", {})
    found = finding_at(site, ("wrong-output", "non-finite"), summary, evidence, advice, name)
    found.conditions["vague"] = True  # another rank may know more
    return NanSource(found)


@quietly()
def source_in_backward(
    scan: ScanContext, node: Any, gradient: Tensor, cotangents: Sequence[Any]
) -> NanSource:
    """Blames the running node, whose gradient is the first that is not finite."""
    given, saved, name = list(filter(graph.is_plain, cotangents)), readable_saved(node), _name_of(node)
    operands = {**(saved or {}), "grad_output": given[0] if given else None}
    evidence = _first_bad_entry(gradient, "Its gradient", operands)
    if given and given[0].shape == gradient.shape and not given[0][_first_bad(gradient)]:
        evidence.append("That is 0 * inf: an entry that torch.where or a mask drops is still differentiated.")
    if not _is_overflow(
        node, gradient, cotangents, can_run_again=saved is not None and graph.is_built_in(node)
    ):
        summary = f"NaN or infinity begins in the backward of {name}, and reaches the parameters' gradients."
        return _source_at(scan, node, "wrong-gradient", summary, evidence, BACKWARD_ADVICE)
    summary = f"The gradient overflows in the backward of {name}, and no scaler keeps it from the parameters."
    source = _source_at(scan, node, "wrong-gradient", summary, evidence, _OVERFLOW_ADVICE)
    return replace(source, may_be_skipped=scan.journal.has_optimizer or gradient.dtype == torch.float16)


def _is_overflow(node: Any, gradient: Tensor, cotangents: Sequence[Any], *, can_run_again: bool) -> bool:
    """Whether smaller cotangents give a finite gradient, or are likely to where that cannot be tried."""
    given = list(filter(graph.is_plain, cotangents))
    size = max(map(largest, given), default=0.0)
    if not all(map(is_finite, given)):
        return True
    if can_run_again and size:
        with suppress(RuntimeError):
            smaller = [u if u is None else (u / size * _TINY) for u in cotangents]
            return all(map(is_finite, tensors_in(node(*smaller))))
    is_half = any(tensor.dtype == torch.float16 for tensor in (gradient, *given))
    return is_half or bool(size > torch.finfo(gradient.dtype).max ** 0.5)


def _source_at(
    scan: ScanContext, node: Any, verdict: Verdict, summary: str, evidence: list[str], advice: str
) -> NanSource:
    call = call_of(node)
    site = scan.site(call.origin) if call else scan.site_of(node)
    found = finding_at(site, (verdict, "non-finite"), summary, evidence, advice, _name_of(node), Size())
    if graph.is_compiled(node):
        found.evidence.append("To find the op inside it, scan again with TORCHDYNAMO_DISABLE=1.")
        found.conditions["vague"] = True
    return NanSource(found, call.op.key if call else None, graph.is_checkpoint(graph.function_of(node)))


def _name_of(node: Any) -> str:
    if call := call_of(node):
        return call.op.seen.name
    own = str(node.name())
    return "a compiled graph" if graph.is_compiled(node) else own.rpartition("Backward")[0] or own


def extent(tensor: Tensor) -> str:
    """Returns a phrase such as "from -1 to 3"."""
    values = as_real(tensor.detach()).double()
    if not values.numel():
        return "with no elements"
    if values.isnan().any():
        return "with NaN in it"
    low, high = (number(float(end)) for end in values.aminmax())
    return f"= {low}" if low == high else f"from {low} to {high}"


def _first_bad(tensor: Tensor) -> tuple[int, ...]:
    flat = (~tensor.detach().isfinite()).flatten().byte().argmax()
    return tuple(map(int, torch.unravel_index(flat, tensor.shape)))


def _first_bad_entry(bad: Tensor, what: str, operands: dict[str, Any]) -> list[str]:
    """Describes the first entry that is not finite, and the values that went into it."""
    at, bad = _first_bad(bad), bad.detach()
    share = f"{int((~bad.isfinite()).sum()):,} of {bad.numel():,} in {dtype_name(bad.dtype)}"
    parts = []
    for key, value in operands.items():
        name = "the input" if key == "self" else key
        if isinstance(value, float):
            parts.append(f"{name} = {number(value)}")
        elif graph.is_plain(value):
            with suppress(RuntimeError):  # its entries are not the result's
                value = value.expand(bad.shape)[at]
            parts.append(f"{name} {extent(value)}")
    first = f"{what}{list(at) if at else ''} is {bad[at].item()}; not finite: {share}."
    return [first, f"There it has {', '.join(parts)}."] if parts else [first]
