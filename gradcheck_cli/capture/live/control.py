"""One plain forward and backward, by which a pickled copy of an op is compared with the original.

A pickle cannot carry a handle into a native library, or a patch to an imported one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch import Tensor

from gradcheck_cli.capture.live.hook import LiveCall
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.ops.sparse import as_dense
from gradcheck_cli.ops.tensors import copy_of, is_inexact, signed_like
from gradcheck_cli.ops.under_test import pull_back
from gradcheck_cli.rounding.tolerances import NOISE_MARGIN
from gradcheck_cli.torch_internals import pytree

_MOST_COMPARED = 2**16  # entries of each result, spread evenly


def plain_call(
    function: Callable[..., Any], arguments: Sequence[Any], *, twice: bool = False
) -> list[Tensor]:
    """Returns entries of the outputs and gradients at copies of the arguments; `twice` adds second order."""
    given = pytree().tree_map_only(Tensor, copy_of, arguments)
    inputs = [tensor for tensor in tensors_of(given) if tensor.requires_grad]
    outputs = [as_dense(output) for output in tensors_of(function(*given)) if is_inexact(output)]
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
            runs.append(plain_call(call.function, call.arguments))
    if relative_difference(*runs) > limit / NOISE_MARGIN:
        return None
    return replace(call, function=functools.partial(_controlled, call.function, generators, runs[0], limit))


def _controlled(
    function: Callable[..., Any], generators: bytes, original: list[Tensor], limit: float, *given: Any
) -> Any:
    restore_generators(generators)
    if relative_difference(plain_call(function, given), original) > limit:
        raise RuntimeError("this copy of the op gives other numbers than the original")
    return function(*given)
