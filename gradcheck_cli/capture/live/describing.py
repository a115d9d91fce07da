"""Turns a live call into plain data, and saves it for a worker."""

from __future__ import annotations

import functools
import hashlib
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.capture.calls import CapturedCall, Key, relative_to_cwd
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.capture.live.reach import Reach
from gradcheck_cli.capture.live.shipping import pack
from gradcheck_cli.capture.live.stack import user_stack
from gradcheck_cli.formats import format_of
from gradcheck_cli.ops.signatures import is_function_class, positional_names
from gradcheck_cli.ops.tensors import dtype_name
from gradcheck_cli.plan import SETTING_NAMES, Setting
from gradcheck_cli.torch_internals import schema_of

_EXTRAS = (
    "check_forward_ad",
    "check_fwd_over_rev",
    "check_batched_grad",
    "check_batched_forward_grad",
    "check_grad_dtypes",
    "gen_non_contig_grad_outputs",
    "masked",
    "fast_mode",
)
# These keep the description of a call to a line or two.
_MOST_SHOWN = 8
_MOST_CALLERS = 3
_VALUE_LENGTH = 40
_REASON_LENGTH = 200


def own_dtype(call: LiveCall) -> str:
    """Returns the narrowest dtype among the checked inputs, since that one limits the check."""
    dtypes = [dtype_name(tensor.dtype) for tensor in call.tensors if tensor.requires_grad]
    return max(dtypes, key=lambda name: (format_of(name).eps, "complex" in name), default="float64")


def describe(call: LiveCall, key: Key, payload: Path | None) -> CapturedCall:
    """Returns the call as plain data. Also pickles it to `payload`, if that is given and it can."""
    reach = Reach(call.function, [value for value in call.arguments if not isinstance(value, Tensor)])
    setting = Setting(*(float(call.options[name]) for name in SETTING_NAMES))
    extras = [name for name in _EXTRAS if call.options.get(name)]
    if call.options.get("grad_outputs") is not None:
        extras.append("grad_outputs")
    everything = (*call.tensors, *reach.tensors.values())
    device = next((str(tensor.device) for tensor in everything if tensor.is_cuda), "cpu")
    stack, inputs = user_stack(), _inputs_of(call, reach)
    notes = (
        [f"Called from {', '.join(map(relative_to_cwd, stack[1 : 1 + _MOST_CALLERS]))}."] if stack[1:] else []
    )
    if not torch.is_grad_enabled():
        notes.append(
            "The call was made with gradients off, as under torch.no_grad(). The probes had them on."
        )
    unpicklable = _save(call, reach, payload) if payload else "the earlier calls took all the room for that"
    return CapturedCall(
        key,
        call.stock_check,
        _name_of(call.function),
        ", ".join(inputs[:_MOST_SHOWN] + ["..."] * (len(inputs) > _MOST_SHOWN)),
        sum(tensor.numel() for tensor in call.tensors if tensor.requires_grad),
        own_dtype(call),
        device,
        setting,
        tuple(extras),
        _digest(call.stock_check, stack, sorted(reach.code), own_dtype(call), device, setting, extras),
        _digest(inputs, reach.constants),
        tuple(notes),
        None if unpicklable else payload,
        unpicklable,
        _obstacle(call),
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _save(call: LiveCall, reach: Reach, payload: Path) -> str | None:
    """Pickles the call to `payload`. Returns the reason if it could not."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            payload.write_bytes(pack(call, reach))
    except Exception as error:
        return (str(error) or type(error).__name__).partition("\n")[0].partition(". ")[0][:_REASON_LENGTH]
    return None


def _obstacle(call: LiveCall) -> str | None:
    if not any(tensor.requires_grad for tensor in call.tensors):
        return "No input requires grad. The inputs must be a tensor, or a tuple or list with tensors in it."
    if not call.options.get("check_backward_ad", call.options.get("check_rev_over_rev", True)):
        return "The call checks forward mode alone, and the probes examine the backward."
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
    def shown(value: Any) -> str:
        if isinstance(value, Tensor):
            is_regular = not value.is_nested or value.layout != torch.strided
            return f"{dtype_name(value.dtype)}{list(value.shape) if is_regular else ''}"
        return (
            repr(value)[:_VALUE_LENGTH]
            if isinstance(value, int | float | str | None)
            else type(value).__name__
        )

    names = positional_names(call.function, len(call.arguments))
    return [
        f"{reach.parameter_names.get(id(value), name)}: {shown(value)}"
        for name, value in zip(names, call.arguments, strict=True)
    ]
