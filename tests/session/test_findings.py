import pytest

from gradcheck_cli.session import Session


@pytest.mark.parametrize(
    ("factor", "claim"),
    [(-1.0, "wrong sign"), (0.0, "zero where it should not be"), (2.0, "2 times"), (1.001, "0.1% too large")],
)
def test_the_pattern_is_named_whatever_the_tolerance(examine, plan_of, factor, claim):
    result = examine(plan_of("sine", kwargs={"factor": factor}, atol=10))
    assert {trial.outcome for trial in result.trials} == {"pass"}
    assert (result.verdict, result.cause) == ("wrong-gradient", "value")
    assert claim in result.findings[0].summary
    assert result.fix.settings is None
    may_be_meant = abs(factor - 1) < 0.01
    assert ("add max_error" if may_be_meant else "No tolerance will help") in result.fix.advice


def test_max_error_draws_the_line(examine, plan_of):
    plan = plan_of("sine", kwargs={"factor": 1.01})
    assert examine(plan, max_error=0.005).verdict == "wrong-gradient"
    assert examine(plan, max_error=0.02).cause == "approximation"


def test_errors_on_the_border_are_mapped(examine, plan_of):
    (found,) = examine(plan_of("no_last_column", (4, 5))).findings
    assert found.element[1] == 4
    assert "The gradient is wrong for 4 of the 20 elements of x, on the border only." in found.evidence
    assert [[cell > 0 for cell in row] for row in found.input_map.cells] == [[False] * 4 + [True]] * 4


def test_a_zero_gradient_is_pointed_out(examine, plan_of):
    result = examine(plan_of("rounded"))
    assert result.verdict == "pass"
    assert any("zero everywhere" in note for note in result.notes)


def test_only_a_flat_forward_suggests_an_estimator(examine, plan_of):
    assert "flat" in examine(plan_of("straight_through")).findings[0].summary


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mismatch_does_not_hide_a_backward_that_trips_over_none(examine, plan_of, dtype):
    result = examine(plan_of("trips_over_none", dtypes=[dtype]))
    assert (result.verdict, result.cause) == ("wrong-gradient", "contract")
    assert "grad_output is None" in result.findings[0].summary


def test_an_integer_output_may_come_first(session, plan_of):
    with Session(jobs=1, engine="stock") as stock:
        results = [way.run([plan_of("index_first")]).ops[0] for way in (session, stock)]
    assert [result.verdict for result in results] == ["pass", "pass"]
    assert results[0].trials == results[1].trials


def test_a_refused_dtype_is_a_note_while_another_runs(examine, plan_of):
    settings = {"eps": 1e-2, "atol": 1e-3, "rtol": 1e-2}
    result = examine(plan_of("float32_sine", dtypes=["float64", "float32"], **settings))
    assert result.verdict == "pass"
    assert any("float64 was not checked" in note for note in result.notes)
    assert examine(plan_of("float32_sine", **settings)).cause == "unsupported"


def test_a_hang_in_one_dtype_does_not_hide_a_defect_in_another(plan_of):
    plan = plan_of("wrong_in_float32_and_hangs_in_float16", dtypes=["float32", "float16"], timeout=1)
    with Session(jobs=2) as session:
        (result,) = session.run([plan]).ops
    assert [(found.cause, found.dtype) for found in result.findings] == [
        ("value", "float32"),
        ("timeout", "float16"),
    ]


def test_a_jacobian_too_large_to_form_is_cleared_by_projections(examine, plan_of):
    result = examine(plan_of("relu", (100, 100)))
    assert result.verdict == "pass"
    assert {trial.outcome for trial in result.trials} == {"too-large"}
    assert any("random projections" in note for note in result.notes)
    assert result.resolution < 1e-3


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_projections_name_the_one_wrong_element(examine, plan_of, dtype):
    inputs = {"x": {"shape": [100, 100], "init": "uniform", "low": -1, "high": 1}}
    result = examine(plan_of("sine_off_at", inputs=inputs, kwargs={"index": [71, 3]}, dtypes=[dtype]))
    assert (result.verdict, result.findings[0].element) == ("wrong-gradient", [71, 3])


def test_a_gradient_without_storage_is_no_crash(examine, plan_of):
    assert examine(plan_of("sign")).verdict == "pass"


@pytest.mark.parametrize(("factor", "defect"), [(1.0, False), (1.3, True)])
def test_an_output_may_be_narrower_than_its_input(examine, plan_of, factor, defect):
    assert examine(plan_of("narrow_output", kwargs={"factor": factor}, dtypes=["float32"])).defect is defect


