"""Both Jacobians side by side, or those of their rows that decide what stock gradcheck would say."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from gradcheck_cli.numerics.vector_op import Block, VectorOp
from gradcheck_cli.plans.cost import BLOCK_ENTRIES

_LARGEST_ELEMENTS = 4  # of each input, which are always stepped and kept
_TYPICAL_ELEMENTS = 64  # of each input, which are kept whatever their errors


def as_stock_holds(matrix: Tensor, block: Block) -> Tensor:
    """Returns the rows of one input, with a complex element's two rows joined as stock has them."""
    return torch.complex(matrix[0::2], matrix[1::2]) if block.dtype.is_complex else matrix


@dataclass(frozen=True)
class Excerpt:
    coordinates: Tensor  # of its rows, ascending; a complex element has both of its own
    analytic: Tensor
    numerical: Tensor

    def of(self, block: Block) -> Excerpt:
        """Returns the rows of one input."""
        rows = slice(
            *torch.searchsorted(self.coordinates, self.coordinates.new_tensor([block.start, block.stop]))
        )
        return Excerpt(self.coordinates[rows], self.analytic[rows], self.numerical[rows])


def _elements_in_order(analytic: Tensor, block: Block) -> Tensor:
    """Returns a row of coordinates for each element: the largest first, and then in a fixed random order."""
    elements = torch.arange(block.start, block.stop, device=analytic.device).view(
        -1, 1 + block.dtype.is_complex
    )
    low, high = analytic[block.span].aminmax(dim=1)
    sizes = torch.maximum(-low, high).view(elements.shape).amax(1)
    rank = torch.randperm(len(elements), generator=torch.Generator().manual_seed(0), device="cpu").to(
        sizes.device
    )
    rank[sizes.topk(min(_LARGEST_ELEMENTS, len(sizes))).indices] = -1
    return elements[rank.argsort(stable=True)]


def decisive_rows(
    vector_op: VectorOp,
    analytic: Tensor,
    central: Callable[[Tensor], Tensor],
    rtols: Collection[float],
    stepped: int,
) -> Excerpt:
    """Steps this many inputs, a block at a time, and keeps the rows that matter.

    Those are the worst for each input, output and rtol, which fail a trial if any row does, and a sample.
    """
    kept: dict[object, tuple[float, Tensor, Tensor]] = {}  # an excess, with its coordinates and their rows
    inputs, outputs = ([b for b in blocks if b.size] for blocks in (vector_op.inputs, vector_op.outputs))
    for done, block in enumerate(sorted(inputs, key=lambda block: block.size)):
        # A small input is stepped whole, and leaves the rest of its share to the larger ones.
        ordered = _elements_in_order(analytic, block)
        ordered = ordered[: max(1, stepped // (len(inputs) - done) // ordered.shape[1])]
        stepped -= ordered.numel()
        at_once = max(1, BLOCK_ENTRIES // (ordered.shape[1] * len(vector_op.y)))
        for start in range(0, len(ordered), at_once):
            elements = ordered[start : start + at_once]
            rows = central(elements.flatten())
            by_element = rows.view(*elements.shape, -1)
            if typical := max(0, _TYPICAL_ELEMENTS - start):
                kept[block, start] = (
                    0.0,
                    elements[:typical].flatten(),
                    by_element[:typical].flatten(0, 1).clone(),
                )
            errors = as_stock_holds(analytic[elements.flatten()].sub_(rows), block).abs()
            sizes = as_stock_holds(rows, block).abs()
            for rtol in rtols:
                excess = errors.sub(sizes, alpha=rtol)
                for output in outputs:
                    worst, row = excess[:, output.span].amax(1).nan_to_num_(torch.inf, torch.inf).max(0)
                    key = block, output, rtol
                    if key not in kept or worst > kept[key][0]:
                        kept[key] = float(worst), elements[row], by_element[row].clone()
    row_at = {k: row for _, where, rows in kept.values() for k, row in zip(where.tolist(), rows, strict=True)}
    coordinates = torch.tensor(sorted(row_at), device=analytic.device)
    return Excerpt(coordinates, analytic[coordinates], torch.stack([row_at[k] for k in sorted(row_at)]))
