"""What one call in each direction shows."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.cost import Cost
from gradcheck_cli.messages import Failure, Point, Request


@dataclass(frozen=True)
class Survey:
    seed: int
    cost: Cost
    differentiable: bool  # some output requires grad
    untracked: tuple[int, ...]  # floating outputs that do not
    dense: bool  # no nested, mkldnn or huge sparse tensors, which the probes do not take
    backward: Failure | None
    notes: tuple[str, ...]
    sizes: tuple[float, ...]  # of the numbers in each checked input
    configures_driver: bool  # it sets variables such as CUDA_LAUNCH_BLOCKING, which are read only once
    imports_unshared: bool = False  # each worker must make its imports anew, as after they start CUDA
    fills_grad: bool = False  # the backward writes into an input's .grad itself
    sparse_inputs: tuple[str, ...] = ()  # those that are checked
    sparse_constant: bool = False
    sparse_output: bool = False
    sparse_gradients: tuple[str, ...] = ()  # the dense inputs that get one

    @property
    def sparse(self) -> bool:
        return bool(self.sparse_inputs or self.sparse_constant or self.sparse_output or self.sparse_gradients)


@dataclass(frozen=True)
class TakeSurvey(Request[Survey]):
    point: Point


@dataclass(frozen=True)
class Rejection:
    """The op ran on no seed."""

    failure: Failure
