"""What the differences between repeats mean."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal

from gradcheck_cli.checks.facts import Arithmetic, Varies
from gradcheck_cli.checks.findings import finding
from gradcheck_cli.checks.repeatability.data import Origin, Repeats
from gradcheck_cli.isolation.messages import Point, Spread
from gradcheck_cli.results.conditions import Conditions
from gradcheck_cli.results.model import Finding, Trial
from gradcheck_cli.results.phrases import number, percent
from gradcheck_cli.rounding.formats import FLOAT32, FLOAT64, Format, coarsest
from gradcheck_cli.rounding.tolerances import MANY, exceeds_reordering, lost_update_limit

Severity = Literal["none", "rounding", "unclear", "gross"]


def needs_pinning(repeats: Repeats) -> bool:
    """Whether the op draws random numbers, so that resetting its generators makes repeats agree."""
    if repeats.free is None:
        return bool(repeats.generators)
    return repeats.pinned is None or repeats.pinned.size < repeats.free.size / MANY


def _in_words(spread: Spread, rounding: Format, point: Point) -> str:
    """Returns a clause on which result differs, and by how much."""
    if spread.place:
        subject = f"the {'gradient' if point.order == 1 else 'second-order gradient'} of {spread.place.name}"
    else:
        subject = "the output" if point.order == 1 else "a first-order gradient"
    if exceeds_reordering(spread.relative, coarsest(rounding, FLOAT32)):
        scale = f"{percent(spread.relative)} of its largest entry"
    else:
        scale = f"{number(spread.relative / rounding.eps, 2)} ulp in {rounding.name}"
    return f"{subject} differs by up to {number(spread.size, 2)}, which is {scale}"


@dataclass(frozen=True)
class Variation:
    """How repeats on one point differ."""

    repeats: Repeats
    arithmetic: Arithmetic

    @property
    def point(self) -> Point:
        return self.repeats.point

    @property
    def rounding(self) -> Format:
        """The narrowest arithmetic in the op. Noise is no evidence of it here, since a race is noisy too."""
        declared = self.repeats.format
        seen = declared if self.arithmetic.how == "noise" else self.arithmetic.format
        return coarsest(declared, seen, FLOAT32 if self.repeats.single_precision_values else declared)

    def size(self, spread: Spread | None) -> Severity:
        """Rates a spread. "unclear" is too much for float64, but what a hidden float32 sum would give."""
        if spread is None:
            return "none"
        if not exceeds_reordering(spread.relative, self.rounding):
            return "rounding"
        hidden_float32 = self.rounding == FLOAT64 and not exceeds_reordering(spread.relative, FLOAT32)
        return "unclear" if hidden_float32 else "gross"

    def _stage(self, spread: Spread) -> str:
        if self.point.order == 1:
            return spread.stage
        return {"forward": "backward", "backward": "double backward"}[spread.stage]

    def _evidence(self, spread: Spread, origin: Origin | None = None) -> list[str]:
        """Returns how far the runs differ, and where that starts."""
        measure = _in_words(spread, self.rounding, self.point)
        lines = [f"Over {self.repeats.runs} runs on the same inputs, {measure}."]
        if origin:
            stage = "forward" if origin.operator else self._stage(spread)  # a backward's operator has a node
            where = f"inside {origin.node}" if origin.node else f"in the {stage}"
            what = f"at {origin.operator}" if origin.operator else "in code other than torch's operators"
            lines.append(f"It starts {where}, {what}.")
        return lines

    def _defect(self, cause: str, summary: str, evidence: list[str], spread: Spread) -> Finding:
        limit: Conditions = {"limit": self.rounding.reordering}
        return finding("nondeterminism", cause, summary, evidence, self.point, spread.place, conditions=limit)

    @property
    def is_random(self) -> bool:
        return needs_pinning(self.repeats) and self.size(self.repeats.free) != "rounding"

    @property
    def reorders(self) -> Spread | None:
        spread = self.repeats.pinned if self.is_random else self.repeats.free
        return spread if self.size(spread) == "rounding" else None

    @property
    def unexplained(self) -> Spread | None:
        """A spread that neither rounding nor a generator accounts for."""
        spread = self.repeats.pinned
        return spread if self.size(spread) in ("unclear", "gross") else None

    @property
    def kinds(self) -> list[Varies]:
        seen = {
            Varies.RANDOMLY: self.is_random,
            Varies.BY_REORDERING: self.reorders,
            Varies.BEYOND_ROUNDING: self.unexplained,
        }
        return [kind for kind in seen if seen[kind]]

    def reordering(self, origin: Origin | None = None) -> Finding:
        spread = self.reorders
        assert spread is not None
        summary = (
            f"The {self._stage(spread)} adds in a different order on each run, "
            "which changes only its rounding."
        )
        return finding("nondeterminism", "reordering", summary, self._evidence(spread, origin), self.point)

    def randomness(self, origin: Origin | None = None) -> Finding:
        free, names = self.repeats.free, " and ".join(self.repeats.generators)
        source = f"the global generator of {names}" if names else "a generator of its own"
        evidence = self._evidence(free, origin) if free else []
        evidence.append("With the same seed for each run, they agree.")
        summary = f"The op draws random numbers from {source}."
        return finding("nondeterminism", "randomness", summary, evidence, self.point)

    def random_backward(self) -> Finding | None:
        """Returns a finding if the backward is random by more than stochastic rounding."""
        spread = self.repeats.free
        if spread is None or not self.is_random or spread.relative < lost_update_limit(self.rounding):
            return None  # stochastic rounding is for the gradient probe to weigh
        summary = "The backward draws random numbers of its own, while the forward draws none."
        evidence = [*self._evidence(spread), "A forward that repeats exactly has only one derivative."]
        remedy = "Draw the random numbers in the forward and save them on ctx, or draw none."
        return finding("wrong-gradient", "value", summary, evidence, self.point, spread.place, remedy=remedy)

    def race(self, origin: Origin | None, *, traced: bool) -> Finding:
        """Returns the finding for an unexplained spread. `traced` says that state was ruled out."""
        spread = self.unexplained
        assert spread is not None
        evidence = [*self._evidence(spread, origin), "Seeding every random generator does not stop it."]
        doubt = partial(finding, "inconclusive", None, evidence=evidence, point=self.point)
        if self.repeats.system_noise:
            summary = "The forward draws noise from the operating system, which no seed can pin."
            remedy = "Draw it from a generator of torch, numpy or random, so that a seed fixes it."
            return doubt(summary, subject="system noise", remedy=remedy)
        if self.size(spread) == "unclear":
            summary = (
                "Repeats differ by too much for float64 rounding, and by too little to prove lost updates."
            )
            remedy = "Check it in float32 too. A float32 accumulator inside the kernel would do this."
            return doubt(summary, subject="small differences", remedy=remedy)
        evidence.append(
            "Two fresh processes also disagree, which state from earlier calls would not cause."
            if traced
            else "State kept between calls could do the same. That was not ruled out."
        )
        summary = f"The {self._stage(spread)} differs from run to run: threads probably lose updates."
        return self._defect("race", summary, evidence, spread)

    def state_within_process(self) -> Finding | None:
        spread = self.repeats.interleaved
        if spread is None or self.size(spread) != "gross":
            return None
        summary = "Another call between a forward and its backward changes the result."
        evidence = [
            f"Then {_in_words(spread, spread.format, self.point)}.",
            "Without a call in between, the results agree.",
        ]
        return self._defect("state", summary, evidence, spread)


def not_seen_again(point: Point, trial: Trial) -> Finding:
    summary = f"A trial ended in {trial.outcome}, and no probe could make that happen again."
    evidence, remedy = ["That may be a rare race."], "Check again with more seeds, or with larger inputs."
    return finding(
        "inconclusive", None, summary, evidence, point, subject=f"one {trial.outcome}", remedy=remedy
    )
