"""A pass is earned, a refusal is told from a slip, and what may be intended is not called a bug."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from gradcheck_cli.checks.base import Examination, Outcome, Scope
from gradcheck_cli.checks.explore.check import AdmitCase
from gradcheck_cli.checks.failures import is_broken_backward, is_refusal
from gradcheck_cli.checks.findings import advice_for
from gradcheck_cli.checks.intent import if_intended, way_in_advice
from gradcheck_cli.checks.memory.data import MemoryReport, SweepMemory
from gradcheck_cli.checks.modes.data import TryMode
from gradcheck_cli.checks.repeatability.data import Trace
from gradcheck_cli.checks.survey.check import TakeSurvey
from gradcheck_cli.isolation.messages import Failure, Point
from gradcheck_cli.isolation.process import OutOfTime
from gradcheck_cli.plans.options import read_rules
from gradcheck_cli.plans.plan import OpPlan, OpSource
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.decision import decide, settle
from gradcheck_cli.results.model import Finding, Obligation, OpResult, Size, Status, label
from gradcheck_cli.session.exploration import Exploration
from gradcheck_cli.session.investigation import investigate
from gradcheck_cli.session.obligations import obligations_of
from tests.in_process import ThisProcess

OPS = Path(__file__).with_name("evidence_ops.py")
BY_REFERENCE = {"reference": f"{OPS}:gain_plain", "checks": ["reference"], "dtypes": ["float32"]}
TWO_DTYPES = BY_REFERENCE | {"dtypes": ["float32", "bfloat16"]}
WRONG = Finding("wrong-gradient", "value", True, "Off.", input="x", size=Size(0.5, 1.0))
KINK = Finding("precision", "kink", False, "At a bend.")
BUG = "this is a bug in the op"


@pytest.fixture
def plan(plan_of):
    def plan(fault=None, name="Gain", **keys):
        inputs = {"x": {"shape": [2, 4]}, "w": {"shape": [4]}, "fault": {"literal": fault}}
        return plan_of(name, file=OPS, repeats=1, **({} if "factory" in keys else {"inputs": inputs}), **keys)

    threads = torch.get_num_threads()
    yield plan
    torch.set_num_threads(threads)


def diagnosis(plan, instead=lambda request: None):
    """Diagnoses in this process. `instead` may answer a request in the worker's place."""
    workers = ThisProcess(plan)
    answer = workers.ask
    workers.ask = lambda request, fresh=False: instead(request) or answer(request)
    return investigate(plan, workers, "cpu")


def statuses(result):
    return {each.what: each.status for each in result.unchecked}


@pytest.mark.parametrize("status", Status)
@pytest.mark.parametrize("findings", [[], [KINK], [WRONG]], ids=["none", "harmless", "defect"])
def test_only_a_defect_stands_beside_an_obligation_that_is_owed(status, findings):
    alone = decide(OpResult("op", "pass", None, False, findings))
    result = decide(alone, [Obligation("vmap", status, "why")])
    is_owed = status in (Status.FAILED, Status.CUT, Status.OUR_BUG) and findings != [WRONG]
    assert label(result) == ("inconclusive" if is_owed else label(alone))
    assert statuses(result) == ({} if status is Status.CHECKED else {"vmap": status})
    assert decide(result) == result


@pytest.mark.parametrize(
    ("stage", "name", "message", "refuses"),
    [
        ("forward", "RuntimeError", "expected scalar type Float but found Half", True),
        ("backward", "RuntimeError", "expected scalar type Float but found Half", False),
        ("backward", "RuntimeError", "\"lerp\" not implemented for 'Half'", True),
        ("backward", "NotImplementedError", "no backward for causal=True", True),
        ("backward", "NotImplementedError", "", False),
        ("backward", "RuntimeError", "Not yet implemented!", False),
        ("backward", "RuntimeError", "grad must be contiguous", False),
        ("backward", "TypeError", "'NoneType' object does not support item assignment", False),
        ("backward", "TypeError", "unsupported operand type(s) for *", False),
    ],
)
def test_a_backward_refuses_only_by_naming_what_it_lacks(stage, name, message, refuses):
    failure, point = Failure("exception", stage, message, name), Point(1, "float16", 0)
    assert is_refusal(failure) == refuses
    assert is_broken_backward(failure, point) == (stage == "backward" and not refuses)
    assert not is_broken_backward(failure, replace(point, order=2))


@pytest.mark.parametrize(
    ("fault", "keys"),
    [
        ("mixes-dtypes", TWO_DTYPES),
        ("pairs-rows", BY_REFERENCE | {"explore": True}),
        ("views-cotangent", BY_REFERENCE),
        ("views-cotangent", {}),
        ("needs-dense-input", BY_REFERENCE),
        ("normalises", BY_REFERENCE),
    ],
)
def test_a_backward_must_take_what_its_forward_took(plan, fault, keys):
    result = diagnosis(plan(fault, **keys))
    assert label(result) == "wrong-gradient/contract", op_section(result)


