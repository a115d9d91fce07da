"""Judges many tolerances from one measurement of the Jacobians, as stock gradcheck would.

The invariant: an outcome given here is the one that stock gives. Entries that batched rounding could tip
are measured again by plain calls, and whatever is unusual is left to stock.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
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
from gradcheck_cli.ops.tensors import copies_of, random_signed
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.rounding.tolerances import BEYOND_ROUNDING, NOISE_MARGIN

_BATCH_GROWTH = 16  # of the rows that are measured plainly at once


class _CloseCall(Exception):
    """Only stock gradcheck itself can say how this trial ends."""


@dataclass(frozen=True)
class Part:
    """The columns that stock checks in one go: an output, or its imaginary or real half."""

    output: int
    columns: slice


def parts_in_order(jacobians: Jacobians) -> list[Part]:
    blocks = [
        b
        for b, tracked in zip(jacobians.vector_op.outputs, jacobians.vector_op.tracked, strict=True)
        if tracked
    ]
    halves = (1, 0) if any(block.dtype.is_complex for block in blocks) else (0,)
    return [
        Part(index, slice(block.start + half, block.stop, 2) if block.dtype.is_complex else block.span)
        for half in halves
        for index, block in enumerate(blocks)
        if block.size
    ]


@dataclass
class _Entries:
    """Those entries of one input and one part that some setting might reject."""

    rows: Tensor
    columns: Tensor
    analytic: Tensor
    numerical: Tensor
    exact: Tensor  # measured by plain calls


def _doubtful(analytic: Tensor, numerical: Tensor, least: float) -> tuple[Tensor, Tensor]:
    """Returns the rows and columns of the entries that are not within `least` of each other."""
    if least <= 0:
        rows, columns = ((analytic != 0) | (numerical != 0)).nonzero(as_tuple=True)
        return rows, columns
    errors = analytic - numerical
    errors = errors.abs() if errors.is_complex() else errors.abs_()
    if errors.is_cpu and (not errors.numel() or errors.max() <= least):
        errors = errors[:0]  # the maximum is several times quicker than the search
    rows, columns = (~(errors <= least)).nonzero(as_tuple=True)
    return rows, columns


class _Judge:
    def __init__(self, request: JudgeTrials, jacobians: Jacobians) -> None:
        self.request, self.jacobians = request, jacobians
        self.vector_op = jacobians.vector_op
        self.parts = parts_in_order(jacobians)
        self._entries: dict[tuple[float, int, int], _Entries] = {}

    @functools.cached_property
    def spreads(self) -> list[float]:
        evaluator = self.jacobians.backward.evaluator
        if isinstance(evaluator, Vectorized):
            return [0.0] * len(self.parts)  # only a backward that is known to repeat exactly is given to vmap
        gaps = self.jacobians.repeat_gaps
        batched = evaluator is not self.jacobians.plain
        if self.request.repeats_exactly and batched and bool(gaps.any()) and not bool(gaps.isnan().any()):
            raise _CloseCall
        # An input whose difference holds a NaN passes stock's test.
        worst = torch.stack([gaps[:, part.columns].amax(1) for part in self.parts])
        return worst.nan_to_num(0.0, torch.inf).amax(1).tolist()

    def excerpt(self, eps: float) -> Excerpt:
        return self.jacobians.excerpt(eps, [s.rtol for s in self.request.settings if s.eps == eps])

    def _margin(self, eps: float) -> float:
        return NOISE_MARGIN * self.jacobians.forward.slack / eps

    def entries(self, eps: float, part_index: int, input_index: int) -> _Entries:
        key = eps, part_index, input_index
        if key not in self._entries:
            block, columns = self.vector_op.inputs[input_index], self.parts[part_index].columns
            rows = self.excerpt(eps).of(block)
            analytic = as_stock_holds(rows.analytic[:, columns], block)
            numerical = as_stock_holds(rows.numerical[:, columns], block)
            least = (
                min(s.atol for s in self.request.settings) / 2
                - self._margin(eps)
                - NOISE_MARGIN * self.jacobians.backward.slack
            )
            where = _doubtful(analytic, numerical, least)
            exact = torch.full_like(where[0], not self.jacobians.forward.slack, dtype=torch.bool)
            self._entries[key] = _Entries(where[0], where[1], analytic[where], numerical[where], exact)
        return self._entries[key]

    def _measure_plainly(self, entries: _Entries, rows: Tensor, eps: float, part: Part, block: Block) -> None:
        real_rows = torch.stack([2 * rows, 2 * rows + 1], 1).flatten() if block.dtype.is_complex else rows
        coordinates = self.excerpt(eps).of(block).coordinates[real_rows]
        fresh = self.jacobians.measure_central(eps, coordinates, plain=True)
        fresh = as_stock_holds(fresh[:, part.columns], block)
        hit = torch.isin(entries.rows, rows)
        entries.numerical[hit] = fresh[torch.searchsorted(rows, entries.rows[hit]), entries.columns[hit]]
        entries.exact |= hit

    def mismatches(self, setting: Setting, part_index: int, input_index: int) -> bool:
        """Whether stock would reject an entry. Those that a batch's rounding could tip are measured again."""
        entries = self.entries(setting.eps, part_index, input_index)
        if not len(entries.rows):
            return False
        backward_margin = NOISE_MARGIN * self.jacobians.backward.slack
        if not self.jacobians.forward.slack and not backward_margin:
            return not torch.allclose(entries.analytic, entries.numerical, setting.rtol, setting.atol)
        batch, forward_margin = 2, self._margin(setting.eps) * (1 + setting.rtol)
        margin = forward_margin + backward_margin
        # A row that an excerpt has dropped may lie as near the limit as the worst one that it kept.
        too_close = backward_margin if self.jacobians.is_whole else margin + forward_margin
        while True:
            error = (entries.analytic - entries.numerical).abs().double()
            excess = (error - setting.atol - setting.rtol * entries.numerical.abs().double()).nan_to_num(
                torch.inf
            )
            rejected = ~torch.isclose(entries.analytic, entries.numerical, setting.rtol, setting.atol)
            if bool((entries.exact & rejected & (excess >= backward_margin)).any()):
                return True
            doubtful = ~entries.exact & (rejected | (excess > -margin))
            if not bool(doubtful.any()):
                if bool((entries.exact & (rejected | (excess > -too_close))).any()):
                    raise _CloseCall
                return False
            worst = excess.where(doubtful, -torch.inf).topk(min(batch, int(doubtful.sum()))).indices
            self._measure_plainly(
                entries,
                entries.rows[worst].unique(),
                setting.eps,
                self.parts[part_index],
                self.vector_op.inputs[input_index],
            )
            batch *= _BATCH_GROWTH

    @functools.cached_property
    def passes_other_checks(self) -> bool:
        tensors = copies_of(self.vector_op.tensors)
        return passes_cotangent_checks(self.vector_op.op, tensors, sparse=self.request.point.sparse)

    def outcome(self, setting: Setting) -> TrialResult:
        self.excerpt(setting.eps)
        if self.jacobians.plain.rejected:
            raise _CloseCall
        for part_index, part in enumerate(self.parts):
            if self.spreads[part_index] > setting.nondet_tol:
                return TrialResult("not-reentrant")
            for input_index in range(len(self.vector_op.inputs)):
                if self.mismatches(setting, part_index, input_index):
                    return TrialResult(
                        "mismatch",
                        f"Jacobian mismatch for output {part.output} with respect to input {input_index}",
                    )
        if not self.passes_other_checks:
            raise _CloseCall
        cost = self.jacobians.cost
        if cost.stepped < cost.inputs:
            return TrialResult(
                "too-large", f"No mismatch in a sample of {cost.stepped:,} of {cost.inputs:,} inputs"
            )
        return TrialResult("pass")