@pytest.mark.parametrize("size", [8, 10_000])
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.1, "wrong-gradient")])
def test_infinite_inputs_neither_blind_nor_blame(examine, plan_of, factor, verdict, size):
    plan = plan_of("softmax", factory="masked_logits", params={"size": size}, kwargs={"factor": factor})
    assert examine(plan).verdict == verdict


def test_absorbed_terms_break_no_contract(examine, plan_of):
    assert not examine(plan_of("saturated_softmax")).defect


@pytest.mark.parametrize("check", ["gradcheck", "gradgradcheck"])
@pytest.mark.parametrize(("lossy", "cause"), [(0, "reordering"), (1, "race")])
def test_a_sum_that_cancels_is_measured_against_its_terms(examine, plan_of, lossy, cause, check):
    inputs = {"x": {"shape": [12]}, "bias": {"shape": [1]}}
    result = examine(plan_of("bias_before_centring", inputs=inputs, kwargs={"lossy": lossy}, checks=[check]))
    assert result.cause == cause, result.findings


def test_an_input_that_is_strided_as_drawn_breaks_the_contract_and_not_the_formula(examine, plan_of):
    (found,) = examine(plan_of("square_in_memory_order", factory="transposed_input")).findings
    assert found.summary == "The backward assumes that x is contiguous, and it is not."


@pytest.mark.parametrize("lost", [0, 1])
def test_float32_alone_shows_a_mean_over_one_element_too_few(examine, plan_of, lost):
    plan = plan_of("float32_mean_square", [200], kwargs={"lost": lost}, dtypes=["float32"])
    assert examine(plan, settings=()).verdict == ("wrong-gradient" if lost else "pass")


def test_many_small_kinks_do_not_add_up_to_an_error(examine, plan_of):
    assert (
        examine(plan_of("float32_polyline", [40], dtypes=["float32"]), settings=(), repeats=5).verdict
        == "pass"
    )


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.1, "wrong-gradient")])
def test_projections_settle_a_large_loss_in_float32(examine, plan_of, factor, verdict):
    plan = plan_of("float32_logsumexp", [100_000], kwargs={"factor": factor}, dtypes=["float32"], repeats=3)
    assert examine(plan).verdict == verdict


def test_a_step_that_leaves_the_domain_is_too_large(examine, plan_of):
    inputs = {"x": {"shape": [4], "init": "uniform", "low": 1e-9, "high": 2e-9}}
    result = examine(plan_of("log", inputs=inputs))
    assert result.cause == "truncation"
    assert "leaves the op's domain" in result.findings[0].summary
    assert result.fix.passed == result.fix.tried == 4


@pytest.mark.parametrize(("least", "longest"), [(0.0, 0.1), (0.95, 1e-3)])
def test_the_curve_takes_only_steps_that_the_op_survives(examine, plan_of, least, longest):
    inputs = {"x": {"shape": [4], "init": "uniform", "low": 1, "high": 1.01}}
    plan = plan_of("exp_that_aborts_below", inputs=inputs, kwargs={"least": least}, dtypes=["float32"])
    result = examine(plan)
    assert result.cause == "roundoff"
    curve = result.findings[0].curve
    assert curve.eps == 1e-6 and curve.eps in curve.steps
    assert max(curve.steps) == pytest.approx(longest, rel=0.02)


def test_a_fault_in_our_fix_keeps_the_findings_and_clears_nothing(session, plan_of, monkeypatch):
    monkeypatch.setattr("gradcheck_cli.checks.stock.fix._Fixer", lambda *arguments: 1 / 0)
    broken, sound = session.run([plan_of("sine", dtypes=["float32"]), plan_of("sine")]).ops
    assert ([found.verdict for found in broken.findings], sound.verdict) == (
        ["inconclusive", "precision"],
        "pass",
    )
    assert "ZeroDivisionError" in broken.findings[0].evidence[-1]


@pytest.mark.parametrize(
    ("factor", "verdicts"), [(1.0, ["inconclusive"]), (2.0, ["wrong-gradient", "inconclusive"])]
)
def test_a_fault_in_one_check_is_ours_and_keeps_what_the_others_find(
    examine, plan_of, monkeypatch, factor, verdicts
):
    monkeypatch.setattr("gradcheck_cli.checks.memory.check.check_memory", lambda *_, **__: 1 / 0)
    result = examine(plan_of("sine", kwargs={"factor": factor}))
    assert [found.verdict for found in result.findings] == verdicts and len(result.trials) == 2
    assert result.findings[-1].summary.startswith("gradcheck-doctor itself failed in its check 'memory'")
