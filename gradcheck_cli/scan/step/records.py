"""What is kept of a step until the script has stopped."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from gradcheck_cli.tape.entries import Call, Slice, Value, slice_behind

UNRECORDED = (
    "part of its graph could not be recorded, as when it comes from an earlier step, another thread, "
    "an assignment to .data, or a torch.func transform such as jacrev"
)


class NoReplay(Exception):
    """The step cannot be examined, for this reason."""


@dataclass(eq=False)
class Loss:
    """A tensor on which backward was called."""

    value: Value
    end: int  # the calls before this position lead up to it
    result: Tensor
    cotangent: Tensor


@dataclass(eq=False)
class Trained:
    """A parameter in one step."""

    parameter: Tensor
    gradient: Tensor | None  # as the last backward left it, before any clipping
    norms: list[float]  # its own, at each backward of the run
    numbers: Tensor | None = None  # as the forward read them, if it did
    applied: Tensor | None = None  # as the optimizer got it, where ranks may have synced it in between
    name: str = ""


@dataclass(eq=False)
class StepRecord:
    """The losses of one step, and the parameters whose gradients hold just those."""

    step: int
    origin: object  # of its last backward
    losses: list[Loss]
    trained: list[Trained]
    owners: dict[Value, Trained]  # of the values that are parameters
    hooks: dict[Value, object]  # where each was registered

    @functools.cached_property
    def calls(self) -> list[Call]:
        return behind(self.losses).calls

    def among(self, values: Iterable[Value]) -> set[Trained]:
        """Returns the parameters that these values are."""
        return {self.owners[value] for value in values if value in self.owners}

    def upstream(self, *calls: Call) -> set[Trained]:
        """Returns the parameters whose gradient passes through any of these calls."""
        operands = [value for call in calls for value in call.operands]
        return self.among(slice_behind(operands, max((call.position for call in calls), default=0)).sources)


def sources_of(losses: Iterable[Loss]) -> list[Value]:
    """Returns their parameters and constants. Raises NoReplay if only autograd knows how one was made."""
    sources = behind(losses).sources
    if any(value.leaf is not None and not value.leaf.is_leaf for value in sources):
        raise NoReplay(UNRECORDED)
    return sources


def behind(losses: Iterable[Loss], *, follows_detached: bool = False) -> Slice:
    """Returns the calls that lead to the losses, and if asked those that lead to their constants too."""
    calls: set[Call] = set()
    sources: dict[Value, None] = {}
    for loss in losses:
        pending = [loss.value]
        while pending:
            part = slice_behind(pending, loss.end)
            new = [value for value in part.sources if value not in sources]
            calls.update(part.calls)
            sources.update(dict.fromkeys(new))
            pending = [value.frozen_from for value in new if follows_detached and value.frozen_from]
    return Slice(sorted(calls, key=lambda call: call.position), list(sources))
