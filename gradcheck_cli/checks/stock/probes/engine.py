"""Judges many tolerances from one measurement of the Jacobians, as stock gradcheck would.

The invariant: an outcome given here is the one that stock gives. Entries that batched rounding could tip
are measured again by plain calls, and whatever is unusual is left to stock.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from functools import partial

import torch
from torch import Tensor

from gradcheck_cli.checks.stock.data import JudgeTrials, TrialResult, TryCudaGraph
from gradcheck_cli.checks.stock.probes.trial import passes_cotangent_checks
from gradcheck_cli.numerics.excerpt import Excerpt, as_stock_holds
from gradcheck_cli.numerics.graphs import LARGEST_BATCH, GraphBatches, Graphs, can_capture
from gradcheck_cli.numerics.jacobians import Jacobians
from gradcheck_cli.numerics.kept import cached_jacobians, jacobians_of
from gradcheck_cli.numerics.vector_op import Block, VectorOp
from gradcheck_cli.numerics.vectorized import Vectorized
from gradcheck_cli.ops.tensors import copies_of, dense_among, random_signed
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, NOISE_MARGIN

_BATCH_GROWTH = 16  # of the rows that are measured plainly at once


class _CloseCall(Exception):
    """Only stock gradcheck itself can say how this trial ends."""


def _parts_in_order(vector_op: VectorOp) -> list[tuple[int, slice]]:
    """Returns each output's position and columns, in stock's order. A complex one has two halves."""
    blocks = list(itertools.compress(vector_op.outputs, vector_op.tracked))
    halves = (1, 0) if any(block.dtype.is_complex for block in blocks) else (0,)
    return [
        (index, slice(block.start + half, block.stop, 2) if block.dtype.is_complex else block.span)
        for half in halves
        for index, block in enumerate(blocks)
        if block.size
    ]


class DoubtfulEntries:
    """The entries of one input's Jacobian that some trial might reject, as stock holds them."""

    def __init__(self, excerpt: Excerpt, block: Block, span: slice, floor: float) -> None:
        """Keeps those in the `span` of columns whose error is over the floor."""
        self.excerpt, self.block, self.span = excerpt.of(block), block, span
        analytic = as_stock_holds(self.excerpt.analytic[:, span], block)
        numerical = as_stock_holds(self.excerpt.numerical[:, span], block)
        is_close = (analytic - numerical).abs() <= floor if floor > 0 else (analytic == 0) & (numerical == 0)
        self.rows, self.columns = where = (~is_close).nonzero(as_tuple=True)
        self.analytic, self.numerical = analytic[where], numerical[where]
        self.is_plain = torch.zeros_like(self.rows, dtype=torch.bool)  # it was measured again

    def errors_and_limits(self, setting: Setting) -> tuple[Tensor, Tensor]:
        errors, sizes = (self.analytic - self.numerical).abs().double(), self.numerical.abs().double()
        return errors, setting.atol + setting.rtol * sizes

    def measure_plainly(self, jacobians: Jacobians, eps: float, rows: Tensor) -> None:
        """Replaces the finite differences in these rows, which ascend, by those from plain calls."""
        coordinates = self.excerpt.coordinates.view(-1, 2 if self.block.dtype.is_complex else 1)[rows]
        fresh = jacobians.measure_central(eps, coordinates.flatten(), plain=True)
        fresh = as_stock_holds(fresh[:, self.span], self.block)
        hit = torch.isin(self.rows, rows)
        self.numerical[hit] = fresh[torch.searchsorted(rows, self.rows[hit]), self.columns[hit]]
        self.is_plain |= hit


