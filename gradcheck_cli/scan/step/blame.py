"""Puts a step's disagreement into words, at the line that causes it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradcheck_cli.results.model import Finding, Size, Status
from gradcheck_cli.results.phrases import listed, number, percent
from gradcheck_cli.scan.journal import MOST_NAMED, WRONG_VALUE, finding_at
from gradcheck_cli.scan.live.context import ScanContext
from gradcheck_cli.scan.step.agreement import Fit, in_words
from gradcheck_cli.scan.step.measuring import Balance
from gradcheck_cli.scan.step.preparing import PreparedStep, op_key
from gradcheck_cli.scan.step.records import Trained, behind, upstream
from gradcheck_cli.scan.step.replaying import is_silent_write
from gradcheck_cli.scan.step.tape import is_differentiation
from gradcheck_cli.tape.entries import Call, Kind, carries_gradient, slice_behind
from gradcheck_cli.torch_internals import distributed

# Torch defines their gradients as something other than the slope.
_CONVENTIONS = re.compile(r"embedding|fake_quant|linalg|cholesky|svd|ctc_loss")
_MEAN_OVER_A_BATCH = re.compile(r"mean|.*_loss|.*cross_entropy.*")
_CONTROL = "A replay of the step gives the script's own losses."


def other_objectives(prepared: PreparedStep) -> list[float]:
    """Returns the factors by which the script may mean to differ from the mean of the ranks' losses."""
    ranks = prepared.peers.count
    if ranks == 1:
        return []
    makers = [loss.value.producer for loss in prepared.original.losses if loss.value.producer]
    is_one_loss = (
        len(set(prepared.peers.each(str([loss.flatten()[:8].tolist() for loss in prepared.losses])))) == 1
    )
    is_mean = all(_MEAN_OVER_A_BATCH.fullmatch(c.name) and c.kwargs.get("reduction") != "sum" for c in makers)
    scalar_calls = [
        c for c in behind(prepared.original.losses).calls if "mul" in c.name and not c.inputs[0].shape
    ]
    is_multiplied = any(
        type(arg) in (int, float) and arg == ranks for call in scalar_calls for arg in call.args
    )
    wanted = {ranks: not (is_one_loss or is_mean), 1 / ranks: is_multiplied and prepared.is_joint}
    return [scale for scale, holds in wanted.items() if prepared.peers.any(holds)]


def _talks(scan: ScanContext, call: Call) -> bool:
    if call.kind is Kind.PLAIN:
        return distributed.is_collective(call.function)
    op = scan.journal.ops.get(op_key(call))
    return op.communicates if op else op_key(call).startswith("torch.distributed")


def unwatched_calls(scan: ScanContext, prepared: PreparedStep) -> list[Call]:
    """Returns the calls that only the whole slope can vouch for."""
    return [
        call
        for call in prepared.calls
        if call not in prepared.watched
        and (call.kind in (Kind.CUSTOM, Kind.COMPILED) or _talks(scan, call) or is_silent_write(call))
    ]


def can_be_watched(scan: ScanContext, call: Call) -> bool:
    """Whether it is a call of torch's own that would act the same on copies of its inputs."""
    is_own = call.kind in (Kind.PLAIN, Kind.WRAPPER) or (
        call.kind is Kind.CUSTOM and op_key(call) not in scan.journal.ops
    )
    is_view = any(value.base and value.producer is call for value in call.outputs)
    return is_own and carries_gradient(call) and not is_view and not _talks(scan, call)


