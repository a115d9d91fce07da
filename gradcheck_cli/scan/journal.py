"""What each process of a scanned script has seen."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gradcheck_cli.catalog import entry_for
from gradcheck_cli.model import Finding, Verdict
from gradcheck_cli.supervision.folder import Folder

STATE_ADVICE = "Keep all that the backward needs on ctx, in tensors of this call's own."

# A process trains, then offers its cases, and is done once it has examined those that no worker can load.
Phase = Literal["training", "offering", "done"]


@dataclass(frozen=True)
class Site:
    """Where and when in the training something happened."""

    line: str | None = None  # the innermost "file:line" of the user's own
    library_line: str | None = None  # one further in, in an installed package other than torch
    module: str | None = None
    step: int | None = None


@dataclass(frozen=True)
class Case:
    """One recorded call of a custom op, ready for the checks."""

    key: str  # equal for calls with the same signature, in any process
    site: Site
    call: str  # such as "x: float32[2, 3], stride: 2"
    dtype: str
    device: str
    size: int  # numbers in its tensors
    payload: Path | None  # None if it cannot be pickled
    second_order: bool = False
    trial: Path | None = None  # a payload that raises unless it gives the numbers that the original gave
    has_returned: bool = True  # if not, the call may be what ended the script
    notes: tuple[str, ...] = ()
    in_reserve: bool = False  # it is checked only if the op's other cases show no defect


@dataclass
class SeenOp:
    name: str
    site: Site  # of its first call
    defined_at: str | None = None  # its backward's "file:line"
    calls: int = 0
    replayed: int = 0  # calls whose gradient in the step was compared with the same call's alone
    obstacle: str | None = None  # why the checks cannot have it
    cases: list[Case] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Journal:
    torch: str
    rank: int | None = None
    phase: Phase = "training"
    stopped: bool = False  # it made all its steps, and waits to be ended
    device: str = "cpu"
    gpu: str | None = None  # that device's name
    gpu_bytes: int = 0  # the most that the training took of it
    has_optimizer: bool = False
    backwards: int = 0
    ops: dict[str, SeenOp] = field(default_factory=dict)  # by module and name
    findings: list[Finding] = field(default_factory=list)  # that no custom op is to blame for
    notes: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)  # what the compiler took out of sight

    def add(self, found: Finding, op: str | None = None) -> bool:
        """Keeps the first finding of each kind at each line. Returns whether this is one."""
        findings = self.ops[op].findings if op else self.findings
        if is_new := all(kind_of(known) != kind_of(found) for known in findings):
            findings.append(found)
        return is_new

    def note(self, text: str, op: str | None = None) -> None:
        notes = self.ops[op].notes if op else self.notes
        notes += [text] * (text not in notes)


def kind_of(found: Finding) -> tuple[str | None, ...]:
    return found.verdict, found.cause, found.rule, found.location


def finding_at(
    site: Site, verdict: Verdict, cause: str | None, summary: str, evidence: list[str], advice: str
) -> Finding:
    inside = [f"That line leads to {site.library_line}."] if site.library_line else []
    return Finding(
        verdict,
        cause,
        entry_for(verdict, cause).defect,
        summary,
        [*evidence, *inside],
        location=site.line,
        conditions={"advice": advice},
        module=site.module,
        step=site.step,
    )


def journals_in(folder: Folder) -> dict[int, Journal]:
    """Returns each process's, by its id."""
    return {
        process: folder.read(process, "journal") for process in sorted(map(int, folder.owners("journal")))
    }


def steps_made(folder: Folder, process: int) -> int:
    return len(folder.appended(process, "steps"))
