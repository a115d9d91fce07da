"""Says where a tensor is wrong, in its own terms."""

from __future__ import annotations

import math

from gradcheck_cli.checks.reference.data import Region, Span


def _indices(span: Span, length: int, noun: str, nouns: str) -> str:
    if span.step > 1:
        return f"one {noun} in {span.step}, from {span.first} to {span.last}"
    amount = span.last - span.first + 1
    if span.last == length - 1 and amount == 1:
        return f"the last {noun}"
    if amount == 1:
        return f"{noun} {span.first}"
    if span.last == length - 1:
        return (
            f"the last {amount:,} {nouns}" if 4 * amount <= length else f"every {noun} from {span.first} on"
        )
    return f"the first {amount:,} {nouns}" if not span.first else f"{nouns} {span.first} to {span.last}"


def _span_in_words(span: Span, shape: tuple[int, ...]) -> str:
    length, from_end = shape[span.axis], len(shape) - span.axis
    if len(shape) == 1:
        return _indices(span, length, "entry", "entries")
    if from_end <= 2:
        noun = ("column", "row")[from_end - 1]
        return _indices(span, length, noun, f"{noun}s")
    return f"{_indices(span, length, 'index', 'indices')} of dim {span.axis}"


def _subscript(span: Span | None, length: int) -> str:
    if span is None:
        return ":"
    if span.first == span.last:
        return str(span.first)
    stop, step = "" if span.last + span.step >= length else span.last + 1, f":{span.step}" * (span.step > 1)
    return f"{span.first or ''}:{stop}{step}"


def where(region: Region) -> str:
    """Returns words such as " in the last 6 columns", or none if the errors lie all over."""
    total = math.prod(region.shape)
    if region.spans:
        return f" in {' of '.join(_span_in_words(span, region.shape) for span in reversed(region.spans))}"
    return "" if 2 * region.wrong > total else f" in {region.wrong:,} of its {total:,} entries"


def extent(region: Region, name: str) -> list[str]:
    """Returns a sentence with the wrong entries' subscripts, if there is more to say than "all"."""
    total, shape = math.prod(region.shape), list(region.shape)
    if region.wrong == total:
        return []
    if region.entries:
        return [f"Wrong, in a tensor of shape {shape}: {', '.join(str(list(e)) for e in region.entries)}."]
    by_axis = {span.axis: span for span in region.spans}
    subscripts = ", ".join(_subscript(by_axis.get(axis), length) for axis, length in enumerate(shape))
    inside = f", all in {name}[{subscripts}]" if by_axis else ""
    return [f"{region.wrong:,} of its {total:,} entries are off{inside}. Its shape is {shape}."]
