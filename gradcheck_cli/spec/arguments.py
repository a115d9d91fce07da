"""Reads the arguments of a call: tensors, params, literal values, and lists and dicts of them."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any

from gradcheck_cli.results.model import Params
from gradcheck_cli.results.quoting import closest, show, suggestion
from gradcheck_cli.spec import schema, words
from gradcheck_cli.spec.document import Node
from gradcheck_cli.spec.formulas import Formula
from gradcheck_cli.spec.params import ParamSpace
from gradcheck_cli.spec.problems import Problem
from gradcheck_cli.spec.sources import DtypeArgument
from gradcheck_cli.spec.tensors import BLOCK_LAYOUTS, INTEGER_RANGES, TensorSpec
from gradcheck_cli.spec.validation import given, validate

# Guesses are among them, so that a misspelt tensor is reported and not passed on as a dict.
_TENSOR_SIGNS = {"shape", "values", "init", "requires_grad", "dtype", "size", "value", "data", "tensor"}
_TEMPLATE = re.compile(r"\$\{?(\w+)\}?")
_PYTHON_CALL = re.compile(r"(torch\.\w+|randn?|zeros|ones|tensor)\(.*")
_DICT_FORM = "if this is a plain dict, write {literal: {...}}"
_MOST_CHOICES_TRIED = 64  # a worker reports a misfit among the rest


@dataclass
class ArgumentReader:
    space: ParamSpace
    problems: list[Problem]
    used: set[str] = field(default_factory=set)  # the params that some argument names
    tensors: int = 0

    def read(self, node: Node) -> Any:
        content = node.content
        if isinstance(content, list):
            return [self.read(child) for child in content]
        if isinstance(content, dict):
            if content.keys() == {"literal"}:
                return content["literal"].plain()
            if _describes_tensor(node):
                return self._tensor(node)
            return {key: self.read(child) for key, child in content.items()}
        return self._text(node) if isinstance(content, str) else content

    def _text(self, node: Node) -> Any:
        text = node.content
        formula = Formula.parse(text)
        known = [name in self.space.names for name in formula.names] if formula else []
        if formula and any(known) and (all(known) or not node.quoted):
            self._check(node, formula, [formula])
            return formula
        if node.quoted:
            return text
        if (template := _TEMPLATE.fullmatch(text)) and template[1] in self.space.names:
            self._report(node, f"write a param by its bare name: {template[1]}")
        elif _PYTHON_CALL.match(text):
            self._report(node, "a spec holds no Python; write a tensor as {shape: [2, 3]}, or use a factory")
        elif text.startswith("("):
            self._report(node, f"{show(text)}: a list stands in square brackets, and text in quotes")
        elif text.startswith("torch.") and text.removeprefix("torch.") in words.TENSOR_DTYPE.spellings:
            return DtypeArgument(words.TENSOR_DTYPE(text))
        return text

    def _tensor(self, node: Node) -> TensorSpec | None:
        self.tensors += 1
        if node.at("shape").text.startswith("("):
            self._report(node, "a shape stands in square brackets, as in {shape: [2, 3]}")
            return None
        before = len(self.problems)
        keys = validate(schema.Tensor, node, self.problems)
        if len(self.problems) > before and not node.content.keys() & {"shape", "values"}:
            last = self.problems.pop()
            self.problems.append(replace(last, message=f"{last.message} ({_DICT_FORM})"))
        values = _with_formulas(keys.values)
        formulas = _formulas(
            [keys.shape, keys.low, keys.high, keys.scale, keys.offset, values, keys.density, keys.blocksize]
        )
        tensor = None
        if len(self.problems) == before:
            try:
                tensor = _tensor_spec(keys, values, set(given(node)))
            except ValueError as error:
                self._report(node, str(error))
        self._check(node, tensor, formulas)
        return tensor

    def _check(self, node: Node, value: TensorSpec | Formula | None, formulas: list[Formula]) -> None:
        """Reports undefined params, and a choice of params for which the value cannot be worked out.

        Every swept choice must fit. A range need only fit at some corner, as a search skips misfits.
        """
        names = list(dict.fromkeys(name for formula in formulas for name in formula.names))
        self.used.update(names)
        for name in names:
            if name not in self.space.names:
                hint = suggestion(name, self.space.names) or f"; define it with 'params: {{{name}: 3}}'"
                self._report(node, f"undefined param {show(name)}{hint}")
        if value is None or not all(map(self.space.is_sound, names)):
            return
        corners = list(itertools.islice(self.space.corners(names), _MOST_CHOICES_TRIED))
        for choice in itertools.islice(self.space.swept(names), _MOST_CHOICES_TRIED // len(corners)):
            misfits = [_misfit(value, choice | corner) for corner in corners]
            if all(misfits):
                self._report(node, misfits[0])
                return

    def _report(self, node: Node, message: str) -> None:
        self.problems.append(node.problem(message))


def _describes_tensor(node: Node) -> bool:
    if not isinstance(node.content, dict) or _holds_tensor(node):
        return False
    return any(key.lower() in _TENSOR_SIGNS or closest(key, ["shape"], cutoff=0.75) for key in node.content)


def _holds_tensor(node: Node) -> bool:
    return any(
        (isinstance(child.content, dict) and bool({"shape", "values"} & child.content.keys()))
        or _holds_tensor(child)
        for child in node.children()
    )


def _with_formulas(values: Any) -> Any:
    if isinstance(values, list):
        return [_with_formulas(entry) for entry in values]
    return (Formula.parse(values) or values) if isinstance(values, str) else values


def _formulas(value: Any) -> list[Formula]:
    if isinstance(value, list):
        return [formula for entry in value for formula in _formulas(entry)]
    return [value] if isinstance(value, Formula) else []


def _misfit(value: TensorSpec | Formula, params: Params) -> str:
    """Returns why the value cannot be worked out for these params; empty if it can."""
    try:
        if isinstance(value, Formula):
            value.evaluate(params)
        else:
            value.sizes(params)
            value.bounds(params)
            value.scale_and_offset(params)
            value.sparsity(params)
    except ValueError as error:
        choice = ", ".join(f"{name}={show(chosen)}" for name, chosen in params.items())
        return f"{error} (with {choice})" if choice else str(error)
    return ""


def _tensor_spec(keys: schema.Tensor, values: Any, present: set[str]) -> TensorSpec:
    if not present & {"shape", "values"}:
        raise ValueError(f"a tensor needs a shape or values, as in {{shape: [2, 3]}} ({_DICT_FORM})")
    init = _init(keys, present)
    dtype = keys.dtype
    if dtype in INTEGER_RANGES:
        if keys.requires_grad:
            raise ValueError(f"a tensor of {dtype} cannot require grad")
        if init in ("normal", "uniform"):
            raise ValueError(f"{init} draws fractions; for {dtype} write 'init: randint, high: 8'")
        if present & {"scale", "offset"}:
            raise ValueError(f"scale and offset are for floating tensors; for {dtype} use low and high")
    if "density" in present and keys.layout == "strided":
        raise ValueError("density is for a sparse tensor; add 'layout: sparse_coo'")
    if "blocksize" in present and keys.layout not in BLOCK_LAYOUTS:
        raise ValueError("blocksize is for the layouts sparse_bsr and sparse_bsc")
    high = keys.high
    if high is None:
        if init == "randint" and dtype != "bool":
            raise ValueError("random integers need an upper bound, as in 'init: randint, high: 8'")
        high = 2 if dtype == "bool" else 1
    return TensorSpec(
        shape=None if keys.shape is None else tuple(keys.shape),
        init=init,
        dtype=dtype,
        low=keys.low or 0,
        high=high,
        scale=keys.scale,
        offset=keys.offset,
        values=values,
        requires_grad=dtype not in INTEGER_RANGES if keys.requires_grad is None else keys.requires_grad,
        layout=keys.layout,
        density=keys.density,
        blocksize=tuple(keys.blocksize or TensorSpec.blocksize),
    )


def _init(keys: schema.Tensor, present: set[str]) -> str | None:
    bounded = bool(present & {"low", "high"})
    if "values" in present:
        if bounded or keys.init:
            raise ValueError("a tensor with values takes no init, low or high")
        return None
    if keys.init is None:
        return "randint" if keys.dtype in INTEGER_RANGES else "uniform" if bounded else "normal"
    if bounded and keys.init not in ("uniform", "randint"):
        raise ValueError(f"low and high bound uniform and randint; move {keys.init} with scale and offset")
    return keys.init
