"""Whether a pickled copy of an op acts like the original, where the user has made no check to compare with.

A pickle cannot carry a handle into a native library, or a patch to an imported one. So both make the same
plain forward and backward. Memory errors, races and state also differ between processes, so a difference
counts only if the original repeats its own numbers.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gradcheck_cli.capture.live.describing import own_dtype
from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.numerics.closeness import equal_up_to_rounding, relative_difference
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.ops.sparse import as_dense
from gradcheck_cli.ops.tensors import copy_of, is_inexact, signed_like
from gradcheck_cli.ops.under_test import pull_back
from gradcheck_cli.results.model import OpResult, label
from gradcheck_cli.rounding.formats import format_of
from gradcheck_cli.rounding.tolerances import NOISE_MARGIN
from gradcheck_cli.torch_internals import pytree

if TYPE_CHECKING:
    from gradcheck_cli.capture.live.errands import Answer, Errands

_MOST_COMPARED = 2**16  # entries of each result, spread evenly
_DEATHS = ("memory/crash", "error/exception")  # a signal, or a library that calls exit
_M_PERTURB = -6  # glibc's option to fill what malloc gives out and takes back
_FILLS = (0x40, 0xBF)  # as floats, either and its complement are of ordinary size and opposite sign
_UNCONFIRMED = (
    "This was found on a pickled copy of your function. It could not be confirmed on the original, since "
    "that takes a fork, and CUDA had started or the time was up. If the function holds a handle into a "
    "native library, the copy may be at fault: gradcheck-doctor watch and pytest --gradcheck-doctor can tell."
)


def _plain_call(run: Callable[[], Any], inputs: Sequence[Tensor], *, twice: bool = False) -> list[Tensor]:
    """Returns entries of one call's outputs and gradients, and with `twice` of its second derivatives."""
    outputs = [as_dense(output) for output in tensors_of(run()) if is_inexact(output)]
    outputs = [output for output in outputs if output.requires_grad] or outputs
    values = list(map(_entries, outputs))  # the backward may overwrite them
    gradients = pull_back(outputs, inputs, signed_like(outputs, 0), create_graph=twice)
    second = pull_back(gradients, inputs, signed_like(gradients, 1)) if twice else []
    return [*values, *map(_entries, (*gradients, *second))]


def _entries(tensor: Tensor) -> Tensor:
    flat = tensor.detach().to_dense().flatten()
    # An odd stride visits every column of a row whose length is a power of two.
    return flat[:: len(flat) // _MOST_COMPARED | 1].to("cpu", copy=True)


def with_control(
    call: LiveCall, surroundings: Callable[[], AbstractContextManager[None]], limit: float
) -> LiveCall | None:
    """Returns the call, made to raise in any process where its results are over `limit` off this one's.

    It calls the op twice, each time inside `surroundings`, and returns None if those two calls differ.
    """
    runs = []
    for _ in range(2):
        with surroundings():
            generators = save_generators()
            runs.append(_call_on_copies(call.function, call.arguments))
    if relative_difference(*runs) > limit / NOISE_MARGIN:
        return None
    return replace(call, function=functools.partial(_controlled, call.function, generators, runs[0], limit))


def _call_on_copies(function: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Tensor]:
    given = pytree().tree_map_only(Tensor, copy_of, arguments)
    return _plain_call(lambda: function(*given), [each for each in tensors_of(given) if each.requires_grad])


def _controlled(
    function: Callable[..., Any], generators: bytes, original: list[Tensor], limit: float, *given: Any
) -> Any:
    restore_generators(generators)
    if relative_difference(_call_on_copies(function, given), original) > limit:
        raise RuntimeError("this copy of the op gives other numbers than the original")
    return function(*given)


def confirmed(errands: Errands, call: LiveCall, result: OpResult) -> OpResult | None:
    """Returns a copy's result if the original bears it out, or with a note if that cannot be tried.

    Returns None if the copy does not count. Only a crash or a wrong gradient is put to this test.
    """
    died = label(result) in _DEATHS
    if not died and result.verdict != "wrong-gradient":
        return result
    inputs = [tensor for tensor in call.tensors if tensor.requires_grad]
    unconfirmed = replace(result, notes=[*result.notes, _UNCONFIRMED])

    def plain(way: Callable[..., Answer], fill: int | None = None) -> Answer:
        return way(call, functools.partial(_repeatably, call.stock_check == "gradgradcheck", fill), inputs)

    def alike(first: Answer, second: Answer) -> bool:
        return first.ending == second.ending and equal_up_to_rounding(
            first.value or [], second.value or [], format_of(own_dtype(call))
        )

    copy = plain(errands.on_copy, _FILLS[0])
    if copy.ending == "hung":
        return unconfirmed
    if copy.ending != ("died" if died else "done"):
        return result  # it takes more than a plain call on one thread
    original = plain(errands.in_fork, _FILLS[0])
    again = functools.partial(plain, errands.in_fork, _FILLS[1])
    if original.ending == "refused" and not died:
        again = functools.partial(plain, errands.here)
        original = again()
    if original.ending in ("refused", "hung"):
        return unconfirmed
    if original.ending == "died" or alike(copy, original):
        return result
    return None if alike(original, again()) and alike(copy, plain(errands.on_copy, _FILLS[1])) else result


def _repeatably(twice: bool, fill: int | None, run: Callable[[], Any], inputs: list[Tensor]) -> list[Tensor]:
    """Makes the plain call on one thread. With `fill` in new memory, unwritten bytes cannot agree by luck."""
    torch.set_num_threads(1)
    if fill is not None and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_PERTURB, fill)
    return _plain_call(run, inputs, twice=twice)
