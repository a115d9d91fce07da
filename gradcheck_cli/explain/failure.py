"""What `explain` finds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gradcheck_cli.explain.arrays import PrintedEntry
from gradcheck_cli.results.model import Verdict

Symptom = Literal[
    "jacobian-mismatch",
    "output-mismatch",
    "not-reentrant",
    "illegal-access",
    "device-assert",
    "crash",
    "out-of-memory",
    "non-finite",
    "backward-contract",
    "no-deterministic-kernel",
]
Confidence = Literal["low", "medium", "high"]
CONFIDENCES: tuple[Confidence, ...] = ("low", "medium", "high")


@dataclass(frozen=True)
class Quote:
    line: int
    text: str


@dataclass(frozen=True)
class Clue:
    """A claim and the lines that it rests on."""

    claim: str
    quotes: tuple[Quote, ...] = ()


@dataclass(frozen=True)
class Guess:
    """Where one piece of evidence points, how firmly, and why."""

    verdict: Verdict
    cause: str | None
    confidence: Confidence
    reason: str
    alternatives: tuple[Verdict, ...] = ()
    step: str | None = None  # advice more particular than the catalog's remedy
    quote: Sequence[PrintedEntry] = ()  # the printed numbers that it rests on


def undecided(why: str, *fits: Verdict, step: str | None = None, quote: Sequence[PrintedEntry] = ()) -> Guess:
    """Returns the guess for evidence that fits several verdicts: by default, a bug and rounding."""
    return Guess("inconclusive", None, "low", why, fits or ("wrong-gradient", "precision"), step, quote)


@dataclass(frozen=True)
class Interpretation:
    """What the details of one message say, where that is more than its words do."""

    guess: Guess
    evidence: list[Clue]
    summary: str
    symptom: Symptom | None = None  # where it is not the message's usual one
    settings: dict[str, float] = field(default_factory=dict)
    dtype: str | None = None


@dataclass(frozen=True)
class LoggedSetup:
    """How the check was run, as far as the text shows."""

    check: str = "gradcheck"  # as a spec names it
    mode: str | None = None  # as in a spec's `modes`
    settings: dict[str, float] = field(default_factory=dict)  # of eps, atol, rtol, nondet_tol
    dtype: str | None = None
    device: str | None = None
    function: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    example: dict[str, str] = field(default_factory=dict)  # the arguments that Hypothesis drew

    def filled_from(self, others: Iterable[LoggedSetup]) -> LoggedSetup:
        """Returns a copy whose gaps are filled from the first of the others that has a value."""
        setups = [self, *others]

        def first(key: str) -> Any:
            return next(filter(None, (getattr(each, key) for each in setups)), getattr(self, key))

        return replace(
            self, **{key: first(key) for key in ("settings", "dtype", "device", "function", "shapes")}
        )


@dataclass(frozen=True)
class LoggedFailure:
    symptom: Symptom
    verdict: Verdict
    cause: str | None
    confidence: Confidence
    summary: str
    line: int
    count: int
    output_index: int | None
    input_index: int | None
    setup: LoggedSetup
    evidence: list[Clue]
    alternatives: list[Verdict]
    next_steps: list[str]
    location: str | None = None  # file:line in the user's code


@dataclass(frozen=True)
class Explanation:
    failures: list[LoggedFailure]
    notes: list[Clue]
