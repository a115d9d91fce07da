"""Turns a live call into plain data, and saves it for a worker."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.capture.calls import MODES_OF_OPTION, CapturedCall, Key
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.identity import identity_of
from gradcheck_cli.capture.live.parameters import left_out, trainable
from gradcheck_cli.capture.live.pickling import save
from gradcheck_cli.ops.patterns import is_sparse
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.signatures import is_function_class, positional_names
from gradcheck_cli.ops.tensors import dtype_name
from gradcheck_cli.plans.plan import SETTING_NAMES, Setting
from gradcheck_cli.results.model import Obligation
from gradcheck_cli.results.phrases import listed
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.system.frames import relative_to_cwd, user_stack
from gradcheck_cli.torch_internals import schema_of

_EXTRAS = (*MODES_OF_OPTION, "check_grad_dtypes", "gen_non_contig_grad_outputs", "fast_mode")
# These keep the description of a call to a line or two.
_MOST_SHOWN = 8
_MOST_CALLERS = 3
_VALUE_LENGTH = 40
_SEQUENCE_LENGTH = 60
_MOST_NESTED = 2


def own_dtype(call: LiveCall) -> str:
    """Returns the narrowest dtype among the checked inputs, since that one limits the check."""
    dtypes = [dtype_name(tensor.dtype) for tensor in call.tensors if tensor.requires_grad]
    return max(dtypes, key=lambda name: (format_of(name).eps, "complex" in name), default="float64")


def describe(
    call: LiveCall, key: Key, payload: Path | None, unchecked: Sequence[Obligation] | None = None
) -> CapturedCall:
    """Returns the call as plain data. Also pickles it to `payload`, if that is given and it can.

    `unchecked` is from a caller that has chosen which parameters to check.
    """
    reach = Reach(call.function, call.constants)
    setting = Setting(*(float(call.options[name]) for name in SETTING_NAMES))
    extras = [name for name in _EXTRAS if call.options.get(name)]
    if call.options.get("grad_outputs") is not None:
        extras.append("grad_outputs")
    masked = bool(call.options.get("masked"))
    everything = (*call.tensors, *reach.tensors.values())
    device = next((str(tensor.device) for tensor in everything if tensor.is_cuda), "cpu")
    stack, inputs = user_stack(), _inputs_of(call, reach)
    notes = _whereabouts(key, stack)
    if unchecked is None:
        unchecked = left_out("it is not among your check's inputs", trainable(call, reach))
    if besides := [*(slot.name for slot in call.nested), *call.parameters]:
        notes.append(f"Checked too: {listed(besides, _MOST_SHOWN)}.")
    if not torch.is_grad_enabled():
        notes.append(
            "The call was made with gradients off, as under torch.no_grad(). The diagnosis had them on."
        )
    if not call.options.get("check_backward_ad", call.options.get("check_rev_over_rev", True)):
        notes.append("The call checks forward mode alone. The backward was examined too, as its reference.")
    unpicklable = (
        save(call, payload, reach) if payload else "earlier calls have used up the space for pickles"
    )
    name, dtype = _name_of(call.function), own_dtype(call)
    return CapturedCall(
        key,
        call.stock_check,
        function=name,
        inputs=first_few(inputs),
        size=sum(tensor.numel() for tensor in call.tensors if tensor.requires_grad),
        dtype=dtype,
        device=device,
        setting=setting,
        extras=tuple(extras),
        kind=_digest(call.stock_check, stack, sorted(reach.code), dtype, device, setting, extras, masked),
        variant=_digest(inputs, reach.constants),
        notes=tuple(notes),
        payload=None if unpicklable else payload,
        unpicklable=unpicklable,
        obstacle=_obstacle(call),
        is_native=reach.is_native,
        identity=identity_of(name, call.function, call.arguments),
        masked=masked,
        unchecked=tuple(unchecked),
    )


def _whereabouts(key: Key, stack: list[str]) -> list[str]:
    """Returns a note on the lines that the call's name leaves out: the helper's own, or its callers'."""
    if key.site != stack[0]:
        return [f"The check itself is at {relative_to_cwd(stack[0])}."]
    callers = ", ".join(map(relative_to_cwd, stack[1 : 1 + _MOST_CALLERS]))
    return [f"Called from {callers}."] if callers else []


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _obstacle(call: LiveCall) -> str | None:
    """Returns why no diagnosis of the call is possible, if so."""
    if not any(tensor.requires_grad for tensor in call.tensors):
        return "No input requires grad. The inputs must be a tensor, or a tuple or list with tensors in it."
    if other := {tensor.device.type for tensor in call.tensors} - {"cpu", "cuda"}:
        return f"The probes do not run on {min(other)} devices."
    return None


def _name_of(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    if is_function_class(owner := getattr(function, "__self__", None)):
        return str(getattr(owner, "__name__", owner))
    if schema := schema_of(function):
        return str(schema.name.partition("::")[2])
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def _inputs_of(call: LiveCall, reach: Reach) -> list[str]:
    names = positional_names(call.function, len(call.arguments))
    return [
        f"{reach.parameter_names.get(id(value), name)}: {shown(value)}"
        for name, value in zip(names, call.arguments, strict=True)
    ]


def first_few(arguments: Sequence[str]) -> str:
    """Joins the descriptions of a call's arguments, and cuts a long list short."""
    return ", ".join(arguments if len(arguments) <= _MOST_SHOWN else [*arguments[:_MOST_SHOWN], "..."])


def shown(value: Any, depth: int = _MOST_NESTED) -> str:
    """Returns a few words for an argument. It calls no `repr` of the user's, which may be slow or fail."""
    if isinstance(value, Tensor):
        is_regular = not value.is_nested or value.layout != torch.strided
        layout = f"{str(value.layout).removeprefix('torch.')} " if is_sparse(value) else ""
        return f"{layout}{dtype_name(value.dtype)}{list(value.shape) if is_regular else ''}"
    if isinstance(value, int | float | complex | str | None | torch.dtype | torch.device | torch.layout):
        return repr(value)[:_VALUE_LENGTH]
    if not isinstance(value, tuple | list) or not depth:
        return type(value).__name__
    parts = [shown(part, depth - 1) for part in value[:_MOST_SHOWN]]
    while len(parts) > 1 and len(", ".join(parts)) > _SEQUENCE_LENGTH:
        parts.pop()
    inside = ", ".join(parts if len(parts) == len(value) else [*parts, "..."])
    if isinstance(value, list):
        return f"[{inside}]"
    return f"({inside},)" if len(value) == 1 else f"({inside})"