class _Judge:
    def __init__(self, request: JudgeTrials, jacobians: Jacobians) -> None:
        self.request, self.jacobians, self.vector_op = request, jacobians, jacobians.vector_op
        self.parts = _parts_in_order(self.vector_op)
        self._entries: dict[tuple[float, int, Block], DoubtfulEntries] = {}

    @functools.cached_property
    def spreads(self) -> list[float]:
        """How far two analytic Jacobians are apart, in each part."""
        evaluator = self.jacobians.backward.evaluator
        if isinstance(evaluator, Vectorized):
            return [0.0] * len(self.parts)  # only a backward that is known to repeat exactly is given to vmap
        gaps = self.jacobians.repeat_gaps
        batched = evaluator is not self.jacobians.plain
        if self.request.repeats_exactly and batched and bool(gaps.any()) and not bool(gaps.isnan().any()):
            raise _CloseCall
        # An input whose difference holds a NaN passes stock's test.
        worst = torch.stack([gaps[:, span].amax(1) for _, span in self.parts])
        return worst.nan_to_num(0.0, torch.inf).amax(1).tolist()

    def mismatches(self, setting: Setting, excerpt: Excerpt, part: int, block: Block) -> bool:
        """Whether stock would reject an entry. Those that a batch's rounding could tip are measured again."""
        forward_margin = NOISE_MARGIN * self.jacobians.forward.slack / setting.eps
        backward_margin = NOISE_MARGIN * self.jacobians.backward.slack
        if (key := (setting.eps, part, block)) not in self._entries:
            floor = min(each.atol for each in self.request.settings) / 2 - forward_margin - backward_margin
            self._entries[key] = DoubtfulEntries(excerpt, block, self.parts[part][1], floor)
            self._entries[key].is_plain.fill_(not forward_margin)
        entries = self._entries[key]
        if not (len(entries.rows) and (forward_margin or backward_margin)):
            return not torch.allclose(entries.analytic, entries.numerical, setting.rtol, setting.atol)
        batch, forward_margin = 2, forward_margin * (1 + setting.rtol)
        margin = forward_margin + backward_margin
        # A row that an excerpt has dropped may lie as near the limit as the worst one that it kept.
        too_close = backward_margin if self.jacobians.is_whole else margin + forward_margin
        while True:
            excess = torch.sub(*entries.errors_and_limits(setting)).nan_to_num(torch.inf)
            rejected = ~torch.isclose(entries.analytic, entries.numerical, setting.rtol, setting.atol)
            if (entries.is_plain & rejected & (excess >= backward_margin)).any():
                return True
            undecided = ~entries.is_plain & (rejected | (excess > -margin))
            if not undecided.any():
                if (entries.is_plain & (rejected | (excess > -too_close))).any():
                    raise _CloseCall
                return False
            worst = excess.where(undecided, -torch.inf).topk(min(batch, int(undecided.sum()))).indices
            entries.measure_plainly(self.jacobians, setting.eps, entries.rows[worst].unique())
            batch *= _BATCH_GROWTH

    @functools.cached_property
    def passes_other_checks(self) -> bool:
        tensors = copies_of(self.vector_op.tensors)
        return passes_cotangent_checks(self.vector_op.op, tensors, sparse=self.request.point.sparse)

    def outcome(self, setting: Setting) -> TrialResult:
        rtols = [each.rtol for each in self.request.settings if each.eps == setting.eps]
        excerpt, cost = self.jacobians.excerpt(setting.eps, rtols), self.jacobians.cost
        if self.jacobians.plain.rejected:
            raise _CloseCall
        for part, (output, _) in enumerate(self.parts):
            if self.spreads[part] > setting.nondet_tol:
                return TrialResult("not-reentrant")
            for index, block in enumerate(self.vector_op.inputs):
                if self.mismatches(setting, excerpt, part, block):
                    detail = f"Jacobian mismatch for output {output} with respect to input {index}"
                    return TrialResult("mismatch", detail)
        if not self.passes_other_checks:
            raise _CloseCall
        if cost.stepped < cost.inputs:
            return TrialResult(
                "too-large", f"No mismatch in a sample of {cost.stepped:,} of {cost.inputs:,} inputs"
            )
        return TrialResult("pass")


def _is_ordinary(vector_op: VectorOp) -> bool:
    """Whether the op has one dtype and dense, separate inputs, so that our Jacobians are stock's."""
    checked = [vector_op.tensors[index] for index in vector_op.op.checked]
    storages = [tensor.untyped_storage().data_ptr() for tensor in dense_among(vector_op.tensors)]
    overlapping = any(0 in tensor.stride() for tensor in checked) or len(set(storages)) < len(storages)
    has_complex = any(block.dtype.is_complex for block in (*vector_op.inputs, *vector_op.outputs))
    stand_ins = vector_op.op.flat.stand_ins
    return (
        vector_op.uniform
        and not (stand_ins and stand_ins.whole)
        and bool(_parts_in_order(vector_op))
        and len(vector_op.x) > 0
        and not overlapping
        and not (has_complex and vector_op.dtype == torch.float16)
    )


def judge_trials(worker: WorkerState, request: JudgeTrials) -> tuple[TrialResult | None, ...]:
    jacobians = cached_jacobians(worker, request.point, repeats_exactly=request.repeats_exactly)
    judge = _Judge(request, jacobians)
    results: list[TrialResult | None] = [None] * len(request.settings)
    for at, setting in enumerate(request.settings if _is_ordinary(jacobians.vector_op) else ()):
        with contextlib.suppress(_CloseCall):
            results[at] = judge.outcome(setting)
    return tuple(results)


def try_cuda_graph(worker: WorkerState, request: TryCudaGraph) -> bool:
    vector_op = VectorOp(worker.op_at(request.point))
    vectorized = jacobians_of(worker, request.point, vector_op, repeats_exactly=request.repeats_exactly)
    if vectorized.batched or not can_capture(vector_op):
        return False
    graphs = Graphs(vector_op)
    graphs.load(vector_op)
    _ = graphs.forward, graphs.backward
    # A kernel on the default stream ran once, at capture, and is not in the graph. Other inputs show that.
    moved = vector_op.moved_to(
        vector_op.round(vector_op.x * (1 - random_signed(vector_op.x, 0).abs() * BEYOND_ROUNDING))
    )
    batchers = [partial(GraphBatches, graphs)]
    # A whole batch of samples, since branches that share a scratch buffer only clash when they differ.
    return Jacobians(moved, batchers, batchers, samples=LARGEST_BATCH).batched
