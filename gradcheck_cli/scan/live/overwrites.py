"""Finds tensors that change behind autograd's back while another node still needs them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from gradcheck_cli.capture.live.describing import shown
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.results.model import Size
from gradcheck_cli.results.phrases import percent
from gradcheck_cli.scan.journal import BROKEN_CONTRACT, SHARED_STATE, finding_at
from gradcheck_cli.scan.live.context import ScanContext, quietly
from gradcheck_cli.scan.live.samples import SampledCall
from gradcheck_cli.scan.live.values import address_of, checksum, rounding_of
from gradcheck_cli.tape.entries import tensors_in
from gradcheck_cli.torch_internals import graph, running_node

_MOST_BYTES_KEPT = 2**28  # in one step. Beyond that only checksums are kept, so harm is assumed.
_ALWAYS_KEPT = 2**16  # bytes. Running statistics change too, and only the old values can show that harmless.
_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "[{} {}] is at version {}; expected version {} instead."
)
OVERWRITE_ADVICE = (
    "Write the result to a new tensor. An op that must work in place has to say so with ctx.mark_dirty, "
    "and code outside any op must not write through .data or numpy before the backward."
)


@dataclass(eq=False)
class _Saved:
    tensor: Tensor
    version: int
    moment: int
    checksum: int | None = None
    original: Tensor | None = None


class _InputWrite(NamedTuple):
    edge: tuple[Any, int]  # the input's node, and which of its outputs it is
    position: int  # of the next node to be made
    call: SampledCall
    name: str


class Overwrites:
    """Watches the tensors that torch's own nodes and C++ nodes save, and the gradients on their way."""

    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self._pack_hook, self.unpack_hook = self._pack, self._unpack  # one object each, to tell by identity
        self._clock = itertools.count()
        self._room = _MOST_BYTES_KEPT
        self._writers: dict[int, tuple[int, SampledCall]] = {}  # by storage: when and by whom last written
        self._damaged: dict[Any, list[_Saved]] = {}  # by the node that is running
        self._mending = threading.local()
        self._waiting: dict[Any, dict[int, tuple[Tensor, int] | None]] = {}  # each node's cotangents so far
        self._raw_writes: list[_InputWrite] = []

    # Saved tensors

    def start(self) -> None:
        if graph.can_see_saved_hooks():
            graph.push_saved_hooks(self._pack_hook, self.unpack_hook)
        else:
            self._scan.journal.note(
                "Tensors that torch's own ops save were not watched: that needs torch 2.8."
            )

    @property
    def is_in_force(self) -> bool:
        return graph.can_see_saved_hooks() and graph.current_pack_hook() is self._pack_hook

    def stop(self) -> None:
        if self.is_in_force:
            graph.pop_saved_hooks()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For a Function's call. Under any hooks it would get other objects back than those that it saved."""
        was_in_force = self.is_in_force
        self.stop()
        try:
            yield
        finally:
            if was_in_force:
                self.start()

    def now(self) -> int:
        return next(self._clock)

    def _pack(self, tensor: Tensor) -> _Saved:
        # An output that held its own node would never be freed.
        is_output = (
            tensor.grad_fn is not None and graph.position_of(tensor.grad_fn) + 1 >= graph.next_position()
        )
        saved = _Saved(tensor.detach() if is_output else tensor, graph.version_of(tensor), self.now())
        if self._scan.is_watching_closely and not self._scan.is_busy and graph.is_plain(tensor):
            with self._scan.working("watch on saved tensors"):
                saved.checksum = checksum(tensor)
                if tensor.nbytes <= max(self._room, _ALWAYS_KEPT):
                    self._room -= tensor.nbytes
                    saved.original = tensor.detach().to("cpu", copy=True)
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        tensor = saved.tensor
        if (version := graph.version_of(tensor)) != saved.version:  # torch leaves this test to any hooks
            raise RuntimeError(_MODIFIED.format(tensor.type(), list(tensor.shape), version, saved.version))
        if getattr(self._mending, "on", False) and saved.original is not None:
            return saved.original.to(tensor.device)
        if saved.checksum is not None and not self._scan.is_busy and (node := running_node()):
            with self._scan.working("watch on saved tensors"):
                self._scan.did("saved tensors")
                if graph.is_plain(tensor) and checksum(tensor) != saved.checksum:
                    self._damaged.setdefault(node, []).append(saved)
        return tensor

    def wrote(self, call: SampledCall, tensors: Sequence[Tensor]) -> None:
        for tensor in filter(graph.is_plain, tensors):
            self._writers[address_of(tensor)] = self.now(), call

    def writer_of(self, tensor: Tensor, since: int) -> SampledCall | None:
        """Returns the custom op that wrote this storage last, if one has since that moment."""
        moment, call = self._writers.get(address_of(tensor), (since, None))
        return call if moment > since else None

    def _harm(self, node: Any, cotangents: Sequence[Tensor | None], saved: _Saved) -> float | None:
        """Returns how far the damage moves the node's gradient, or None if that cannot be measured."""
        if saved.original is None or not graph.is_built_in(node):
            return None
        with quietly(), suppress(RuntimeError):
            damaged = tensors_in(node(*cotangents))
            self._mending.on = True
            try:
                return relative_difference(tensors_in(node(*cotangents)), damaged)
            finally:
                self._mending.on = False
        return None

    def _report_damage(self, node: Any, cotangents: Sequence[Tensor | None], saved: _Saved) -> None:
        if graph.fills_what_it_saves(node):
            return
        harm = self._harm(node, cotangents, saved)
        if harm is not None and harm <= rounding_of(t.dtype for t in tensors_in(cotangents)).allowance:
            return
        scan, victim = self._scan, self._scan.site_of(node)
        evidence = [
            f"{node.name()}, from {victim.line}, saved a {shown(saved.tensor)} and got other values back."
        ]
        if harm is not None:
            evidence.append(f"Its gradient is {percent(harm)} away from the one that the saved values give.")
        if writer := self.writer_of(saved.tensor, saved.moment):
            summary = f"{writer.op.name} overwrites a tensor that another node has saved for its backward."
        else:
            summary = "A tensor that this line saved for its backward is overwritten before that runs."
            evidence.append("No version counter moved, as with a write through .data, numpy or a pointer.")
        site, rule = (scan.site(writer.origin), "overwrites-input") if writer else (victim, None)
        found = finding_at(
            site, BROKEN_CONTRACT, summary, evidence, OVERWRITE_ADVICE, node.name(), Size(harm), rule
        )
        scan.report(found, writer.op.key if writer else None)

    # Inputs that are used again

    def overwrote_input(self, call: SampledCall, tensor: Tensor, name: str) -> None:
        self.wrote(call, [tensor])
        if tensor.grad_fn is not None:
            self._raw_writes.append(
                _InputWrite((tensor.grad_fn, tensor.output_nr), graph.next_position(), call, name)
            )

    def find_later_uses(self, nodes: Collection[Any]) -> None:
        """Reports each input that a forward overwrote and a later op then used, as if it were unchanged."""
        writes, self._raw_writes = self._raw_writes, []
        for edge, position, call, name in writes:
            users = (n for n in nodes if edge in n.next_functions and graph.position_of(n) >= position)
            if (user := next(users, None)) is None:
                continue
            site, line = self._scan.site(call.origin), self._scan.site_of(user).line
            summary = f"{call.op.name} overwrites its input {name}, which the model goes on to use."
            evidence = [
                f"{user.name()}, from {line}, got the new values, and autograd takes them for the old."
            ]
            found = finding_at(site, BROKEN_CONTRACT, summary, evidence, OVERWRITE_ADVICE, name)
            self._scan.report(replace(found, rule="overwrites-input"), call.op.key)

    # Gradients on their way

    def before(self, node: Any) -> None:
        self._waiting.pop(node, None)

    def after(
        self,
        node: Any,
        call: SampledCall | None,
        gradients: Sequence[Tensor | None],
        cotangents: Sequence[Tensor | None],
    ) -> None:
        for saved in self._damaged.pop(node, ()):
            self._report_damage(node, cotangents, saved)
        if call:
            self._scan.did("shared gradients")
            self._check_waiting(call, gradients, cotangents)
        for gradient, (following, slot) in zip(gradients, node.next_functions, strict=False):
            if following is not None and gradient is not None and graph.is_plain(gradient):
                slots = self._waiting.setdefault(following, {})
                # Autograd sums a second gradient into a tensor that no other node has.
                slots[slot] = None if slot in slots else (gradient.detach(), checksum(gradient))

    def _check_waiting(
        self, call: SampledCall, gradients: Sequence[Tensor | None], cotangents: Sequence[Tensor | None]
    ) -> None:
        given, returned = (
            {address_of(t) for t in tensors_in(each) if graph.is_plain(t)} for each in (cotangents, gradients)
        )
        for node, slots in self._waiting.items():
            for slot, (tensor, before) in [(slot, held) for slot, held in slots.items() if held]:
                if address_of(tensor) in given | returned and checksum(tensor) != before:
                    slots[slot] = None
                    self._report_shared(call, node, tensor, is_cotangent=address_of(tensor) in given)

    def _report_shared(self, call: SampledCall, victim: Any, tensor: Tensor, *, is_cotangent: bool) -> None:
        line = self._scan.site_of(victim).line
        evidence = [
            f"{victim.name()}, from {line}, was waiting for that {shown(tensor)}, and gets other values."
        ]
        site, name = self._scan.site(call.origin), call.op.name
        if is_cotangent:
            summary = f"The backward of {name} overwrites grad_output, which another node shares here."
            advice = "Write the gradient to a new tensor, or clone grad_output first."
            found = finding_at(site, BROKEN_CONTRACT, summary, evidence, advice, "grad_output")
            found = replace(found, rule="overwrites-cotangent")
        else:
            summary = f"The backward of {name} reuses a buffer that still holds an earlier gradient."
            advice = "Return a new tensor from each backward."
            found = finding_at(site, SHARED_STATE, summary, evidence, advice, "buffer")
        self._scan.report(found, call.op.key)

    def end_backward(self) -> None:
        self._waiting.clear()
        self._damaged.clear()
        self._room = _MOST_BYTES_KEPT
