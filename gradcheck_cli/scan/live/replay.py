"""Makes a recorded call again alone, and compares its gradient with the one that it gave in the step."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from gradcheck_cli.numerics.closeness import relative_difference
from gradcheck_cli.numerics.rerounding import backward_rounding
from gradcheck_cli.ops.generators import restore_generators
from gradcheck_cli.results.model import Size
from gradcheck_cli.results.phrases import count, percent
from gradcheck_cli.rounding.tolerances import MANY, NOISE_MARGIN, breach_limit
from gradcheck_cli.scan.journal import BROKEN_CONTRACT, SHARED_STATE, STATE_ADVICE, finding_at
from gradcheck_cli.scan.live.cases import call_alone
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.live.overwrites import OVERWRITE_ADVICE
from gradcheck_cli.scan.live.samples import Sample, SampledOp, SampledPass
from gradcheck_cli.scan.live.values import is_finite

_LAYOUT_ADVICE = (
    "Handle grad_output in any layout: use its strides in a kernel, and reshape in place of view or "
    "as_strided in Python."
)


def compare_with_step(scan: ScanContext, op: SampledOp) -> None:
    """Reports each recorded call that gave another gradient in the step than it gives alone."""
    for sample in () if op.seen.needs_its_step else op.samples:
        for made in sample.passes:
            if not all(is_finite(kept.values) for kept in made.cotangents.values()):
                continue
            try:
                error = _error_in_step(sample, made)
            except Exception:  # the checks make the call too, and say what it raises
                break
            op.seen.replayed += error is not None and made is sample.passes[0]
            if error:
                _report(scan, sample, made, error)
                break


def _alone(
    sample: Sample, made: SampledPass, factor: float = 1.0, *, dense: bool = False
) -> tuple[float, list[Tensor | None]]:
    """Returns the outputs' distance from the step's, and the gradients for its cotangents times `factor`."""
    inputs, results = call_alone(sample)
    used = dict(zip(sorted(sample.op.used_outputs), results, strict=False))
    forward_gap = relative_difference(results, (sample.outputs[index] for index in used))
    outputs = [used[index] for index in made.cotangents]
    cotangents = [replace(kept, values=kept.values * factor).fresh() for kept in made.cotangents.values()]
    cotangents = [u.contiguous() for u in cotangents] if dense else cotangents
    gradients: list[Tensor | None] = []
    assert outputs[0].grad_fn is not None
    outputs[0].grad_fn.register_hook(
        lambda given, _: gradients.extend(g if g is None else g.clone() for g in given)
    )
    restore_generators(made.generators)
    with made.settings.around_call():
        torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)
    return forward_gap, gradients


def _error_in_step(sample: Sample, made: SampledPass) -> float | None:
    """Returns how wrong the step's gradient is: 0 within noise, or None if the call cannot be made again."""
    (forward_gap, gradients), allowance = _alone(sample, made), sample.rounding.allowance
    if forward_gap > allowance:
        return None
    gap = relative_difference(gradients, made.gradients)
    if gap <= max(allowance, MANY * forward_gap):
        return 0.0
    # Other rounding shows a gradient that is all cancellation, as well as one that varies by itself.
    noise = backward_rounding(gradients, lambda factor: _alone(sample, made, factor)[1])
    return gap if gap > NOISE_MARGIN * max(each.relative for each in noise) else 0.0


def _ignores_strides(sample: Sample, made: SampledPass) -> bool:
    strided, dense = (_alone(sample, made, dense=each)[1] for each in (False, True))
    return relative_difference(strided, dense) > breach_limit(sample.rounding, 0.0)


def _report(scan: ScanContext, sample: Sample, made: SampledPass, error: float) -> None:
    """Names the cause of the difference, from what happened between the call and its backward."""
    name, site, op, writer = sample.op.seen.name, sample.site, sample.op, made.writer
    how = f"{percent(error)} away from" if error < torch.inf else "unlike"
    evidence = [f"In the step, the gradient of {name} is {how} what the same call gives by itself."]
    label, rule, advice = BROKEN_CONTRACT, None, OVERWRITE_ADVICE
    if made.overwritten:
        evidence.append(f"A {made.overwritten} that it saved at {site.line} had changed by the backward.")
    if made.calls_between:
        evidence.append(f"Before its backward came {count(made.calls_between, 'more call')} of {name}.")
    if made is not sample.passes[0]:
        summary = f"{name} gives a wrong gradient on a second backward, which this step makes."
        rule = "single-backward"
        advice = "Leave what the forward saved unchanged in the backward, or add the losses and make one."
    elif writer and writer.op is not op:
        summary = f"{writer.op.seen.name} overwrites a tensor that {name} has saved for its backward."
        site, op, rule = replace(scan.site(writer.origin), step=site.step), writer.op, "overwrites-input"
    elif made.overwritten and not writer:
        summary = f"A tensor that {name} saved for its backward is overwritten before that runs."
    elif not made.overwritten and _ignores_strides(sample, made):
        summary = f"The backward of {name} reads grad_output as if it were contiguous, and here it is not."
        advice = _LAYOUT_ADVICE
    else:
        label, advice = SHARED_STATE, STATE_ADVICE
        summary = f"The backward of {name} reads state that changes after its forward."
        if made.calls_between:
            summary = f"Two uses of {name} share state: a later call changes what this one's backward reads."
    size = Size(error if error < torch.inf else None)
    scan.report(finding_at(site, label, summary, evidence, advice, name, size, rule), op.key)
