"""Checks a mapping against its Section and words each failure, keeping the keys that are sound."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from gradcheck_cli.results.quoting import show, unknown
from gradcheck_cli.spec.document import Node
from gradcheck_cli.spec.problems import Problem
from gradcheck_cli.spec.schema import Section

S = TypeVar("S", bound=Section)

_EXPECTED = {
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    **dict.fromkeys(("int_type", "int_parsing", "int_parsing_size", "int_from_float"), "a whole number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    "finite_number": "a finite number",
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "{ge:,.0f} or more",
    "less_than_equal": "at most {le:,}",
    "string_type": "text",
    "dict_type": "a mapping such as {{name: value}}",
    "too_short": "at least one value",
}


def given(node: Node) -> dict[str, Node]:
    """Returns the keys that have a value. One whose lines are all commented out counts as left out."""
    return {key: child for key, child in node.content.items() if child.content is not None}


def validate(section: type[S], node: Node, problems: list[Problem]) -> S:
    """Reads a mapping as `section`. Bad keys are reported and left at defaults, so later checks still run."""
    for key, child in node.content.items():
        if key not in section.model_fields:
            problems.append(child.problem(_unknown_key(key, section)))
    values = {key: child.plain() for key, child in given(node).items() if key in section.model_fields}
    try:
        return section.model_validate(values)
    except ValidationError as error:
        for failure in error.errors():
            key = str(failure["loc"][0])
            problems.append(node.at(*failure["loc"]).problem(f"{key}: {describe(failure)}"))
            values.pop(key, None)
    return section.model_validate(values)


def describe(failure: Mapping[str, Any]) -> str:
    value = failure["input"]
    if failure["type"] == "value_error":
        message = str(failure["ctx"]["error"])
    elif expected := _EXPECTED.get(failure["type"]):
        message = f"expected {expected.format(**failure.get('ctx', {}))}, not {show(value)}"
    else:
        message = failure["msg"]
    if isinstance(value, str) and ("," in value or value.startswith("(")):
        return f"{message.partition('; ')[0]}; a list stands in square brackets, and decimals take a point"
    return message


def _unknown_key(key: str, section: type[Section]) -> str:
    if advice := section.advice.get(key.lower()):
        return f"unknown key {show(key)}; {advice}"
    if ":" in key:
        return f"unknown key {show(key)}; put a space after the colon"
    return unknown("key", key, section.model_fields)
