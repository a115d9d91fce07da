"""What one call in each direction shows."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.messages import Failure, Point, Request

# Past either limit, stock gradcheck's Jacobians or its loops are out of reach.
MAX_JACOBIAN_ENTRIES = 2**26
MAX_ELEMENTS = 2**16


@dataclass(frozen=True)
class Survey:
    seed: int
    inputs: int  # real numbers among the checked inputs
    outputs: int
    differentiable: bool  # some output requires grad
    untracked: tuple[int, ...]  # floating outputs that do not
    dense: bool  # no sparse or other special tensors, which only stock gradcheck takes
    backward: Failure | None
    notes: tuple[str, ...]
    sizes: tuple[float, ...]  # of the numbers in each checked input
    configures_driver: bool  # it sets variables such as CUDA_LAUNCH_BLOCKING, which are read only once

    @property
    def too_large(self) -> bool:
        return self.inputs * self.outputs > MAX_JACOBIAN_ENTRIES or self.inputs + self.outputs > MAX_ELEMENTS


@dataclass(frozen=True)
class TakeSurvey(Request[Survey]):
    point: Point


@dataclass(frozen=True)
class Rejection:
    """The op ran on no seed."""

    failure: Failure
