"""Forward mode. A tangent Jv is right if u·(Jv) equals the backward's (uJ)·v for every cotangent u."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradcheck_cli.checks.modes.ways.base import ResultPair, Subject, Way, with_replaced
from gradcheck_cli.ops.tensors import OTHER_DRAW, as_real, copies_of, signed_like

Tangents = dict[int, Tensor]  # by the position of their input
Pushed = tuple[Sequence[Tensor], Sequence[Tensor]]  # outputs, and their tangents
MOST_SINGLED_OUT = 4  # inputs that get a way to themselves
_ULPS_OF_A_SUM = 100  # that a sound jvp and backward may differ by, before a wrong entry is sought
_WORTH_A_SEARCH = 2**-9  # relative; in 16 bits, a wrong entry may move the sum no more than rounding does


def forward_ways(subject: Subject) -> Iterator[Way]:
    checked = subject.checked
    subsets = [[index] for index in checked[:MOST_SINGLED_OUT]]
    subsets += [checked] if len(checked) > 1 else []
    routes = [("dual", "as a dual tensor", by_dual_tensors), ("func.jvp", "from torch.func.jvp", by_func_jvp)]
    # A backward calls autograd itself, which torch.func does not allow.
    for name, how, push in routes[: 2 if subject.order == 1 else 1]:
        for subset in subsets:
            whom = subject.names[subset[0]] if len(subset) == 1 else "every input"
            attempt = partial(tangent_pair, subject, subset, push)
            yield Way(name, f"{whom} gets a tangent {how}", attempt, arguments={"subset": subset})


def _primals(subject: Subject) -> list[Tensor]:
    """Returns inputs that require no grad, so that forward mode alone is at work."""
    return [tensor.detach() for tensor in copies_of(subject.tensors)]


def by_dual_tensors(subject: Subject, tangents: Tangents) -> Pushed:
    tensors = _primals(subject) if subject.order == 1 else copies_of(subject.tensors)
    with forward_ad.dual_level():
        duals = [
            forward_ad.make_dual(_own_elements(tensor), tangents[index].clone())
            if index in tangents
            else tensor
            for index, tensor in enumerate(tensors)
        ]
        outputs = [forward_ad.unpack_dual(output) for output in subject.pinning(subject.call)(*duals)]
        return (
            [value.clone() for value, _ in outputs],
            [torch.zeros_like(value) if tangent is None else tangent.clone() for value, tangent in outputs],
        )


def by_func_jvp(subject: Subject, tangents: Tangents) -> Pushed:
    tensors = _primals(subject)

    def call(*moving: Tensor) -> Sequence[Tensor]:
        return subject.pinning(subject.call)(*with_replaced(tensors, tangents, moving))

    primals = tuple(_own_elements(tensors[index]) for index in tangents)
    pushed = torch.func.jvp(call, primals, tuple(copies_of(list(tangents.values()))))
    return pushed[0], pushed[1]


def _own_elements(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a dense copy if it is expanded. A tangent takes its primal's strides."""
    return tensor.contiguous() if 0 in tensor.stride() else tensor


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_real(tensor.detach()).double().flatten() for tensor in tensors])


def _as_tensors(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = vector.split([as_real(tensor).numel() for tensor in like])
    shaped = [part.reshape(as_real(t).shape).clone() for part, t in zip(parts, like, strict=True)]
    return [
        (torch.view_as_complex(part) if t.is_complex() else part).to(t.dtype)
        for part, t in zip(shaped, like, strict=True)
    ]


def tangent_pair(
    subject: Subject, subset: list[int], push: Callable[[Subject, Tangents], Pushed]
) -> ResultPair:
    """Returns the outputs and the tangent's worst entry, beside that row of the backward's Jacobian."""
    drawn = signed_like([subject.tensors[index] for index in subset], subject.seed + OTHER_DRAW)
    like, v = subject.cotangents, _as_vector(drawn)
    eager = partial(subject.run, subject.pinning(subject.call), eager=True)
    subject.enter("forward")
    outputs, tangents = push(subject, dict(zip(subset, drawn, strict=True)))
    subject.enter("eager")

    def terms_of(results: list[Tensor]) -> Tensor:
        return _as_vector([results[len(like) + subject.checked.index(index)] for index in subset]) * v

    def pulled(u: Tensor) -> Tensor:
        return terms_of(eager(subject.tensors, _as_tensors(u, like)))

    def outputs_and_entry(tensors: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        results = eager(tensors, cotangents)
        return [*results[: len(like)], terms_of(results).sum()]

    got = [output.detach() for output in outputs]
    only_outputs = ResultPair(got, lambda *given: eager(*given)[: len(like)], subject.tensors, like, [])
    if [output.shape for output in got] != [u.shape for u in like]:
        return only_outputs
    pushed = _as_vector(tangents).where(_as_vector(got).isfinite(), 0.0)
    u = _as_vector(like).where(_as_vector(got).isfinite(), 0.0)
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (*like, *drawn))
    entry = _worst_entry(u, pushed, pulled, min(_ULPS_OF_A_SUM * eps, _WORTH_A_SEARCH))
    if entry is None:
        return only_outputs
    one_hot = torch.zeros_like(u).index_fill_(0, u.new_tensor([entry], dtype=torch.long), 1.0)
    cotangents = _as_tensors(one_hot, like)
    at = next(at for at, cotangent in enumerate(cotangents) if cotangent.any())
    element = cotangents[at].nonzero()[0].tolist() or ""
    name = f"the tangent of {f'output {subject.kept[at]}' if len(like) > 1 else 'output'}{element}"
    derivatives = [(name, subset[0] if len(subset) == 1 else None)]
    terms = float(pulled(one_hot).norm())
    return ResultPair(
        [*got, pushed[entry]], outputs_and_entry, subject.tensors, cotangents, derivatives, terms
    )


def _worst_entry(
    u: Tensor, pushed: Tensor, pulled: Callable[[Tensor], Tensor], rounding: float
) -> int | None:
    """Returns the entry of a tangent that disagrees with the backward, found by halving the cotangent."""
    if not pushed.isfinite().all():
        return int((~pushed.isfinite()).nonzero()[0])
    terms = pulled(u)
    error = float(u @ pushed - terms.sum())
    if not abs(error) > rounding * float((u * pushed).norm() + terms.norm()):
        return None
    start, end = 0, len(u)
    while end - start > 1:
        middle, half = (start + end) // 2, torch.zeros_like(u)
        half[start:middle] = u[start:middle]
        in_half = float(half @ pushed - pulled(half).sum())
        if abs(in_half) >= abs(error - in_half):
            end, error = middle, in_half
        else:
            start, error = middle, error - in_half
    return start
