"""vmap, against a loop over samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from gradcheck_cli.checks.modes.ways.base import Call, ResultPair, Subject, Way, with_replaced
from gradcheck_cli.checks.modes.ways.forward import MOST_SINGLED_OUT, by_dual_tensors
from gradcheck_cli.ops.tensors import OTHER_DRAW, copies_of, signed_like
from gradcheck_cli.torch_internals.modes import prototype_vmap

Dims = list[int | None]  # where each input has its batch
BATCH = 3
# How far a sample's numbers are shaken and then shrunk. The later ones suit a narrow domain.
_SAMPLE_SPREADS = ((0.25, 0.125), (2**-6, 2**-6), (0.0, 2**-4))


def vmap_ways(subject: Subject, *, with_tangents: bool = False) -> Iterator[Way]:
    # A batch draws other random numbers than a loop does, and a backward cannot itself be batched.
    if not subject.pins and subject.order == 1:
        yield from _batched_input_ways(subject)
    yield Way("cotangents", "grad_output is batched", partial(_batched_cotangents, subject))
    if with_tangents:
        yield Way("tangents", "the tangents are batched", partial(_batched_tangents, subject))


def _batched_input_ways(subject: Subject) -> Iterator[Way]:
    samples, tensors, checked = _samples(subject), subject.tensors, subject.checked
    first: Dims = [0 if index in checked else None for index in range(len(tensors))]
    last: Dims = [t.dim() if index in checked else None for index, t in enumerate(tensors)]
    mixed: Dims = [
        min(t.dim(), 1 - checked.index(i) % 2) if i in checked else None for i, t in enumerate(tensors)
    ]
    alone: list[Dims] = [
        [0 if other == index else None for other in range(len(tensors))]
        for index in range(min(len(tensors), MOST_SINGLED_OUT))
    ]
    for dims in _distinct(first, last, mixed, *alone):
        when, attempt = (
            f"vmap batches {_described(subject, dims)}",
            partial(_batched_inputs, subject, samples, dims),
        )
        yield Way("inputs", when, attempt, arguments={"dims": dims})
    for dims in _distinct(first, alone[0]):
        when = f"vmap takes per-sample gradients, and batches {_described(subject, dims)}"
        yield Way("per-sample", when, partial(_per_sample_gradients, subject, samples, dims))


def _distinct(*choices: Dims) -> list[Dims]:
    return [dims for at, dims in enumerate(choices) if dims not in choices[:at]]


def _described(subject: Subject, dims: Dims) -> str:
    batched = [
        f"{name} in dimension {dim}" for name, dim in zip(subject.names, dims, strict=True) if dim is not None
    ]
    if len(batched) == 1:
        return f"only {batched[0]}" if len(dims) > 1 else batched[0]
    listed = ", ".join(batched[:MOST_SINGLED_OUT])
    return f"{listed} and more" if len(batched) > MOST_SINGLED_OUT else listed


def _samples(subject: Subject) -> list[Sequence[Tensor]]:
    """Returns the inputs and variations of them, as different as the op's domain allows."""
    samples = [subject.tensors]
    for number in range(1, BATCH):
        changes = [(shake, 1 - number * shrink) for shake, shrink in _SAMPLE_SPREADS]
        samples.append((subject.with_other_values(changes, subject.seed + number) or subject).tensors)
    return samples


def _stacked(samples: Sequence[Sequence[Tensor]], dims: Dims) -> list[Tensor]:
    """Returns each input as a batch of the samples, or the first sample's where it has no batch."""
    return [
        own[0] if dim is None else torch.stack(own, dim).detach().requires_grad_(own[0].requires_grad)
        for own, dim in zip(zip(*samples, strict=True), dims, strict=True)
    ]


def _looped(subject: Subject, dims: Dims) -> Call:
    def loop(*tensors: Tensor) -> list[Tensor]:
        rows = [
            subject.pinning(subject.call)(
                *(
                    tensor.clone() if dim is None else tensor.select(dim, number).clone().contiguous()
                    for tensor, dim in zip(tensors, dims, strict=True)
                )
            )
            for number in range(BATCH)
        ]
        return [torch.stack(column) for column in zip(*rows, strict=True)]

    return loop


def _batch_of(like: Sequence[Tensor], seed: int) -> list[Tensor]:
    return signed_like([tensor.detach().expand(BATCH, *tensor.shape) for tensor in like], seed)


