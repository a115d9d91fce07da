"""Merges repeats of a failure, and puts the likeliest root cause first."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from gradcheck_cli.explain.advice import next_steps
from gradcheck_cli.explain.anomaly import call_behind, find_forward_calls
from gradcheck_cli.explain.context import TEST_HEADING
from gradcheck_cli.explain.failure import CONFIDENCES, Clue, Explanation, LoggedFailure, Quote
from gradcheck_cli.explain.judging import Judgement, NearbyEvents, judge
from gradcheck_cli.explain.log import Log
from gradcheck_cli.explain.mentions import DTYPE_WARNING, first_raised
from gradcheck_cli.explain.sightings import Sighting, find_sightings, is_retold
from gradcheck_cli.explain.signatures import Signature
from gradcheck_cli.explain.signatures.autograd import NO_DETERMINISTIC_KERNEL
from gradcheck_cli.explain.signatures.device import LAUNCH

MAX_JUDGED = 200  # of one kind of message; later ones are counted with the last that was like them
_FAULT_REACH = 6000
# One stray write can look like any other failure, and a check that does not repeat compares noise.
_ROOT_CAUSE_ORDER = (
    "illegal-access", "device-assert", "crash", "out-of-memory", "not-reentrant", "backward-contract",
    "output-mismatch", "jacobian-mismatch", "non-finite", "no-deterministic-kernel",
)  # fmt: skip


@dataclass
class _Repeats:
    judgements: list[Judgement] = field(default_factory=list)
    wordings: Counter[str] = field(default_factory=Counter)

    @property
    def best(self) -> Judgement:
        return max(
            self.judgements,
            key=lambda one: (
                one.informed,
                CONFIDENCES.index(one.guess.confidence),
                one.location is not None,
                len(one.setup.settings),
            ),
        )


def rank_failures(log: Log) -> list[LoggedFailure]:
    groups = _merge_bare_mentions(_judge_all(log, find_sightings(log)))
    # A launch that failed above a check is that check's cause, and no failure of its own.
    if any(g.best.guess.cause == "launch" and g.best.sighting.signature is not LAUNCH for g in groups):
        groups = [group for group in groups if group.best.sighting.signature is not LAUNCH]
    return [_failure(log, group) for group in sorted(groups, key=_rank)]


def in_order_of_blame(explanations: Mapping[str, Explanation]) -> list[tuple[str, LoggedFailure]]:
    """Returns the failures of several logs, each with its log's name. Every log keeps its own order."""
    named = [[(name, failure) for failure in one.failures] for name, one in explanations.items()]
    return list(heapq.merge(*named, key=lambda item: _ROOT_CAUSE_ORDER.index(item[1].symptom)))


def _judge_all(log: Log, sightings: list[Sighting]) -> list[_Repeats]:
    dtype_warning = first_raised(log, DTYPE_WARNING) if sightings else None
    unordered = next((one for one in sightings if one.signature is NO_DETERMINISTIC_KERNEL), None)
    faults = [
        one for one in sightings if one.signature is LAUNCH or one.signature.symptom == "illegal-access"
    ]
    fault_starts = [fault.start for fault in faults]
    calls = find_forward_calls(log) if sightings else []
    groups: dict[object, _Repeats] = {}
    latest: dict[object, _Repeats] = {}
    judged: Counter[Signature] = Counter()
    for index, sighting in enumerate(sightings):
        signature = sighting.signature
        identity = (signature, sighting.output_index, sighting.input_index)
        judged[signature] += 1
        if judged[signature] <= MAX_JUDGED or (identity not in latest and len(latest) < MAX_JUDGED):
            start, end = _bounds(log, sightings, index)
            above = bisect_left(fault_starts, sighting.start)
            fault = faults[above - 1] if above and _in_one_run(log, faults[above - 1], sighting) else None
            call = call_behind(log, calls, start, sighting.start)
            judgement = judge(log, sighting, NearbyEvents(start, end, dtype_warning, fault, unordered, call))
            key = (identity, judgement.summary, judgement.informed and judgement.guess.verdict)
            latest[identity] = latest[signature] = groups.setdefault(key, _Repeats())
            latest[identity].judgements.append(judgement)
        latest.get(identity, latest[signature]).wordings[sighting.pattern] += not is_retold(log, sighting)
    return list(groups.values())


