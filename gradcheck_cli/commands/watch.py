"""gradcheck-doctor watch"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.commands.options import ReportOptions, ScriptFlags, with_option_groups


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
    flags: ScriptFlags,
    reporting: ReportOptions,
) -> None:
    """Run a script unchanged, and diagnose its gradient checks and kernel tests.

    Options go before SCRIPT. Exit codes are those of run.
    """
    from gradcheck_cli.capture.calls import Script
    from gradcheck_cli.capture.watch.command import UnknownCall, Watch
    from gradcheck_cli.commands.publishing import Publisher
    from gradcheck_cli.supervision.program import Program

    try:
        Path(script).open("rb").close()
    except OSError as error:
        refuse(f"cannot read {script}: {error.strerror}")
    options = flags.read()
    publisher = Publisher(reporting, inputs=[Path(script)])
    program = Script(
        Program(script, tuple(arguments or ())), seed, keep_going, flags.timeout, flags.max_error, options
    )
    try:
        publisher.record_and_exit(Watch(program, only or (), flags.jobs).recorded())
    except UnknownCall as error:
        refuse(f"--only: {error}")
