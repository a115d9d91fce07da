"""Finds where repeats first part ways: the aten operator, or the autograd node that holds native code."""

from __future__ import annotations

import zlib
from functools import partial
from typing import Any

import torch

from gradcheck_cli.checks.repeatability.data import FindOrigin, Origin
from gradcheck_cli.numerics.calls import CallRunner
from gradcheck_cli.ops.tensors import copies_of, dense_among
from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.torch_internals import (
    intercepting_operators,
    is_overload,
    not_intercepting,
    run_operator,
    running_node,
)

_RUNS = 12


def _digest(values: Any) -> tuple[int, ...]:
    """Returns a checksum of each tensor's bits."""
    flat = (t.detach().resolve_conj().resolve_neg().cpu().reshape(-1).clone() for t in dense_among(values))
    return tuple(zlib.crc32(tensor.view(torch.uint8).numpy().tobytes()) for tensor in flat if tensor.numel())


def _record(runner: CallRunner) -> list[tuple[Origin, tuple[int, ...]]]:
    """Makes one call, and returns a checksum of what passes each operator and each node, in order."""
    events: list[tuple[Origin, tuple[int, ...]]] = []

    def note(operator: str | None, node: str | None, values: Any, *_: Any) -> None:
        with not_intercepting():
            events.append((Origin(operator, node), _digest(values)))

    def handle(func: Any, args: Any, kwargs: Any) -> Any:
        if not is_overload(func) or func.is_view:
            return run_operator(func, args, kwargs)
        name = func.overloadpacket.__name__
        if "empty" in name:
            return run_operator(func, args, kwargs).zero_()  # so that what was there makes no difference
        # Arguments that differ while no result has were written by code that the dispatcher does not see.
        node = running.name() if (running := running_node()) else None
        note(None, node, args)
        result = run_operator(func, args, kwargs)
        note(name if func.namespace == "aten" else f"{func.namespace}::{name}", node, result)
        return result

    tensors, cotangents = runner.op.fresh_tensors(), copies_of(runner.cotangents)
    with intercepting_operators(handle):
        outputs = runner.forward(tensors)
        note(None, None, outputs)
        for node in graph_nodes(outputs):
            node.register_hook(partial(note, None, node.name()))
        runner.backward(outputs, tensors, cotangents)
    return events


def find_origin(worker: WorkerState, request: FindOrigin) -> Origin | None:
    runner = CallRunner(worker.op_at(request.point), request.point.seed)
    first = _record(runner)
    runs = (enumerate(zip(first, _record(runner), strict=False)) for _ in range(_RUNS))
    earliest = min((at for run in runs for at, (mine, theirs) in run if mine != theirs), default=None)
    return None if earliest is None else first[earliest][0]
