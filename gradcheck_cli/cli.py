"""The command line: arguments in, exit code out. Loading it imports neither torch nor pydantic."""

from __future__ import annotations

import sys
import traceback
from typing import TYPE_CHECKING, Annotated

import typer

from gradcheck_cli.commands.errors import complain, refuse
from gradcheck_cli.commands.explain import explain
from gradcheck_cli.commands.interrupts import FORKING_COMMANDS
from gradcheck_cli.commands.report import report
from gradcheck_cli.commands.run import demo, run
from gradcheck_cli.commands.scan import scan
from gradcheck_cli.commands.spec_help import init, kernels, schema
from gradcheck_cli.commands.watch import watch
from gradcheck_cli.results.model import ExitCode
from gradcheck_cli.system import disk
from gradcheck_cli.system.launching import NEEDS_FORK, can_fork
from gradcheck_cli.version import __version__

if TYPE_CHECKING:
    from gradcheck_cli.isolation.fork_server import ForkServer

PROGRAM = "gradcheck-doctor"
_SCRIPT_LAST = {"allow_interspersed_args": False}  # what follows the script is its own

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"{PROGRAM} {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Say why a PyTorch gradient check fails: precision, nondeterminism, memory or a wrong gradient.

    \b
    My test fails:         watch test.py, or pytest --gradcheck-doctor
    Is my kernel right?    init ops.py:my_op, then run gradcheck.yaml
    My training is off:    scan train.py
    I only have a log:     explain ci.log
    """
    if context.invoked_subcommand in FORKING_COMMANDS and not can_fork():
        refuse(NEEDS_FORK)


app.command()(run)
app.command(context_settings=_SCRIPT_LAST, short_help="Run a script and diagnose its gradient tests.")(watch)
app.command(context_settings=_SCRIPT_LAST, short_help="Run a few training steps and find the fault.")(scan)
app.command()(demo)
app.command()(explain)
app.command()(report)
app.command()(init)
app.command()(kernels)
app.command()(schema)


def main(fork_server: ForkServer | None = None) -> None:
    command, *arguments = sys.argv[1:] or [""]
    has_flags = any(argument.startswith("-") and argument != "-" for argument in arguments)
    try:
        # Typer loads pydantic to parse a command, which would be a third of explain's time.
        if command == "explain" and not has_flags:
            explain(arguments)
        else:
            app(prog_name=PROGRAM, obj=fork_server)
    except typer.Exit as stop:
        sys.exit(stop.exit_code)
    except (Exception, disk.DiskFull) as error:
        if isinstance(error, disk.DiskFull) or disk.is_out_of_room(error):
            complain(f"{disk.DiskFull()}. {disk.ADVICE}")
        else:
            complain(f"{PROGRAM} itself failed, which says nothing about your op.\n{traceback.format_exc()}")
        sys.exit(ExitCode.UNSETTLED)  # Python would exit with 1, which here accuses an op
