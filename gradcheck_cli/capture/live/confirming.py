"""Tries the user's own objects before their pickled copy is allowed to convict them.

A handle into a native library can make the copy crash or compute something else. But memory errors, races
and state also differ between processes, so only a difference that repeats on both sides counts.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.capture.live.describing import own_dtype
from gradcheck_cli.capture.live.errands import Answer, Errands
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.numerics.closeness import equal_up_to_rounding
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.sparse import as_dense
from gradcheck_cli.ops.tensors import is_inexact, signed_like
from gradcheck_cli.ops.under_test import pull_back
from gradcheck_cli.results.model import OpResult, label
from gradcheck_cli.rounding.formats import format_of

_DEATHS = ("memory/crash", "error/exception")  # a signal, or a library that calls exit
_M_PERTURB = -6  # glibc's option to fill what malloc gives out and takes back
_FILLS = (0x40, 0xBF)  # as floats, either and its complement are of ordinary size and opposite sign
_UNCONFIRMED = (
    "This was found on a pickled copy, and could not be confirmed on your own objects in a forked process, "
    "as once CUDA has started or time has run out. If the function holds a handle into a native library, the "
    "copy may be at fault: gradcheck-doctor watch and pytest --gradcheck-doctor can tell."
)


def confirmed(errands: Errands, call: LiveCall, result: OpResult) -> OpResult | None:
    """Returns the copy's result, with a note if it is in doubt, or None if the copy does not count."""
    died = label(result) in _DEATHS
    if not died and result.verdict != "wrong-gradient":
        return result
    inputs = [tensor for tensor in call.tensors if tensor.requires_grad]

    def plain(way: Callable[..., Answer], fill: int | None = None) -> Answer:
        return way(call, functools.partial(_plain_call, call.stock_check == "gradgradcheck", fill), inputs)

    def alike(first: Answer, second: Answer) -> bool:
        return first.ending == second.ending and equal_up_to_rounding(
            first.value or [], second.value or [], format_of(own_dtype(call))
        )

    copy = plain(errands.on_copy, _FILLS[0])
    if copy.ending == "hung":
        return replace(result, notes=[*result.notes, _UNCONFIRMED])
    if copy.ending != ("died" if died else "done"):
        return result  # it takes more than a plain call on one thread
    original = plain(errands.in_child, _FILLS[0])
    again = functools.partial(plain, errands.in_child, _FILLS[1])
    if original.ending == "refused" and not died:
        again = functools.partial(plain, errands.here)
        original = again()
    if original.ending in ("refused", "hung"):
        return replace(result, notes=[*result.notes, _UNCONFIRMED])
    if original.ending == "died" or alike(copy, original):
        return result
    return None if alike(original, again()) and alike(copy, plain(errands.on_copy, _FILLS[1])) else result


def _plain_call(twice: bool, fill: int | None, call: Callable[[], Any], inputs: list[Tensor]) -> list[Tensor]:
    """Returns the outputs and gradients of a call on one thread, and if `twice` the second derivatives.

    With a `fill` in malloc's memory, a result that depends on unwritten memory does not repeat by luck.
    """
    torch.set_num_threads(1)
    if fill is not None and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_PERTURB, fill)
    outputs = [as_dense(output) for output in tensors_of(call()) if is_inexact(output)]
    outputs = [output for output in outputs if output.requires_grad] or outputs
    gradients = pull_back(outputs, inputs, signed_like(outputs, 0), create_graph=twice)
    second = pull_back(gradients, inputs, signed_like(gradients, 1)) if twice else []
    return [tensor.detach().to_dense().cpu() for tensor in (*outputs, *gradients, *second)]