def _bounds(log: Log, sightings: list[Sighting], index: int) -> tuple[int, int]:
    """Returns the stretch between a sighting's neighbours. A cut-off message gets the whole log."""
    if sightings[index].partial:
        return 0, len(log.words)
    start = sightings[index - 1].end if index else 0
    return start, sightings[index + 1].start if index + 1 < len(sightings) else len(log.words)


def _in_one_run(log: Log, fault: Sighting, later: Sighting) -> bool:
    """Whether the fault was only printed, and the same test went on to fail."""
    if later.start - fault.start > _FAULT_REACH:
        return False
    raised = log.search(
        r"(?:runtime|accelerator)error: [^:]{0,40}:? [^:]{0,10}$", fault.start - 80, fault.start
    )
    # unittest prints its headings after all tests have run, so only a heading on both sides divides them.
    divided = log.search(TEST_HEADING, fault.start - _FAULT_REACH, fault.start) and log.search(
        TEST_HEADING, fault.start, later.start
    )
    return not raised and not divided


def _merge_bare_mentions(groups: list[_Repeats]) -> list[_Repeats]:
    """Folds each title or summary line into the failure that it repeats without numbers or indices."""
    kept: list[_Repeats] = []
    for group in sorted(groups, key=lambda g: (not g.best.informed, g.best.sighting.input_index is None)):
        bare = group.best
        fuller = None if bare.informed else next((g for g in kept if _is_repeat_of(bare.sighting, g)), None)
        if fuller:
            fuller.judgements += group.judgements
            fuller.wordings += group.wordings
        else:
            kept.append(group)
    return kept


def _is_repeat_of(mention: Sighting, group: _Repeats) -> bool:
    full = group.judgements[0].sighting
    if mention.signature.names_source and group.best.reading:
        return False  # a sanitizer reports each access apart, so a null one does not stand for the others
    return mention.signature is full.signature and (
        full.partial
        or (
            mention.output_index in (None, full.output_index)
            and mention.input_index in (None, full.input_index)
        )
    )


def _rank(group: _Repeats) -> tuple[bool, int, int]:
    best = group.best
    sighting = best.sighting
    # Prose that merely speaks of a crash should not outrank a message that was printed.
    hearsay = sighting.partial and sighting.signature.vague
    return hearsay, _ROOT_CAUSE_ORDER.index(best.symptom), sighting.start


def _quoting_once(evidence: list[Clue]) -> list[Clue]:
    quoted: set[Quote] = set()
    clues = []
    for clue in evidence:
        clues.append(Clue(clue.claim, tuple(quote for quote in clue.quotes if quote not in quoted)))
        quoted.update(clue.quotes)
    return clues


def _may_be_from_training(judgement: Judgement) -> bool:
    return judgement.symptom == "non-finite" and judgement.setup.function is None


def _failure(log: Log, group: _Repeats) -> LoggedFailure:
    best = group.best
    sighting, guess = best.sighting, best.guess
    indexed = max((one.sighting for one in group.judgements), key=lambda one: one.input_index is not None)
    return LoggedFailure(
        symptom=best.symptom,
        verdict=guess.verdict,
        cause=guess.cause,
        confidence=guess.confidence,
        summary=best.summary,
        line=log.quote(sighting.start).line,
        # One event is often worded in several ways at once.
        count=max([1, *group.wordings.values()]),
        output_index=indexed.output_index,
        input_index=indexed.input_index,
        setup=best.setup.filled_from(one.setup for one in group.judgements),
        evidence=_quoting_once(best.evidence),
        alternatives=[verdict for verdict in guess.alternatives if verdict != guess.verdict],
        next_steps=next_steps(guess, best.setup, maybe_training=_may_be_from_training(best)),
        location=best.location,
    )
