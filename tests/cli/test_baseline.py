import json
from dataclasses import replace
from pathlib import Path

import pytest

from gradcheck_cli.report import json_format, wording
from gradcheck_cli.report.document import Report, Shard
from gradcheck_cli.results.baseline import Baseline
from gradcheck_cli.results.decision import decide
from gradcheck_cli.results.model import Finding, Fix, Obligation, Size, Status, label
from tests.report.samples import EVERYTHING, result, run_of

STORED = Path(__file__).parents[1] / "stored" / "format-1"
WRONG = Finding("wrong-gradient", "value", True, "Off by 3%.", input="x", check="gradcheck", dtype="float32")
BREACH = replace(WRONG, cause="contract", conditions={"rule": "cotangent-changed"})
OVERRUN = Finding("memory", "out-of-bounds", True, "Forward reads outside its tensors.")
RAISED = Finding("error", "exception", None, "An exception was raised.", ["OSError: no /a/b.so, errno 2"])
KINK = Finding("precision", "kink", False, "x[3] is at a bend.", input="x")
NAN = Finding("wrong-gradient", "non-finite", True, "NaN begins in PowBackward0 at step 1.", step=1)
OUT_OF_TIME = Finding("inconclusive", None, None, "The budget ran out before the op was settled.")
OURS = Finding("inconclusive", None, None, "We failed.", conditions={"ours": True})


def op(*findings, name="op", **changes):
    return result(label(findings[0]) if findings else "pass", name, findings=list(findings), **changes)


def call(line, *findings, identity="check.py: Cube"):
    return op(*findings, name=f"check.py:{line}", declared_at=f"check.py:{line}", identity=identity)


def save(name, *ops, shard=None):
    Path(name).write_text(json_format.render(Report(run_of(*ops), shard=shard)))
    return name


@pytest.mark.parametrize(
    ("known", "changes"),
    [
        (WRONG, {"seed": 7, "element": [2], "location": "ops.py:9", "params": {"C": 3}, "summary": "By 4%."}),
        (WRONG, {"dtype": "bfloat16"}),
        (replace(WRONG, module="blocks.0.norm", step=1), {"module": "blocks.11.norm", "step": 2}),
        (BREACH, {"rule": "overwrites-cotangent"}),
        (RAISED, {"evidence": ["OSError: no /home/ci/b.so, errno 13"]}),
        (KINK, {"input": "y"}),
        (NAN, {"summary": "NaN begins in PowBackward0 at step 2.", "location": "model.py:30", "step": 2}),
    ],
)
def test_a_known_finding_is_set_aside(known, changes):
    found = replace(known, **changes)
    baseline = Baseline([op(known)])
    [judged] = baseline.apply([op(found, fix=Fix("Mend it."))])
    assert (judged.verdict, judged.findings, judged.allowed, judged.fix) == ("pass", [], [found], None)
    assert not baseline.unmatched().no_longer_found


@pytest.mark.parametrize(
    ("known", "changes"),
    [
        (WRONG, {"input": "y"}),
        (WRONG, {"cause": "non-finite"}),
        (WRONG, {"verdict": "wrong-output"}),
        (WRONG, {"mode": "vmap"}),
        (WRONG, {"rule": "surrogate"}),
        (WRONG, {"dtype": "float64"}),
        (WRONG, {"dtype": "complex64"}),
        (replace(WRONG, check="gradgradcheck"), {"check": "gradcheck"}),
        (replace(WRONG, module="encoder"), {"module": "decoder"}),
        (BREACH, {"conditions": {"rule": "input-layout"}}),
        (OVERRUN, {"summary": "Backward writes outside its tensors."}),
        (RAISED, {"evidence": ["TypeError: bad operand"]}),
        (
            replace(BREACH, conditions={"rule": "undefined", "rules": ["undefined"]}),
            {"conditions": {"rule": "undefined", "rules": ["frozen", "undefined"]}},
        ),
        (NAN, {"summary": "NaN begins in SqrtBackward0 at step 1."}),
        (OUT_OF_TIME, {}),
        (OURS, {}),
    ],
)
def test_any_other_finding_is_new(known, changes):
    now = op(replace(known, **changes))
    assert Baseline([op(known)]).apply([now]) == [now]


