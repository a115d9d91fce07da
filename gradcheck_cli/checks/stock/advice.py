"""The words of a fix, and the call to paste."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradcheck_cli.catalog import entry_for
from gradcheck_cli.checks.stock.settings import GOOD_DETECTION, Proposal
from gradcheck_cli.cost import Cost
from gradcheck_cli.model import Finding, Fix, FixSettings, TrialCheck
from gradcheck_cli.phrases import number, percent


@dataclass(frozen=True)
class Remedy:
    """A change to the test that has been run."""

    checks: tuple[TrialCheck, ...]
    dtype: str
    proposal: Proposal
    clearance: float
    pinned: bool
    tf32: bool
    cost: Cost
    masked: bool = False
    changes_masked: bool = False
    keeps_setting: bool = False  # the step and tolerances are the user's own
    skips_undefined: bool = False


ON_COPIES = (
    "The op works in place, so this was run with fresh copies for each forward and backward. "
    "gradcheck_cli.assert_gradients makes those for you."
)
_PIN = """\
def pinned(*args):
    torch.manual_seed(0)  # and any other generator that fn draws from
    return fn(*args)
"""


def _call(remedy: Remedy) -> str:
    setting = remedy.proposal.setting
    options = ", ".join(
        f"{name}={number(value, 8)}" for name, value in vars(setting).items() if value or name != "nondet_tol"
    )
    options += f", masked={remedy.masked}" * (remedy.masked or remedy.changes_masked)
    options += ", check_undefined_grad=False" * remedy.skips_undefined
    clear = f", at least {number(remedy.clearance)} from any kink" if remedy.clearance else ""
    calls = [f"{check}({'pinned' if remedy.pinned else 'fn'}, inputs, {options})" for check in remedy.checks]
    return "\n".join([*([_PIN] if remedy.pinned else []), f"# inputs in torch.{remedy.dtype}{clear}", *calls])


def fix_from(finding: Finding, remedy: Remedy) -> Fix:
    setting = remedy.proposal.setting
    detects = remedy.proposal.detects if math.isfinite(remedy.proposal.detects) else None
    steps = [f"pass masked={remedy.masked}"] * remedy.changes_masked
    if remedy.pinned:
        steps.append("pin the generators inside the checked function")
    if remedy.clearance:
        steps.append(f"keep every input at least {number(remedy.clearance)} away from the op's kinks")
    if remedy.dtype != finding.dtype:
        steps.append(f"check in {remedy.dtype}" + (", which TF32 leaves alone" if remedy.tf32 else ""))
    if setting.nondet_tol:
        steps.append(f"tolerate reordering with nondet_tol={number(setting.nondet_tol)}")
    by_tolerances = remedy.dtype == finding.dtype and finding.verdict == "precision" and not remedy.clearance
    if not steps or (by_tolerances and not (remedy.changes_masked and remedy.keeps_setting)):
        steps.append("use the step and tolerances below")
    advice = " and ".join([", ".join(steps[:-1]), steps[-1]] if len(steps) > 1 else steps) + "."
    advice += " Stock's check of undefined cotangents raises on a sparse gradient." * remedy.skips_undefined
    if detects and detects > GOOD_DETECTION:
        advice += (
            f" In this arithmetic stock gradcheck cannot see an error under {percent(detects)}, "
            "so keep this tool's check as well."
        )
    if remedy.proposal.passed < remedy.proposal.tried:
        advice += " No setting passed on every seed, so expect a rare failure."
    if (cost := remedy.cost).stepped < cost.inputs:
        advice += f" On each seed it was run on a sample of {cost.stepped:,} of the {cost.inputs:,} inputs."
    by_settings = not remedy.pinned and not remedy.clearance
    settings = FixSettings(remedy.dtype, **vars(setting), masked=remedy.masked) if by_settings else None
    return Fix(
        advice[0].upper() + advice[1:],
        settings,
        remedy.proposal.passed,
        remedy.proposal.tried,
        detects,
        _call(remedy),
    )


def no_setting_helps(finding: Finding) -> Fix:
    remedy = entry_for(finding.verdict, finding.cause).remedy
    return Fix(
        "No setting was found that both passes and still catches a gross error, so none is offered. "
        f"{remedy} Or test with gradcheck_cli.assert_gradients, which needs no tolerances. "
        "Given a plain-torch reference, it also derives some for torch.testing.assert_close."
    )
