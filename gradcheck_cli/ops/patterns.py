"""Which elements a sparse tensor stores, in any layout."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from gradcheck_cli.torch_internals import coo_parts

BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
IN_BLOCKS = (torch.sparse_bsr, torch.sparse_bsc)
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, *IN_BLOCKS)


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout in SPARSE_LAYOUTS


def parts_of(sparse: Tensor) -> tuple[Tensor, ...]:
    """Returns the tensor's own indices and then its values, neither copied nor coalesced."""
    sparse = sparse.detach()
    if sparse.layout == torch.sparse_coo:
        return coo_parts(sparse)
    if sparse.layout in BY_ROWS:
        return sparse.crow_indices(), sparse.col_indices(), sparse.values()
    return sparse.ccol_indices(), sparse.row_indices(), sparse.values()


class Pattern:
    """A sparse tensor's layout and indices, which can hold other values."""

    def __init__(self, sparse: Tensor) -> None:
        self.sparse = sparse.detach()
        *self.indices, self.values = parts_of(sparse)
        self.may_repeat = sparse.layout == torch.sparse_coo and not sparse.is_coalesced()

    def holding(self, values: Tensor) -> Tensor:
        """Returns a sparse tensor on these very values, with indices of its own."""
        layout, shape = self.sparse.layout, self.sparse.shape
        first, *rest = (index.clone() for index in self.indices)
        if layout == torch.sparse_coo:
            coalesced = not self.may_repeat
            return torch.sparse_coo_tensor(
                first, values, shape, is_coalesced=coalesced, check_invariants=False
            )
        return torch.sparse_compressed_tensor(
            first, rest[0], values, shape, layout=layout, device=values.device, check_invariants=False
        )

    @functools.cached_property
    def positions(self) -> Tensor:
        """Where each stored value lies in the flattened dense tensor."""
        shape, device = self.sparse.shape, self.sparse.device
        if self.sparse.layout == torch.sparse_coo:
            every = torch.arange(shape.numel(), device=device).view(shape)
            return every[tuple(self.indices[0])].expand(self.values.shape)
        numbers = torch.arange(1, self.values.numel() + 1, dtype=torch.float64, device=device)
        placed = self.holding(numbers.view(self.values.shape)).to_dense().flatten()
        found = placed.nonzero()[:, 0]
        return found[placed[found].argsort()].view(self.values.shape)

    @functools.cached_property
    def counts(self) -> Tensor:
        """How many times each element is stored."""
        return self.positions.flatten().bincount(minlength=self.sparse.numel()).view(self.sparse.shape)

    def values_in(self, dense: Tensor) -> Tensor:
        """Returns the values that give `dense` at the stored elements. Repeats keep their differences."""
        values = dense.take(self.positions)
        if not self.may_repeat:
            return values
        counts, total = self.counts.take(self.positions), self.sparse.to_dense().take(self.positions)
        return values.where(counts == 1, (self.values + (values - total) / counts).to(values.dtype))

    def filled(self) -> Tensor:
        """Returns the same tensor with every element stored."""
        sparse, ones = self.sparse, torch.ones(self.sparse.shape, device=self.sparse.device)
        start = sparse.dim() - sparse.dense_dim() - 1
        block = self.values.shape[start : start + 2] if sparse.layout in IN_BLOCKS else None
        full = Pattern(ones.to_sparse(layout=sparse.layout, blocksize=block, dense_dim=sparse.dense_dim()))
        return full.holding(full.values_in(sparse.to_dense()))


def drawn_sparse(
    entries: Tensor, layout: torch.layout, density: float | None, block: tuple[int, ...]
) -> Tensor:
    """Returns a random share of the entries or of their blocks, or with no density those that are not zero.

    Each matrix of a batch stores as many, which the compressed layouts demand.
    """
    if density is None:
        return entries.to_sparse(layout=layout, blocksize=block or None)
    batch = entries.shape[:-2] if layout != torch.sparse_coo else ()
    steps = [1] * (entries.dim() - len(block)) + list(block)
    grid = [size // step for size, step in zip(entries.shape, steps, strict=True)]
    cells = math.prod(grid[len(batch) :])
    ranks = torch.rand(*batch, cells, dtype=torch.float64, device=entries.device).argsort(-1)
    kept = (ranks < max(1, round(density * cells))).view(grid).double()
    for axis, step in enumerate(steps):
        kept = kept.repeat_interleave(step, axis)
    pattern = Pattern(kept.to_sparse(layout=layout, blocksize=block or None))
    return pattern.holding(pattern.values_in(entries))
