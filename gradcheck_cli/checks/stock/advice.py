"""The words of a fix, and the call to paste."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradcheck_cli.checks.stock.settings import GOOD_DETECTION, Proposal
from gradcheck_cli.plans.cost import Cost
from gradcheck_cli.results.catalog import entry_for
from gradcheck_cli.results.model import Finding, Fix, FixSettings, TrialCheck
from gradcheck_cli.results.phrases import listed, number, percent


@dataclass(frozen=True)
class Remedy:
    """A change to the test that has been run."""

    checks: tuple[TrialCheck, ...]
    dtype: str
    proposal: Proposal
    clearance: float
    pin: str | None  # code that defines `pinned`
    tf32: bool
    cost: Cost
    masked: bool = False
    changes_masked: bool = False
    keeps_setting: bool = False  # the step and tolerances are the user's own
    skips_undefined: bool = False


_USE_OURS = "Test with gradcheck_cli.assert_gradients, which needs no tolerances."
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
PINS = (_PIN_TORCH, _PIN_ALL)  # the shortest first


def printed_call(remedy: Remedy) -> str:
    """Returns the code to paste, which is also the code that is run to verify it."""
    setting = remedy.proposal.setting
    options = [
        f"{name}={_exact(value)}" for name, value in vars(setting).items() if value or name != "nondet_tol"
    ]
    if remedy.masked or remedy.changes_masked:
        options.append(f"masked={remedy.masked}")
    if remedy.skips_undefined:
        options.append("check_undefined_grad=False")
    clear = f", at least {number(remedy.clearance)} from any kink" if remedy.clearance else ""
    lines = [remedy.pin] if remedy.pin else []
    lines.append(f"# with the inputs in torch.{remedy.dtype}{clear}")
    lines += [
        f"{check}({'pinned' if remedy.pin else 'fn'}, inputs, {', '.join(options)})"
        for check in remedy.checks
    ]
    return "\n".join(lines)


def _exact(value: float) -> str:
    return short if float(short := number(value, 8)) == value else repr(value)


def fix_from(finding: Finding, remedy: Remedy) -> Fix:
    setting = remedy.proposal.setting
    detects = remedy.proposal.detects if math.isfinite(remedy.proposal.detects) else None
    steps = [f"pass masked={remedy.masked}"] if remedy.changes_masked else []
    if remedy.pin:
        steps.append("seed the random generators inside the checked function")
    if remedy.clearance:
        steps.append(f"keep every input at least {number(remedy.clearance)} away from the op's kinks")
    if remedy.dtype != finding.dtype:
        steps.append(f"check in {remedy.dtype}" + (", which TF32 leaves alone" if remedy.tf32 else ""))
    if setting.nondet_tol:
        steps.append(f"tolerate reordering with nondet_tol={number(setting.nondet_tol)}")
    by_tolerances = remedy.dtype == finding.dtype and finding.verdict == "precision" and not remedy.clearance
    if not steps or (by_tolerances and not (remedy.changes_masked and remedy.keeps_setting)):
        steps.append("use the eps and tolerances below")
    advice = f"{listed(steps)}."
    if remedy.skips_undefined:
        advice += " torch's check of undefined gradients raises on a sparse gradient."
    if detects and detects > GOOD_DETECTION:
        advice += (
            f" In {remedy.dtype} gradcheck cannot see an error under {percent(detects)}, "
            "so keep running gradcheck-doctor too."
        )
    if remedy.proposal.passed < remedy.proposal.tried:
        advice += " No setting passed on every seed, so expect a rare failure."
    if (cost := remedy.cost).stepped < cost.inputs:
        advice += f" On each seed it was run on a sample of {cost.stepped:,} of the {cost.inputs:,} inputs."
    elif cost.method != "whole":
        advice += " The op is too large for that call, so it was tried in blocks with the same arithmetic."
    by_settings = not remedy.pin and not remedy.clearance
    settings = FixSettings(remedy.dtype, **vars(setting), masked=remedy.masked) if by_settings else None
    return Fix(
        advice[0].upper() + advice[1:],
        settings,
        remedy.proposal.passed,
        remedy.proposal.tried,
        detects,
        printed_call(remedy),
    )


def stock_cannot_pass(finding: Finding, reason: str) -> Fix:
    """Returns advice with no call, for an op that fails stock gradcheck at any setting."""
    remedy = entry_for(finding.verdict, finding.cause).remedy
    return Fix(f"{remedy} That alone will not make torch's gradcheck pass, since {reason}. {_USE_OURS}")


def no_setting_helps(finding: Finding) -> Fix:
    remedy = entry_for(finding.verdict, finding.cause).remedy
    return Fix(
        f"No eps and tolerances were found that both pass and still catch a large error. {remedy} "
        "Or test with gradcheck_cli.assert_gradients, which needs no tolerances."
    )
