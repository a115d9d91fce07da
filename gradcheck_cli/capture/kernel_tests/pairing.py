"""Pairs a kernel's side of a test with the plain side that got the same inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradcheck_cli.capture.kernel_tests.layouts import Layout, distance, layouts_between, layouts_of_twin
from gradcheck_cli.capture.kernel_tests.outputs import Match, Stage, matching_outputs, stages_of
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
class Twin:
    """An input that both sides got, by its position among each one's inputs."""

    kernel: int
    plain: int
    layout: Layout  # from the kernel's to the plain side's
    has_changed: bool  # it is one tensor, which was overwritten between the two


def twins_of(kernel: Side, plain: Side) -> list[Twin]:
    """Among inputs with equal numbers, such as two weights of ones, their gradients tell which is which."""
    ranked: list[tuple[tuple[bool, float, bool], Twin]] = []
    for at, (value, tensor) in enumerate(zip(kernel.inputs, kernel.tensors, strict=True)):
        for other, (their_value, theirs) in enumerate(zip(plain.inputs, plain.tensors, strict=True)):
            is_one = value is their_value or (value.leaf is not None and value.leaf is their_value.leaf)
            equal = (
                layouts_between(tensor, theirs)[:1]
                if value is their_value
                else layouts_of_twin(tensor, theirs)
            )
            own_gradient, their_gradient = kernel.gradients[at], plain.gradients[other]
            for layout in layouts_between(tensor, theirs)[:1] if is_one else equal:
                are_known = own_gradient is not None and their_gradient is not None
                apart = distance(layout(own_gradient), their_gradient) if are_known else 1.0  # type: ignore[arg-type]
                differently_named = value.name != their_value.name
                ranked.append(((not is_one, apart, differently_named), Twin(at, other, layout, not equal)))
    twins: list[Twin] = []
    for _, twin in sorted(ranked, key=lambda entry: entry[0]):
        if all(twin.kernel != known.kernel and twin.plain != known.plain for known in twins):
            twins.append(twin)
    return sorted(twins, key=lambda twin: twin.kernel)


class Runnable:
    """A side as a function of all its inputs. Call `restore` when done with it."""

    def __init__(
        self, side: Side, outputs: Sequence[Value], fixed: dict[Value, Tensor], *, uncompiled: bool
    ) -> None:
        self.replay = Replay(side.inputs, outputs, side.end, fixed, uncompiled=uncompiled)
        self.restore = self.replay.restore
        # Such a backward fills the parameters' `.grad` itself.
        self._fills_grad = any(call.hidden and call.kind is not Kind.COMPILED for call in side.path.calls)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if self._fills_grad:
            return tuple(ThroughGrad.apply(self.replay, (), *tensors))
        return self.replay(*tensors)


def gives_its_own_gradients(side: Side, function: FlatFunction, outputs: Sequence[Stage]) -> bool:
    """The control of a replay: on the test's own tensors, it must give the test's own numbers."""
    pulled = {at: stage.cotangent for at, stage in enumerate(outputs) if stage.cotangent is not None}
    again = PlainFunction(function, None, list(pulled), Pulse()).results(
        side.tensors, list(map(copy_of, pulled.values()))
    )
    own = [*(stage.numbers for stage in outputs), *side.gradients]
    known = [(first, second) for first, second in zip(own, again, strict=False) if first is not None]
    return equal_up_to_rounding([first for first, _ in known], [second for _, second in known])


