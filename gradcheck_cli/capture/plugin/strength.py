"""Plants errors in a kernel's gradients and runs its test again, to learn how large a one the test misses."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradcheck_cli.capture.kernel_tests.sides import Side, argument_names, origin_of
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import Obligation, OpResult, Status
from gradcheck_cli.tape.entries import Call, Value
from gradcheck_cli.tape.recording import Tape
from gradcheck_cli.torch_internals.calls import is_transforming

_ERRORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_UNREPEATABLE = "when it is run again with no error planted, the test fails or does not call the kernel"


def with_misses(result: OpResult, side: Side, passes: Callable[[PlantingTape], bool]) -> OpResult:
    """Returns the result with the largest error that the test misses in each gradient. `passes` reruns it."""
    misses, left_out = {}, []
    for name, target in _targets_of(side).items():
        tapes = [PlantingTape(target, error) for error in _ERRORS]
        if missed := bisect.bisect_left(tapes, True, key=lambda tape: not passes(tape)):
            misses[name] = _ERRORS[missed - 1]
        elif passes(PlantingTape(target, 0.0)):  # or else its failures say nothing of its strength
            misses[name] = 0.0
        else:
            left_out.append(
                Obligation(f"what the test misses of {name}", Status.NOT_APPLICABLE, _UNREPEATABLE)
            )
    return decide(replace(result, test_misses=misses), left_out)


@dataclass(frozen=True)
class Target:
    """An argument of a kernel, whose gradient gets the error."""

    kernel: str
    argument: int | str  # its position, or its keyword


def _targets_of(side: Side) -> dict[str, Target]:
    """Returns each argument of the side's kernels that gets a gradient, by the name of its tensor."""
    names, targets = dict(zip(side.inputs, side.names, strict=True)), dict[str, Target]()
    for call in side.kernels:
        for argument, value in (*enumerate(call.args), *call.kwargs.items()):
            target = Target(call.name, argument)
            if isinstance(value, Value) and value.requires_grad and target not in targets.values():
                own = argument if isinstance(argument, str) else argument_names(call)[argument]
                name = names.get(origin_of(value), own)
                targets[f"{call.name}'s {own}" if name in targets else name] = target
    return targets


class PlantingTape(Tape):
    """Scales the gradient that the kernel returns for one argument, at each of its calls."""

    def __init__(self, target: Target, error: float) -> None:
        super().__init__()
        self.gave_up = "it only plants an error"  # so that it records nothing
        self._planted, self._factor = target, 1 + error
        self.has_planted = self.has_failed_subtest = False

    def whole_call(self, run: Any, call: Call, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = {**dict(enumerate(args)), **kwargs}
        is_it = call.name == self._planted.kernel and torch.is_grad_enabled() and not is_transforming()
        if (
            is_it
            and isinstance(tensor := given.get(self._planted.argument), torch.Tensor)
            and tensor.requires_grad
        ):
            given[self._planted.argument] = view = tensor.view_as(tensor)
            view.register_hook(lambda gradient: None if gradient is None else gradient * self._factor)
            self.has_planted = True
        args, kwargs = tuple(given[at] for at in range(len(args))), {key: given[key] for key in kwargs}
        return super().whole_call(run, call, args, kwargs)
