"""Turns a recorded call into one that the checks take, limited to what the model asks of the op."""

from __future__ import annotations

import functools
import hashlib
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gradcheck_cli.capture.live.describing import own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.pickling import pack
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.generators import restore_generators
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.tensors import copy_of, signed_like
from gradcheck_cli.ops.under_test import pull_back
from gradcheck_cli.rounding.tolerances import FEW, breach_limit
from gradcheck_cli.scan.journal import ScannedOp
from gradcheck_cli.scan.live.samples import Sample, call_with, tried
from gradcheck_cli.scan.live.values import Kept, excerpt, map_tensors, tensors_in


class _Use(NamedTuple):
    keywords: tuple[str, ...]
    dirty: frozenset[int]
    contiguous: frozenset[int]  # positions of arguments, as are the next two
    trained: frozenset[int]
    expanded: dict[int, tuple[int, ...]]
    outputs: frozenset[int]  # that get a cotangent; all, if that is not known
    strided_cotangents: bool


def _dense(cotangents: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if u is None else u.contiguous() for u in cotangents)


def _as_in_model(target: Callable[..., Any], use: _Use, *given: Any) -> tuple[Tensor, ...]:
    """Calls the op as the model does, whichever layout a probe tries and whichever input it freezes.

    A scan is about this model. What the op would do with other arguments is a question for `run`.
    """
    values = list(given)
    is_training = any(values[index].requires_grad for index in use.trained)
    for index in use.trained if is_training else ():
        values[index] = (
            values[index] if values[index].requires_grad else values[index].detach().requires_grad_()
        )
    for index in use.contiguous:
        values[index] = values[index].contiguous()
    for index, shape in use.expanded.items():
        values[index] = values[index].expand(shape)
    results = tensors_of(call_with(target, use.keywords, use.dirty, values))
    outputs = tuple(y for index, y in enumerate(results) if index in use.outputs or not use.outputs)
    for node in () if use.strided_cotangents else {output.grad_fn for output in outputs}:
        if node is not None:
            node.register_prehook(_dense)
    return outputs


def live_call(sample: Sample) -> LiveCall:
    """Returns the call as a gradcheck would have it, on fresh tensors."""
    checked = {id(each) for each in sample.checked}
    direct = {index: value for index, value in enumerate(sample.arguments) if isinstance(value, Kept)}
    expanded = {index: kept.shape for index, kept in direct.items() if kept.is_expanded}
    bases = {id(direct[index]) for index in expanded}
    fresh = {
        id(kept): (kept.base() if id(kept) in bases else kept.fresh()).requires_grad_(id(kept) in checked)
        for kept in sample.tensors
    }
    arguments = map_tensors(sample.arguments, lambda kept: fresh[id(kept)], Kept)
    use = _Use(
        sample.keywords,
        sample.dirty,
        frozenset(
            at for at, value in enumerate(arguments) if isinstance(value, Tensor) and value.is_contiguous()
        ),
        frozenset(at for at, value in enumerate(sample.arguments) if id(value) in checked),
        expanded,
        frozenset(sample.op.used_outputs),
        sample.op.strided_cotangents or not sample.op.used_outputs,
    )
    function: Any = functools.partial(_as_in_model, sample.target, use)
    names = [name.replace(" ", "_") for name in sample.names]
    with suppress(ValueError):  # an operator may name an argument with one of Python's keywords
        function.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        )
    listed = {
        f"{name}[{at}]": tensor
        for name, value in zip(names, arguments, strict=True)
        for at, tensor in enumerate(tensors_in(value))
        if sample.op.tracks_lists and tensor is not value and tensor.requires_grad
    }
    # The model's own undefined cotangents are those of the outputs that are left out.
    return LiveCall("gradcheck", function, arguments, {"check_undefined_grad": False}, listed)


def _is_importing() -> bool:
    """Whether the training runs as a module is imported, which a worker's import would do again."""
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _save(call: LiveCall, sample: Sample, file: Path) -> Path | None:
    """Returns the file, or None if the call cannot be pickled."""
    with suppress(Exception), warnings.catch_warnings(), sample.ambient.around_call():
        warnings.simplefilter("ignore")
        if not _is_importing():
            file.write_bytes(pack(call, Reach(call.function, call.constants), file.parent))
            return file
    return None


def _fingerprint(function: Callable[..., Any], generators: bytes, arguments: Sequence[Any]) -> list[Tensor]:
    """Returns some of the outputs and gradients of one call."""
    given = map_tensors(tuple(arguments), copy_of)
    inputs = [tensor for tensor in tensors_in(given) if tensor.requires_grad]
    restore_generators(generators)
    outputs = [output for output in function(*given) if output.requires_grad]
    values = [excerpt(output).cpu() for output in outputs]
    return values + [excerpt(g).cpu() for g in pull_back(outputs, inputs, signed_like(outputs, 0))]


def _as_original(
    function: Callable[..., Any], generators: bytes, original: list[Tensor], limit: float, *given: Any
) -> Any:
    if relative_difference(_fingerprint(function, generators, given), original) > limit:
        raise RuntimeError("this copy of the op gives other numbers than the script's")
    return function(*given)


def save_trial(sample: Sample, file: Path) -> Path | None:
    """Saves the call so that it raises where it acts otherwise than here. Returns None if it cannot tell.

    A worker imports the op afresh, and so misses a patch to a library or a setting in native code.
    """
    call, limit = live_call(sample), breach_limit(sample.rounding, 0.0)

    def measure() -> list[Tensor]:
        with sample.surroundings():
            return _fingerprint(call.function, sample.generators, call.arguments)

    original = tried(measure, list[Tensor]())
    if not original or relative_difference(original, tried(measure, original)) > limit / FEW:
        return None
    sample.state.restore()
    function = functools.partial(_as_original, call.function, sample.generators, original, limit)
    return _save(replace(call, function=function), sample, file)


def make_case(sample: Sample, signature: object, payload: Path) -> ScannedOp:
    """Returns the case, with the call pickled to `payload` if it can be. The op must be in that state."""
    call = live_call(sample)
    dtype = own_dtype(call)
    return ScannedOp(
        hashlib.sha256(
            ascii((sample.op.key, signature, dtype, sample.ambient.autocast)).encode()
        ).hexdigest(),
        sample.site,
        sample.describe(),
        dtype,
        str(sample.device),
        sample.size,
        _save(call, sample, payload),
        sample.op.second_order,
        notes=sample.notes,
    )
