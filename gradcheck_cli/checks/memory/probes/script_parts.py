"""Makes the memory check's own guarded call, without a worker. It is copied into scripts."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.checks.memory.data import Setup
from gradcheck_cli.checks.memory.probes.allocations import Allocations
from gradcheck_cli.checks.memory.probes.arena import Arena
from gradcheck_cli.checks.memory.probes.arrays import numpy_poisoned
from gradcheck_cli.checks.memory.probes.mode import guarding
from gradcheck_cli.checks.memory.probes.runner import admitted, laid_out
from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.ops.generators import seed_generators
from gradcheck_cli.ops.tensors import signed_like
from gradcheck_cli.ops.under_test import pull_back

NamedOp = Callable[[dict[str, Tensor]], Sequence[Tensor]]


def _forward_and_backward(op: NamedOp, inputs: dict[str, Tensor], allocations: Allocations) -> list[Tensor]:
    scenario = allocations.setup.scenario
    frozen = [name for _, name in scenario.frozen]
    given = {name: admitted(allocations, x, "input", name) for name, x in inputs.items()}
    trained = [
        x.requires_grad_() for name, x in given.items() if inputs[name].requires_grad and name not in frozen
    ]
    seed_generators(0)
    with guarding(allocations), numpy_poisoned(allocations):
        outputs = op(given)
    used = [y for at, y in enumerate(outputs) if y.requires_grad and scenario.only_output in (None, at)]
    sent = [
        admitted(allocations, laid_out(u, scenario.cotangents), "cotangent", "") for u in signed_like(used, 0)
    ]
    with guarding(allocations), numpy_poisoned(allocations):
        gradients = pull_back(used, trained, sent)
    allocations.inspect_slack(in_forward=False)
    if allocations.damage:
        sys.exit("Reproduced: the op writes to the bytes behind a tensor.")
    return [result.detach().clone() for result in (*outputs, *gradients)]


def compare_guarded_calls(op: NamedOp, inputs: dict[str, Tensor], setup: Setup, tolerance: float) -> None:
    """Makes one forward and backward with zeros in unwritten memory, and one with the setup's poison."""
    arena, resized = Arena(torch.device("cpu")) if setup.side else None, set[int]()

    def results(setup: Setup) -> list[Tensor]:
        known = len(resized)
        try:
            return _forward_and_backward(op, inputs, Allocations(arena, setup, None, resized))
        except Exception:
            if len(resized) == known:
                raise
        return results(setup)  # a storage that the op resizes gets no guard this time

    clean = results(replace(setup, poison="zero"))
    if setup.poison != "zero" and (change := relative_difference(clean, results(setup))) > tolerance:
        sys.exit(
            f"Reproduced: with poison in memory that it should not read, a result changes by {change:.3g}."
        )
