"""Follows which backward calls each parameter's `.grad` holds, to see those that are lost or used twice."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.tensors import as_real
from gradcheck_cli.results.model import Finding, Size
from gradcheck_cli.results.phrases import count
from gradcheck_cli.scan.journal import WRONG_VALUE, finding_at
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.step.records import Loss
from gradcheck_cli.torch_internals.distributed import local_part

_EMPTY_FIRST = "Empty these gradients before the step's first backward, with zero_grad."
_FAULTS = {  # the claim and the advice
    "emptied": (
        "The gradients are emptied between the backward and the update, so nothing is trained.",
        "Call zero_grad before the backward or after the update.",
    ),
    "lost": (
        "The optimizer gets {kept} of this step's {total} backward calls. The rest are wiped.",
        "Call zero_grad once for each update, and not for each micro-batch.",
    ),
    "carried": (
        "The optimizer gets gradients that it has already applied, added to this step's.",
        _EMPTY_FIRST,
    ),
    "leaked": ("The optimizer also gets what another optimizer's loss left in its gradients.", _EMPTY_FIRST),
}


@dataclass(eq=False)
class BackwardCall:
    origin: Any
    step: int
    feeds_inputs: bool  # it also gives a gradient to what is no parameter, as an adversarial attack does
    losses: list[Loss] | None = None  # if it was recorded
    reached: set[GradHistory] = field(default_factory=set)
    applied_by: set[int] = field(default_factory=set)  # optimizers, by id
    weights_moved: bool = False  # between it and the next, as in a line search

    @property
    def line(self) -> tuple[str | None, str | None]:
        return self.origin.line, self.origin.library_line


@dataclass(eq=False)
class GradHistory:
    """What one parameter's `.grad` holds, and has held."""

    parameter: Tensor
    passes: list[BackwardCall] = field(default_factory=list)  # since its gradient was last emptied
    size: float = 0.0  # the gradient's norm when last seen
    norms: list[float] = field(default_factory=list)  # the parameter's, at each backward
    is_edited: bool = False  # by the script, between two of those passes
    had_gradient: bool = False
    steps_with_gradient: int = 0  # that is not zero
    steps: int = 0


def _norms(tensors: Sequence[Tensor | None]) -> list[float]:
    """Returns 0 for None, and infinity for NaN. It waits for a GPU once."""
    norms = []
    for tensor in tensors:
        values = torch.zeros(()) if tensor is None else as_real(local_part(tensor))
        wide = torch.promote_types(values.dtype, torch.float32)
        norms.append(torch.linalg.vector_norm(values, dtype=wide))
    return [math.inf if math.isnan(size) else size for size in map(float, norms)]


