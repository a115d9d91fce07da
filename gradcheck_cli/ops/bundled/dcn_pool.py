"""Deformable position-sensitive RoI pooling; kernels/dcn_pool.cu has the definition."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcheck_cli.ops.bundled.op import Gradients, normal, uniform
from gradcheck_cli.ops.bundled.second_order import DeformableOp, pixel_weights
from gradcheck_cli.results.model import Params


class DcnPool(DeformableOp):
    name = "dcn_pool"
    python_only = ("rois",)
    constants = ("rois",)

    def __init__(self, params: Params, fault: str | None) -> None:
        super().__init__(params, fault)
        p = self.params
        if p.out_channels % p.classes:
            raise ValueError(f"out_channels ({p.out_channels}) must be a multiple of classes ({p.classes})")
        self.input_shapes = {
            "input": (p.batch, p.out_channels * p.group_size**2, p.height, p.width),
            "rois": (p.rois, 5),
            "offset": (p.rois, 2 * p.classes, p.part_size, p.part_size),
        }
        self.out_shape = (p.rois, p.out_channels, p.pooled_size, p.pooled_size)
        self.set_shape()

    def draw_inputs(self) -> tuple[Tensor, ...]:
        p = self.params
        features, _, trans = self.input_shapes.values()
        image = (uniform((p.rois, 1)) * p.batch).floor()
        corners = uniform((p.rois, 2, 2)).sort(dim=1).values
        corners *= corners.new_tensor([p.width, p.height]) / p.spatial_scale
        return normal(features), torch.cat([image, corners.flatten(1)], dim=1), normal(trans)

    def forward(self, *inputs: Tensor) -> Tensor:
        out = inputs[0].new_empty(self.out_shape)
        self.launch("dcn_pool_forward", out.numel(), *inputs, out)
        return out

    def backward(self, grad_out: Tensor, inputs: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
        features, _, trans = inputs
        grad_features = torch.zeros_like(features) if needs[0] else None
        grad_trans = torch.zeros_like(trans) if needs[2] else None
        self.launch(
            "dcn_pool_backward", grad_out.numel(), *inputs, grad_out.contiguous(), grad_features, grad_trans
        )
        return grad_features, None, grad_trans

    def reference(self, *inputs: Tensor) -> Tensor:
        features, rois, trans = inputs
        p = self.params
        bins = torch.arange(p.pooled_size, device=features.device)

        def per_bin(tensor: Tensor, cells: int, axis: int) -> Tensor:
            """Spreads two axes of cells over the bins."""
            cell = bins * cells // p.pooled_size
            return tensor.index_select(axis, cell).index_select(axis + 1, cell)

        maps = features.index_select(0, rois[:, 0].long()).unflatten(1, (-1, p.group_size, p.group_size))
        maps = per_bin(maps, p.group_size, 2).unflatten(1, (p.classes, -1))
        shift_x, shift_y = per_bin(trans, p.part_size, 2).unflatten(1, (p.classes, 2)).unbind(2)
        corners = (rois.sign() * (rois.abs() + 0.5).floor()).T[..., None, None, None, None]
        rows = self._mean_weights(corners[2], corners[4], bins[:, None, None], shift_y, p.height)
        columns = self._mean_weights(corners[1], corners[3], bins[:, None], shift_x, p.width)
        return torch.einsum("rqyxh,rqoyxhw,rqyxw->rqoyx", rows, maps, columns).flatten(1, 2)

    def _mean_weights(self, low: Tensor, high: Tensor, bins: Tensor, shift: Tensor, size: int) -> Tensor:
        """Along one axis, each pixel's share in the mean of a bin's kept samples."""
        p = self.params
        start = low * p.spatial_scale - 0.5
        length = ((high + 1) * p.spatial_scale - 0.5 - start).clamp(min=0.1)
        samples = torch.arange(p.samples, dtype=shift.dtype, device=shift.device) / p.samples
        positions = start + ((bins + samples) / p.pooled_size + p.trans_std * shift.unsqueeze(-1)) * length
        kept: Tensor = ((positions >= -0.5) & (positions <= size - 0.5)).unsqueeze(-1)
        weights = pixel_weights(positions.clamp(0, size - 1), size) * kept
        return weights.sum(-2) / kept.sum(-2).clamp(min=1)
