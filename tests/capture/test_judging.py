"""Squaring a result with the user's own call, and thinning loops. No op runs here."""

from dataclasses import dataclass, field, replace
from unittest import mock

import pytest

from gradcheck_cli.capture.call_log import Record
from gradcheck_cli.capture.calls import CapturedCall, Ending, Key
from gradcheck_cli.capture.grouping import diagnose_in_groups
from gradcheck_cli.capture.judging import judge, plan_for
from gradcheck_cli.plans.plan import Setting
from gradcheck_cli.results.model import Finding, Fix, FixSettings, OpResult, Trial

CALL = CapturedCall(
    Key("t.py:1"), "gradcheck", "f", "x", 3, "float32", "cpu", Setting(), (), "kind", "variant"
)
MISMATCH = Trial("gradcheck", "float32", 1e-6, 1e-5, 1e-3, 0, 0, {}, "mismatch")
PASS = OpResult("f", "pass", None, False)
WRONG = OpResult("f", "wrong-gradient", "value", True, [Finding("wrong-gradient", "value", True, "")])
UNFIXED = OpResult("f", "precision", "roundoff", False, [Finding("precision", "roundoff", False, "")])
FIXED = replace(UNFIXED, fix=Fix("", FixSettings("float64", 1e-6, 1e-5, 1e-3, 0), 20, 20))


@dataclass
class Route:
    result: OpResult
    retry: str = "pass"
    asked: list = field(default_factory=list)

    def examine(self, plan, on_verdict):
        return self.result

    def own_check(self, plan, settings=None):
        self.asked.append(settings)
        return Ending(self.retry)


def verdict(route, outcome, *extras):
    call = replace(CALL, extras=extras)
    return judge(plan_for(call, "f"), call, Ending(outcome), route).verdict


@pytest.mark.parametrize(
    "outcome", ["mismatch", "not-reentrant", "other-check", "exception", "crash", "timeout"]
)
def test_a_failed_call_is_excused_only_by_a_finding_of_its_kind(outcome):
    assert verdict(Route(PASS), outcome) == "inconclusive"
    assert verdict(Route(FIXED), outcome) == ("precision" if outcome == "mismatch" else "inconclusive")
    assert verdict(Route(WRONG), outcome) == "wrong-gradient"


@pytest.mark.parametrize("extra", ["check_forward_ad", "check_batched_grad", "grad_outputs", "fast_mode"])
def test_other_options_have_to_pass_at_the_fix(extra):
    route = Route(FIXED)
    assert verdict(route, "mismatch", extra) == "precision" and route.asked == [FIXED.fix.settings]
    assert verdict(Route(FIXED, retry="other-check"), "mismatch", extra) == "inconclusive"


def test_with_no_fix_the_rest_of_the_check_still_has_to_pass():
    assert verdict(Route(UNFIXED), "mismatch", "check_batched_grad") == "precision"
    assert verdict(Route(UNFIXED, retry="exception"), "mismatch") == "inconclusive"
    assert verdict(Route(UNFIXED), "mismatch", "check_forward_ad") == "inconclusive"


def test_the_options_of_a_call_add_their_modes():
    class Noting(Route):
        def examine(self, plan, on_verdict):
            self.asked.append(plan.modes)
            return self.result

    call, route = replace(CALL, extras=("check_batched_forward_grad",)), Noting(PASS)
    judge(replace(plan_for(call, "f"), modes=("checkpoint",)), call, Ending("pass"), route)
    assert route.asked == [("forward", "vmap", "checkpoint")]


def test_a_call_that_fails_of_a_refused_mode_is_no_defect_and_no_pass():
    call = replace(CALL, extras=("check_forward_ad",))
    ending = Ending.raised("NotImplementedError", "You must implement the jvp function for custom Function")
    result = judge(plan_for(call, "f"), call, ending, Route(PASS))
    assert (result.verdict, result.cause) == ("error", "unsupported") and "jvp" in result.fix.advice


