"""gradcheck-doctor kernels"""

from __future__ import annotations

import textwrap

from gradcheck_cli.report.text import make_console


def kernels() -> None:
    """List the bundled kernels, their parameters and faults."""
    from gradcheck_cli.plans.bundled_kernels import KERNELS

    console = make_console()
    for kernel in KERNELS.values():
        console.print(kernel.name, style="bold")
        console.out(_fill(kernel.summary, "  ", console.width))
        params = {f"{name}={param.default}": param.meaning for name, param in kernel.params.items()}
        column = max(map(len, [*params, *kernel.faults]))
        for heading, rows in (("params", params), ("faults", kernel.faults)):
            if rows:
                console.print(f"  {heading}", style="dim")
            for name, meaning in rows.items():
                console.out(_fill(meaning, f"    {name:<{column}}  ", console.width))
        console.line()


def _fill(text: str, lead: str, width: int) -> str:
    return textwrap.fill(
        text, max(width, len(lead) + 20), initial_indent=lead, subsequent_indent=" " * len(lead)
    )
