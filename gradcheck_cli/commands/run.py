"""The commands that check the ops in a spec: run, and demo for a bundled one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.commands.options import PlanFlags, ReportOptions, RunOptions, with_option_groups
from gradcheck_cli.report.document import Shard
from gradcheck_cli.system.environment import CONFIGS_DIR

if TYPE_CHECKING:
    from gradcheck_cli.isolation.fork_server import ForkServer
    from gradcheck_cli.results.model import Run
    from gradcheck_cli.session import Progress


@with_option_groups
def run(
    context: typer.Context,
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...", help="YAML files that list the ops.")],
    options: RunOptions,
    flags: PlanFlags,
    reporting: ReportOptions,
    case: Annotated[
        str | None,
        typer.Option(
            "--case", metavar="CASE", help="Check one case that --explore tries, such as large-index."
        ),
    ] = None,
) -> None:
    """Check the ops in a spec and say why any fail.

    A spec runs the code that it names. Exit codes: 0 no defect; 1 a defect, a verdict in --fail-on or an
    unmet expect; 2 a bad command line or spec; 3 an op could not be shown right or wrong; 130 interrupted.
    """
    _check_specs(specs, options, flags, reporting, context.obj, case)


@with_option_groups
def demo(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A bundled spec, such as kernels.")] = "demo",
    *,
    options: RunOptions,
    flags: PlanFlags,
    reporting: ReportOptions,
) -> None:
    """Diagnose classic failures on the bundled kernels."""
    bundled = {path.stem: path for path in sorted(CONFIGS_DIR.glob("*.yaml"))}
    spec = bundled.get(name.removesuffix(".yaml"))
    if spec is None:
        refuse(f"no bundled spec is named {name!r}. Choose from {', '.join(bundled)}.")
    _check_specs([spec], options, flags, reporting, context.obj)


def _check_specs(
    specs: list[Path],
    options: RunOptions,
    flags: PlanFlags,
    reporting: ReportOptions,
    fork_server: ForkServer | None,
    case: str | None = None,
) -> None:
    """Runs the specs, reports and exits. `fork_server` is one that is already importing torch, if any."""
    from gradcheck_cli.commands.publishing import Publisher
    from gradcheck_cli.spec import Overrides, SpecError, load_specs

    shard = None if options.shard is None else _parse_shard(options.shard)
    publisher = Publisher(reporting, inputs=specs)
    overrides = Overrides(
        only=tuple(options.only or ()),
        device=options.device,
        seed=options.seed,
        repeats=options.repeats,
        case=case,
        options=flags.read(),
    )
    try:
        plans = load_specs(specs, overrides)
    except SpecError as error:
        refuse(*error.problems)
    if shard:
        plans = shard.select(plans)
    if options.save_repro:
        publisher.save_scripts_in(options.save_repro, plans)

    def check(progress: Progress) -> Run:
        from gradcheck_cli.session import run_plans

        return run_plans(
            plans, jobs=options.jobs, engine=options.engine.value, progress=progress, fork_server=fork_server
        )

    publisher.run_and_exit(check, total=len(plans), shard=shard)


def _parse_shard(text: str) -> Shard:
    index, _, count = text.partition("/")
    try:
        return Shard(int(index), int(count))
    except ValueError:
        refuse(f"--shard: {text!r} is not I/N with I from 1 to N, such as 1/4")