@pytest.mark.parametrize(
    ("fault", "keys", "refused"),
    [
        (None, TWO_DTYPES, None),
        ("refuses-bfloat16", TWO_DTYPES, "bfloat16"),
        ("lacks-bfloat16", TWO_DTYPES, "bfloat16"),
        ("refuses-odd", BY_REFERENCE | {"explore": True}, "case size:2=3 in float32"),
        ("lacks-strides", BY_REFERENCE, "a grad_output that is not contiguous"),
        ("refuses-strides", BY_REFERENCE, "an input that is not contiguous"),
    ],
)
def test_a_refusal_is_listed_beside_a_pass(plan, fault, keys, refused):
    result = diagnosis(plan(fault, **keys))
    assert result.verdict == "pass", op_section(result)
    assert statuses(result)["memory"] is Status.NOT_APPLICABLE
    assert statuses(result)[refused] is Status.REFUSED if refused else len(result.unchecked) == 1


def test_a_misread_layout_has_a_rule_that_hides_no_other_breach(plan):
    result = diagnosis(plan("reads-dense"))
    assert (result.findings[0].rule, result.findings[0].input) == ("contiguous-input", "x")
    assert "allow: ['contiguous-input:x']" in result.fix.advice and BUG not in result.fix.advice
    assert diagnosis(plan("reads-dense", allow=["contiguous-input:x"])).verdict == "pass"
    assert diagnosis(plan("reads-dense", allow=["contiguous-input:w"])).defect
    both = diagnosis(plan("reads-dense-and-clips", allow=["contiguous-input"]))
    assert [found.conditions["rule"] for found in both.findings] == ["frozen"] and both.allowed


@pytest.mark.parametrize("kind", [AdmitCase, TakeSurvey])
def test_our_own_crash_in_an_explored_case_is_no_unstable_case(plan, kind):
    def crash(request):
        is_hit = isinstance(request, kind) and request.point.params.get("@case") == "ties:x"
        return Failure("exception", "probe", "oops", "KeyError") if is_hit else None

    result = diagnosis(plan(**BY_REFERENCE, explore=True), crash)
    assert result.verdict == "inconclusive" and statuses(result)["case ties:x in float32"] is Status.OUR_BUG


@pytest.mark.parametrize(("fault", "verdict"), [(None, "pass"), ("pairs-rows", "wrong-gradient")])
@pytest.mark.usefixtures("plan")  # which puts torch's threads back
def test_a_cut_exploration_is_listed_and_keeps_what_it_found(plan_of, fault, verdict):
    def cut(request):
        case = request.point.params.get("@case", "")
        if case.startswith("ties") or "," in case:  # among the hard values, or as a failing size shrinks
            raise OutOfTime

    inputs = {"x": {"shape": [2, 5]}, "w": {"shape": [5]}, "fault": {"literal": fault}}
    result = diagnosis(plan_of("Gain", file=OPS, repeats=1, inputs=inputs, explore=True, **BY_REFERENCE), cut)
    assert result.verdict == verdict and "explore" not in result.checked
    assert statuses(result)["further cases in float32"] is Status.CURTAILED


def test_a_failing_autotune_config_is_traced_to_its_kernel(plan, monkeypatch):
    start, judge = Exploration.__init__, Exploration._judge

    def with_configs(self, *arguments):
        start(self, *arguments)
        self.variable = SimpleNamespace(shapes=[], others=[], configs={"a": ["16"], "b": ["32", "64"] * 40})

    def fails_in_b(self, case, guarded):
        return (WRONG, None) if case.subject in ("1", "1@b") else judge(self, case, guarded=guarded)

    monkeypatch.setattr(Exploration, "__init__", with_configs)
    monkeypatch.setattr(Exploration, "_judge", fails_in_b)
    result = diagnosis(plan(**BY_REFERENCE, explore=True))
    assert result.findings[0].evidence[1:] == ["b then has 64."]
    assert statuses(result)["further autotune configs of b"] is Status.NOT_APPLICABLE


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        (Outcome(), Status.FAILED),
        (Outcome([KINK]), Status.FAILED),
        (Outcome([WRONG]), Status.BLOCKED),
        (Outcome(allowed=[WRONG]), Status.ALLOWED),
        (Outcome(allowed=[replace(WRONG, cause="contract")]), Status.FAILED),
    ],
)
def test_a_check_that_is_silent_has_failed_unless_a_finding_explains_it(outcome, status):
    exam = Examination(OpPlan("op", OpSource()), None, "cpu", "fast", Scope([0], ()), Point(1, "float64", 0))
    left_out = obligations_of([exam.after(outcome)], "", would_pass=True)
    assert [each.status for each in left_out if each.what == "gradient"] == [status]


def test_minus_infinity_in_a_row_that_is_ignored_convicts_nothing(plan):
    keys = BY_REFERENCE | {"explore": True, "reference": f"{OPS}:head_plain"}
    result = diagnosis(plan(name="head", factory="head_inputs", **keys))
    assert result.verdict == "pass", op_section(result)
    assert statuses(result)["case masked-start:x in float32"] is Status.NOT_APPLICABLE


