"""The names that a spec may use for dtypes, devices, checks and the like, in the ways people spell them.

Each reader returns the one spelling that the rest of the program knows, or raises ValueError.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import get_args

from gradcheck_cli.plans.bundled_kernels import KERNELS
from gradcheck_cli.results import catalog
from gradcheck_cli.results.model import TrialCheck
from gradcheck_cli.spec.problems import unknown
from gradcheck_cli.spec.tensors import INTEGER_RANGES

TRIAL_DTYPES = ("float64", "float32", "float16", "bfloat16", "complex64", "complex128")
TENSOR_DTYPES = (*TRIAL_DTYPES, *INTEGER_RANGES)
DTYPE_ALIASES = {
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    "bf16": "bfloat16",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "long": "int64",
    "int": "int32",
    "short": "int16",
}
CHECKS: tuple[str, ...] = get_args(TrialCheck)
INITS = ("normal", "uniform", "randint", "randperm", "zeros", "ones")
INIT_ALIASES = {"randn": "normal", "rand": "uniform"}
LAYOUTS = ("strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
LAYOUT_ALIASES = {name.removeprefix("sparse_"): name for name in LAYOUTS[1:]} | {"sparse": "sparse_coo"}
LABELS = tuple(dict.fromkeys([*catalog.VERDICTS, *(entry.label for entry in catalog.ENTRIES)]))
DEVICE_PATTERN = r"auto|cpu|cuda(:(0|[1-9][0-9]?))?"

_INIT_ADVICE = {
    **dict.fromkeys(("constant", "const", "full", "fill"), "fill a tensor with {shape: [3], values: 0.5}"),
    **dict.fromkeys(
        ("literal", "values", "arange", "linspace", "eye"), "list entries as {values: [0, 1, 2]}"
    ),
    **dict.fromkeys(("bernoulli", "bool", "mask"), "a random mask is {shape: [3], dtype: bool}"),
    "positive": "bound a tensor with {shape: [3], init: uniform, low: 0.5, high: 2}",
}


def _fold(word: object) -> str:
    return str(word).strip().lower().removeprefix("torch.")


def _choose(kind: str, word: object, choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    name = (aliases or {}).get(_fold(word), _fold(word))
    if name not in choices:
        raise ValueError(unknown(kind, word, choices))
    return name


def tensor_dtype(word: object) -> str:
    return _choose("dtype", word, TENSOR_DTYPES, DTYPE_ALIASES)


def trial_dtype(word: object) -> str:
    if DTYPE_ALIASES.get(_fold(word), _fold(word)) in INTEGER_RANGES:
        raise ValueError(
            f"{word} has no gradients; name it on one input, as in {{shape: [3], dtype: {word}}}"
        )
    return _choose("dtype", word, TRIAL_DTYPES, DTYPE_ALIASES)


def check(word: object) -> str:
    return _choose("check", word, CHECKS)


def kernel(word: object) -> str:
    return _choose("kernel", word, KERNELS)


def init(word: object) -> str:
    if advice := _INIT_ADVICE.get(_fold(word)):
        raise ValueError(f"unknown init {word!r}; {advice}")
    return _choose("init", word, INITS, INIT_ALIASES)


def layout(word: object) -> str:
    try:
        return _choose("layout", word, LAYOUTS, LAYOUT_ALIASES)
    except ValueError as error:
        raise ValueError(f"{error} (make other strides in a 'factory')") from None


def device(word: object) -> str:
    if not re.fullmatch(DEVICE_PATTERN, _fold(word)):
        meant = "cuda" if str(word).casefold() == "gpu" else None
        raise ValueError(unknown("device", word, ("auto", "cpu", "cuda", "cuda:1"), meant))
    return _fold(word)


def label(word: object) -> str:
    if _fold(word) not in LABELS:
        by_cause = {entry.cause: entry.label for entry in catalog.ENTRIES if entry.cause}
        meant = by_cause.get(_fold(word).rpartition("/")[2])
        choices = LABELS if "/" in str(word) else catalog.VERDICTS
        raise ValueError(unknown("verdict", word, choices, meant))
    return _fold(word)
