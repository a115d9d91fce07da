"""Flags that several commands share. A command takes a whole group as one parameter."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.plans.options import PlanOptions
from gradcheck_cli.plans.plan import OpPlan


class EngineChoice(str, Enum):
    fast = "fast"
    stock = "stock"


@dataclass(frozen=True)
class PlanFlags:
    allow: Annotated[
        list[str] | None,
        Option(
            metavar="LIST",
            help="Rules that the op breaks on purpose, such as in-place or surrogate.",
        ),
    ] = None
    modes: Annotated[
        list[str] | None,
        Option(
            metavar="LIST",
            help="Also check the op under forward, vmap, compile, autocast, checkpoint or stream; or all.",
        ),
    ] = None
    explore: Annotated[
        bool, Option("--explore", help="Also try nearby sizes, extreme values and each autotune config.")
    ] = False
    budget: Annotated[
        float | None, Option(metavar="SECONDS", help="How long the whole diagnosis of one op may take.")
    ] = None

    def read(self) -> PlanOptions:
        """Returns the options, or exits with a usage error."""
        try:
            return PlanOptions.read(self.allow, self.modes, self.explore, self.budget)
        except ValueError as error:
            refuse(f"--{error}")


@dataclass(frozen=True)
class ScriptFlags(PlanFlags):
    """Also holds what a spec would say, for the commands that run a script instead."""

    timeout: Annotated[float, Option(metavar="SECONDS", help="How long one call of an op may take.")] = (
        OpPlan.timeout
    )
    max_error: Annotated[
        float, Option(metavar="E", min=0, help="The relative error that a gradient may have on purpose.")
    ] = OpPlan.max_error
    jobs: Annotated[int | None, Option(metavar="N", min=1, help="Calls to check at once.")] = None

    def read(self) -> PlanOptions:
        if not self.timeout > 0:
            refuse("--timeout: give a positive number of seconds")
        return super().read()


@dataclass(frozen=True)
class RunOptions:
    only: Annotated[
        list[str] | None, Option(metavar="NAME", help="Check this op alone. May be repeated.")
    ] = None
    device: Annotated[str | None, Option(metavar="D", help="auto, cpu, cuda or cuda:N.")] = None
    seed: Annotated[int | None, Option(metavar="N", min=0, help="The first seed.")] = None
    repeats: Annotated[int | None, Option(metavar="N", min=1, help="How many seeds to try.")] = None
    jobs: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Ops to check at once. By default, what the machine allows."),
    ] = None
    engine: Annotated[
        EngineChoice, Option(help="With stock, every trial calls torch's own gradcheck, which is slower.")
    ] = EngineChoice.fast
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Split the ops into N parts and check part I, from 1.")
    ] = None
    save_repro: Annotated[
        Path | None,
        Option(metavar="DIR", help="For each op with a finding, save a script that runs without this tool."),
    ] = None


@dataclass(frozen=True)
class ReportOptions:
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show all the evidence and notes, each trial, and the charts.")
    ] = False
    json: Annotated[Path | None, Option(metavar="FILE", help="Write the results as JSON; - is stdout.")] = (
        None
    )
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a Markdown summary.")] = None
    html: Annotated[Path | None, Option(metavar="FILE", help="Write one self-contained HTML page.")] = None
    fail_on: Annotated[
        list[str] | None,
        Option(
            metavar="LIST", help="Exit with 1 on these verdicts too: such as precision,error/timeout or any."
        ),
    ] = None
    baseline: Annotated[
        Path | None,
        Option(
            metavar="REPORT", help="An earlier --json report. Only findings that are not in it fail the run."
        ),
    ] = None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of a dataclass parameter as an option, and hands the command the dataclass."""
    declared = _parameters(command)
    groups: dict[str, Any] = {
        own.name: own.annotation for own in declared if dataclasses.is_dataclass(own.annotation)
    }
    members = {name: _parameters(group) for name, group in groups.items()}
    parameters = [member for own in declared for member in members.get(own.name, [own])]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{member.name: values.pop(member.name) for member in members[name]})
        command(**values)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _parameters(function: Any) -> list[inspect.Parameter]:
    # Not get_type_hints, which in Python 3.10 hides Typer's metadata in an Optional if the default is None.
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
