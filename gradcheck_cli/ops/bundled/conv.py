"""Convolution by im2col and col2im; kernels/conv.cu has the definition."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcheck_cli.ops.bundled.op import Gradients, count_outputs
from gradcheck_cli.ops.bundled.second_order import BilinearOp
from gradcheck_cli.results.model import Params


class Conv(BilinearOp):
    name = "conv"

    def __init__(self, params: Params, fault: str | None) -> None:
        super().__init__(params, fault)
        p = self.params
        if p.dims > 3:
            raise ValueError(f"dims must be 1, 2 or 3, not {p.dims}")
        out_size = count_outputs(p.size, p.kernel_size, p.stride, p.pad, p.dilation)
        pixels, positions, taps = p.size**p.dims, out_size**p.dims, p.kernel_size**p.dims

        self.input_shapes = {
            "input": (p.batch, p.channels, *[p.size] * p.dims),
            "weight": (p.out_channels, p.channels, *[p.kernel_size] * p.dims),
            "bias": (p.out_channels,),
        }
        self.out_shape = (p.batch, p.out_channels, *[out_size] * p.dims)
        self.columns_shape = (p.batch, p.channels * taps, positions)
        self.im2col_threads = p.batch * p.channels * positions
        if fault == "surplus-threads":
            self.im2col_threads *= taps
        self.set_shape(out_size, pixels, positions, taps)

    def forward(self, *inputs: Tensor) -> Tensor:
        x, weight, bias = inputs
        columns = self._im2col(x)
        out = x.new_empty(self.out_shape)
        self.launch("conv_forward", out.numel(), columns, weight, bias, out)
        return out

    def backward(self, grad_out: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
        x, weight, bias = inputs
        grad_out = grad_out.contiguous()
        grad_x, grad_weight, grad_bias = (
            torch.empty_like(tensor) if need else None for tensor, need in zip(inputs, needs, strict=True)
        )
        if needs[0]:
            self.launch("conv_col2im", x.numel(), weight, grad_out, grad_x)
        if any(needs[1:]):
            columns = self._im2col(x) if needs[1] else None
            threads = weight.numel() + bias.numel()
            self.launch("conv_weight_gradient", threads, columns, grad_out, grad_weight, grad_bias)
        return grad_x, grad_weight, grad_bias

    def reference(self, *inputs: Tensor) -> Tensor:
        x, weight, bias = inputs
        p = self.params
        convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[p.dims - 1]
        return convolve(x, weight, bias, p.stride, p.pad, p.dilation)

    def _im2col(self, x: Tensor) -> Tensor:
        columns = x.new_empty(self.columns_shape)
        self.launch("conv_im2col", self.im2col_threads, x, columns)
        return columns