def _batched_inputs(subject: Subject, samples: list[Sequence[Tensor]], dims: Dims) -> ResultPair:
    tensors, cotangents = _stacked(samples, dims), _batch_of(subject.cotangents, subject.seed)
    loop = _looped(subject, dims)
    subject.run(loop, tensors, cotangents, eager=True)  # the op may reject this mixture of samples
    got = subject.run(torch.vmap(subject.call, tuple(dims)), tensors, cotangents)
    return subject.pair(got, loop, tensors, cotangents)


def _apart(subject: Subject, samples: list[Sequence[Tensor]], dims: Dims) -> tuple[Call, list[Tensor]]:
    """Returns a loop and its inputs, in which each sample has its own copy of the checked inputs."""
    apart: Dims = [0 if index in subject.checked else dim for index, dim in enumerate(dims)]
    mixed = [
        [own if dim is not None else shared for own, shared, dim in zip(each, samples[0], dims, strict=True)]
        for each in samples
    ]
    return _looped(subject, apart), _stacked(mixed, apart)


def _per_sample_gradients(subject: Subject, samples: list[Sequence[Tensor]], dims: Dims) -> ResultPair:
    cotangents = _batch_of(subject.cotangents, subject.seed)
    loop, separate = _apart(subject, samples, dims)
    subject.run(loop, separate, cotangents, eager=True)

    def one_sample(tensors: list[Tensor], given: list[Tensor]) -> list[Tensor]:
        def call(*checked: Tensor) -> Sequence[Tensor]:
            return subject.call(*with_replaced(tensors, subject.checked, checked))

        subject.enter("forward")
        outputs, pull, *_ = torch.func.vjp(call, *(tensors[index] for index in subject.checked))
        subject.enter("backward")
        return [*outputs, *pull(tuple(given))]

    tensors = [tensor.detach() for tensor in copies_of(_stacked(samples, dims))]
    got = torch.vmap(one_sample, (dims, 0))(tensors, copies_of(cotangents))
    return subject.pair([result.detach() for result in got], loop, separate, cotangents)


def _batched_cotangents(subject: Subject) -> ResultPair | None:
    """Runs the backward on a batch of cotangents, as check_batched_grad and a vectorised Jacobian do."""
    cotangents, tensors = _batch_of(subject.cotangents, subject.seed), copies_of(subject.tensors)
    outputs = subject.pinning(subject.call)(*tensors)
    tracked = [at for at, output in enumerate(outputs) if output.requires_grad]
    if not tracked:
        return None
    got = [output.detach().expand(BATCH, *output.shape).clone() for output in outputs]
    inputs, given = [tensors[index] for index in subject.checked], copies_of(cotangents)
    subject.enter("backward")
    gradients = torch.autograd.grad(
        [outputs[at] for at in tracked],
        inputs,
        [given[at] for at in tracked],
        retain_graph=True,
        allow_unused=True,
        is_grads_batched=True,
    )
    for tensor, gradient in zip(inputs, gradients, strict=True):
        got.append(tensor.new_zeros(BATCH, *tensor.shape) if gradient is None else gradient.to_dense())
    loop, separate = _apart(subject, [subject.tensors] * BATCH, [None] * len(tensors))
    return subject.pair(got, loop, separate, cotangents)


def _batched_tangents(subject: Subject) -> ResultPair:
    """Runs the jvp on a batch of tangents, as check_batched_forward_grad does, and in a loop."""
    drawn = _batch_of([subject.tensors[index] for index in subject.checked], subject.seed + OTHER_DRAW)

    def push(at: Subject, *tangents: Tensor) -> tuple[Tensor, ...]:
        return tuple(by_dual_tensors(at, dict(zip(subject.checked, tangents, strict=True)))[1])

    def loop(tensors: Sequence[Tensor], tangents: Sequence[Tensor]) -> list[Tensor]:
        subject.enter("eager")
        rows = [push(subject.at(tensors), *(each[number] for each in tangents)) for number in range(BATCH)]
        return [torch.stack(column).detach() for column in zip(*rows, strict=True)]

    loop(subject.tensors, drawn)
    subject.enter("backward")
    got = prototype_vmap(partial(push, subject))(*drawn)
    names: list[tuple[str, int | None]] = [(f"the tangent of output {at}", None) for at in subject.kept]
    return ResultPair([tangent.detach() for tangent in got], loop, subject.tensors, drawn, names)
