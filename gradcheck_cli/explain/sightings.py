"""Finds where known messages were raised, and leaves out those that only echo another."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.mentions import Usage, is_running, usage_of
from gradcheck_cli.explain.signatures import SIGNATURES, Signature

MAX_SIGHTINGS = 10_000  # of one wording
_NEEDS_BEFORE, _NEEDS_AFTER = 2500, 600
_ONE_EVENT = 12_000  # characters: room for a traceback and two printed Jacobians
_RUN_GAP = 700
_FATAL = ("illegal-access", "device-assert", "crash", "out-of-memory")


@dataclass(frozen=True)
class Sighting:
    signature: Signature
    pattern: str
    start: int
    end: int
    output_index: int | None
    input_index: int | None
    partial: bool  # the message itself is cut off


def find_sightings(log: Log) -> list[Sighting]:
    """Every known message that was raised, in the order of the text."""
    found = [sighting for signature in SIGNATURES for sighting in _sightings_of(signature, log)]
    found.sort(key=lambda sighting: sighting.start)
    starts: dict[tuple[Signature, bool], list[int]] = {}
    for sighting in found:
        starts.setdefault((sighting.signature, sighting.partial), []).append(sighting.start)
    return [sighting for sighting in found if not _is_echo(sighting, starts)]


def _sightings_of(signature: Signature, log: Log) -> Iterator[Sighting]:
    for pattern in signature.patterns + signature.traces:
        previous = -_RUN_GAP
        for found in islice(log.find(pattern), MAX_SIGHTINGS):
            start, end = found.span()
            continues, previous = start - previous < _RUN_GAP, start
            if signature.in_runs and continues:
                continue
            usage = usage_of(log.words, start, end)
            if usage is Usage.MENTIONED:
                continue
            if pattern.startswith(("raise ", "return ")) and not is_running(log.words, start):
                continue
            if signature.needs and not log.search(signature.needs, start - _NEEDS_BEFORE, end + _NEEDS_AFTER):
                continue
            partial = usage is Usage.RUNNING or pattern in signature.traces
            yield Sighting(
                signature, pattern, start, end, _index(found, "output"), _index(found, "input"), partial
            )


def _index(found: re.Match[str], name: str) -> int | None:
    digits = found.groupdict().get(name)
    return int(digits) if digits else None


def _is_echo(sighting: Sighting, starts: dict[tuple[Signature, bool], list[int]]) -> bool:
    for (other, partial), positions in starts.items():
        if other is sighting.signature:
            if sighting.partial and not partial:
                return True
        elif _speaks_for(other, partial, sighting):
            nearest = bisect_left(positions, sighting.start - _ONE_EVENT)
            if nearest < len(positions) and positions[nearest] < sighting.start + _ONE_EVENT:
                return True
    return False


def _speaks_for(other: Signature, partial: bool, sighting: Sighting) -> bool:
    own = sighting.signature
    if not own.vague:
        return sighting.partial and not partial and other.symptom == own.symptom and not other.vague
    # Of two vague messages the one listed first says more, so that they cannot silence each other.
    if other.vague and SIGNATURES.index(other) > SIGNATURES.index(own):
        return False
    if own.symptom in ("crash", "out-of-memory"):
        return other.symptom in _FATAL
    if own.symptom == "illegal-access":
        return other.symptom == own.symptom or (
            other.symptom == "device-assert" and own.guess.confidence == "low"
        )
    if own.symptom == "non-finite":
        return other.symptom in ("non-finite", "jacobian-mismatch")
    return other.symptom == own.symptom or (other.symptom == "backward-contract" and not other.vague)
