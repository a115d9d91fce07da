"""Pairs a kernel's side of a test with the plain side that got the same inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from gradcheck_cli.capture.kernel_tests.layouts import LayoutChange, distance, equal_layouts, layouts_between
from gradcheck_cli.capture.kernel_tests.outputs import LossStep, OutputPair, matching_outputs
from gradcheck_cli.capture.kernel_tests.sides import Side, are_one_tensor
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.numerics.closeness import equal_up_to_rounding
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.tensors import copy_of
from gradcheck_cli.tape.entries import Kind, Value
from gradcheck_cli.tape.replay import Replay


@dataclass(frozen=True)
class SharedInput:
    """An input that both sides got, by its position among each one's inputs."""

    kernel: int
    plain: int
    layout: LayoutChange  # from the kernel's to the plain side's
    has_changed: bool  # it is one tensor, which was overwritten between the two


def shared_inputs(kernel: Side, plain: Side) -> list[SharedInput]:
    """Matches the two sides' inputs.

    Among inputs with equal numbers, such as two weights of ones, their gradients tell which is which.
    """
    ranked: list[tuple[tuple[bool, float, bool], SharedInput]] = []
    for at, (value, tensor) in enumerate(zip(kernel.inputs, kernel.tensors, strict=True)):
        for other, (their_value, theirs) in enumerate(zip(plain.inputs, plain.tensors, strict=True)):
            is_one = are_one_tensor(value, their_value)
            equal = equal_layouts(tensor, theirs)
            own_gradient, their_gradient = kernel.gradients[at], plain.gradients[other]
            for layout in layouts_between(tensor, theirs)[:1] if is_one else equal:
                are_known = own_gradient is not None and their_gradient is not None
                apart = distance(layout(own_gradient), their_gradient) if are_known else 1.0  # type: ignore[arg-type]
                rank = not is_one, apart, value.name != their_value.name
                ranked.append((rank, SharedInput(at, other, layout, not equal)))
    shared: list[SharedInput] = []
    for _, common in sorted(ranked, key=lambda entry: entry[0]):
        if all(common.kernel != known.kernel and common.plain != known.plain for known in shared):
            shared.append(common)
    return sorted(shared, key=lambda common: common.kernel)


def gives_its_own_gradients(side: Side, replay: Replay, outputs: Sequence[LossStep]) -> bool:
    """Whether the replayed side gives the test's own outputs and gradients, on the test's own tensors."""
    pulled = {at: step.cotangent for at, step in enumerate(outputs) if step.cotangent is not None}
    function = PlainFunction(side.differentiable(replay), None, list(pulled), Pulse())
    again = function.results(side.tensors, list(map(copy_of, pulled.values())))
    own = [*(step.numbers for step in outputs), *side.gradients]
    known = [(first, second) for first, second in zip(own, again, strict=False) if first is not None]
    return equal_up_to_rounding([first for first, _ in known], [second for _, second in known])


