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
from gradcheck_cli.plans.bundled_kernels import KERNELS, Kernel
from gradcheck_cli.plans.cases import without_case
from gradcheck_cli.results.model import Params

_OPS: dict[str, type[KernelOp]] = {op.name: op for op in (Dcn, DcnPool, Correlation, Conv)}
_HOST_NOTE = "The kernels ran as a host build, whose blocks are shuffled so that atomics reorder as on a GPU."


def make_op(name: str, fault: str | None, params: Params) -> KernelOp:
    """The op at one choice of parameters. Raises ValueError for a choice that it cannot run."""
    return _OPS[name](_with_defaults(_kernel(name, fault), params), fault)


def open_kernel(name: str, fault: str | None) -> OpFactory:
    _kernel(name, fault)

    def make_flat_op(dtype: str, device: str, params: Params, seed: int) -> FlatOp:
        params = without_case(params)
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


def _kernel(name: str, fault: str | None) -> Kernel:
    if name not in KERNELS:
        raise ValueError(f"there is no kernel {name!r}; choose from {', '.join(KERNELS)}")
    kernel = KERNELS[name]
    if fault is not None and fault not in kernel.faults:
        raise ValueError(f"{name} has no fault {fault!r}; choose from {', '.join(kernel.faults)}")
    return kernel


def _with_defaults(kernel: Kernel, params: Params) -> Params:
    complete: Params = {name: parameter.default for name, parameter in kernel.params.items()}
    for name, value in params.items():
        if name not in kernel.params:
            raise ValueError(
                f"{kernel.name} has no parameter {name!r}; choose from {', '.join(kernel.params)}"
            )
        parameter = kernel.params[name]
        kind = type(parameter.default)
        if type(value) not in (int, kind) or not value >= parameter.minimum:
            wanted = "a whole number" if kind is int else "a number"
            raise ValueError(f"{name} must be {wanted} of at least {parameter.minimum}, not {value!r}")
        complete[name] = kind(value)
    return complete
