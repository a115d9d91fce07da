"""Puts a step's disagreement into words, at the line that causes it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradcheck_cli.results.model import Size, Status
from gradcheck_cli.results.phrases import listed, number, percent
from gradcheck_cli.scan.journal import MOST_NAMED, WRONG_VALUE, finding_at
from gradcheck_cli.scan.step.agreement import Fit, in_words
from gradcheck_cli.scan.step.balances import Imbalance
from gradcheck_cli.scan.step.preparing import PreparedStep
from gradcheck_cli.scan.step.records import Trained
from gradcheck_cli.tape.entries import Kind, slice_behind
from gradcheck_cli.torch_internals import distributed

# Torch defines their gradients as something other than the slope.
_CONVENTIONS = re.compile(r"embedding|fake_quant|linalg|cholesky|svd|ctc_loss")
_CONTROL = "A replay of the step gives the script's own losses."


class _Claim(NamedTuple):
    origin: object
    summary: str
    evidence: list[str]
    advice: str
    subject: str  # by which a baseline knows it
    names: Sequence[str] = ()  # that `--allow RULE:NAME` must cover
    error: float | None = None


def _report(
    step: PreparedStep,
    claim: _Claim,
    rule: str | None = None,
    op: str | None = None,
    harm: Sequence[str] = (),
) -> None:
    site, evidence = step.scan.site(claim.origin), [*harm, *claim.evidence, _CONTROL]
    found = finding_at(
        site, WRONG_VALUE, claim.summary, evidence, claim.advice, claim.subject, Size(claim.error), rule
    )
    found.conditions.update({"names": list(claim.names), "in_replay": True, "harm": list(harm)})
    step.scan.report(found, op)


def _first_use(step: PreparedStep, trained: Trained) -> object:
    readers = (call for call in step.record.calls if trained in step.record.among(call.operands))
    return next((call.origin for call in readers), step.record.origin)


def _gradient_of(step: PreparedStep, trained: Trained, fit: Fit) -> str:
    return f"of {trained.name} {in_words(fit, step.peers.count)}"


# Ranks


def note_objective(step: PreparedStep, scale: float) -> None:
    what = "the sum of the ranks' losses" if scale > 1 else "the loss divided by the number of ranks"
    step.scan.journal.note(f"The gradient is that of {what}, and not of the ranks' mean.")


def replicas_apart(step: PreparedStep, trained: Sequence[Trained]) -> None:
    names = [each.name for each in trained]
    summary = (
        f"The ranks hold different values of {listed(names, MOST_NAMED)}, and apply one gradient to all."
    )
    evidence = ["So that gradient is right for none of the ranks."]
    advice = "Start the ranks from the same values, with a broadcast, and update them alike."
    _report(step, _Claim(_first_use(step, trained[0]), summary, evidence, advice, "replicas", names))


def unsynced(step: PreparedStep, trained: Sequence[Trained]) -> None:
    names = [each.name for each in trained]
    summary = f"The gradient of {listed(names, MOST_NAMED)} is not synced, so the ranks' copies drift apart."
    evidence = ["The ranks start this step with equal values, and their optimizers get different gradients."]
    advice = (
        "Call the model through its DistributedDataParallel wrapper, with these parameters inside it and "
        "the last backward outside no_sync, or average their gradients yourself."
    )
    if step.is_joint:
        advice += " If they feed a layer that is split over the ranks, sum its input's gradient over those."
    _report(step, _Claim(_first_use(step, trained[0]), summary, evidence, advice, "unsynced", names))


# Between the backward and the optimizer


def mismatch(step: PreparedStep, fits: Mapping[Trained, Fit]) -> None:
    """Reports the parameters whose gradient is not what a replay's backward gives."""
    record, names = step.original, [each.name for each in fits]
    worst = max(fits, key=lambda each: fits[each].error)
    wrong, error = _gradient_of(step, worst, fits[worst]), min(fits[worst].error, 1e9)
    evidence = [
        f"It is wrong for {len(fits)} of {len(record.trained)} parameters: {listed(names, MOST_NAMED)}."
    ]
    for value, origin in record.hooks.items():
        if worst in record.among(slice_behind([value], record.losses[-1].end).sources):
            summary = f"A hook changes the gradient: that {wrong}."
            advice = "Have the hook return None, so that it leaves the gradient as it is."
            return _report(step, _Claim(origin, summary, evidence, advice, "hook", names, error), "surrogate")
    for region in step.regions if step.record is not record else ():
        if worst in record.upstream(region):
            inside = {call.name: call for call in step.watched if worst in step.record.upstream(call)}
            summary = f"When compiled, the gradient {wrong}."
            evidence.append("The same code gives the right gradient when it is not compiled.")
            evidence += [f"It holds the custom op {name}." for name in sorted(inside)]
            advice = "Find the code that behaves differently when compiled, or keep it from the compiler."
            origin = (inside.popitem()[1] if len(inside) == 1 else region).origin
            return _report(step, _Claim(origin, summary, evidence, advice, "compiled", names, error))
    advice = "Look for what changes it on its way: a hook, a sync between ranks, or a write to .grad."
    origin = record.origin if len(fits) == len(set(step.record.owners.values())) else _first_use(step, worst)
    return _report(step, _Claim(origin, f"The gradient {wrong}.", evidence, advice, worst.name, names, error))


