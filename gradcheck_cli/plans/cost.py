"""Chooses each method from counted cost. No clock has a say, so a verdict is the same on any machine.

| Method      | Trials, and the fix                                     | Gradient probe |
| whole       | from whole Jacobians                                    | every entry    |
| blocks      | the numerical Jacobian passes by a block of rows a time | projections    |
| projections | not run                                                 | projections    |
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Method = Literal["whole", "blocks", "projections"]

BLOCK_ENTRIES = 2**20

_MOST_NUMBERS = 2**16  # in and out, for any trial
_MOST_ENTRIES = 2**26  # of the one matrix that blocks hold
_MOST_ENTRIES_FOR_STOCK = 2**25
_MOST_WHOLE_ENTRIES = 2**22
# Work is the op's calls times the numbers that each one reads and writes.
_MOST_WHOLE_WORK = 2**26
_MOST_TRIAL_WORK = 2**28
# A GPU's call takes no longer for more numbers, at these sizes, and each job there has memory of its own.
_GPU_WORK, _GPU_ENTRIES = 32, 4
_MOST_NUMBERS_FOR_ONE_THREAD = 2**19
_BYTES_FOR_ALL_WORKERS = 2**30
_WHOLE_MATRICES, _STOCK_MATRICES = 12, 7  # that the gradient probe and stock gradcheck hold at their peaks
_FLOAT64_BYTES = 8


@dataclass(frozen=True)
class Cost:
    inputs: int  # real numbers among the checked inputs
    outputs: int
    on_gpu: bool = False

    @property
    def entries(self) -> int:
        return self.inputs * self.outputs

    def _steps_within(self, work: int) -> int:
        """Returns how many inputs can be stepped to both sides."""
        return work * (_GPU_WORK if self.on_gpu else 1) // max(1, 2 * (self.inputs + self.outputs))

    @property
    def method(self) -> Method:
        if self.entries > _MOST_ENTRIES or self.inputs + self.outputs > _MOST_NUMBERS:
            return "projections"
        fits = self.entries <= _MOST_WHOLE_ENTRIES * (_GPU_ENTRIES if self.on_gpu else 1)
        return "whole" if fits and self.inputs <= self._steps_within(_MOST_WHOLE_WORK) else "blocks"

    @property
    def stepped(self) -> int:
        """How many of the inputs a trial steps. With fewer than all, it can fail but not pass."""
        return 0 if self.method == "projections" else min(self.inputs, self._steps_within(_MOST_TRIAL_WORK))

    @property
    def stock_fits(self) -> bool:
        """Whether torch's own check can run in bounded memory."""
        return self.method != "projections" and self.entries <= _MOST_ENTRIES_FOR_STOCK

    @property
    def repays_threads(self) -> bool:
        """Whether a call takes longer than waiting for a thread does, beside other work."""
        return self.inputs + self.outputs > _MOST_NUMBERS_FOR_ONE_THREAD

    def most_workers(self, *, for_stock: bool = False) -> int | None:
        """Returns how many may work on the op at once, or None for any number."""
        if self.method == "projections":
            return 1
        if for_stock and self.stock_fits:
            held = _STOCK_MATRICES * self.entries
        elif self.method == "blocks":
            held = self.entries + _WHOLE_MATRICES * BLOCK_ENTRIES
        else:
            held = _WHOLE_MATRICES * self.entries
        return None if self.on_gpu else max(1, _BYTES_FOR_ALL_WORKERS // (_FLOAT64_BYTES * max(1, held)))
