"""Plants errors in a kernel's gradients and runs its test again, to learn how large a one the test misses."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest
import torch
from _pytest.runner import runtestprotocol

from gradcheck_cli.capture.kernel_tests.sides import Side, argument_names, origin_of
from gradcheck_cli.isolation.protection import protected
from gradcheck_cli.ops.generators import restore_generators, save_generators
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import Obligation, OpResult, Status
from gradcheck_cli.tape.entries import Call, Value
from gradcheck_cli.tape.recording import Tape
from gradcheck_cli.torch_internals.calls import is_transforming

_ERRORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)


class PlantedReruns:
    """Runs one test again. Make it before the real run, so that each rerun starts from the same seeds."""

    def __init__(self, item: pytest.Item, next_item: pytest.Item | None, root: Path) -> None:
        self._item, self._next_item, self._root = item, next_item, root
        self._generators = save_generators()
        self.tape: PlantingTape | None = None  # while one is under way
        self.has_failed = False

    @contextmanager
    def around_call(self) -> Iterator[None]:
        """Discards what the test writes outside tmp_path, since its results hold a planted error."""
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

    def _largest_missed(self, target: Target) -> float:
        """Returns the largest of `_ERRORS` with which the test passes, or 0."""
        missed = bisect.bisect_left(_ERRORS, True, key=lambda error: not self._passes(target, error))
        return _ERRORS[missed - 1] if missed else 0.0

    def with_misses(self, result: OpResult, targets: list[Target]) -> OpResult:
        """Returns the result with the largest error that the test misses in each gradient."""
        misses, left_out = {}, []
        for target in targets:
            missed = self._largest_missed(target)
            # A failure shows the test's strength only if it passes with no error planted.
            if missed or self._passes(target, 0.0):
                misses[target.name] = missed
            else:
                why = "when it is run again with no error planted, the test fails or does not call the kernel"
                left_out.append(
                    Obligation(f"what the test misses of {target.name}", Status.NOT_APPLICABLE, why)
                )
        return decide(replace(result, test_misses=misses), left_out)


@dataclass(frozen=True)
class Target:
    """An argument of a kernel, whose gradient gets the error."""

    name: str  # of the tensor whose gradient it is
    kernel: str
    argument: int | str  # its position, or its keyword


def targets_of(side: Side) -> list[Target]:
    """Returns one for each argument of the side's kernels that gets a gradient."""
    names, targets = dict(zip(side.inputs, side.names, strict=True)), dict[tuple[str, int | str], Target]()
    for call in side.kernels:
        own_names = argument_names(call)
        for argument, value in (*enumerate(call.args), *call.kwargs.items()):
            if isinstance(value, Value) and value.requires_grad and (call.name, argument) not in targets:
                own = argument if isinstance(argument, str) else own_names[argument]
                name = names.get(origin_of(value), own)
                is_taken = any(target.name == name for target in targets.values())
                targets[call.name, argument] = Target(
                    f"{call.name}'s {own}" if is_taken else name, call.name, argument
                )
    return list(targets.values())


class PlantingTape(Tape):
    """Records nothing. It scales the gradient that the kernel returns for one argument, at each call."""

    def __init__(self, target: Target, error: float) -> None:
        super().__init__()
        self._planted, self._factor = target, 1 + error
        self.gave_up, self.has_planted = "it only plants an error", False

    def whole_call(self, run: Any, call: Call, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = {**dict(enumerate(args)), **kwargs}
        tensor = given.get(self._planted.argument) if call.name == self._planted.kernel else None
        is_differentiated = (
            isinstance(tensor, torch.Tensor) and tensor.requires_grad and torch.is_grad_enabled()
        )
        if tensor is not None and is_differentiated and not is_transforming():
            given[self._planted.argument] = view = tensor.view_as(tensor)
            view.register_hook(lambda gradient: None if gradient is None else gradient * self._factor)
            self.has_planted = True
        return super().whole_call(
            run, call, [given[at] for at in range(len(args))], {k: given[k] for k in kwargs}
        )
