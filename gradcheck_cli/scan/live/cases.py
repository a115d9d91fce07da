"""Turns a recorded call into one that the checks take, limited to what the model asks of the op."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gradcheck_cli.capture.live.control import with_control
from gradcheck_cli.capture.live.describing import own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.pickling import save
from gradcheck_cli.numerics.calls import attempt
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.rounding.tolerances import breach_limit
from gradcheck_cli.scan.journal import ScannedOp
from gradcheck_cli.scan.live.samples import Sample
from gradcheck_cli.scan.live.values import HostCopy
from gradcheck_cli.tape.entries import mapped, tensors_in


class _Use(NamedTuple):
    """How the model calls an op."""

    keywords: tuple[str, ...]  # of the last arguments
    dirty: frozenset[int]  # positions of arguments, as are the next three
    contiguous: frozenset[int]
    trained: frozenset[int]
    expanded: dict[int, tuple[int, ...]]
    outputs: frozenset[int]  # that get a cotangent; all, if that is not known
    strided_cotangents: bool


def _as_in_model(target: Callable[..., Any], use: _Use, *given: Any) -> tuple[Tensor, ...]:
    """Calls the op as the model does, whichever layout a check tries and whichever input it freezes.

    A scan is about this model. What the op would do with other arguments is a question for `run`.
    """
    values = list(given)
    frozen = [index for index in use.trained if not values[index].requires_grad]
    for index in frozen if len(frozen) < len(use.trained) else ():
        values[index] = values[index].detach().requires_grad_()
    for index in use.contiguous:
        values[index] = values[index].contiguous()
    for index, shape in use.expanded.items():
        values[index] = values[index].expand(shape)
    for index in use.dirty:
        values[index] = values[index].clone()
    count = len(values) - len(use.keywords)
    results = tensors_of(target(*values[:count], **dict(zip(use.keywords, values[count:], strict=True))))
    outputs = tuple(y for index, y in enumerate(results) if index in use.outputs or not use.outputs)
    for node in () if use.strided_cotangents else filter(None, {output.grad_fn for output in outputs}):
        node.register_prehook(
            lambda cotangents: tuple(u if u is None else u.contiguous() for u in cotangents)
        )
    return outputs


def live_call(sample: Sample) -> LiveCall:
    """Returns the call as a gradcheck would have it, on fresh tensors."""
    checked = {id(each) for each in sample.checked}
    # The checks vary a tensor's own entries, so one that is expanded is given to them as its base.
    expanded = {
        at: kept
        for at, kept in enumerate(sample.arguments)
        if isinstance(kept, HostCopy) and kept.is_expanded
    }
    fresh = {
        kept: (kept.base() if kept in expanded.values() else kept.fresh()).requires_grad_(id(kept) in checked)
        for kept in sample.tensors
    }
    arguments = mapped(sample.arguments, HostCopy, fresh.get)
    use = _Use(
        sample.keywords,
        sample.dirty,
        frozenset(at for at, x in enumerate(arguments) if isinstance(x, Tensor) and x.is_contiguous()),
        frozenset(at for at, x in enumerate(sample.arguments) if id(x) in checked),
        {at: kept.shape for at, kept in expanded.items()},
        frozenset(sample.op.used_outputs),
        sample.op.strided_cotangents or not sample.op.used_outputs,
    )
    function: Any = functools.partial(_as_in_model, sample.target.call, use)
    names = [name.replace(" ", "_") for name in sample.names]
    with suppress(ValueError):  # an operator may name an argument with one of Python's keywords
        function.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        )
    listed = {
        f"{name}[{at}]": tensor
        for name, value in zip(names, arguments, strict=True)
        for at, tensor in enumerate(tensors_in(value))
        if not sample.target.function and tensor is not value and tensor.requires_grad
    }
    # The model's own undefined cotangents are those of the outputs that are left out.
    return LiveCall("gradcheck", function, arguments, {"check_undefined_grad": False}, listed)


def call_alone(sample: Sample) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    """Makes the call again on fresh tensors. Returns its differentiable inputs and its used outputs."""
    call = live_call(sample)
    with sample.surroundings():
        return [tensor for tensor in call.tensors if tensor.requires_grad], call.function(*call.arguments)


def _is_importing() -> bool:
    """Whether the training runs as a module is imported, which a worker's import would do again."""
    return any(
        frame.f_code.co_filename.startswith("<frozen importlib") for frame, _ in traceback.walk_stack(None)
    )


def _save(call: LiveCall, sample: Sample, file: Path) -> Path | None:
    """Returns the file, or None if the call cannot be pickled."""
    with sample.settings.around_call():
        return None if _is_importing() or save(call, file) else file


def save_trial(sample: Sample, file: Path) -> Path | None:
    """Saves the call so that it raises where it acts otherwise than here. Returns None if it cannot tell.

    A worker imports the op afresh, and so misses a patch to a library or a setting in native code.
    """
    limit = breach_limit(sample.rounding, 0.0)
    call = attempt(lambda: with_control(live_call(sample), sample.surroundings, limit))
    sample.state.restore()
    return _save(call, sample, file) if call else None


def make_case(sample: Sample, payload: Path) -> ScannedOp:
    """Returns the case, with the call pickled to `payload` if it can be. The op must be in that state."""
    call = live_call(sample)
    dtype = own_dtype(call)
    return ScannedOp(
        ascii((sample.op.key, sample.signature, dtype, sample.settings.autocast)),
        sample.site,
        sample.describe(),
        dtype,
        str(sample.device),
        sample.size,
        _save(call, sample, payload),
        sample.op.second_order,
        notes=sample.notes,
    )
