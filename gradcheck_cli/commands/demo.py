"""gradcheck-doctor demo"""

from __future__ import annotations

from typing import Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.commands.options import PlanFlags, ReportOptions, RunOptions, with_option_groups
from gradcheck_cli.commands.run import check_specs
from gradcheck_cli.system.resources import CONFIGS_DIR


@with_option_groups
def demo(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A bundled spec, such as kernels.")] = "demo",
    *,
    options: RunOptions,
    flags: PlanFlags,
    reporting: ReportOptions,
) -> None:
    """Run a bundled spec: real failures, each diagnosed."""
    bundled = {path.stem: path for path in sorted(CONFIGS_DIR.glob("*.yaml"))}
    spec = bundled.get(name.removesuffix(".yaml"))
    if spec is None:
        refuse(f"no bundled spec is named {name!r}. Choose from {', '.join(bundled)}.")
    check_specs([spec], options, flags, reporting, context.obj)
