"""How commands say that something went wrong."""

from __future__ import annotations

from typing import NoReturn

import typer

from gradcheck_cli.report.text import make_console, plain, without_commands
from gradcheck_cli.results.model import ExitCode

_MOST_PROBLEMS = 50
_LONGEST_PROBLEM = 1000


def complain(problem: object) -> None:
    make_console(stderr=True).print(without_commands(plain(f"error: {problem}")), soft_wrap=True)


def refuse(*problems: object) -> NoReturn:
    """Ends a command that cannot start."""
    for text in map(str, problems[:_MOST_PROBLEMS]):
        complain(text if len(text) <= _LONGEST_PROBLEM else f"{text[:_LONGEST_PROBLEM]}...")
    if len(problems) > _MOST_PROBLEMS:
        complain(f"and {len(problems) - _MOST_PROBLEMS:,} more")
    raise typer.Exit(ExitCode.USAGE)
