"""What the bundled ops share: checking their inputs, launching their kernels, and joining autograd."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gradcheck_cli.build.gpu import GpuModule
from gradcheck_cli.build.host import HostModule
from gradcheck_cli.build.launch import Launcher, pack_shape
from gradcheck_cli.results.model import Params
from gradcheck_cli.system.environment import KERNELS_DIR

Gradients = tuple[Tensor | None, ...]

_C_TYPES = {torch.float32: "float", torch.float64: "double"}


class KernelOp(ABC):
    """One op at one choice of parameters. Calling it runs the kernels under autograd, at any batch size."""

    name: ClassVar[str]  # its source is kernels/<name>.cu
    constants: ClassVar[tuple[str, ...]] = ()  # inputs that have no gradient
    python_only: ClassVar[tuple[str, ...]] = ()  # params that are no field of the source's `Shape`
    input_shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def __init__(self, params: Params, fault: str | None) -> None:
        """Takes every param of the kernel, in the order of `bundled_kernels`."""
        self.params = SimpleNamespace(**params)
        self.fault = fault

    def draw_inputs(self) -> tuple[Tensor, ...]:
        """Random inputs, in float64 on the CPU so that a seed means one point for every dtype and device."""
        return tuple(map(normal, self.input_shapes.values()))

    @abstractmethod
    def reference(self, *inputs: Tensor) -> Tensor:
        """The same function in plain torch."""

    @abstractmethod
    def forward(self, *inputs: Tensor) -> Tensor:
        """Runs the forward kernels on dense inputs."""

    @abstractmethod
    def backward(self, grad_out: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
        """Runs the backward kernels on dense inputs, and a cotangent of any layout."""

    @abstractmethod
    def double_backward(
        self, grad_out: Tensor, inputs: Sequence[Tensor], tangents: Gradients, needs: Sequence[bool]
    ) -> Gradients:
        """The gradients of Σ tangent·backward(...): by `grad_out`, then by each input that `needs` one."""

    def __call__(self, *inputs: Tensor) -> Tensor:
        if inputs[0].dim() and len(inputs[0]) != self.params.batch:
            return type(self)({**vars(self.params), "batch": len(inputs[0])}, self.fault)(*inputs)
        dtype, device = inputs[0].dtype, inputs[0].device
        # The kernels see bare addresses, so a mismatch here would be a stray access there.
        for (name, shape), tensor in zip(self.input_shapes.items(), inputs, strict=True):
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
                raise ValueError(
                    f"{self.name} expects {name} to be {shape} {dtype} on {device}, "
                    f"not {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
                )
        output: Tensor = _Forward.apply(self, *inputs)
        return output

    def prepare(self, like: Tensor) -> None:
        """Builds the kernels now, so that no call has to wait for the compiler."""
        _module(self.name, self.fault, like.dtype, like.device)

    def set_shape(self, *derived: int) -> None:
        """Packs the source's `Shape`, whose fields are the params and then the sizes derived from them."""
        fields = [value for name, value in vars(self.params).items() if name not in self.python_only]
        self._shape = pack_shape([*fields, *derived])

    def launch(self, kernel: str, threads: int, *buffers: Tensor | None) -> None:
        like = next(buffer for buffer in buffers if buffer is not None)
        launcher = _launcher(self.name, self.fault, like.dtype, like.device, kernel)
        launcher(threads, [0 if buffer is None else buffer.data_ptr() for buffer in buffers], self._shape)


def count_outputs(size: int, kernel_size: int, stride: int, pad: int, dilation: int) -> int:
    """How many outputs a convolution has along one axis. Raises ValueError if it has none."""
    reach = dilation * (kernel_size - 1) + 1
    if reach > size + 2 * pad:
        raise ValueError(
            f"the output is empty: the kernel spans {reach}, the padded input only {size + 2 * pad}"
        )
    return (size + 2 * pad - reach) // stride + 1


def uniform(shape: Sequence[int]) -> Tensor:
    return torch.rand(shape, dtype=torch.float64, device="cpu")


def normal(shape: Sequence[int]) -> Tensor:
    return torch.randn(shape, dtype=torch.float64, device="cpu")


@functools.cache
def _module(name: str, fault: str | None, dtype: torch.dtype, device: torch.device) -> GpuModule | HostModule:
    if dtype not in _C_TYPES:
        raise NotImplementedError(f"{name} is not implemented for {dtype}")
    flags = [f"-DREAL={_C_TYPES[dtype]}"]
    if fault:
        flags.append(f"-DFAULT_{fault.upper().replace('-', '_')}")
    source = KERNELS_DIR / f"{name}.cu"
    if device.type == "cuda":
        return GpuModule(source, flags, device.index, on_default_stream=fault == "default-stream")
    if device.type == "cpu":
        return HostModule(source, flags)
    raise NotImplementedError(f"{name} is not implemented for {device.type}")


@functools.cache
def _launcher(
    name: str, fault: str | None, dtype: torch.dtype, device: torch.device, kernel: str
) -> Launcher:
    return _module(name, fault, dtype, device).launcher(kernel)


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: KernelOp, *inputs: Tensor) -> Tensor:
        ctx.op = op
        ctx.save_for_backward(*inputs)
        return op.forward(*_dense(inputs))

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Gradients:
        needs = ctx.needs_input_grad[1:]
        if torch.is_grad_enabled():
            return None, *_Backward.apply(ctx.op, needs, grad_out, *ctx.saved_tensors)
        return None, *ctx.op.backward(grad_out, _dense(ctx.saved_tensors), needs)


class _Backward(torch.autograd.Function):
    """The backward kernels as an op of their own, so that gradgradcheck checks them and not a stand-in."""

    @staticmethod
    def forward(
        ctx: Any, op: KernelOp, needs: Sequence[bool], grad_out: Tensor, *inputs: Tensor
    ) -> Gradients:
        ctx.op = op
        ctx.save_for_backward(grad_out, *inputs)
        return op.backward(grad_out, _dense(inputs), needs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *tangents: Tensor | None) -> Gradients:
        grad_out, *inputs = ctx.saved_tensors
        needs = ctx.needs_input_grad[3:]
        return None, None, *ctx.op.double_backward(grad_out, _dense(inputs), tangents, needs)
