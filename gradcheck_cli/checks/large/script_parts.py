"""Repeats an op's inputs, and compares the results of equal samples. It is copied into scripts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from torch import Tensor

from gradcheck_cli.checks.large.repeating import Repeater
from gradcheck_cli.rounding.tolerances import GROSS_ERROR


def compare_equal_samples(
    op: Callable[[dict[str, Tensor]], Sequence[Tensor]],
    inputs: dict[str, Tensor],
    seed: int,
    axes: Sequence[int | None],
    periods: int,
    summed: Sequence[int],
) -> None:
    names = list(inputs)

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        return op(dict(zip(names, tensors, strict=True)))

    repeater = Repeater(call, list(inputs.values()), axes, seed)
    sums = {at: values for at, values in repeater.sums().items() if at in summed}
    for relative, result in repeater.differences(periods, sums):
        name = f"output {result.output}" if result.input is None else f"the gradient of {names[result.input]}"
        print(f"Between equal samples, {name} differs by {relative:.2g} of its largest entry")
        if relative > GROSS_ERROR:
            sys.exit(f"Reproduced: {name} differs between equal samples.")
