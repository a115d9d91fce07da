"""First contact: the machine, and whether the op runs at all."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.evidence.base import Failure, Point, Request

# Past either limit, stock gradcheck's Jacobians or its loops are out of reach.
MAX_JACOBIAN_ENTRIES = 2**26
MAX_ELEMENTS = 2**16


@dataclass(frozen=True)
class Machine:
    torch: str
    gpus: tuple[str, ...]
    gpu_bytes: int  # of the smallest


@dataclass(frozen=True)
class DescribeMachine(Request[Machine]):
    with_gpus: bool = True  # listing them starts CUDA


@dataclass(frozen=True)
class Survey:
    inputs: int  # real numbers among the checked inputs
    outputs: int
    finite: bool  # of the forward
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
