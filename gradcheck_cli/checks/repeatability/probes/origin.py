"""Finds where repeats first part ways: the aten operator, or the autograd node that holds native code."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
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
    run_operator,
    running_node,
)

_RUNS = 12


def _digest(values: Any) -> tuple[int, ...]:
    """Returns a checksum of each tensor's bits."""
    flat = (t.detach().resolve_conj().resolve_neg().cpu().reshape(-1).clone() for t in dense_among(values))
    return tuple(zlib.crc32(tensor.view(torch.uint8).numpy().tobytes()) for tensor in flat if tensor.numel())


def _current_node() -> str | None:
    node = running_node()
    return node.name() if node else None


@dataclass(frozen=True)
class _Event:
    origin: Origin
    digest: tuple[int, ...]


class _Recorder:
    def __init__(self) -> None:
        self.events: list[_Event] = []
        self._hooked = False

    def handle(self, func: Any, args: Any, kwargs: Any) -> Any:
        if not is_overload(func) or func.is_view or self._hooked:
            return run_operator(func, args, kwargs)
        name = func.overloadpacket.__name__
        if "empty" in name:
            return run_operator(func, args, kwargs).zero_()  # so that what was there makes no difference
        # Arguments that differ while no result has were written by code that the dispatcher does not see.
        self.events.append(_Event(Origin(None, _current_node()), _digest(args)))
        result = run_operator(func, args, kwargs)
        operator = name if func.namespace == "aten" else f"{func.namespace}::{name}"
        self.events.append(_Event(Origin(operator, _current_node()), _digest(result)))
        return result

    def note(self, node: str | None, values: Any, *_: Any) -> None:
        self._hooked = True
        self.events.append(_Event(Origin(None, node), _digest(values)))
        self._hooked = False


def _record(runner: CallRunner) -> list[_Event]:
    tensors, cotangents, recorder = runner.op.fresh_tensors(), copies_of(runner.cotangents), _Recorder()
    with intercepting_operators(recorder.handle):
        outputs = runner.forward(tensors)
        recorder.note(None, outputs)
        for node in graph_nodes(outputs):
            node.register_hook(partial(recorder.note, node.name()))
        runner.backward(outputs, tensors, cotangents)
    return recorder.events


def find_origin(worker: WorkerState, request: FindOrigin) -> Origin | None:
    runner = CallRunner(worker.op_at(request.point), request.point.seed)
    first, earliest = _record(runner), None
    for _ in range(_RUNS):
        events = _record(runner)
        for position, (mine, theirs) in enumerate(zip(first[:earliest], events, strict=False)):
            if mine != theirs:
                earliest = position
                break
    return None if earliest is None else first[earliest].origin