def test_rounding_explains_a_forward_mode_mismatch_only_once_that_mode_is_checked():
    call = replace(CALL, extras=("check_forward_ad",))
    ending = Ending.raised("GradcheckError", "Jacobian computed with forward mode mismatch for output 0")
    for checked, expected in (([], "inconclusive"), (["forward"], "precision")):
        route = Route(replace(FIXED, checked=checked))
        assert judge(plan_for(call, "f"), call, ending, route).verdict == expected


def test_a_pickle_that_does_not_fail_as_the_call_did_gives_way_to_a_fork():
    pickled, fork = Route(PASS), Route(WRONG)
    assert judge(plan_for(CALL, "f"), CALL, Ending("mismatch"), fork, pickled).verdict == "wrong-gradient"


def test_a_pickle_that_acts_differently_settles_nothing_where_there_is_no_fork():
    assert judge(plan_for(CALL, "f"), CALL, Ending("mismatch"), None, Route(PASS)).verdict == "inconclusive"
    assert judge(plan_for(CALL, "f"), CALL, Ending("pass"), None, None).verdict == "inconclusive"


def loop(outcome, result_of):
    records = [Record(i, replace(CALL, size=i % 77, variant=str(i)), Ending(outcome)) for i in range(100)]
    diagnosed = []

    def each(wanted):
        diagnosed.extend(record.position for record in wanted)
        return [result_of(record.position) for record in wanted]

    return [result.verdict for result in diagnose_in_groups(records, each)], diagnosed


def test_a_bug_among_many_harmless_failures_is_found():
    verdicts, diagnosed = loop("mismatch", lambda position: WRONG if position == 41 else FIXED)
    assert verdicts == ["precision", "wrong-gradient"] and sorted(diagnosed) == list(range(100))


@pytest.mark.parametrize(("outcome", "result"), [("pass", PASS), ("mismatch", WRONG)])
def test_a_settled_loop_is_sampled(outcome, result):
    verdicts, diagnosed = loop(outcome, lambda position: result)
    assert verdicts == [result.verdict] and len(diagnosed) == 10 and {0, 76, 99} <= set(diagnosed)


def test_a_pickle_with_other_jacobians_excuses_nothing():
    observed = Ending.raised("GradcheckError", "Jacobian mismatch for output 0,\nanalytical:tensor([[3.]])")
    pickled, fork = Route(replace(FIXED, trials=[MISMATCH]), retry="mismatch"), Route(WRONG)
    assert judge(plan_for(CALL, "f"), CALL, observed, fork, pickled).verdict == "wrong-gradient"


def test_native_code_is_convicted_by_its_pickle_only_on_the_same_numbers():
    call, convicted = replace(CALL, is_native=True), replace(WRONG, trials=[MISMATCH])
    for outcome in ("pass", "mismatch"):
        pickled = Route(convicted, retry=outcome)
        assert judge(plan_for(call, "f"), call, Ending(outcome), Route(FIXED), pickled).defect is False
        assert judge(plan_for(CALL, "f"), CALL, Ending(outcome), Route(FIXED), pickled).defect


@pytest.mark.parametrize(
    ("changes", "outcome", "seeds"),
    [
        ({}, "pass", 1),
        ({}, "mismatch", 3),
        ({"dtype": "float32"}, "pass", 3),
        ({"extras": ("fast_mode",)}, "pass", 3),
        ({"stock_check": "gradgradcheck"}, "pass", 3),
        ({"setting": Setting(nondet_tol=1e-9)}, "pass", 3),
    ],
)
def test_only_a_pass_that_shows_the_op_to_repeat_gets_one_seed(changes, outcome, seeds):
    call, route = replace(CALL, **{"dtype": "float64", **changes}), mock.Mock(wraps=Route(PASS))
    judge(plan_for(call, "f"), call, Ending(outcome), route)
    assert route.examine.call_args.args[0].repeats == seeds


def test_gradchecks_refusal_of_a_sparse_output_is_harmless_only_beside_a_right_gradient():
    ending = Ending.raised("ValueError", "Sparse output is not supported at gradcheck yet.")
    right, wrong = (judge(plan_for(CALL, "f"), CALL, ending, Route(each)) for each in (PASS, WRONG))
    assert (right.verdict, right.cause) == ("precision", "sparse") and "to_dense" in right.fix.advice
    assert wrong.defect