def test_the_same_finding_in_another_op_is_new():
    ops = [op(WRONG, name="other"), call(3, WRONG, identity="check.py: Square")]
    assert Baseline([op(WRONG), call(3, WRONG)]).apply(ops) == ops


def test_a_new_defect_behind_a_known_one_gives_the_verdict_and_the_fix():
    [judged] = Baseline([op(OVERRUN)]).apply([op(OVERRUN, WRONG, fix=Fix("Check the bounds."))])
    assert (label(judged), judged.defect, judged.findings) == ("wrong-gradient/value", True, [WRONG])
    assert "bounds" not in judged.fix.advice


@pytest.mark.parametrize("findings", [[WRONG], [RAISED], [WRONG, KINK]])
def test_an_op_with_a_known_defect_is_not_called_right(findings):
    [judged] = Baseline([op(findings[0])]).apply([op(*findings)])
    assert "gradient is right" not in wording.headline(judged)


def test_what_a_known_defect_kept_from_being_examined_is_named():
    [judged] = Baseline([op(OVERRUN)]).apply([op(OVERRUN, checked=["memory", "repeatability"])])
    assert "prevents these checks: contract, gradient" in judged.notes[-1]


def test_a_call_may_move_and_repeat_but_a_further_line_is_new():
    def verdicts(*ops):
        return [judged.verdict for judged in Baseline([call(3, WRONG)]).apply(ops)]

    assert verdicts(call(9, WRONG), call(9, WRONG)) == ["pass", "pass"]
    assert verdicts(call(1, WRONG), call(3, WRONG)) == ["wrong-gradient", "pass"]


def test_the_same_finding_on_a_further_line_of_a_training_step_is_new():
    old, new = (replace(NAN, location=f"model.py:{line}") for line in (3, 8))
    [judged] = Baseline([op(old)]).apply([op(old, new)])
    assert (judged.allowed, judged.findings) == ([old], [new])


def test_a_call_in_a_report_without_identities_is_known_by_its_name():
    [judged] = Baseline([call(3, WRONG, identity=None)]).apply([call(3, WRONG)])
    assert judged.verdict == "pass"


def test_an_op_that_meets_its_expect_is_left_alone():
    expected = op(WRONG, expect="wrong-gradient")
    baseline = Baseline([expected])
    assert baseline.apply([expected]) == [expected] and not baseline.unmatched().no_longer_found


def test_a_report_written_with_a_baseline_is_the_next_baseline(doctor):
    now = save("now.json", *EVERYTHING.ops)
    assert doctor("report", now).exit_code == 1
    first = doctor("report", now, "--baseline", now, "--fail-on", "any", "--json", "next.json")
    second = doctor("report", now, "--baseline", "next.json", "--fail-on", "any")
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert "off by 31%" in second.stdout and "In the baseline" not in second.stdout


def test_entries_that_did_not_occur_are_listed(doctor):
    old = save("old.json", op(WRONG, name="mended"), op(WRONG, name="gone"), op(WRONG, name="gpu"))
    now = save("now.json", op(name="mended"), result("skipped", "gpu"))
    formats = ["--json", "out.json", "--markdown", "out.md", "--html", "out.html"]
    outcome = doctor("report", now, "--baseline", old, *formats)
    listed = json.loads(Path("out.json").read_text())["baseline"]
    assert {key: [entry["op"] for entry in entries] for key, entries in listed.items()} == {
        "no_longer_found": ["mended"],
        "not_checked": ["gone", "gpu"],
    }
    assert outcome.exit_code == 0
    for text in (outcome.stdout, Path("out.md").read_text(), Path("out.html").read_text()):
        assert "no longer found" in text and "mended: wrong-gradient/value (x)" in text


def test_a_shard_does_not_list_the_other_shards_ops():
    baseline = Baseline([op(WRONG, name="elsewhere")])
    assert Report(run_of(), shard=Shard(1, 2), unmatched=baseline.unmatched()).unmatched_lists() == []


