"""The backward against finite differences of the forward."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradcheck_cli.checks.script_parts import Case, Named, backward, differentiable, forward
from gradcheck_cli.isolation.messages import Convention
from gradcheck_cli.ops.accumulating import ThroughGrad
from gradcheck_cli.ops.conventions import Conventions
from gradcheck_cli.ops.tensors import as_real, is_inexact, real_size, signed, signed_like
from gradcheck_cli.rounding.tolerances import FEW

SHORTEST_STEP = 1e-9  # relative; below it even float64's differences are mostly rounding


class JacobianEntry(NamedTuple):
    """One entry of the Jacobian."""

    input: str
    element: list[int]
    output: int  # among the real numbers of all differentiable outputs, flattened


class Rung(NamedTuple):
    step: float
    left: float
    right: float
    central: float
    rounding: float  # what rounding the output alone can add to `central`


def in_float64(case: Case, at: Named) -> Case:
    """`case` on the very numbers of `at`, widened."""
    wide = {
        name: tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64))
        if is_inexact(tensor)
        else tensor
        for name, tensor in at.items()
    }
    return Case(case.call, {name: wide[name].requires_grad_(t.requires_grad) for name, t in at.items()})


def moved(case: Case, distance: float, seed: int) -> Case:
    """The op a little way off, where no input sits on a kink or a zero."""
    tensors = case.copies()
    checked = [as_real(tensor.detach()) for tensor in tensors.values() if tensor.requires_grad]
    sizes = [tensor.numel() for tensor in checked]
    shifts = signed(checked[0].new_empty(sum(sizes)), seed).split(sizes)
    for tensor, shift in zip(checked, shifts, strict=True):
        typical = float(tensor[tensor != 0].abs().median()) if tensor.any() else 1.0
        reach = distance * tensor.abs().clamp(min=typical)
        tensor.add_(shift.view(tensor.shape) * reach)
    return Case(case.call, tensors)


def along(case: Case, names: list[str], scale: bool) -> Case:
    """Returns the op as a function of t, which shifts or scales these inputs. At 1 they are as drawn."""

    def call(tensors: Named) -> Any:
        inputs, t = case.copies(), tensors["t"] - 1
        for name in names:
            x = inputs[name].detach()
            change = (
                x.nan_to_num(0.0, 0.0, 0.0)
                if scale
                else torch.ones_like(x) * (1 + 1j if x.is_complex() else 1)
            )
            inputs[name] = (x + t.expand(x.shape).to(x.device) * change).to(x.dtype)
        return case.call(inputs)

    return Case(call, {"t": torch.ones((), dtype=torch.float64, requires_grad=True)})


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([as_real(tensor.detach()).reshape(-1).double().cpu() for tensor in tensors])


def _number(tensor: Tensor, entry: JacobianEntry, part: int) -> Tensor:
    """A view of the entry's input element, or of its real or imaginary part."""
    return as_real(tensor.detach())[(*entry.element, part) if tensor.is_complex() else tuple(entry.element)]


def analytic(case: Case, entry: JacobianEntry, part: int) -> float:
    tensors = case.copies()
    outputs = forward(case, tensors)
    cotangents = [output.new_zeros(output.shape) for output in outputs]
    start = 0
    for cotangent in cotangents:
        if 0 <= entry.output - start < real_size(cotangent):
            as_real(cotangent).view(-1)[entry.output - start] = 1
        start += real_size(cotangent)
    return float(_number(backward(outputs, tensors, cotangents)[f"gradient of {entry.input}"], entry, part))


def ladder(case: Case, entry: JacobianEntry, part: int) -> list[Rung]:
    """Differences over ever longer steps, each divided by the step really taken."""
    outputs = case.call(case.copies())
    kept = differentiable(outputs)
    precision = max(torch.finfo(outputs[at].dtype).eps for at in kept)

    def sample(step: float) -> tuple[float, float]:
        tensors = case.copies()
        x = float(_number(tensors[entry.input], entry, part).add_(step))
        try:
            outputs = case.call(tensors)
        except Exception:  # the step has left the op's domain
            return x, math.nan
        return x, float(_flat([outputs[at] for at in kept])[entry.output])

    (x, y), rungs = sample(0.0), []
    values = case.tensors[entry.input].detach()
    unit = max(abs(x), float(values.abs().median())) or 1.0
    step = unit * max(torch.finfo(values.dtype).eps * FEW, SHORTEST_STEP)
    while step < unit:
        (x0, y0), (x1, y1) = sample(-step), sample(step)
        rounding = precision * abs(y) / (x1 - x0)
        rungs.append(Rung(step, (y - y0) / (x - x0), (y1 - y) / (x1 - x), (y1 - y0) / (x1 - x0), rounding))
        step *= FEW if values.dtype.to_real() == torch.float64 else 2
    return [rung for rung in rungs if math.isfinite(rung.central)]


