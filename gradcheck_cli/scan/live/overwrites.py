"""Finds tensors that change behind autograd's back while another node still needs them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from gradcheck_cli.capture.live.describing import shown
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.results.model import Size
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.scan.journal import BROKEN_CONTRACT, SHARED_STATE, finding_at
from gradcheck_cli.scan.live.context import ScanContext, quietly
from gradcheck_cli.scan.live.samples import SampledCall, call_of
from gradcheck_cli.scan.live.values import Checksummed, address_of, now, rounding_of
from gradcheck_cli.tape.entries import tensors_in
from gradcheck_cli.torch_internals import graph, running_node
from gradcheck_cli.torch_internals.saved_tensors import SavedTensorHooks, fills_what_it_saves

_MOST_BYTES_KEPT = 2**28  # in one step. Beyond that only checksums are kept, so harm is assumed.
_ALWAYS_KEPT = 2**16  # bytes. Running statistics change too, and only the old values can show that harmless.
OVERWRITE_ADVICE = (
    "Write the result to a new tensor. An op that must work in place has to say so with ctx.mark_dirty, "
    "and code outside any op must not write through .data or numpy before the backward."
)


class _Saved(Checksummed):
    original: Tensor | None = None  # a copy from when it was saved
    is_mended = False  # its node gets that copy in its place


class _InputWrite(NamedTuple):
    edge: tuple[Any, int]  # the input's node, and which of its outputs it is
    position: int  # of the next node to be made
    call: SampledCall
    name: str


class Overwrites:
    """Watches the tensors that torch's own nodes and C++ nodes save, and the gradients on their way."""

    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self.hooks = SavedTensorHooks(self._on_save, self._on_read)
        self._room = _MOST_BYTES_KEPT
        self._writers: dict[int, tuple[int, SampledCall]] = {}  # by storage: when and by whom last written
        self._damaged: dict[Any, list[_Saved]] = {}  # by the node that is running
        self._waiting: dict[Any, dict[int, Checksummed | None]] = {}  # each node's cotangents so far
        self._input_writes: list[_InputWrite] = []

    def before(self, node: Any) -> None:
        self._waiting.pop(node, None)

    def after(self, node: Any, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        """Takes a node whose backward has just run."""
        if (damaged := self._damaged.pop(node, None)) and not fills_what_it_saves(node):
            self._report_damage(node, cotangents, damaged)
        if call := call_of(node):
            self._check_waiting(call, gradients, cotangents)
        for gradient, (following, slot) in zip(gradients, node.next_functions, strict=False):
            if following is not None and graph.is_plain(gradient):
                slots = self._waiting.setdefault(following, {})
                # Autograd sums a second gradient into a tensor that no other node has.
                slots[slot] = None if slot in slots else Checksummed(gradient)

    def end_backward(self) -> None:
        self._waiting.clear()
        self._damaged.clear()
        self._room = _MOST_BYTES_KEPT

    def wrote(self, call: SampledCall, tensors: Sequence[Tensor]) -> None:
        for tensor in filter(graph.is_plain, tensors):
            self._writers[address_of(tensor)] = now(), call

    def writer_of(self, saved: Checksummed) -> SampledCall | None:
        """Returns the custom op that wrote this storage last, if one has since it was saved."""
        moment, call = self._writers.get(address_of(saved.tensor), (saved.moment, None))
        return call if moment > saved.moment else None

    # Saved tensors

    def _on_save(self, tensor: Tensor) -> _Saved | None:
        saved = None
        if self._scan.is_watching_closely and not self._scan.is_busy and graph.is_plain(tensor):
            with self._scan.working("watch on saved tensors"):
                saved = _Saved(tensor)
                if tensor.nbytes <= max(self._room, _ALWAYS_KEPT):
                    self._room -= tensor.nbytes
                    saved.original = saved.tensor.to("cpu", copy=True)
        return saved

    def _on_read(self, tensor: Tensor, saved: _Saved | None) -> Tensor:
        if saved and saved.is_mended and saved.original is not None:
            return saved.original.to(tensor.device)
        if saved and not self._scan.is_busy and (node := running_node()):
            with self._scan.working("watch on saved tensors"):
                self._scan.did("saved tensors")
                saved.tensor = tensor  # whose `.data` the script may have assigned since
                if saved.has_changed():
                    self._damaged.setdefault(node, []).append(saved)
        return tensor

    def _report_damage(self, node: Any, cotangents: Sequence[Any], damaged: list[_Saved]) -> None:
        harm = _harm(node, cotangents, damaged)
        if harm is not None and harm <= rounding_of(u.dtype for u in tensors_in(cotangents)).allowance:
            return
        site, writer, rule = self._scan.site_of(node), self.writer_of(damaged[0]), None
        evidence = [
            f"{node.name()}, from {site.line}, saved a {shown(damaged[0].tensor)} and got other values back."
        ]
        if harm is not None:
            evidence.append(f"Its gradient is {percent(harm)} away from the one that the saved values give.")
        if writer:
            site, rule = self._scan.site(writer.origin), "overwrites-input"
            summary = (
                f"{writer.op.seen.name} overwrites a tensor that another node has saved for its backward."
            )
        else:
            summary = "A tensor that this line saved for its backward is overwritten before that runs."
            evidence.append("No version counter moved, as with a write through .data, numpy or a pointer.")
        found = finding_at(
            site, BROKEN_CONTRACT, summary, evidence, OVERWRITE_ADVICE, node.name(), Size(harm), rule
        )
        self._scan.report(found, writer.op.key if writer else None)

    # Inputs that are used again

    def overwrote_input(self, call: SampledCall, tensor: Tensor, name: str) -> None:
        self.wrote(call, [tensor])
        if tensor.grad_fn is not None:
            edge = tensor.grad_fn, tensor.output_nr
            self._input_writes.append(_InputWrite(edge, graph.next_position(), call, name))

    def find_later_uses(self, nodes: Collection[Any]) -> None:
        """Reports each input that a forward overwrote and a later op then used, as if it were unchanged."""
        writes, self._input_writes = self._input_writes, []
        for edge, position, call, name in writes:
            users = (n for n in nodes if edge in n.next_functions and graph.position_of(n) >= position)
            if user := next(users, None):
                summary = f"{call.op.seen.name} overwrites its input {name}, which the model goes on to use."
                evidence = [f"{self._named(user)} got the new values, and autograd takes them for the old."]
                site, rule = self._scan.site(call.origin), "overwrites-input"
                found = finding_at(
                    site, BROKEN_CONTRACT, summary, evidence, OVERWRITE_ADVICE, name, rule=rule
                )
                self._scan.report(found, call.op.key)

    def _named(self, node: Any) -> str:
        return f"{node.name()}, from {self._scan.site_of(node).line},"

    # Gradients on their way

    def _check_waiting(self, call: SampledCall, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        """Reports each gradient that waits for another node, and that this call's backward has changed."""
        self._scan.did("shared gradients")
        given = set(map(address_of, filter(graph.is_plain, cotangents)))
        touched = given.union(map(address_of, filter(graph.is_plain, gradients)))
        for node, slots in self._waiting.items():
            for held in filter(None, slots.values()):
                if address_of(held.tensor) in touched and held.has_changed():
                    self._report_shared(
                        call, node, held.tensor, is_cotangent=address_of(held.tensor) in given
                    )

    def _report_shared(self, call: SampledCall, victim: Any, tensor: Tensor, *, is_cotangent: bool) -> None:
        evidence = [f"{self._named(victim)} was waiting for that {shown(tensor)}, and gets other values."]
        site, name = self._scan.site(call.origin), call.op.seen.name
        if is_cotangent:
            summary = f"The backward of {name} overwrites grad_output, which another node shares here."
            advice, rule = (
                "Write the gradient to a new tensor, or clone grad_output first.",
                "overwrites-cotangent",
            )
            found = finding_at(site, BROKEN_CONTRACT, summary, evidence, advice, "grad_output", rule=rule)
        else:
            summary = f"The backward of {name} reuses a buffer that still holds an earlier gradient."
            advice = "Return a new tensor from each backward."
            found = finding_at(site, SHARED_STATE, summary, evidence, advice, "buffer")
        self._scan.report(found, call.op.key)


def _harm(node: Any, cotangents: Sequence[Any], damaged: list[_Saved]) -> float | None:
    """Returns how far the damage moves the node's gradient, or None if that cannot be measured."""
    if not graph.is_built_in(node) or any(saved.original is None for saved in damaged):
        return None
    with quietly(), suppress(RuntimeError):
        wrong = tensors_in(node(*cotangents))
        try:
            for saved in damaged:
                saved.is_mended = True
            return relative_difference(tensors_in(node(*cotangents)), wrong)
        finally:
            for saved in damaged:
                saved.is_mended = False
    return None
