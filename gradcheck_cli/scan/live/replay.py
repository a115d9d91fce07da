"""Makes a recorded call again alone, and compares its gradient with the one that it gave in the step."""

from __future__ import annotations

from dataclasses import dataclass, replace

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
from gradcheck_cli.scan.live.samples import Sample, SampledPass
from gradcheck_cli.scan.live.values import is_finite, restored

_LAYOUT_ADVICE = (
    "Handle grad_output in any layout: use its strides in a kernel, and reshape in place of view or "
    "as_strided in Python."
)


@dataclass(frozen=True)
class _Alone:
    forward_gap: float  # from the outputs in the step
    gradients: list[Tensor | None]


def _alone(sample: Sample, made: SampledPass, factor: float = 1.0, *, dense: bool = False) -> _Alone:
    """Returns the node's gradients for the step's cotangents times `factor`."""
    inputs, results = call_alone(sample)
    used = dict(zip(sorted(sample.op.used_outputs), results, strict=False))
    forward_gap = relative_difference(results, restored(sample.outputs[index] for index in used))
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
    return _Alone(forward_gap, gradients)


def _error_in_step(sample: Sample, made: SampledPass) -> float | None:
    """Returns how wrong the step's gradient is: 0 within noise, or None if the call cannot be made again."""
    first = _alone(sample, made)
    allowance = sample.rounding.allowance
    if first.forward_gap > allowance:
        return None
    gap = relative_difference(first.gradients, restored(made.gradients))
    if gap <= max(allowance, MANY * first.forward_gap):
        return 0.0
    # Other rounding shows a gradient that is all cancellation, as well as one that varies by itself.
    noise = backward_rounding(first.gradients, lambda factor: _alone(sample, made, factor).gradients)
    return gap if gap > NOISE_MARGIN * max(each.relative for each in noise) else 0.0


def _ignores_strides(sample: Sample, made: SampledPass) -> bool:
    strided, dense = (_alone(sample, made, dense=each).gradients for each in (False, True))
    return relative_difference(strided, dense) > breach_limit(sample.rounding, 0.0)


def replay(scan: ScanContext, sample: Sample) -> None:
    """Reports a call that gave another gradient in the step than it gives alone."""
    seen = scan.journal.ops[sample.op.key]
    for index, made in enumerate(sample.passes):
        if not all(is_finite(kept.values) for kept in made.cotangents.values()):
            continue
        try:
            error = _error_in_step(sample, made)
        except Exception:  # the checks make the call too, and say what it raises
            return None
        seen.replayed += error is not None and not index
        if error:
            return _report(scan, sample, made, error, is_second=index > 0)
    return None


def _report(scan: ScanContext, sample: Sample, made: SampledPass, error: float, *, is_second: bool) -> None:
    name, site, op = sample.op.name, sample.site, sample.op.key
    how = f"{percent(error)} away from" if error < torch.inf else "unlike"
    evidence = [f"In the step, the gradient of {name} is {how} what the same call gives by itself."]
    label, rule, advice = SHARED_STATE, None, STATE_ADVICE
    writer = made.damage and made.damage.writer
    if made.damage:
        evidence.append(f"A {made.damage.tensor} that it saved at {site.line} had changed by the backward.")
    if is_second:
        summary = f"{name} gives a wrong gradient on a second backward, which this step makes."
        label, rule = BROKEN_CONTRACT, "single-backward"
        advice = "Leave what the forward saved unchanged in the backward, or add the losses and make one."
    elif not made.damage and _ignores_strides(sample, made):
        summary = f"The backward of {name} reads grad_output as if it were contiguous, and here it is not."
        label, advice = BROKEN_CONTRACT, _LAYOUT_ADVICE
    elif made.damage and not (writer and writer.op is sample.op):
        summary = f"A tensor that {name} saved for its backward is overwritten before that runs."
        label, advice = BROKEN_CONTRACT, OVERWRITE_ADVICE
        if writer:
            summary = f"{writer.op.name} overwrites a tensor that {name} has saved for its backward."
            site = replace(scan.site(writer.origin), step=site.step)
            op, rule = writer.op.key, "overwrites-input"
        elif made.calls_between:
            evidence.append(f"In between came {count(made.calls_between, 'more call')} of {name}.")
    elif made.calls_between:
        summary = f"Two uses of {name} share state: a later call changes what this one's backward reads."
        evidence.append(f"Before its backward came {count(made.calls_between, 'more call')}.")
    else:
        summary = f"The backward of {name} reads state that changes after its forward."
    size = Size(error if error < torch.inf else None)
    scan.report(finding_at(site, label, summary, evidence, advice, name, size, rule), op)
