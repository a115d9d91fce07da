"""Finds the parameters that never get a gradient, and the line that cuts them off."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gradcheck_cli.results.model import Size
from gradcheck_cli.results.phrases import count, listed
from gradcheck_cli.scan.journal import MOST_NAMED, WRONG_VALUE, finding_at
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.step.accumulation import GradHistory
from gradcheck_cli.scan.step.records import Loss, behind
from gradcheck_cli.scan.step.tape import StepTape
from gradcheck_cli.tape.entries import Call, Value

_FLAT = ("round", "floor", "ceil", "trunc", "sign")
_FUNCTION_ADVICE = (
    "A Function's result has a gradient only if one of its arguments has. "
    "For a checkpoint, pass use_reentrant=False."
)
_INTO_PYTHON = "their effect is turned into Python numbers"
_ADVICE = "Remove what cuts them off from the loss, or take them out of the optimizer."


@dataclass(frozen=True)
class GradientCut:
    origin: Any
    how: str  # a clause
    advice: str = _ADVICE


def find_cuts(
    tape: StepTape, losses: Sequence[Loss], leaves: Mapping[int, GradHistory]
) -> Iterable[tuple[GradHistory, GradientCut]]:
    """Yields where each of these leaves is cut off, if the forward reads it. They go by their id."""
    readers: dict[Value | int, list[Call]] = defaultdict(list)  # a leaf goes by its id
    for call in tape.calls:
        for value in call.operands:
            readers[value if value.leaf is None else id(value.leaf)].append(call)
    needed = set(behind(losses, follows_detached=True).calls)
    flat = {call for call in behind(losses).calls if call.name in _FLAT}
    for key, history in leaves.items():
        if history.had_gradient and not (flat and history.steps > 1):  # a factor may start at zero
            continue
        if cut := _follow(tape, key, readers, needed, flat if history.had_gradient else None):
            yield history, cut
        elif key in tape.cut_reads and not history.had_gradient:
            how = "they are read inside a Function or checkpoint, none of whose arguments requires grad"
            yield history, GradientCut(tape.cut_reads[key], how, _FUNCTION_ADVICE)


def _follow(
    tape: StepTape, leaf: int, readers: Mapping[Any, list[Call]], needed: set[Call], flat: set[Call] | None
) -> GradientCut | None:
    """Follows a parameter forward, as far as its results carry a gradient.

    If it gets a gradient of zero, only one of the `flat` calls can be to blame.
    """
    # What only logs or copies a parameter is outside any module, and leads to no loss.
    pending = [call for call in readers[leaf] if call.has_grad and (call in needed or call.origin.module)]
    seen, cuts, ends = set(pending), list[tuple[bool, GradientCut]](), list[Call]()
    while pending:
        call = pending.pop()
        if flat and call in flat:
            return GradientCut(call.origin, f"their effect passes through {call.name}, whose slope is 0")
        results = [*call.outputs, *(value.owner for value in call.written)]
        if not call.carries_gradient or not any(value.requires_grad for value in results):
            how = f"their effect passes through {call.name}" + ("" if call.has_grad else " under no_grad")
            cuts.append((call in needed, GradientCut(call.origin, f"{how}, which has no gradient")))
            continue
        following = [each for value in results for each in readers.get(value, ()) if each is not call]
        exits = [GradientCut(tape.exits[value], _INTO_PYTHON) for value in results if value in tape.exits]
        cuts += [(False, each) for each in exits]
        if not following and not exits:
            ends.append(call)
        pending += [each for each in following if each not in seen]
        seen.update(following)
    if flat:
        return None
    if cuts:
        return max(cuts, key=lambda entry: entry[0])[1]
    # A library may compute more than its caller wants, as with a pooler.
    own = [call for call in ends if not call.origin.library_line and call not in needed]
    return GradientCut(own[-1].origin, "the result of this line is never used") if own else None


def report_flow(
    scan: ScanContext,
    histories: Iterable[GradHistory],
    cuts: Mapping[GradHistory, GradientCut],
    names: Mapping[int, str],
    frozen: Sequence[Tensor],
) -> None:
    """Reports the parameters that are cut off, and notes those that are frozen or unused."""

    def named(parameters: Iterable[Tensor]) -> list[str]:
        return [names.get(id(each)) or f"a {list(each.shape)} tensor" for each in parameters]

    by_cut: dict[tuple[object, str], list[GradHistory]] = defaultdict(list)
    unused, at_times = [], []
    for history in (each for each in histories if each.steps and each.parameter.requires_grad):
        cut = cuts.get(history)
        if history.steps_with_gradient:
            at_times += [history] if history.steps - history.steps_with_gradient > 1 else []
        elif cut:
            by_cut[cut.origin.line, cut.how].append(history)
        else:
            unused.append(history)
    for group in by_cut.values():
        cut, all_names = cuts[group[0]], named(each.parameter for each in group)
        summary = f"No gradient ever reaches {listed(all_names, MOST_NAMED)}, though the forward reads them."
        evidence = [f"They are cut off here: {cut.how}.", f"That held in {count(group[0].steps, 'update')}."]
        site = replace(scan.site(cut.origin), step=1)
        found = finding_at(
            site, WRONG_VALUE, summary, evidence, cut.advice, all_names[0], Size(1.0, 1.0), "no-gradient"
        )
        found.conditions["names"] = all_names
        scan.report(found)
    for what, parameters in (
        ("Frozen", frozen),
        ("Unused, or with a gradient of zero", [each.parameter for each in unused]),
        ("Unused in some steps", [each.parameter for each in at_times]),
    ):
        if parameters:
            scan.journal.note(f"{what}: {listed(named(parameters), MOST_NAMED)}.")
    scan.did("gradient flow")