@pytest.mark.parametrize("name", ["report.json", "first-report.json"])
def test_a_stored_report_is_a_baseline(name):
    ops = [replace(stored, expect=None) for stored in json_format.read(STORED / name).run.ops]
    assert {judged.verdict for judged in Baseline(ops).apply(ops)} == {"pass", "skipped"}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--baseline", "absent.json"], "--baseline: absent.json: No such file"),
        (["--baseline", "old.json", "--json", "old.json"], "already taken by --baseline"),
    ],
)
def test_a_bad_baseline_is_refused(doctor, flags, said):
    save("old.json", op(WRONG))
    outcome = doctor("report", save("now.json", op()), *flags)
    assert outcome.exit_code == 2 and said in outcome.stderr


@pytest.mark.parametrize(
    ("before", "now", "is_known"),
    [
        (Size(5e-4, 1.0), Size(2.0, 1.0), False),
        (Size(0.5, 0.01), Size(0.5, 0.9), False),
        (Size(None, 0.01), Size(None, 1.0), False),
        (Size(5e-4, 0.5), Size(9e-4, 1.0), True),
        (Size(2.0, 1.0), Size(5e-4, 0.1), True),
        (None, Size(2.0, 1.0), True),
    ],
)
def test_an_entry_covers_no_finding_that_is_several_times_larger(before, now, is_known):
    baseline = Baseline([op(replace(WRONG, size=before))])
    [judged] = baseline.apply([op(replace(WRONG, size=now))])
    assert (judged.verdict == "pass") == is_known and not baseline.unmatched().no_longer_found
    assert any("several times larger" in found.evidence[0] for found in judged.findings) != is_known


def test_an_error_is_known_by_its_stage_and_message_whatever_our_words():
    known = replace(RAISED, conditions={"stage": "forward", "raised": "OSError: no /a/b.so"})
    reworded = replace(known, summary="It raised.")
    elsewhere = replace(known, conditions=known.conditions | {"stage": "load"})
    verdicts = [Baseline([op(known)]).apply([op(found)])[0].verdict for found in (reworded, elsewhere)]
    assert verdicts == ["pass", "error"]


@pytest.mark.parametrize(
    ("before", "now", "verdict"),
    [
        (Status.FAILED, Status.FAILED, "pass"),
        (Status.CHECKED, Status.FAILED, "inconclusive"),
        (Status.CUT, Status.CUT, "inconclusive"),
        (Status.OUR_BUG, Status.OUR_BUG, "inconclusive"),
    ],
)
@pytest.mark.parametrize("findings", [[], [WRONG]])
def test_a_known_defect_does_not_excuse_a_check_that_newly_fails(before, now, verdict, findings):
    old, new = (decide(op(*findings), [Obligation("compile", status, "why")]) for status in (before, now))
    [judged] = Baseline([old]).apply([new])
    assert judged.verdict == verdict and "gradient is right" not in wording.headline(judged)


def test_a_doubt_is_known_by_its_subject_whatever_our_words():
    known = Finding("inconclusive", None, None, "In doubt.", ["Why."], conditions={"subject": "noise in x"})
    reworded, other = replace(known, summary="Unclear."), replace(known, conditions={"subject": "noise in w"})
    verdicts = [Baseline([op(known)]).apply([op(found)])[0].verdict for found in (reworded, other)]
    assert verdicts == ["pass", "inconclusive"]


@pytest.mark.parametrize(
    ("known", "conditions"),
    [
        (OVERRUN, {"stage": "forward"}),
        (RAISED, {"stage": "script", "raised": "OSError"}),
        (NAN, {"subject": "a"}),
    ],
)
def test_only_an_entry_of_an_earlier_release_is_matched_by_its_words(known, conditions):
    def is_known(before, now):
        return Baseline([op(before)]).apply([op(now)])[0].verdict == "pass"

    today = replace(known, conditions=conditions)
    reworded = replace(today, summary="The backward, in other words.")
    assert is_known(known, today) and not is_known(known, reworded)
    assert is_known(today, reworded) and not is_known(today, known)


def test_conditions_of_another_release_are_read_whole(tmp_path):
    found = replace(WRONG, conditions={"unheard-of": [1, {"a": None}], "limit": "inf"})
    assert json_format.read(save(tmp_path / "report.json", op(found))).run.ops[0].findings == [found]
