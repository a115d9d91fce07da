"""FlowNet's correlation; kernels/correlation.cu has the definition."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gradcheck_cli.ops.bundled.op import Gradients, count_outputs
from gradcheck_cli.ops.bundled.second_order import BilinearOp
from gradcheck_cli.results.model import Params


class Correlation(BilinearOp):
    name = "correlation"
    python_only = ("batch",)

    def __init__(self, params: Params, fault: str | None) -> None:
        super().__init__(params, fault)
        p = self.params
        if p.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, not {p.kernel_size}")
        window = p.kernel_size + 2 * p.max_displacement
        out_size = [count_outputs(size, window, p.stride1, p.pad, 1) for size in (p.height, p.width)]
        shifts = 2 * (p.max_displacement // p.stride2) + 1

        self.input_shapes = dict.fromkeys(("first", "second"), (p.batch, p.channels, p.height, p.width))
        self.out_shape = (p.batch, shifts**2, *out_size)
        self.set_shape(shifts, *out_size)

    def forward(self, *inputs: Tensor) -> Tensor:
        out = inputs[0].new_empty(self.out_shape)
        self.launch("correlation_forward", out.numel(), *inputs, out)
        return out

    def backward(self, grad_out: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
        if self.fault != "dense-cotangent":
            grad_out = grad_out.contiguous()
        gradients = [
            torch.empty_like(tensor) if need else None for tensor, need in zip(inputs, needs, strict=True)
        ]
        self.launch("correlation_backward", inputs[0].numel(), *inputs, grad_out, *gradients)
        return tuple(gradients)

    def reference(self, *inputs: Tensor) -> Tensor:
        p = self.params
        first, second = (functional.pad(tensor, [p.pad] * 4) for tensor in inputs)
        margin = p.max_displacement
        height, width = (size - 2 * margin for size in first.shape[2:])

        def shifted(tensor: Tensor, dy: int, dx: int) -> Tensor:
            return tensor.narrow(2, margin + dy, height).narrow(3, margin + dx, width)

        farthest = margin // p.stride2 * p.stride2
        shifts = range(-farthest, farthest + 1, p.stride2)
        products = [
            (shifted(first, 0, 0) * shifted(second, dy, dx)).mean(1) for dy in shifts for dx in shifts
        ]
        return functional.avg_pool2d(torch.stack(products, dim=1), p.kernel_size, p.stride1)
