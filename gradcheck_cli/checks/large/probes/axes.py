"""Finds the axes along which samples are independent. These small calls are the large ones' control."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from gradcheck_cli.checks.large.data import CONTROL, COPIES, Axis, Extent, FindAxes, LeftOut
from gradcheck_cli.checks.large.probes.room import LargeAllocation, allocations_of, within_room
from gradcheck_cli.checks.large.probes.sizes import op_to_repeat, repeater_of
from gradcheck_cli.checks.large.repeating import Repeater, by_period, shortened
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.ops.flat_op import FlatFunction, FlatOp
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, REROUNDING

Choice = tuple[int | None, ...]  # an axis of each input

_MOST_CHOICES = 16  # of which other inputs are repeated with the leading one
_LARGER = CONTROL + 1
_LEAST_TENSORS = 4  # an input, an output and their gradients


def _choices(tensors: Sequence[Tensor], lead: int, dim: int) -> Iterator[Choice]:
    """Yields ways to repeat other inputs with this axis: first all that have its length, and then fewer."""
    length, others = tensors[lead].shape[dim], {}
    for at, tensor in enumerate(tensors):
        matching = [axis for axis, size in enumerate(tensor.shape) if size == length]
        if matching and at != lead:
            others[at] = dim if dim in matching else matching[0]
    # Those of fewer dimensions, such as a bias, are the first to be left out.
    order = sorted(others, key=lambda at: -tensors[at].dim())
    subsets = (chosen for size in range(len(order), -1, -1) for chosen in itertools.combinations(order, size))
    alike = tuple(at for at in order if tensors[at].dim() == tensors[lead].dim())
    for chosen in dict.fromkeys([*itertools.islice(subsets, _MOST_CHOICES), alike, ()]):
        yield tuple(dim if at == lead else others[at] if at in chosen else None for at in range(len(tensors)))


def _first_copies(repeater: Repeater, variants: int) -> list[Tensor]:
    """Returns the results for the user's own samples, when this draw of variants lies beside them."""
    results = repeater.results(CONTROL, variants=variants)
    return [by_period(r.values, r.axis, CONTROL * COPIES)[0].clone() for r in results if r.axis is not None]


def _is_independent(repeater: Repeater) -> bool:
    """Whether all periods give the same results, and no sample's results depend on the other samples."""
    if any(relative > BEYOND_ROUNDING for relative, _ in repeater.differences(CONTROL, {})):
        return False
    first, second = _first_copies(repeater, 0), _first_copies(repeater, 1)
    return bool(first) and relative_difference(first, second) <= BEYOND_ROUNDING


def _reference_objects(worker: WorkerState, reference: FlatFunction, flat: FlatOp, choice: Choice) -> bool:
    """Whether the reference runs on the inputs, but not once they are repeated. A kernel might not notice."""

    def runs(axes: Choice) -> bool:
        try:
            next(Repeater(reference, flat.tensors, axes, 0).results(CONTROL), None)
        except Exception as error:
            worker.survivable(error)
            return False
        return True

    worker.pulse.enter("forward")
    return not runs(choice) and runs(tuple(None for _ in choice))


def _growing_allocations(repeater: Repeater) -> list[LargeAllocation]:
    """Returns the allocations whose size grows with the inputs."""
    smaller, larger = (allocations_of(partial(deque, repeater.results(n), 0)) for n in (CONTROL, _LARGER))
    constant = {event.elements for event in smaller}
    return [event for event in larger if event.elements not in constant]


def _measured(repeater: Repeater, flat: FlatOp, lead: int, dim: int) -> Axis:
    """Returns the axis with the sizes of the tensors that grow along it, and the memory that they take."""
    inputs = list(zip(flat.tensors, flat.slots, repeater.axes, strict=True))
    length = flat.tensors[lead].shape[dim]
    period = COPIES * shortened(length)
    extents = [
        Extent(s.name, t.numel() // length * period, t.itemsize) for t, s, axis in inputs if axis is not None
    ]
    outputs = [result for result in repeater.results(CONTROL) if result.input is None]
    growing = [result.values for result in outputs if result.axis is not None]
    extents += [Extent("the output", values.numel() // CONTROL, values.itemsize) for values in growing]
    events = _growing_allocations(repeater)
    made = [Extent("a temporary tensor", e.elements // _LARGER, e.itemsize) for e in events]
    peak = max(itertools.accumulate(e.change * e.elements * e.itemsize for e in events), default=0)
    steady = []
    if len(growing) == len(outputs):  # a loss gives every sample a cotangent, so its sums grow with them
        sums, larger = repeater.sums(), repeater.sums(_LARGER, REROUNDING)
        steady = [at for at in sums if relative_difference([sums[at]], [larger[at]]) <= BEYOND_ROUNDING]
    return Axis(
        tuple(repeater.axes),
        flat.slots[lead].name,
        tuple(flat.tensors[lead].shape),
        dim,
        period,
        max(extents, key=lambda extent: extent.elements),
        max([*extents, *made], key=lambda extent: extent.elements),
        max(peak // _LARGER, sum(extent.elements * extent.itemsize for extent in extents)),
        tuple(s.name for t, s, axis in inputs if axis is None and not t.requires_grad),
        tuple(steady),
    )


def _axis_at(worker: WorkerState, request: FindAxes, flat: FlatOp, lead: int, dim: int) -> Axis | None:
    """Returns this axis of the leading input, if its samples are independent for some choice of others."""
    for choice in _choices(flat.tensors, lead, dim):
        if choice in request.crashed:
            continue
        worker.record(choice)
        if flat.reference and _reference_objects(worker, flat.reference, flat, choice):
            continue
        repeater = repeater_of(worker, flat, choice, request.point.seed)
        try:
            if not _is_independent(repeater):
                continue
        except Exception as error:
            worker.survivable(error)
            continue
        return _measured(repeater, flat, lead, dim)
    return None


def _candidates(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Returns the inputs and axes that may hold the samples, the likeliest first.

    An embedding's samples are in its indices. Kernels are built for the length of a last axis, as they are
    for a count of heads, so that one is a last resort.
    """
    axes = [[(at, dim) for dim in range(t.dim()) if t.numel()] for at, t in enumerate(tensors)]
    trained = (own for own, t in zip(axes, tensors, strict=True) if own and t.requires_grad)
    first, second = next(trained, []), next(trained, [])
    constant = next((own for own, t in zip(axes, tensors, strict=True) if own and not t.requires_grad), [])
    return list(dict.fromkeys([*first[:1], *first[:-1], *constant, *first, *second]))


def _independent_axes(worker: WorkerState, request: FindAxes, flat: FlatOp) -> tuple[Axis, ...]:
    """Returns an input's first independent axis and its longest: usually the batch and the time."""
    for lead, dim in _candidates(flat.tensors):
        if first := _axis_at(worker, request, flat, lead, dim):
            shape = flat.tensors[lead].shape
            longest = max(range(len(shape) - 1), key=shape.__getitem__, default=0)
            second = _axis_at(worker, request, flat, lead, longest) if longest > dim else None
            return (first, second) if second else (first,)
    return ()


def find_axes(worker: WorkerState, request: FindAxes) -> tuple[Axis, ...] | LeftOut:
    flat = op_to_repeat(worker, request.point)
    most_bytes = max((flat.tensors[lead].nbytes for lead, _ in _candidates(flat.tensors)), default=0)
    needed = _LEAST_TENSORS * _LARGER * COPIES * most_bytes
    return within_room(worker, partial(_independent_axes, worker, request, flat), needed, needed)
