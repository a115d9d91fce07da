"""How an op behaves when it is called again, in a wider dtype, or in ways that autograd treats alike."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from gradcheck_cli.diagnosis import contract
from gradcheck_cli.diagnosis.numbers import percent
from gradcheck_cli.diagnosis.repeatability import Variation, needs_pinning
from gradcheck_cli.evidence.base import Failure
from gradcheck_cli.evidence.derivative import FindWitnesses, Witnesses
from gradcheck_cli.evidence.repeat import CheckContract, Comparison, Repeat, Repeats
from gradcheck_cli.evidence.trials import TryReplay
from gradcheck_cli.formats import widest_dtype
from gradcheck_cli.model import Finding
from gradcheck_cli.session import repeatability
from gradcheck_cli.session.record import Brief, Examination

_CONTRACT_SEEDS = 2
_WORTH_REPLAYING = 256  # numbers in and out; below this a capture costs more than it saves


def ask_for_repeats(brief: Brief, exam: Examination) -> dict[int, Repeats | Failure]:
    """By seed. This changes nothing in `exam`, so it can run beside the memory probe."""
    replies = {}
    for index, point in enumerate(exam.probed_points()):
        runs = repeatability.RUNS_ON_LATER_SEEDS if index else repeatability.RUNS
        replies[point.seed] = brief.asker.ask(
            Repeat(
                point,
                repeatability.RUNS_WHEN_LARGE if exam.large else runs,
                persist=not index and exam.scope.thorough,
            )
        )
    return replies


def check_behaviour(brief: Brief, exam: Examination, replies: dict[int, Repeats | Failure]) -> bool:
    """Returns whether the Jacobian means anything."""
    repeats = {}
    for seed, reply in replies.items():
        if isinstance(reply, Failure):
            exam.fail(reply, exam.at(seed))
        else:
            repeats[seed] = reply
    if not repeats:
        return False
    threaded = exam.large or any(r.threads_matter or r.free for r in repeats.values())
    exam.point = replace(exam.point, pinned=any(map(needs_pinning, repeats.values())), threaded=threaded)
    witnesses = exam.witnesses = _find_witnesses(brief, exam)
    if witnesses is None:
        return False
    exam.variations = [
        Variation(replace(exam.at(seed), pinned=False), measured, witnesses.arithmetic)
        for seed, measured in repeats.items()
    ]
    erratic = any(variation.unexplained for variation in exam.variations)
    exam.manner = replace(exam.manner, steady=exam.reordering is None)
    engine = brief.engine == "fast" and not (exam.findings or exam.point.pinned)
    find_defects = cache(partial(_find_defects, brief, exam))
    find_breaches = cache(partial(_check_contract, brief, exam, witnesses))
    replays = cache(partial(_replays, brief, exam))
    # On a GPU each of these mostly waits for the driver.
    if engine and not erratic and _worth_replaying(brief, exam):
        brief.asker.map(lambda work: work(), [find_breaches, find_defects, replays])
    defects, breaches = find_defects(), [] if erratic else find_breaches()
    # A backward that overwrites its input differs the second time, and the overwriting is the fault.
    exam.findings += [] if any(breach.rule.endswith("changed") for breach in breaches) else defects
    engine = engine and not (defects or exam.findings)
    exam.manner = replace(exam.manner, engine=engine)
    exam.point = replace(exam.point, replayed=engine and _worth_replaying(brief, exam) and replays())
    return not defects and not contract.spoils_jacobian(breaches)


def _find_defects(brief: Brief, exam: Examination) -> list[Finding]:
    return repeatability.find_defects(
        brief.asker, exam.variations, pinned=exam.point.pinned, thorough=exam.scope.thorough, large=exam.large
    )


def _find_witnesses(brief: Brief, exam: Examination) -> Witnesses | None:
    request = FindWitnesses(exam.point, gentle=not brief.asker.isolated)
    # A float32-only kernel may not survive doubles, nor any kernel a step outside its domain.
    fresh = exam.scope.thorough and exam.point.dtype != widest_dtype(exam.point.dtype)
    for attempt in (request, replace(request, gentle=True), replace(request, gentle=True, intrusive=False)):
        reply = brief.asker.ask(attempt, fresh=fresh)
        if not isinstance(reply, Failure):
            break
    if isinstance(reply, Failure):
        exam.fail(reply, exam.point)
        return None
    if reply.reference_gap:
        exam.notes.append(
            "The reference was not used: "
            f"its output differs from the op's by {percent(reply.reference_gap)}, "
            "which is more than rounding."
        )
    return reply


def _check_contract(brief: Brief, exam: Examination, witnesses: Witnesses) -> list[Comparison]:
    brief.say("contract")
    for point in exam.probed_points(_CONTRACT_SEEDS):
        reply = brief.asker.ask(CheckContract(point))
        if isinstance(reply, Failure):
            exam.fail(reply, point, reply.journal[-1] if reply.journal else "")
            break
        exam.notes += contract.refusal_notes(reply)
        if found := contract.breaches(reply, witnesses.arithmetic.format, brief.plan.max_error):
            exam.findings.append(contract.diagnose_breaches(point, found))
            return found
    return []


def _worth_replaying(brief: Brief, exam: Examination) -> bool:
    assert exam.survey is not None
    worthwhile = not exam.large and exam.survey.inputs + exam.survey.outputs >= _WORTH_REPLAYING
    return worthwhile and brief.device.startswith("cuda") and brief.asker.isolated and exam.scope.thorough


def _replays(brief: Brief, exam: Examination) -> bool:
    return brief.asker.ask(TryReplay(exam.point, exam.manner.steady), fresh=True) is True
