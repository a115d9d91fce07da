"""The two sides of a comparison, as plain tensors and functions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from gradcheck_cli.isolation.messages import Place
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.numerics.error_bars import ErrorBars
from gradcheck_cli.numerics.indexed_sums import with_float32_sums
from gradcheck_cli.numerics.rounding import PlainFunction, Run, as_numbers
from gradcheck_cli.ops.tensors import as_real, is_inexact
from gradcheck_cli.rounding.formats import Format, coarsest, format_of


def working_format(tensors: Sequence[Tensor], *known: Format) -> Format:
    """Returns the coarsest format among these. An 8-bit one counts only if there is no other."""
    formats = [*known, *(format_of(str(tensor.dtype)) for tensor in tensors if is_inexact(tensor))]
    return coarsest(*([each for each in formats if not each.is_eight_bit] or formats))


@dataclass(frozen=True)
class Sides:
    """A kernel's results, which are its outputs and then its gradients, beside a plain version of it."""

    plain: PlainFunction
    tensors: Sequence[Tensor]
    cotangents: Sequence[Tensor]
    results: Sequence[Tensor | None]  # None for one that is not to be judged
    labels: Sequence[tuple[str, Place | None]]  # each result's name, and a gradient's input
    rerun: Run | None = None  # the kernel; it leaves its arguments as they are
    max_error: float = 0.0
    seed: int = 0

    def is_gradient(self, position: int) -> bool:
        return self.labels[position][1] is not None

    @functools.cached_property
    def native(self) -> list[Tensor | None]:
        """The plain version's results in the tensors' own dtypes, as far as it runs there.

        They are the control for the error bars, which allow each sum only one rounding.
        """
        run = functools.partial(self.plain.results, self.tensors, self.cotangents)
        if not (results := attempt(lambda: with_float32_sums(run, custom_too=True)[0])):
            return [None for _ in self.results]
        pairs = zip(self.results, as_numbers(results), strict=True)
        return [
            None if own is None or as_real(own).shape != theirs.shape else theirs for own, theirs in pairs
        ]

    def error_bars(self, rounding: Format, step_bits: int | None = None) -> ErrorBars:
        """Raises what the plain version raises in float64. `step_bits` are measured unless they are given."""
        bars = ErrorBars(
            self.plain.in_float64, self.tensors, self.cotangents, rounding, self.max_error, self.seed
        )
        if step_bits:
            bars.step_bits = step_bits
        else:
            bars.keep_steps_finer(self.native)
        return bars
