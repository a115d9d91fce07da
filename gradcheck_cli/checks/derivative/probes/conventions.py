"""Finds where an op relies on one of autograd's conventions, which make a gradient differ from the slope.

A detached value counts as a constant, `cholesky` defines its gradient for symmetric steps only, and so on.
To "hold" a convention is to change the forward so that finite differences keep to it too.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import get_args

from torch import Tensor

from gradcheck_cli.checks.derivative.data import ConventionsFound, FindConventions
from gradcheck_cli.isolation.messages import Convention, ConventionUse, Point
from gradcheck_cli.numerics.closeness import difference_between, equal_up_to_rounding
from gradcheck_cli.numerics.vector_op import VectorOp
from gradcheck_cli.ops.conventions import Conventions
from gradcheck_cli.ops.shield import writable_copies
from gradcheck_cli.ops.tensors import OTHER_DRAW, gap, is_inexact, random_signed
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState
from gradcheck_cli.rounding.tolerances import FEW_ULPS, breach_limit

_SHIFT = 1 / 4  # of the format's `shift_above_noise`


class _WatchedOp:
    """The op, with each use of a convention recorded, so that it can be held alone."""

    def __init__(self, worker: WorkerState, point: Point, *, symmetric_inputs: bool = False) -> None:
        """Runs the op once to record its uses. With `symmetric_inputs`, square inputs are mirrored first."""
        flat = worker.flat_op(point.wrapped(shielded=False, through_grad=False, conventions=()))
        self.conventions = Conventions(get_args(Convention))
        call = self.conventions.around(flat.call)
        tensors = tuple(map(_symmetrised, flat.tensors)) if symmetric_inputs else flat.tensors
        flat = replace(flat, call=lambda *tensors: call(*writable_copies(tensors)), tensors=tensors)
        self.op = VectorOp(OpUnderTest(flat, worker.pulse))
        self.uses = list(self.conventions.first_values)

    def given_unsymmetric(self) -> list[ConventionUse]:
        """Returns the operators that expect a symmetric matrix and got another."""
        limit = breach_limit(self.op.format, 0.0)
        return [
            use
            for use, matrices in self.conventions.first_values.items()
            if use.kind == "symmetric" and any(difference_between(m, m.mH).relative > limit for m in matrices)
        ]

    def effects(self, uses: Collection[ConventionUse], name: str | None = None) -> dict[ConventionUse, float]:
        """Returns how much each use matters: how far holding it alone changes the outputs at moved inputs.

        The input called `name` moves, or else all do. A detach that no output depends on gets 0.
        """
        op = self.op
        x = op.round(op.x + _SHIFT * op.format.shift_above_noise * op.unit * random_signed(op.x, OTHER_DRAW))
        for slot, block in zip(op.slots, op.inputs, strict=True):
            if name not in (None, slot.name):
                x[block.span] = op.x[block.span]

        def values(*held: ConventionUse) -> Tensor:
            self.conventions.only = held
            return op.values(x)

        free = values()
        if bool(free.isnan().all()):
            return dict.fromkeys(uses, math.inf)  # the op takes no such step, so none can be ruled out
        rounding = FEW_ULPS * op.y_spacing
        return {use: max(0.0, float((gap(values(use), free) - rounding).max())) for use in uses}


def _symmetrised(tensor: Tensor) -> Tensor:
    """Returns a square matrix with its lower triangle mirrored, and any other tensor as it is."""
    if not is_inexact(tensor) or tensor.dim() < 2 or tensor.shape[-1] != tensor.shape[-2]:
        return tensor
    lower = tensor.detach().tril()
    return ((lower + lower.mH + lower.tril(-1) + lower.tril(-1).mH) / 2).requires_grad_(tensor.requires_grad)


def _misused(worker: WorkerState, point: Point, watched: _WatchedOp) -> list[ConventionUse]:
    """Returns the operators, such as cholesky, that get an unsymmetric matrix even from symmetric inputs.

    That is the op's own doing, so no convention excuses it.
    """
    if not (suspects := watched.given_unsymmetric()):
        return []
    with watched.op.ignoring_errors():
        return _WatchedOp(worker, point, symmetric_inputs=True).given_unsymmetric()
    return suspects


def _is_unchanged(worker: WorkerState, point: Point, kinds: Collection[Convention]) -> bool:
    """Whether the op gives the same outputs and gradients with these conventions held, as it must."""
    plain = VectorOp(worker.op_at(point))
    held = VectorOp(worker.op_at(point.wrapped(conventions=(*point.wrappers.conventions, *kinds))))
    u = random_signed(plain.y, OTHER_DRAW)
    own, other = plain.vjp(plain.x, u), held.values_and_gradient(plain.x, u)
    # These two take out of the gradient the part that they leave undefined.
    compared = 1 if {"phase", "triangular"}.intersection(kinds) else 2
    return equal_up_to_rounding(own[:compared], other[:compared], plain.format)


def _stop_for_each_input(watched: _WatchedOp, request: FindConventions) -> dict[str, ConventionUse]:
    """Returns, for each input whose gradient looks wrong, the detach that cuts off most of its effect."""
    stops, found = [use for use in watched.uses if use.kind == "stop-gradient"], {}
    for name in request.inputs if stops else ():
        effects = watched.effects(stops, name if request.point.order == 1 else None)
        if effects[use := max(stops, key=effects.__getitem__)]:
            found[name] = use
    return found


def find_conventions(worker: WorkerState, request: FindConventions) -> ConventionsFound:
    """Returns the conventions that could explain why the gradients of the request's inputs look wrong.

    One counts only if holding it leaves the op's outputs and gradients at these inputs as they are.
    """
    point = request.point
    watched = _WatchedOp(worker, point)
    if not watched.uses:
        return ConventionsFound()
    misused = _misused(worker, point, watched)
    effects = watched.effects([use for use in watched.uses if use.kind != "stop-gradient"])
    # A triangle that is not read moves no output, and a phase may have made the backward raise.
    always, never = {"triangular", *point.wrappers.conventions}, {"steps", *(use.kind for use in misused)}
    operators = [use for use in effects if (effects[use] or use.kind in always) and use.kind not in never]
    if operators and not _is_unchanged(worker, point, {use.kind for use in operators}):
        operators = []
    point = point.wrapped(conventions=(*point.wrappers.conventions, *(use.kind for use in operators)))
    stops = _stop_for_each_input(watched, request)
    rounding = max((use for use in effects if use.kind == "steps"), key=effects.__getitem__, default=None)
    return ConventionsFound(
        tuple(operators),
        stops if stops and _is_unchanged(worker, point, ["stop-gradient"]) else {},
        rounding if rounding and _is_unchanged(worker, point, ["steps"]) else None,
        tuple(misused),
    )
