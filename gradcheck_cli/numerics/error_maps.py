"""Shrinks a matrix of errors to a picture that a report can hold."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from gradcheck_cli.results.model import ErrorMap

_CELLS = 48


def error_map(errors: Tensor, rows: str, columns: str) -> ErrorMap:
    size = [min(_CELLS, length) for length in errors.shape]
    cells = F.adaptive_max_pool2d(errors[None].float().cpu(), size)[0]
    return ErrorMap(rows, columns, [[float(f"{cell:.3g}") for cell in row] for row in cells.tolist()])


def tensor_map(errors: Tensor, name: str, axes: Sequence[int] = ()) -> ErrorMap:
    """Draws the largest errors over two of a tensor's axes: the first that are given, or else the last."""
    if errors.dim() < 2:
        return error_map(errors.reshape(1, -1), name, f"{name}[j]")
    down, across = sorted(list(dict.fromkeys([*axes, *reversed(range(errors.dim()))]))[:2])
    plane = errors.movedim((down, across), (0, 1)).reshape(errors.shape[down], errors.shape[across], -1)

    def label(axis: int, letter: str) -> str:
        return f"{name}[{', '.join(letter if at == axis else ':' for at in range(errors.dim()))}]"

    return error_map(plane.amax(2), label(down, "i"), label(across, "j"))
