import io
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from gradcheck_cli.report import drawing, scales, svg, wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.layout import Layout
from gradcheck_cli.report.terminal import op_section, print_report
from gradcheck_cli.results.model import ErrorMap, Obligation, StepCurve
from gradcheck_cli.results.phrases import number, times_off
from tests.report.samples import EVERYTHING, KINK, WRONG, result, run_of, trial


def printed(run, width=80, verbose=False):
    file = io.StringIO()
    print_report(Report(run, verbose=verbose), Console(file=file, width=width, color_system=None))
    return file.getvalue()


@pytest.mark.parametrize("verbose", [False, True])
def test_only_what_must_be_pasted_passes_80_columns(verbose):
    long = [line for line in printed(EVERYTHING, verbose=verbose).splitlines() if len(line) > 80]
    assert [line.split()[0] for line in long] == ["torch.autograd.gradcheck(fn,", "Reproduce"]


def test_commands_and_calls_are_never_broken():
    text = printed(EVERYTHING, width=40)
    assert all(line in text for line in [KINK.reproduce, *KINK.fix.call.splitlines()])


def test_a_section_shows_the_grid_the_evidence_and_the_proof_of_the_fix():
    text = op_section(KINK, width=100, verbose=True)
    assert "float32  1e-3  ✓✗✓✓✗✓✓✗✓✓  3/10 fail" in text
    assert "flow[1, 4, 2, 0], argument 1" in text
    assert "passed on 20 of 20 fresh seeds and still catches a gradient that is 1% off" in text
    assert "precision: met" in text


def test_a_section_shows_every_finding_with_its_place():
    text = op_section(WRONG)
    assert all(part in text for part in ("ops.py:41", "fails from cols=33", "nondeterminism/reordering"))


def test_a_wrong_gradient_fits_half_a_screen_in_the_order_claim_place_fix_evidence():
    first = replace(WRONG.findings[0], evidence=[f"Measurement {index}." for index in range(9)])
    run = run_of(replace(WRONG, findings=[first], unchecked=[Obligation("vmap", why="it says no")]))
    brief, whole = printed(run, 100), printed(run, 100, verbose=True)
    places = [brief.index(part) for part in (first.summary, "ops.py:41", WRONG.fix.advice, "Measurement 0")]
    assert places == sorted(places) and len(brief.splitlines()) <= 15
    assert "vmap: it says no" in brief and "--verbose" in brief
    for part in ("Measurement 8", "where the errors lie", "seeds 0-2", WRONG.notes[0]):
        assert part in whole and part not in brief


def test_what_stopped_a_check_is_shown_whole():
    op = result("error/build")
    op = replace(op, findings=[replace(op.findings[0], evidence=[f"line {index}" for index in range(9)])])
    assert "line 8" in op_section(op)


def test_a_skipped_op_gives_its_own_reason():
    text = op_section(result("skipped", notes=["The op runs only inside its step."]))
    assert "only inside its step" in text and "device" not in text


@pytest.mark.parametrize(
    ("factor", "words"),
    [
        (1.5, "is 1.5 times too large"),
        (2 / 3, "is 1.5 times too small"),
        (1.0014, "is 0.14% too large"),
        (0.97, "is 3% too small"),
        (0, "is zero"),
        (-1.001, "has the wrong sign"),
        (-2, "has the wrong sign and is 2 times too large"),
    ],
)
def test_a_factor_reads_as_people_say_it(factor, words):
    assert times_off(factor) == words


def test_an_unmet_expect_is_shown():
    run = run_of(result("pass", expect="memory"))
    text = printed(run)
    assert "FAIL: expect not met" in printed(run, verbose=True) and "another verdict than expected" in text
    assert "memory: NOT met, found pass" in text


def test_ascii_drawings():
    assert op_section(KINK, ascii_only=True, verbose=True).isascii()


def test_one_failure_among_hundreds_of_rows_and_seeds_is_shown():
    trials = [
        trial(seed, "crash" if (size, seed) == (77, 101) else "pass", params={"n": size})
        for size in range(100)
        for seed in range(120)
    ]
    lines = op_section(result("memory/crash", trials=trials), verbose=True).splitlines()
    assert len(lines) < 30
    assert max(map(len, lines)) <= 80
    assert [line.split() for line in lines if "1/120" in line] == [
        ["n=77", "✓" * 25 + "C✓✓✓✓", "1/120", "fail"]
    ]
    assert "  and 84 more rows, 0 with failures; --json has them all" in lines


def test_a_passing_op_stays_short():
    trials = [trial(params={"n": size}) for size in range(300)]
    op = result("pass", trials=trials)
    assert len(op_section(op).splitlines()) == 1 and len(op_section(op, verbose=True).splitlines()) <= 9


def test_trials_too_large_to_run_are_no_failures():
    op = result("pass", trials=[trial(0, "too-large")])
    assert wording.failed_trials(op) == "too large"
    assert "fail" not in op_section(op, verbose=True)


def test_the_curve_dips_where_the_error_is_least_and_marks_the_step():
    lines = drawing.draw_curve(scales.plot(StepCurve([1e-8, 1e-5, 1e-2], [1, 1e-9, 1], eps=1e-5)))
    assert lines[0].split() == ["1e0", "│●", "●"]
    assert lines[-3].index("●") == lines[-2].index("▲")


def test_a_lone_bad_entry_survives_in_the_largest_map():
    cells = [[0.5 * ((row, column) == (47, 5)) for column in range(48)] for row in range(48)]
    shading = scales.Shading(ErrorMap("i", "j", cells))
    *picture, legend = map(Layout(80, ascii_only=True).drawn, drawing.draw_map(shading))
    assert picture == ["|" + "." * 48] * 11 + ["|.....#" + "." * 42]
    assert legend == "# up to 0.5  . none"


@given(st.lists(st.floats(), max_size=6), st.lists(st.floats(), max_size=6), st.none() | st.floats())
def test_any_numbers_can_be_drawn(steps, errors, eps):
    curve = StepCurve(steps, errors, eps)
    finding = replace(KINK.findings[0], curve=curve, input_map=ErrorMap("i", "j", [steps, errors]))
    assert KINK.reproduce in op_section(replace(KINK, findings=[finding]), verbose=True)
    if plot := scales.plot(curve):
        assert "nan" not in svg.curve(plot)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (1e-6, "1e-6"),
        (1e-3, "1e-3"),
        (2.5e-10, "2.5e-10"),
        (0.01, "0.01"),
        (100, "100"),
        (1e7, "1e7"),
    ],
)
def test_numbers_read_as_people_write_them(value, text):
    assert number(value, 6) == text


def test_passing_trials_under_a_defect_are_explained():
    said = "passes, and so misses this defect"
    assert said in op_section(result("memory/out-of-bounds", trials=[trial()]))
    assert said not in op_section(result("pass", trials=[trial()]))


def test_paths_under_the_working_directory_are_short(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finding = replace(KINK.findings[0], location=f"{tmp_path}/ops.py:3", summary=f"/mirror{tmp_path}/a.py")
    text = op_section(replace(KINK, findings=[finding]))
    assert "Where       ops.py:3" in text and finding.summary in text


def test_a_map_of_one_shade_gives_way_to_the_jacobians():
    maps = {"input_map": ErrorMap("a", "b", [[1, 1]]), "jacobian_map": ErrorMap("c", "d", [[1, 0]])}
    text = op_section(replace(KINK, findings=[replace(KINK.findings[0], **maps)]), verbose=True)
    assert "where the errors lie: d across\n" in text
