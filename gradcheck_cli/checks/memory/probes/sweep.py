"""Takes the op through every setup. A stray access ends the worker, and the journal says under which."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from dataclasses import replace

import torch

from gradcheck_cli.checks.memory.data import (
    Allocation,
    Damage,
    Dependence,
    RunSetup,
    Scenario,
    Setup,
    Sweep,
    SweepMemory,
)
from gradcheck_cli.checks.memory.probes.poison import try_poisons
from gradcheck_cli.checks.memory.probes.runner import GuardedCall, GuardedRunner
from gradcheck_cli.native.stack import install_fault_handler
from gradcheck_cli.ops.under_test import OpUnderTest
from gradcheck_cli.ops.worker_state import WorkerState

_MOST_SINGLED_OUT = 6


def run_setup(worker: WorkerState, request: RunSetup) -> tuple[Allocation, ...]:
    install_fault_handler(worker.device.type)
    return tuple(GuardedRunner(worker, request.point).call(request.setup, worker.record).allocations.entries)


def sweep_memory(worker: WorkerState, request: SweepMemory) -> Sweep:
    install_fault_handler(worker.device.type)
    runner = GuardedRunner(worker, request.point)
    sweep = _sweep(runner, request)
    runner.trim()
    return replace(sweep, unguarded=runner.unguarded)


def _sweep(runner: GuardedRunner, request: SweepMemory) -> Sweep:
    raised_at_start = keeps_tensors = False
    if "start" in request.sides:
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
    if exception and plain.misaligns and not raised_at_start:
        return Sweep(exception=exception, needs_alignment=True)
    symptom = _examine(runner, plain, call)
    del call
    runner.trim()
    for scenario in [] if exception else _scenarios(runner.op, runner.outputs or []):
        symptom = symptom or _try_scenario(runner, replace(plain, scenario=scenario))
    if isinstance(symptom, Damage):
        symptom = runner.call(symptom.setup, announce=lambda entry: None).allocations.damage or symptom
    return Sweep(symptom, exception, keeps_tensors=keeps_tensors)


def _examine(runner: GuardedRunner, setup: Setup, baseline: GuardedCall) -> Damage | Dependence | None:
    symptom: Damage | Dependence | None = baseline.allocations.damage
    if setup.alignment > 1:
        symptom = symptom or try_poisons(runner, replace(setup, target="slack"), baseline)
    if baseline.allocations.unwritten:
        symptom = symptom or try_poisons(runner, setup, baseline)
    return symptom


def _try_scenario(runner: GuardedRunner, setup: Setup) -> Damage | Dependence | None:
    # One call under NaN does for most: the plain call has been through every poison.
    if setup.alignment == 1:
        results = runner.call(replace(setup, poison="nan")).results
        if not any(result.values.isnan().any() for result in results):
            return None
        del results
    return _examine(runner, setup, runner.call(setup))


def _scenarios(op: OpUnderTest, outputs: list[int]) -> Iterator[Scenario]:
    yield Scenario("stride-0")
    yield Scenario("strided")
    yield Scenario("zero")
    inputs = [(index, op.flat.slots[index].name) for index in op.checked]
    few = inputs[:_MOST_SINGLED_OUT]
    each_frozen = [(one,) for one in few]
    each_trained = [tuple(other for other in inputs if other != one) for one in few]
    for frozen in dict.fromkeys([*each_frozen, *each_trained, tuple(inputs)]):
        if frozen:
            yield Scenario(frozen=frozen)
    if len(outputs) > 1:
        yield from (Scenario(only_output=index) for index in outputs[:_MOST_SINGLED_OUT])
