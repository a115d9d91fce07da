"""Pairs a kernel's side of a test with the plain side that got the same inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from torch import Tensor

from gradcheck_cli.capture.kernel_tests.layouts import LayoutChange, distance, equal_layouts, layouts_between
from gradcheck_cli.capture.kernel_tests.outputs import LossStep, OutputPair, matching_outputs, steps_of
from gradcheck_cli.capture.kernel_tests.sides import Side
from gradcheck_cli.isolation.pulse import Pulse
from gradcheck_cli.numerics.closeness import equal_up_to_rounding
from gradcheck_cli.numerics.rounding import PlainFunction
from gradcheck_cli.ops.accumulating import ThroughGrad
from gradcheck_cli.ops.flat_op import FlatFunction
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
            is_one = value is their_value or (value.leaf is not None and value.leaf is their_value.leaf)
            as_it_is = layouts_between(tensor, theirs)[:1]
            equal = as_it_is if value is their_value else equal_layouts(tensor, theirs)
            own_gradient, their_gradient = kernel.gradients[at], plain.gradients[other]
            for layout in as_it_is if is_one else equal:
                are_known = own_gradient is not None and their_gradient is not None
                apart = distance(layout(own_gradient), their_gradient) if are_known else 1.0  # type: ignore[arg-type]
                differently_named = value.name != their_value.name
                ranked.append(
                    ((not is_one, apart, differently_named), SharedInput(at, other, layout, not equal))
                )
    shared: list[SharedInput] = []
    for _, common in sorted(ranked, key=lambda entry: entry[0]):
        if all(common.kernel != known.kernel and common.plain != known.plain for known in shared):
            shared.append(common)
    return sorted(shared, key=lambda common: common.kernel)


class SideFunction:
    """A side as a function of all its inputs. Closing it puts back the module parameters that it swapped."""

    def __init__(
        self, side: Side, outputs: Sequence[Value], fixed: dict[Value, Tensor], *, uncompiled: bool
    ) -> None:
        self.replay = Replay(side.inputs, outputs, side.end, fixed, uncompiled=uncompiled)
        self.close = self.replay.restore
        # Such a backward fills the parameters' `.grad` itself.
        self._fills_grad = any(call.hidden and call.kind is not Kind.COMPILED for call in side.path.calls)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self._fills_grad:
            return tuple(ThroughGrad.apply(self.replay, (), *tensors))
        return self.replay(*tensors)


def gives_its_own_gradients(side: Side, function: FlatFunction, outputs: Sequence[LossStep]) -> bool:
    """Whether the replayed side gives the test's own outputs and gradients, on the test's own tensors."""
    pulled = {at: step.cotangent for at, step in enumerate(outputs) if step.cotangent is not None}
    again = PlainFunction(function, None, list(pulled), Pulse()).results(
        side.tensors, list(map(copy_of, pulled.values()))
    )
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
    def whole_kernel(self) -> SideFunction:
        own = {value for call in self.kernel.kernels for value in call.outputs}
        fixed = {value: kept for value, kept in self._fixed.items() if value not in own}
        return SideFunction(
            self.kernel, [match.kernel.value for match in self.outputs], fixed, uncompiled=False
        )

    @functools.cached_property
    def _whole_plain(self) -> SideFunction:
        outputs = [match.plain.value for match in self.outputs]
        return SideFunction(self.plain, outputs, self._fixed, uncompiled=True)

    def close(self) -> None:
        self.whole_kernel.close()
        self._whole_plain.close()

    def run_kernel(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Runs the kernel on these shared inputs. An input that only it has keeps the test's numbers."""
        given = {common.kernel: tensor for common, tensor in zip(self.shared, tensors, strict=True)}
        own = enumerate(self.kernel.tensors)
        return self.whole_kernel(*(given[at] if at in given else tensor.clone() for at, tensor in own))

    def run_plain(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Runs the plain side, with its inputs and outputs laid out as the kernel's are."""
        given = {
            common.plain: common.layout(tensor) for common, tensor in zip(self.shared, tensors, strict=True)
        }
        own = enumerate(self.plain.tensors)
        results = self._whole_plain(*(given[at] if at in given else t.detach().clone() for at, t in own))
        return tuple(
            match.layout.keeping_dtype(result) for match, result in zip(self.outputs, results, strict=True)
        )

    def plain_side_repeats(self) -> bool:
        with closing(SideFunction(self.plain, self.plain.roots, self._fixed, uncompiled=True)) as run:
            return gives_its_own_gradients(self.plain, run, self.plain_roots)

    @property
    def distance(self) -> float:
        return max(match.distance for match in self.outputs)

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


class Pairing:
    """Finds partners among a test's sides."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self._sides = sides
        self.steps_of = functools.cache(steps_of)

    def partner_of(self, kernel: Side) -> Pair | None:
        """Returns the plain side with the most inputs in common, and of those the closest."""
        pairs = []
        for plain in self._sides:
            is_candidate = plain is not kernel and (kernel.calls_of(Kind.CUSTOM) or not plain.kernels)
            if is_candidate and plain.is_plain and (shared := shared_inputs(kernel, plain)):
                theirs = self.steps_of(plain)
                if outputs := matching_outputs(kernel, self.steps_of(kernel), plain, theirs):
                    pairs.append(Pair(kernel, plain, shared, outputs, theirs))

        def rank(pair: Pair) -> tuple[object, ...]:
            known = sum(
                kernel.gradients[common.kernel] is not None and pair.plain.gradients[common.plain] is not None
                for common in pair.shared
            )
            is_alike = all(match.has_one_cotangent for match in pair.outputs)
            return -len(pair.shared), round(pair.distance, 2), not is_alike, -known, pair.distance

        return min(pairs, key=rank, default=None)
