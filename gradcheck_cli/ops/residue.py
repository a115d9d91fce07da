"""Measures what an op's first calls leave behind in their process."""

from __future__ import annotations

import gc

import torch

from gradcheck_cli.isolation.warm import FindResidue, Residue
from gradcheck_cli.ops.reach import Reach
from gradcheck_cli.ops.tensors import copies_of, signed_like
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.torch_internals import gpu_bytes_in_tensors
from gradcheck_cli.torch_internals.graph import version_of
from gradcheck_cli.torch_internals.precision import Precision


def find_residue(worker: WorkerState, request: FindResidue) -> Residue:
    flat = worker.flat_op(request.point)
    before = Reach(flat.call)
    if not (worker.imports_unshared or any(kind.__module__.startswith("triton.") for kind in before.kinds)):
        return Residue(False)
    if before.is_native:
        return Residue(True, "native code, whose state cannot be seen")
    tensors, precision = copies_of(flat.tensors), Precision.now()
    versions = {key: version_of(tensor) for key, tensor in before.tensors.items()}
    held = gpu_bytes_in_tensors()
    _call(OpUnderTest(flat, worker.pulse), tensors)
    after = Reach(flat.call)
    if gpu_bytes_in_tensors() > held:
        gc.collect()
    changes = {
        "tensors on the GPU": gpu_bytes_in_tensors() > held,
        "torch's settings": Precision.now() != precision,
        "other values": _plain_values(after) != _plain_values(before),
        "other tensors": len(after.tensors) != len(before.tensors)
        or any(
            version_of(tensor) != versions.get(key, version_of(tensor))
            for key, tensor in after.tensors.items()
        ),
    }
    return Residue(True, next((what for what, has_changed in changes.items() if has_changed), None))


def _call(op: OpUnderTest, tensors: list[torch.Tensor]) -> None:
    results = op.forward(tensors)
    outputs = [results[index] for index in op.differentiable(results)]
    op.backward(outputs, [tensors[index] for index in op.checked], signed_like(outputs, 0))


def _plain_values(reach: Reach) -> str:
    return ascii(reach.constants)
