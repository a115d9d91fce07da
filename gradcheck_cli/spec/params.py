"""Reads an op's params: fixed values, sweeps and ranges."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gradcheck_cli.plans.bundled_kernels import Kernel
from gradcheck_cli.plans.plan import ParamRange, every_choice
from gradcheck_cli.results.model import Params
from gradcheck_cli.results.quoting import show, unknown
from gradcheck_cli.spec import schema
from gradcheck_cli.spec.document import Node
from gradcheck_cli.spec.formulas import is_number
from gradcheck_cli.spec.problems import Problem
from gradcheck_cli.spec.validation import validate

_RANGE_KEYS = {"min", "max", "low", "high", "from", "to", "start", "stop"}
_RANGE_AS_TEXT = re.compile(r"range\(.*|-?\d+ *(\.\.+|-|:|to) *\d+")


@dataclass
class ParamSpace:
    names: tuple[str, ...] = ()  # those with a problem too, so that their uses add no second one
    sweeps: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    ranges: dict[str, ParamRange] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.sweeps.values()))

    def is_sound(self, name: str) -> bool:
        return name in self.sweeps or name in self.ranges

    def swept(self, names: Iterable[str]) -> Iterator[Params]:
        return every_choice({name: self.sweeps[name] for name in names if name in self.sweeps})

    def corners(self, names: Iterable[str]) -> Iterator[Params]:
        return every_choice(
            {name: (span.low, span.high) for name, span in self.ranges.items() if name in names}
        )


def read_params(nodes: dict[str, Node], problems: list[Problem]) -> ParamSpace:
    space = ParamSpace(tuple(nodes))
    for name, node in nodes.items():
        try:
            if not name.isidentifier():
                raise ValueError("a param's name takes letters, digits and '_', and a space after its colon")
            if not (isinstance(node.content, dict) and _RANGE_KEYS & node.content.keys()):
                space.sweeps[name] = _sweep(node)
            elif span := _range(node, problems):
                space.ranges[name] = span
        except ValueError as error:
            problems.append(node.problem(f"param {show(name)}: {error}"))
    return space


def _sweep(node: Node) -> tuple[Any, ...]:
    options = node.content if isinstance(node.content, list) else [node]
    if not options:
        raise ValueError("an empty list leaves nothing to run")
    for option in options:
        if not option.quoted and _RANGE_AS_TEXT.fullmatch(option.text):
            raise ValueError(schema.RANGE_FORM)
        if not option.quoted and option.text.startswith("("):
            raise ValueError("lists stand in square brackets: [2, 3] is swept, and [[2, 3]] is one value")
    try:
        distinct = {json.dumps(option.plain(), allow_nan=False): option.plain() for option in options}
    except ValueError:
        raise ValueError("a param cannot be NaN or infinite, since reports hold it as JSON") from None
    return tuple(distinct.values())


def _range(node: Node, problems: list[Problem]) -> ParamRange | None:
    before = len(problems)
    ends = validate(schema.Range, node, problems)
    if len(problems) > before:
        return None
    if ends.min is None or ends.max is None:
        raise ValueError(f"{schema.RANGE_FORM}, with both ends")
    if ends.min > ends.max:
        raise ValueError(f"min ({ends.min}) is above max ({ends.max})")
    return ParamRange(ends.min, ends.max)


def check_kernel_params(kernel: Kernel, nodes: dict[str, Node], space: ParamSpace) -> Iterator[Problem]:
    for name, node in nodes.items():
        if name not in kernel.params:
            yield node.problem(unknown(f"{kernel.name} param", name, kernel.params))
            continue
        parameter = kernel.params[name]
        whole = isinstance(parameter.default, int)
        for value in [space.ranges[name].low] if name in space.ranges else space.sweeps.get(name, ()):
            if not is_number(value) or (whole and not isinstance(value, int)):
                kind = "a whole number" if whole else "a number"
                yield node.problem(f"param {name!r}: expected {kind}, not {show(value)}")
            elif value < parameter.minimum:
                yield node.problem(f"param {name!r}: expected {parameter.minimum} or more, not {value}")
