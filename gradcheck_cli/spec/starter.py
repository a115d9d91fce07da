"""Writes a commented first spec for a target."""

from __future__ import annotations

import ast
import json
import sys
from pathlib import Path

import yaml

from gradcheck_cli.spec.definitions import Definition, SpecParameter, find_definition
from gradcheck_cli.spec.guesses import Guesser
from gradcheck_cli.spec.problems import Problem, SpecError
from gradcheck_cli.spec.sources import parse_symbol

_HEADER = """\
# Check it with: gradcheck-doctor run THIS_FILE
# A spec runs the code that it names. Its paths start from its own folder.
defaults:
  device: auto                # or cpu, cuda, cuda:1
"""
_FOR_GRADCHECK = """\
  dtypes: [float64]           # also float32, float16, bfloat16, complex64, complex128
  checks: [gradcheck]         # also gradgradcheck
  repeats: 10                 # how many seeds
  # To look into a test that fails, copy its dtype above and its settings here.
  # eps: 1.0e-6
  # atol: 1.0e-5
  # rtol: 1.0e-3
  # masked: true              # for sparse inputs
"""
_FOR_A_REFERENCE = """\
  dtypes: [bfloat16]          # also float16, float32, float64
  checks: [reference]         # compares outputs and gradients, within derived error bars
  repeats: 3                  # how many seeds
  # allow: [in-place]         # if the op overwrites its arguments on purpose
  # explore: true             # also nearby sizes, hard values and autotune configs
"""
_INPUTS_HELP = """\
    # The positional arguments, in order. They are guesses: set the sizes and values that the op is for.
    #   bounded   {shape: [2, 3], init: uniform, low: 0.5, high: 2}
    #   scaled    {shape: [2, 3], scale: 0.01, offset: 1}
    #   indices   {shape: [5], dtype: int64, init: randint, high: 8}
    #   constant  {values: [1, 2, 3], requires_grad: false}
    #   sparse    {shape: [4, 4], layout: sparse_csr, density: 0.3}
"""
_UNREAD = """\
    # The signature could not be read without running the code, so list the arguments yourself.
    inputs:
      x: {shape: [4, 4]}
    # kwargs: {dim: -1}
    # constructor: {in_features: 4}   # for a module class
"""
_FOOTER = """\
    # params: {C: [1, 8]}             # names for shapes and arguments; {min: 1, max: 90} is searched
    # factory: file.py:make_inputs    # in place of inputs: make_inputs(dtype, device, **params)
"""
_NO_REFERENCE = "    # reference: file.py:plain        # the same function in plain torch\n"


def starter_spec(target: str, reference: str | None = None) -> str:
    """Returns the text of a spec to save in the current folder. Raises SpecError if either is missing."""
    try:
        symbol = parse_symbol(target, Path.cwd())
        definition = find_definition(symbol)
        plain = find_definition(parse_symbol(reference, Path.cwd())) if reference is not None else None
    except ValueError as error:
        raise SpecError([Problem(str(error))]) from None
    name = symbol.attribute.removesuffix(".apply").removesuffix(".default").rpartition(".")[2]
    op = f"  - name: {_text(name)}\n    target: {_text(target.strip())}\n"
    op += f"    reference: {_text(reference.strip())}\n" if reference else ""
    defaults, hint = (_FOR_A_REFERENCE, "") if reference else (_FOR_GRADCHECK, _NO_REFERENCE)
    arguments = _arguments(definition) or _arguments(plain) or _UNREAD
    return f"{_HEADER}{defaults}\nops:\n{op}{_INPUTS_HELP}{arguments}{_FOOTER}{hint}"


def _text(text: str) -> str:
    mapping: str = yaml.safe_dump({"": text}, allow_unicode=True, width=sys.maxsize)
    return mapping.partition(": ")[2].rstrip() if text.isprintable() else json.dumps(text)


def _arguments(definition: Definition | None) -> str | None:
    if definition is None:
        return None
    guesser = Guesser(definition)
    required = {p: guesser.argument(p) for p in definition.parameters if p.default is None}
    if not any("shape" in guess for guess in required.values()):
        return None
    inputs = [p for p in required if not p.keyword_only]
    keywords = [p for p in definition.parameters if p not in inputs]
    built = definition.constructor or []
    return (
        _section("inputs", inputs, required)
        + _section("kwargs", keywords, required)
        + _section(
            "constructor", built, {p: guesser.constructor_argument(p) for p in built if p.default is None}
        )
    )


def _section(key: str, parameters: list[SpecParameter], guesses: dict[SpecParameter, str]) -> str:
    """Returns one key of the spec with its parameters. Those with a default are comments."""
    if not parameters:
        return ""
    lines = [
        f"      {p.name}: {guesses[p]}" if p.default is None else f"      # {p.name}: {_default(p.default)}"
        for p in parameters
    ]
    # Editors mark a key with nothing under it.
    heading = f"    {key}:" if any(p in guesses for p in parameters) else f"    # {key}:"
    return "\n".join([heading, *lines, ""])


def _default(node: ast.expr) -> str:
    try:
        return json.dumps(ast.literal_eval(node))
    except (ValueError, TypeError):
        return "..."
