"""Tries a fix's tolerances on seeds that the test never used, and widens them until they hold."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.isolation.messages import Point

Tolerances = TypeVar("Tolerances")
Measurement = TypeVar("Measurement")  # of the errors at one point

CALIBRATION_SEEDS = 3  # whose errors give the first tolerances
MOST_TARGETS = 3  # examinations that one fix is run on, such as choices of parameters
_ROUNDS = 3


# Relative errors that are put into a gradient, to see which a fix still catches.
PLANTED_ERRORS = (1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


@dataclass(frozen=True)
class Tryout(Generic[Tolerances, Measurement]):
    tolerances: Tolerances
    seeds: Sequence[int]
    failed: set[int]  # those on which they did not hold at every point
    measured: list[Measurement]
    is_complete: bool  # every point gave a measurement

    @property
    def passed(self) -> int:
        return len(self.seeds) - len(self.failed)


class FreshSeeds:
    """Hands out the seeds after the test's own, each only once."""

    def __init__(self, exam: Examination, each_round: int) -> None:
        self._workers, self._each_round = exam.workers, each_round
        self._seeds = itertools.count(exam.plan.seeds.stop)

    def run(
        self,
        points: Sequence[Point],
        tolerances: Tolerances,
        attempt: Callable[[Tolerances, int, Point], tuple[bool, Measurement | None]],
        count: int,
    ) -> Tryout[Tolerances, Measurement]:
        """Makes the attempt at each point on `count` seeds. It is also told the first of those."""
        seeds = list(itertools.islice(self._seeds, count))
        points = [replace(point, seed=seed) for seed in seeds for point in points]
        results = self._workers.map(partial(attempt, tolerances, seeds[0]), points)
        failed = {point.seed for point, (passed, _) in zip(points, results, strict=True) if not passed}
        measured = [each for _, each in results if each is not None]
        return Tryout(tolerances, seeds, failed, measured, len(measured) == len(points))

    def rounds(
        self,
        points: Sequence[Point],
        tolerances: Tolerances,
        attempt: Callable[[Tolerances, int, Point], tuple[bool, Measurement | None]],
        widen: Callable[[Tryout[Tolerances, Measurement]], Tolerances | None],
    ) -> Iterator[Tryout[Tolerances, Measurement]]:
        """Yields each tryout, and goes on with the tolerances that `widen` then offers."""
        for _ in range(_ROUNDS):
            yield (tryout := self.run(points, tolerances, attempt, self._each_round))
            if (wider := widen(tryout)) is None:
                return
            tolerances = wider
