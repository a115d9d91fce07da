"""JUnit XML: one test case for each op, which fails exactly when the op fails the gate."""

from __future__ import annotations

from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from gradcheck_cli.report import wording
from gradcheck_cli.report.document import Report
from gradcheck_cli.report.terminal import op_section
from gradcheck_cli.report.text import one_line
from gradcheck_cli.results.gate import Gate, Standing
from gradcheck_cli.results.model import OpResult, label

_SUITE = "gradcheck-doctor"
_TAGS = {Standing.FAILED: "failure", Standing.UNSETTLED: "error", Standing.SKIPPED: "skipped"}


def render(report: Report) -> str:
    cases = [_case(op, report.gate) for op in report.run.ops]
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


def _case(op: OpResult, gate: Gate) -> Element:
    case = Element("testcase", classname=_SUITE, name=one_line(op.name), time=f"{op.seconds:.3f}")
    # The schema of Jenkins' xUnit plugin allows no `file` or `line` on a test case.
    places = [op.findings[0].location if op.findings else None, op.declared_at]
    where = " and ".join(dict.fromkeys(filter(None, places)))
    if tag := _TAGS.get(gate.standing(op)):
        claim = wording.claim(op, gate)
        detail = SubElement(case, tag, message=one_line(f"{claim} See {where}." if where else claim))
        if tag != "skipped":
            detail.set("type", one_line(label(op)))
    else:
        detail = SubElement(case, "system-out")
    detail.text = op_section(op)
    return case