class Blame:
    def __init__(self, scan: ScanContext, prepared: PreparedStep) -> None:
        self._scan, self._prepared = scan, prepared

    def _finding(
        self, origin: object, summary: str, evidence: list[str], advice: str, subject: str, *names: str
    ) -> Finding:
        """`names` are those that `--allow RULE:NAME` must cover."""
        found = finding_at(
            self._scan.site(origin), WRONG_VALUE, summary, [*evidence, _CONTROL], advice, subject, Size()
        )
        found.conditions.update({"names": list(names), "in_replay": True})
        return found

    def _report(self, found: Finding, error: float, rule: str | None = None, op: str | None = None) -> None:
        self._scan.report(replace(found, size=Size(error), rule=rule), op)

    def _first_use(self, trained: Trained) -> object:
        values = set(trained.values)
        readers = (
            call for call in self._prepared.calls if not values.isdisjoint((*call.inputs, *call.hidden))
        )
        return next((call.origin for call in readers), self._prepared.record.origin)

    def _gradient_of(self, trained: Trained, fit: Fit) -> str:
        return f"gradient of {trained.name} {in_words(fit, self._prepared.peers.count)}"

    def note_objective(self, scale: float) -> None:
        what = "the sum of the ranks' losses" if scale > 1 else "the loss divided by the number of ranks"
        self._scan.journal.note(f"The gradient is that of {what}, and not of the ranks' mean.")

    # Ranks

    def replicas_apart(self, trained: Sequence[Trained]) -> None:
        names = [each.name for each in trained]
        summary = (
            f"The ranks hold different values of {listed(names, MOST_NAMED)}, and apply one gradient to all."
        )
        advice = "Start the ranks from the same values, with a broadcast, and update them alike."
        evidence = ["So that gradient is right for none of the ranks."]
        self._scan.report(
            self._finding(self._first_use(trained[0]), summary, evidence, advice, "replicas", *names)
        )

    def unsynced(self, trained: Sequence[Trained]) -> None:
        names = [each.name for each in trained]
        summary = (
            f"The gradient of {listed(names, MOST_NAMED)} is not synced, so the ranks' copies drift apart."
        )
        evidence = [
            "The ranks start this step with equal values, and their optimizers get different gradients."
        ]
        advice = (
            "Call the model through its DistributedDataParallel wrapper, with these parameters inside it and "
            "the last backward outside no_sync, or average their gradients yourself."
        )
        if self._prepared.is_joint:
            advice += (
                " If they feed a layer that is split over the ranks, sum its input's gradient over those."
            )
        self._scan.report(
            self._finding(self._first_use(trained[0]), summary, evidence, advice, "unsynced", *names)
        )

    # Between the backward and the optimizer

    def mismatch(self, fits: Mapping[Trained, Fit]) -> None:
        """Takes the parameters whose gradient is not what a replay's backward gives."""
        prepared, names = self._prepared, [each.name for each in fits]
        worst = max(fits, key=lambda each: fits[each].error)
        summary, error = f"The {self._gradient_of(worst, fits[worst])}.", min(fits[worst].error, 1e9)
        total = len(prepared.record.trained)
        evidence = [f"It is wrong for {len(fits)} of {total} parameters: {listed(names, MOST_NAMED)}."]
        recorded, end = prepared.as_recorded(worst), prepared.original.losses[-1].end
        hooks = (
            origin
            for value, origin in prepared.original.hooks.items()
            if not set(recorded.values).isdisjoint(slice_behind([value], end).sources)
        )
        regions = prepared.regions if prepared.record is not prepared.original else []
        subject, rule = worst.name, None
        if (origin := next(hooks, None)) is not None:
            summary, subject, rule = (
                f"A hook changes the gradient: that{summary.removeprefix('The gradient')}",
                "hook",
                "surrogate",
            )
            advice = "Have the hook return None, so that it leaves the gradient as it is."
        elif region := next((each for each in regions if upstream([each], [recorded])), None):
            inside = {call.name: call for call in prepared.watched if upstream([call], [worst])}
            summary, subject = f"When compiled, t{summary[1:]}", "compiled"
            evidence.append("The same code gives the right gradient when it is not compiled.")
            evidence += [f"It holds the custom op {name}." for name in sorted(inside)]
            advice = "Find the code that behaves differently when compiled, or keep it from the compiler."
            origin = (inside.popitem()[1] if len(inside) == 1 else region).origin
        else:
            advice = "Look for what changes it on its way: a hook, a sync between ranks, or a write to .grad."
            is_general = len(fits) == sum(bool(each.values) for each in prepared.record.trained)
            origin = prepared.record.origin if is_general else self._first_use(worst)
        self._report(self._finding(origin, summary, evidence, advice, subject, *names), error, rule)

    # Calls

    def _slopes(self, balance: Balance) -> tuple[str, float]:
        claimed, gap = balance.through_backward, balance.gap
        slope, error = claimed + gap.value, abs(gap.value)
        text = (
            f"Finite differences through this call give a slope of {number(slope, 4)} ± {number(gap.bar, 1)}"
        )
        size = max(abs(slope), balance.scale - error, error)
        return f"{text}, and its backward gives {number(claimed, 4)}.", error / size

    def custom_call(
        self, call: Call, balance: Balance, harmed: tuple[Trained, Fit] | None, *, is_surrogate: bool
    ) -> None:
        text, error = self._slopes(balance)
        summary = f"In this step, the backward of {call.name} is not the derivative of its forward."
        harm = [f"In step {self._prepared.record.step}, the {self._gradient_of(*harmed)}."] if harmed else []
        advice = "Check the backward's formula on the values that this call gets."
        found = self._finding(call.origin, summary, [*harm, text], advice, call.name)
        found.conditions["harm"] = harm
        self._report(found, error, "surrogate" if is_surrogate else None, op_key(call))

    def plain_call(self, call: Call, balance: Balance) -> None:
        if call.kind is not Kind.PLAIN or call.generators or _CONVENTIONS.search(call.name):
            what = f"the gradient through {call.name}"
            return self._scan.journal.leave_out(
                what, Status.NOT_APPLICABLE, "torch defines it by a convention"
            )
        text, error = self._slopes(balance)
        summary = f"For these arguments, torch's gradient of {call.name} is {percent(error)} off."
        advice = "If it writes at indices, remove the duplicates: what is overwritten still gets a gradient."
        return self._report(self._finding(call.origin, summary, [text], advice, call.name, call.name), error)

    def slope(self, trained: Trained, fit: Fit, *, is_unsynced: bool) -> bool:
        """Takes a gradient that is not the losses' slope. Returns whether a cause could be named."""
        prepared, journal = self._prepared, self._scan.journal
        summary, error = f"The {self._gradient_of(trained, fit)}.", fit.error
        evidence = ["The derivative is that of the mean of the ranks' losses."] if prepared.is_joint else []
        suspects = [call for call in unwatched_calls(self._scan, prepared) if upstream([call], [trained])]
        suspects.sort(
            key=lambda call: (call.kind is Kind.WRAPPER, call.kind is not Kind.PLAIN, -call.position)
        )
        if is_unsynced and fit.is_about(prepared.peers.count):
            self.unsynced([trained])
            return True
        if not suspects or any(call.kind is Kind.COMPILED for call in suspects):
            return False
        call, rule = suspects[0], None
        if others := sorted({each.name for each in suspects} - {call.name}):
            evidence.append(f"It also passes through {listed(others, MOST_NAMED)}.")
        if distributed.is_collective(call.function):
            evidence.insert(0, f"It passes through a raw {call.name}, of which autograd knows nothing.")
            advice = "Use the collective from torch.distributed.nn.functional, which has a backward."
        elif call.kind is Kind.PLAIN:
            evidence.insert(0, f"It passes through a tensor that {call.name} changes behind autograd's back.")
            advice, rule = "Change the tensor itself, with gradients on, and not its .data.", "surrogate"
        elif _talks(self._scan, call):
            evidence.insert(0, f"It passes through {call.name}, which talks to other ranks.")
            advice = "The backward must add up every rank's gradient for this input exactly once."
        else:
            twice = ", which is differentiated twice" if any(map(is_differentiation, prepared.calls)) else ""
            evidence.insert(0, f"It passes through {call.name}{twice}.")
            advice = "Fix the backward, and write it in operations that can be differentiated again."
        op = op_key(call) if op_key(call) in journal.ops and call.kind is Kind.CUSTOM else None
        found = self._finding(call.origin, summary, evidence, advice, call.name, trained.name, call.name)
        self._report(found, error, rule, op)
        return True