def _is_ordinary(jacobians: Jacobians) -> bool:
    """Whether the op has one dtype and dense, separate inputs, so that our Jacobians are stock's."""
    vector_op = jacobians.vector_op
    checked = [vector_op.tensors[index] for index in vector_op.op.checked]
    storages = [
        tensor.untyped_storage().data_ptr() for tensor in vector_op.tensors if tensor.layout == torch.strided
    ]
    overlapping = any(0 in tensor.stride() for tensor in checked) or len(set(storages)) < len(storages)
    narrow_complex = vector_op.dtype == torch.float16 and any(
        b.dtype.is_complex for b in (*vector_op.inputs, *vector_op.outputs)
    )
    stand_ins = vector_op.op.flat.stand_ins
    return (
        vector_op.uniform
        and not (stand_ins and stand_ins.whole)
        and bool(parts_in_order(jacobians))
        and len(vector_op.x) > 0
        and not overlapping
        and not narrow_complex
    )


def judge_trials(worker: WorkerState, request: JudgeTrials) -> tuple[TrialResult | None, ...]:
    jacobians = cached_jacobians(worker, request.point, repeats_exactly=request.repeats_exactly)
    if not _is_ordinary(jacobians):
        return (None,) * len(request.settings)
    judge = _Judge(request, jacobians)
    results: list[TrialResult | None] = []
    for setting in request.settings:
        try:
            results.append(judge.outcome(setting))
        except _CloseCall:
            results.append(None)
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
