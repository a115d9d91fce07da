"""How the result of `diagnose` shows itself: as its report in a notebook, and in one line elsewhere."""

from __future__ import annotations

import textwrap
from typing import Any

from gradcheck_cli.report import html, terminal, wording
from gradcheck_cli.report.text import one_line
from gradcheck_cli.results.model import OpResult, label

_LONGEST_CLAIM = 100


class DisplayedResult(OpResult):
    def report(self, *, verbose: bool = False, width: int = 100) -> str:
        """Returns the report as the command line prints it, with or without --verbose."""
        return terminal.op_section(self, width=width, verbose=verbose, switch=".report(verbose=True)")

    def __repr__(self) -> str:
        claim = textwrap.shorten(wording.claim(self), _LONGEST_CLAIM, placeholder=" ...")
        unchecked = f" ({len(self.unchecked):,} unchecked)" if self.unchecked else ""
        return one_line(f"<OpResult {self.name}: {label(self)}{unchecked}. {claim}>")

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.report())

    def _repr_html_(self) -> str:
        return html.fragment(self)


def displayable(result: OpResult) -> DisplayedResult:
    return DisplayedResult(**vars(result))
