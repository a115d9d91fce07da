"""The op beside its reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from gradcheck_cli.checks.script_parts import Case, Named, backward, differentiable
from gradcheck_cli.ops.tensors import OTHER_DRAW, gap, is_inexact, signed_like


def in_double(tensor: torch.Tensor) -> torch.Tensor:
    wide = (
        tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact(tensor) else tensor
    )
    return wide.requires_grad_(tensor.requires_grad)


def differs_from(
    case: Case,
    reference: Case,
    seed: int,
    result: str,
    entry: Sequence[int] = (),
    bound: float | None = None,
    blur: float = torch.inf,
) -> str | None:
    """`bound` is the error that rounding explains at `entry`, and `blur` a share of the whole result."""
    tensors = case.copies()
    own = case.call(tensors)
    wide = {name: in_double(tensor) for name, tensor in (reference.copies() | case.copies()).items()}
    try:
        theirs = reference.call(wide)
    except RuntimeError as error:  # it casts some tensors itself
        print(f"In float64 the reference raises {error!r}, so it runs in the op's dtype.")
        theirs = reference.call(wide := reference.copies() | case.copies())
    if any(a.shape != b.shape for a, b in zip(own, theirs, strict=False)):
        return f"the shapes are {[list(a.shape) for a in own]} and {[list(b.shape) for b in theirs]}."
    pulled = [at for at in differentiable(own) if at < len(theirs)]
    cotangents = signed_like([own[at] for at in pulled], seed + OTHER_DRAW)

    def results(outputs: Sequence[torch.Tensor], inputs: Named) -> Named:
        values = {
            f"output {at}" if len(own) > 1 else "output": o.detach().clone() for at, o in enumerate(outputs)
        }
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
        elif result in (name, "") and (share > blur or not errors.isfinite().all()):
            seen = f"the {name} is off by {share:.3g} of its size."
    return seen
