"""The ops that ship with the tool; `bundled_kernels` lists their parameters and faults."""

from __future__ import annotations

import torch

from gradcheck_cli.ops.bundled.conv import Conv
from gradcheck_cli.ops.bundled.correlation import Correlation
from gradcheck_cli.ops.bundled.dcn import Dcn
from gradcheck_cli.ops.bundled.dcn_pool import DcnPool
from gradcheck_cli.ops.bundled.op import KernelOp
from gradcheck_cli.ops.flat_op import FlatOp, OpFactory, Slot
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.plans.bundled_kernels import KERNELS
from gradcheck_cli.results.model import Params

_OPS: dict[str, type[KernelOp]] = {op.name: op for op in (Dcn, DcnPool, Correlation, Conv)}
_HOST_NOTE = "The kernels ran as a host build, whose blocks are shuffled so that atomics reorder as on a GPU."


def make_op(name: str, fault: str | None, params: Params) -> KernelOp:
    """The op at one choice of parameters, which a spec's reader has checked one by one.

    Raises ValueError for a combination that it cannot run.
    """
    known = KERNELS[name].params.items()
    return _OPS[name]({key: type(each.default)(params.get(key, each.default)) for key, each in known}, fault)


def open_kernel(name: str, fault: str | None) -> OpFactory:
    def make_flat_op(dtype: str, device: str, params: Params, seed: int) -> FlatOp:
        op = make_op(name, fault, params)
        seed_generators(seed)
        tensors = tuple(
            drawn.to(device, getattr(torch, dtype)).requires_grad_(input_name not in op.constants)
            for input_name, drawn in zip(op.input_shapes, op.draw_inputs(), strict=True)
        )
        op.prepare(tensors[0])
        return FlatOp(
            call=lambda *inputs: (op(*inputs),),
            tensors=tensors,
            slots=tuple(Slot(input_name, index) for index, input_name in enumerate(op.input_shapes)),
            notes=() if tensors[0].is_cuda else (_HOST_NOTE,),
        )

    return make_flat_op