class Accumulation:
    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self.histories: dict[int, GradHistory] = {}
        self._recent: list[BackwardCall] = []  # since the last update
        self._may_attack: set[int] = set()  # optimizers whose wiped backward calls all reached an input
        self._updates: dict[int, int] = {}  # by optimizer
        self._faults: dict[tuple[int, str], list[Finding]] = defaultdict(list)  # by optimizer and kind

    def of(self, parameter: Tensor) -> GradHistory:
        return self.histories.get(id(parameter)) or self.histories.setdefault(
            id(parameter), GradHistory(parameter)
        )

    def before_backward(self) -> list[GradHistory]:
        """Returns the parameters that have changed since the last backward."""
        histories, moved = list(self.histories.values()), []
        self._see_edits(histories)
        for history, norm in zip(histories, _norms([each.parameter for each in histories]), strict=True):
            if history.norms and history.norms[-1] != norm:
                moved.append(history)
            history.norms.append(norm)
        for earlier in self._recent if moved else ():
            earlier.weights_moved = True
        return moved

    def _see_edits(self, histories: list[GradHistory]) -> None:
        for history, size in zip(histories, _norms([each.parameter.grad for each in histories]), strict=True):
            if size != history.size:
                history.is_edited = size != 0
                history.passes = history.passes if size else []
            history.size = size

    def after_backward(self, made: BackwardCall, only: Sequence[Tensor]) -> None:
        histories = [self.of(leaf) for leaf in only if id(leaf) in self.histories]
        histories = histories if only else list(self.histories.values())
        for history, size in zip(histories, _norms([each.parameter.grad for each in histories]), strict=True):
            if size != history.size:
                made.reached.add(history)
            history.passes.append(made)
            history.size = size
            history.had_gradient |= history.parameter.grad is not None
        self._recent.append(made)

    def before_update(self, optimizer: int, histories: list[GradHistory]) -> None:
        """Looks for a gradient that was emptied between the backward and the update."""
        is_fresh = any(history in each.reached for each in self._recent for history in histories)
        was_filled = is_fresh and any(each.size for each in histories)
        if was_filled and not any(_norms([each.parameter.grad for each in histories])):
            self._fault(optimizer, "emptied", self._scan.sites.here(), [])

    def update(self, optimizer: int, histories: list[GradHistory]) -> None:
        held = {each for history in histories for each in history.passes if history in each.reached}
        if fresh := [each for each in self._recent if each in held]:
            self._find_lost(optimizer, fresh)
            self._find_stale(optimizer, histories, fresh, [each for each in held if each not in self._recent])
        for each in held:
            each.applied_by.add(optimizer)
        self._updates[optimizer] = self._updates.get(optimizer, 0) + 1
        for history in histories:
            history.steps += 1
            # The script may have set it by hand.
            history.steps_with_gradient += bool(history.size or _norms([history.parameter.grad])[0])
            history.had_gradient |= history.parameter.grad is not None

    def end_step(self) -> None:
        self._recent = []
        for history in self.histories.values():
            history.passes = history.passes if history.size else []

    def _find_lost(self, optimizer: int, fresh: list[BackwardCall]) -> None:
        lost = [
            each
            for each in self._recent
            if each.reached and not each.weights_moved
            if each.line == fresh[-1].line and not any(each in history.passes for history in each.reached)
        ]
        if lost:
            if all(each.feeds_inputs for each in lost):
                self._may_attack.add(optimizer)
            evidence = ["The gradients are emptied between two calls from this line, before any update."]
            self._fault(
                optimizer, "lost", fresh[-1].origin, evidence, kept=len(fresh), total=len(lost) + len(fresh)
            )

    def _find_stale(
        self, optimizer: int, histories: list[GradHistory], fresh: list[BackwardCall], old: list[BackwardCall]
    ) -> None:
        lines = {each.line for each in fresh}
        # One optimizer may take a single loss more seldom than another, and so collect it on purpose.
        is_own_loss = all(each.reached <= set(histories) for each in fresh)
        others = [each for each in old if each.applied_by and (is_own_loss or each.line not in lines)]
        if used := [each for each in old if optimizer in each.applied_by]:
            evidence = [f"They are left from {count(len(used), 'backward call')} of earlier steps."]
            self._fault(optimizer, "carried", fresh[0].origin, evidence)
        elif others and not any(each.applied_by for each in fresh):
            evidence = [f"That is from the backward at {others[0].origin.line}, in an earlier step."]
            self._fault(optimizer, "leaked", fresh[0].origin, evidence)

    def _fault(self, optimizer: int, kind: str, origin: object, evidence: list[str], **numbers: int) -> None:
        summary, advice = _FAULTS[kind]
        size = Size(1 - numbers["kept"] / numbers["total"] if numbers else None, 1.0)
        site, summary = self._scan.site(origin), summary.format(**numbers)
        self._faults[optimizer, kind].append(
            finding_at(site, WRONG_VALUE, summary, evidence, advice, kind, size)
        )

    def report(self, *, may_use_input_gradients: bool) -> None:
        """Reports what recurs. A script may well drop a bad batch or an epoch's last ones, now and then.

        An adversarial attack wipes on purpose, since it wants only its input's gradient. An input that merely
        requires grad, as under checkpointing, is no such excuse.
        """
        for (optimizer, kind), findings in self._faults.items():
            if kind == "lost" and optimizer in self._may_attack and may_use_input_gradients:
                continue
            updates = self._updates.get(optimizer, 1)
            is_often = kind in ("carried", "leaked") or 2 * len(findings) >= updates
            if is_often and len(findings) >= min(2, updates - 1):
                self._scan.report(findings[0])
        if self._updates:
            self._scan.did("accumulation")
