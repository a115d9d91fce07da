"""vmap, against a loop over samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from gradcheck_cli.checks.modes.ways.base import Call, ResultPair, Subject, Way, shaken
from gradcheck_cli.checks.modes.ways.forward import MOST_SINGLED_OUT, by_dual_tensors
from gradcheck_cli.ops.tensors import OTHER_DRAW, copies_of, signed_like
from gradcheck_cli.torch_internals.modes import prototype_vmap

Dims = list[int | None]  # where each input has its batch
BATCH = 3
# How far a sample's numbers are shaken and then shrunk. The later ones suit a narrow domain.
_SAMPLE_SPREADS = ((0.25, 0.125), (2**-6, 2**-6), (0.0, 2**-4), (0.0, 0.0))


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
    seen: list[Dims] = []
    for dims in (first, last, mixed, *alone):
        if dims not in seen:
            seen.append(dims)
            when = f"vmap batches {_described(subject, dims)}"
            yield Way("inputs", when, partial(_batched_inputs, subject, samples, dims))
    for dims in [first] + alone[:1] * (alone[0] != first):
        when = f"vmap takes per-sample gradients, and batches {_described(subject, dims)}"
        yield Way("per-sample", when, partial(_per_sample_gradients, subject, samples, dims))


def _described(subject: Subject, dims: Dims) -> str:
    batched = [
        f"{name} in dimension {dim}" for name, dim in zip(subject.names, dims, strict=True) if dim is not None
    ]
    if len(batched) == 1:
        return f"only {batched[0]}" if len(dims) > 1 else batched[0]
    return ", ".join(batched[:MOST_SINGLED_OUT]) + " and more" * (len(batched) > MOST_SINGLED_OUT)


def _samples(subject: Subject) -> list[Sequence[Tensor]]:
    """Returns the inputs and variations of them, as different as the op's domain allows."""
    samples = [subject.tensors]
    for number in range(1, BATCH):
        for shake, shrink in _SAMPLE_SPREADS:
            tensors = shaken(subject.tensors, shake, subject.seed + number, zeros=False)
            tensors = [
                (t.detach() * (1 - number * shrink)).requires_grad_() if t.requires_grad else t
                for t in tensors
            ]
            if subject.at(tensors).runs_finitely():
                break
        samples.append(tensors)
    return samples


def _stacked(samples: Sequence[Sequence[Tensor]], dims: Dims) -> list[Tensor]:
    return [
        first
        if dim is None
        else torch.stack([sample[index].detach() for sample in samples], dim).requires_grad_(
            first.requires_grad
        )
        for index, (first, dim) in enumerate(zip(samples[0], dims, strict=True))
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
            return subject.call(
                *(dict(enumerate(tensors)) | dict(zip(subject.checked, checked, strict=True))).values()
            )

        subject.enter("forward")
        outputs, pull, *_ = torch.func.vjp(call, *(tensors[index] for index in subject.checked))
        subject.enter("backward")
        return [*outputs, *pull(tuple(given))]

    tensors = [tensor.detach() for tensor in copies_of(_stacked(samples, dims))]
    got = torch.vmap(one_sample, (dims, 0))(tensors, copies_of(cotangents))
    return subject.pair([result.detach() for result in got], loop, separate, cotangents)


def _batched_cotangents(subject: Subject) -> ResultPair | None:
    """As gradcheck's check_batched_grad and a vectorised Jacobian do."""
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
    """As gradcheck's check_batched_forward_grad does. The loop is in forward mode too."""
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
