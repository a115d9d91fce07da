"""Runs a test again with errors planted in its kernel's gradients, and lets its own assertions answer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

from gradcheck_cli.capture.kernel_tests.planting import PlantingTape, Target, largest_missed
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import Obligation, OpResult, Status


class PlantedReruns:
    """Made before the test's real run, so that each rerun starts from the same generators."""

    def __init__(self, item: pytest.Item, next_item: pytest.Item | None, root: Path) -> None:
        self._item, self._next_item, self._root = item, next_item, root
        self._generators = save_generators()
        self.tape: PlantingTape | None = None  # while one is under way
        self.has_failed = False

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """Fixtures undo their own work. The test itself must not save results that hold a planted error."""
        values = getattr(self._item, "funcargs", {})
        own = [Path(values[name]) for name in ("tmp_path", "tmpdir") if name in values]
        with protected(self._root, also_free=own):
            yield

    def _passes(self, target: Target, error: float) -> bool:
        after, self.tape, self.has_failed = save_generators(), PlantingTape(target, error), False
        restore_generators(self._generators)
        try:
            reports = runtestprotocol(self._item, log=False, nextitem=self._next_item)
            has_planted = self.tape.has_planted
        finally:
            self.tape = None
            restore_generators(after)
        return has_planted and not self.has_failed and any(r.when == "call" and r.passed for r in reports)

    def with_misses(self, result: OpResult, targets: list[Target]) -> OpResult:
        misses, left_out = {}, []
        for target in targets:
            missed = largest_missed(lambda error, target=target: self._passes(target, error))  # type: ignore[misc]
            # A failure shows the test's strength only if it passes with no error planted.
            if missed or self._passes(target, 0.0):
                misses[target.name] = missed
            else:
                why = "run again with no error planted, it fails or does not call the kernel"
                left_out.append(
                    Obligation(f"what the test misses of {target.name}", Status.NOT_APPLICABLE, why)
                )
        return decide(replace(result, test_misses=misses), left_out)
