"""Repeats an op's inputs, and compares the results of equal samples."""

from __future__ import annotations

import traceback
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcheck_cli.checks.large.repeating import Repeater
from gradcheck_cli.checks.script_parts import Case
from gradcheck_cli.rounding.tolerances import GROSS_ERROR


def differs_when_repeated(
    case: Case, seed: int, axes: Sequence[int | None], periods: int, summed: Sequence[int]
) -> str | None:
    names = list(case.tensors)

    def call(*tensors: Tensor) -> Sequence[Tensor]:
        return case.call(dict(zip(names, tensors, strict=True)))

    repeater = Repeater(call, list(case.tensors.values()), axes, seed)
    sums = {at: values for at, values in repeater.sums().items() if at in summed}
    try:
        for relative, result in repeater.differences(periods, sums):
            name = (
                f"output {result.output}"
                if result.input is None
                else f"the gradient of {names[result.input]}"
            )
            print(f"Between equal samples, {name} differs by {relative:.2g} of its largest entry")
            if relative > GROSS_ERROR:
                return f"{name} differs between equal samples."
    except torch.cuda.OutOfMemoryError:
        print("The GPU has too little free memory for this size.")
    except Exception:
        traceback.print_exc()
        return "the op fails at that size."
    return None
