"""Where in a tensor the wrong entries lie: in words, as a subscript and as a picture."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradcheck_cli.numerics.error_maps import tensor_map
from gradcheck_cli.results.model import ErrorMap
from gradcheck_cli.rounding.tolerances import DEVIATIONS

_MOST_LISTED = 6
_LARGEST_SHOWN = 1e6  # a relative error; an infinite one is drawn as this


def _indices(span: range, length: int, noun: str, nouns: str) -> str:
    """Returns words such as "the last 6 columns", for these indices on an axis of that length."""
    first, last = span[0], span[-1]
    if span.step > 1:
        return f"one {noun} in {span.step}, from {first} to {last}"
    if first == last:
        return f"the last {noun}" if last == length - 1 else f"{noun} {first}"
    if last == length - 1:
        return (
            f"the last {len(span):,} {nouns}" if 4 * len(span) <= length else f"every {noun} from {first} on"
        )
    return f"{nouns} {first} to {last}" if first else f"the first {len(span):,} {nouns}"


class Region:
    def __init__(self, wrong: Tensor, name: str) -> None:
        self.wrong, self.name, self.shape, self.count = wrong, name, list(wrong.shape), int(wrong.sum())
        self.spans = {axis: span for axis in range(wrong.dim()) if (span := self._span(axis))}

    def _span(self, axis: int) -> range | None:
        """Returns the indices on this axis that hold every wrong entry, unless chance would do that too."""
        hit = self.wrong.movedim(axis, 0).reshape(self.shape[axis], -1).any(1).nonzero()[:, 0].tolist()
        span = range(hit[0], hit[-1] + 1, math.gcd(*(index - hit[0] for index in hit)) or 1)
        is_chance = -(self.count - 1) * math.log(len(span) / self.shape[axis]) < DEVIATIONS
        # One wrong row is many wrong entries, and says nothing of the rows between two such.
        is_scattered = 2 * len(hit) <= len(span) or (span.step > 1 and len(hit) < 3)
        return None if is_chance or is_scattered else span

    def _in_words(self, axis: int) -> str:
        span, length, from_end = self.spans[axis], self.shape[axis], len(self.shape) - axis
        if len(self.shape) == 1:
            return _indices(span, length, "entry", "entries")
        if from_end <= 2:
            noun = "column" if from_end == 1 else "row"
            return _indices(span, length, noun, f"{noun}s")
        return f"{_indices(span, length, 'index', 'indices')} of dim {axis}"

    def _subscript(self, axis: int) -> str:
        span = self.spans.get(axis)
        if span is None or len(span) == 1:
            return str(span[0]) if span else ":"
        stop = "" if span[-1] + span.step >= self.shape[axis] else span.stop
        return f"{span.start or ''}:{stop}:{span.step}".removesuffix(":1")

    def where(self) -> str:
        """Returns words such as " in the last 6 columns", or none if the errors lie all over."""
        if self.spans:
            return f" in {' of '.join(map(self._in_words, reversed(self.spans)))}"
        total = self.wrong.numel()
        return "" if 2 * self.count > total else f" in {self.count:,} of its {total:,} entries"

    def extent(self) -> list[str]:
        """Returns a sentence with the wrong entries' subscripts, if there is more to say than "all"."""
        if self.count == (total := self.wrong.numel()):
            return []
        if self.count <= _MOST_LISTED:
            entries = ", ".join(map(str, self.wrong.nonzero().tolist()))
            return [f"Wrong, in a tensor of shape {self.shape}: {entries}."]
        subscripts = ", ".join(map(self._subscript, range(len(self.shape))))
        inside = f", all in {self.name}[{subscripts}]" if self.spans else ""
        return [f"{self.count:,} of its {total:,} entries are off{inside}. Its shape is {self.shape}."]

    def error_map(self, relative_errors: Tensor) -> ErrorMap | None:
        errors = torch.where(self.wrong, relative_errors.nan_to_num(0.0).clamp(max=_LARGEST_SHOWN), 0.0)
        return None if self.wrong.all() else tensor_map(errors, self.name, list(self.spans))
