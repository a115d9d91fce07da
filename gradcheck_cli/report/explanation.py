"""What `explain` found, for people and as JSON."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from gradcheck_cli.explain import Clue, Explanation, LoggedFailure, in_order_of_blame
from gradcheck_cli.report.text import one_line, page_width, wrap_words
from gradcheck_cli.results import catalog
from gradcheck_cli.results.model import label
from gradcheck_cli.results.phrases import number

SCHEMA = 1

_HEADING_COLUMN = 12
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
    page, several = _Page(console), len(explanations) > 1
    sections = [
        page.failure(failure, name if several else None) for name, failure in in_order_of_blame(explanations)
    ]
    sections += [
        page.no_failure(one.notes, name if several else "the text")
        for name, one in explanations.items()
        if not one.failures
    ]
    page.print(sections)


def print_entries(entries: list[catalog.CatalogEntry], console: Console) -> None:
    page = _Page(console)
    page.print(page.entry(entry) for entry in entries)


class _Page:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._width = page_width(console.width)
        self._point, self._bar = ("*", "|") if console.options.ascii_only else ("●", "│")

    def print(self, sections: Iterable[Iterable[Text]]) -> None:
        self._console.print(Text("\n\n").join(Text("\n").join(lines) for lines in sections), soft_wrap=True)

    def failure(self, failure: LoggedFailure, name: str | None) -> Iterator[Text]:
        entries = catalog.lookup(label(failure))
        defects = {entry.defect for entry in entries}
        style = _DEFECT_STYLES[defects.pop() if len(defects) == 1 else None]
        yield Text.assemble(
            (f"{self._point} {failure.symptom}  ", "bold"),
            (label(failure), style),
            f"  {failure.confidence} confidence",
        )
        yield from self._prose(failure.summary, "  ")
        yield Text()
        yield from self._row("Seen", _where(failure, name))
        yield from self._row("Source", failure.location or "")
        yield from self._row("Setup", _setup(failure))
        for index, clue in enumerate(failure.evidence):
            yield from self._row("" if index else "Evidence", clue.claim)
            yield from self._quotes(clue, " " * _HEADING_COLUMN)
        yield from self._row("Or else", ", ".join(failure.alternatives))
        for index, step in enumerate(failure.next_steps):
            yield from self._row("" if index else "Next", step, bullet=f"{index + 1}. ")

    def no_failure(self, notes: list[Clue], name: str) -> Iterator[Text]:
        yield from self._prose(f"No gradient-check failure in {name}.", "")
        for note in notes:
            yield from self._prose(note.claim, "  ")
            yield from self._quotes(note, "  ")

    def entry(self, entry: catalog.CatalogEntry) -> Iterator[Text]:
        yield Text(f"{self._point} {entry.label}", _DEFECT_STYLES[entry.defect])
        yield from self._prose(entry.headline, "  ")
        yield Text()
        yield from self._row("Meaning", entry.meaning)
        yield from self._row("Defect", {True: "yes", False: "no", None: "unknown"}[entry.defect])
        yield from self._row("Evidence", entry.evidence)
        yield from self._row("Remedy", entry.remedy)

    def _row(self, heading: str, text: str, bullet: str = "") -> Iterator[Text]:
        lead = f"  {heading}".ljust(_HEADING_COLUMN)
        for index, line in enumerate(self._prose(text, " " * (_HEADING_COLUMN + len(bullet)))):
            yield line if index else Text.assemble((lead, "bold"), bullet, line.plain.lstrip())

    def _prose(self, text: str, indent: str) -> Iterator[Text]:
        return (Text(indent + line) for line in wrap_words(one_line(text), self._width - len(indent)))

    def _quotes(self, clue: Clue, indent: str) -> Iterator[Text]:
        for quote in clue.quotes:
            margin = f"{indent}{quote.line:>4} "
            for index, line in enumerate(textwrap.wrap(one_line(quote.text), self._width - len(margin) - 2)):
                yield Text(f"{' ' * len(margin) if index else margin}{self._bar} {line}", "dim")


def _where(failure: LoggedFailure, name: str | None) -> str:
    parts = [
        f"{name}, line {failure.line}" if name else f"line {failure.line}",
        None if failure.output_index is None else f"output {failure.output_index}",
        None if failure.input_index is None else f"input {failure.input_index}",
        f"{failure.count} times in all" if failure.count > 1 else None,
    ]
    return ", ".join(filter(None, parts))


def _setup(failure: LoggedFailure) -> str:
    setup = failure.setup
    settings = (f"{name}={number(value, 6)}" for name, value in setup.settings.items())
    check = {"gradcheck": None, "reference": "against a reference"}.get(setup.check, setup.check)
    return ", ".join(filter(None, (check, setup.dtype, setup.device, *settings)))
