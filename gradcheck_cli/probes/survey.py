"""Calls the op once in each direction."""

from __future__ import annotations

import os

import torch

from gradcheck_cli.evidence.survey import DescribeMachine, Machine, Survey, TakeSurvey
from gradcheck_cli.ops.tensors import is_inexact, largest, real_size, signed_like
from gradcheck_cli.probes.bench import Bench


def describe_machine(bench: Bench, request: DescribeMachine) -> Machine:
    count = torch.cuda.device_count() if request.with_gpus and torch.cuda.is_available() else 0
    gpus = [torch.cuda.get_device_properties(index) for index in range(count)]
    smallest = min((gpu.total_memory for gpu in gpus), default=0)
    return Machine(str(torch.__version__), tuple(gpu.name for gpu in gpus), smallest)


def take_survey(bench: Bench, request: TakeSurvey) -> Survey:
    subject = bench.subject(request.point)
    tensors = subject.fresh_tensors()
    results = subject.forward(tensors)
    # A kernel's fault or hang only shows when it is waited for.
    bench.pulse.enter("forward")
    bench.synchronize()
    inputs = [tensors[index] for index in subject.checked]
    outputs = [results[index] for index in subject.differentiable(results)]
    dense = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in (*inputs, *outputs))
    finite = not dense or all(bool(output.isfinite().all()) for output in outputs)
    backward = None
    if dense:
        try:
            subject.backward(outputs, inputs, signed_like(outputs, request.point.seed))
            bench.pulse.enter("backward")
            bench.synchronize()
        except Exception as error:
            backward = bench.survivable(error)
    return Survey(
        inputs=sum(map(real_size, inputs)),
        outputs=sum(map(real_size, outputs)),
        finite=finite,
        differentiable=any(result.requires_grad for result in results),
        untracked=tuple(
            i for i, result in enumerate(results) if is_inexact(result) and not result.requires_grad
        ),
        dense=dense,
        backward=backward,
        notes=subject.case.notes,
        sizes=tuple(largest(tensor.detach()) for tensor in inputs) if dense else (),
        configures_driver=any(
            name.startswith("CUDA_") for name, _ in bench.environment.items() ^ os.environ.items()
        ),
    )
