import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from gradcheck_cli.report import github, html, junit, markdown
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.report.text import one_line
from gradcheck_cli.results.gate import Gate
from tests.docs.pages import PAGES
from tests.report.samples import AWKWARD, EVERYTHING, WRONG, result, run_of, with_text_everywhere


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append(data)


def markdown_page(report):
    return MarkdownIt().enable("table").render(markdown.render(report))


@pytest.mark.parametrize(
    "render",
    [
        html.render,
        junit.render,
        markdown.render,
        lambda report: "\n".join(github.annotate(report)),
        lambda report: op_section(report.run.ops[0]),
    ],
)
def test_no_control_character_gets_through(render):
    assert not re.search("[\x00\x1b\u202e\udc80]", render(Report(with_text_everywhere(AWKWARD))))


@pytest.mark.parametrize("render", [html.render, junit.render, markdown_page])
def test_users_text_adds_no_element(render):
    awkward, clean = (Page(render(Report(with_text_everywhere(text)))) for text in (AWKWARD, "text"))
    assert awkward.tags == clean.tags
    assert any(one_line(AWKWARD) in text for text in awkward.texts)


def test_junit_follows_the_gate():
    suite = ElementTree.fromstring(junit.render(Report(EVERYTHING)))[0]
    assert [case[0].tag for case in suite.iter("testcase")] == [
        "system-out",
        "failure",
        "system-out",
        "error",
        "skipped",
    ]
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "1"]
    assert WRONG.reproduce in suite.find("testcase/failure").text


def test_junit_is_well_formed_whatever_the_text():
    root = ElementTree.fromstring(junit.render(Report(with_text_everywhere(AWKWARD))).encode())
    assert root.find(".//testcase").get("name") == one_line(AWKWARD)


def test_junit_of_an_interrupted_run_is_not_green():
    assert (
        ElementTree.fromstring(junit.render(Report(run_of(result(), interrupted=True)))).get("errors") == "1"
    )


def test_markdown_of_a_huge_run_fits_a_job_summary_and_keeps_the_failure():
    ops = [result("precision/kink", f"op{index}", notes=["x" * 5000]) for index in range(300)]
    text = markdown.render(Report(run_of(*ops, WRONG)))
    assert len(text.encode()) < 2**20
    assert WRONG.reproduce in text
    assert "No room for the details of" in text


def test_the_page_has_its_figures_and_loads_nothing():
    source = html.render(Report(EVERYTHING))
    page = Page(source)
    assert page.tags.count("svg") == 4
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert "url(" not in source


def test_annotation_levels_follow_the_gate():
    run = run_of(
        *map(result, ("memory/crash", "inconclusive", "precision/kink", "precision/roundoff", "pass"))
    )
    lines = github.annotate(Report(run, Gate.parse(["roundoff"])))
    assert [line.split()[0] for line in lines] == ["::error", "::warning", "::notice", "::error"]


def test_an_annotation_is_one_line_whatever_the_text():
    (line,) = github.annotate(Report(with_text_everywhere("a,b::c%\n::error::d")))
    assert line.startswith(r"::error title=a%2Cb%3A%3Ac%25\n%3A%3Aerror%3A%3Ad%3A memory/crash::")
    assert "\n" not in line


@pytest.mark.parametrize(
    ("location", "place"),
    [("ops.py:41", "file=src/ops.py,line=41"), ("gone.cu:7", "file=src/spec.yaml,line=12")],
)
def test_an_annotation_points_into_the_repository(tmp_path, monkeypatch, location, place):
    (tmp_path / "src").mkdir()
    for name in ("ops.py", "spec.yaml"):
        (tmp_path / "src" / name).touch()
    monkeypatch.chdir(tmp_path / "src")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    op = replace(WRONG, findings=[replace(WRONG.findings[0], location=location)])
    assert github.annotate(Report(run_of(op)))[0].startswith(f"::error {place},")


# What junit-10.xsd, the schema of Jenkins' xUnit plugin, allows on the elements that we write.
XUNIT_ATTRIBUTES = {
    "testsuites": {"name", "time", "tests", "failures", "errors"},
    "testsuite": {"name", "time", "tests", "failures", "errors", "skipped"},
    "testcase": {"name", "time", "classname", "group"},
    "property": {"name", "value"},
    **{tag: {"type", "message"} for tag in ("failure", "error", "skipped")},
    **{tag: set() for tag in ("properties", "system-out")},
}


def test_junit_fits_the_xunit_schema_and_keeps_the_location():
    root = ElementTree.fromstring(junit.render(Report(replace(EVERYTHING, interrupted=True))))
    assert [each.tag for each in root.iter() if each.attrib.keys() - XUNIT_ATTRIBUTES[each.tag]] == []
    assert root.find(".//failure").get("message").endswith("See ops.py:41.")


def test_the_sample_workflows_use_current_actions():
    used = set(re.findall(r"uses: actions/(\S+)", PAGES["docs/ci.md"]))
    assert used == {"checkout@v7", "setup-python@v7", "upload-artifact@v7"}
