"""gradcheck-doctor explain"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.report.files import OutputFiles, is_stdout
from gradcheck_cli.report.text import make_console, one_line
from gradcheck_cli.results import catalog
from gradcheck_cli.results.model import ExitCode
from gradcheck_cli.results.quoting import closest

if TYPE_CHECKING:
    from gradcheck_cli.explain import Explanation

_STDIN = "-"


def explain(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE... | - | NAME]",
            help="Logs to read; stdin by default. Or a verdict or cause to look up, such as kink.",
            show_default=False,
        ),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the failures as JSON; - is stdout.")
    ] = None,
    spec: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a starter spec from the log to a new file.")
    ] = None,
) -> None:
    """Say what probably caused the gradient-check failure in a log."""
    from gradcheck_cli.explain import in_order_of_blame
    from gradcheck_cli.explain.starter import starter_spec
    from gradcheck_cli.report import explanation as report

    names = list(dict.fromkeys(files or [_STDIN]))
    if all(catalog.lookup(name) and not Path(name).is_file() for name in names):
        if json or spec:
            refuse(f"--json and --spec need a log, and {names[0]} is the name of a verdict or cause.")
        report.print_entries([entry for name in names for entry in catalog.lookup(name)], make_console())
        raise typer.Exit(ExitCode.OK)

    if spec and os.path.isfile(spec) and not is_stdout(spec):  # noqa: PTH113
        refuse(f"{spec} already exists and was left as it is. Name a new file for --spec.")
    logs = {Path(name): "the log" for name in names if name != _STDIN}
    outputs = OutputFiles({"--json": json, "--spec": spec}, logs)
    if outputs.problems:
        refuse(*outputs.problems)
    explanations = {name: _explain(name) for name in names}
    failures = in_order_of_blame(explanations)
    if not outputs.takes_stdout:
        report.print_explanations(explanations, make_console())
    if json:
        outputs.write("--json", report.to_json(explanations))
    if spec and failures:
        outputs.write("--spec", starter_spec(explanations[failures[0][0]].failures))
    if outputs.problems:
        refuse(*outputs.problems)
    if spec:
        outcome = f"Wrote {spec}. Put in your op and run it." if failures else f"{spec} was not written."
        make_console(stderr=True).out(one_line(outcome))
    raise typer.Exit(ExitCode.OK if failures else ExitCode.UNSETTLED)


def _explain(name: str) -> Explanation:
    from gradcheck_cli.explain import explain_log
    from gradcheck_cli.explain.reading import UnreadableLog, read_log

    try:
        if name != _STDIN:
            with Path(name).open("rb") as file:
                return explain_log(read_log(file))
        if sys.stdin is None:
            raise UnreadableLog("it is closed")
        if sys.stdin.isatty():
            make_console(stderr=True).out("Paste the log, then press Ctrl-D on a line of its own.")
        return explain_log(read_log(sys.stdin.buffer))
    except FileNotFoundError:
        refuse(f"cannot read {name}: no such file.{_near_miss(name)}")
    except OSError as error:
        refuse(f"cannot read {name:.300}: {error.strerror}")
    except UnreadableLog as error:
        refuse(f"cannot read {'stdin' if name == _STDIN else name}: {error}.")


def _near_miss(name: str) -> str:
    known = {word for entry in catalog.ENTRIES for word in (entry.verdict, entry.cause) if word}
    if name in known:
        return " A verdict or cause cannot be looked up together with logs."
    close = closest(name, sorted(known), cutoff=0.75)
    return f" Did you mean the catalog entry {close}?" if close else ""
