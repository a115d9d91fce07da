"""gradcheck-doctor init"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.report.text import make_console

# In the working directory, since a spec's targets are relative to the spec.
_SPEC = Path("gradcheck.yaml")


def init(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="file.py:attr or package.module:attr.")],
    reference: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="The same function in plain torch, to compare with in bfloat16."),
    ] = None,
) -> None:
    """Write a commented starter spec to gradcheck.yaml."""
    from gradcheck_cli.spec import SpecError
    from gradcheck_cli.spec.starter import starter_spec

    try:
        text = starter_spec(target, reference)
    except SpecError as error:
        refuse(*error.problems)
    try:
        with _SPEC.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        refuse(f"{_SPEC} already exists and was left as it is. Add the op to it, or move it away first.")
    except OSError as error:
        refuse(f"cannot write {_SPEC}: {error.strerror}")
    make_console().out(f"Wrote {_SPEC}. Describe the inputs there, then: gradcheck-doctor run {_SPEC}")
