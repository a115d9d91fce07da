"""Shrinks a matrix of errors to a picture that a report can hold."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from gradcheck_cli.results.model import ErrorMap

_CELLS = 48


def error_map(errors: Tensor, rows: str, columns: str) -> ErrorMap:
    size = [min(_CELLS, length) for length in errors.shape]
    cells = F.adaptive_max_pool2d(errors[None].float().cpu(), size)[0]
    return ErrorMap(rows, columns, [[float(f"{cell:.3g}") for cell in row] for row in cells.tolist()])
