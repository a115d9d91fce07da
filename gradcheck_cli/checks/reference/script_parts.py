"""The op beside its reference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from gradcheck_cli.checks.script_parts import Case, Named, backward, differentiable
from gradcheck_cli.ops.outputs import OutputPairing
from gradcheck_cli.ops.tensors import OTHER_DRAW, gap, is_inexact, signed_like


def in_double(tensor: torch.Tensor) -> torch.Tensor:
    wide = (
        tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact(tensor) else tensor
    )
    return wide.requires_grad_(tensor.requires_grad)


def paired(case: Case, reference: Case) -> tuple[Case, Case, OutputPairing]:
    """Returns the two with the reference's outputs in the op's order, where those have keys."""
    pairing = OutputPairing()
    if case.op is None or reference.op is None:
        return case, reference, pairing
    own = case._replace(call=partial(case.call, op=pairing.noting(case.op)))  # type: ignore[call-arg]
    return own, reference._replace(call=partial(reference.call, op=pairing.ordering(reference.op))), pairing  # type: ignore[call-arg]


def lacks_a_gradient(case: Case, reference: Case) -> str | None:
    case, reference, _ = paired(case, reference)
    pairs = zip(case.call(case.copies()), reference.call(reference.copies()), strict=False)
    detached = [
        at for at, (own, theirs) in enumerate(pairs) if theirs.requires_grad and not own.requires_grad
    ]
    return f"output {detached[0]} does not require grad, and the reference's does." if detached else None


def differs_from(
    case: Case,
    reference: Case,
    seed: int,
    result: str,
    entry: Sequence[int] = (),
    bound: float | None = None,
    relative_error: float = torch.inf,
    through: tuple[int, float] | None = None,
) -> str | None:
    """`bound` is the error that rounding explains at `entry`, and `relative_error` a share of all of it.

    `through` is the one output that gets a cotangent, and a factor on that.
    """
    case, reference, pairing = paired(case, reference)
    tensors = case.copies()
    own = case.call(tensors)
    wide = {name: in_double(tensor) for name, tensor in (reference.copies() | case.copies()).items()}
    try:
        theirs = reference.call(wide)
    except RuntimeError as error:  # it casts some tensors itself
        print(f"In float64 the reference raises {error!r}, so it runs in the op's dtype.")
        theirs = reference.call(wide := reference.copies() | case.copies())
    pairing = pairing if pairing.paths else OutputPairing.by_position(len(own), len(theirs))
    shared = [at for at in range(len(own)) if at not in pairing.lacking]
    if any(own[at].shape != theirs[at].shape for at in shared):
        return f"the shapes are {[list(a.shape) for a in own]} and {[list(b.shape) for b in theirs]}."
    pulled = [at for at in differentiable(own) if at in shared]
    cotangents = signed_like([own[at] for at in pulled], seed + OTHER_DRAW)
    if through:
        cotangents = [u * (through[1] if at == through[0] else 0) for at, u in enumerate(cotangents)]

    names = {at: pairing.name(at) for at in shared}

    def results(outputs: Sequence[torch.Tensor], inputs: Named) -> Named:
        values = {names[at]: outputs[at].detach().clone() for at in shared}
        sent = [u.to(outputs[at].dtype, copy=True) for at, u in zip(pulled, cotangents, strict=True)]
        return values | backward([outputs[at] for at in pulled], inputs, sent)

    actual, expected, seen = results(own, tensors), results(theirs, wide), None
    for name in filter(expected.__contains__, actual):
        errors = gap(actual[name], expected[name])
        share = float(errors.sum() / expected[name].abs().nan_to_num(0.0, 0.0).sum())
        print(f"The {name} is off by {share:.3g} of its size.")
        if name == result and bound is not None and errors[tuple(entry)].max() > bound:
            given, truth = (each[name][tuple(entry)].item() for each in (actual, expected))
            seen = f"the {name} is {given:.6g} at {list(entry)}, and should be {truth:.6g}."
        elif result in (name, "") and (share > relative_error or not errors.isfinite().all()):
            seen = f"the {name} is off by {share:.3g} of its size."
    return seen
