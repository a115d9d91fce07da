"""gradcheck-doctor scan"""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.commands.options import ReportOptions, ScriptFlags, with_option_groups


def _find_script(name: str) -> str:
    """Returns the file to run: the one named, or a Python program on the path, such as torchrun."""
    path = name if Path(name).exists() else shutil.which(name) or name
    try:
        with Path(path).open("rb") as file:
            first_line = file.readline(1000)
    except OSError as error:
        refuse(f"cannot read {name}: {error.strerror}")
    if path != name and not (first_line.startswith(b"#!") and b"python" in first_line):
        refuse(f"{name} is no Python script. Name the script itself, as in: gradcheck-doctor scan train.py")
    return path


@with_option_groups
def scan(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python file that trains, or with -m a module.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="The script's own.", show_default=False)
    ] = None,
    *,
    module: Annotated[bool, typer.Option("-m", help="Run SCRIPT as a module, as python -m does.")] = False,
    steps: Annotated[
        int,
        typer.Option(metavar="N", min=1, help="Optimizer steps to watch; with no optimizer, backward calls."),
    ] = 20,
    flags: ScriptFlags,
    reporting: ReportOptions,
) -> None:
    """Run a training script unchanged for a few steps, and check the gradient that its optimizer gets.

    Options go before SCRIPT. Exit codes are those of run.
    """
    from gradcheck_cli.commands.publishing import Publisher
    from gradcheck_cli.scan import training
    from gradcheck_cli.scan.scanning import Scan
    from gradcheck_cli.supervision.program import Program

    program = Program(script if module else _find_script(script), tuple(arguments or ()), module)
    options = flags.read()
    publisher = Publisher(reporting, inputs=[] if module else [Path(program.target)])
    if training.is_follower():
        training.follow(program, flags.timeout)
    else:
        scanning = Scan(program, steps, options, flags.timeout, flags.max_error, flags.jobs)
        publisher.record_and_exit(scanning.recorded())
