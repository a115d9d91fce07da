"""Modulated deformable convolution; kernels/dcn.cu has the definition."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcheck_cli.ops.bundled.op import Gradients, count_outputs, normal, uniform
from gradcheck_cli.ops.bundled.second_order import DeformableOp, pixel_weights
from gradcheck_cli.results.model import Params


class Dcn(DeformableOp):
    name = "dcn"
    python_only = ("input_scale",)

    def __init__(self, params: Params, fault: str | None) -> None:
        super().__init__(params, fault)
        p = self.params
        if p.channels % p.offset_groups:
            raise ValueError(
                f"channels ({p.channels}) must be a multiple of offset_groups ({p.offset_groups})"
            )
        out_height = count_outputs(p.height, p.kernel_size, p.stride, p.pad_h, p.dilation)
        out_width = count_outputs(p.width, p.kernel_size, p.stride, p.pad_w, p.dilation)
        taps = p.kernel_size**2

        self.input_shapes = {
            "input": (p.batch, p.channels, p.height, p.width),
            "offset": (p.batch, 2 * p.offset_groups * taps, out_height, out_width),
            "mask": (p.batch, p.offset_groups * taps, out_height, out_width),
            "weight": (p.out_channels, p.channels, p.kernel_size, p.kernel_size),
            "bias": (p.out_channels,),
        }
        self.out_shape = (p.batch, p.out_channels, out_height, out_width)
        self.columns_shape = (p.batch, p.channels * taps, out_height * out_width)
        self.set_shape(out_width, out_height * out_width, taps)

    def draw_inputs(self) -> tuple[Tensor, ...]:
        # The distributions of DCNv2's own test.
        x, offset, mask, weight, bias = self.input_shapes.values()
        return (
            self.params.input_scale * uniform(x),
            2 * normal(offset),
            uniform(mask).sigmoid(),
            normal(weight),
            uniform(bias),
        )

    def forward(self, *inputs: Tensor) -> Tensor:
        out = inputs[0].new_empty(self.out_shape)
        self.launch("dcn_forward", out.numel(), *inputs, out)
        return out

    def backward(self, grad_out: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
        x, offset, mask, weight, _ = inputs
        grad_out = grad_out.contiguous()
        grad_x = torch.zeros_like(x) if needs[0] else None
        grad_offset, grad_mask, grad_weight, grad_bias = (
            torch.empty_like(tensor) if need else None
            for tensor, need in zip(inputs[1:], needs[1:], strict=True)
        )
        columns = x.new_empty(self.columns_shape) if needs[3] else None
        if any(needs[:4]):
            results = (grad_x, grad_offset, grad_mask, columns)
            self.launch("dcn_backward", mask.numel(), x, offset, mask, weight, grad_out, *results)
        if any(needs[3:]):
            threads = weight.numel() + self.params.out_channels
            self.launch("dcn_weight_gradient", threads, columns, grad_out, grad_weight, grad_bias)
        return grad_x, grad_offset, grad_mask, grad_weight, grad_bias

    def reference(self, *inputs: Tensor) -> Tensor:
        x, offset, mask, weight, bias = inputs
        p, out_size = self.params, self.out_shape[2:]
        per_tap = (p.batch, p.offset_groups, p.kernel_size, p.kernel_size)
        shift_y, shift_x = offset.reshape(*per_tap, 2, *out_size).unbind(4)

        def grid(outputs: int, pad: int) -> Tensor:
            taps: Tensor = torch.arange(p.kernel_size, device=x.device) * p.dilation
            starts: Tensor = torch.arange(outputs, device=x.device) * p.stride - pad
            return taps[:, None] + starts

        rows = pixel_weights(grid(out_size[0], p.pad_h)[:, None, :, None] + shift_y, p.height)
        columns = pixel_weights(grid(out_size[1], p.pad_w)[None, :, None, :] + shift_x, p.width)
        along_rows = torch.einsum("ngijyxh,ngchw->ngcijyxw", rows, x.unflatten(1, (p.offset_groups, -1)))
        samples = (along_rows * columns.unsqueeze(2)).sum(-1) * mask.reshape(*per_tap, *out_size).unsqueeze(2)
        return torch.einsum("ocij,ncijyx->noyx", weight, samples.flatten(1, 2)) + bias[:, None, None]