@dataclass(eq=False)
class Pair:
    """A kernel's side and its plain side, with the inputs and outputs that correspond."""

    kernel: Side
    plain: Side
    shared: list[SharedInput]
    outputs: list[OutputPair]
    plain_roots: list[LossStep]

    @functools.cached_property
    def _fixed(self) -> dict[Value, Tensor]:
        """The constants that both sides got. They stay fixed, even if computed from one side's input."""
        of_both = {value for value in self.kernel.made & self.plain.made if not value.requires_grad}
        # A plain side may also be given what the kernel returned, such as its dropout mask.
        of_kernels = {v for call in self.plain.whole.calls if call.kind is Kind.CUSTOM for v in call.outputs}
        fixed = [value for value in of_both | of_kernels if not value.owner.writes]
        return dict(zip(fixed, self.plain.numbers_of(fixed), strict=True))

    @functools.cached_property
    def kernel_replay(self) -> Replay:
        own = {value for call in self.kernel.kernels for value in call.outputs}
        fixed = {value: kept for value, kept in self._fixed.items() if value not in own}
        outputs = [match.kernel.value for match in self.outputs]
        return Replay(self.kernel.inputs, outputs, self.kernel.end, fixed)

    @functools.cached_property
    def _plain_replay(self) -> Replay:
        outputs = [match.plain.value for match in self.outputs]
        return Replay(self.plain.inputs, outputs, self.plain.end, self._fixed, uncompiled=True)

    def run_kernel(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Runs the kernel on these shared inputs. An input that only it has keeps the test's numbers."""
        given = {common.kernel: tensor for common, tensor in zip(self.shared, tensors, strict=True)}
        own = [given[at] if at in given else tensor.clone() for at, tensor in enumerate(self.kernel.tensors)]
        return self.kernel.differentiable(self.kernel_replay)(*own)

    def run_plain(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Runs the plain side, with its inputs and outputs laid out as the kernel's are."""
        given = {each.plain: each.layout(tensor) for each, tensor in zip(self.shared, tensors, strict=True)}
        own = [given[at] if at in given else t.detach().clone() for at, t in enumerate(self.plain.tensors)]
        results = self.plain.differentiable(self._plain_replay)(*own)
        return tuple(each.layout.keeping_dtype(y) for each, y in zip(self.outputs, results, strict=True))

    def plain_side_repeats(self) -> bool:
        replay = Replay(self.plain.inputs, self.plain.roots, self.plain.end, self._fixed, uncompiled=True)
        return gives_its_own_gradients(self.plain, replay, self.plain_roots)

    @property
    def distance(self) -> float:
        return max(match.distance for match in self.outputs)

    @property
    def has_one_cotangent(self) -> bool:
        return all(match.has_one_cotangent for match in self.outputs)

    @property
    def gradients(self) -> list[tuple[Tensor | None, Tensor | None]]:
        """The kernel's and the plain side's, for each shared input."""
        return [
            (self.kernel.gradients[each.kernel], self.plain.gradients[each.plain]) for each in self.shared
        ]

    @property
    def unmatched(self) -> list[str]:
        """The kernel's inputs that the plain side lacks."""
        matched = {common.kernel for common in self.shared}
        return [name for at, name in enumerate(self.kernel.names) if at not in matched]

    @property
    def has_other_inputs(self) -> bool:
        """Whether each side has a tensor of some shape that the other has only with other numbers."""
        own = _unshared_sources(self.kernel, [common.kernel for common in self.shared])
        theirs = _unshared_sources(self.plain, [common.plain for common in self.shared])
        return bool(_shapes_without_equal(own, theirs) & _shapes_without_equal(theirs, own))


def _unshared_sources(side: Side, shared: list[int]) -> list[Tensor]:
    left_out = {side.inputs[at] for at in shared}
    saved = (value.saved for value in side.whole.sources if value not in left_out)
    return [tensor for tensor in saved if tensor is not None and tensor.numel() > 1]


def _shapes_without_equal(tensors: list[Tensor], others: list[Tensor]) -> set[object]:
    return {(each.shape, each.dtype) for each in tensors if not any(equal_layouts(each, o) for o in others)}


def best_pair(kernel: Side, sides: Sequence[Side], steps_of: Callable[[Side], list[LossStep]]) -> Pair | None:
    """Pairs the kernel with the plain side that has the most inputs in common, and of those the closest."""
    pairs = []
    for plain in sides:
        is_candidate = plain is not kernel and (kernel.calls_of(Kind.CUSTOM) or not plain.kernels)
        shared = shared_inputs(kernel, plain) if is_candidate and plain.is_plain else []
        if shared and (outputs := matching_outputs(steps_of(kernel), steps_of(plain))):
            pairs.append(Pair(kernel, plain, shared, outputs, steps_of(plain)))

    def rank(pair: Pair) -> tuple[object, ...]:
        known = sum(own is not None and theirs is not None for own, theirs in pair.gradients)
        return -len(pair.shared), round(pair.distance, 2), not pair.has_one_cotangent, -known, pair.distance

    return min(pairs, key=rank, default=None)