@dataclass(eq=False)
class Pair:
    kernel: Side
    plain: Side
    twins: list[Twin]
    outputs: list[Match]
    plain_roots: list[Stage]

    @functools.cached_property
    def _shared_constants(self) -> dict[Value, Tensor]:
        """What both sides were given must not move, though it was computed from one side's input."""
        shared = {value for value in self.kernel.made & self.plain.made if not value.requires_grad}
        # A plain side may also be given what the kernel returned, such as its dropout mask.
        of_kernels = {v for call in self.plain.whole.calls if call.kind is Kind.CUSTOM for v in call.outputs}
        fixed = [value for value in shared | of_kernels if not value.owner.writes]
        return dict(zip(fixed, self.plain.numbers_of(fixed), strict=True))

    @functools.cached_property
    def whole_kernel(self) -> Runnable:
        own = {value for call in self.kernel.kernels for value in call.outputs}
        fixed = {value: kept for value, kept in self._shared_constants.items() if value not in own}
        return Runnable(self.kernel, [match.kernel.value for match in self.outputs], fixed, uncompiled=False)

    @functools.cached_property
    def _whole_plain(self) -> Runnable:
        outputs = [match.plain.value for match in self.outputs]
        return Runnable(self.plain, outputs, self._shared_constants, uncompiled=True)

    def restore(self) -> None:
        self.whole_kernel.restore()
        self._whole_plain.restore()

    def run_kernel(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Takes the twins. An input that only this side has keeps the test's numbers."""
        given = {twin.kernel: tensor for twin, tensor in zip(self.twins, tensors, strict=True)}
        own = enumerate(self.kernel.tensors)
        return self.whole_kernel(*(given[at] if at in given else tensor.clone() for at, tensor in own))

    def run_plain(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Takes and returns tensors as the kernel does."""
        given = {twin.plain: twin.layout(tensor) for twin, tensor in zip(self.twins, tensors, strict=True)}
        own = enumerate(self.plain.tensors)
        results = self._whole_plain(*(given[at] if at in given else t.detach().clone() for at, t in own))
        return tuple(
            match.layout.keeping_dtype(result) for match, result in zip(self.outputs, results, strict=True)
        )

    def plain_side_repeats(self) -> bool:
        roots = Runnable(self.plain, self.plain.roots, self._shared_constants, uncompiled=True)
        try:
            return gives_its_own_gradients(self.plain, roots, self.plain_roots)
        finally:
            roots.restore()

    @property
    def distance(self) -> float:
        return max(match.distance for match in self.outputs)

    @property
    def unmatched(self) -> list[str]:
        """The kernel's inputs that the plain side lacks."""
        matched = {twin.kernel for twin in self.twins}
        return [name for at, name in enumerate(self.kernel.names) if at not in matched]

    @property
    def has_other_inputs(self) -> bool:
        """Whether each side has a tensor of some shape that the other has only with other numbers."""
        sources = [
            [
                value.saved
                for value in side.whole.sources
                if value.saved is not None and value.saved.numel() > 1 and value not in twins
            ]
            for side, twins in (
                (self.kernel, {self.kernel.inputs[twin.kernel] for twin in self.twins}),
                (self.plain, {self.plain.inputs[twin.plain] for twin in self.twins}),
            )
        ]
        alone = [
            {(each.shape, each.dtype) for each in own if not any(layouts_of_twin(each, o) for o in others)}
            for own, others in (sources, sources[::-1])
        ]
        return bool(alone[0] & alone[1])


class Pairing:
    def __init__(self, sides: Sequence[Side]) -> None:
        self._sides = sides
        self.stages_of = functools.cache(stages_of)

    def partner_of(self, kernel: Side) -> Pair | None:
        """Returns the plain side with the most inputs in common, and of those the closest."""
        pairs = []
        for plain in self._sides:
            is_candidate = plain is not kernel and (kernel.calls_of(Kind.CUSTOM) or not plain.kernels)
            if is_candidate and plain.is_plain and (twins := twins_of(kernel, plain)):
                theirs = self.stages_of(plain)
                if outputs := matching_outputs(kernel, self.stages_of(kernel), plain, theirs):
                    pairs.append(Pair(kernel, plain, twins, outputs, theirs))

        def rank(pair: Pair) -> tuple[object, ...]:
            known = sum(
                kernel.gradients[twin.kernel] is not None and pair.plain.gradients[twin.plain] is not None
                for twin in pair.twins
            )
            is_alike = all(match.has_one_cotangent for match in pair.outputs)
            return -len(pair.twins), round(pair.distance, 2), not is_alike, -known, pair.distance

        return min(pairs, key=rank, default=None)
