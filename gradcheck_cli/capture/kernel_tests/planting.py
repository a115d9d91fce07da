"""Plants an error in one of a kernel's gradients, to learn whether a test would notice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradcheck_cli.capture.kernel_tests.sides import Side, argument_names, origin_of
from gradcheck_cli.tape.entries import Call, Value
from gradcheck_cli.tape.recording import Tape

ERRORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)


@dataclass(frozen=True)
class Target:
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
    """Scales the gradient that the kernel returns for one argument, at each of its calls."""

    def __init__(self, target: Target, error: float) -> None:
        super().__init__()
        self._planted, self._factor = target, 1 + error
        self.has_planted = False

    def arguments_for(self, call: Call, args: Any, kwargs: Any) -> tuple[Any, Any]:
        given = {**dict(enumerate(args)), **kwargs}
        tensor = given.get(self._planted.argument) if call.name == self._planted.kernel else None
        if not (isinstance(tensor, torch.Tensor) and tensor.requires_grad and torch.is_grad_enabled()):
            return args, kwargs
        given[self._planted.argument] = view = tensor.view_as(tensor)
        view.register_hook(self._scaled)
        self.has_planted = True
        return tuple(given[position] for position in range(len(args))), {key: given[key] for key in kwargs}

    def _scaled(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if gradient is None else gradient * self._factor


def largest_missed(passes: Callable[[float], bool]) -> float:
    """Returns the largest of `ERRORS` with which the test passes, or 0. It bisects."""
    low, high = 0, len(ERRORS)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if passes(ERRORS[middle]) else (low, middle)
    return ERRORS[low - 1] if low else 0.0
