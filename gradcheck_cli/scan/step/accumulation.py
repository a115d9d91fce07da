"""Follows which backward calls each parameter's `.grad` holds, to see those that are lost or used twice."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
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
    callers: Sequence[object] = ()  # each line on the stack
    inputs: Sequence[Tensor] = ()  # the leaves that it reaches and no optimizer has, while it runs
    losses: list[Loss] | None = None  # if it was recorded
    may_serve_inputs: bool = False  # it gave an input a gradient, and nobody saw what became of that
    is_read: bool = False  # the script looked at an input's gradient
    feeds_a_loss: bool = False  # that gradient went into a later loss, as in an attack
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


def _norm(tensor: Tensor | None) -> Tensor:
    values = torch.zeros(()) if tensor is None else as_real(local_part(tensor))
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm


def _norms(histories: Sequence[GradHistory], *, of_weights: bool = False) -> dict[GradHistory, float]:
    """Returns each gradient's norm: 0 for None, and infinity for NaN. It waits for a GPU once."""
    norms = [_norm(each.parameter if of_weights else each.parameter.grad) for each in histories]
    sizes = (math.inf if math.isnan(size) else size for size in map(float, norms))
    return dict(zip(histories, sizes, strict=True))


class Accumulation:
    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self.histories: dict[int, GradHistory] = {}  # by the parameter's id
        self._recent: list[BackwardCall] = []  # since the last update
        self._updates: Counter[int] = Counter()  # by optimizer
        self._unseen: Counter[tuple[int, str]] = Counter()  # updates on which a kind of fault cannot be told
        self._faults: dict[tuple[int, str], list[Finding]] = defaultdict(list)  # by optimizer and kind

    def of(self, parameter: Tensor) -> GradHistory:
        return self.histories.setdefault(id(parameter), GradHistory(parameter))

    def before_backward(self) -> list[GradHistory]:
        """Sees what the script has done to each `.grad`. Returns the parameters that it has moved."""
        histories, moved = list(self.histories.values()), []
        for history, size in _norms(histories).items():
            if size != history.size:
                history.is_edited, history.size = size != 0, size
                history.passes = history.passes if size else []
        for history, norm in _norms(histories, of_weights=True).items():
            if history.norms and history.norms[-1] != norm:
                moved.append(history)
            history.norms.append(norm)
        for earlier in self._recent if moved else ():
            earlier.weights_moved = True
        return moved

    def after_backward(self, made: BackwardCall, only: Sequence[Tensor]) -> None:
        keys = self.histories.keys() & map(id, only) if only else self.histories
        for history, size in _norms([self.histories[key] for key in keys]).items():
            if size != history.size:
                made.reached.add(history)
            history.passes.append(made)
            history.size = size
            history.had_gradient |= history.parameter.grad is not None
        self._recent.append(made)

    def before_update(self, optimizer: int, histories: list[GradHistory]) -> None:
        """Looks for a gradient that was emptied between the backward and the update."""
        is_fresh = any(not each.reached.isdisjoint(histories) for each in self._recent)
        if is_fresh and any(each.size for each in histories) and not any(_norms(histories).values()):
            self._fault(optimizer, "emptied", self._scan.sites.here(), [])

    def update(self, optimizer: int, histories: list[GradHistory]) -> None:
        held = {each for history in histories for each in history.passes if history in each.reached}
        if fresh := [each for each in self._recent if each in held]:
            self._find_lost(optimizer, fresh)
            self._find_stale(optimizer, histories, fresh, [each for each in held if each not in self._recent])
        for each in held:
            each.applied_by.add(optimizer)
        self._updates[optimizer] += 1
        for history in histories:
            history.steps += 1
            # The script may have set it by hand.
            history.steps_with_gradient += bool(history.size or _norm(history.parameter.grad))
            history.had_gradient |= history.parameter.grad is not None

    def end_step(self) -> None:
        self._recent = []
        for history in self.histories.values():
            history.passes = history.passes if history.size else []

    def _find_lost(self, optimizer: int, fresh: list[BackwardCall]) -> None:
        """Looks for wiped backward calls from the line of one that the optimizer gets.

        One that was made for its input's gradient is wiped on purpose. That gradient feeds a later loss, as
        in an attack, or only a pass from another caller reads it, as for a saliency map. A log is no excuse.
        """
        kept, lost = fresh[-1], []
        for each in self._recent:
            is_wiped = each.reached and not any(each in history.passes for history in each.reached)
            is_a_map = each.is_read and not kept.is_read and each.callers != kept.callers
            if (
                is_wiped
                and each.line == kept.line
                and not (each.weights_moved or each.feeds_a_loss or is_a_map)
            ):
                lost.append(each)
        if lost and all(each.may_serve_inputs for each in lost):
            self._unseen[optimizer, "lost"] += 1
        elif lost:
            evidence = ["The gradients are emptied between two calls from this line, before any update."]
            self._fault(
                optimizer, "lost", kept.origin, evidence, kept=len(fresh), total=len(lost) + len(fresh)
            )

    def _find_stale(
        self, optimizer: int, histories: list[GradHistory], fresh: list[BackwardCall], old: list[BackwardCall]
    ) -> None:
        """Looks for backward calls of earlier steps that some optimizer has already applied."""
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

    def report(self) -> None:
        """Reports what recurs. A script may well drop a bad batch or an epoch's last ones, now and then."""
        for (optimizer, kind), findings in self._faults.items():
            updates = self._updates[optimizer] - self._unseen[optimizer, kind]
            is_often = kind in ("carried", "leaked") or 2 * len(findings) >= updates
            if is_often and len(findings) >= min(2, updates - 1):
                self._scan.report(findings[0])
        if self._updates:
            self._scan.did("accumulation")
