"""The names that a spec may use for dtypes, devices, checks and the like, in the ways people spell them.

Each reader returns the one spelling that the rest of the program knows, or raises ValueError.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import get_args

from gradcheck_cli.plans.bundled_kernels import KERNELS
from gradcheck_cli.results import catalog
from gradcheck_cli.results.model import TrialCheck
from gradcheck_cli.results.quoting import unknown
from gradcheck_cli.spec.tensors import INTEGER_RANGES

_TRIAL_DTYPES = ("float64", "float32", "float16", "bfloat16", "complex64", "complex128")
_DTYPE_ALIASES = {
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
_SPARSE_LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")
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


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """The names that one key takes. Calling it returns the usual spelling of one, or raises ValueError."""

    kind: str
    names: Collection[str]
    aliases: Mapping[str, str] = field(default_factory=dict)
    advice: Mapping[str, str] = field(default_factory=dict)  # for likely guesses that are none of them
    remark: str = ""  # for any other unknown word

    def __call__(self, word: object) -> str:
        name = self.aliases.get(_fold(word), _fold(word))
        if advice := self.advice.get(name):
            raise ValueError(advice.replace("WORD", str(word)))
        if name not in self.names:
            raise ValueError(unknown(self.kind, word, self.names) + self.remark)
        return name

    @property
    def spellings(self) -> list[str]:
        return [*self.names, *(alias for alias, name in self.aliases.items() if name in self.names)]


_NO_GRADIENTS = "WORD has no gradients; name it on one input, as in {shape: [3], dtype: WORD}"
TENSOR_DTYPE = Vocabulary("dtype", (*_TRIAL_DTYPES, *INTEGER_RANGES), _DTYPE_ALIASES)
TRIAL_DTYPE = Vocabulary("dtype", _TRIAL_DTYPES, _DTYPE_ALIASES, dict.fromkeys(INTEGER_RANGES, _NO_GRADIENTS))
CHECK = Vocabulary("check", get_args(TrialCheck))
KERNEL = Vocabulary("kernel", KERNELS)
INIT = Vocabulary(
    "init",
    ("normal", "uniform", "randint", "randperm", "zeros", "ones"),
    {"randn": "normal", "rand": "uniform"},
    {guess: f"unknown init 'WORD'; {advice}" for guess, advice in _INIT_ADVICE.items()},
)
LAYOUT = Vocabulary(
    "layout",
    ("strided", *_SPARSE_LAYOUTS),
    {name.removeprefix("sparse_"): name for name in _SPARSE_LAYOUTS} | {"sparse": "sparse_coo"},
    remark=" (make other strides in a 'factory')",
)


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
