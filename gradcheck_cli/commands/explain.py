"""gradcheck-doctor explain"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.report.files import check_writable, is_stdout, write_atomically
from gradcheck_cli.report.text import make_console, one_line
from gradcheck_cli.results import catalog
from gradcheck_cli.results.model import ExitCode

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

    _check_outputs(names, json, spec)
    explanations = {name: _explain(name) for name in names}
    failures = in_order_of_blame(explanations)
    if not any(path and is_stdout(path) for path in (json, spec)):
        report.print_explanations(explanations, make_console())
    if json:
        with _writing(json):
            write_atomically(json, report.to_json(explanations))
    if spec:
        if failures:
            with _writing(spec):
                write_atomically(spec, starter_spec(explanations[failures[0][0]].failures))
        outcome = f"Wrote {spec}. Put in your op and run it." if failures else f"{spec} was not written."
        make_console(stderr=True).out(one_line(outcome))
    raise typer.Exit(ExitCode.OK if failures else ExitCode.UNSETTLED)


def _check_outputs(names: list[str], json: Path | None, spec: Path | None) -> None:
    for path in filter(None, (json, spec)):
        with _writing(path):
            check_writable(path)
    if json and spec and ((is_stdout(json) and is_stdout(spec)) or json.resolve() == spec.resolve()):
        refuse("--json and --spec name the same file.")
    if spec and spec.is_file() and not is_stdout(spec):
        refuse(f"{spec} already exists and was left as it is. Name a new file for --spec.")
    for name in names:
        with suppress(OSError):
            if json and json.is_file() and json.samefile(name):
                refuse(f"--json would overwrite the log {name}. Name another file.")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        refuse(f"cannot write {path}: {error.strerror}")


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
    from difflib import get_close_matches

    known = {word for entry in catalog.ENTRIES for word in (entry.verdict, entry.cause) if word}
    if name in known:
        return " A verdict or cause cannot be looked up together with logs."
    close = get_close_matches(name.lower(), sorted(known), n=1, cutoff=0.75)
    return f" Did you mean the catalog entry {close[0]}?" if close else ""