def test_minus_infinity_in_a_row_that_counts_still_does(plan):
    keys = BY_REFERENCE | {"explore": True, "reference": f"{OPS}:soft_maximum_plain"}
    result = diagnosis(plan("times-zero", "soft_maximum", **keys))
    assert result.defect and result.findings[0].params == {"@case": "masked-start:x"}


@pytest.mark.parametrize(
    ("failure", "verdict"),
    [
        (Failure("killed", "forward", "killed"), "inconclusive"),
        (Failure("exception", "forward", "not a probability", "ValueError"), "pass"),
    ],
)
def test_the_search_for_state_says_when_it_gave_up(plan, failure, verdict):
    workers = ThisProcess(given := plan())
    answer, workers.isolated = workers.ask, True
    replies = {Trace: failure, SweepMemory: MemoryReport()}
    workers.ask = lambda request, fresh=False: replies.get(type(request)) or answer(request)
    result = investigate(given, workers, "cpu")
    assert result.verdict == verdict and list(statuses(result)) == ["state from earlier calls"]


def test_a_mode_that_never_ran_is_no_pass_and_one_that_is_refused_is(plan):
    def killed(request):
        failure = Failure("exception", "forward", "No space left on device", "OSError")
        return failure if isinstance(request, TryMode) else None

    result = diagnosis(plan(modes=["checkpoint"]), killed)
    assert result.verdict == "inconclusive" and "checkpoint" not in result.checked
    assert "checkpoint" in result.findings[0].summary and "No space left" in result.unchecked[0].why
    result = diagnosis(plan(modes=["checkpoint", "forward"]))
    assert result.verdict == "pass" and statuses(result)["forward"] is Status.REFUSED


@pytest.mark.parametrize(
    ("name", "fault", "expected"),
    [
        ("frees_scratch", "overrun", "memory/out-of-bounds"),
        ("frees_scratch", None, "pass"),
        ("needs_torchs_allocator", "insists", "inconclusive"),
    ],
)
def test_the_memory_probe_gets_through_or_says_that_it_gave_up(plan, examine, name, fault, expected):
    result = examine(plan(fault, name))
    assert label(result) == expected and ("memory" in result.checked) == (expected != "inconclusive")


@pytest.mark.parametrize(
    ("allow", "expected"), [("surrogate:x", "pass"), ("surrogate:w", "wrong-gradient/value")]
)
def test_a_named_surrogate_may_have_any_shape(plan, allow, expected):
    result = diagnosis(plan("reversed", allow=[allow]))
    assert label(result) == expected
    assert (statuses(result).get("the gradient of x") is Status.ALLOWED) == (expected == "pass")


def test_the_max_error_that_is_offered_clears_the_op(plan):
    advice = diagnosis(plan("slightly-off")).fix.advice
    offered = float(re.search(r"max_error: (\S+)", advice)[1])
    assert BUG not in advice and diagnosis(plan("slightly-off", max_error=offered)).defect is False


@pytest.mark.parametrize(
    ("way_in", "words"),
    [
        ("spec", "allow: ['stop-gradient:x']"),
        ("api", "allow=['stop-gradient:x']"),
        ("watch", "--allow stop-gradient:Siam"),
        ("scan", "--allow stop-gradient:Siam"),
        ("pytest", "--gradcheck-doctor-allow stop-gradient:Siam"),
    ],
)
def test_what_may_be_intended_gets_the_words_of_the_way_in(way_in, words):
    plan, found = (
        OpPlan("op", OpSource(), way_in=way_in, op_names=("Siam",)),
        replace(WRONG, rule="stop-gradient"),
    )
    assert words in if_intended(plan, found) and BUG not in advice_for(found).advice
    allow = read_rules(re.search(r"stop-gradient:\w+", words)[0])
    assert replace(plan, allow=allow).allows(found) and not replace(plan, allow=allow).allows(WRONG)
    assert if_intended(plan, WRONG) is None
    assert (BUG in (way_in_advice(plan, WRONG) or "")) == (way_in != "scan")


def test_a_finding_is_kept_for_each_input_and_for_a_much_larger_error():
    nan = replace(WRONG, cause="non-finite", size=None)
    slight, narrow = replace(WRONG, size=Size(5e-4)), replace(WRONG, dtype="float16")
    assert len(settle([nan, replace(nan, input="w"), replace(nan, seed=1)])) == 2
    assert settle([slight, narrow]) == [slight, narrow] and settle([WRONG, narrow]) == [WRONG]


@pytest.mark.parametrize("keys", [{}, BY_REFERENCE], ids=["gradcheck", "reference"])
@pytest.mark.parametrize(
    ("known", "new"),
    [("slightly-off", "reversed"), ("nan-once", "nan-and-doubled"), ("nan-once", "nan-twice")],
)
def test_a_known_fault_hides_no_new_one(plan, keys, known, new):
    before, after = (diagnosis(plan(fault, **keys)) for fault in (known, new))
    assert before.defect and Baseline([before]).apply([before])[0].verdict == "pass"
    assert Baseline([before]).apply([after])[0].defect
