"""The call to paste, and the words around it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from gradcheck_cli.checks.base import Examination
from gradcheck_cli.checks.facts import Survey, WiderForward
from gradcheck_cli.checks.stock.data import Masking, RepeatsUnder, TakesUndefined
from gradcheck_cli.checks.stock.settings import GOOD_DETECTION, Proposal
from gradcheck_cli.results.model import Finding, Fix, FixSettings
from gradcheck_cli.results.phrases import listed, number, percent

_PIN_TORCH = """\
def pinned(*args):
    torch.manual_seed(0)
    return fn(*args)
"""
_PIN_ALL = """\
import random
import numpy

def pinned(*args):
    torch.manual_seed(0)
    numpy.random.seed(0)
    random.seed(0)
    return fn(*args)
"""


def _exact(value: float) -> str:
    return short if float(short := number(value, 8)) == value else repr(value)


class FixedTest:
    """What a test of these examinations needs whatever its dtype and tolerances, such as a seed."""

    def __init__(self, targets: Sequence[Examination]) -> None:
        self.targets, self.main, ask = targets, targets[0], targets[0].workers.ask
        self.cost = max((t.fact(Survey).cost for t in targets), key=lambda cost: cost.inputs + cost.outputs)
        self.is_random = any(target.is_random for target in targets)
        pins = (_PIN_TORCH, _PIN_ALL) if self.is_random else ()
        # The shortest code under which the op repeats itself.
        self.pin = next((pin for pin in pins if ask(RepeatsUnder(self.main.point, pin)) is True), None)
        fitted = [masking.point.masked for t in targets for masking in t.facts(Masking) if masking.unstored]
        self.masked = all(fitted) if fitted else self.main.point.masked
        self.skips_undefined = any(t.point.sparse and ask(TakesUndefined(t.point)) is False for t in targets)

    def code(self, proposal: Proposal, checks: Iterable[str]) -> str:
        """Returns the code to paste, which is also the code that is run to verify it."""
        setting, clearance = vars(proposal.setting), proposal.clearance
        options = [
            f"{name}={_exact(value)}" for name, value in setting.items() if value or name != "nondet_tol"
        ]
        if self.masked or self.main.point.masked:
            options.append(f"masked={self.masked}")
        if self.skips_undefined:
            options.append("check_undefined_grad=False")
        clear = f", at least {number(clearance)} from any kink" if clearance else ""
        calls = (
            f"{check}({'pinned' if self.pin else 'fn'}, inputs, {', '.join(options)})" for check in checks
        )
        return "\n".join(
            filter(None, [self.pin, f"# with the inputs in torch.{proposal.dtype}{clear}", *calls])
        )

    def _what_to_do(self, finding: Finding, proposal: Proposal) -> str:
        changes_masked, changes_dtype = self.masked != self.main.point.masked, proposal.dtype != finding.dtype
        steps = [f"pass masked={self.masked}"] if changes_masked else []
        if self.pin:
            steps.append("seed the random generators inside the checked function")
        if proposal.clearance:
            steps.append(f"keep every input at least {number(proposal.clearance)} away from the op's kinks")
        if changes_dtype:
            in_tf32 = any(target.fact(WiderForward).arithmetic.how == "tf32" for target in self.targets)
            steps.append(f"check in {proposal.dtype}" + (", which TF32 leaves alone" if in_tf32 else ""))
        if proposal.setting.nondet_tol:
            steps.append(f"tolerate reordering with nondet_tol={number(proposal.setting.nondet_tol)}")
        by_masked_alone = changes_masked and proposal.setting in self.main.plan.settings
        by_tolerances = finding.verdict == "precision" and not (changes_dtype or proposal.clearance)
        if not steps or (by_tolerances and not by_masked_alone):
            steps.append("use the eps and tolerances below")
        sentence = listed(steps)
        return f"{sentence[0].upper()}{sentence[1:]}."

    def fix(self, finding: Finding, proposal: Proposal) -> Fix:
        advice, cost = self._what_to_do(finding, proposal), self.cost
        detects = proposal.detects if math.isfinite(proposal.detects) else None
        if self.skips_undefined:
            advice += " torch's check of undefined gradients raises on a sparse gradient."
        if detects and detects > GOOD_DETECTION:
            advice += (
                f" In {proposal.dtype} gradcheck cannot see an error under {percent(detects)}, "
                "so keep running gradcheck-doctor too."
            )
        if not proposal.always_passed:
            advice += " No setting passed on every seed, so expect a rare failure."
        if cost.stepped < cost.inputs:
            advice += (
                f" On each seed it was run on a sample of {cost.stepped:,} of the {cost.inputs:,} inputs."
            )
        elif cost.method != "whole":
            advice += (
                " The op is too large for that call, so it was tried in blocks with the same arithmetic."
            )
        settings = FixSettings(proposal.dtype, **vars(proposal.setting), masked=self.masked)
        needs_code = self.pin or proposal.clearance
        call = self.code(proposal, dict.fromkeys(target.point.check for target in self.targets))
        return Fix(advice, None if needs_code else settings, proposal.passed, proposal.tried, detects, call)