# Calls


def _slopes(wrong: Imbalance) -> tuple[str, float]:
    """Returns the two slopes in words, and the relative error."""
    claimed, gap = wrong.balance.through_backward, wrong.balance.gap
    slope, error = claimed + gap.value, abs(gap.value)
    text = f"Finite differences through this call give a slope of {number(slope, 4)} ± {number(gap.bar, 1)}"
    size = max(abs(slope), wrong.balance.scale - error, error)
    return f"{text}, and its backward gives {number(claimed, 4)}.", error / size


def custom_call(
    step: PreparedStep, wrong: Imbalance, harmed: tuple[Trained, Fit] | None, *, is_surrogate: bool
) -> None:
    call, (text, error) = wrong.call, _slopes(wrong)
    summary = f"In this step, the backward of {call.name} is not the derivative of its forward."
    harm = [f"In step {step.record.step}, the gradient {_gradient_of(step, *harmed)}."] if harmed else []
    advice = "Check the backward's formula on the values that this call gets."
    claim = _Claim(call.origin, summary, [text], advice, call.name, error=error)
    _report(step, claim, "surrogate" if is_surrogate else None, call.key, harm)


def plain_call(step: PreparedStep, wrong: Imbalance) -> None:
    call, (text, error) = wrong.call, _slopes(wrong)
    if call.kind is not Kind.PLAIN or call.generators or _CONVENTIONS.search(call.name):
        what = f"the gradient through {call.name}"
        return step.scan.journal.leave_out(what, Status.NOT_APPLICABLE, "torch defines it by a convention")
    summary = f"For these arguments, torch's gradient of {call.name} is {percent(error)} off."
    advice = "If it writes at indices, remove the duplicates: what is overwritten still gets a gradient."
    return _report(step, _Claim(call.origin, summary, [text], advice, call.name, [call.name], error))


def slope(step: PreparedStep, trained: Trained, fit: Fit) -> bool:
    """Reports a gradient that is not the losses' slope. Returns False if no cause could be named."""
    suspects = [call for call in step.unwatched if trained in step.record.upstream(call)]
    if not suspects or any(call.kind is Kind.COMPILED for call in suspects):
        return False
    call = min(suspects, key=lambda c: (c.kind is Kind.WRAPPER, c.kind is not Kind.PLAIN, -c.position))
    rule = None
    if distributed.is_collective(call.function):
        through = f"a raw {call.name}, of which autograd knows nothing"
        advice = "Use the collective from torch.distributed.nn.functional, which has a backward."
    elif call.kind is Kind.PLAIN:
        through = f"a tensor that {call.name} changes behind autograd's back"
        advice, rule = "Change the tensor itself, with gradients on, and not its .data.", "surrogate"
    elif step.talks(call):
        through = f"{call.name}, which talks to other ranks"
        advice = "The backward must add up every rank's gradient for this input exactly once."
    else:
        through = (
            f"{call.name}, which is differentiated twice" if step.meter.replay.is_second_order else call.name
        )
        advice = "Fix the backward, and write it in operations that can be differentiated again."
    evidence = [f"It passes through {through}."]
    if step.is_joint:
        evidence.append("The derivative is that of the mean of the ranks' losses.")
    if others := sorted({each.name for each in suspects} - {call.name}):
        evidence.append(f"It also passes through {listed(others, MOST_NAMED)}.")
    summary = f"The gradient {_gradient_of(step, trained, fit)}."
    claim = _Claim(call.origin, summary, evidence, advice, call.name, [trained.name, call.name], fit.error)
    _report(step, claim, rule, call.key if call.op and call.key in step.scan.journal.ops else None)
    return True
