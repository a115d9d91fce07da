"""What was not checked, and what a test misses, shows in every format."""

from dataclasses import replace
from urllib.parse import unquote

import pytest

from gradcheck_cli.report import github, html, json_format, junit, markdown, notebook, wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.merge import merge
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.results.model import Obligation, OpResult, Run, Status

WHOLE = OpResult("op", "pass", None, False, checked=["gradient"])
PARTIAL = replace(
    WHOLE,
    unchecked=[Obligation("vmap", Status.REFUSED, "it says no")],
    test="test_norm.py::test_it",
    test_misses={"weight": 0.3},
)
FORMATS = {
    "terminal": lambda report: op_section(report.run.ops[0]),
    "markdown": markdown.render,
    "junit": junit.render,
    "html": html.render,
    "github": lambda report: unquote("\n".join(github.annotate(report))),
    "notebook": lambda report: notebook.displayable(report.run.ops[0])._repr_html_(),
}


@pytest.mark.parametrize("render", FORMATS.values(), ids=FORMATS)
def test_every_format_shows_them_even_for_a_pass(render):
    shown, whole = (render(Report(Run({}, [op]))) for op in (PARTIAL, WHOLE))
    for text in ("vmap: it says no", "test_norm.py::test_it", "passes with the gradient of weight 30% off"):
        assert text in shown and text not in whole


def test_they_survive_json_and_a_merge():
    read = json_format.parse(json_format.render(Report(Run({}, [PARTIAL]))))
    assert merge([read]).ops == [PARTIAL]


def test_a_mode_that_was_asked_for_is_not_offered():
    assert "vmap" in wording.modes_left_out(WHOLE) and "vmap" not in wording.modes_left_out(PARTIAL)
