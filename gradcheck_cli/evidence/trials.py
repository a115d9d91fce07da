"""The user's own check, and how much room a setting has to spare."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.evidence.base import Point, Request
from gradcheck_cli.model import Outcome
from gradcheck_cli.plan import Setting

PLANTED_ERRORS = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
HEADROOM = 10  # a fix's tolerances stand this far above the worst error seen


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    detail: str | None = None


@dataclass(frozen=True)
class RunStock(Request[Result]):
    point: Point
    setting: Setting


@dataclass(frozen=True)
class JudgeTrials(Request[tuple[Result | None, ...]]):
    """What stock would say for each setting, from one measurement. None is a call that stock must make."""

    point: Point
    settings: tuple[Setting, ...]
    steady: bool = True  # the backward is known to repeat bit for bit


@dataclass(frozen=True)
class TryReplay(Request[bool]):
    """Whether a CUDA graph is the best way to batch the op. A failed capture can spoil the worker."""

    needs_first_call = False

    point: Point
    steady: bool = True

    def leaves_worker_fit(self, reply: bool) -> bool:
        return reply


@dataclass(frozen=True)
class Margin:
    eps: float
    rtol: float
    error: float  # the worst error beyond a tenth of rtol: atol must cover this
    # Empty where the gradient is zero, as on a seed whose dropout drops everything.
    planted: tuple[float, ...]  # for each of PLANTED_ERRORS, the atol under which it is caught in every input


@dataclass(frozen=True)
class Margins:
    margins: tuple[Margin, ...]
    spread: float  # between two analytic Jacobians
    largest: float  # Jacobian entry


@dataclass(frozen=True)
class MeasureMargins(Request[Margins]):
    point: Point
    steps: tuple[float, ...]
    rtols: tuple[float, ...]
    steady: bool = True
    batched: bool = True
