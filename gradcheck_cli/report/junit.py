"""JUnit XML: one test case for each op, which fails exactly when the op fails the gate."""

from __future__ import annotations

from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from gradcheck_cli.report import section, wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.report.text import one_line, with_short_paths
from gradcheck_cli.results.gate import Standing
from gradcheck_cli.results.model import OpResult, label

_SUITE = "gradcheck-doctor"
_TAGS = {Standing.FAILED: "failure", Standing.UNSETTLED: "error", Standing.SKIPPED: "skipped"}


def render(report: Report) -> str:
    cases = [_case(op, report) for op in report.run.ops]
    if report.run.interrupted:
        # Otherwise a run cut short would show as all green.
        cases.append(Element("testcase", classname=_SUITE, name="(interrupted)", time="0"))
        SubElement(cases[-1], "error", type="interrupted", message=wording.conclusion(report))
    tags = Counter(child.tag for case in cases for child in case)
    totals = {
        "name": _SUITE,
        "tests": str(len(cases)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "time": f"{sum(op.seconds for op in report.run.ops):.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped=str(tags["skipped"]))
    properties = SubElement(suite, "properties")
    for name, value in report.run.environment.items():
        SubElement(properties, "property", name=one_line(name), value=one_line(value))
    suite.extend(cases)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _case(op: OpResult, report: Report) -> Element:
    case = Element("testcase", classname=_SUITE, name=one_line(op.name), time=f"{op.seconds:.3f}")
    # The schema of Jenkins' xUnit plugin allows no `file` or `line` on a test case.
    where = (section.line_at_fault(op.findings[0]) if op.findings else None) or op.declared_at
    if tag := _TAGS.get(report.gate.standing(op)):
        claim = wording.ci_message(op, report.gate)
        at = f" See {where}." if where else ""
        detail = SubElement(case, tag, message=one_line(with_short_paths(claim + at)))
        if tag != "skipped":
            detail.set("type", one_line(label(op)))
    else:
        detail = SubElement(case, "system-out")
    detail.text = op_section(op, verbose=report.verbose)
    return case
