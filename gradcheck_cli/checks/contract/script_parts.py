"""Calls that autograd treats as equivalent."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradcheck_cli.checks.script_parts import Case, Named, backward, difference, forward, run
from gradcheck_cli.ops.cotangents import Unused, sliced, stride_zero, transposed
from gradcheck_cli.ops.tensors import largest, signed

Layout = Callable[[Tensor], Tensor]
SPLIT_SEED = 11  # not the seed of grad_output itself, which would split it by sign


def relaid(case: Case, name: str, layout: Layout) -> Named:
    tensor = case.tensors[name]
    return case.copies() | {name: layout(tensor.detach().clone()).requires_grad_(tensor.requires_grad)}


def with_some_frozen(case: Case) -> Iterator[tuple[str, Named]]:
    checked = [name for name, tensor in case.tensors.items() if tensor.requires_grad]
    subsets = [[name] for name in checked if len(checked) > 1]
    subsets += [[other for other in checked if other != name] for name in checked if len(checked) > 2]
    for frozen in subsets:
        tensors = case.copies()
        for name in frozen:
            tensors[name].requires_grad_(False)
        yield f"no gradient is needed for {', '.join(frozen)}", tensors


def breach(when: str, expected: Named, call: Callable[[], Named], tolerance: float) -> str | None:
    try:
        size, name = difference(expected, call())
    except Exception as error:
        print(f"When {when}, the op raises {error!r}")
        # The forward may refuse a layout.
        in_backward = any(
            frame.name == backward.__name__ for frame in traceback.extract_tb(error.__traceback__)
        )
        return f"the backward raises when {when}." if in_backward else None
    print(f"When {when}, the largest relative difference is {size:.3g}")
    return f"when {when}, the {name} is off by {size:.3g} of its size." if size > tolerance else None


def _gradients(results: Named, factor: float = 1.0) -> Named:
    return {name: value * factor for name, value in results.items() if name.startswith("gradient")}


def ignores_zero(case: Case) -> str | None:
    try:
        gradients = _gradients(run(case, change=torch.zeros_like))
    except Exception:
        traceback.print_exc()
        return "the backward raises when grad_output is zero."
    for name, gradient in gradients.items():
        if gradient.any():
            print(f"With a grad_output of zeros, the {name} is as large as {float(gradient.abs().max()):.3g}")
            return f"the {name} is not zero when grad_output is."
    return None


def mishandles_none(case: Case) -> str | None:
    unused = Case(lambda tensors: [Unused.apply(output) for output in forward(case, tensors)], case.tensors)
    try:
        gradients = _gradients(run(unused))
    except Exception:
        traceback.print_exc()
        return "the backward raises when grad_output is None."
    wrong = [name for name, gradient in gradients.items() if largest(gradient)]
    return f"the {wrong[0]} is not zero when grad_output is None." if wrong else None


def not_proportional(case: Case, factor: float, tolerance: float) -> str | None:
    when = f"grad_output is multiplied by {factor:g} and the gradient divided by it"
    return breach(
        when, run(case), lambda: _gradients(run(case, change=lambda u: u * factor), 1 / factor), tolerance
    )


def not_additive(case: Case, tolerance: float) -> str | None:
    def in_halves() -> Named:
        first = _gradients(run(case, change=lambda u: u * (signed(u, SPLIT_SEED) > 0)))
        second = run(case, change=lambda u: u * (signed(u, SPLIT_SEED) <= 0))
        return {name: gradient + second[name] for name, gradient in first.items()}

    return breach("grad_output is sent in two parts and the gradients added", run(case), in_halves, tolerance)


def cotangent_layout_matters(case: Case, tolerance: float) -> str | None:
    def compare(when: str, layout: Layout) -> str | None:
        dense = run(case, change=lambda u: layout(u).clone(memory_format=torch.contiguous_format))
        return breach(f"grad_output {when}", dense, lambda: run(case, change=layout), tolerance)

    return (
        compare("has stride 0", stride_zero)
        or compare("is transposed", transposed)
        or compare("is a strided slice", sliced)
    )


def input_layout_matters(case: Case, name: str, tolerance: float) -> str | None:
    def compare(when: str, layout: Layout) -> str | None:
        return breach(f"{name} {when}", run(case), lambda: run(case, relaid(case, name, layout)), tolerance)

    if not case.tensors[name].is_contiguous():
        return compare("is made contiguous", Tensor.contiguous)
    return compare("is transposed", transposed) or compare("is a strided slice", sliced)


def freezing_matters(case: Case, tolerance: float) -> str | None:
    for when, tensors in with_some_frozen(case):
        try:
            results = run(case, tensors)
        except Exception:
            traceback.print_exc()
            return f"the op raises when {when}."
        if seen := breach(when, run(case), results.copy, tolerance):
            return seen
    return None


def thread_matters(case: Case, tolerance: float) -> str | None:
    def in_one_thread() -> Named:
        with torch.autograd.set_multithreading_enabled(False):
            return run(case)

    return breach("the backward runs in the forward's thread", run(case), in_one_thread, tolerance)
