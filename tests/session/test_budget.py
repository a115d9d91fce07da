"""A budget or an interrupt at every point of a diagnosis. Requests are counted, and no clock decides."""

import itertools
from contextlib import ExitStack, closing
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from gradcheck_cli.isolation.fork_server import ForkServer, Stopped
from gradcheck_cli.isolation.messages import Assignment
from gradcheck_cli.isolation.op_workers import OpWorkers
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.options import PlanOptions
from gradcheck_cli.report import html, json_format, junit, markdown, wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import Run, label
from gradcheck_cli.session.investigation import investigate
from gradcheck_cli.spec import Overrides, SpecError, load_specs
from tests.repro.writing import scripts_for

OPS = """
import time
import torch

right = torch.sin

def wrong(x):
    return x.sin() + 0.5 * (x - x.detach())

def wrong_from_3(x):
    return wrong(x) if len(x) >= 3 else x.sin()

def blocks(x):
    time.sleep(600)
"""
EVERYTHING = ["memory", "repeatability", "contract", "gradient"]


class Rationed:
    """Workers that answer so many requests and are then cut. Each distinct request is run only once."""

    isolated = True

    def __init__(self, workers):
        self.workers, self.replies = workers, {}

    def investigate(self, plan, requests=-1, cut=OutOfTime, **options):
        self.left, self.cut = requests, cut
        return investigate(replace(plan, budget=1000), self, "cpu", **options)

    def ask(self, request, *, fresh=False):
        if not self.left:
            raise self.cut
        self.left -= 1
        if repr(request) not in self.replies:
            self.replies[repr(request)] = self.workers.ask(request, fresh=fresh)
        return self.replies[repr(request)]

    def map(self, work, items):
        return [work(item) for item in items]

    def limit_to(self, workers):
        pass


@pytest.fixture(scope="module")
def fork_server():
    with closing(ForkServer()) as fork_server:
        yield fork_server


@pytest.fixture
def plan(plan_of, tmp_path):
    (tmp_path / "budget_ops.py").write_text(OPS)
    return lambda name, **keys: plan_of(name, file=tmp_path / "budget_ops.py", **keys)


@pytest.fixture
def rationed(fork_server):
    with ExitStack() as stack:
        yield lambda plan: Rationed(
            stack.enter_context(closing(OpWorkers(fork_server, Assignment(plan.source, "cpu"), 60)))
        )


def was_cut(result, why="the budget of 1000 s ran out"):
    return [each.what for each in result.unchecked if each.why == why]


def every_cut(workers, plan):
    """The whole result, and the result of a cut before each of its requests."""
    whole = workers.investigate(plan)
    cuts = [workers.investigate(plan, requests) for requests in range(-workers.left - 1)]
    assert not was_cut(whole)
    for result in cuts:
        assert label(result) in (label(whole), "inconclusive")
        assert all(found.verdict != "error" and "ours" not in found.conditions for found in result.findings)
        if result.verdict == "inconclusive":
            assert "budget above 1000 s" in result.fix.advice and result.resolution is None
        elif result.defect is False:
            assert result.checked == EVERYTHING
        assert was_cut(result)
    return whole, cuts


def verdicts(results):
    return [verdict for verdict, _ in itertools.groupby(result.verdict for result in results)]


def outcomes(result):
    return [trial.outcome for trial in result.trials]


def test_a_pass_needs_every_check_but_not_every_seed(plan, rationed):
    right = plan("right", repeats=4)
    whole, cuts = every_cut(rationed(right), right)
    assert whole.checked == EVERYTHING and verdicts(cuts) == ["inconclusive", "pass"]
    assert cuts[0].checked == [] and outcomes(cuts[0]) == ["not-run"] * 4
    assert was_cut(cuts[0]) == EVERYTHING
    first = next(result for result in cuts if result.verdict == "pass")
    assert outcomes(first) == ["pass", *["not-run"] * 3] and was_cut(first) == ["seeds 1 to 3"]
    assert cuts[cuts.index(first) - 1].checked == ["memory", "repeatability", "contract"]


@pytest.mark.parametrize(
    "keys",
    [{"dtypes": ["float64", "complex128"]}, {"checks": ["gradcheck", "gradgradcheck"]}],
    ids=["dtype", "order"],
)
def test_a_pass_needs_every_variant(plan, rationed, keys):
    right = plan("right", repeats=1, **keys)
    whole, cuts = every_cut(rationed(right), right)
    assert whole.verdict == "pass" and verdicts(cuts) == ["inconclusive"]
    assert all(len(result.trials) == 2 for result in cuts)


