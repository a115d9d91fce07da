"""What the checks' stand-alone scripts share, and the script for a failure that no check claims."""

from __future__ import annotations

from dataclasses import dataclass

from gradcheck_cli.plans.plan import OpPlan, Setting
from gradcheck_cli.results.model import Finding, OpResult, Trial
from gradcheck_cli.results.phrases import python_number


@dataclass(frozen=True)
class Experiment:
    body: str  # of a function that returns what it saw; `case(seed)` is the function under test
    explanation: str  # may hold {script}


def trials_at(op: OpResult, finding: Finding) -> list[Trial]:
    where = finding.check, finding.dtype, finding.params
    return [trial for trial in op.trials if (trial.check, trial.dtype, trial.params) == where]


def is_too_large(op: OpResult, finding: Finding) -> bool:
    return any(trial.outcome == "too-large" for trial in trials_at(op, finding))


def own_test(plan: OpPlan, op: OpResult, finding: Finding) -> str:
    """Returns the code of the user's test where the finding showed, or of one call if that is too large."""
    if is_too_large(op, finding):
        return "run(case(SEED))"
    failed = [t for t in trials_at(op, finding) if t.seed == finding.seed and t.outcome != "pass"]
    # With several settings, the one that the finding took apart.
    failed.sort(key=lambda trial: finding.curve is None or trial.eps != finding.curve.eps)
    setting = Setting.of(failed[0]) if failed else plan.settings[0]
    options = ", ".join(f"{name}={python_number(value)}" for name, value in vars(setting).items())
    case, second = "make_case(SEED)", finding.check == "gradgradcheck"
    if finding.conditions.get("sparse"):
        case = f"for_stock({case}, checked={not second})"
        options += f", masked={finding.conditions['masked']}, check_undefined_grad=False"
    return f"gradgradcheck({case}, SEED, {options})" if second else f"gradcheck({case}, {options})"


def failure_experiment(plan: OpPlan, op: OpResult, finding: Finding) -> Experiment:
    stock = own_test(plan, op, finding)
    if finding.cause == "timeout":
        slow = f"with_deadline(make_case(SEED), {python_number(plan.timeout)})"
        return Experiment(
            f"run({slow})\n{stock.replace('make_case(SEED)', slow)}",
            f"A call that takes over {plan.timeout:g} s prints where it is, and ends the script.",
        )
    return Experiment(
        f"return raises(lambda: run(case(SEED))) or raises(lambda: {stock})",
        "It makes one forward and backward and then runs torch's own check, until one of them fails.",
    )