def steadiest(rungs: list[Rung]) -> tuple[Rung, float]:
    """The step that agrees best with its neighbours, and its error bar. The backward has no say in it."""
    bars = [
        (max(abs(before.central - rung.central), abs(after.central - rung.central)) + rung.rounding, rung)
        for before, rung, after in zip(rungs, rungs[1:], rungs[2:], strict=False)
    ]
    # Steps that are lost in rounding inside the op agree on zero, and then longer ones show the slope.
    lost = len(list(itertools.takewhile(lambda rung: not rung.central, rungs)))
    bar, rung = min(bars[lost:] if 0 < lost < len(bars) // 2 else bars)
    return rung, bar


def wrong_value(
    case: Case, entry: JacobianEntry, tolerance: float, precise: Callable[[Named], Case] | None = None
) -> str | None:
    """`precise` gives a more precise forward of the same function, to take the differences of."""
    for part in range(2 if case.tensors[entry.input].is_complex() else 1):
        claimed = analytic(case, entry, part)
        rungs = ladder(precise(case.tensors) if precise else case, entry, part)
        if len(rungs) <= 2:
            print("The forward is not finite around this point.")
            continue
        best, bar = steadiest(rungs)
        value = float(_number(case.tensors[entry.input], entry, part))
        place = f"{entry.input}{entry.element or ''}{'.imag' if part else ''}"
        print(f"Slope of output element {entry.output} by {place} = {value:.9g}")
        print(f"{'step':>10} {'left':>16} {'central':>16} {'right':>16}")
        for rung in rungs:
            slopes = f"{rung.left:16.9g} {rung.central:16.9g} {rung.right:16.9g}"
            print(f"{rung.step:10.1e} {slopes}{'  <- steadiest' if rung is best else ''}")
        print(f"{'backward':>10} {'':16} {claimed:16.9g}")
        if not abs(claimed - best.central) <= max(tolerance, bar):
            return f"backward gives {claimed:.9g}, and the slope is {best.central:.9g} +- {bar:.1g}."
    return None


def not_finite(case: Case) -> str | None:
    tensors = case.copies()
    outputs = forward(case, tensors)
    if bad := int((~_flat(outputs).isfinite()).sum()):
        return f"the forward gives {bad} values that are not finite."
    print("The forward is finite.")
    for name, gradient in backward(outputs, tensors, signed_like(outputs, 0)).items():
        if elements := (~gradient.isfinite()).nonzero().tolist():
            first = gradient[tuple(elements[0])].item()
            return f"the {name} is {first} at {elements[0]}, and not finite in {len(elements)} elements."
    return None


def keeping_to(case: Case, kinds: Sequence[Convention]) -> Case:
    """Returns the op with whatever these conventions leave out of the gradient held fixed."""
    flat = Conventions(kinds).around(
        lambda *tensors: tuple(case.call(dict(zip(case.tensors, tensors, strict=True))))
    )
    flat(*case.copies().values())
    return Case(lambda tensors: flat(*(tensors[name] for name in case.tensors)), case.tensors)


def read_from_grad(case: Case) -> Case:
    """Returns the op with its gradients taken by backward(), and read from .grad."""

    def flat(*tensors: Tensor) -> Sequence[Tensor]:
        return case.call(dict(zip(case.tensors, tensors, strict=True)))

    return Case(
        lambda given: ThroughGrad.apply(flat, (), *(given[name] for name in case.tensors)), case.tensors
    )


def summed_by_size(case: Case) -> Case:
    """Returns the op with one output: the sum of the absolute values of those that have a gradient."""

    def call(tensors: Named) -> Sequence[Tensor]:
        return [torch.stack([y.abs().double().sum() for y in case.call(tensors) if y.requires_grad]).sum()]

    return Case(call, case.tensors)