def test_a_harmless_verdict_survives_its_later_seeds_and_its_fix(plan, rationed):
    noisy = plan("right", dtypes=["float32"])
    whole, cuts = every_cut(rationed(noisy), noisy)
    assert whole.fix.tried and verdicts(cuts) == ["inconclusive", "precision"]
    assert not any(result.fix.tried or result.fix.settings or result.fix.call for result in cuts)
    assert was_cut(cuts[-1]) == ["the fix"] and "not run" in cuts[-1].fix.advice
    unexplained = [r for r in cuts if r.verdict == "precision" and "why trials fail" in was_cut(r)]
    assert unexplained and all("in 1 failing trial" in r.findings[0].evidence[-1] for r in unexplained)


def test_a_failing_trial_that_was_not_explained_is_no_pass(plan, rationed):
    right = plan("right")
    workers = rationed(right)
    workers.investigate(right)
    total = -workers.left - 1
    for request, reply in workers.replies.items():
        if request.startswith("JudgeTrials") and "seed=1," in request:
            workers.replies[request] = [replace(reply[0], outcome="mismatch")]
    result = workers.investigate(right, total - 1)
    assert outcomes(result) == ["pass", "mismatch"] and result.verdict == "inconclusive"


def test_a_defect_stands_whatever_is_cut_after_it(plan, rationed):
    wrong = plan("wrong", dtypes=["float64", "float32"], repeats=1)
    assert verdicts(every_cut(rationed(wrong), wrong)[1]) == ["inconclusive", "wrong-gradient"]


def test_a_cut_search_passes_nothing_and_claims_no_boundary(plan, rationed):
    search = plan("wrong_from_3", shape=["N"], params={"N": {"min": 2, "max": 4}}, repeats=1)
    whole, cuts = every_cut(rationed(search), search)
    assert verdicts(cuts) == ["inconclusive", "wrong-gradient"]
    assert whole.findings[0].boundary == ["fails from N=3"]
    shrinking = [result for result in cuts if "shrinking the failing choice" in was_cut(result)]
    assert shrinking and not any(result.findings[0].boundary for result in shrinking)


def test_the_verdict_comes_before_the_fix_and_outlives_an_interrupt(plan, rationed):
    noisy, early = plan("right", dtypes=["float32"]), []
    workers = rationed(noisy)

    def interrupt(result):
        early.append(result)
        workers.left = 0

    kept = workers.investigate(noisy, cut=Stopped, on_verdict=interrupt)
    assert [(label(result), result.fix) for result in early] == [("precision/roundoff", None)]
    assert label(kept) == "precision/roundoff" and was_cut(kept, "the run was interrupted") == ["the fix"]
    with pytest.raises(Stopped):
        workers.investigate(noisy, 1, Stopped)


def test_a_call_in_flight_is_ended_and_every_format_says_so(plan, examine, tmp_path):
    blocks = plan("blocks", budget=0.3)
    result = examine(blocks)
    assert (result.verdict, result.checked, outcomes(result)) == ("inconclusive", [], ["not-run"] * 2)
    assert wording.failed_trials(result) == "not run" and " fail\n" not in op_section(result)
    report = Report(Run({}, [result]), verbose=True)
    assert report.exit_code == 3 and ElementTree.fromstring(junit.render(report)).get("failures") == "0"
    for render in (html.render, markdown.render, junit.render, json_format.render):
        text = " ".join(render(report).split())
        assert "budget of 0.3 s ran out" in text and "not-run" in text
    (tmp_path / "report.json").write_text(json_format.render(report))
    assert json_format.read(tmp_path / "report.json").run.ops == [result]
    assert len(scripts_for(blocks, result.findings[0], tmp_path / "repro.py", plain=False)) == 1


def test_the_key_and_the_flag(tmp_path):
    spec = tmp_path / "spec.yaml"
    spec.write_text(
        "defaults: {budget: 5, target: torch.sin, inputs: [{shape: [2]}]}\n"
        "ops: [{name: a}, {name: b, budget: null}, {name: c, budget: 0.5}]"
    )
    assert [plan.budget for plan in load_specs([spec], Overrides())] == [5, None, 0.5]
    flagged = load_specs([spec], Overrides(options=PlanOptions(budget=2.5)))
    assert all(plan.budget == 2.5 and plan.reproduce.endswith("--budget 2.5") for plan in flagged)
    with pytest.raises(ValueError, match="budget: give a positive number"):
        PlanOptions.read(budget=0)


@pytest.mark.parametrize("bad", [0, -1, True, "soon", float("nan")])
def test_a_bad_budget_is_refused(plan, bad):
    with pytest.raises(SpecError, match="budget"):
        plan("right", budget=bad)
