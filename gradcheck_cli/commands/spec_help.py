"""The commands that help to write a spec: init, schema and kernels."""

from __future__ import annotations

import json
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from gradcheck_cli.commands.errors import refuse
from gradcheck_cli.report.text import make_console

# In the working directory, since a spec's targets are relative to the spec.
_SPEC = Path("gradcheck.yaml")


def init(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="Your op: file.py:attr or package.module:attr.")
    ],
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


def schema() -> None:
    """Print the JSON Schema of a spec, for editors."""
    from gradcheck_cli.spec.editors import json_schema

    make_console().out(json.dumps(json_schema(), indent=2))


def kernels() -> None:
    """List the bundled kernels, their parameters and faults."""
    from gradcheck_cli.plans.bundled_kernels import KERNELS

    console = make_console()

    def show(lead: str, text: str) -> None:
        width = max(console.width, len(lead) + 20)
        console.out(textwrap.fill(text, width, initial_indent=lead, subsequent_indent=" " * len(lead)))

    for kernel in KERNELS.values():
        console.print(kernel.name, style="bold")
        show("  ", kernel.summary)
        params = {f"{name}={param.default}": param.meaning for name, param in kernel.params.items()}
        column = max(map(len, [*params, *kernel.faults]))
        for heading, rows in (("params", params), ("faults", kernel.faults)):
            if rows:
                console.print(f"  {heading}", style="dim")
            for name, meaning in rows.items():
                show(f"    {name:<{column}}  ", meaning)
        console.line()
