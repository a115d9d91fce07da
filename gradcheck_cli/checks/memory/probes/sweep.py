"""Takes the op through every setup. A stray access ends the worker, and the journal says under which."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch

from gradcheck_cli.checks.memory.data import (
    Allocation,
    MemoryReport,
    Poison,
    RunSetup,
    Scenario,
    Setup,
    SweepMemory,
)
from gradcheck_cli.checks.memory.judge import Incident, Stray
from gradcheck_cli.checks.memory.probes.poison import changes, find_dependence
from gradcheck_cli.checks.memory.probes.runner import GuardedCall, GuardedRunner
from gradcheck_cli.ops.worker_state import WorkerState

_MOST_SINGLED_OUT = 6
_POISONS: tuple[Poison, ...] = ("nan", "finite")


def run_setup(worker: WorkerState, request: RunSetup) -> list[Allocation]:
    return GuardedRunner(worker, request.point).call(request.setup, traced=True).allocations.entries


def sweep_memory(worker: WorkerState, request: SweepMemory) -> MemoryReport | None:
    runner = GuardedRunner(worker, request.point)
    report = _sweep(runner, request)
    runner.trim()
    return report and replace(report, unguarded=runner.unguarded)


def _sweep(runner: GuardedRunner, request: SweepMemory) -> MemoryReport | None:
    """Guards each tensor's start and then its end in a plain call, and its end in each other scenario."""
    raised_at_start = keeps_tensors = False
    if request.guards_start:
        held = runner.count_living()
        # A GPU's own thread for the backward may hold on to its tensors for a moment after it returns.
        with torch.autograd.set_multithreading_enabled(False):
            raised_at_start = runner.call(Setup(side="start")).exception is not None
        if runner.count_living() > held:
            gc.collect()
            keeps_tensors = runner.count_living() > held

    plain = Setup(alignment=request.alignment)
    call = runner.call(plain)
    exception = call.exception
    if exception and exception.name == "TorchChanged":
        return Incident(runner.point, plain, exception.stage).dies(exception)
    if exception and plain.misaligns and not raised_at_start:
        return None
    report = _examine(runner, call)
    del call
    runner.trim()
    for scenario in [] if exception else _scenarios(runner):
        report = report or _try_scenario(runner, replace(plain, scenario=scenario))
    slack = f"a read within {plain.alignment} bytes past a tensor's end was seen only if it changes a result"
    notes = [f"The op needs aligned tensors, so {slack}."] if plain.alignment > 1 else []
    return report or MemoryReport(
        notes=notes, gave_up=exception, keeps_tensors=keeps_tensors and not exception
    )


def _overwritten_slack(runner: GuardedRunner, call: GuardedCall) -> MemoryReport | None:
    if not (damage := call.allocations.damage):
        return None
    setup = call.allocations.setup
    tensor, offset, stage = runner.call(setup, traced=True).allocations.damage or damage
    proof = "The bytes just behind the tensor were changed."
    return Incident(runner.point, setup, stage).out_of_bounds(Stray(tensor, "end", offset), "writes", proof)


def _examine(runner: GuardedRunner, baseline: GuardedCall) -> MemoryReport | None:
    """Repeats a call that had zeros, with each poison in the slack and in unwritten tensors."""
    if report := _overwritten_slack(runner, baseline):
        return report
    clean = baseline.allocations.setup
    setups = [replace(clean, target="slack")] if clean.alignment > 1 else []
    setups += [clean] if baseline.allocations.unwritten else []
    for setup, poison in itertools.product(setups, _POISONS):
        call = runner.call(poisoned := replace(setup, poison=poison))
        report, is_suspect = _overwritten_slack(runner, call), any(changes(baseline, call))
        del call
        if report := report or (find_dependence(runner, poisoned) if is_suspect else None):
            return report
    return None


def _try_scenario(runner: GuardedRunner, setup: Setup) -> MemoryReport | None:
    # One call under NaN does for most: the plain call has been through every poison.
    if setup.alignment == 1:
        results = runner.call(replace(setup, poison="nan")).results
        if not any(result.values.isnan().any() for result in results):
            return None
        del results
    return _examine(runner, runner.call(setup))


def _scenarios(runner: GuardedRunner) -> Iterator[Scenario]:
    yield from (Scenario("stride-0"), Scenario("strided"), Scenario("zero"))
    inputs = [(index, runner.op.flat.slots[index].name) for index in runner.op.checked]
    few = inputs[:_MOST_SINGLED_OUT]
    each_frozen = [(one,) for one in few]
    each_trained = [tuple(other for other in inputs if other != one) for one in few]
    for frozen in dict.fromkeys([*each_frozen, *each_trained, tuple(inputs)]):
        if frozen:
            yield Scenario(frozen=frozen)
    if runner.outputs and len(runner.outputs) > 1:
        yield from (Scenario(only_output=index) for index in runner.outputs[:_MOST_SINGLED_OUT])
