"""gradcheck-doctor watch"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.commands.options import PlanFlags, ReportOptions, with_option_groups
from gradcheck_cli.plans.plan import OpPlan


@with_option_groups
def watch(
    script: Annotated[
        str,
        typer.Argument(
            metavar="SCRIPT",
            help="A Python file that calls gradcheck, or compares a kernel with a plain version.",
        ),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="The script's own.", show_default=False)
    ] = None,
    *,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Diagnose this call alone, such as test.py:12. May be repeated."),
    ] = None,
    keep_going: Annotated[
        bool,
        typer.Option(
            "--keep-going", help="Tell the script that a failed check passed, so that later ones run."
        ),
    ] = False,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=2**63, help="Seed the random generators first.")
    ] = 0,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long one call of an op may take.")
    ] = OpPlan.timeout,
    flags: PlanFlags,
    max_error: Annotated[
        float,
        typer.Option(metavar="E", min=0, help="The relative error that a gradient may have on purpose."),
    ] = OpPlan.max_error,
    jobs: Annotated[int | None, typer.Option(metavar="N", min=1, help="Calls to diagnose at once.")] = None,
    reporting: ReportOptions,
) -> None:
    """Run a script unchanged, and diagnose its gradient checks and kernel tests.

    Options go before SCRIPT. Exit codes are those of run.
    """
    from gradcheck_cli.capture.calls import Script
    from gradcheck_cli.capture.watch.command import UnknownCall, Watch
    from gradcheck_cli.commands.publishing import Publisher, interrupted_run
    from gradcheck_cli.supervision.program import Program

    try:
        Path(script).open("rb").close()
    except OSError as error:
        refuse(f"cannot read {script}: {error.strerror}")
    if not timeout > 0:
        refuse("--timeout: give a positive number of seconds")
    options = flags.read()
    publisher = Publisher(reporting, inputs=[Path(script)])
    program = Script(Program(script, tuple(arguments or ())), seed, keep_going, timeout, max_error, options)
    try:
        with Watch(program, only or (), jobs).recorded() as diagnose:
            publisher.run_and_exit(diagnose)
    except UnknownCall as error:
        refuse(f"--only: {error}")
    except KeyboardInterrupt:
        publisher.publish_and_exit(interrupted_run([]))
