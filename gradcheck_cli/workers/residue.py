"""Measures what an op's first calls leave behind in their process."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.isolation.gpu_workers import FindResidue, Residue
from gradcheck_cli.numerics.closeness import equal_up_to_rounding
from gradcheck_cli.ops.autotune import compiling_side_by_side
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.holders import LIBRARIES
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.tensors import as_real, copy_of, signed_like
from gradcheck_cli.ops.under_test import OpUnderTest, graph_nodes
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.torch_internals import COMPILER, REGISTERING_MODULES, gpu_bytes_in_tensors, python_backward
from gradcheck_cli.torch_internals.precision import Precision

_CUSTOM_OPS = tuple(name for name in REGISTERING_MODULES if not name.startswith(COMPILER))


def find_residue(worker: WorkerState, request: FindResidue) -> Residue:
    flat = worker.flat_op(request.point)
    before = Reach(flat.call)
    homes = {kind.__module__ for kind in before.kinds}
    if not (worker.imports_unshared or any(home.startswith("triton.") for home in homes)):
        return Residue(False)
    if before.is_native or any(home.startswith(_CUSTOM_OPS) for home in homes):
        return Residue(True, "native code or a registered operator, whose state cannot be seen")
    op, backwards = OpUnderTest(flat, worker.pulse), set[Callable[..., Any]]()
    # A module keeps the parameters that it was last called with, so those exist beforehand.
    given = op.fresh_tensors()
    values, settings, held = _values(before), _settings(), gpu_bytes_in_tensors()
    # A GPU's own thread for the backward may hold on to its tensors for a moment after it returns.
    with compiling_side_by_side(worker.pulse), torch.autograd.set_multithreading_enabled(False):
        # An autotuner runs its kernel many times in the first call, which spoils a result that it adds to.
        repeats = equal_up_to_rounding(_call(op, given, backwards), _call(op, given, backwards))
    if gpu_bytes_in_tensors() > held:
        gc.collect()
    after = Reach(flat.call)
    changes = {
        "something that changes the second call's results": not repeats,
        "tensors on the GPU": gpu_bytes_in_tensors() > held,
        "torch's settings": _settings() != settings,
        "other values": _values(after) != values,
        "other functions": any(
            after.bindings.get(name, old) is not old for name, old in before.bindings.items() if callable(old)
        ),
        "a Function that it finds only as it runs": not Reach(*backwards).code <= before.code,
    }
    return Residue(True, next((what for what, has_changed in changes.items() if has_changed), None))


def _call(op: OpUnderTest, given: list[Tensor], backwards: set[Callable[..., Any]]) -> list[Tensor]:
    """Returns the outputs and gradients of one call, and adds its Functions' backwards to the set."""
    seed_generators(0)
    tensors = [
        t if slot.argument is None else copy_of(t) for t, slot in zip(given, op.flat.slots, strict=True)
    ]
    results = op.forward(tensors)
    outputs = [results[index] for index in op.differentiable(results)]
    for backward in filter(None, map(python_backward, graph_nodes(outputs))):
        if backward.__module__.partition(".")[0] not in LIBRARIES:
            backwards.add(backward)
    values = [output.detach().clone() for output in outputs]
    gradients = op.backward(outputs, [tensors[index] for index in op.checked], signed_like(outputs, 0))
    return [*values, *(gradient.detach().clone() for gradient in gradients)]


def _settings() -> object:
    switches = torch.is_grad_enabled, torch.is_anomaly_enabled, torch.are_deterministic_algorithms_enabled
    return Precision.now(), torch.get_default_dtype(), [is_on() for is_on in switches]


def _values(reach: Reach) -> tuple[str, set[str]]:
    """Returns the reached numbers and strings, and each tensor's sum. A kernel's write bumps no version."""
    sums = (as_real(tensor.detach()).double().nansum() for tensor in reach.tensors.values())
    return ascii(reach.constants), {float(total).hex() for total in sums}
