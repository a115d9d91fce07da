"""Finds where NaN or infinity begins. Only one that reaches the loss or a parameter's gradient counts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real, dtype_name, largest
from gradcheck_cli.results.model import Finding, Size, Status, Verdict
from gradcheck_cli.results.phrases import count, number
from gradcheck_cli.scan.journal import Site, finding_at
from gradcheck_cli.scan.live.context import ScanContext, quietly
from gradcheck_cli.scan.live.nodes import forward_again, is_routing, readable_saved
from gradcheck_cli.scan.live.samples import SampledCall
from gradcheck_cli.scan.live.sites import name_of_parameter
from gradcheck_cli.scan.live.values import is_finite
from gradcheck_cli.tape.entries import tensors_in
from gradcheck_cli.torch_internals import graph

_TINY = 2.0**-14  # the largest entry of a cotangent that no finite slope in float16 can make overflow
_RESULTS = ("result", "output")  # how the names of saved outputs begin
_BACKWARD_ADVICE = (
    "Keep the input away from the value where the slope is infinite, with a clamp or a small epsilon. "
    "With torch.where, make the input of the branch not taken safe as well."
)
_OVERFLOW_ADVICE = (
    "Clip or rescale the gradient, use a wider dtype here, or let a GradScaler skip such steps."
)
_IN_FORWARD = "NaN or infinity begins in the forward of {}, and reaches the loss."
_UNCOMPILED = "To find the op inside it, scan again with TORCHDYNAMO_DISABLE=1."
_MOST_SKIPPED = 4  # updates in a row at the end, with which a scaler still counts as working
_FORWARD_ADVICE = (
    "Keep the input inside the op's domain and its result inside the dtype's range: clamp, add an epsilon, "
    "subtract the maximum before exp, and leave no row wholly masked."
)


@dataclass(frozen=True)
class _Source:
    finding: Finding
    op: str | None = None
    is_overflow: bool = False  # a smaller cotangent would have been finite
    is_opaque: bool = False  # it lies somewhere inside a checkpoint or a compiled graph
    is_half: bool = False  # the gradient is in float16


def extent(tensor: Tensor) -> str:
    """Returns a phrase such as "from -1 to 3"."""
    values = as_real(tensor.detach()).double()
    if not values.numel():
        return "with no elements"
    if bool(values.isnan().any()):
        return "with NaN in it"
    low, high = (number(float(end)) for end in values.aminmax())
    return f"= {low}" if low == high else f"from {low} to {high}"


def _first_bad(tensor: Tensor) -> tuple[int, ...]:
    flat = (~tensor.detach().isfinite()).flatten().byte().argmax()
    return tuple(map(int, torch.unravel_index(flat, tensor.shape)))


def _describe(bad: Tensor, what: str, operands: dict[str, Any]) -> list[str]:
    """Returns the first entry that is not finite, and the values that went into it."""
    at, bad = _first_bad(bad), bad.detach()
    share = f"{int((~bad.isfinite()).sum()):,} of {bad.numel():,} in {dtype_name(bad.dtype)}"
    parts = []
    for key, value in operands.items():
        name = "the input" if key == "self" else key
        if isinstance(value, float):
            parts.append(f"{name} = {number(value)}")
        elif isinstance(value, Tensor) and graph.is_plain(value):
            try:
                parts.append(f"{name} {extent(value.detach().expand(bad.shape)[at])}")
            except RuntimeError:  # its entries are not the result's
                parts.append(f"{name} {extent(value)}")
    first = f"{what}{list(at) if at else ''} is {bad[at].item()}; not finite: {share}."
    return [first, *([f"There it has {', '.join(parts)}."] if parts else [])]


class NonFiniteWatch:
    def __init__(
        self, scan: ScanContext, call_of: Callable[[Any], SampledCall | None], own_hook: object
    ) -> None:
        """`own_hook` is the one unpack hook that is safe to run twice."""
        self._scan, self._call_of, self._own_hook = scan, call_of, own_hook
        self.is_found = False  # all that follows would be its echo
        self._tainted: dict[Any, _Source] = {}  # nodes with a cotangent that is not finite
        self._inner: dict[Any, _Source] = {}  # what was found in a node's own backward pass
        self._latest: _Source | None = None
        self._of_loss: _Source | None = None
        self._overflow: tuple[_Source, list[Tensor]] | None = None  # with the parameters that it reached
        self._skipped = 0  # updates in a row
        self.updated_at = Site()  # the latest optimizer step

    def _report(self, source: _Source) -> None:
        self.is_found = True
        self._scan.report(source.finding, source.op)

    def _source(self, node: Any, verdict: Verdict, summary: str, evidence: list[str], advice: str) -> _Source:
        call = self._call_of(node)
        site = self._scan.site(call.origin) if call else self._scan.site_of(node)
        name = call.op.name if call else "a compiled graph" if graph.is_compiled(node) else _op_name(node)
        found = finding_at(
            site, (verdict, "non-finite"), summary.replace("{}", name), evidence, advice, name, Size()
        )
        if graph.is_compiled(node):
            found = _vague(replace(found, evidence=[*found.evidence, _UNCOMPILED]))
        is_opaque = graph.is_checkpoint(graph.function_of(node))
        return _Source(found, call.op.key if call else None, is_opaque=is_opaque)

    # The forward

    def check_roots(self, roots: Sequence[Tensor], *, inside: Any = None) -> None:
        """Traces a loss that is not finite. `inside` is the node whose backward has recomputed the roots."""
        self._scan.did("non-finite values")
        if self.is_found or (inside is not None and not (self._of_loss and self._of_loss.is_opaque)):
            return
        if inside is None:
            self.check_update()
        bad = next((root for root in roots if root.grad_fn is not None and not is_finite(root)), None)
        if bad is not None and not self.is_found:
            with quietly():
                self._of_loss = self._trace(bad)
            if not self._of_loss.is_opaque and not self._of_loss.is_overflow:
                self._report(self._of_loss)

    def _trace(self, root: Tensor) -> _Source:
        """Returns the earliest node that is known to give such a value, and that no finite result follows.

        Nothing was measured in the forward, so the evidence is what each node saved. An op that can make NaN
        from finite numbers saves its input or its result.
        """
        suspects: list[tuple[int, Callable[[], _Source]]] = []
        pending, seen = [(root.grad_fn, root)], set()  # each with a bad value that it is known to have made
        while pending:
            node, result = pending.pop()
            if node is None or (node, result is None) in seen:
                continue
            seen.add((node, result is None))
            following, suspect = self._read(node, result)
            pending += following
            if suspect:
                suspects.append((-1 if graph.is_leaf(node) else graph.position_of(node), suspect))
        return min(suspects, key=lambda entry: entry[0])[1]()

    def _read(self, node: Any, result: Tensor | None) -> tuple[list[Any], Callable[[], _Source] | None]:
        """Returns the nodes to look at next, and a way to blame this one if its result is not finite."""
        edges = [following for following, _ in node.next_functions]
        if graph.is_leaf(node):
            return [], None if is_finite(node.variable) else lambda: self._blame_leaf(node.variable)
        if call := self._call_of(node):
            if not call.non_finite:
                return [], None if result is None else lambda: self._blame(node, result, {})
            return [(edge, None) for edge in edges], lambda: self._blame_call(node, call)
        saved: dict[str, Any] = {}
        with suppress(RuntimeError):  # an earlier backward has freed them
            saved = graph.saved_by(node)
        results = [saved.pop(key) for key in list(saved) if key.startswith(_RESULTS)][:1]
        if result is None:
            known = tensors_in(results) or tensors_in(forward_again(node, saved))[:1]
            if known and is_finite(known[0]) and (results or _has_all_inputs(saved, edges)):
                return [], None
            result = known[0] if known and not is_finite(known[0]) else None
        if result is None and graph.is_compiled(node):
            return [(edge, None) for edge in edges], lambda: self._blame(node, None, {})
        bad = {tensor.grad_fn: tensor for tensor in tensors_in(saved) if not is_finite(tensor)}
        following = [(edge, bad.get(edge)) for edge in edges]
        if result is None and not graph.is_checkpoint(graph.function_of(node)):
            return following, None
        return following, lambda: self._blame(node, result, saved)

    def _blame(self, node: Any, result: Tensor | None, saved: dict[str, Any]) -> _Source:
        evidence = [] if result is None else _describe(result, "Its result", saved)
        summary = _IN_FORWARD
        if any(not is_finite(tensor) and not tensor.requires_grad for tensor in tensors_in(saved)):
            summary = "NaN or infinity enters at {}, in data or a value computed without gradients."
        elif not tensors_in(saved) and graph.is_built_in(node):
            evidence.append(
                "Either a sum or a cast up to here overflows, or a constant operand is not finite."
            )
        source = self._source(node, "wrong-output", summary, evidence, _FORWARD_ADVICE)
        # A scaler's own product may overflow a float16 loss, which it then skips like any other overflow.
        is_loss = result is not None and result.dtype == torch.float16 and result.dim() == 0
        return (
            replace(source, is_half=True, is_overflow=True) if is_loss and _op_name(node) == "Mul" else source
        )

    def _blame_call(self, node: Any, call: SampledCall) -> _Source:
        evidence = [f"It was given {', '.join(call.non_finite)}."]
        return self._source(node, "wrong-output", _IN_FORWARD, evidence, _FORWARD_ADVICE)

    def _blame_leaf(self, leaf: Tensor) -> _Source:
        name = name_of_parameter(leaf) or "A tensor that requires grad"
        if self.updated_at.line:
            summary = f"{name} is not finite after an update, though its backward was finite."
            advice = "Look at the learning rate, and at an eps that is too small for the parameter's dtype."
        else:
            summary, advice = f"{name} is not finite before any optimizer step.", "Look at how it is set."
        site = replace(self.updated_at, module=name.rpartition(".")[0] or None)
        evidence = _describe(leaf, "Its entry", {})
        site = replace(site, step=site.step or self._scan.step)
        return _Source(
            _vague(finding_at(site, ("wrong-output", "non-finite"), summary, evidence, advice, name))
        )

    # The backward

    def saw(self, node: Any, gradients: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]) -> None:
        """Takes a node that gave a gradient which is not finite."""
        edges = [following for following, _ in node.next_functions]
        bad = [(g, edge) for g, edge in zip(gradients, edges, strict=False) if edge and not is_finite(g)]
        if not bad or self.is_found:
            return
        source = self._inner.pop(node, None)
        if source is None and not all(map(is_finite, cotangents)):
            source = self._tainted.get(node) or self._of_loss or self._latest
        if source is None:
            assert bad[0][0] is not None
            with quietly():
                source = self._blame_backward(node, bad[0][0], cotangents)
        self._latest = source
        for _, edge in bad:
            self._taint(edge, source)

    def _taint(self, node: Any, source: _Source) -> None:
        pending = [node]
        while pending:
            if (node := pending.pop()) is not None and node not in self._tainted:
                self._tainted[node] = source
                pending += [following for following, _ in node.next_functions] if is_routing(node) else []

    def _blame_backward(self, node: Any, gradient: Tensor, cotangents: Sequence[Tensor | None]) -> _Source:
        given = [u for u in tensors_in(cotangents) if graph.is_plain(u)]
        saved = readable_saved(node, self._own_hook)
        operands = {**(saved or {}), "grad_output": given[0] if given else None}
        evidence = _describe(gradient, "Its gradient", operands)
        at = _first_bad(gradient)
        if given and given[0].shape == gradient.shape and not bool(given[0][at]):
            evidence.append(
                "That is 0 * inf: an entry that torch.where or a mask drops is still differentiated."
            )
        is_half = any(tensor.dtype == torch.float16 for tensor in (gradient, *given))
        size = max(map(largest, given), default=0.0)
        is_overflow = (
            is_half or size > torch.finfo(gradient.dtype).max ** 0.5 or not all(map(is_finite, given))
        )
        if saved is not None and graph.is_built_in(node) and size and all(map(is_finite, given)):
            with suppress(RuntimeError):
                smaller = [u if u is None else (u / size * _TINY) for u in cotangents]
                is_overflow = all(map(is_finite, tensors_in(node(*smaller))))
        if is_overflow:
            summary = (
                "The gradient overflows in the backward of {}, and no scaler keeps it from the parameters."
            )
        else:
            summary = "NaN or infinity begins in the backward of {}, and reaches the parameters' gradients."
        advice = _OVERFLOW_ADVICE if is_overflow else _BACKWARD_ADVICE
        source = self._source(node, "wrong-gradient", summary, evidence, advice)
        return replace(source, is_overflow=is_overflow, is_half=gradient.dtype == torch.float16)

    def end_inner(self, node: Any) -> None:
        """Takes the end of a backward pass that ran inside this node's."""
        if self._latest and node not in self._tainted:
            self._inner[node] = self._latest

    def end_backward(self, returned: Sequence[Tensor | None]) -> None:
        """`returned` is what `autograd.grad` gave."""
        reached = list(self._reached())
        if not reached and self._latest and not all(map(is_finite, returned)):
            reached = [(self._latest, [])]
        if self._of_loss and not self._of_loss.is_overflow and not self.is_found:
            self._report(self._of_loss)
        # An overflow must not hide a NaN that no scale would cure.
        for source, _ in sorted(reached, key=lambda entry: entry[0].is_overflow)[: not self.is_found]:
            leaves = [leaf for _, found in reached for leaf in found]
            if source.is_overflow and (self._scan.journal.has_optimizer or source.is_half):
                self._overflow = source, leaves
            else:
                self._report(source)
        self._tainted, self._inner, self._latest, self._of_loss = {}, {}, None, None

    def _reached(self) -> Iterator[tuple[_Source, list[Tensor]]]:
        for node, source in self._tainted.items():
            if graph.is_leaf(node) and not is_finite(node.variable.grad):
                yield source, [node.variable]

    def check_update(self) -> None:
        """Reports an overflow that was applied to the parameters. One that was skipped is normal."""
        if self._overflow and not self.is_found and not all(map(is_finite, self._overflow[1])):
            self._report(self._overflow[0])

    def explain_anomaly(self) -> None:
        """Takes the failure of a scaled backward under anomaly mode."""
        if self._latest and self._latest.is_overflow:
            summary = "Anomaly mode stopped the script at a scaler's normal overflow, which is no fault."
            advice = "Turn anomaly mode off: the scaler skips such a step, and lowers its scale."
            found = self._latest.finding
            site = Site(found.location, module=found.module, step=found.step)
            self._scan.journal.died_of = finding_at(
                site, ("error", "exception"), summary, found.evidence[:1], advice, "anomaly mode"
            )
            self._tainted = {}

    def after_scaling(self, scale: float) -> None:
        """Takes a scaler's new scale. Below 1, what it keeps skipping is no overflow of its making."""
        if self._overflow and scale < 1 and not self.is_found:
            found = self._overflow[0].finding
            summary = (
                f"NaN or infinity begins in the backward of {found.conditions['subject']}, at any scale."
            )
            skipped = f"The scaler has skipped {count(self._skipped + 1, 'update')} in a row."
            found = replace(found, summary=summary, evidence=[*found.evidence, skipped])
            found = replace(found, conditions=found.conditions | {"remedy": _BACKWARD_ADVICE})
            self._report(replace(self._overflow[0], finding=found))

    def end_step(self) -> None:
        self.check_update()
        if self._overflow and not self.is_found:
            self._scan.journal.note("Gradients overflowed, and those steps were skipped, as a scaler does.")
        self._overflow, self._skipped = None, self._skipped + 1 if self._overflow else 0

    def end(self) -> None:
        self.check_update()
        if self._skipped > _MOST_SKIPPED and not self.is_found:
            why = f"the scaler skipped the last {self._skipped} updates; raise --steps"
            self._scan.journal.leave_out("whether the gradients stop overflowing", Status.FAILED, why)

    def after_update(self, parameters: Sequence[Tensor]) -> None:
        """Reports a parameter that an optimizer has made NaN. An infinite one may be a mask."""
        self.updated_at = self._scan.site(self._scan.sites.here())
        self.check_update()
        bad = (p for p in parameters if p.grad is not None and not is_finite(p) and bool(p.isnan().any()))
        if not self.is_found and (first := next(bad, None)) is not None:
            self._report(self._blame_leaf(first))


def _vague(found: Finding) -> Finding:
    """Marks a finding that gives way to one from another rank that knows more."""
    return replace(found, conditions={**found.conditions, "vague": True})


def _op_name(node: Any) -> str:
    return str(node.name()).rpartition("Backward")[0] or str(node.name())


def _has_all_inputs(saved: dict[str, Any], edges: list[Any]) -> bool:
    return sum(tensor.requires_grad for tensor in tensors_in(saved)) >= sum(
        edge is not None for edge in edges
    )
