"""The flags that override a spec, and the command that runs one op again under them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gradcheck_cli.plans.cases import CASE, Case
from gradcheck_cli.plans.options import PlanOptions
from gradcheck_cli.plans.plan import OpPlan
from gradcheck_cli.results.quoting import shell_command
from gradcheck_cli.spec.problems import Problem
from gradcheck_cli.spec.schema import Defaults
from gradcheck_cli.spec.validation import describe
from gradcheck_cli.system.environment import CONFIGS_DIR


@dataclass(frozen=True)
class Overrides:
    only: tuple[str, ...] = ()
    device: str | None = None
    seed: int | None = None
    repeats: int | None = None
    case: str | None = None
    options: PlanOptions = dataclasses.field(default_factory=PlanOptions)


def read_flags(overrides: Overrides, problems: list[Problem]) -> dict[str, Any]:
    """Returns the flags that were given, held to the same rules as the keys that they override."""
    flags = {}
    for key in ("device", "seed", "repeats"):
        if (value := getattr(overrides, key)) is not None:
            try:
                flags[key] = getattr(Defaults.model_validate({key: value}), key)
            except ValidationError as error:
                problems.append(Problem(f"--{key}: {describe(error.errors()[0])}"))
    if overrides.case is not None:
        try:
            flags["case"] = str(Case.parse(overrides.case))
        except ValueError as error:
            problems.append(Problem(f"--case: {error}"))
    return flags


def apply_flags(plan: OpPlan, flags: dict[str, Any], options: PlanOptions, file: str) -> OpPlan:
    command = _command(file, {"only": plan.name, **flags})
    changes: dict[str, Any] = {**flags, "reproduce": " ".join([command, *options.flags()])}
    if case := changes.pop("case", None):
        changes["sweeps"] = {**plan.sweeps, CASE: (case,)}
    elif command.startswith("gradcheck-doctor run"):
        unexplored = dataclasses.replace(options, explore=False)
        changes["reproduce_case"] = " ".join([command, *unexplored.flags(), "--case"])
    if plan.device.startswith("cuda") and flags.get("device") in ("auto", "cpu"):
        changes["device"] = plan.device
        if flags["device"] == "cpu":
            changes["skip_reason"] = f"the op names {plan.device}, and --device cpu was given"
    return options.apply(dataclasses.replace(plan, **changes))


def _command(file: str, flags: dict[str, Any]) -> str:
    words = ["run", f"./{file}" if file.startswith("-") else file]
    if (path := Path(file)).parent == CONFIGS_DIR:
        words = ["demo"] if path.stem == "demo" else ["demo", path.stem]
    for key, value in flags.items():
        words += [f"--{key}={value}"] if str(value).startswith("-") else [f"--{key}", str(value)]
    return shell_command("gradcheck-doctor", *words)
