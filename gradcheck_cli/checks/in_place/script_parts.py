"""An op's arguments before and after a call."""

from __future__ import annotations

from gradcheck_cli.checks.script_parts import Case, backward, difference, forward
from gradcheck_cli.ops.tensors import copies_of, signed_like


def overwrites(case: Case) -> str | None:
    tensors = case.copies()
    before = {name: tensor for name, tensor in case.copies().items() if tensor.requires_grad}
    outputs = forward(case, tensors)
    size, name = difference(before, tensors)
    if size:
        return f"the forward changes {name} by {size:.3g} of its size."
    cotangents = signed_like(outputs, 0)
    names = [f"the grad_output of output {at}" for at in range(len(outputs))]
    before |= dict(zip(names, copies_of(cotangents), strict=True))
    backward(outputs, tensors, cotangents)
    size, name = difference(before, tensors | dict(zip(names, cotangents, strict=True)))
    return f"the backward changes {name} by {size:.3g} of its size." if size else None
