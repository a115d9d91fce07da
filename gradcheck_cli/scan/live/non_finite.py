"""Follows NaN and infinity through a step. Only one that reaches the loss or a parameter counts."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradcheck_cli.ops.under_test import graph_nodes
from gradcheck_cli.results.model import Status
from gradcheck_cli.results.phrases import count
from gradcheck_cli.scan.journal import Site, finding_at
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.nan_sources import (
    BACKWARD_ADVICE,
    NanSource,
    source_in_backward,
    source_in_parameter,
    source_of_loss,
)
from gradcheck_cli.scan.live.nodes import edges_of, is_routing
from gradcheck_cli.scan.live.values import is_finite
from gradcheck_cli.torch_internals import graph

_MOST_SKIPPED = 4  # updates in a row at the end, with which a scaler still counts as working


class NonFiniteWatch:
    """Reports the first source alone. An overflow waits for the update, since a scaler may skip that."""

    def __init__(self, scan: ScanContext) -> None:
        self._scan = scan
        self._tainted: dict[Any, NanSource] = {}  # nodes with a cotangent that is not finite
        self._inner: dict[Any, NanSource] = {}  # what was found in a node's own backward pass
        self._latest: NanSource | None = None
        self._of_loss: NanSource | None = None
        self._tested_loss: Tensor | None = None  # not finite, and no backward has followed
        self._forward_began = 0  # the position of the first node since the last backward
        self._overflow: NanSource | None = None
        self._overflowed: list[Tensor] = []  # the parameters whose gradients it reached
        self._skipped = 0  # updates in a row
        self._updated_at = Site()  # the latest optimizer step

    def _report(self, source: NanSource) -> None:
        if not self._scan.saw_nan:
            self._scan.saw_nan = True
            self._scan.report(source.finding, source.op)

    # The forward

    def saw_tested(self, loss: Tensor) -> None:
        """Takes a number that the script looks at. If it is not finite, the script may make no backward."""
        if not is_finite(loss):
            positions = (graph.position_of(node) for node in graph_nodes([loss]) if not graph.is_leaf(node))
            if min(positions) >= self._forward_began:  # a score of an earlier step may hold an infinite mask
                self._tested_loss = loss

    def check_roots(self, roots: Sequence[Tensor], *, inside: Any = None) -> None:
        """Traces a loss that is not finite. `inside` is the node whose backward has recomputed the roots."""
        self._scan.did("non-finite values")
        if inside is None:
            self._check_update()
        elif not (self._of_loss and self._of_loss.is_in_checkpoint):
            return
        bad = next((root for root in roots if root.grad_fn is not None and not is_finite(root)), None)
        if bad is not None and not self._scan.saw_nan:
            self._of_loss = source_of_loss(self._scan, bad, self._updated_at)
            if not self._of_loss.is_in_checkpoint and not self._of_loss.may_be_skipped:
                self._report(self._of_loss)

    # The backward

    def saw(self, node: Any, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        """Takes a node that gave a gradient which is not finite."""
        pairs = zip(gradients, edges_of(node), strict=False)
        bad = [(gradient, edge) for gradient, edge in pairs if edge and not is_finite(gradient)]
        if not bad or self._scan.saw_nan:
            return
        source = self._inner.pop(node, None)
        if source is None and not all(map(is_finite, cotangents)):
            source = self._tainted.get(node) or self._of_loss or self._latest
        self._latest = source = source or source_in_backward(self._scan, node, bad[0][0], cotangents)
        pending = [edge for _, edge in bad]
        while pending:  # nodes that only move numbers have no hook, so the taint passes through them here
            if (edge := pending.pop()) is not None and edge not in self._tainted:
                self._tainted[edge] = source
                pending += edges_of(edge) if is_routing(edge) else []

    def end_inner(self, node: Any) -> None:
        """Takes the end of a backward pass that ran inside this node's."""
        if self._latest and node not in self._tainted:
            self._inner[node] = self._latest

    def end_backward(self, returned: Sequence[Tensor | None]) -> None:
        """`returned` is what `autograd.grad` gave."""
        leaves = [node for node in self._tainted if graph.is_leaf(node) and not is_finite(node.variable.grad)]
        sources = [self._tainted[node] for node in leaves]
        if not sources and self._latest and not all(map(is_finite, returned)):
            sources = [self._latest]
        # An overflow must not hide a NaN that no scale would cure.
        if lasting := [each for each in (self._of_loss, *sources) if each and not each.may_be_skipped]:
            self._report(lasting[0])
        elif sources:
            self._overflow, self._overflowed = sources[0], [node.variable for node in leaves]
        self._tainted, self._inner, self._latest, self._of_loss = {}, {}, None, None

    def begin_forward(self) -> None:
        """Takes the end of a whole backward, which has dealt with its own loss."""
        self._tested_loss, self._forward_began = None, graph.next_position()

    def explain_failure(self) -> None:
        """Takes an error in the backward, which may be anomaly mode's at a scaler's overflow."""
        if torch.is_anomaly_enabled() and self._latest and self._latest.may_be_skipped and _has_scaler():
            summary = "Anomaly mode stopped the script at a scaler's normal overflow, which is no fault."
            advice = "Turn anomaly mode off: the scaler skips such a step, and lowers its scale."
            found = self._latest.finding
            site = Site(found.location, module=found.module, step=found.step)
            self._scan.journal.died_of = finding_at(
                site, ("error", "exception"), summary, found.evidence[:1], advice, "anomaly mode"
            )
            self._tainted = {}

    # The update

    def _check_update(self) -> None:
        """Reports an overflow that was applied to the parameters. One that was skipped is normal."""
        if self._overflow and not all(map(is_finite, self._overflowed)):
            self._report(self._overflow)

    def after_update(self, parameters: Sequence[Tensor]) -> None:
        """Reports a parameter that an optimizer has made NaN. An infinite one may be a mask."""
        self._updated_at = self._scan.site(self._scan.sites.here())
        self._check_update()
        bad = (p for p in parameters if p.grad is not None and not is_finite(p) and p.isnan().any())
        if (first := next(bad, None)) is not None:
            self._report(source_in_parameter(self._scan, first, self._updated_at))

    def after_scaling(self, scale: float) -> None:
        """Takes a scaler's new scale. Below 1, what it keeps skipping is no overflow of its making."""
        if self._overflow and scale < 1:
            found = self._overflow.finding
            summary = (
                f"NaN or infinity begins in the backward of {found.conditions['subject']}, at any scale."
            )
            found.evidence.append(f"The scaler has skipped {count(self._skipped + 1, 'update')} in a row.")
            found.conditions["remedy"] = BACKWARD_ADVICE
            self._report(replace(self._overflow, finding=replace(found, summary=summary)))

    def end_step(self) -> None:
        self._check_update()
        if self._overflow and not self._scan.saw_nan:
            self._scan.journal.note("Gradients overflowed, and those steps were skipped, as a scaler does.")
        self._overflow, self._skipped = None, self._skipped + 1 if self._overflow else 0

    def end(self) -> None:
        if self._tested_loss is not None:
            self.check_roots([self._tested_loss])
        self._check_update()
        if self._skipped > _MOST_SKIPPED and not self._scan.saw_nan:
            why = f"the scaler skipped the last {self._skipped} updates; raise --steps"
            self._scan.journal.leave_out("whether the gradients stop overflowing", Status.FAILED, why)


def _has_scaler() -> bool:
    scalers = (found for found in gc.get_objects() if issubclass(type(found), torch.amp.GradScaler))
    return any(scaler.is_enabled() for scaler in scalers)
