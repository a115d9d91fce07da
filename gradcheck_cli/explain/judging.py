"""Weighs one sighting: its words, its numbers, and what the log shows around it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradcheck_cli.explain.advice import UNDER_A_SCALER
from gradcheck_cli.explain.anomaly import ForwardCall
from gradcheck_cli.explain.checkers import read_torch
from gradcheck_cli.explain.context import DTYPES, own_stretch, plausible_settings, read_setup
from gradcheck_cli.explain.failure import Clue, Guess, Interpretation, LoggedSetup, Symptom
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.mismatch import WIDE_DTYPES, Mismatch
from gradcheck_cli.explain.numbers import read_numbers
from gradcheck_cli.explain.sightings import Sighting
from gradcheck_cli.explain.signatures.gradcheck import NOT_REENTRANT
from gradcheck_cli.explain.signatures.signature import Reader

_MESSAGE_LENGTH = 90_000
_SOURCE_LINE = r"[\w.-]{1,80}\.(?:cu|cuh|hip|cpp|cc|c|h|hpp|py):\d{1,6}"
_FINITE_DIFFERENCES = (
    r"numeric(?:al)?[ _]?(?:grad|jac|deriv)|(?:grad|jacob)\w{0,6}_(?:num|fd|n\b)|\b(?:num|fd)_grad"
    r"|theoretical|finite.diff|approx_fprime"
)
_SCALER = r"grad_?scaler|scaler\.(?:scale|unscale_|step|update)\b|loss[ _]?scal(?:e|er|ing)\b"
# Words that show the mode of a check, how far from the message they stand, and what they mean.
_MODES = (
    (r"considering the \w{4,9} part of complex", -120, "The real and imaginary parts are checked apart."),
    (r"are computed in fast mode", 600, "Fast mode compared one random projection of the Jacobians."),
)


@dataclass(frozen=True)
class NearbyEvents:
    start: int  # where the failure before this one ends
    end: int  # where the next begins
    dtype_warning: int | None
    fault_above: Sighting | None  # after which no result can be trusted
    unordered_kernel: Sighting | None  # one that deterministic mode named
    forward_call: ForwardCall | None  # the one that anomaly mode printed for it


@dataclass(frozen=True)
class Judgement:
    sighting: Sighting
    guess: Guess
    setup: LoggedSetup
    evidence: list[Clue]
    informed: bool  # rests on more than the message's words
    reading: Interpretation | None = None
    location: str | None = None

    @property
    def symptom(self) -> Symptom:
        return (self.reading and self.reading.symptom) or self.sighting.signature.symptom

    @property
    def summary(self) -> str:
        return self.reading.summary if self.reading else self.sighting.signature.summary


def judge(log: Log, sighting: Sighting, around: NearbyEvents) -> Judgement:
    signature = sighting.signature
    start, end = own_stretch(log, sighting.start, around.start, around.end)
    setup = read_setup(log, sighting.start, start, end)
    # The same assertions serve tests that take their own finite differences.
    by_differences = signature.reader and log.search(
        _FINITE_DIFFERENCES, max(start, sighting.start - 2500), end
    )
    against_reference = signature.against_reference and not by_differences
    setup = replace(setup, check="reference" if against_reference else setup.check, mode=signature.mode)
    reading = sighting.reading
    if signature.interpreter and not by_differences:
        reading = signature.interpreter(log, start, sighting.start, around.end, setup)
    guess = signature.guess
    judgement = Judgement(sighting, guess, setup, [log.clue(guess.reason, sighting.start)], informed=False)
    if reading:
        settings = plausible_settings(setup.settings | reading.settings)
        setup = replace(setup, settings=settings, dtype=reading.dtype or setup.dtype)
        judgement = Judgement(sighting, reading.guess, setup, reading.evidence, True, reading)
    elif signature.reader and not against_reference:
        judgement = _with_numbers(log, judgement, signature.reader, around)
    elif signature is NOT_REENTRANT:
        judgement = _with_tolerance(log, judgement, around)
    if around.fault_above and signature.symptom in ("jacobian-mismatch", "not-reentrant"):
        judgement = _after_fault(log, judgement, around.fault_above)
    in_a_gradient = signature.symptom == "non-finite" and guess.verdict != "error" and not setup.function
    if in_a_gradient and (scaler := log.search(_SCALER, start, end)):
        clues = [
            log.clue("NaN or infinity showed here.", sighting.start),
            log.clue(UNDER_A_SCALER.reason, scaler.start()),
        ]
        judgement = Judgement(sighting, UNDER_A_SCALER, setup, clues, informed=True)
    judgement = replace(judgement, evidence=judgement.evidence + _side_notes(log, judgement))
    return _located(log, judgement, around.forward_call, end)


def _with_numbers(log: Log, bare: Judgement, reader: Reader, around: NearbyEvents) -> Judgement:
    sighting = bare.sighting
    reach = min(around.end, sighting.start + _MESSAGE_LENGTH)
    comparison = reader(log, sighting.start, reach)
    by_torch = reader is read_torch
    warning = around.dtype_warning if by_torch else None
    # torch prints no dtype for float32, so its warning outweighs a .double() somewhere in the text.
    dtype = DTYPES.get(comparison.dtype or "") or ("float32" if warning is not None else bare.setup.dtype)
    settings = plausible_settings(bare.setup.settings | comparison.settings)
    setup = replace(bare.setup, dtype=dtype, settings=settings)
    if not setup.shapes and comparison.shape and comparison.shape != (1, 1):
        setup = replace(setup, shapes=((comparison.shape[0],),))
    if dtype in WIDE_DTYPES and not log.search("not (?:of|a) double", around.start, sighting.start):
        warning = None  # it was about another check
    evidence = [log.clue("The check failed here.", sighting.start)]
    guess = bare.guess
    if slow_passes := log.first("fast gradcheck failed but element-wise", sighting.start, reach):
        why = "Only fast mode failed: compared entry by entry, the Jacobians agree."
        guess = Guess("precision", None, "medium", why, ("wrong-gradient",), "Pass fast_mode=False.")
        evidence.append(log.clue(why, slow_passes.start()))
    elif found := read_numbers(Mismatch(comparison, setup, warning is not None, by_torch)):
        guess = found
        evidence.append(log.clue(guess.reason, *(entry.position for entry in guess.quote)))
    elif warning is not None:
        why = "The log shows no useful numbers, so this guess rests on the dtype alone."
        guess = Guess("precision", None, "low", why, ("wrong-gradient", "nondeterminism"))
        evidence.append(Clue(why))
    else:
        evidence = bare.evidence
    if warning is not None:
        claim = "An input is not float64. That is weak evidence: a wrong gradient fails in float32 too."
        evidence.append(log.clue(claim, warning))
    return Judgement(sighting, guess, setup, evidence, comparison.has_numbers or slow_passes is not None)


def _with_tolerance(log: Log, bare: Judgement, around: NearbyEvents) -> Judgement:
    guess, evidence, position = bare.guess, list(bare.evidence), bare.sighting.start
    if log.first("although analytical gradient matches", position, position + 300):
        claim = (
            '"Although analytical gradient matches" is no evidence: current releases raise this before '
            "they compare anything."
        )
        evidence.append(Clue(claim))
    tolerance = bare.setup.settings.get("nondet_tol", 0.0)
    if tolerance >= 1e-5:
        claim = f"The runs differ by more than nondet_tol={tolerance:g}, which is much for a reordered sum."
        evidence.append(Clue(claim))
        step = "Look for buffers that the backward does not clear, and for writes that need an atomic."
        guess = replace(guess, step=step)
    elif around.unordered_kernel:
        claim = "Deterministic mode names a kernel whose sums change their order."
        evidence.append(log.clue(claim, around.unordered_kernel.start))
        guess = replace(guess, cause="reordering")
    dtype = bare.setup.dtype or ("float32" if around.dtype_warning is not None else None)
    informed = guess is not bare.guess
    return Judgement(bare.sighting, guess, replace(bare.setup, dtype=dtype), evidence, informed)


def _after_fault(log: Log, judgement: Judgement, fault: Sighting) -> Judgement:
    claim = f"{fault.signature.summary} That came first, so the failure below it is a side effect."
    guess = replace(fault.signature.guess, confidence="medium", alternatives=("wrong-gradient",))
    failed = log.clue("The check then failed here.", judgement.sighting.start)
    device = judgement.setup.device or read_setup(log, fault.start, fault.start - 80, fault.end).device
    setup = replace(judgement.setup, device=device)
    return Judgement(judgement.sighting, guess, setup, [log.clue(claim, fault.start), failed], informed=True)


def _side_notes(log: Log, judgement: Judgement) -> list[Clue]:
    sighting, notes = judgement.sighting, []
    position = sighting.start
    if sighting.partial:
        notes.append(Clue("Only a part of the usual message is in the text."))
    for pattern, reach, claim in _MODES:
        if mode := log.search(pattern, min(position, position + reach), max(position, position + reach)):
            notes.append(log.clue(claim, mode.start()))
    if judgement.setup.example:
        drawn = ", ".join(f"{name}={value}" for name, value in judgement.setup.example.items())
        notes.append(Clue(f"Hypothesis had drawn {drawn}."))
    return notes


def _located(log: Log, judgement: Judgement, call: ForwardCall | None, end: int) -> Judgement:
    """Adds the line of the user's code that a sanitizer or anomaly mode names."""
    position = judgement.sighting.start
    if judgement.sighting.signature.names_source and (
        source := log.search(_SOURCE_LINE, position, min(end, position + 800))
    ):
        location = log.as_written(*source.span())
        clue = log.clue(f"The report points at {location}.", source.start())
    elif call:
        location = call.location
        claim = f"Anomaly mode shows that the forward of the failing op was called at {location}."
        clue = log.clue(claim, *filter(None, (call.frame, call.statement)))
    else:
        return judgement
    return replace(judgement, evidence=[*judgement.evidence, clue], location=location)
