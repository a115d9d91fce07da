"""What `explain` found, for people and as JSON."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from gradcheck_cli.explain import Clue, Explanation, LoggedFailure, in_order_of_blame
from gradcheck_cli.report.layout import MARGIN, Layout, print_blocks
from gradcheck_cli.report.text import one_line
from gradcheck_cli.results import catalog
from gradcheck_cli.results.model import label
from gradcheck_cli.results.phrases import number

SCHEMA = 1

_DEFECT_STYLES = {True: "bold red", None: "bold magenta", False: "bold yellow"}


def to_json(explanations: Mapping[str, Explanation]) -> str:
    document = {
        "schema": SCHEMA,
        "failures": [_failure_fields(name, failure) for name, failure in in_order_of_blame(explanations)],
        "notes": [_clue_text(note) for one in explanations.values() for note in one.notes],
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _failure_fields(name: str, failure: LoggedFailure) -> dict[str, Any]:
    return {
        "symptom": failure.symptom,
        "verdict": failure.verdict,
        "cause": failure.cause,
        "confidence": failure.confidence,
        "summary": failure.summary,
        "file": name,
        "line": failure.line,
        "count": failure.count,
        "location": failure.location,
        "output_index": failure.output_index,
        "input_index": failure.input_index,
        "check": failure.setup.check,
        "mode": failure.setup.mode,
        "dtype": failure.setup.dtype,
        "device": failure.setup.device,
        "settings": failure.setup.settings,
        "evidence": [_clue_text(clue) for clue in failure.evidence],
        "alternatives": failure.alternatives,
        "next_steps": failure.next_steps,
    }


def _clue_text(clue: Clue) -> str:
    return " ".join([clue.claim, *(f"[line {quote.line}: {quote.text}]" for quote in clue.quotes)])


def print_explanations(explanations: Mapping[str, Explanation], console: Console) -> None:
    page, several = _LogPage(console.width, console.options.ascii_only), len(explanations) > 1
    sections = [
        page.failure(failure, name if several else None) for name, failure in in_order_of_blame(explanations)
    ]
    sections += [
        page.no_failure(one.notes, name if several else "the text")
        for name, one in explanations.items()
        if not one.failures
    ]
    print_blocks(console, sections)


def print_entries(entries: list[catalog.CatalogEntry], console: Console) -> None:
    print_blocks(console, map(_LogPage(console.width, console.options.ascii_only).entry, entries))


class _LogPage(Layout):
    def failure(self, failure: LoggedFailure, name: str | None) -> Iterator[Text]:
        entries = catalog.lookup(label(failure))
        defects = {entry.defect for entry in entries}
        style = _DEFECT_STYLES[defects.pop() if len(defects) == 1 else None]
        yield Text.assemble(
            (f"{self.drawn('●')} {failure.symptom}  ", "bold"),
            (label(failure), style),
            f"  {failure.confidence} confidence",
        )
        yield from self.prose(one_line(failure.summary), "  ", "bold")
        yield from self.row("Where", one_line(failure.location or ""))
        for index, step in enumerate(failure.next_steps):
            yield from self.row("" if index else "Next", one_line(step), f"{index + 1}. ")
        for index, clue in enumerate(failure.evidence):
            yield from self.row("" if index else "Evidence", one_line(clue.claim))
            yield from self._quotes(clue, MARGIN)
        yield from self.row("Seen in", one_line(_seen_in(failure, name)))
        yield from self.row("Or else", ", ".join(failure.alternatives))

    def no_failure(self, notes: list[Clue], name: str) -> Iterator[Text]:
        yield from self.prose(one_line(f"No gradient-check failure in {name}."))
        for note in notes:
            yield from self.prose(one_line(note.claim), "  ")
            yield from self._quotes(note, 2)

    def entry(self, entry: catalog.CatalogEntry) -> Iterator[Text]:
        yield Text(f"{self.drawn('●')} {entry.label}", _DEFECT_STYLES[entry.defect])
        yield from self.prose(entry.headline, "  ")
        yield from self.row("Meaning", entry.meaning)
        yield from self.row("Defect", {True: "yes", False: "no", None: "unknown"}[entry.defect])
        yield from self.row("Fix", entry.remedy)
        yield from self.row("Evidence", entry.evidence)

    def _quotes(self, clue: Clue, indent: int) -> Iterator[Text]:
        for quote in clue.quotes:
            margin = f"{'':{indent}}{quote.line:>4} "
            for line in textwrap.wrap(one_line(quote.text), self.width - len(margin) - 2):
                yield Text(f"{margin}{self.drawn('│')} {line}", "dim")
                margin = " " * len(margin)


def _seen_in(failure: LoggedFailure, name: str | None) -> str:
    """Returns where in the log the failure stands, and then how the check was set up."""
    setup = failure.setup
    where = (
        f"line {failure.line} of {name or 'the log'}",
        None if failure.output_index is None else f"output {failure.output_index}",
        None if failure.input_index is None else f"input {failure.input_index}",
        f"{failure.count} times in all" if failure.count > 1 else None,
    )
    check = {"gradcheck": None, "reference": "against a reference"}.get(setup.check, setup.check)
    settings = (f"{name}={number(value, 6)}" for name, value in setup.settings.items())
    how = ", ".join(filter(None, (check, setup.dtype, setup.device, *settings)))
    return "; ".join(filter(None, (", ".join(filter(None, where)), how)))
