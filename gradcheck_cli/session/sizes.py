"""Chooses the sizes to try: 1, odd ones, either side of a block, and a large one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradcheck_cli.plans.cases import Case, Resize

Shapes = Sequence[Sequence[int]]

_USUAL = (1, 7, 33, 127, 129)
_LARGE = (65_537, 16_385, 4_097, 1_025, 257)  # one past the blocks at which kernels change their method
_MOST_GROWTH = 32  # of a size; an op's cost may grow with its square
_MOST_NUMBERS, _MOST_TIMES_THE_NUMBERS = 2**20, 4
_LARGEST_STRUCTURAL = 4  # a last axis this short holds coordinates, and its length is no choice
_MOST_SIZES = 6


@dataclass(frozen=True)
class Dimension:
    """Axes of one length that move together, with the lengths that are multiples of it."""

    kind: str
    length: int
    axis: int | None = None
    multiples: tuple[int, ...] = ()
    step: int = 1  # each length must be a multiple of this, as a rotary table's is of 2

    def resizes(self, new: int) -> list[Resize]:
        return [Resize(old, old // self.length * new, self.axis) for old in (self.length, *self.multiples)]

    def at(self, new: int) -> Case:
        return Case.resizing(self.kind, self.resizes(new))

    def lengths_to_try(self, shapes: Shapes) -> list[int]:
        def numbers(new: int) -> int:
            lengths = {each.old: each.new for each in self.resizes(new)}
            return sum(math.prod(lengths.get(old, old) for old in shape) for shape in shapes)

        most = max(_MOST_NUMBERS, _MOST_TIMES_THE_NUMBERS * numbers(self.length))
        longest = max(_LARGE[-2], _MOST_GROWTH * self.length)
        large = [new for new in _LARGE if self.length < new <= longest and numbers(new) <= most][:1]
        wanted = (*_USUAL, self.length - self.step, self.length + self.step)
        usual = [new for new in wanted if numbers(new) <= most]
        return sorted({new + -new % self.step for new in (*usual, *large)} - {0, self.length})


def dimensions(shapes: Shapes) -> Iterator[list[Dimension]]:
    """Yields for each size the ways to move it. The first that the reference takes is the right one."""
    structural = {shape[-1] for shape in shapes if len(shape) > 1 and shape[-1] <= _LARGEST_STRUCTURAL}
    lengths = sorted({length for shape in shapes for length in shape} - {0, 1} - structural)
    for length in lengths[-_MOST_SIZES:]:
        multiples = tuple(other for other in lengths if other > length and other % length == 0)
        companions = dict.fromkeys([(), *((other,) for other in multiples), multiples])
        yield [Dimension(kind, length, None, others) for others in companions for kind in ("size", "shape")]
        # A square tensor's two sizes may be equal by chance.
        square = (shape for shape in shapes if list(shape).count(length) > 1)
        axes = {axis for shape in square for axis in range(-len(shape), 0) if shape[axis] == length}
        yield from ([Dimension("shape", length, axis)] for axis in sorted(axes))
