"""Finds where known messages were raised, and leaves out those that only echo another."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from gradcheck_cli.explain.context import TEST_HEADING
from gradcheck_cli.explain.failure import Interpretation
from gradcheck_cli.explain.kernel_tests.siblings import find_failing_tables
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.mentions import Usage, is_running, usage_of
from gradcheck_cli.explain.signatures import SIGNATURES, Signature
from gradcheck_cli.explain.signatures.autograd import ANOMALY_WARNING
from gradcheck_cli.explain.signatures.kernel_tests import TABLE

MAX_SIGHTINGS = 10_000  # of one wording
_NEEDS_BEFORE, _NEEDS_AFTER = 2500, 600
_ONE_EVENT = 12_000  # characters: room for a traceback and two printed Jacobians
_RUN_GAP = 700
_RETELLING_REACH = 400
_RETELLING = re.compile(
    r"(?:failed \S{1,300} - (?:[\w.]{1,80}: ){0,3}|failed with )[^:]{0,80}$"
    r"|test_\w{1,40} failed with (?:(?!scroll up).)*$"
)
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
    reading: Interpretation | None = None  # where it took one to see that this is a failure


def find_sightings(log: Log) -> list[Sighting]:
    """Returns every known message that was raised, in the order of the text."""
    found = [sighting for signature in SIGNATURES for sighting in _sightings_of(signature, log)]
    found += [Sighting(TABLE, "", at, at, None, None, False, one) for at, one in find_failing_tables(log)]
    found = [sighting for sighting in found if sighting.signature is not ANOMALY_WARNING] or found
    found = _without_summaries(log, found)
    found.sort(key=lambda sighting: sighting.start)
    starts: dict[tuple[Signature, bool], list[int]] = {}
    for sighting in found:
        starts.setdefault((sighting.signature, sighting.partial), []).append(sighting.start)
    return [sighting for sighting in found if not _is_echo(log, sighting, starts)]


def is_retold(log: Log, sighting: Sighting) -> bool:
    """Whether it only repeats a failure, as pytest's summary and a wrapping exception do."""
    above = log.words[max(sighting.start - _RETELLING_REACH, 0) : sighting.start]
    return _RETELLING.search(above) is not None


def _without_summaries(log: Log, found: list[Sighting]) -> list[Sighting]:
    """Drops pytest's summary of kernel tests whose full reports show, since it omits what they compared."""
    compared = [one for one in found if one.signature.against_reference]
    retold = {one.start for one in compared if is_retold(log, one)}
    return found if len(retold) == len(compared) else [one for one in found if one.start not in retold]


def _sightings_of(signature: Signature, log: Log) -> Iterator[Sighting]:
    for pattern in signature.patterns + signature.bodies + signature.traces:
        previous = -_RUN_GAP
        for found in islice(log.find(pattern), MAX_SIGHTINGS):
            start, end = found.span()
            continues, previous = start - previous < _RUN_GAP, start
            if signature.in_runs and continues:
                continue
            if pattern in signature.bodies and _is_continued(signature, pattern, log, start):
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


def _is_continued(signature: Signature, pattern: str, log: Log, start: int) -> bool:
    """Whether an earlier part of the same message stands just above."""
    earlier = signature.patterns + signature.bodies[: signature.bodies.index(pattern)]
    return log.search("|".join(earlier), start - _RUN_GAP, start + 30) is not None


def _index(found: re.Match[str], name: str) -> int | None:
    digits = found.groupdict().get(name)
    return int(digits) if digits else None


def _is_echo(log: Log, sighting: Sighting, starts: dict[tuple[Signature, bool], list[int]]) -> bool:
    for (other, partial), positions in starts.items():
        if other is sighting.signature:
            if sighting.partial and not partial:
                return True
        elif _speaks_for(other, partial, sighting):
            after = bisect_left(positions, sighting.start)
            if any(_is_one_event(log, sighting, at) for at in positions[max(after - 1, 0) : after + 1]):
                return True
    return False


def _is_one_event(log: Log, sighting: Sighting, other: int) -> bool:
    start, end = sorted((sighting.start, other))
    if end - start > _ONE_EVENT:
        return False
    return not (sighting.signature.against_reference and log.search(TEST_HEADING, start, end))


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
    if own.against_reference and other.symptom == "not-reentrant" and not other.vague:
        return True
    if own.symptom == "non-finite":
        return other.symptom in ("non-finite", "jacobian-mismatch")
    return other.symptom == own.symptom or (other.symptom == "backward-contract" and not other.vague)
