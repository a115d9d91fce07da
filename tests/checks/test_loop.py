"""The table of checks, and the loop that runs it. No op runs here."""

from pathlib import Path

import pytest

from gradcheck_cli import checks
from gradcheck_cli.checks.base import Check, Examination, Outcome, Premise, Schedule, Scope
from gradcheck_cli.checks.facts import Rerun
from gradcheck_cli.isolation.messages import Point
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.results.model import Trial
from gradcheck_cli.session.examination import examine


class LastFirst:
    """Workers that finish in the most awkward order."""

    def map(self, work, items):
        return [work(item) for item in reversed(items)][::-1]


def notes_after(*table, device="cpu"):
    plan, point = OpPlan("op", OpSource()), Point(1, "float64", 0)
    exam = Examination(plan, LastFirst(), device, "fast", Scope(range(3), ()), point)
    done = examine(exam, lambda activity: None, table)
    return [*done.notes, *(found.summary for found in done.findings)]


def noting(name, outcome=None, **options):
    return Check(name, lambda exam: Outcome(notes=[name], **(outcome or {})), **options)


def test_each_folder_is_a_check_in_the_table_with_probes():
    folders = {path.parent for path in Path(checks.__file__).parent.glob("*/__init__.py")}
    assert {folder.name for folder in folders} == {c.run.__module__.split(".")[-2] for c in checks.CHECKS}
    assert all((folder / "check.py").exists() for folder in folders)
    assert all(check.probes() for check in checks.CHECKS)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_disproved_premise_voids_only_the_checks_that_assume_it(device):
    beside = {"schedule": Schedule.BESIDE_PREVIOUS}
    table = (
        noting("first", {"disproves": {Premise.SAFE_MEMORY}}),
        noting("void", assumes={Premise.SAFE_MEMORY}, **beside),
        noting("kept", assumes={Premise.RUNS}, **beside),
    )
    assert notes_after(*table, device=device) == ["first", "kept"]


def test_facts_and_ways_of_calling_reach_later_checks():
    learns = noting("learns", {"facts": [1.5], "adapt": lambda point: point.wrapped(pinned=True)})
    uses = Check(
        "uses", lambda exam: Outcome(notes=[(exam.fact(float), exam.point.wrappers.pinned)]), needs=[float]
    )
    assert notes_after(uses, learns, uses) == ["learns", (1.5, True)]


def test_seeds_give_the_result_of_their_order_however_they_finish():
    def convict(exam):
        return Outcome(notes=[exam.point.seed], disproves={Premise.UNREFUTED} if exam.point.seed else set())

    each = {"schedule": Schedule.EACH_SEED}
    table = noting("trial", **each), Check("convict", convict, {Premise.UNREFUTED}, **each)
    assert notes_after(*table) == ["trial", 0, "trial", 1, "trial"]


def test_a_bug_in_a_check_is_ours_and_costs_no_other():
    *others, ours = notes_after(noting("a"), Check("broken", lambda exam: 1 / 0), noting("b"))
    assert others == ["a", "b"] and ours.startswith("gradcheck-doctor itself failed in its check 'broken'")


def test_a_seeds_latest_rerun_says_whether_its_trials_need_a_reason():
    def trial(seed, outcome):
        return Trial("gradcheck", "float64", 1e-6, 1e-5, 1e-3, 0.0, seed, {}, outcome)

    reruns = [
        Rerun(0, [trial(0, "mismatch")]),
        Rerun(0, [trial(0, "pass")]),
        Rerun(1, [trial(1, "not-reentrant")]),
    ]
    table = (
        noting("trials", {"trials": [trial(seed, "mismatch") for seed in range(3)], "facts": reruns}),
        Check("reasons", lambda exam: Outcome(notes=sorted((t.seed, t.outcome) for t in exam.failed_trials))),
    )
    assert notes_after(*table) == ["trials", (1, "not-reentrant"), (2, "mismatch")]
