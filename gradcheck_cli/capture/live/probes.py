"""Answers the requests in `requests.py`, wherever the captured call is at hand."""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from gradcheck_cli.capture.live.control import plain_call
from gradcheck_cli.capture.live.factory import CapturedFactory
from gradcheck_cli.capture.live.requests import FindUses, MakeOwnCheck, MakePlainCall
from gradcheck_cli.ops.flatten import tensors_of
from gradcheck_cli.ops.reach import led_to
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.torch_internals import is_under_no_grad

_M_PERTURB = -6  # glibc's option to fill what malloc gives out and takes back


def make_own_check(worker: WorkerState, request: MakeOwnCheck) -> None:
    factory = cast(CapturedFactory, worker.factory())
    worker.pulse.enter("load")  # a whole check may take as long as a build
    factory.run_own_check(request.settings)


def make_plain_call(worker: WorkerState, request: MakePlainCall) -> bytes:
    flat = worker.flat_op(request.point)
    if request.fill is not None and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_PERTURB, request.fill)
    worker.pulse.enter("forward")
    return pickle.dumps(plain_call(flat.call, flat.tensors, twice=request.point.order == 2))


class _Reads(TorchFunctionMode):
    """Collects the tensors that are passed to torch, by id."""

    def __init__(self) -> None:
        self.tensors: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.add(tensors_of([args, kwargs]))
        return func(*args, **kwargs or {})

    def add(self, tensors: Iterable[Tensor]) -> None:
        if not is_under_no_grad():  # as a teacher's are, which is its author's choice
            self.tensors.update((id(tensor), tensor) for tensor in tensors)


def find_uses(worker: WorkerState, request: FindUses) -> tuple[list[str], list[str]]:
    """Watches what the call reads. The graph alone would miss a parameter that is wrongly cut off from it."""
    factory = cast(CapturedFactory, worker.factory())
    worker.pulse.enter("inputs")
    flat, originals, reads = factory(request.point.dtype, "", {}, 0), factory.call.parameters, _Reads()

    def watched(function: Callable[..., Any]) -> Callable[..., Tensor]:
        def call(*arguments: Any) -> Tensor:
            with register_module_forward_pre_hook(lambda each, _: reads.add(each.parameters(False))), reads:
                outputs = tensors_of(function(*arguments))
            reads.add([*outputs, *led_to(outputs, originals.values())])
            return torch.empty(0)  # the factory would refuse outputs that lead to an original

        return call

    assert flat.through
    worker.pulse.enter("forward")
    flat.through(watched)(*flat.tensors)
    reads.add(led_to(reads.tensors.values(), flat.tensors))
    stand_ins = dict(zip(map(id, factory.call.tensors), flat.tensors, strict=True))
    return (
        [name for name, tensor in originals.items() if id(stand_ins[id(tensor)]) in reads.tensors],
        [name for name, tensor in originals.items() if id(tensor) in reads.tensors],
    )


PROBES = (make_own_check, make_plain_call, find_uses)
